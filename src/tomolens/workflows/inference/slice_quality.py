"""Quality scores of every slice of a set of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TextIO

from tomolens.core.errors import NoTissueError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.stack import Stack
from tomolens.io.tables.file_paths import format_file_cell
from tomolens.io.tables.sheet import write_sheet
from tomolens.models.interfaces import LesionClassifier
from tomolens.workflows.inference.batch import InferenceBatch
from tomolens.workflows.inference.requests import InferenceRequest


@dataclass(frozen=True)
class SliceQuality:
    """A slice's `quality`, or the `problem` that prevented scoring. `is_empty` means no tissue."""

    stack: Stack
    slice_index: int
    quality: float | None = None
    problem: str = ""
    is_empty: bool = False


class _QualityRequest(InferenceRequest[float]):
    def run_inference(self, model: LesionClassifier) -> float:
        return model.quality(self.stack, self.slice_index)

    def get_cache_key(self, get_stack_key: Callable[[Stack], str]) -> tuple:
        return get_stack_key(self.stack), self.slice_index


def score_slices(
    model: LesionClassifier | InferenceBatch,
    stacks: Sequence[Stack],
    progress: ProgressCallback = ignore_progress,
) -> list[SliceQuality]:
    """Return a result for each slice of `stacks`, in order."""
    requests = [_QualityRequest(stack, index) for stack in stacks for index in range(len(stack))]
    predictions = InferenceBatch.from_model(model).run_requests(requests, "Scoring quality", progress)
    return [
        SliceQuality(
            request.stack, request.slice_index, None, str(prediction), isinstance(prediction, NoTissueError)
        )
        if isinstance(prediction, Exception)
        else SliceQuality(request.stack, request.slice_index, prediction)
        for request, prediction in zip(requests, predictions, strict=True)
    ]


def format_quality_failures(results: Sequence[SliceQuality]) -> list[str]:
    """Return a message for each error in each image. Empty slices are common, and are not failures."""
    messages = []
    for stack, group in groupby(results, lambda result: result.stack):
        stack_results = list(group)
        causes = dict.fromkeys(
            result.problem for result in stack_results if result.problem and not result.is_empty
        )
        if all(result.is_empty for result in stack_results):
            causes = {"The image contains no tissue.": None}
        messages += [f"{stack.info.path}: {cause}" for cause in causes]
    return messages


def write_quality_table(results: Sequence[SliceQuality], stream: TextIO, base_directory: Path | None) -> None:
    """Write the columns `file, slice, quality, problem`, with `file` relative to `base_directory`."""
    rows = [
        {
            "file": format_file_cell(result.stack.info.path, base_directory)
            if result.stack.info.path
            else "",
            "slice": str(result.slice_index),
            "quality": "" if result.quality is None else f"{result.quality:.6f}",
            "problem": result.problem,
        }
        for result in results
    ]
    write_sheet(stream, ["file", "slice", "quality", "problem"], rows)
