"""Writing of an evaluation's three files: predictions.csv, metrics.json and report.html."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from tomolens.core.errors import TomoLensError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.crops import CropSettings, render_thumbnail
from tomolens.imaging.redaction import redact_annotations
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.evaluation import plots
from tomolens.workflows.evaluation.metrics import METRIC_NAMES, REPEAT_METRIC_NAMES, serialize_metrics
from tomolens.workflows.evaluation.predictions import format_predictions
from tomolens.workflows.evaluation.summary import compute_metrics


def write_evaluation(
    predictions: pd.DataFrame,
    output_directory: Path,
    *,
    title: str = "Evaluation",
    about: Mapping[str, str] | None = None,
    warnings: Sequence[str] = (),
    bad_rows: Sequence[str] = (),
    get_thumbnail: Callable[[int], np.ndarray] | None = None,
    parameter_counts: Mapping[str, int] | None = None,
    quality_predictions: pd.DataFrame | None = None,
    other_predictions: pd.DataFrame | None = None,
    by: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the files and return the content of metrics.json. Raises `TrainingError` if no row is usable.

    Parameters
    ----------
    predictions
        A row for each lesion in each repeat that tested it: `patient_id`, `label` and `malignancy`;
        `row` (the lesion's index), `repeat` and `fold`; and any of `verdict`, `fusion`, `fusion_mean`,
        `fusion_median`, `member:<name>`, `baseline:<name>`, `cistm` and `kstm1` to `kstm3`, each of
        which adds a section to the report. A `ranking_score` replaces `malignancy` in the AUC and ROC curve.
    about, warnings, bad_rows
        Shown at the top of the report.
    get_thumbnail
        Returns the (height, width) uint8 crop of the lesion with the given `row`.
    parameter_counts
        The number of parameters of each ensemble member.
    quality_predictions
        TomoQA's results on test patients: `patient_id`, `kind`, `label` and `predicted`.
    other_predictions
        Another model's predictions, from `read_predictions`.
    by
        Columns to stratify the results by, in addition to subtype, vendor and image type.
    """
    if "row" not in predictions:
        predictions = predictions.assign(row=np.arange(len(predictions)))
    metrics = compute_metrics(predictions, parameter_counts or {}, quality_predictions, other_predictions, by)
    content = {"version": 1, "title": title, "about": dict(about or {}), **serialize_metrics(metrics)}
    content["warnings"] = [*warnings, *metrics.warnings, *bad_rows]
    page = render_page(
        "report.html.jinja",
        metrics._asdict()
        | {"title": title, "about": about or {}, "warnings": [*warnings, *metrics.warnings]},
        bad_rows=bad_rows,
        plots=plots.render_plots(metrics),
        thumbnails=[
            get_thumbnail and _encode_thumbnail(get_thumbnail, item.row) for item in metrics.mistakes
        ],
    )
    write_report_files(output_directory, format_predictions(predictions), content, page)
    return content


def render_page(template_name: str, values: Mapping[str, Any], **more_values: Any) -> str:
    """Render a template of this package. All values are escaped."""
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["display_name"] = plots.get_display_name
    environment.globals.update(zip=zip, metric_names=METRIC_NAMES, repeat_metric_names=REPEAT_METRIC_NAMES)
    return environment.get_template(template_name).render(
        values, **more_values, version=version("napari-tomolens"), today=date.today().isoformat()
    )


def write_report_files(
    output_directory: Path, predictions: str, content: Mapping[str, Any], page: str
) -> None:
    texts = {
        "predictions.csv": predictions,
        "metrics.json": json.dumps(content, indent=1, allow_nan=False),
        "report.html": page,
    }
    with ExitStack() as writes:  # all are written before any is renamed, so a full disk mixes no two reports
        for name, text in texts.items():
            temporary_path = writes.enter_context(write_atomically(output_directory / name))
            temporary_path.write_text(text, encoding="utf-8", errors="replace", newline="")


def render_report_thumbnail(stack: Stack, lesion: Lesion, settings: CropSettings) -> np.ndarray:
    """Return the lesion's uint8 crop, without any burned-in text outside the breast."""
    return render_thumbnail(redact_annotations(stack, if_undeclared=True), lesion, settings)


def _encode_thumbnail(get_thumbnail: Callable[[int], np.ndarray], row: int) -> str | None:
    try:
        Image.fromarray(get_thumbnail(row)).save(png := io.BytesIO(), "PNG")
    except TomoLensError:  # an image that was removed after scoring must not prevent the report
        return None
    return plots.encode_data_uri(png.getvalue(), "image/png")
