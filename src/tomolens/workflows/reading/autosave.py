"""Automatic saving of findings, and their restoration when an image is reopened."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tomolens.core.errors import TomoLensError, format_error
from tomolens.core.finding import Finding
from tomolens.core.finding_store import FindingStore
from tomolens.core.stack import Stack
from tomolens.io.annotations.files import (
    AnnotationFileError,
    CorruptAnnotationFileError,
    edit_annotation_file,
    get_annotation_path,
    list_annotation_files,
    read_annotation_file,
)
from tomolens.io.annotations.matching import LocatedAnnotations, locate_annotations
from tomolens.io.annotations.merge import merge_edits
from tomolens.io.annotations.schema import SavedFinding, SavedImage, SavedOverrides
from tomolens.io.annotations.slice_mapping import (
    add_slice_ids,
    is_same_image,
    list_unidentified_slices,
    map_findings,
    store_findings,
)
from tomolens.io.error_log import log_unexpected_error
from tomolens.io.read import read_stack
from tomolens.io.tables.metadata_overrides import MetadataOverrides
from tomolens.utils.app_directories import restrict_data_directory

_CLOSE_TIMEOUT_S = 3  # limits slice IDs only; any that remain are added when the image is next opened


@dataclass
class _ImageState:
    """The state of one image. The last three fields belong to the writer thread unless it is idle."""

    path: Path
    stack: Stack
    file_view: str | None
    scored_findings: list[Finding]
    overrides: MetadataOverrides
    written_findings: dict[str, SavedFinding]
    copy_ids: dict[str, str] = field(default_factory=dict)


class Autosave:
    """Saves a store's findings on a background thread. Call it from the thread that owns the store.

    `on_error` receives a message for each annotation file that cannot be read. `failure_message` is non-empty
    while changes are unsaved. A failed write is retried at the next change, by `retry` and by `close`.
    """

    def __init__(self, store: FindingStore, on_error: Callable[[str], None]) -> None:
        self._store, self._on_error = store, on_error
        self._attached: dict[str, _ImageState] = {}
        self._model_identity: str | None = None
        self._pending: dict[str, tuple[Stack, list[Finding]]] = {}
        self._pending_lock = threading.Lock()
        self._unidentified: dict[str, Stack] = {}  # images that lack slice IDs; writer thread only
        self.failure_message = ""
        self.is_closed = False
        self._writer = ThreadPoolExecutor(1, "tomolens-autosave")
        self._last_write = self._writer.submit(restrict_data_directory)
        self._unsubscribe = store.subscribe(self._queue_write)

    def attach(self, stack: Stack) -> Stack:
        """Restore an image's findings, once, and return the stack with its saved metadata overrides.

        Call `preload_saved_findings` on a worker thread first. Failures are reported to `on_error`.
        """
        return self._attach(stack, ())

    def attach_all(self, stacks: Sequence[Stack]) -> dict[str, Stack]:
        """Attach `stacks` and return them by fingerprint. An image's first encoding receives its findings."""
        attached: dict[str, Stack] = {}
        for stack in stacks:
            attached[stack.fingerprint] = self._attach(stack, tuple(attached))
        return attached

    def _attach(self, stack: Stack, preferred_ids: Sequence[str]) -> Stack:
        image_id = stack.fingerprint
        if state := self._attached.get(image_id):
            overrides = MetadataOverrides.from_stack(state.stack)
            stack = _apply_overrides(stack, overrides, state.file_view)
            if MetadataOverrides.from_stack(stack) != overrides or stack.info.path != state.stack.info.path:
                self.update_stack(stack)
            if self._unload_other_encodings(state.path, (image_id, *preferred_ids)):
                self._load_findings(state, self._locate_annotations(stack))
            return stack
        located = self._locate_annotations(stack)
        if self._unload_other_encodings(located.path, preferred_ids):
            located = self._locate_annotations(stack)
        saved = located.saved or SavedImage(image=image_id, shape=stack.shape)
        overrides = saved.traits.to_overrides()
        file_view = saved.file_view or (None if stack.info.duke else stack.info.view)
        stack = _apply_overrides(stack, overrides, file_view)
        has_findings = bool(self._store.get_findings(image_id))
        self._load_findings(_ImageState(located.path, stack, file_view, [], overrides, {}), located)
        is_outdated = (
            saved.path != _get_path_text(stack)
            or overrides != MetadataOverrides.from_stack(stack)
            or image_id not in saved.encodings
        )
        if has_findings or (saved.findings and (is_outdated or list_unidentified_slices(saved, stack))):
            self._queue_write({image_id})
        return stack

    def _load_findings(self, state: _ImageState, located: LocatedAnnotations) -> None:
        image_id, shape = state.stack.fingerprint, state.stack.shape
        new_findings = {id: saved for id, saved in located.findings.items() if not self._store.get(id)}
        findings = [saved.to_finding(id, shape) for id, saved in new_findings.items()]
        state.written_findings = state.written_findings | new_findings
        if located.saved and _are_scores_compatible(
            located.saved.traits.to_overrides(), MetadataOverrides.from_stack(state.stack)
        ):
            state.scored_findings = findings
        self._store.restore(image_id, (finding.with_result(None) for finding in findings))
        self._attached[image_id] = state
        self._restore_scores(state)
        if located.problem:
            self._on_error(located.problem)

    def _unload_other_encodings(self, path: Path, kept_ids: Sequence[str]) -> bool:
        """Unload the findings of the file `path` from images not in `kept_ids`. Return whether any were.

        The store contains each finding once, so a finding moves to the most recently opened encoding.
        """
        other_ids = [
            image_id
            for image_id, state in self._attached.items()
            if state.path == path and image_id not in kept_ids and self._store.get_findings(image_id)
        ]
        if other_ids:
            self._writer.submit(self._write_pending).result()
        if not other_ids or self.failure_message:  # unsaved findings exist only in the store
            return False
        for image_id in other_ids:
            # With `written_findings` empty, unloading from the store deletes nothing on disk.
            self._attached[image_id] = replace(
                self._attached[image_id], scored_findings=[], written_findings={}, copy_ids={}
            )
            self._store.unload(image_id)
        return True

    def update_stack(self, stack: Stack) -> None:
        """Save an attached image's metadata overrides, and clear its scores if the overrides affect them."""
        state = self._attached[stack.fingerprint]
        previous, state.stack = MetadataOverrides.from_stack(state.stack), stack
        if not _are_scores_compatible(previous, MetadataOverrides.from_stack(stack)):
            state.scored_findings = []
            self._store.clear_scores(stack.fingerprint)
        self._queue_write({stack.fingerprint})

    def set_model_identity(self, identity: str) -> None:
        """Restore the saved scores whose `Score.model` is `identity`, and clear all other scores.

        The model need not be loaded. No saved score is restored before this call.
        """
        self._model_identity = identity
        for finding in self._store.get_findings():
            if finding.score and finding.score.model != identity:
                self._store.record_result(finding.id, finding.lesion, None)
        for state in self._attached.values():
            self._restore_scores(state)

    def flush(self) -> None:
        """Wait until every change has been written, or its write has failed."""
        self._writer.submit(self._write_pending).result()
        self._writer.submit(self._write_all_slice_ids).result()

    def retry(self) -> None:
        if not self.is_closed and self._last_write.done():
            self._last_write = self._writer.submit(self._write_pending)

    def collect_findings(
        self, stacks: Iterable[Stack], on_problem: Callable[[str], None] | None = None
    ) -> list[tuple[Stack, Finding]]:
        """Like `load_saved_findings`, but including changes that could not be saved. Thread-safe."""

        def get_unsaved_findings() -> dict[str, tuple[Stack, list[Finding]]]:
            self._write_pending()
            with self._pending_lock:
                return dict(self._pending)

        pending, annotations = self._writer.submit(get_unsaved_findings).result(), []
        for image_id, stack in {stack.fingerprint: stack for stack in stacks}.items():
            if image_id in pending:
                annotations += [(pending[image_id][0], finding) for finding in pending[image_id][1]]
            else:
                annotations += load_saved_findings([stack], on_problem)
        return _deduplicate(annotations)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._unsubscribe()
            self._writer.shutdown()
            self._write_pending()  # on this thread, because executors accept no work at interpreter shutdown
            self._write_all_slice_ids(time.monotonic() + _CLOSE_TIMEOUT_S)
            if self.failure_message:
                logging.getLogger("tomolens").warning(
                    "The last changes were not saved. %s", self.failure_message
                )

    def _locate_annotations(self, stack: Stack) -> LocatedAnnotations:
        try:
            return locate_annotations(stack)
        except CorruptAnnotationFileError as error:
            self._on_error(f"{error} The file is kept, and new annotations are saved separately.")
        except (AnnotationFileError, OSError) as error:
            self._on_error(format_error(error))
        return LocatedAnnotations(get_annotation_path(stack.fingerprint), None, {})

    def _restore_scores(self, state: _ImageState) -> None:
        for saved in state.scored_findings:
            current = self._store.get(saved.id)
            if current and not current.score and saved.score and saved.score.model == self._model_identity:
                self._store.record_result(saved.id, saved.lesion, saved.score)

    def _queue_write(self, image_ids: set[str]) -> None:
        with self._pending_lock:
            for image_id in image_ids & self._attached.keys():
                self._pending[image_id] = self._attached[image_id].stack, self._store.get_findings(image_id)
        self._writer.submit(self._write_pending)

    def _write_pending(self) -> None:
        with self._pending_lock:
            batch, self._pending = self._pending, {}
        failure_message = ""
        for image_id, (stack, findings) in batch.items():
            try:
                saved = _write_annotation_file(self._attached[image_id], stack, findings)
                if list_unidentified_slices(saved, stack):
                    self._unidentified[image_id] = stack
            except Exception as error:  # the user must learn of any failure to save, whatever its cause
                log_unexpected_error(error)
                failure_message = format_error(error)
                with self._pending_lock:
                    self._pending.setdefault(image_id, (stack, findings))
        self.failure_message = failure_message
        self._schedule_slice_ids()

    def _schedule_slice_ids(self) -> None:
        """Slice IDs require decoding, so they are written after the findings, in one task per image."""

        def run_task() -> None:
            if not self.is_closed:
                self._write_slice_ids()
                self._schedule_slice_ids()

        if self._unidentified:
            with suppress(RuntimeError):  # the executor has shut down
                self._writer.submit(run_task)

    def _write_all_slice_ids(self, deadline: float = float("inf")) -> None:
        while self._unidentified and time.monotonic() < deadline:
            self._write_slice_ids()

    def _write_slice_ids(self) -> None:
        """Write the slice IDs of the last edited image. A failure is retried at its next edit or opening."""
        if not self._unidentified:
            return
        image_id, stack = self._unidentified.popitem()
        path = self._attached[image_id].path
        try:
            if saved := read_annotation_file(path):
                add_slice_ids(saved, stack)
        except Exception as error:
            log_unexpected_error(error)


def preload_saved_findings(stack: Stack) -> None:
    """Read and decode what `Autosave.attach` needs. Call it on a worker thread. Raises `ImageError`."""
    with suppress(AnnotationFileError, OSError):  # `attach` reports these
        locate_annotations(stack)


def load_saved_findings(
    stacks: Iterable[Stack] | None = None, on_problem: Callable[[str], None] | None = None
) -> list[tuple[Stack, Finding]]:
    """Load the saved findings of `stacks`, or of every annotated image, with their scores from any model.

    Findings whose image or slice is missing are reported to `on_problem` and omitted. Without `on_problem`,
    `AnnotationFileError` is raised, so that no export is silently incomplete.
    """
    annotations = []
    sources: Iterable[Stack | Path] = list_annotation_files() if stacks is None else stacks
    for source in sources:
        try:
            stack = _reopen_image(source) if isinstance(source, Path) else source
            if stack is None:
                continue
            located = locate_annotations(stack)
            if located.saved:
                stack = _apply_overrides(stack, located.saved.traits.to_overrides(), located.saved.file_view)
            annotations += [
                (stack, saved.to_finding(id, stack.shape)) for id, saved in located.findings.items()
            ]
            if located.problem:
                raise AnnotationFileError(located.problem)
        except (TomoLensError, OSError) as error:
            if on_problem is None:
                raise AnnotationFileError(format_error(error)) from error
            on_problem(format_error(error))
    return _deduplicate(annotations)


def _deduplicate(annotations: list[tuple[Stack, Finding]]) -> list[tuple[Stack, Finding]]:
    """Two encodings of one image share their findings, and the first keeps them."""
    by_id: dict[str, tuple[Stack, Finding]] = {}
    for stack, finding in annotations:
        by_id.setdefault(finding.id, (stack, finding))
    return list(by_id.values())


def _reopen_image(path: Path) -> Stack | None:
    """Open the image of the annotation file `path`. Return None if the file contains no findings."""
    saved = read_annotation_file(path)
    if not (saved and saved.findings):
        return None
    if saved.path and Path(saved.path).exists():
        stack = read_stack(saved.path)
        if is_same_image(saved, stack) and locate_annotations(stack).path == path:
            return stack
    reason = f"is no longer at {saved.path}" if saved.path else "was not opened from a file"
    raise AnnotationFileError(f"An image with saved lesions {reason}. Open it to include them.")


def _apply_overrides(stack: Stack, saved: MetadataOverrides, file_view: str | None) -> Stack:
    """The stack's current metadata takes precedence, except for a header view that the user overrode."""
    current = replace(MetadataOverrides.from_stack(stack), image_type=stack.info.stated_image_type)
    if saved.image_type == stack.info.image_type:
        saved = replace(saved, image_type=None)  # it may come from the header rather than from the user
    if current.view == file_view:
        current = replace(current, view=None)
    return current.with_defaults(saved).apply_to(stack)


def _are_scores_compatible(first: MetadataOverrides, second: MetadataOverrides) -> bool:
    return replace(first, view=None) == replace(second, view=None)


def _get_path_text(stack: Stack) -> str | None:
    return str(stack.info.path.absolute()) if stack.info.path else None


def _remove_scores(findings: dict[str, SavedFinding]) -> dict[str, SavedFinding]:
    return {id: finding.model_copy(update={"score": None}) for id, finding in findings.items()}


def _write_annotation_file(state: _ImageState, stack: Stack, findings: list[Finding]) -> SavedImage:
    current = {finding.id: SavedFinding.from_finding(finding, len(stack)) for finding in findings}
    # Version 1 stored more columns, which an edit must not drop.
    for id in current.keys() & state.written_findings.keys():
        current[id] = current[id].model_copy(update={"columns": state.written_findings[id].columns})
    overrides, copy_ids = MetadataOverrides.from_stack(stack), dict(state.copy_ids)
    default = SavedImage(image=state.path.stem, shape=stack.shape)
    with edit_annotation_file(state.path, default) as saved:
        is_new = saved is default  # a lost or corrupt file does not mean that its findings were deleted
        if is_new or overrides != state.overrides:
            if not _are_scores_compatible(saved.traits.to_overrides(), overrides):
                saved.findings = _remove_scores(saved.findings)
            saved.traits, saved.file_view = SavedOverrides.from_overrides(overrides), state.file_view
        if not _are_scores_compatible(saved.traits.to_overrides(), overrides):  # another window changed them
            current = _remove_scores(current)
        saved.path = _get_path_text(stack) or saved.path
        stored = map_findings(saved, stack)
        base = {} if is_new else state.written_findings
        store_findings(saved, stack, stored, merge_edits(stored, base, current, copy_ids))
    state.written_findings, state.overrides, state.copy_ids = current, overrides, copy_ids
    return saved
