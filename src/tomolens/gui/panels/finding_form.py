"""The form for the selected finding's type, BI-RADS category, pathology, link and note."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGridLayout, QLineEdit, QWidget

from tomolens.core.finding import BIRADS_CATEGORIES, FINDING_KINDS
from tomolens.core.formatting import format_view
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.widgets import factories as ui

_EMPTY_ITEM = {"": "\N{EN DASH}"}


class FindingForm(QWidget):
    def __init__(
        self, annotations: AnnotationController, inference: InferenceController, canvas: QWidget
    ) -> None:
        super().__init__()
        self._annotations, self._inference = annotations, inference
        self.subtype = ui.create_combo_box(
            self._set_subtype, "Finding types not in training are out of scope"
        )
        self.birads = ui.create_combo_box(
            lambda value: annotations.update_assessment(birads=value), "Your assessment"
        )
        self.pathology = ui.create_combo_box(
            lambda value: annotations.update_assessment(label=value or None),
            "The confirmed pathology, used as the training label",
        )
        self.link = ui.create_combo_box(annotations.set_link, "The same lesion in another view")
        self.note = QLineEdit(placeholderText="Note", focusPolicy=Qt.FocusPolicy.ClickFocus)
        self.note.setMaxLength(2**30)  # otherwise editing truncates a long imported note
        self.note.textEdited.connect(annotations.set_note)
        self.note.returnPressed.connect(canvas.setFocus)

        self.setStyleSheet("QComboBox { font-size: 9pt }")
        grid = QGridLayout(self, spacing=3)
        grid.setContentsMargins(0, 0, 0, 0)
        fields = {
            "Finding": self.subtype,
            "BI-RADS": self.birads,
            "Pathology": self.pathology,
            "Same as": self.link,
        }
        for index, (name, field) in enumerate(fields.items()):
            row, column = divmod(index, 2)
            grid.addWidget(ui.create_label(name, small=True, wrap=False), row, 2 * column)
            grid.addWidget(field, row, 2 * column + 1)
        grid.addWidget(self.note, 2, 0, 1, 4)
        grid.setColumnStretch(1, 5)
        grid.setColumnStretch(3, 4)
        self._annotations.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        if (annotation := self._annotations.selected) is None:
            return
        finding = annotation.finding
        for combo, values, current_value in (
            (self.subtype, FINDING_KINDS, finding.lesion.subtype),
            (self.birads, BIRADS_CATEGORIES, finding.birads),
            (self.pathology, ("benign", "malignant"), finding.label or ""),
        ):
            ui.set_combo_items(combo, _EMPTY_ITEM | {value: value for value in values}, current_value)
        side = annotation.stack.info.side
        link_targets = {
            other.finding.id: f"{other.number} {format_view(other.stack)}"
            for other in self._annotations.listed
            if other.stack is not annotation.stack and (side is None or other.stack.info.side in (side, None))
        }
        linked_id = next((other.finding.id for other in self._annotations.get_linked(annotation)), "")
        ui.set_combo_items(self.link, _EMPTY_ITEM | link_targets, linked_id)
        if self.note.text() != finding.note:
            self.note.setText(finding.note)

    def _set_subtype(self, subtype: str) -> None:
        if annotation := self._annotations.selected:
            needs_score = annotation.finding.verdict or self._inference.is_scoring(annotation.finding.id)
            self._annotations.set_subtype(subtype)
            if needs_score:
                self._inference.classify([annotation.finding.id])
