"""The evaluation entry point: the performance of a saved model's classifier or detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from tomolens.core.errors import TrainingError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models import loading
from tomolens.models.card import ModelCard
from tomolens.models.directory import read_card
from tomolens.workflows.classify import classify_rows
from tomolens.workflows.datasets.cohort import Cohort, load_cohort
from tomolens.workflows.datasets.detection_cohort import load_detection_cohort
from tomolens.workflows.datasets.patient_identity import AnyRow, find_seen_patients
from tomolens.workflows.datasets.source import CohortSource
from tomolens.workflows.evaluation import output_directory
from tomolens.workflows.evaluation.detection_report import require_measured_lesion, write_detection_report
from tomolens.workflows.evaluation.detection_search import search_images
from tomolens.workflows.evaluation.predictions import read_predictions
from tomolens.workflows.evaluation.report import render_report_thumbnail, write_evaluation
from tomolens.workflows.inference.batch import (
    DEFAULT_INFERENCE_OPTIONS,
    InferenceOptions,
    MessageCallback,
    ignore_message,
    open_resumable_batch,
)
from tomolens.workflows.rows import problem_lines


def evaluate(
    data: CohortSource,
    out: Path,
    *,
    task: Literal["classification", "detection"] = "classification",
    scoring: InferenceOptions = DEFAULT_INFERENCE_OPTIONS,
    by: Sequence[str] = (),
    against: Path | None = None,
    include_seen: bool = False,
    progress: ProgressCallback = ignore_progress,
    on_message: MessageCallback = ignore_message,
) -> tuple[dict[str, Any], list[str]]:
    """Write a report into the directory `out`. Return the content of metrics.json, and the failed rows.

    Parameters
    ----------
    task
        "detection" evaluates the detector, on the boxes and on `data.normal_tables`. It needs no pathology,
        and supports neither `by`, `against` nor a scheduler.
    by
        Columns to stratify the results by.
    against
        Another model's predictions.csv, or its directory, to compare the AUC with.
    include_seen
        Include patients that the model was trained on. This is valid only if another collection happens
        to use the same patient IDs.
    """
    _require_nothing_replaced(out, [*data.tables, *data.normal_tables, *filter(None, [against])])
    output_directory.require_writable_directory(out)
    if task == "detection":
        options = {"--by": by, "--against": against, "--scheduler": scoring.scheduler}
        if flags := [flag for flag, value in options.items() if value]:
            raise TrainingError(f"The task detection does not support {', '.join(flags)}.")
        return _evaluate_detector(data, out, scoring, include_seen, progress)
    if task != "classification":
        raise TrainingError(f"task must be 'classification' or 'detection', not {task!r}.")
    card, other_predictions = read_card(scoring.model), read_predictions(against) if against else None
    with open_resumable_batch(("evaluate", out.resolve()), scoring, progress, on_message) as batch:
        cohort = load_cohort(data.model_copy(update={"skip_bad_rows": True}), progress)
        _require_usable(cohort)
        cohort.detect_duplicates(progress, batch.executor)
        cohort.lesions, seen_ids = _select_test_rows(cohort.lesions, card, include_seen, cohort.warnings)
        _require_usable(cohort)
        output_directory.require_writable_reports(out)

        lesions = cohort.lesions
        scored_rows = classify_rows(batch, [sample.row for sample in lesions], progress=progress)
        failures = [*cohort.bad_rows, *problem_lines(scored_rows)]
        if not any(row.finding and row.finding.score for row in scored_rows):
            raise TrainingError("\n".join(["No lesion could be scored.", *failures[:10]]))
        records = []
        for index, (sample, row) in enumerate(zip(lesions, scored_rows, strict=True)):
            members = row.finding.score.members if row.finding and row.finding.score else {}
            records.append(
                replace(sample, row=row).format_prediction_cells(out, by)
                | {"row": index, "repeat": 0, "fold": 0}
                | {f"member:{name}": score for name, score in members.items()}
            )
        predictions = pd.DataFrame(records)
        if include_seen:
            default = "unknown" if card.describe_unchecked_overlap() else "no"
            predictions["seen_in_training"] = [
                "yes" if sample.patient_id in seen_ids else default for sample in lesions
            ]
        notes = dict.fromkeys(
            note
            for sample in lesions
            for note in (
                *card.list_acquisition_notes(sample.stack.info),
                *card.list_score_notes(sample.stack.info.image_type),
            )
        )
        progress("Writing the report", 0, 1)
        metrics = write_evaluation(
            predictions,
            out,
            title=f"Evaluation of {card.name}",
            about={
                "Model": card.identity,
                **cohort.report_metadata,
                "Device": "; ".join(sorted(batch.device_names)),
            },
            warnings=[*cohort.warnings, *notes],
            bad_rows=failures,
            get_thumbnail=lambda row: render_report_thumbnail(
                lesions[row].stack, lesions[row].lesion, card.crop
            ),
            other_predictions=other_predictions,
            by=by,
        )
    return metrics, failures


def _evaluate_detector(
    data: CohortSource, out: Path, options: InferenceOptions, include_seen: bool, progress: ProgressCallback
) -> tuple[dict[str, Any], list[str]]:
    card = read_card(options.model)
    if not card.detector:
        raise TrainingError(
            f"The model {card.identity} has no detector. Add one with train --task detection."
        )
    cohort = load_detection_cohort(data.model_copy(update={"skip_bad_rows": True}), progress)
    cohort.require_usable()
    cohort.rows, _ = _select_test_rows(cohort.rows, card, include_seen, cohort.warnings)
    if errors := cohort.list_errors():
        raise TrainingError("\n".join([*errors, cohort.warnings[0]]))  # the training patients were excluded
    output_directory.require_writable_reports(out)

    model = loading.load_model(
        options.model, device=options.device, float32=options.float32, progress=progress
    )
    if not model.detector or model.identity != card.identity:
        raise TrainingError(f"The model {card.identity} changed during the evaluation. Repeat it.")
    searched_images, search_failures = search_images(model.detector, cohort.images, progress)
    failures = [*cohort.bad_rows, *search_failures]
    require_measured_lesion(searched_images, failures)
    progress("Writing the report", 0, 1)
    metrics = write_detection_report(
        searched_images,
        card.detector,
        out,
        title=f"Evaluation of the detector of {card.name}",
        about={"Model": card.identity, **cohort.report_metadata, "Device": model.device_name},
        warnings=[*cohort.warnings, *card.list_general_notes()],
        bad_rows=failures,
    )
    return metrics, failures


def _require_nothing_replaced(directory: Path, input_paths: Sequence[Path]) -> None:
    has_report = any((directory / name).exists() for name in output_directory.REPORT_FILES)
    if has_report and (directory / output_directory.JOB_FILE).exists():
        raise TrainingError(
            f"{directory} holds the report of a training run. Choose another output directory."
        )
    for path in input_paths:
        if path.resolve() in (directory.resolve(), directory.resolve() / "predictions.csv"):
            raise TrainingError(
                f"A report in {directory} would replace {path}. Choose another output directory."
            )


def _require_usable(cohort: Cohort) -> None:
    if errors := cohort.list_errors():
        raise TrainingError("\n".join([*errors, *cohort.bad_rows[:10]]))


def _select_test_rows(
    rows: list[AnyRow], card: ModelCard, include_seen: bool, warnings: list[str]
) -> tuple[list[AnyRow], set[str]]:
    """Return the rows to test and the IDs of the model's training patients, and add to `warnings`."""
    patient_ids, seen_ids = {row.patient_id for row in rows}, find_seen_patients([card], rows)
    overlap = f"{len(seen_ids)} of these {len(patient_ids)} patients were in the model's training data"
    if seen_ids and include_seen:
        warnings.insert(0, f"{overlap}, and are included: these results are not on unseen patients.")
    elif seen_ids and seen_ids == patient_ids:
        raise TrainingError(
            f"{overlap}, so the test set is empty. To score them anyway, pass --include-seen."
        )
    elif seen_ids:
        warnings.insert(0, f"{overlap}, and are excluded.")
        rows = [row for row in rows if row.patient_id not in seen_ids]
    elif card.patients:
        warnings.append(
            "No patient matches the model's training data. Patients are matched by ID and by exact pixel "
            "values, so images that were exported again under another ID would not be detected."
        )
    if unchecked_overlap := card.describe_unchecked_overlap():
        warnings.append(unchecked_overlap)
    return rows, seen_ids
