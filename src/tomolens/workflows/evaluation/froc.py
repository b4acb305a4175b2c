"""Free-response ROC by the rules of the DBTex challenge, with intervals from resampling patients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.workflows.evaluation.bootstrap import compute_patient_weights

_MIN_RADIUS_PX = 100
_DUKE_ROW_COUNT = 2457  # the resolution for which the challenge defines _MIN_RADIUS_PX
_MAX_DEPTH_FRACTION = 0.25


@dataclass(frozen=True)
class MatchedImage:
    """One image's marks, matched to its lesions.

    Attributes
    ----------
    lesion_scores
        For each lesion, the highest score of a mark that hits it, or -inf.
    false_mark_scores
        The score of each mark that hits no lesion.
    """

    patient_id: str
    lesion_scores: np.ndarray
    false_mark_scores: np.ndarray


def is_hit(stack: Stack, mark: Lesion, lesion: Lesion) -> bool:
    """Return whether the centres are within half the lesion's diagonal and a quarter of the slices.

    The distance limit is at least 100 pixels, or proportionally less on an image smaller than Duke's.
    """
    slice_count, row_count, column_count = stack.shape
    pixel_size = np.array([stack.info.pixel_aspect, 1])
    min_radius = _MIN_RADIUS_PX * min(1, (pixel_size * (row_count, column_count)).max() / _DUKE_ROW_COUNT)
    radius = max(np.hypot(*pixel_size * (lesion.height, lesion.width)) / 2, min_radius)
    distance = np.hypot(*pixel_size * (mark.corners - lesion.corners).mean(axis=0))
    return bool(distance < radius) and abs(mark.slice - lesion.slice) <= slice_count * _MAX_DEPTH_FRACTION


def match_marks(
    stack: Stack, patient_id: str, lesions: Sequence[Lesion], marks: Sequence[tuple[Lesion, float]]
) -> MatchedImage:
    """A mark counts for the nearest lesion that it hits. A second hit on a lesion is not a false mark."""
    lesion_scores, false_mark_scores = np.full(len(lesions), -np.inf), []
    for mark, score in marks:
        if hit_indices := [index for index, lesion in enumerate(lesions) if is_hit(stack, mark, lesion)]:
            offsets = [(lesions[index].corners - mark.corners).mean(axis=0) for index in hit_indices]
            nearest = hit_indices[np.linalg.norm(offsets, axis=1).argmin()]
            lesion_scores[nearest] = max(lesion_scores[nearest], score)
        else:
            false_mark_scores.append(score)
    return MatchedImage(patient_id, lesion_scores, np.array(false_mark_scores))


def compute_sensitivities(images: Sequence[MatchedImage], false_mark_rates: Sequence[float]) -> np.ndarray:
    """Return (rates, 1 + resamples) sensitivities: on the data, then on each resample of the patients.

    Each is the highest sensitivity of a threshold that gives at most that many false marks per image.
    """
    weights = compute_patient_weights(np.array([image.patient_id for image in images]))
    lesion_scores, lesion_images = _concatenate_scores([image.lesion_scores for image in images])
    false_scores, false_images = _concatenate_scores([image.false_mark_scores for image in images])
    order = np.argsort(-false_scores)
    # The last entry stands for "no more false marks", which every rate admits.
    thresholds = np.append(false_scores[order], -np.inf)
    false_counts = weights[false_images[order]].cumsum(axis=0)
    lesion_weights = weights[lesion_images]
    lesion_counts = lesion_weights.sum(axis=0)
    sensitivities = []
    for rate in false_mark_rates:
        admitted_counts = (false_counts <= rate * weights.sum(axis=0)).sum(axis=0)
        is_found = lesion_scores[:, None] > thresholds[admitted_counts]
        sensitivities.append(
            (lesion_weights * is_found).sum(axis=0) / np.where(lesion_counts, lesion_counts, np.nan)
        )
    return np.array(sensitivities)


def _concatenate_scores(scores_by_image: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return all scores, and the index of the image that each belongs to."""
    counts = [len(scores) for scores in scores_by_image]
    return np.concatenate(scores_by_image), np.repeat(np.arange(len(counts)), counts)
