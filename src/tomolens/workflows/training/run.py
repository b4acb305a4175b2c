"""The training entry point: from lesion tables to a saved model and its report."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tomolens.core.errors import TrainingError
from tomolens.io.files import get_absolute_path
from tomolens.models.backends.device import select_device
from tomolens.models.backends.pretrained import fetch_weights_file, require_known_backbone
from tomolens.models.directory import BUNDLED, resolve_model_directory
from tomolens.models.storage import read_detector_weights, save_model, save_patient_hashes
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.evaluation.output_directory import require_writable_directory
from tomolens.workflows.evaluation.predictions import read_predictions
from tomolens.workflows.evaluation.report import render_report_thumbnail, write_evaluation
from tomolens.workflows.execution.tasks import LOCAL_EXECUTOR, Executor
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.cost import estimate_cost
from tomolens.workflows.training.detection.run import train_detector
from tomolens.workflows.training.events import ProgressEvent, TrainingCallback
from tomolens.workflows.training.inputs import LesionInputs
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.pipeline import TrainedComponents, build_task_stages
from tomolens.workflows.training.plan import create_plan, resolve_settings
from tomolens.workflows.training.progress_tracker import ProgressTracker
from tomolens.workflows.training.results import create_manifest
from tomolens.workflows.training.run_directory import RunDirectory
from tomolens.workflows.training.settings import TrainingSettings
from tomolens.workflows.training.splits import describe_validation
from tomolens.workflows.training.starting_model import describe_model, inherit_settings


def train(
    job: Job,
    *,
    overwrite: bool = False,
    on_event: TrainingCallback = lambda event: None,
    on_message: Callable[[str], object] = lambda message: None,
    executor: Executor = LOCAL_EXECUTOR,
) -> dict[str, Any]:
    """Train, cross-validate and save a model in `job.out`, and return the content of metrics.json.

    Parameters
    ----------
    overwrite
        Replace a finished run, or another job's unfinished run. The same job's unfinished run is resumed.
    on_event, on_message
        Receive the progress events and, before training starts, the cohort summary and the warnings.

    Raises
    ------
    TomoLensError
        For invalid data or settings; before any network is trained, where it can be detected by then.
    """

    def report_setup(stage: str, done: int, total: int) -> None:
        on_event(ProgressEvent(f"{stage}, {done} of {total}" if total > 1 else stage, 0, None))

    if job.settings.task == "detection":
        if executor is not LOCAL_EXECUTOR:
            raise TrainingError("The task detection runs on this machine only. Remove --scheduler.")
        return train_detector(
            job, overwrite=overwrite, on_event=on_event, on_message=on_message, report_setup=report_setup
        )

    # The requested device may exist only on the cluster's workers. This one serves the cost estimate.
    device = select_device(job.settings.device if executor is LOCAL_EXECUTOR else None)
    against = job.settings.validation.against
    other_predictions = read_predictions(Path(against)) if against else None
    require_writable_directory(job.out)
    job, inheritance_warnings = inherit_settings(job, overwrite=overwrite)
    cohort = load_cohort(job.data, report_setup)
    cohort.require_usable()
    cohort.detect_duplicates(report_setup)
    cohort.require_usable()
    resolved = resolve_settings(_make_model_paths_absolute(job.settings), cohort.lesions)
    plan = create_plan(resolved, cohort.lesions)  # rejects too few patients before the lesions are read
    if not job.data.skip_bad_rows:  # otherwise reading the lesions can still change the plan
        RunDirectory(job.out, plan.digest).require_available(overwrite)
    detector_weights = None
    if source := resolved.starting_model:
        detector_weights = read_detector_weights(resolve_model_directory(job.settings.start_from), source)
    for name in resolved.backbones:
        require_known_backbone(name)
    for name in resolved.list_hub_backbones():
        fetch_weights_file(name, report_setup)
    cohort.extract_samples(partial(LesionInputs.from_lesion, resolved.settings), report_setup)
    cohort.require_usable()
    plan = create_plan(resolved, cohort.lesions)
    cost, run_directory = estimate_cost(plan, device), RunDirectory(job.out, plan.digest)
    run_directory.require_usable(cost.disk_bytes)
    warnings = [*inheritance_warnings, *plan.warnings, *cohort.warnings]

    with run_directory.lock_for_run(job, overwrite):
        for message in (cohort.summary, *warnings, *cohort.bad_rows):
            on_message(message)
        context, tracker = (
            TrainingContext(plan, run_directory, cohort.samples),
            ProgressTracker(cost, on_event),
        )
        for tasks in build_task_stages(plan):
            tracker.run_pending_tasks(tasks, context, executor)
        tracker.report_progress("Writing the report")
        trained = TrainedComponents(context)
        predictions = pd.concat(
            [scores.build_predictions(job.out) for scores in trained.fold_scores if len(scores.fold.test)]
        ).sort_values(["repeat", "row"], ignore_index=True)
        name, calibration = job.settings.name or job.out.name, trained.fold_scores[-1].calibration
        card = create_manifest(
            plan, name, calibration, predictions, trained.quality_checksum, trained.member_checksums
        )
        card = save_model(run_directory.model_directory, card, trained.weights, detector_weights)
        save_patient_hashes(job.out, card)
        sources = {"Starting model": resolved.starting_model, "TomoQA from": resolved.quality_source}
        return write_evaluation(
            predictions.assign(model=card.name),
            job.out,
            title=f"Training of {card.name}",
            about={
                "Model": card.identity,
                **{title: describe_model(source) for title, source in sources.items() if source},
                **cohort.report_metadata,
                "Validation": f"{describe_validation(plan.settings)}; seed {plan.settings.seed}",
                **trained.report_metadata,
            },
            warnings=warnings,
            bad_rows=cohort.bad_rows,
            get_thumbnail=lambda row: render_report_thumbnail(
                plan.lesions[row].stack, plan.lesions[row].lesion, card.crop
            ),
            parameter_counts=cost.parameter_counts,
            quality_predictions=trained.quality_predictions,
            other_predictions=other_predictions,
            by=plan.settings.validation.by,
        )


def _make_model_paths_absolute(settings: TrainingSettings) -> TrainingSettings:
    """A cluster worker has a different working directory."""
    paths = {"start_from": settings.start_from, "quality_from": settings.quality_from}
    return settings.changed(
        {name: str(get_absolute_path(path)) for name, path in paths.items() if path not in ("", BUNDLED)}
    )
