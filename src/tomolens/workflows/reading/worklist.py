"""Grouping of images into the cases of a worklist, from headers only, and each case's done status."""

import hashlib
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tomolens.core.errors import TomoLensError
from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.io.annotations.matching import has_unrestored_findings
from tomolens.io.read import AnyPath, find_stacks
from tomolens.io.views import get_display_rank
from tomolens.utils.app_directories import get_data_directory
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.execution.provenance import compute_digest

_PROCESS_TOKEN = uuid.uuid4().hex
_STANDARD_VIEWS = (("r", "cc"), ("l", "cc"), ("r", "mlo"), ("l", "mlo"))


@dataclass(frozen=True, repr=False)
class Case:
    """One study, or one image that belongs to no study.

    Attributes
    ----------
    key
        A hash that does not identify the patient. For a DICOM study it is independent of the file paths.
    stacks
        RCC, LCC, RMLO, LMLO and then other views; within a view, ordered by display rank.
    """

    key: str
    patient_id: str
    patient_name: str
    study_date: str
    stacks: list[Stack]

    @cached_property
    def file_state(self) -> bytes:
        """A hash of each file's size and modification time, which re-encoding changes and a move keeps."""
        states = []
        for stack in self.stacks:
            for path in filter(None, stack.info.files or (stack.info.path,)):
                with suppress(OSError):
                    status = path.stat()
                    states.append((status.st_size, status.st_mtime_ns))
        return compute_digest(sorted(states)).encode()

    def select_stacks_to_hang(self) -> list[Stack]:
        """Return at most four stacks: the best-ranked of each view, with the standard views first."""
        selected: list[Stack] = []
        for stack in self.stacks:
            info = stack.info
            same_projection = [other.info for other in selected if other.info.projection == info.projection]
            if info.side:
                is_selected = all(other.side != info.side for other in same_projection)
            else:  # two equally ranked images of an unknown side may be the two breasts
                has_capacity = len(same_projection) < 2 or not info.projection
                is_selected = has_capacity and all(
                    get_display_rank(info) <= get_display_rank(other) for other in same_projection
                )
            if is_selected:
                selected.append(stack)
        return selected[: len(_STANDARD_VIEWS)]

    def get_stack_titles(self) -> list[str]:
        """Return a title for each of `stacks`. Duplicate titles are numbered in order of acquisition."""
        counts = Counter(stack.info.title for stack in self.stacks)
        remaining, titles = counts.copy(), []
        for title in (stack.info.title for stack in self.stacks):
            titles.append(f"{title} ({remaining[title]} of {counts[title]})" if counts[title] > 1 else title)
            remaining[title] -= 1
        return titles


@dataclass(frozen=True)
class Worklist:
    """Cases sorted by patient and date, and an error message for each file that could not be opened."""

    cases: list[Case]
    problems: list[str]


def scan_worklist(paths: Iterable[AnyPath], progress: ProgressCallback = ignore_progress) -> Worklist:
    """Find the cases in the files and directories `paths`, recursively and without reading pixels."""
    scan = find_stacks(paths, progress)
    return Worklist(group_into_cases(scan.stacks), scan.problems)


def group_into_cases(stacks: Iterable[Stack]) -> list[Case]:
    """Group `stacks` by study, in order of patient and date."""
    from natsort import natsorted

    studies: dict[str, list[Stack]] = defaultdict(list)
    for stack in stacks:
        studies[_get_study_key(stack)].append(stack)
    cases = [_build_case(study_key, study_stacks) for study_key, study_stacks in studies.items()]
    return natsorted(
        cases, key=lambda case: (case.patient_id, case.study_date, str(case.stacks[0].info.path))
    )


def is_case_done(case: Case) -> bool:
    """Whether the case was marked done, and no saved lesion has become unrestorable since.

    If the case's files have changed since it was marked, this reads those that have saved annotations.
    """
    try:
        marked_state = _get_done_marker_path(case).read_bytes()
    except OSError:
        return False
    if marked_state == case.file_state:
        return True
    try:
        if any(map(has_unrestored_findings, case.stacks)):
            return False
    except (TomoLensError, OSError):  # the saved annotations cannot be checked
        return False
    # The next call skips the check. Mode "r+b" cannot recreate a marker that another window has removed.
    with suppress(OSError), _get_done_marker_path(case).open("r+b") as marker:
        marker.write(case.file_state)
    return True


def verify_done_marks(stacks: Iterable[Stack], progress: ProgressCallback = ignore_progress) -> None:
    """Perform the file reads that `is_case_done` may need for `stacks`. Call it on a worker thread."""
    for case in iter_with_progress(group_into_cases(stacks), "Checking saved work", progress):
        is_case_done(case)


def set_case_done(case: Case, done: bool) -> None:
    if done:
        with write_atomically(_get_done_marker_path(case)) as temporary_path:
            temporary_path.write_bytes(case.file_state)
    else:
        _get_done_marker_path(case).unlink(missing_ok=True)


def _get_done_marker_path(case: Case) -> Path:
    # One file per case, so that two windows cannot overwrite each other. Version 1 markers are empty.
    return get_data_directory() / "done" / case.key


def _get_study_key(stack: Stack) -> str:
    info = stack.info
    if info.study_uid:
        # The patient ID keeps apart two patients who were assigned the same Study Instance UID.
        return f"{info.study_uid} {info.patient_id}"
    # An in-memory array gets a key that cannot recur in another process.
    return str(info.path) if info.path else f"{_PROCESS_TOKEN} {id(stack.source)}"


def _build_case(study_key: str, stacks: list[Stack]) -> Case:
    # A view is repeated because the first acquisition was inadequate, so the latest comes first.
    latest_first = sorted(stacks, key=lambda stack: stack.info.acquisition_datetime, reverse=True)
    ordered = sorted(latest_first, key=_get_sort_key)
    info = ordered[0].info
    key = hashlib.sha256(study_key.encode(errors="surrogatepass")).hexdigest()[:32]
    return Case(key, info.patient_id, info.patient_name, info.study_date, ordered)


def _get_sort_key(stack: Stack) -> tuple[object, ...]:
    info = stack.info
    view = (info.side, info.projection)
    standard_index = _STANDARD_VIEWS.index(view) if view in _STANDARD_VIEWS else len(_STANDARD_VIEWS)
    view_order = not info.projection, info.projection or "", not info.side, info.side != "r"
    return standard_index, view_order, get_display_rank(info)
