"""Calibration of component scores to one malignancy probability, fitted on held-out scores only."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from tomolens.core.score import Verdict
from tomolens.core.stack_info import Acquisition
from tomolens.models.settings import Settings

UNKNOWN_IMAGE_TYPE: Literal["unknown"] = "unknown"
CalibratedImageType = Literal["dbt", "mammogram", "unknown"]
ComponentScores = Mapping[str, np.ndarray]
"""(lesions,) probabilities under "fusion", "cistm" or both. Other keys are ignored."""

_MIN_SLOPE = 0.05  # an uninformative model stays near the prevalence, but keeps its ranking
_THRESHOLD_CONFIDENCE = 0.9
# Some threshold meets any sensitivity, even for an uninformative model, so the thresholds are bounded.
_MAX_BENIGN_THRESHOLD, _MIN_MALIGNANT_THRESHOLD = 0.2, 2 / 3
# The fraction of its distance from the prevalence that a probability keeps on an uncalibrated acquisition.
_SHRINKAGE_FACTOR = 0.3
# An acquisition counts as calibrated with this many patients, or with this fraction of its type's patients.
_MIN_ACQUISITION_PATIENTS, _MIN_ACQUISITION_FRACTION = 20, 0.25


class PlattParameters(Settings):
    """Platt scaling for one image type, the prevalence that it was fitted at, and the verdict thresholds.

    A threshold is None if too few patients were held out to support that verdict.

    Attributes
    ----------
    acquisitions
        The acquisitions of the mammograms that it was fitted on. None if they were not recorded, in which
        case it applies to all.
    collection
        If not empty, the thresholds apply only to images whose header names this collection.
    """

    slope: float = Field(gt=0)
    intercept: float
    prevalence: float = Field(ge=0, le=1)
    benign_below: float | None = Field(None, ge=0, le=_MAX_BENIGN_THRESHOLD)
    malignant_from: float | None = Field(None, ge=_MIN_MALIGNANT_THRESHOLD, le=1)
    acquisitions: tuple[Acquisition, ...] | None = Field(None, min_length=1)
    collection: str = Field("", pattern="^[A-Za-z0-9 -]*$")

    def covers_acquisition(self, acquisition: Acquisition | None) -> bool:
        return acquisition is None or self.acquisitions is None or acquisition in self.acquisitions

    def supports_verdict(self, acquisition: Acquisition | None, collection: str) -> bool:
        """Return whether the thresholds were fitted on images of this acquisition and collection."""
        return self.covers_acquisition(acquisition) and self.collection in ("", collection)

    def shrink_probability(self, probability: float) -> float:
        """Move `probability` towards the prevalence. The map is increasing, so it preserves the ranking."""
        return self.prevalence + _SHRINKAGE_FACTOR * (probability - self.prevalence)


class Calibration(Settings):
    """Weights the component logits by `fusion_weight`, then applies the image type's Platt scaling."""

    fusion_weight: float = Field(ge=0, le=1)
    sensitivity: float = Field(gt=0, lt=1)
    specificity: float = Field(gt=0, lt=1)
    lines: dict[CalibratedImageType, PlattParameters] = Field(min_length=1)

    @classmethod
    def fit(
        cls,
        component_scores: ComponentScores,
        labels: np.ndarray,
        image_types: Sequence[str | None],
        patients: np.ndarray,
        *,
        sensitivity: float,
        specificity: float,
        acquisitions: Sequence[Acquisition | None] | None = None,
    ) -> Self:
        """Fit to the scores of held-out lesions. `labels` is true for malignant.

        With 90 % confidence, the fraction `sensitivity` of cancers is not called benign, and the fraction
        `specificity` of benign lesions is not called malignant. `acquisitions` holds each lesion's
        `StackInfo.acquisition`.
        """
        types = np.array([image_type or UNKNOWN_IMAGE_TYPE for image_type in image_types])
        masks = {str(name): types == name for name in np.unique(types)}
        weights = [float("fusion" in component_scores)]
        if {"fusion", "cistm"} <= component_scores.keys():
            weights = np.linspace(1, 0, 11).round(1).tolist()
        logits = {weight: _combine_logits(component_scores, weight) for weight in weights}
        fits = {
            weight: {
                name: _fit_with_prior(logits[weight][mask], labels[mask]) for name, mask in masks.items()
            }
            for weight in weights
        }
        weight = min(fits, key=lambda weight: sum(loss for *_, loss in fits[weight].values()))
        lines = {}
        for name, (slope, intercept, _) in fits[weight].items():
            probabilities = _apply_sigmoid(slope * logits[weight] + intercept)
            malignant, benign = masks[name] & labels, masks[name] & ~labels
            low = _compute_tolerance_limit(probabilities[malignant], patients[malignant], sensitivity)
            high = _compute_tolerance_limit(-probabilities[benign], patients[benign], specificity)
            lines[name] = PlattParameters(
                slope=slope,
                intercept=intercept,
                prevalence=float(labels[masks[name]].mean()),
                benign_below=None if low is None else min(low, _MAX_BENIGN_THRESHOLD),
                malignant_from=None if high is None else max(-high, _MIN_MALIGNANT_THRESHOLD),
                acquisitions=_select_acquisitions(acquisitions, patients)
                if acquisitions and name == "mammogram"
                else None,
            )
        return cls(fusion_weight=weight, sensitivity=sensitivity, specificity=specificity, lines=lines)

    def get_parameters(self, image_type: str | None) -> PlattParameters:
        """Return the parameters of `image_type` or, if it is uncalibrated, those with the lowest slope."""
        matches = (platt for name, platt in self.lines.items() if name == (image_type or UNKNOWN_IMAGE_TYPE))
        return next(matches, min(self.lines.values(), key=lambda platt: platt.slope))

    def predict_malignancy(
        self, component_scores: ComponentScores, image_types: Sequence[str | None]
    ) -> np.ndarray:
        parameters = [(platt.slope, platt.intercept) for platt in map(self.get_parameters, image_types)]
        slopes, intercepts = np.array(parameters).T
        return _apply_sigmoid(slopes * _combine_logits(component_scores, self.fusion_weight) + intercepts)

    def get_verdict(
        self, malignancy: float, image_type: str | None, *, is_unreliable: bool = False
    ) -> Verdict:
        """The verdict is indeterminate between the thresholds, if unreliable, or for an uncalibrated type."""
        if not is_unreliable and (image_type or UNKNOWN_IMAGE_TYPE) in self.lines:
            platt = self.get_parameters(image_type)
            if platt.benign_below is not None and malignancy < platt.benign_below:
                return "benign"
            if platt.malignant_from is not None and malignancy >= platt.malignant_from:
                return "malignant"
        return "indeterminate"


def combine_scores(component_scores: ComponentScores, fusion_weight: float) -> np.ndarray:
    """Return the weighted combination of the components as uncalibrated float64 probabilities."""
    return _apply_sigmoid(_combine_logits(component_scores, fusion_weight).astype(float))


def fit_platt_scaling(
    scores: np.ndarray,
    labels: np.ndarray,
    compute_loss: Callable[[np.ndarray, np.ndarray, float], float],
    *,
    initial_slope: float,
    min_slope: float,
) -> tuple[float, float, float]:
    """Minimize `compute_loss(logits, targets, slope)`, and return the slope, the intercept and the loss.

    The targets are Platt's smoothed labels, so that few or separable samples do not give certainty.
    """
    from scipy.optimize import minimize  # only training needs it, and the manifest imports this module

    positive_count, negative_count = labels.sum(), (~labels).sum()
    targets = np.where(labels, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    result = minimize(
        lambda parameters: compute_loss(parameters[0] * scores + parameters[1], targets, parameters[0]),
        [initial_slope, 0.0],
        bounds=[(min_slope, None), (None, None)],
    )
    return float(result.x[0]), float(result.x[1]), result.fun


def _select_acquisitions(
    acquisitions: Sequence[Acquisition | None], patients: np.ndarray
) -> tuple[Acquisition, ...] | None:
    """Return the acquisitions that have enough patients to count as calibrated."""
    pairs = set(zip(acquisitions, patients.tolist(), strict=True))
    counts = Counter(acquisition for acquisition, _ in pairs if acquisition)
    min_count = min(_MIN_ACQUISITION_PATIENTS, _MIN_ACQUISITION_FRACTION * counts.total())
    return tuple(sorted(name for name, count in counts.items() if count >= min_count)) or None


def _fit_with_prior(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Fit Platt scaling with a standard normal prior on the slope."""

    def compute_loss(logits: np.ndarray, targets: np.ndarray, slope: float) -> float:
        return float(np.sum(np.logaddexp(0, logits) - targets * logits) + slope**2 / 2)

    return fit_platt_scaling(scores, labels, compute_loss, initial_slope=0.5, min_slope=_MIN_SLOPE)


def _compute_tolerance_limit(scores: np.ndarray, patients: np.ndarray, coverage: float) -> float | None:
    """Return Wilks's limit, which the fraction `coverage` of scores exceeds. The sample size is patients."""
    from scipy.stats import binom

    count = len(np.unique(patients))
    rank = int(np.sum(binom.sf(np.arange(count), count, 1 - coverage) >= _THRESHOLD_CONFIDENCE))
    return float(np.quantile(scores, rank / (count + 1), method="lower")) if rank else None


def _combine_logits(component_scores: ComponentScores, fusion_weight: float) -> np.ndarray:
    weights = {"fusion": fusion_weight, "cistm": 1 - fusion_weight}
    clipped = {
        name: np.clip(component_scores[name], 1e-4, 1 - 1e-4) for name in weights if name in component_scores
    }
    return np.sum([weights[name] * np.log(scores / (1 - scores)) for name, scores in clipped.items()], axis=0)


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))  # not `expit`, so that reading a manifest imports no SciPy
