"""Computation of a report's `Metrics` from a predictions table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
import pandas as pd
from natsort import natsorted
from sklearn.metrics import roc_curve

from tomolens.core.errors import TrainingError
from tomolens.core.score import Verdict
from tomolens.workflows.evaluation import comparisons, metrics
from tomolens.workflows.evaluation.bootstrap import (
    DECISION_THRESHOLD,
    RESAMPLE_COUNT,
    compute_correlations,
    summarize_draws,
)
from tomolens.workflows.evaluation.predictions import (
    RANKING_SCORE,
    create_bootstrap,
    find_score_columns,
    get_ranking_scores,
    select_scored_rows,
)

_DEFAULT_SUBGROUP_COLUMNS = ("subtype", "vendor", "image_type")
_MAX_SUBGROUPS = 30
_MAX_MISCLASSIFICATIONS = 18
_ROC_STEP_COUNT = 200
_MIN_SCORE_RANGE = 0.02


def compute_metrics(
    predictions: pd.DataFrame,
    parameter_counts: Mapping[str, int],
    quality: pd.DataFrame | None,
    other: pd.DataFrame | None,
    by: Sequence[str],
) -> metrics.Metrics:
    """See `write_evaluation` for the parameters. A section whose columns are absent is None or empty."""
    rows = select_scored_rows(predictions, "malignancy")
    if rows.empty:
        raise TrainingError(
            "Cannot evaluate the predictions: no row has both a label and a malignancy value."
        )
    overall, folds = summarize_rows(rows), list(_summarize_folds(rows))
    comparison = None if other is None else comparisons.compare_models(predictions, other)
    warnings = [f"There is no column {name} to stratify the results by." for name in by if name not in rows]
    if overall.metrics.auc.value is None:
        warnings.append("The lesions tested together are of one class only, so the AUC is undefined.")
    if excluded_count := len(predictions) - len(rows):
        warnings.append(
            f"{excluded_count} of {len(predictions)} rows have no label or score, and are excluded."
        )
    if other is not None:
        warnings += _iter_comparison_warnings(other, comparison)
    ranges = rows.groupby(["repeat", "fold"], dropna=False)["malignancy"].agg(["min", "max", "size"])
    if constant_count := ((ranges["max"] - ranges["min"] < _MIN_SCORE_RANGE) & (ranges["size"] > 1)).sum():
        warnings.append(
            f"{f'In {constant_count} of {len(folds)} folds the' if len(folds) > 1 else 'The'} probabilities "
            "are nearly constant: validation found almost no signal, so calibration returns about the "
            "prevalence. Train on more patients."
        )
    varying_columns = [
        name for name in _DEFAULT_SUBGROUP_COLUMNS if name in rows and rows[name].nunique() > 1
    ]
    member_columns = [name for name in predictions if name.startswith("member:")]
    components = find_score_columns(
        predictions, ("fusion", "fusion_median", "fusion_mean", *member_columns, "cistm")
    )
    fold_aucs = [auc for fold in folds if (auc := fold.metrics["auc"]) is not None]
    return metrics.Metrics(
        headline=_format_summary(overall),
        overall=overall,
        repeats=rows["repeat"].nunique(),
        threshold=DECISION_THRESHOLD,
        resamples=RESAMPLE_COUNT,
        warnings=warnings,
        by_patient=summarize_rows(_aggregate_by_patient(rows)),
        verdicts=_count_verdicts(rows) if "verdict" in rows else None,
        roc=_compute_roc_curves(predictions),
        calibration=_compute_calibration_curve(rows),
        folds=folds,
        mean_fold_auc=float(np.mean(fold_aucs)) if fold_aucs else None,
        parts={name: summarize_rows(select_scored_rows(predictions, name), name) for name in components},
        by={
            name: _summarize_subgroups(rows, name)
            for name in dict.fromkeys([*by, *varying_columns])
            if name in rows
        },
        against_other=comparison,
        tomoqa_effect=comparisons.compare_tomoqa_ablation(predictions, parameter_counts),
        cistm_against_kstm=comparisons.compare_cistm_with_kstm(predictions),
        tomoqa=None if quality is None or quality.empty else _summarize_quality(quality),
        mistakes=_find_misclassifications(rows),
    )


def summarize_rows(
    rows: pd.DataFrame, column: str = "malignancy", *, resample: bool = True
) -> metrics.Summary:
    """Return the metrics of the scores in `column`, for a result of `select_scored_rows`."""
    lesions, bootstrap = rows.drop_duplicates("row"), create_bootstrap(rows, resample=resample)
    counts = len(lesions), int((lesions["label"] == "malignant").sum()), lesions["patient_id"].nunique()
    return metrics.Summary(bootstrap.compute_metrics(rows[column], get_ranking_scores(rows, column)), *counts)


def _iter_comparison_warnings(
    other: pd.DataFrame, comparison: metrics.ModelComparison | None
) -> Iterator[str]:
    if comparison is None:
        yield "The other model's predictions share no lesion with these, so they are not compared."
    elif comparison.other_seen:
        yield (
            f"The other model was trained on the patients of {comparison.other_seen} of the shared lesions, "
            "so the comparison is biased in its favour."
        )
    if RANKING_SCORE not in other and "fold" in other and other["fold"].nunique() > 1:
        yield (
            f"The other run has no {RANKING_SCORE} column, so its AUC pools differently calibrated folds "
            "and may be too low. Train it again for a fair comparison."
        )


def _format_summary(summary: metrics.Summary) -> str:
    counts = (
        f"{summary.lesions} lesions, {summary.malignant} of them malignant, of {summary.patients} patients"
    )
    auc, interval = summary.metrics.auc
    if not interval:
        return f"{counts}."
    caveat = " These data do not show that the model is better than chance." if interval[0] <= 0.5 else ""
    return f"AUC {auc:.3f} (95 % interval {interval[0]:.3f} to {interval[1]:.3f}) on {counts}.{caveat}"


def _aggregate_by_patient(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each patient, with their highest score, and malignant if any of their lesions is."""
    groups = rows.assign(**{RANKING_SCORE: get_ranking_scores(rows)}).groupby(["repeat", "patient_id"])
    patients = groups[["label", "malignancy", RANKING_SCORE]].max().reset_index()
    return patients.assign(row=patients["patient_id"])


def _count_verdicts(rows: pd.DataFrame) -> dict[str, dict[str, float]]:
    counts = rows.value_counts(["label", "verdict"]) / rows["repeat"].nunique()
    return {
        label: {verdict: float(counts.get((label, verdict), 0)) for verdict in get_args(Verdict)}
        for label in ("benign", "malignant")
    }


def _compute_roc_curves(predictions: pd.DataFrame) -> metrics.RocCurves:
    """Return the sensitivity at each false positive rate, averaged over the repeats."""
    rates, curves = np.linspace(0, 1, _ROC_STEP_COUNT + 1), {}
    for column in find_score_columns(predictions, ("malignancy", "fusion", "cistm")):
        repeat_curves = [
            np.interp(
                rates + 1e-9, *roc_curve(rows["label"] == "malignant", get_ranking_scores(rows, column))[:2]
            )
            for _, rows in select_scored_rows(predictions, column).groupby("repeat")
            if rows["label"].nunique() == 2
        ]
        if repeat_curves:
            curves[column] = np.mean(repeat_curves, axis=0).round(4).tolist()
    return metrics.RocCurves(rates.round(4).tolist(), curves)


def _compute_calibration_curve(rows: pd.DataFrame) -> metrics.CalibrationCurve:
    """The bins have approximately equal counts, of about twenty lesions or more."""
    bootstrap, scores = create_bootstrap(rows), rows["malignancy"].to_numpy()
    bin_count = int(np.clip(rows["row"].nunique() // 20, 2, 10))
    bin_indices = np.searchsorted(np.quantile(scores, np.arange(1, bin_count) / bin_count), scores)
    bins = []
    for mask in bin_indices == np.unique(bin_indices)[:, None]:
        prevalence = bootstrap.estimate_proportion(bootstrap.compute_mean(bootstrap.is_malignant, mask), mask)
        bins.append(
            metrics.CalibrationBin(float(scores[mask].mean()), bootstrap.compute_total(mask), prevalence)
        )
    brier_draws = bootstrap.compute_mean((scores - bootstrap.is_malignant) ** 2)
    return metrics.CalibrationCurve(summarize_draws(brier_draws), bins)


def _summarize_folds(rows: pd.DataFrame) -> Iterator[metrics.FoldSummary]:
    groups = rows.groupby(["repeat", "fold"], dropna=False)
    for (repeat, fold), group in natsorted(groups, key=lambda item: str(item[0])):
        estimates, lesions, malignant, patients = summarize_rows(group, resample=False)
        values = {name: getattr(estimates, name).value for name in metrics.METRIC_NAMES}
        yield metrics.FoldSummary(str(repeat), str(fold), lesions, malignant, patients, values)


def _summarize_subgroups(rows: pd.DataFrame, column: str) -> metrics.Subgroups:
    values = rows[column].astype(object).fillna("").map(str).str.strip()
    largest = natsorted(values.value_counts().index[:_MAX_SUBGROUPS])
    groups = {value: summarize_rows(rows[values == value]) for value in largest}
    return metrics.Subgroups(groups, values.nunique() - len(groups))


def _summarize_quality(quality: pd.DataFrame) -> metrics.QualityMetrics:
    def correlate_rows(rows: pd.DataFrame) -> metrics.Correlations:
        return compute_correlations(rows["label"], rows["predicted"], rows["patient_id"])

    groups = {str(kind): rows for kind, rows in quality.groupby("kind")}
    return metrics.QualityMetrics(
        correlate_rows(quality),
        {kind: correlate_rows(rows) for kind, rows in groups.items()},
        {
            kind: rows[["label", "predicted"]].to_numpy(float).round(4).tolist()
            for kind, rows in groups.items()
        },
    )


def _find_misclassifications(rows: pd.DataFrame) -> list[metrics.Misclassification]:
    """Return the lesions whose mean score is misclassified, the furthest from the threshold first."""
    lesions = rows.groupby("row", as_index=False).agg(label=("label", "first"), score=("malignancy", "mean"))
    errors = lesions[(lesions["score"] >= DECISION_THRESHOLD) != (lesions["label"] == "malignant")]
    errors = errors.sort_values(
        "score", key=lambda scores: -(scores - DECISION_THRESHOLD).abs(), kind="stable"
    )
    return [
        metrics.Misclassification(int(row), label, float(score))
        for row, label, score in errors.head(_MAX_MISCLASSIFICATIONS).itertuples(index=False)
    ]
