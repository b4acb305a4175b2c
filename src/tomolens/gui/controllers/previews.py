"""The quality metrics of the distortion preview on screen."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QObject, Signal

from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.rendering import RenderedSlice
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.models.interfaces import LesionClassifier

if TYPE_CHECKING:
    from tomolens.workflows.inference.distortion_preview import DistortionPreview


class PreviewController(QObject):
    changed = Signal()

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        viewports: ViewportController,
        models: ModelController,
    ) -> None:
        super().__init__(parent)
        self._status, self._viewports, self._pool = status, viewports, models.pool
        self._latest: dict[RenderedSlice, DistortionPreview] = {}  # at most one entry
        models.replaced.connect(lambda: self._latest.clear())

    @property
    def result(self) -> "DistortionPreview | None":
        """The metrics of the active viewport's distorted slice, once they are computed."""
        return self._latest.get(self._viewports.active.rendered) if self._viewports.active else None

    def submit_preview(
        self, model: LesionClassifier, rendered: RenderedSlice, kind: str, level: float
    ) -> BackgroundTask:
        def compute(_progress: object) -> "DistortionPreview":
            from tomolens.workflows.inference.distortion_preview import compute_distortion_preview

            return compute_distortion_preview(model, rendered.stack, rendered.slice_index, kind, level)

        def on_result(preview: "DistortionPreview") -> None:
            self._latest = {rendered: preview}
            self.changed.emit()

        return self._pool.submit(
            compute, on_result, self._status.show_error, priority=Priority.DISPLAYED_SLICE
        )
