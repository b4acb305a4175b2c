"""The cache of slice quality scores, and the scoring of the displayed slice."""

from collections import defaultdict

from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.errors import TomoLensError
from tomolens.core.progress import ProgressCallback
from tomolens.core.score import Score
from tomolens.core.stack import Stack
from tomolens.gui.controllers.annotations import Annotation
from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.previews import PreviewController
from tomolens.gui.controllers.rendering import RenderedSlice
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.models.interfaces import LesionClassifier

_DEBOUNCE_MS = 200  # slices that the user only scrolls past are not scored


class QualityController(QObject):
    """A quality is a score, the message of the error that prevented one, or None while unknown."""

    changed = Signal()

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        viewports: ViewportController,
        models: ModelController,
        previews: PreviewController,
    ) -> None:
        super().__init__(parent)
        self._status, self._viewports, self._models, self._previews = status, viewports, models, previews
        self._cache: dict[str, dict[int, float | str]] = defaultdict(dict)  # by image ID and slice index
        self._request: tuple[RenderedSlice, BackgroundTask] | None = None  # for the displayed slice
        self._is_score_all_deferred = False
        self._debounce_timer = QTimer(
            self, interval=_DEBOUNCE_MS, singleShot=True, timeout=self._score_displayed_slice
        )
        viewports.layout_changed.connect(self._clear_cached_errors)
        viewports.changed.connect(self._schedule_scoring)
        models.replaced.connect(self._on_model_replaced)
        models.loaded.connect(self._on_model_loaded)
        for signal in (models.changed, previews.changed):
            signal.connect(self.changed)
        for signal in (status.cancelled, models.load_failed):
            signal.connect(self._cancel_score_all)

    @property
    def is_busy(self) -> bool:
        return self._debounce_timer.isActive()

    @property
    def active_quality(self) -> float | str | None:
        return self.get_quality(self._viewports.active.rendered) if self._viewports.active else None

    def get_quality(self, rendered: RenderedSlice) -> float | str | None:
        if rendered.settings.distortion:
            return self._previews.result.quality if self._previews.result else None
        return self._cache[rendered.stack.fingerprint].get(rendered.slice_index)

    def get_slice_scores(self, stack: Stack) -> dict[int, float]:
        qualities = sorted(self._cache[stack.fingerprint].items())
        return {index: quality for index, quality in qualities if not isinstance(quality, str)}

    def record_score(self, annotation: Annotation, score: Score) -> None:
        """Cache the slice quality that a lesion's classification computed."""
        if score.quality is not None:
            self._cache[annotation.stack.fingerprint][annotation.finding.lesion.slice] = score.quality
            self.changed.emit()

    def score_all_slices(self) -> None:
        model = self._models.model
        self._is_score_all_deferred = model is None
        if model is None:
            self._models.load_model()
        elif viewport := self._viewports.active:
            for index in sorted(
                range(len(viewport.stack)), key=lambda index: abs(index - viewport.slice_index)
            ):
                if index not in self._cache[viewport.stack.fingerprint]:
                    task = self._submit_slice(model, viewport.stack, index, Priority.ALL_SLICES)
                    self._status.track_task(task, "Scoring slices")

    def _cancel_score_all(self) -> None:
        self._is_score_all_deferred = False

    def _on_model_replaced(self) -> None:
        self._request = None
        self._cache.clear()
        self._schedule_scoring()

    def _on_model_loaded(self) -> None:
        self._score_displayed_slice()
        if self._is_score_all_deferred:
            self.score_all_slices()

    def _clear_cached_errors(self) -> None:
        """An error may not recur after the image is reopened or its metadata changes."""
        for viewport in self._viewports.all:
            self._cache[viewport.stack.fingerprint] = {**self.get_slice_scores(viewport.stack)}

    def _schedule_scoring(self) -> None:
        viewport = self._viewports.active
        if self._request and (viewport is None or viewport.rendered is not self._request[0]):
            self._request[1].cancel()
            self._request = None
        if viewport and not self._request:
            self._debounce_timer.start()

    def _score_displayed_slice(self) -> None:
        viewport, model = self._viewports.active, self._models.model
        if viewport and self._models.manifest:
            self._models.load_model(retry=False)  # after a failure, only an explicit request retries
        if not viewport or not model or self._request or self.active_quality is not None:
            return
        if distortion := viewport.rendered.settings.distortion:
            task = self._previews.submit_preview(model, viewport.rendered, *distortion)
        else:
            task = self._submit_slice(model, viewport.stack, viewport.slice_index, Priority.DISPLAYED_SLICE)
        self._request = viewport.rendered, task

    def _submit_slice(
        self, model: LesionClassifier, stack: Stack, index: int, priority: int
    ) -> BackgroundTask:
        def compute(progress: ProgressCallback) -> float:
            return model.quality(stack, index, progress=progress)

        def on_result(quality: float | str) -> None:
            self._cache[stack.fingerprint][index] = quality
            self.changed.emit()

        def on_error(error: Exception) -> None:
            if isinstance(error, TomoLensError):
                on_result(str(error))
            else:  # possibly transient, such as a memory error, so it is not cached
                self._status.show_error(error)

        return self._models.pool.submit(compute, on_result, on_error, priority=priority, preemptible=True)
