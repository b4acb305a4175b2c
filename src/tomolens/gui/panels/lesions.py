"""The Lesions panel: open, search, mark, classify, record and export."""

from napari import Viewer
from qtpy.QtWidgets import QSizePolicy, QStackedWidget, QWidget

from tomolens.gui.panels.candidate_controls import CandidateControls
from tomolens.gui.panels.finding_form import FindingForm
from tomolens.gui.panels.lesion_list import LesionList
from tomolens.gui.panels.menus import (
    create_export_button,
    create_import_button,
    create_open_button,
    create_shortcut_list,
)
from tomolens.gui.panels.model_selector import ModelSelector
from tomolens.gui.panels.score_card import ScoreCard
from tomolens.gui.panels.search_summary import SearchSummary
from tomolens.gui.panels.status_line import StatusLine
from tomolens.gui.session import get_session
from tomolens.gui.widgets import factories as ui

_NO_CASE_HINT = "Open a study, or drop its folder on the window."
_NO_LESIONS_HINT = "Nothing is marked yet. Press L to search, or press M, then click on a mass or drag a box."
_HIDDEN_CANDIDATES_HINT = "All candidates are hidden. Press K, or lower the threshold, to show them."
_NO_SELECTION_HINT = "Select a lesion to see its scores. Press N or P for the next or previous one."


class LesionsPanel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        session = get_session(napari_viewer)
        annotations, inference, thumbnails = session.annotations, session.inference, session.thumbnails
        actions, dialogs, layers = session.actions, session.dialogs, session.external_layers
        self._annotations, self._worklist, self._search = annotations, session.worklist, session.search
        self.list = LesionList(annotations, inference, thumbnails)
        self.score_card = ScoreCard(
            annotations,
            inference,
            session.models,
            thumbnails,
            session.explanation,
            actions["toggle_heat_map"],
        )
        self.form = FindingForm(annotations, inference, session.canvas)
        self.candidates = CandidateControls(annotations, actions)
        self.search_summary = SearchSummary(annotations, session.search)
        self.model_selector = ModelSelector(session.models, inference, dialogs)
        self.status = StatusLine(session.status)
        self._hint = ui.create_label()
        self._find_button = ui.create_button(
            "Find lesions", actions["find_lesions"], "Search the displayed images for lesions"
        )
        self._automatic_button = ui.create_button(
            "Auto",
            session.search.toggle_automatic,
            "Search each case when it opens, and then the next case in the background",
            checkable=True,
        )
        self._undo = ui.create_button("Undo", actions["undo"])
        self._redo = ui.create_button("Redo", actions["redo"])
        self._selection_buttons = [
            ui.create_button("Classify", actions["classify"], "Classify the selected lesion"),
            ui.create_button("Delete", actions["delete"], "Delete the selected lesion"),
            ui.create_button(
                "Find outline", annotations.outline_selected, "Propose an outline in the selected box"
            ),
        ]
        classify_button, *edit_buttons = self._selection_buttons
        body = ui.create_column(
            ui.create_row(
                self._find_button,
                self._automatic_button,
                classify_button,
                ui.create_button("Classify all", actions["classify_all"]),
            ),
            ui.create_row(*edit_buttons, self._undo, self._redo),
            self.search_summary,
            self.candidates,
            self.list,
            self._hint,
            self.score_card,
            expand=4,
        )
        self._pages = QStackedWidget()
        # The pages take the remaining height, so the status line and the licence are never clipped.
        self._pages.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Ignored)
        self._pages.addWidget(ui.create_scroll_area(body))
        self._pages.addWidget(
            ui.create_scroll_area(ui.create_column(create_shortcut_list(session.actions.groups), None))
        )
        keys_button = ui.create_button(
            "Keys", self._toggle_shortcut_list, "List the keyboard shortcuts", checkable=True
        )
        menus = ui.create_row(
            create_open_button(dialogs, layers),
            create_import_button(dialogs, layers, session.viewports),
            create_export_button(dialogs, layers, session.worklist),
            keys_button,
        )
        # The form is below every widget whose height changes, so no field moves under the cursor.
        ui.set_panel_layout(self, menus, self._pages, self.status, self.form, self.model_selector, expand=1)
        for controller in (annotations, session.search):
            controller.changed.connect(self._refresh)
        self.search_summary.refresh()
        self.candidates.refresh()
        self._refresh()

    def _toggle_shortcut_list(self) -> None:
        self._pages.setCurrentIndex(1 - self._pages.currentIndex())
        self._refresh()

    def _refresh(self) -> None:
        annotations = self._annotations
        has_selection = annotations.selected is not None
        self.score_card.setVisible(has_selection)
        self.form.setVisible(has_selection and self._pages.currentIndex() == 0)
        self._hint.setVisible(not has_selection)
        self._hint.setText(
            _NO_SELECTION_HINT
            if annotations.listed
            else _HIDDEN_CANDIDATES_HINT
            if annotations.all
            else _NO_LESIONS_HINT
            if self._worklist.current_case
            else _NO_CASE_HINT
        )
        for button in self._selection_buttons:
            button.setEnabled(has_selection)
        self._find_button.setEnabled(not self._search.is_searching)
        self._automatic_button.setChecked(self._search.is_automatic)
        self._undo.setEnabled(annotations.store.can_undo)
        self._redo.setEnabled(annotations.store.can_redo)
