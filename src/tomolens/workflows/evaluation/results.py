"""Reading of a finished evaluation, for display in the training panel."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomolens.core.errors import TomoLensError, TrainingError
from tomolens.core.finding import Pathology
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.imaging.crops import render_thumbnail
from tomolens.workflows.rows import place_rows


@dataclass(frozen=True)
class MisclassifiedLesion:
    row: int
    label: Pathology
    malignancy: float
    stack: Stack
    lesion: Lesion
    crop: np.ndarray  # (height, width), uint8


@dataclass(frozen=True)
class EvaluationResults:
    summary: str
    warnings: list[str]
    misclassified_lesions: list[MisclassifiedLesion]  # largest error first; only those with readable images


def read_results(directory: Path, progress: ProgressCallback = ignore_progress) -> EvaluationResults:
    """Read the output of a run or an evaluation. Raises `TrainingError` if metrics.json is corrupt."""
    try:
        metrics = json.loads((directory / "metrics.json").read_bytes())
        results = EvaluationResults(metrics["headline"], list(metrics["warnings"]), [])
        if metrics.get("task") == "detection":
            return results
        entries = [
            (int(item["row"]), item["label"], float(item["malignancy"])) for item in metrics["mistakes"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise TrainingError(f"{directory / 'metrics.json'} is corrupt. Repeat the run.") from error
    rows = {row.cells.get("row"): row for row in place_rows(directory / "predictions.csv", progress=progress)}
    for entry in iter_with_progress(entries, "Cropping the misclassified lesions", progress):
        if (row := rows.get(str(entry[0]))) and row.stack is not None and row.finding:
            with suppress(TomoLensError):
                crop = render_thumbnail(row.stack, row.finding.lesion)
                results.misclassified_lesions.append(
                    MisclassifiedLesion(*entry, row.stack, row.finding.lesion, crop)
                )
    if missing_count := len(entries) - len(results.misclassified_lesions):
        results.warnings.append(
            f"The images of {missing_count} of the misclassified lesions can no longer be read."
        )
    return results
