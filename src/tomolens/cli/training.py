"""The `train` and `evaluate` commands."""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tomolens.cli.scoring import get_inference_options
from tomolens.cli.setting_flags import get_explicit_settings
from tomolens.cli.terminal import print_messages, report_problems, show_progress_bar
from tomolens.core.validation import read_json
from tomolens.io.outputs import require_non_input_path
from tomolens.io.tables.mapping import TableMapping
from tomolens.workflows.execution.executors import open_executor
from tomolens.workflows.training.events import EpochEvent, ProgressEvent
from tomolens.workflows.training.job import Job, TrainingData, read_job
from tomolens.workflows.training.readiness import check, format_duration
from tomolens.workflows.training.run_directory import RunDirectory
from tomolens.workflows.training.settings import PRESETS
from tomolens.workflows.training.starting_model import require_no_conflict

_LOG_INTERVAL_S = 60


def run_train(arguments: Namespace) -> int:
    base_job = (
        read_job(arguments.settings)
        if arguments.settings
        else Job(settings=PRESETS[arguments.preset or "quick"])
    )
    explicit_settings = get_explicit_settings(arguments)
    settings = base_job.settings.changed(explicit_settings)
    job = Job(data=_build_training_data(arguments, base_job.data), settings=settings, out=arguments.out)
    if arguments.overwrite or not RunDirectory.is_unfinished_run_of(job):
        require_no_conflict(settings, explicit_settings)
    if arguments.check:
        with show_progress_bar() as progress:
            readiness = check(job, progress)
        print(*readiness.lines(), sep="\n")
        print_messages(*readiness.warnings, *readiness.bad_rows)
        return report_problems(readiness.errors)

    with (
        open_executor(arguments.scheduler) as executor,
        tqdm(
            total=1.0, disable=None, leave=False, bar_format="{desc} {bar} {percentage:3.0f}%{postfix}"
        ) as bar,
    ):
        stage, last_log_time, printed_messages = "", 0.0, []

        def handle_message(message: str) -> None:
            printed_messages.append(message)
            print_messages(message)

        def handle_event(event: ProgressEvent | EpochEvent) -> None:
            nonlocal stage, last_log_time
            if isinstance(event, EpochEvent):
                bar.set_postfix_str(f"epoch {event.epoch}, loss {event.loss:.3f}", refresh=False)
                return
            seconds = event.remaining_seconds
            suffix = "" if seconds is None else f" ({format_duration(seconds)} left)"
            is_log_due = event.stage != stage or time.monotonic() - last_log_time > _LOG_INTERVAL_S
            if bar.disable and suffix and is_log_due:  # without a terminal, log lines replace the bar
                print_messages(f"{event.fraction:.0%} {event.stage}{suffix}")
                last_log_time = time.monotonic()
            stage = event.stage
            bar.set_description_str(event.stage + suffix, refresh=False)
            bar.update(event.fraction - bar.n)

        from tomolens.workflows.training import run

        metrics = run.train(
            job,
            overwrite=arguments.overwrite,
            on_event=handle_event,
            on_message=handle_message,
            executor=executor,
        )
    print_messages(f"Device: {metrics['about']['Device']}.")
    _print_results(metrics, job.out, printed_messages)
    print(f"Model:  {job.out / 'model'}")
    return 0


def run_evaluate(arguments: Namespace) -> int:
    from tomolens.workflows import evaluate as workflow

    with show_progress_bar() as progress:
        metrics, failures = workflow.evaluate(
            _build_training_data(arguments, TrainingData()),
            arguments.out,
            task=arguments.task,
            scoring=get_inference_options(arguments),
            by=arguments.by,
            against=arguments.against,
            include_seen=arguments.include_seen,
            progress=progress,
            on_message=print_messages,
        )
    _print_results(metrics, arguments.out, failures)
    return report_problems(failures)


def _build_training_data(arguments: Namespace, saved: TrainingData) -> TrainingData:
    require_non_input_path(
        arguments.out / "predictions.csv", [*(arguments.boxes or ()), *(arguments.normals or ())]
    )
    explicit_fields = {
        "tables": arguments.boxes,
        "normal_tables": arguments.normals,
        "images": arguments.images,
        "paths_table": arguments.paths,
        "view": arguments.view,
        "image_type": arguments.image_type,
        "mapping": arguments.mapping and read_json(TableMapping, arguments.mapping),
        "patient_per_file": arguments.patient_per_file,
        "skip_bad_rows": getattr(arguments, "skip_bad_rows", False),
    }
    # The saved options describe the saved tables, so new tables inherit only the mapping.
    saved_fields = {"mapping": saved.mapping} if arguments.boxes else dict(saved)
    return TrainingData.model_validate(
        saved_fields | {name: value for name, value in explicit_fields.items() if value}
    )


def _print_results(metrics: dict[str, Any], output_directory: Path, printed_messages: list[str]) -> None:
    print_messages(*(warning for warning in metrics["warnings"] if warning not in printed_messages))
    print(metrics["headline"])
    if (comparison := metrics.get("against_other")) and comparison["auc_difference"] is not None:
        low, high = comparison["auc_difference_interval"]
        difference = comparison["auc_difference"]
        print(f"AUC difference from the other model: {difference:+.3f} ({low:+.3f} to {high:+.3f}).")
    print(f"Report: {output_directory / 'report.html'}")
