"""From component outputs to malignancy and verdict. Inference and training reports both use this module."""

from typing import NamedTuple

import numpy as np

from tomolens.core.score import Aggregate, Verdict
from tomolens.core.stack_info import Acquisition
from tomolens.models.calibration import Calibration
from tomolens.models.reliability import OutOfDistributionDetector, QualityEstimate, list_disagreement_warnings


class Prediction(NamedTuple):
    """A lesion's result. `is_unreliable`, which any warning sets, makes the verdict indeterminate."""

    malignancy: float
    verdict: Verdict
    component_scores: dict[str, float]
    warnings: list[str]
    is_unreliable: bool


def predict_lesion(
    calibration: Calibration,
    image_type: str | None,
    *,
    member_scores: np.ndarray,
    aggregate: Aggregate,
    cistm_score: float | None = None,
    quality: QualityEstimate | None = None,
    ood_detector: OutOfDistributionDetector | None = None,
    for_processing: bool = False,
    acquisition: Acquisition | None = None,
    collection: str = "",
) -> Prediction:
    """Combine the outputs for one lesion. `member_scores` is (members,), and empty without an ensemble."""
    fusion_score = aggregate_scores(member_scores, aggregate) if len(member_scores) else None
    outputs = {"fusion": fusion_score, "cistm": cistm_score, "quality": quality.score if quality else None}
    scores = {name: np.array([score]) for name, score in outputs.items() if score is not None}
    malignancy = calibration.predict_malignancy(scores, [image_type]).item()
    warnings = list_disagreement_warnings(member_scores)
    if for_processing:
        warnings.append("This is a FOR PROCESSING image, which the model was not trained on.")
    if quality and ood_detector:
        warnings += ood_detector.list_warnings(quality.features, quality.score, image_type)
    platt = calibration.get_parameters(image_type)
    if not platt.covers_acquisition(acquisition):
        malignancy = platt.shrink_probability(malignancy)
    is_unreliable = bool(warnings) or not platt.supports_verdict(acquisition, collection)
    verdict = calibration.get_verdict(malignancy, image_type, is_unreliable=is_unreliable)
    component_scores = {name: score.item() for name, score in scores.items()}
    return Prediction(malignancy, verdict, component_scores, warnings, is_unreliable)


def aggregate_scores(member_scores: np.ndarray, aggregate: Aggregate) -> np.ndarray:
    """Reduce (members, ...) probabilities to the ensemble's score."""
    if aggregate not in ("median", "mean"):
        raise ValueError(f"aggregate must be 'median' or 'mean', not {aggregate!r}.")
    return np.median(member_scores, axis=0) if aggregate == "median" else np.mean(member_scores, axis=0)
