"""The schema of metrics.json. Field names are its keys; a value that the data cannot give is None."""

from typing import Any, NamedTuple

METRIC_NAMES = ("auc", "accuracy", "precision", "sensitivity", "specificity", "f1")
REPEAT_METRIC_NAMES = ("auc", "accuracy", "sensitivity", "specificity")
_INLINED_FIELDS = ("metrics", "overall")  # their keys are merged into the parent object


class Estimate(NamedTuple):
    """A value and its 95% confidence interval, stored as `<name>` and `<name>_interval`."""

    value: float | None
    interval: tuple[float, float] | None


class Difference(NamedTuple):
    """An `Estimate` of a paired difference, with its two-sided p-value stored as `<name>_p`."""

    value: float | None
    interval: tuple[float, float] | None
    p: float | None


class ClassificationMetrics(NamedTuple):
    auc: Estimate
    accuracy: Estimate
    precision: Estimate
    sensitivity: Estimate
    specificity: Estimate
    f1: Estimate
    confusion: dict[str, float]  # tp, fn, fp and tn, averaged over the repeats


class Summary(NamedTuple):
    metrics: ClassificationMetrics
    lesions: int
    malignant: int
    patients: int


class FoldSummary(NamedTuple):
    repeat: str
    fold: str
    lesions: int
    malignant: int
    patients: int
    metrics: dict[str, float | None]  # by `METRIC_NAMES`


class Subgroups(NamedTuple):
    groups: dict[str, Summary]
    smaller_groups: int


class RocCurves(NamedTuple):
    false_positive_rate: list[float]
    sensitivity: dict[str, list[float]]  # by score column


class CalibrationBin(NamedTuple):
    score: float
    lesions: float
    malignant: Estimate


class CalibrationCurve(NamedTuple):
    brier: Estimate
    bins: list[CalibrationBin]


class ModelComparison(NamedTuple):
    lesions: int
    patients: int
    other_model: str
    other_seen: int
    unshared: int
    auc: Estimate
    other_auc: Estimate
    auc_difference: Difference


class MemberAblation(NamedTuple):
    parameters: int | None
    accuracy: Estimate
    baseline_accuracy: Estimate
    accuracy_difference: Difference
    auc: Estimate
    baseline_auc: Estimate
    auc_difference: Difference
    right_only_with: float
    right_only_without: float
    mcnemar_p: float
    accuracy_improvement: float | None
    skill_score: float | None


class QualityAblation(NamedTuple):
    reference: str
    members: dict[str, MemberAblation]


class RepeatStatistics(NamedTuple):
    mean: float | None
    deviation: float | None
    repeats: list[float | None]


class CistmStatistics(NamedTuple):
    metrics: dict[str, RepeatStatistics]  # by `REPEAT_METRIC_NAMES`


class KstmStatistics(NamedTuple):
    metrics: dict[str, RepeatStatistics]
    auc_difference: Difference
    t_test_p: float | None


class KstmComparison(NamedTuple):
    repeats: int
    methods: dict[str, CistmStatistics | KstmStatistics]


class Correlations(NamedTuple):
    images: int
    patients: int
    plcc: Estimate
    srocc: Estimate


class QualityMetrics(NamedTuple):
    overall: Correlations
    by_distortion: dict[str, Correlations]
    points: dict[str, list[list[float]]]  # [label, predicted] pairs by distortion


class Misclassification(NamedTuple):
    row: int
    label: str
    malignancy: float


class Metrics(NamedTuple):
    headline: str
    overall: Summary
    repeats: int
    threshold: float
    resamples: int
    warnings: list[str]
    by_patient: Summary
    verdicts: dict[str, dict[str, float]] | None  # lesion counts by label, then by verdict
    roc: RocCurves
    calibration: CalibrationCurve
    folds: list[FoldSummary]
    mean_fold_auc: float | None
    parts: dict[str, Summary]  # by model component
    by: dict[str, Subgroups]
    against_other: ModelComparison | None
    tomoqa_effect: QualityAblation | None
    cistm_against_kstm: KstmComparison | None
    tomoqa: QualityMetrics | None
    mistakes: list[Misclassification]


def serialize_metrics(value: Any) -> Any:
    """Convert the types of this module to the dictionaries and lists of metrics.json."""
    if isinstance(value, dict):
        return {key: serialize_metrics(item) for key, item in value.items()}
    if not hasattr(value, "_fields"):
        return list(map(serialize_metrics, value)) if isinstance(value, list | tuple) else value
    fields: dict[str, Any] = {}
    for name, item in value._asdict().items():
        content = serialize_metrics(item)
        if isinstance(item, Estimate | Difference):
            fields |= {f"{name}_{key}".removesuffix("_value"): number for key, number in content.items()}
        else:
            fields |= content if name in _INLINED_FIELDS else {name: content}
    return fields
