"""Classification of every row of a lesion table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.score import Aggregate, Score
from tomolens.core.stack import Stack
from tomolens.io.read import allowing_for_processing
from tomolens.io.tables.outline_codec import encode_outline
from tomolens.io.tables.slice_references import format_slice_references
from tomolens.models.interfaces import LesionClassifier
from tomolens.workflows.datasets.second_view import find_second_views
from tomolens.workflows.inference.batch import InferenceBatch
from tomolens.workflows.inference.requests import InferenceRequest
from tomolens.workflows.rows import Row


@dataclass(frozen=True)
class _ClassificationRequest(InferenceRequest[Score]):
    lesion: Lesion
    aggregate: Aggregate | None
    second_view: tuple[Stack, Lesion] | None

    def run_inference(self, model: LesionClassifier) -> Score:
        score = model.classify(self.stack, self.lesion, self.aggregate, partner=self.second_view)
        # The output row needs the slice ID, which is memoized here while the frame is still cached.
        format_slice_references(self.stack, self.lesion)
        return score

    def get_cache_key(self, get_stack_key: Callable[[Stack], str]) -> tuple:
        # The `repr` of an outline abbreviates its mask.
        return self.aggregate, [
            (
                get_stack_key(stack),
                vars(lesion) | {"outline": lesion.outline and encode_outline(lesion.outline)},
            )
            for stack, lesion in filter(None, [(self.stack, self.lesion), self.second_view])
        ]


def classify_rows(
    model: LesionClassifier | InferenceBatch,
    rows: Sequence[Row],
    aggregate: Aggregate | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[Row]:
    """Classify the lesion of each row.

    Parameters
    ----------
    model
        A loaded model, or a resumable batch.
    rows
        The rows that `place_rows` returns.
    aggregate
        "median" or "mean" of the ensemble members. The default is the model's own setting.
    progress
        Called with the stage label, the number of completed lesions and the total.

    Returns
    -------
    list of Row
        The rows in their original order, each with its score or the reason why it has none.
    """
    inputs = {index: (row.stack, row.finding) for index, row in enumerate(rows) if row.stack and row.finding}
    second_views, scored_rows = find_second_views(rows), list(rows)
    requests = [
        _ClassificationRequest(
            stack, finding.lesion.slice, finding.lesion, aggregate, second_views.get(index)
        )
        for index, (stack, finding) in inputs.items()
    ]
    results = InferenceBatch.from_model(model).run_requests(requests, "Classifying", progress)
    for (index, (_, finding)), result in zip(inputs.items(), results, strict=True):
        scored_rows[index] = replace(rows[index], finding=finding.with_result(result))
    return scored_rows


def allow_for_processing_rows(rows: Sequence[Row]) -> list[Row]:
    allowed_stacks = {stack: allowing_for_processing(stack) for stack in get_unique_stacks(rows)}
    return [replace(row, stack=allowed_stacks[row.stack]) if row.stack else row for row in rows]


def get_unique_stacks(rows: Sequence[Row]) -> list[Stack]:
    """Return the stacks of `rows` in order of first appearance."""
    return list(dict.fromkeys(row.stack for row in rows if row.stack))
