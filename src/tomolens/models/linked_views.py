"""One malignancy probability for a lesion that is linked across two projections."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tomolens.core.score import Score
from tomolens.core.stack_info import ImageType, StackInfo
from tomolens.models.calibration import Calibration

_LINKED_NOTE = "The malignancy combines two linked views. The verdict thresholds were fitted on single views."
_SINGLE_VIEW_NOTE = (
    "The linked view has no usable score, so the malignancy probability is from this view alone."
)


class ViewScore(NamedTuple):
    """The score of one view. `is_unreliable` is that of its `Prediction`."""

    score: Score
    image_type: ImageType | None
    is_unreliable: bool


def are_views_combinable(info: StackInfo, other: StackInfo) -> bool:
    """Return False if the metadata shows one projection twice, or two different studies."""
    is_same_projection = bool(info.projection) and info.projection == other.projection
    studies = [
        (info.study_uid, other.study_uid),
        (info.study_id, other.study_id),
        (info.study_date, other.study_date),
    ]
    return not is_same_projection and all(first == second for first, second in studies if first and second)


def combine_views(calibration: Calibration, current: ViewScore, other: ViewScore | None) -> Score:
    """Return `current.score` with the malignancy and verdict of both views. `other` is None if it failed.

    A verdict requires that both views are reliable, and that the thresholds of both image types agree.
    """
    if other is None or not other.score.is_lesion_recognized:
        return replace(current.score, notes=(*current.score.notes, _SINGLE_VIEW_NOTE))
    malignancy = _average_logits(current.score.malignancy, other.score.malignancy)
    current_verdict, other_verdict = (
        calibration.get_verdict(malignancy, view.image_type, is_unreliable=view.is_unreliable)
        for view in (current, other)
    )
    other_notes = [
        f"In the linked view: {note}" for note in other.score.notes if note not in current.score.notes
    ]
    return replace(
        current.score,
        malignancy=malignancy,
        verdict=current_verdict if current_verdict == other_verdict else "indeterminate",
        notes=(*current.score.notes, _LINKED_NOTE, *other_notes),
    )


def _average_logits(first: float, second: float) -> float:
    """Return the probability whose logit is the mean of the logits of `first` and `second`."""
    probabilities = np.clip([first, second], 1e-9, 1 - 1e-9)
    return float(1 / (1 + np.exp(-np.log(probabilities / (1 - probabilities)).mean())))
