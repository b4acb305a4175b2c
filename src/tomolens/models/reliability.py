"""Warnings about a score: low image quality, an out-of-distribution image, or members that disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE
from tomolens.models.settings import QUALITY_FEATURE_COUNT

_MAX_QUALITY_DROP = 0.25  # below the median of the training slices
_DISTANCE_LIMIT_FACTOR = 1.1  # times the 99th percentile of the training slices' distances
_MAX_MEMBER_RANGE = 0.5


class QualityEstimate(NamedTuple):
    """TomoQA's score of a slice, from 0 to 1, and its (QUALITY_FEATURE_COUNT,) features."""

    score: float
    features: np.ndarray


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """The distribution of TomoQA's features over the training slices of each image type.

    Each array is (features + 1, 2): a row of mean and standard deviation per feature, then a row with the
    median quality and the distance limit.
    """

    arrays: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        if (shapes := {array.shape for array in self.arrays.values()}) != {(QUALITY_FEATURE_COUNT + 1, 2)}:
            raise ValueError(f"arrays must have shape ({QUALITY_FEATURE_COUNT + 1}, 2), not {shapes}")
        if any((array[:-1, 1] <= 0).any() for array in self.arrays.values()):
            raise ValueError("every standard deviation in arrays must be positive")

    @classmethod
    def fit(cls, features: np.ndarray, qualities: np.ndarray, image_types: Sequence[str | None]) -> Self:
        types, arrays = np.array([image_type or UNKNOWN_IMAGE_TYPE for image_type in image_types]), {}
        for name in np.unique(types):
            samples = features[types == name]
            deviation = samples.std(axis=0)
            moments = np.column_stack([samples.mean(axis=0), deviation + 0.5 * deviation.mean() + 1e-6])
            limit = _DISTANCE_LIMIT_FACTOR * np.percentile(_compute_distance(samples, moments), 99)
            arrays[str(name)] = np.vstack([moments, [np.median(qualities[types == name]), limit]])
        return cls(arrays)

    def list_warnings(self, features: np.ndarray, quality: float, image_type: str | None) -> list[str]:
        distances = {
            name: _compute_distance(features, array[:-1]) / max(array[-1, 1], 1e-6)
            for name, array in self.arrays.items()
        }
        # The stated type comes first: a blurred DBT slice can be nearest to film, whose quality is lower.
        reference = image_type if image_type in distances else min(distances, key=distances.__getitem__)
        is_low_quality = quality < self.arrays[reference][-1, 0] - _MAX_QUALITY_DROP
        conditions = {
            "This slice's quality is well below that of the training images": is_low_quality,
            "This image is unlike those that the model was trained on": distances[reference] > 1,
        }
        return [f"{cause}, which weakens the score." for cause, is_met in conditions.items() if is_met]


def list_disagreement_warnings(member_scores: np.ndarray) -> list[str]:
    if len(member_scores) and np.ptp(member_scores) > _MAX_MEMBER_RANGE:
        score_range = f"from {member_scores.min():.2f} to {member_scores.max():.2f}"
        return [f"The members disagree, {score_range}, which weakens the score."]
    return []


def _compute_distance(features: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(((features - moments[:, 0]) / moments[:, 1]) ** 2, axis=-1))
