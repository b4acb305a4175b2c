"""The occlusion heat map of the selected lesion's score, computed on request."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal

from tomolens.core.finding import Finding
from tomolens.core.progress import ProgressCallback
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask

if TYPE_CHECKING:
    from tomolens.workflows.inference.occlusion_map import OcclusionMap


class ExplanationController(QObject):
    """`heat_map` is discarded when the selection or its score changes."""

    changed = Signal()

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        annotations: AnnotationController,
        models: ModelController,
    ) -> None:
        super().__init__(parent)
        self.heat_map: OcclusionMap | None = None
        self._status, self._annotations, self._models = status, annotations, models
        self._request: tuple[Finding, BackgroundTask] | None = None
        annotations.changed.connect(self._clear_if_stale)
        status.cancelled.connect(self.changed)

    @property
    def is_active(self) -> bool:
        return self.heat_map is not None or (self._request is not None and self._request[1].is_pending)

    def toggle(self) -> None:
        selected, model = self._annotations.selected, self._models.model
        if self.is_active:
            self._clear()
        elif selected and selected.finding.score and model:

            def compute(progress: ProgressCallback) -> "OcclusionMap":
                from tomolens.workflows.inference.occlusion_map import compute_occlusion_map

                return compute_occlusion_map(model, selected.stack, selected.finding.lesion, progress)

            task = self._models.pool.submit(
                compute, self._on_result, self._on_error, priority=Priority.DISPLAYED_SLICE, preemptible=True
            )
            self._request = selected.finding, self._status.track_task(task, "Explaining the score")
            self._annotations.jump_to(selected.finding.id)
        else:
            self._status.show_message("Select a lesion that has a score to see its heat map.")
        self.changed.emit()

    def _on_result(self, heat_map: "OcclusionMap") -> None:
        self.heat_map = heat_map
        self.changed.emit()

    def _on_error(self, error: Exception) -> None:
        self._status.show_error(error)
        self.changed.emit()

    def _clear(self) -> None:
        if self._request:
            self._request[1].cancel()
        self._request = self.heat_map = None

    def _clear_if_stale(self) -> None:
        if self._request:
            finding, selected = self._request[0], self._annotations.selected
            if selected is None or (selected.finding.id, selected.finding.score) != (
                finding.id,
                finding.score,
            ):
                self._clear()
                self.changed.emit()
