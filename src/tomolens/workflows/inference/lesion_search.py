"""The search of a volume or a mammogram for lesions. This module imports no torch."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from tomolens.core.errors import ImageError, LesionError
from tomolens.core.finding import Finding
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageKind
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.interfaces import LesionDetector
from tomolens.workflows.execution.prefetch import prefetch_slices
from tomolens.workflows.inference.hit_merging import Candidate, Hit, is_overlapping, merge_hits

__all__ = ["Candidate", "IncompleteSearchError", "compute_case_score", "search_stack"]

_STAGE = "Finding lesions"
_STEP_MM = 3.0
_DEFAULT_SLICE_SPACING_MM = 1.0
_MAX_STEP = 4  # the search looks two steps ahead, which must stay within the prefetched slices
_MIN_SAMPLED_SLICE_COUNT = 4
_REFINEMENT_THRESHOLD_RATIO = 0.5


class IncompleteSearchError(ImageError):
    """Some slices could not be searched. The candidates of the other slices are valid."""


def search_stack(
    detector: LesionDetector,
    stack: Stack,
    threshold: float,
    progress: ProgressCallback = ignore_progress,
    on_message: Callable[[str], None] = lambda message: None,
) -> Iterator[Candidate]:
    """Yield each candidate with a score of at least `threshold` once, as soon as it is final.

    The detector runs on one slice in every 3 mm, and on all slices around each peak of a hit's score.
    Every slice is decoded, so that a damaged one is always noticed. `on_message` receives a warning about
    empty slices at either end of the volume, which are common and are not a failure.

    Raises
    ------
    LesionError
        If the image must not be scored.
    IncompleteSearchError
        After the last candidate, if a slice is unreadable, or is empty between slices with tissue, or if no
        slice has tissue.
    """
    if stack.info.refusal_message:
        raise LesionError(stack.info.refusal_message)
    search = _SliceSearch(detector, stack, threshold * _REFINEMENT_THRESHOLD_RATIO, progress)
    yield from (candidate for candidate in merge_hits(search.iter_hits()) if candidate.score >= threshold)
    progress(_STAGE, len(stack), len(stack))
    search.report_skipped_slices(on_message)


def compute_case_score(findings: Iterable[Finding]) -> float | None:
    """Return the highest malignancy among the recognized lesions. None does not mean a normal case."""
    scores = (finding.score for finding in findings)
    return max((score.malignancy for score in scores if score and score.is_lesion_recognized), default=None)


class _SliceSearch:
    """Selects the slices to search, and records those that cannot be searched."""

    def __init__(
        self, detector: LesionDetector, stack: Stack, min_peak_score: float, progress: ProgressCallback
    ) -> None:
        self._detector, self._stack, self._progress = detector, stack, progress
        self._min_peak_score = min_peak_score
        self._read_errors: dict[int, str] = {}
        self._empty_indices: set[int] = set()
        self._completed_count = 0

    def iter_hits(self) -> Iterator[list[Hit]]:
        """Yield the hits of each searched slice, in slice order."""
        samples = ((skipped, index, self._detect_hits(index)) for skipped, index in self._iter_samples())
        previous_hits: list[Hit] = []
        was_refined = False
        sample = next(samples, None)
        while sample:
            (skipped_indices, index, hits), sample = sample, next(samples, None)
            adjacent_hits = previous_hits + (sample[2] if sample else [])
            is_refined = index in self._empty_indices or self._has_peak(hits, adjacent_hits)
            if is_refined or was_refined:
                yield from map(self._detect_hits, skipped_indices)
            yield hits
            previous_hits, was_refined, self._completed_count = hits, is_refined, index + 1

    def report_skipped_slices(self, on_message: Callable[[str], None]) -> None:
        indices = [index for index in range(len(self._stack)) if index not in self._empty_indices]
        if not indices:
            raise IncompleteSearchError("The image contains no tissue, so it was not searched.")
        interior_indices = {index for index in self._empty_indices if indices[0] < index < indices[-1]}
        if outer_indices := self._empty_indices - interior_indices:
            on_message(f"Not searched, because there is no tissue: {_format_slices(outer_indices)}.")
        causes = []
        if interior_indices:
            causes.append(f"There is no tissue in {_format_slices(interior_indices)}.")
        if self._read_errors:
            first_error = next(iter(self._read_errors.values()))
            causes.append(f"Decoding failed for {_format_slices(self._read_errors)}: {first_error}")
        if causes:
            skipped_count = len(interior_indices) + len(self._read_errors)
            summary = f"The search is incomplete: it skipped {skipped_count} of {len(self._stack)} slices."
            raise IncompleteSearchError(" ".join([summary, *causes]))

    def _iter_samples(self) -> Iterator[tuple[list[int], int]]:
        """Yield the usable slices that were skipped since the previous sample, and the next sample."""
        step, next_index, skipped_indices = _compute_step(self._stack), 0, []
        with prefetch_slices([(self._stack, index) for index in range(len(self._stack))]) as advance:
            for index in range(len(self._stack)):
                self._progress(_STAGE, self._completed_count, len(self._stack))
                advance(index)
                if not self._check_slice(index):
                    continue
                if index < next_index:
                    skipped_indices.append(index)
                else:
                    yield skipped_indices, index
                    next_index, skipped_indices = index + step, []
        if skipped_indices:
            yield skipped_indices[:-1], skipped_indices[-1]

    def _check_slice(self, index: int) -> bool:
        """Return whether the slice is readable and not uniform, and otherwise record the cause."""
        try:
            frame = self._stack[index]
        except ImageError as error:
            self._read_errors[index] = str(error)
            return False
        if frame.min() == frame.max():
            self._empty_indices.add(index)
        return index not in self._empty_indices

    def _detect_hits(self, index: int) -> list[Hit]:
        self._progress(_STAGE, self._completed_count, len(self._stack))
        hits = self._detector.detect_on_slice(self._stack, index)
        if not hits and not SliceImage.from_stack(self._stack, index).coarse_breast_mask.any():
            self._empty_indices.add(index)
        return hits

    def _has_peak(self, hits: list[Hit], adjacent_hits: list[Hit]) -> bool:
        return any(
            not any(other > score and is_overlapping(lesion, box) for box, other in adjacent_hits)
            for lesion, score in hits
            if score >= self._min_peak_score
        )


def _compute_step(stack: Stack) -> int:
    if stack.info.kind is ImageKind.SLABS:
        return 1
    step = round(_STEP_MM / (stack.spacing_mm[0] or _DEFAULT_SLICE_SPACING_MM))
    return max(1, min(step, _MAX_STEP, len(stack) // _MIN_SAMPLED_SLICE_COUNT))


def _format_slices(indices: Iterable[int]) -> str:
    """Return text such as "slices 0 to 2, 9 (indexed from 0)"."""
    ordered = sorted(indices)
    runs = (
        [index for _, index in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    )
    ranges = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"slice{'s' * (len(ordered) > 1)} {ranges} (indexed from 0)"
