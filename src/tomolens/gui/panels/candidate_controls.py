"""The score threshold for a detector's candidates, and the Accept and Dismiss buttons."""

import math

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QSlider, QWidget

from tomolens.gui.canvas.actions import ActionRegistry
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.widgets import factories as ui

_SLIDER_STEPS = 100


class CandidateControls(QWidget):
    def __init__(self, annotations: AnnotationController, actions: ActionRegistry) -> None:
        super().__init__()
        self._annotations = annotations
        self.count_label = ui.create_label(small=True)
        self.slider = QSlider(
            Qt.Orientation.Horizontal, maximum=_SLIDER_STEPS, focusPolicy=Qt.FocusPolicy.NoFocus
        )
        ui.ignore_wheel_events(self.slider)
        self.slider.valueChanged.connect(self._set_threshold)
        self._buttons = [
            ui.create_button("Accept", actions["accept_candidate"]),
            ui.create_button("Dismiss", actions["delete"]),
        ]
        self.setLayout(
            ui.create_column(self.count_label, ui.create_row(self.slider, *self._buttons), spacing=0)
        )
        self._annotations.changed.connect(self.refresh)

    def refresh(self) -> None:
        annotations = self._annotations
        listed_count = sum(annotation.finding.candidate for annotation in annotations.listed)
        self.setVisible(bool(annotations.candidates))
        suffix = (
            f" score {annotations.threshold:.2f} or more"
            if math.isfinite(annotations.threshold)
            else " shown"
        )
        if not annotations.candidates_shown:
            suffix = " shown. Press K to show them."
        self.count_label.setText(f"{listed_count} of {len(annotations.candidates)} candidates{suffix}")
        for button in self._buttons:
            button.setEnabled(annotations.selected is not None and annotations.selected.finding.candidate)

    def _set_threshold(self, step: int) -> None:
        # Detector scores can lie outside the range 0 to 1.
        scores = [0.0, 1.0, *(finding.detector_score or 0.0 for finding in self._annotations.candidates)]
        self._annotations.set_threshold(
            min(scores) + (max(scores) - min(scores)) * step / _SLIDER_STEPS if step else -math.inf
        )
