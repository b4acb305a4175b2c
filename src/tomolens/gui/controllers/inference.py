"""The queue of lesions to classify."""

from collections.abc import Iterable
from functools import partial

from qtpy.QtCore import QObject, Signal

from tomolens.core.errors import format_error
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback
from tomolens.core.score import Aggregate, Score
from tomolens.core.stack import Stack
from tomolens.gui.controllers.annotations import Annotation, AnnotationController
from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, WorkerPool
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.models.interfaces import LesionClassifier
from tomolens.workflows.datasets.second_view import select_second_view

_SecondView = tuple[Stack, Lesion] | None


class InferenceController(QObject):
    """`changed` is emitted for the queue and the model. Scores go to the store, then to `scored`."""

    changed = Signal()
    scored = Signal(object, object)  # Annotation, Score

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        file_pool: WorkerPool,
        viewports: ViewportController,
        annotations: AnnotationController,
        models: ModelController,
    ) -> None:
        super().__init__(parent)
        self._status, self._file_pool, self._viewports = status, file_pool, viewports
        self._annotations, self._models = annotations, models
        self._queued_priorities: dict[str, Priority] = {}  # of findings that wait for the model to load
        self._requests: dict[str, tuple[Annotation, BackgroundTask]] = {}
        self._second_views: dict[str, _SecondView] = {}  # that each finding was scored with
        self.is_deferred = False  # whether `classify_all` waits for the file pool
        annotations.changed.connect(self._discard_stale_results)
        annotations.outline_proposed.connect(lambda id: self.classify([id]))
        file_pool.task_finished.connect(self._resume_classify_all)
        models.changed.connect(self.changed)
        models.replaced.connect(lambda: self._queued_priorities.clear())
        models.loaded.connect(self._submit_queued)
        for signal in (status.cancelled, models.load_failed):
            signal.connect(self._clear_queue)

    def is_scoring(self, id: str) -> bool:
        return id in self._queued_priorities or (id in self._requests and self._requests[id][1].is_pending)

    def set_aggregate(self, aggregate: Aggregate) -> None:
        """Change the ensemble's aggregate, and classify the scored lesions again."""
        if aggregate != self._models.aggregate:
            findings = [annotation.finding for annotation in self._annotations.all]
            ids = [finding.id for finding in findings if finding.score or self.is_scoring(finding.id)]
            for id in list(self._requests):
                self._cancel_request(id)
            self._models.set_aggregate(aggregate)
            self.classify(ids, Priority.ALL_LESIONS)

    def classify_selected(self) -> None:
        if annotation := self._annotations.selected:
            self.classify([annotation.finding.id])
        else:
            self._status.show_message("Select a lesion first, or mark one: press M and click on it.")

    def classify_all(self) -> None:
        """Classify the unscored lesions, or all if none is unscored, once no task can still add boxes."""
        self.is_deferred = self._file_pool.is_busy
        if self.is_deferred:
            return
        if findings := [annotation.finding for annotation in self._annotations.listed]:
            findings = [finding for finding in findings if not finding.score] or findings
            self.classify([finding.id for finding in findings], Priority.ALL_LESIONS)
        elif not self._status.is_warning:
            self._status.show_message(
                "There is nothing to classify. Press M, then click on a mass or drag a box."
            )

    def classify(self, ids: Iterable[str], priority: Priority = Priority.SELECTED_LESION) -> None:
        self._status.show_message("")
        self._viewports.stop_prefetch()
        self.enqueue(ids, priority)

    def enqueue(self, ids: Iterable[str], priority: Priority) -> None:
        """As `classify`, but not as a user action: the status message and the prefetch are unaffected."""
        self._queued_priorities.update(dict.fromkeys(ids, priority))
        if self._models.model:
            self._submit_queued()
        elif self._queued_priorities:
            self._models.load_model()
        self.changed.emit()

    def _resume_classify_all(self) -> None:
        if self.is_deferred:
            self.classify_all()

    def _clear_queue(self) -> None:
        self._queued_priorities, self.is_deferred = {}, False
        self.changed.emit()

    def _cancel_request(self, id: str) -> None:
        if request := self._requests.pop(id, None):
            request[1].cancel()

    def _submit_queued(self) -> None:
        priorities, self._queued_priorities = self._queued_priorities, {}
        for id, priority in priorities.items():
            if (model := self._models.model) and (
                annotation := self._annotations.get(id, include_hidden=True)
            ):
                self._cancel_request(id)
                second_view = self._second_views[id] = self._get_second_view(annotation)
                classify = partial(_classify_lesion, model, annotation, self._models.aggregate, second_view)
                on_result = partial(self._on_result, annotation)
                task = self._models.pool.submit(classify, on_result, on_result, priority=priority)
                self._requests[id] = annotation, self._status.track_task(task, "Classifying")

    def _get_second_view(self, annotation: Annotation) -> _SecondView:
        """Return the linked lesion in another view, which is scored together with `annotation`."""
        if not annotation.finding.link:
            return None
        findings = [(other.stack, other.finding) for other in self._annotations.all]
        return select_second_view(annotation.stack, annotation.finding, findings)

    def _on_result(self, annotation: Annotation, result: Score | Exception) -> None:
        finding = annotation.finding
        del self._requests[finding.id]
        if self._annotations.store.record_result(finding.id, finding.lesion, result):
            if isinstance(result, Exception):
                self._status.show_message(
                    f"Lesion {annotation.number}: {format_error(result)}", is_warning=True
                )
            else:
                self.scored.emit(annotation, result)
            if self._annotations.selected is None and not finding.candidate:
                self._annotations.select(finding.id)
        self.changed.emit()

    def _discard_stale_results(self) -> None:
        """Cancel requests whose lesion or metadata changed, and redo scores whose second view changed."""
        for id, (requested, _) in list(self._requests.items()):
            current = self._annotations.get(id, include_hidden=True)
            inputs = current and (current.finding.lesion, current.stack.info)
            if inputs != (requested.finding.lesion, requested.stack.info):
                self._cancel_request(id)
        for annotation in self._annotations.all:
            if annotation.finding.score:  # a restored score has no request
                self._second_views.setdefault(annotation.finding.id, self._get_second_view(annotation))
        for id in list(self._second_views):
            current = self._annotations.get(id, include_hidden=True)
            if (
                current
                and id in self._second_views
                and self._get_second_view(current) != self._second_views[id]
            ):
                needs_score = current.finding.score is not None or self.is_scoring(id)
                del self._second_views[id]
                self._cancel_request(id)
                self._annotations.store.clear_scores(finding_id=id)
                if needs_score:
                    self.enqueue([id], Priority.ALL_LESIONS)


def _classify_lesion(
    model: LesionClassifier,
    annotation: Annotation,
    aggregate: Aggregate,
    second_view: _SecondView,
    progress: ProgressCallback,
) -> Score:
    lesion = annotation.finding.lesion
    return model.classify(annotation.stack, lesion, aggregate, progress=progress, partner=second_view)
