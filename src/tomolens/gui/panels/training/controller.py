"""The state of a window's training run: readiness, process and results. It outlives the panel."""

import hashlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtCore import QEvent, QObject, QTimer, Signal

from tomolens.core.errors import TrainingError
from tomolens.core.progress import ProgressCallback
from tomolens.core.stack import Stack
from tomolens.gui.controllers.loading_tasks import prepare_stacks
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, TaskFunction, WorkerPool
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.session import ViewerSession
from tomolens.utils.app_directories import create_data_directory
from tomolens.utils.atomic_write import write_atomically
from tomolens.workflows.evaluation.results import EvaluationResults, read_results
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess
from tomolens.workflows.reading.autosave import Autosave
from tomolens.workflows.reading.table_export import build_lesion_rows
from tomolens.workflows.rows import write_rows
from tomolens.workflows.training.events import (
    EpochEvent,
    FailedEvent,
    FinishedEvent,
    ProgressEvent,
    StoppedEvent,
)
from tomolens.workflows.training.job import Job
from tomolens.workflows.training.process import TrainingProcess
from tomolens.workflows.training.readiness import Readiness, check
from tomolens.workflows.training.settings import TrainingTaskName

LossCurves = list[list[EpochEvent]]
"""A network's loss curves: one list of epochs for each fold."""

_POLL_INTERVAL_MS = 150


def get_training_controller(session: ViewerSession) -> "TrainingController":
    return session.findChild(TrainingController) or TrainingController(
        session, session.status, session.worklist, session.autosave
    )


class TrainingController(QObject):
    changed = Signal()
    checked = Signal()
    ended = Signal()
    ready = Signal(object, str)
    """Emitted with the job and its run directory's state when a job that should start passes its check."""

    def __init__(
        self, parent: QObject, status: StatusController, worklist: WorklistController, autosave: Autosave
    ) -> None:
        super().__init__(parent)
        self.job: Job | None = None
        """The job that was last checked or started."""
        self.readiness: Readiness | None = None
        self.progress: ProgressEvent | None = None
        self.curves: dict[str, LossCurves] = {}
        self.final_event: FinishedEvent | StoppedEvent | FailedEvent | None = None
        self.run_directory: Path | None = None
        self.results: EvaluationResults | None = None
        self.is_stopping = False
        self._status, self._worklist, self._autosave = status, worklist, autosave
        self._pool = WorkerPool(self, "readiness")
        self._task: BackgroundTask | None = None
        self._check_process: WorkerProcess | None = None
        self._process: TrainingProcess | None = None
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS, timeout=self._poll_events)
        status.cancelled.connect(self._cancel_task)
        parent.parent().installEventFilter(self)
        parent.parent().destroyed.connect(lambda: self._close())

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_busy(self) -> bool:
        return self.is_running or bool(self._task and self._task.is_pending)

    def check_readiness(self, job: Job, from_viewer: bool, *, start_if_ready: bool) -> None:
        """Check `job`. With `start_if_ready`, a passed check of the same job is reused."""
        stacks, previous_job = self._worklist.all_stacks, self.job
        # A run that started after the last check has changed the run directory.
        cached = self.readiness if start_if_ready and self.progress is None else None

        def task_function(progress: ProgressCallback) -> tuple[Job, Readiness]:
            resolved_job = job
            if from_viewer:
                table = _write_viewer_table(self._autosave, stacks, job.settings.task, progress)
                data = job.data.model_copy(update={"tables": (table,)})
                resolved_job = job.model_copy(update={"data": data})
            if cached and not cached.errors and resolved_job == previous_job:
                return resolved_job, cached
            # The check imports torch, which in this process would stall the GUI and stay in memory.
            with WorkerProcess() as self._check_process:
                return resolved_job, self._check_process.call(check, resolved_job, progress=progress)

        def on_result(result: tuple[Job, Readiness]) -> None:
            self.job, self.readiness = result
            self.progress = None
            self.checked.emit()
            if start_if_ready and not result[1].errors:
                self.ready.emit(result[0], result[1].state)

        self._submit_task("Checking", task_function, on_result)

    def start(self, job: Job, *, overwrite: bool) -> None:
        try:
            self._process = TrainingProcess(job, overwrite)
        except OSError as error:
            self._status.show_error(error)
            return
        self.job, self.progress, self.curves = job, ProgressEvent("Starting", 0, None), {}
        self.final_event = self.results = self.run_directory = None
        self._timer.start()
        self.changed.emit()

    def stop(self) -> None:
        if self._process:
            self.is_stopping = True
            self._process.stop()
        self._cancel_task()

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()
        self._close_check_process()
        self.changed.emit()

    def _close_check_process(self) -> None:
        if self._check_process:
            self._check_process.close()

    def show_results(self, run_directory: Path) -> None:
        """Load the summary and misclassified lesions of a finished run or evaluation."""

        def on_result(results: EvaluationResults) -> None:
            self.results = results

        self.run_directory, self.results = run_directory, None
        self._submit_task("Reading the results", partial(read_results, run_directory), on_result)

    def clear_run(self) -> None:
        self.curves, self.final_event, self.results, self.run_directory = {}, None, None, None
        self.changed.emit()

    def eventFilter(self, _widget: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Close:
            self._close()
        return False

    def _close(self) -> None:
        self._pool.close()
        self._close_check_process()
        if process := self._process:
            self._process = None
            process.close()

    def _submit_task(
        self, title: str, task_function: TaskFunction, on_result: Callable[[Any], object]
    ) -> None:
        def handle_result(callback: Callable[[Any], object], result: Any) -> None:
            callback(result)
            self.changed.emit()

        status = self._status
        status.show_message("")
        task = self._pool.submit(
            task_function, partial(handle_result, on_result), partial(handle_result, status.show_error)
        )
        self._task = status.track_task(task, title)
        self.changed.emit()

    def _poll_events(self) -> None:
        events = self._process.poll_events() if self._process else []
        for event in events:
            if isinstance(event, ProgressEvent):
                self.progress = event
            elif isinstance(event, EpochEvent):
                self._add_epoch(event)
            else:
                self._handle_final_event(event)
        if events:
            self.changed.emit()

    def _add_epoch(self, event: EpochEvent) -> None:
        curves = self.curves.setdefault(event.network_label, [])
        if not curves or curves[-1][-1].fold_label != event.fold_label or curves[-1][-1].epoch >= event.epoch:
            curves.append([])
        curves[-1].append(event)

    def _handle_final_event(self, final_event: FinishedEvent | StoppedEvent | FailedEvent) -> None:
        self._timer.stop()
        self._process, self.final_event, self.is_stopping = None, final_event, False
        self.ended.emit()
        if isinstance(final_event, FinishedEvent):
            self.show_results(final_event.report_path.parent)
            self._status.show_message("Training has finished.")
        elif isinstance(final_event, FailedEvent):
            self._status.show_message("Training failed. See the Train panel for the cause.", is_warning=True)


def _write_viewer_table(
    autosave: Autosave, stacks: Sequence[Stack], task: TrainingTaskName, progress: ProgressCallback
) -> Path:
    """Write the worklist's lesions to a table named by content hash, so a run's table never changes."""
    warnings: list[str] = []
    readable_stacks = prepare_stacks(stacks, warnings, progress)
    if warnings:
        raise TrainingError(warnings[0])
    rows = build_lesion_rows(
        [(stack, finding.with_result(None)) for stack, finding in autosave.collect_findings(readable_stacks)]
    )
    if not rows and task == "detection":
        raise TrainingError("The open cases have no lesion. Draw or accept some first.")
    if task == "classification" and not any(row.finding and row.finding.label for row in rows):
        raise TrainingError("No lesion of the open cases has a pathology. Record it in the Lesions panel.")
    write_rows(rows, text := io.StringIO())
    content = text.getvalue().encode(errors="replace")
    table = create_data_directory("tables") / f"viewer-{hashlib.sha256(content).hexdigest()[:12]}.csv"
    with write_atomically(table) as temporary_path:
        temporary_path.write_bytes(content)
    return table
