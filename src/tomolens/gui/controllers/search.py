"""The search of the displayed images for lesions, and of the next case in the background."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from qtpy.QtCore import QObject, Qt, Signal

from tomolens.core.errors import ImageError, LesionError, format_error
from tomolens.core.finding import Finding
from tomolens.core.formatting import format_count, format_view
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback
from tomolens.core.stack import Stack
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.models.detection.manifest import DetectorManifest
from tomolens.workflows.inference.caching_detector import CachingDetector
from tomolens.workflows.inference.hit_merging import Candidate, is_overlapping
from tomolens.workflows.inference.lesion_search import search_stack

_STAGE = "Finding lesions"
_DUPLICATE_SLICE_TOLERANCE = 2
_LIMITATION = "The detector misses some lesions, so read every slice."
_STOPPED_SUMMARY = "The search stopped before it was complete. Press L to continue it."


@dataclass(eq=False)
class _Search:
    stacks: list[Stack]
    detector: CachingDetector
    manifest: DetectorManifest
    added_count: int = 0
    duplicate_count: int = 0
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class SearchController(QObject):
    """Adds each candidate to the store as it is found, and queues it for classification.

    Attributes
    ----------
    summary
        The outcome of the open case's last search; empty if there was none.
    is_automatic
        Whether each case is searched when it opens, and then the next case in the background.
    """

    changed = Signal()
    _candidate_found = Signal(object, object, object)  # _Search, Stack, Candidate

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        worklist: WorklistController,
        viewports: ViewportController,
        case: CaseController,
        annotations: AnnotationController,
        models: ModelController,
        inference: InferenceController,
    ) -> None:
        super().__init__(parent)
        self._status, self._worklist, self._viewports, self._case = status, worklist, viewports, case
        self._annotations, self._models, self._inference = annotations, models, inference
        self.summary, self.is_automatic = "", False
        self._is_deferred = False  # whether a search waits for the model or the viewports
        self._active: tuple[_Search, BackgroundTask] | None = None
        self._next_case_task: BackgroundTask | None = None
        self._detector: CachingDetector | None = None
        self._case_stacks = dict(case.stacks)
        self._proposed_boxes: dict[str, list[Lesion]] = defaultdict(list)  # including dismissed ones
        self._candidate_found.connect(self._add_candidate, Qt.ConnectionType.QueuedConnection)
        case.changed.connect(self._on_case_changed)
        viewports.layout_changed.connect(self._submit_deferred)
        models.loaded.connect(self._submit_deferred)
        models.replaced.connect(self._on_model_replaced)
        for signal in (status.cancelled, models.load_failed):
            signal.connect(self._cancel)

    @property
    def is_searching(self) -> bool:
        return self._is_deferred or self._active is not None

    def find_lesions(self) -> None:
        """Search the displayed images, once the model has loaded."""
        card = self._models.manifest
        if not self._case.stacks:
            self._status.show_message("Open a study before you search it for lesions.")
        elif card is None:
            self._status.show_message("No model is selected. Choose one in the Model menu.", is_warning=True)
        elif card.detector is None:
            self._status.show_message(
                f"The model {card.name} has no detector, so nothing was searched. Use the bundled model, "
                "or mark lesions yourself: press M and click on one.",
                is_warning=True,
            )
        elif not self.is_searching:
            self._is_deferred, self.summary = True, ""
            self._annotations.set_candidates_shown(True)
            if self._models.model is None:
                self._models.load_model()
            self._submit_deferred()
            self.changed.emit()

    def toggle_automatic(self) -> None:
        self.is_automatic = not self.is_automatic
        if not self.is_automatic:
            self._cancel_next_case()
        elif self._case.stacks:
            self.find_lesions()
        self.changed.emit()

    def _submit_deferred(self) -> None:
        displayed_ids = [viewport.stack.fingerprint for viewport in self._viewports.all]
        is_displayed = displayed_ids and self._case.stacks.keys() >= set(displayed_ids)
        if not (self._is_deferred and is_displayed and self._models.model):
            return
        self._is_deferred = False
        stacks = [self._case.stacks[image_id] for image_id in displayed_ids]
        active_id = self._viewports.active and self._viewports.active.stack.fingerprint
        search = self._create_search(sorted(stacks, key=lambda stack: stack.fingerprint != active_id))
        if search is None:  # the loaded model differs from the manifest that was read before
            self.find_lesions()
            self.changed.emit()
            return
        self._cancel_next_case()
        task = self._models.pool.submit(
            partial(self._run_search, search),
            lambda _: self._finish_search(search),
            self._on_error,
            priority=Priority.SEARCH,
            suspendable=True,
        )
        self._active = search, self._status.track_task(task, _STAGE)
        self._inference.enqueue(
            [finding.id for finding in self._annotations.candidates if not finding.score],
            Priority.ALL_LESIONS,
        )

    def _create_search(self, stacks: list[Stack]) -> _Search | None:
        model = self._models.model
        if model is None or model.card.detector is None:
            return None
        self._detector = self._detector or CachingDetector(model)
        return _Search(stacks, self._detector, model.card.detector)

    def _run_search(self, search: _Search, progress: ProgressCallback) -> None:
        """Runs on the inference thread. An image that cannot be searched does not stop the others."""
        slice_count, slice_offset = sum(map(len, search.stacks)), 0

        def report_progress(_stage: str, completed: int, _total: int) -> None:
            progress(_STAGE, slice_offset + completed, slice_count)

        for stack in search.stacks:
            threshold = search.manifest.get_thresholds(stack.info.image_type).candidate
            notes: list[str] = []
            try:
                for candidate in search_stack(
                    search.detector, stack, threshold, report_progress, notes.append
                ):
                    self._candidate_found.emit(search, stack, candidate)
            except (ImageError, LesionError) as error:
                search.errors.append(f"{format_view(stack)}: {format_error(error)}")
            search.notes += [f"{format_view(stack)}: {note}" for note in notes]
            slice_offset += len(stack)

    def _add_candidate(self, search: _Search, stack: Stack, candidate: Candidate) -> None:
        if not (self._active and self._active[0] is search and self._active[1].is_pending):
            return
        store, proposed_boxes = self._annotations.store, self._proposed_boxes[stack.fingerprint]
        known_boxes = [
            *(finding.lesion for finding in store.get_findings(stack.fingerprint)),
            *proposed_boxes,
        ]
        if any(_is_duplicate(candidate, box) for box in known_boxes):
            search.duplicate_count += 1
            return
        finding = Finding(candidate.lesion, detector_score=candidate.score, candidate=True)
        proposed_boxes.append(candidate.lesion)
        search.added_count += 1
        store.restore(stack.fingerprint, [finding])  # not an undo step, so Undo reverts the user's last edit
        self._inference.enqueue([finding.id], Priority.ALL_LESIONS)

    def _finish_search(self, search: _Search) -> None:
        self._active, self.summary = None, _format_summary(search)
        if search.errors:
            self._status.show_warnings(search.errors)
        if self.is_automatic:
            self._search_next_case()
        self.changed.emit()

    def _on_error(self, error: Exception) -> None:
        self._cancel()
        self._status.show_error(error)

    def _search_next_case(self) -> None:
        """Fill the detector's cache. The case's own search adds the candidates and reports any error."""
        index = self._worklist.case_index
        if index is None or index + 1 == len(self._worklist.cases):
            return
        if search := self._create_search(self._worklist.cases[index + 1].select_stacks_to_hang()):
            self._next_case_task = self._models.pool.submit(
                partial(self._run_search, search),
                lambda _: None,
                lambda _: None,
                priority=Priority.NEXT_CASE,
                suspendable=True,
            )

    def _cancel_next_case(self) -> None:
        if self._next_case_task:
            self._next_case_task.cancel()
            self._next_case_task = None

    def _cancel(self) -> None:
        self._cancel_next_case()
        if self.is_searching:
            if self._active:
                self._active[1].cancel()
            self._active, self._is_deferred, self.summary = None, False, _STOPPED_SUMMARY
            self.changed.emit()

    def _on_model_replaced(self) -> None:
        self._detector, self.summary = None, ""
        self._cancel()
        self.changed.emit()

    def _on_case_changed(self) -> None:
        previous, self._case_stacks = self._case_stacks, dict(self._case.stacks)
        if previous.keys() != self._case_stacks.keys():
            self._cancel()
            self.summary = ""
            if self.is_automatic and self._case_stacks:
                self.find_lesions()
            self.changed.emit()
        elif any(stack.info != self._case_stacks[image_id].info for image_id, stack in previous.items()):
            self.summary = ""  # the detector's input and threshold depend on the metadata
            self._cancel()
            self.changed.emit()


def _is_duplicate(candidate: Candidate, box: Lesion) -> bool:
    slice_distance = max(candidate.first_slice - box.slice, box.slice - candidate.last_slice)
    return slice_distance <= _DUPLICATE_SLICE_TOLERANCE and is_overlapping(candidate.lesion, box)


def _format_summary(search: _Search) -> str:
    found = format_count(search.added_count, "new candidate")
    if search.duplicate_count:
        found += f", and {search.duplicate_count} already marked, listed or dismissed"
    images = format_count(len(search.stacks), "image")
    outcome = (
        f"The search of {images} is incomplete. It found {found}."
        if search.errors
        else f"The search of {images} found {found}."
    )
    is_empty = not (search.added_count or search.duplicate_count)
    caveat = ["This does not mean that the case is normal."] if is_empty else []
    return " ".join([outcome, *search.errors, *search.notes, *caveat, _LIMITATION])
