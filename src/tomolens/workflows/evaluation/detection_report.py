"""Writing of a detector's evaluation: predictions.csv, metrics.json and report.html."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tomolens.core.errors import TrainingError
from tomolens.core.lesion import Lesion
from tomolens.io.tables.columns import BOX_COLUMNS
from tomolens.io.tables.file_paths import format_file_cell
from tomolens.io.tables.retention import SOURCE_COLUMNS, make_source_cells
from tomolens.io.tables.sheet import write_sheet
from tomolens.models.calibration import UNKNOWN_IMAGE_TYPE
from tomolens.models.detection.manifest import DetectorManifest, DetectorThresholds
from tomolens.workflows.datasets.detection_cohort import DetectionRow
from tomolens.workflows.evaluation import plots
from tomolens.workflows.evaluation.bootstrap import PatientBootstrap, summarize_draws
from tomolens.workflows.evaluation.detection import ImageMeasurement, group_by_image_type, summarize_detection
from tomolens.workflows.evaluation.detection_search import SearchedImage
from tomolens.workflows.evaluation.froc import compute_sensitivities, is_hit
from tomolens.workflows.evaluation.metrics import Estimate
from tomolens.workflows.evaluation.report import render_page, write_report_files

SINGLE_SLICE_WARNING = (
    "Some tested DBT images are single slices. Their false marks are per slice, and say nothing of the false "
    "marks per volume."
)
_TYPE_LABELS = {"dbt": "DBT", "mammogram": "mammograms", UNKNOWN_IMAGE_TYPE: "images of unknown type"}
_HEADLINE_FALSE_MARK_RATE = 1.0
_CURVE_FALSE_MARK_RATES = [step / 20 for step in range(81)]
_COLUMNS = (
    *("file", "patient_id", "same_patient_as", "image_type", "fold", "row_type", "slice", *BOX_COLUMNS),
    *("detector_score", "lesion_probability", *SOURCE_COLUMNS),
)


def require_measured_lesion(searched_images: Sequence[SearchedImage], failures: Sequence[str]) -> None:
    if not any(searched.image.lesions for searched in searched_images):
        raise TrainingError("\n".join(["No test image with a lesion could be searched.", *failures[:10]]))


def write_detection_report(
    searched_images: Sequence[SearchedImage],
    manifest: DetectorManifest,
    output_directory: Path,
    *,
    title: str,
    about: Mapping[str, str],
    warnings: Sequence[str],
    bad_rows: Sequence[str],
) -> dict[str, Any]:
    """Write the files and return the content of metrics.json. `manifest` supplies the thresholds."""
    measurements = [searched.measurement for searched in searched_images]
    groups = group_by_image_type(measurements)
    results: dict[str, dict[str, Any]] = {
        image_type: _compute_results(group, manifest.get_thresholds(image_type))
        for image_type, group in groups.items()
    }
    warnings = [*_list_limitations(measurements, results), *warnings]
    content = {
        "version": 1,
        "task": "detection",
        "title": title,
        "about": dict(about),
        "headline": " ".join(_format_headline(*item) for item in results.items()),
        "by_image_type": results,
        "warnings": [*warnings, *bad_rows],
    }
    page = render_page(
        "detection_report.html.jinja",
        content | {"warnings": warnings, "bad_rows": bad_rows, "type_labels": _TYPE_LABELS},
        plots={name: plots.render_froc_plot(result["froc"]) for name, result in results.items()},
    )
    rows = (row for searched in searched_images for row in _iter_prediction_rows(searched, output_directory))
    write_sheet(predictions := io.StringIO(), _COLUMNS, rows)
    write_report_files(output_directory, predictions.getvalue(), content, page)
    return content


def _compute_results(images: Sequence[ImageMeasurement], thresholds: DetectorThresholds) -> dict[str, Any]:
    summary = summarize_detection(images)
    positives = [image for image in images if image.lesion_probabilities]
    normals = [image for image in images if not image.lesion_probabilities]
    patients = [image.matches.patient_id for image in positives for _ in image.lesion_probabilities]
    by_lesion = PatientBootstrap(np.ones(len(patients)), patients)
    is_found = np.concatenate([image.matches.lesion_scores for image in positives]) >= thresholds.candidate
    is_unrecognized = np.concatenate([image.lesion_probabilities for image in positives]) < thresholds.lesion
    curve = compute_sensitivities([image.matches for image in positives], _CURVE_FALSE_MARK_RATES)
    lower, upper = np.nanpercentile(curve[:, 1:], [2.5, 97.5], axis=1)
    estimates = {
        "sensitivity_at_threshold": by_lesion.estimate_proportion(by_lesion.compute_mean(is_found)),
        "false_marks_on_lesion_images": _estimate_false_marks(positives, thresholds.candidate),
        "false_marks_on_normal_images": _estimate_false_marks(normals, thresholds.candidate),
        "unrecognized_lesion_fraction": by_lesion.estimate_proportion(
            by_lesion.compute_mean(is_unrecognized)
        ),
        "lesion_auc": summary.lesion_auc,
        "click_iou": summary.click_iou,
    }
    return {
        "lesions": summary.lesions,
        "patients": summary.patients,
        "lesion_images": len(positives),
        "normal_images": len(normals),
        "single_slices": summary.single_slices,
        "thresholds": thresholds.model_dump(),
        "sensitivities": [
            {"false_marks_per_image": rate, **_serialize_estimate(estimate)}
            for rate, estimate in summary.sensitivities.items()
        ],
        **{name: _serialize_estimate(estimate) for name, estimate in estimates.items()},
        "froc": {
            "false_marks_per_image": _CURVE_FALSE_MARK_RATES,
            "sensitivity": curve[:, 0].tolist(),
            "lower": lower.tolist(),
            "upper": upper.tolist(),
        },
    }


def _estimate_false_marks(images: Sequence[ImageMeasurement], threshold: float) -> Estimate:
    if not images:
        return Estimate(None, None)
    by_image = PatientBootstrap(np.zeros(len(images)), [image.matches.patient_id for image in images])
    counts = [(image.matches.false_mark_scores >= threshold).sum() for image in images]
    return summarize_draws(by_image.compute_mean(counts))


def _serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    return {"value": estimate.value, "interval": list(estimate.interval) if estimate.interval else None}


def _list_limitations(measurements: Sequence[ImageMeasurement], results: Mapping[str, Any]) -> list[str]:
    limitations = []
    if any(image.slice_count == 1 and image.image_type != "mammogram" for image in measurements):
        limitations.append(SINGLE_SLICE_WARNING)
    if omitted_count := sum(image.image_type not in results for image in measurements):
        limitations.append(
            f"Normal images that are not counted, because no tested lesion has their type: {omitted_count}."
        )
    if labels := [_TYPE_LABELS[name] for name, result in results.items() if not result["normal_images"]]:
        limitations.append(f"False marks on normal images were not measured for {', '.join(labels)}.")
    return limitations


def _format_headline(image_type: str, result: Mapping[str, Any]) -> str:
    point = next(
        item for item in result["sensitivities"] if item["false_marks_per_image"] == _HEADLINE_FALSE_MARK_RATE
    )
    interval = "95% interval {:.2f} to {:.2f}; ".format(*point["interval"]) if point["interval"] else ""
    unit = "slice" if result["single_slices"] and image_type == "dbt" else "image"
    return (
        f"Sensitivity on {_TYPE_LABELS[image_type]}: {point['value']:.2f} at "
        f"{_HEADLINE_FALSE_MARK_RATE:g} false mark per {unit} "
        f"({interval}{result['lesions']:,} lesions of {result['patients']:,} patients)."
    )


def _iter_prediction_rows(searched: SearchedImage, output_directory: Path) -> Iterator[dict[str, str]]:
    """Yield a row for each annotated lesion, or one for a normal image, and then a row for each mark."""
    image, measurement, path = searched.image, searched.measurement, searched.image.stack.info.path

    def format_cells(source: DetectionRow, row_type: str, box: Lesion | None, score: float) -> dict[str, str]:
        return {
            "file": format_file_cell(path, output_directory) if path else "",
            "patient_id": source.patient_id,
            "same_patient_as": source.same_patient_as,
            "image_type": image.stack.info.image_type or "",
            "fold": str(searched.fold_index),
            "row_type": row_type,
            **{name: f"{getattr(box, name):g}" for name in ("slice", *BOX_COLUMNS) if box},
            "detector_score": str(float(score)) if np.isfinite(score) else "",
            **make_source_cells(source.format_table_path(output_directory), source.row.line),
        }

    if image.lesions:
        for row, score, probability in zip(
            image.rows, measurement.matches.lesion_scores, measurement.lesion_probabilities, strict=True
        ):
            yield format_cells(row, "lesion", row.lesion, score) | {"lesion_probability": str(probability)}
    else:
        yield format_cells(image.rows[0], "normal_image", None, np.nan)
    for mark, score in searched.marks:
        is_true_mark = any(is_hit(image.stack, mark, lesion) for lesion in image.lesions)
        yield format_cells(image.rows[0], "true_mark" if is_true_mark else "false_mark", mark, score)
