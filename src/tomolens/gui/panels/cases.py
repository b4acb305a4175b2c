"""The Cases panel: the worklist, the open case's images, and the active image's metadata."""

from dataclasses import replace

from napari import Viewer
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QListWidget, QListWidgetItem, QPlainTextEdit, QWidget

from tomolens.core.formatting import format_count
from tomolens.gui.panels.menus import create_open_button
from tomolens.gui.panels.metadata_form import MetadataForm
from tomolens.gui.panels.status_line import StatusLine
from tomolens.gui.session import get_session
from tomolens.gui.widgets import factories as ui
from tomolens.workflows.reading.worklist import Case, is_case_done

_NO_FOCUS = Qt.FocusPolicy.NoFocus


class CasesPanel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        session = get_session(napari_viewer)
        self._worklist, self._viewports = session.worklist, session.viewports
        self._case, actions = session.case, session.actions
        self._count_label = ui.create_label(bold=True, wrap=False)
        self.cases, self.images = QListWidget(), QListWidget(maximumHeight=110)
        for list_widget in (self.cases, self.images):
            list_widget.setFocusPolicy(_NO_FOCUS)
            list_widget.setUniformItemSizes(True)
            list_widget.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
            list_widget.setStyleSheet(
                "QListWidget { font-size: 9pt } QListWidget::item { padding: 2px; margin: 0 }"
            )
        self.cases.itemClicked.connect(self._show_case)
        self.images.itemClicked.connect(self._show_image)
        self.names_checkbox = QCheckBox("Show names", focusPolicy=_NO_FOCUS)
        self.names_checkbox.clicked.connect(self._case.set_names_shown)
        self._done_button = ui.create_button(
            "Done", actions["toggle_done"], "Mark this case as done", checkable=True
        )
        self.warnings = QPlainTextEdit(readOnly=True, maximumHeight=80, focusPolicy=_NO_FOCUS)
        self.metadata_form = MetadataForm(session.viewports, session.case, session.canvas)
        body = ui.create_column(
            ui.create_row(self._count_label, None, self.names_checkbox),
            self.cases,
            self.warnings,
            ui.create_label("Images of this case", bold=True),
            self.images,
            self.metadata_form,
            expand=1,
        )
        buttons = ui.create_row(
            create_open_button(session.dialogs, session.external_layers),
            ui.create_button("Previous", actions["previous_case"]),
            ui.create_button("Next", actions["next_case"]),
            self._done_button,
        )
        ui.set_panel_layout(self, buttons, ui.create_scroll_area(body), StatusLine(session.status))
        self._case.changed.connect(self._refresh)
        session.viewports.changed.connect(self._select_active_image)
        self._refresh()

    def _show_case(self, item: QListWidgetItem) -> None:
        self._case.show_case(self.cases.row(item))

    def _show_image(self, item: QListWidgetItem) -> None:
        self._case.show_slice(list(self._case.stacks)[self.images.row(item)])

    def _refresh(self) -> None:
        worklist, case = self._worklist, self._case
        done = [is_case_done(listed_case) for listed_case in worklist.cases]
        self._count_label.setText(
            f"{format_count(len(done), 'case')}, {sum(done)} done" if done else "No cases"
        )
        _set_list_items(self.cases, list(map(self._format_case, worklist.cases, done)))
        self.cases.setCurrentRow(-1 if worklist.case_index is None else worklist.case_index)
        self._done_button.setChecked(worklist.case_index is not None and done[worklist.case_index])
        self.names_checkbox.setChecked(case.names_shown)
        self.warnings.setPlainText(ui.truncate_lines(case.warnings))
        self.warnings.setVisible(len(case.warnings) > 1)  # the status line displays the first
        current_case, stacks = worklist.current_case, list(case.stacks.values())
        _set_list_items(
            self.images, replace(current_case, stacks=stacks).get_stack_titles() if current_case else []
        )
        self._select_active_image()

    def _select_active_image(self) -> None:
        viewport, image_ids = self._viewports.active, list(self._case.stacks)
        self.images.setCurrentRow(
            image_ids.index(viewport.stack.fingerprint)
            if viewport and viewport.stack.fingerprint in image_ids
            else -1
        )

    def _format_case(self, case: Case, is_done: bool) -> str:
        path = case.stacks[0].info.path
        patient_fields = [
            case.patient_name * self._case.names_shown,
            case.patient_id or (path.name if path else "Layer"),
        ]
        views = " ".join(dict.fromkeys(stack.info.view.upper() for stack in case.stacks if stack.info.view))
        fields = [*patient_fields, case.study_date, "\N{CHECK MARK} done" * is_done]
        heading = " \N{MIDDLE DOT} ".join(filter(None, fields))
        return f"{heading}\n{views or format_count(len(case.stacks), 'image')}"


def _set_list_items(widget: QListWidget, lines: list[str]) -> None:
    """Update only the items that differ, which preserves the scroll position."""
    if widget.count() != len(lines):
        widget.clear()
        widget.addItems(lines)
    for index, line in enumerate(lines):
        if widget.item(index).text() != line:
            widget.item(index).setText(line)
