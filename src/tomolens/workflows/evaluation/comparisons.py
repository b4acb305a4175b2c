"""Paired comparisons: with another model, with and without TomoQA, and of CISTM with the KSTM baselines."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from tomolens.workflows.evaluation import metrics
from tomolens.workflows.evaluation.bootstrap import compare_draws, summarize_draws
from tomolens.workflows.evaluation.predictions import (
    create_bootstrap,
    find_score_columns,
    get_ranking_scores,
    select_scored_rows,
)

_LOCATION_COLUMNS = ("file", "slice", "x", "y", "width", "height")


def compute_mcnemar_p(first_only: float, second_only: float) -> float:
    """Return the continuity-corrected p-value, from the counts that only one of two models gets correct."""
    if not (discordant := first_only + second_only):
        return 1.0
    return float(stats.chi2.sf(max(abs(first_only - second_only) - 1, 0) ** 2 / discordant, 1))


def compute_skill_score(reference: float, evaluated: float) -> float | None:
    """The fusion paper's Equation 14; against a member's own baseline, its accuracy improvement ratio."""
    return 1 - reference / evaluated if evaluated else None


def compute_paired_t_test_p(first: ArrayLike, second: ArrayLike) -> float | None:
    """Return the two-sided p-value; None for fewer than two pairs, or differences with no variance."""
    differences = np.asarray(first, float) - np.asarray(second, float)
    differences = differences[np.isfinite(differences)]
    if len(differences) < 2 or np.ptp(differences) < 1e-12:
        return None
    return float(stats.ttest_1samp(differences, 0).pvalue)


def compare_models(predictions: pd.DataFrame, other: pd.DataFrame) -> metrics.ModelComparison | None:
    """Compare two models' AUC on the lesions that they share. Return None if they share none."""
    all_rows, other_rows = (select_scored_rows(table, "malignancy") for table in (predictions, other))
    columns = [name for name in _LOCATION_COLUMNS if name in all_rows and name in other_rows] or ["row"]
    keys, other_keys = _get_lesion_keys(all_rows, columns), _get_lesion_keys(other_rows, columns)
    if not (shared_keys := set(keys) & set(other_keys)):
        return None
    rows = all_rows[[key in shared_keys for key in keys]]
    other_rows = other_rows[[key in shared_keys for key in other_keys]]
    auc, other_auc = (
        create_bootstrap(table).compute_auc(get_ranking_scores(table)) for table in (rows, other_rows)
    )
    return metrics.ModelComparison(
        lesions=rows["row"].nunique(),
        patients=rows["patient_id"].nunique(),
        other_model=", ".join(other_rows["model"].dropna().unique()) if "model" in other_rows else "",
        other_seen=list(other_rows.drop_duplicates("row").get("seen_in_training", ())).count("yes"),
        unshared=all_rows["row"].nunique() - rows["row"].nunique(),
        auc=summarize_draws(auc),
        other_auc=summarize_draws(other_auc),
        auc_difference=compare_draws(auc, other_auc),
    )


def compare_tomoqa_ablation(
    predictions: pd.DataFrame, parameter_counts: Mapping[str, int]
) -> metrics.QualityAblation | None:
    """Compare each `member:<name>` column with its `baseline:<name>` column."""
    members = {}
    for column in (name for name in predictions if name.startswith("member:")):
        name = column.removeprefix("member:")
        baseline = f"baseline:{name}"
        if baseline not in predictions or (rows := select_scored_rows(predictions, column, baseline)).empty:
            continue
        bootstrap = create_bootstrap(rows)
        correct, baseline_correct = bootstrap.is_correct(rows[column]), bootstrap.is_correct(rows[baseline])
        accuracy, baseline_accuracy = (
            bootstrap.compute_mean(correct),
            bootstrap.compute_mean(baseline_correct),
        )
        auc, baseline_auc = bootstrap.compute_auc(rows[column]), bootstrap.compute_auc(rows[baseline])
        # Averaged over the repeats, because their sum would count one lesion several times.
        gained, lost = map(
            bootstrap.compute_total, (correct & ~baseline_correct, baseline_correct & ~correct)
        )
        members[name] = metrics.MemberAblation(
            parameters=parameter_counts.get(name),
            accuracy=summarize_draws(accuracy),
            baseline_accuracy=summarize_draws(baseline_accuracy),
            accuracy_difference=compare_draws(accuracy, baseline_accuracy),
            auc=summarize_draws(auc),
            baseline_auc=summarize_draws(baseline_auc),
            auc_difference=compare_draws(auc, baseline_auc),
            right_only_with=gained,
            right_only_without=lost,
            mcnemar_p=compute_mcnemar_p(gained, lost),
            accuracy_improvement=compute_skill_score(float(baseline_accuracy[0]), float(accuracy[0])),
            skill_score=None,
        )
    if not members:
        return None
    accuracies = {name: member.baseline_accuracy.value or 0 for name, member in members.items()}
    reference = max(accuracies, key=accuracies.__getitem__)
    for name, member in members.items():
        skill_score = compute_skill_score(accuracies[reference], member.accuracy.value or 0)
        members[name] = member._replace(skill_score=skill_score)
    return metrics.QualityAblation(reference, members)


def compare_cistm_with_kstm(predictions: pd.DataFrame) -> metrics.KstmComparison | None:
    """Return the statistics of the CISTM paper's Tables 2 and 5."""
    columns = find_score_columns(predictions, ("cistm", "kstm1", "kstm2", "kstm3"))
    if len(columns) < 2 or columns[0] != "cistm" or (rows := select_scored_rows(predictions, *columns)).empty:
        return None
    bootstrap, cistm = create_bootstrap(rows), _summarize_repeats(rows, "cistm")
    cistm_auc = bootstrap.compute_auc(rows["cistm"])
    comparison = metrics.KstmComparison(rows["repeat"].nunique(), {"cistm": metrics.CistmStatistics(cistm)})
    for column in columns[1:]:
        kstm, difference = (
            _summarize_repeats(rows, column),
            compare_draws(cistm_auc, bootstrap.compute_auc(rows[column])),
        )
        p_value = compute_paired_t_test_p(*np.array([cistm["auc"].repeats, kstm["auc"].repeats], float))
        comparison.methods[column] = metrics.KstmStatistics(kstm, difference, p_value)
    return comparison


def _summarize_repeats(rows: pd.DataFrame, column: str) -> dict[str, metrics.RepeatStatistics]:
    results = [
        create_bootstrap(group, resample=False).compute_metrics(group[column])
        for _, group in rows.groupby("repeat")
    ]
    statistics = {}
    for name in metrics.REPEAT_METRIC_NAMES:
        values = [getattr(result, name).value for result in results]
        defined = [value for value in values if value is not None]
        deviation = float(np.std(defined, ddof=1)) if len(defined) > 1 else None
        statistics[name] = metrics.RepeatStatistics(
            float(np.mean(defined)) if defined else None, deviation, values
        )
    return statistics


def _get_lesion_keys(rows: pd.DataFrame, columns: list[str]) -> list[tuple]:
    """Return a key for each row's lesion that is independent of the table's order and directory."""
    values = [
        rows[name].fillna("").astype(str).str.split(r"[\\/]", regex=True).str[-1]
        if name == "file"
        else pd.to_numeric(rows[name], errors="coerce").fillna(0).round(1)
        for name in columns
    ]
    return list(zip(rows["patient_id"], rows["label"], *values, strict=True))
