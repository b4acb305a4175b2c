"""The report's plots. They avoid pyplot, so that any thread or process can render them."""

import base64
import io
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tomolens.workflows.evaluation import metrics

T = TypeVar("T")

_DISPLAY_NAMES = {
    **{name: name.upper() for name in ("auc", "f1", "cistm", "kstm1", "kstm2", "kstm3")},
    "malignancy": "Malignancy probability",
    "fusion": "Fusion ensemble",
    "fusion_mean": "Fusion (mean)",
    "fusion_median": "Fusion (median)",
}
# The Okabe-Ito palette, which readers with colour vision deficiency can distinguish.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_SQUARE_INCHES, _WIDE_INCHES = (3.5, 3.3), (5.3, 3.3)


def get_display_name(name: str) -> str:
    """Return the label of a metric or a score column."""
    if name.startswith("member:"):
        return name.removeprefix("member:")
    return _DISPLAY_NAMES.get(name, name.capitalize())


def render_plots(results: metrics.Metrics) -> dict[str, str]:
    """Return each plot that `results` has data for, as an SVG data URI."""
    plots = {
        "calibration": _render_svg(_draw_calibration, results.calibration.bins, _SQUARE_INCHES),
        "confusion": _render_svg(_draw_confusion_matrix, results.overall.metrics.confusion, _SQUARE_INCHES),
    }
    if results.roc.sensitivity:
        plots["roc"] = _render_svg(_draw_roc_curves, results.roc, _SQUARE_INCHES)
    if len(results.folds) > 1:
        plots["folds"] = _render_svg(_draw_fold_metrics, results.folds, (7, 3))
    if ablation := results.tomoqa_effect:
        plots["skill"] = _render_svg(_draw_skill_scores, ablation.members)
        if points := {
            name: (member.parameters / 1e6, 100 * member.accuracy_improvement)
            for name, member in ablation.members.items()
            if member.parameters and member.accuracy_improvement is not None
        }:
            plots["improvement"] = _render_svg(_draw_accuracy_improvements, points)
    if results.cistm_against_kstm:
        plots["repeats"] = _render_svg(_draw_repeat_aucs, results.cistm_against_kstm)
    if results.tomoqa:
        plots["tomoqa"] = _render_svg(_draw_quality_scatter, results.tomoqa)
    return plots


def render_froc_plot(curve: dict[str, list[float]]) -> str:
    """Return an SVG data URI of `sensitivity`, `lower` and `upper` against `false_marks_per_image`."""
    return _render_svg(_draw_froc_curve, curve)


def encode_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_svg(draw: Callable[[Axes, T], None], data: T, inches: tuple[float, float] = _WIDE_INCHES) -> str:
    figure = Figure(inches, layout="constrained")
    axes = figure.add_subplot()
    axes.set_prop_cycle(color=_COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes, data)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return encode_data_uri(svg.getvalue(), "image/svg+xml")


def _draw_unit_square(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], color="#999999", linestyle=":", linewidth=1)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x_label, ylabel=y_label, aspect="equal")


def _draw_roc_curves(axes: Axes, roc: metrics.RocCurves) -> None:
    for column, curve in roc.sensitivity.items():
        width = 2 if column == "malignancy" else 1
        axes.plot([0, *roc.false_positive_rate], [0, *curve], linewidth=width, label=get_display_name(column))
    _draw_unit_square(axes, "1 - specificity", "Sensitivity")
    axes.legend(loc="lower right", frameon=False, fontsize="small")


def _draw_froc_curve(axes: Axes, curve: dict[str, list[float]]) -> None:
    rates = curve["false_marks_per_image"]
    axes.fill_between(rates, curve["lower"], curve["upper"], step="post", color=_COLOURS[5], alpha=0.3)
    axes.step(rates, curve["sensitivity"], where="post", color=_COLOURS[0])
    axes.set(xlim=(0, rates[-1]), ylim=(-0.02, 1.02), xlabel="False marks per image", ylabel="Sensitivity")


def _draw_calibration(axes: Axes, bins: list[metrics.CalibrationBin]) -> None:
    scores, prevalences, intervals = zip(*((item.score, *item.malignant) for item in bins), strict=True)
    axes.vlines(scores, *np.transpose(intervals), color=_COLOURS[5])
    axes.plot(scores, prevalences, "o-")
    _draw_unit_square(axes, "Mean malignancy probability", "Fraction malignant")


def _draw_confusion_matrix(axes: Axes, confusion: dict[str, float]) -> None:
    counts = np.array([[confusion["tn"], confusion["fp"]], [confusion["fn"], confusion["tp"]]])
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
    axes.pcolormesh([-0.5, 0.5, 1.5], [-0.5, 0.5, 1.5], fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, f"{round(count, 1):g}", ha="center", va="center", color=colour, size="x-large")
    axes.set_xticks([0, 1], ["Benign", "Malignant"])
    axes.set_yticks([0, 1], ["Benign", "Malignant"], rotation=90, va="center")
    axes.set(xlabel="Predicted", ylabel="Pathology", aspect="equal", ylim=(1.5, -0.5))
    axes.spines[:].set_visible(False)


def _draw_fold_metrics(axes: Axes, folds: list[metrics.FoldSummary]) -> None:
    names = metrics.METRIC_NAMES
    series = [[value for fold in folds if (value := fold.metrics[name]) is not None] for name in names]
    axes.boxplot(series, tick_labels=list(map(get_display_name, names)), whis=(0, 100))
    for x, values in enumerate(series, start=1):
        axes.plot(x + np.linspace(-0.1, 0.1, len(values)), values, ".", color=_COLOURS[0])
    axes.set_ylim(-0.02, 1.02)


def _draw_skill_scores(axes: Axes, members: dict[str, metrics.MemberAblation]) -> None:
    scores = [member.skill_score or 0 for member in members.values()]
    axes.barh(list(members), scores, 0.6, color=[_COLOURS[score < 0] for score in scores])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel("Skill score")
    axes.invert_yaxis()


def _draw_accuracy_improvements(axes: Axes, points: dict[str, tuple[float, float]]) -> None:
    for index, (name, point) in enumerate(points.items()):
        axes.plot(*point, "os^D"[index // len(_COLOURS) % 4], label=name)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="Parameters (millions)", ylabel="Accuracy improvement (%)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="x-small")


def _draw_repeat_aucs(axes: Axes, comparison: metrics.KstmComparison) -> None:
    aucs = np.array([method.metrics["auc"].repeats for method in comparison.methods.values()], float)
    labels = list(map(get_display_name, comparison.methods))
    axes.plot(labels, aucs, "o-", color=_COLOURS[0], alpha=0.6, linewidth=0.8)
    axes.set_ylabel("AUC (one line per repeat)")


def _draw_quality_scatter(axes: Axes, quality: metrics.QualityMetrics) -> None:
    for kind, pairs in quality.points.items():
        axes.plot(*np.transpose(pairs), ".", alpha=0.6, label=kind)
    _draw_unit_square(axes, "Quality label", "TomoQA score")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
