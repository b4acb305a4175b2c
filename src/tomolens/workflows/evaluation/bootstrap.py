"""Metrics with 95% confidence intervals from a bootstrap over patients.

A statistic is represented by its *draws*: its value on the data, followed by its value on each resample.
Draws over the same patients use the same resamples, so their difference is a paired comparison.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from tomolens.workflows.evaluation.metrics import ClassificationMetrics, Correlations, Difference, Estimate

RESAMPLE_COUNT = 2000
DECISION_THRESHOLD = 0.5


class PatientBootstrap:
    """Resamples labelled lesions by patient. `labels` are true, 1 or "malignant" for a malignant lesion.

    A statistic is computed within each repeat and then averaged. All repeats share each resample, so
    testing the same patients again does not narrow an interval.
    """

    def __init__(
        self,
        labels: ArrayLike,
        patients: ArrayLike,
        repeats: ArrayLike | None = None,
        *,
        resample: bool = True,
    ) -> None:
        labels, self._patients = np.asarray(labels), np.asarray(patients)
        self.is_malignant = labels == ("malignant" if labels.dtype.kind in "OUT" else 1)
        self._weights = (
            compute_patient_weights(self._patients) if resample else np.ones((len(labels), 1), np.float32)
        )
        repeat_ids = np.zeros(len(labels)) if repeats is None else np.asarray(repeats)
        self._repeat_masks = repeat_ids == np.unique(repeat_ids)[:, None]

    def compute_total(self, values: ArrayLike) -> float:
        """Return the sum of per-lesion `values`, averaged over the repeats."""
        return float(self._sum_by_repeat(values)[:, 0].mean())

    def compute_mean(self, values: ArrayLike, mask: ArrayLike = True) -> np.ndarray:
        """Return the draws of the mean of per-lesion `values`, over the lesions in `mask`."""
        return _average_repeats(
            _divide(self._sum_by_repeat(np.multiply(values, mask)), self._sum_by_repeat(mask))
        )

    def compute_auc(self, scores: ArrayLike) -> np.ndarray:
        """Return the draws of the area under the ROC curve. Ties count half."""
        areas = []
        for mask in self._repeat_masks:
            weights, is_malignant = self._weights[mask], self.is_malignant[mask]
            ranks = _compute_midranks(np.asarray(scores, float)[mask], weights)
            positives, negatives = (
                weights[rows].sum(axis=0, dtype=float) for rows in (is_malignant, ~is_malignant)
            )
            rank_sum = np.einsum("ij,ij->j", weights[is_malignant], ranks[is_malignant], dtype=float)
            areas.append(_divide(rank_sum - positives**2 / 2, positives * negatives))
        return _average_repeats(np.array(areas))

    def is_correct(self, scores: ArrayLike) -> np.ndarray:
        """Return whether each lesion is classified correctly at `DECISION_THRESHOLD`."""
        return (np.asarray(scores, float) >= DECISION_THRESHOLD) == self.is_malignant

    def compute_metrics(
        self, scores: ArrayLike, ranking_scores: ArrayLike | None = None
    ) -> ClassificationMetrics:
        """The AUC is computed from `ranking_scores` if they are given, and all else from `scores`."""
        correct, actual = self.is_correct(scores), self.is_malignant
        predicted, minority = correct == actual, min(actual, ~actual, key=self._count_patients)
        defined = 1 if minority.any() else np.nan  # with one class, precision does not depend on the scores
        true_positives, sum_by_repeat = actual & correct, self._sum_by_repeat
        f1 = _divide(2 * sum_by_repeat(true_positives), sum_by_repeat(predicted) + sum_by_repeat(actual))
        cells = {
            "tp": true_positives,
            "fn": actual & ~correct,
            "fp": predicted & ~correct,
            "tn": ~predicted & correct,
        }
        return ClassificationMetrics(
            self.estimate_proportion(
                self.compute_auc(scores if ranking_scores is None else ranking_scores), minority
            ),
            accuracy=self.estimate_proportion(self.compute_mean(correct)),
            precision=self.estimate_proportion(self.compute_mean(correct, predicted) * defined, predicted),
            sensitivity=self.estimate_proportion(self.compute_mean(correct, actual), actual),
            specificity=self.estimate_proportion(self.compute_mean(correct, ~actual), ~actual),
            f1=self.estimate_proportion(_average_repeats(f1) * defined, actual),
            confusion={name: self.compute_total(mask) for name, mask in cells.items()},
        )

    def estimate_proportion(self, draws: np.ndarray, mask: ArrayLike = True) -> Estimate:
        """Summarize the draws of a statistic from 0 to 1 that is based on the lesions in `mask`.

        Resampling cannot produce an error that a small sample happens to lack. So an interval that reaches
        0 or 1, or has zero width, is widened to the Wilson interval for the number of patients.
        """
        value, interval = summarize_draws(draws)
        if (
            value is not None
            and interval
            and min(interval[0], interval[1] - interval[0], 1 - interval[1]) < 1e-9
        ):
            low, high = _compute_wilson_interval(value, self._count_patients(mask))
            interval = min(low, interval[0]), max(high, interval[1])
        return Estimate(value, interval)

    def _count_patients(self, mask: ArrayLike) -> int:
        return len(set(self._patients[np.broadcast_to(mask, self._patients.shape)]))

    def _sum_by_repeat(self, values: ArrayLike) -> np.ndarray:
        return (self._repeat_masks * np.asarray(values, np.float32) @ self._weights).astype(float)


def compute_correlations(first: ArrayLike, second: ArrayLike, patients: ArrayLike) -> Correlations:
    """Return Pearson's (`plcc`) and Spearman's (`srocc`) correlation of two values per image."""
    weights = compute_patient_weights(np.asarray(patients)).astype(float)
    x, y = np.asarray(first, float), np.asarray(second, float)
    plcc = _compute_pearson(x[:, None], y[:, None], weights)
    srocc = _compute_pearson(_compute_midranks(x, weights), _compute_midranks(y, weights), weights)
    return Correlations(len(x), len(np.unique(patients)), summarize_draws(plcc), summarize_draws(srocc))


def summarize_draws(draws: np.ndarray) -> Estimate:
    """Return the statistic with its percentile interval."""
    value, resampled = draws[0], draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(value):
        return Estimate(None, None)
    return Estimate(
        float(value), tuple(np.percentile(resampled, [2.5, 97.5]).tolist()) if resampled.size else None
    )


def compare_draws(first: np.ndarray, second: np.ndarray) -> Difference:
    """Return `first` minus `second`, with the two-sided p-value of no difference."""
    draws = first - second
    resampled = draws[1:][np.isfinite(draws[1:])]
    tail_count = min((resampled <= 1e-9).sum(), (resampled >= -1e-9).sum())
    p_value = min(1.0, 2 * (1 + int(tail_count)) / (1 + resampled.size)) if np.isfinite(draws[0]) else None
    return Difference(*summarize_draws(draws), p_value)


def compute_patient_weights(patients: np.ndarray) -> np.ndarray:
    """Return shape (lesions, 1 + RESAMPLE_COUNT): ones, then the patient's count in each resample."""
    unique_patients, codes = np.unique(patients, return_inverse=True)
    return _sample_patient_counts(len(unique_patients))[codes]


@lru_cache(maxsize=2)
def _sample_patient_counts(patient_count: int) -> np.ndarray:
    resamples = np.random.default_rng(0).integers(patient_count, size=(RESAMPLE_COUNT, patient_count))
    counts = [
        np.ones(patient_count),
        *(np.bincount(resample, minlength=patient_count) for resample in resamples),
    ]
    return np.stack(counts, axis=1, dtype=np.float32)


def _compute_midranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each column of `weights`, return the weight below each value plus half the weight of its ties."""
    order = np.argsort(values)
    cumulative = np.zeros((len(values) + 1, weights.shape[1]), weights.dtype)
    np.cumsum(weights[order], axis=0, out=cumulative[1:])
    start, stop = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (cumulative[start] + cumulative[stop]) / 2


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The result is NaN where `denominator` is zero."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _average_repeats(draws: np.ndarray) -> np.ndarray:
    """Average (repeats, draws) over the repeats in which the statistic is defined."""
    return _divide(np.nansum(draws, axis=0), np.isfinite(draws).sum(axis=0))


def _compute_pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weights = weights / weights.sum(axis=0)
    x, y = (values - (weights * values).sum(axis=0) for values in (x, y))
    x_std, y_std = (np.sqrt((weights * values**2).sum(axis=0)) for values in (x, y))
    has_variance = np.minimum(x_std, y_std) > 1e-12
    return np.clip(_divide((weights * x * y).sum(axis=0), x_std * y_std * has_variance), -1, 1)


def _compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    z_squared = NormalDist().inv_cdf(0.975) ** 2
    centre = (count * proportion + z_squared / 2) / (count + z_squared)
    radius = (z_squared * (count * proportion * (1 - proportion) + z_squared / 4)) ** 0.5 / (
        count + z_squared
    )
    return min(max(centre - radius, 0.0), proportion), max(min(centre + radius, 1.0), proportion)
