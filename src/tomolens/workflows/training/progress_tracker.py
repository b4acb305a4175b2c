"""A run's completed fraction and remaining time, from the events of its tasks."""

import time
from collections.abc import Sequence

from tomolens.workflows.execution.tasks import Executor
from tomolens.workflows.training.context import TrainingContext
from tomolens.workflows.training.cost import CostEstimate
from tomolens.workflows.training.events import EpochEvent, ProgressEvent, TrainingCallback
from tomolens.workflows.training.tasks import TrainingTask

_ESTIMATE_PRIOR_S = 10.0  # the measured throughput outweighs the initial estimate after this long


class ProgressTracker:
    def __init__(self, cost: CostEstimate, on_event: TrainingCallback) -> None:
        self._cost, self._on_event = cost, on_event
        self._start_time, self._completed_s, self._skipped_s = time.monotonic(), 0.0, 0.0

    def run_pending_tasks(
        self, tasks: Sequence[TrainingTask], context: TrainingContext, executor: Executor
    ) -> None:
        """Run the `tasks` that have no checkpoint. They must not depend on each other."""
        pending_tasks = [task for task in tasks if not context.run_directory.has_checkpoint(task.id)]
        self._skipped_s += sum(
            self._cost.task_seconds[task.id] for task in tasks if task not in pending_tasks
        )
        completed_fractions = [0.0] * len(pending_tasks)

        def handle_event(task_index: int, event: float | EpochEvent) -> None:
            if isinstance(event, EpochEvent):
                self._on_event(event)
                return
            increment = max(event - completed_fractions[task_index], 0)  # a retry must not reduce progress
            completed_fractions[task_index] += increment
            self._completed_s += increment * self._cost.task_seconds[pending_tasks[task_index].id]
            self.report_progress(pending_tasks[task_index].label)

        for task_index, _ in executor.map(context, pending_tasks, handle_event):
            handle_event(task_index, 1.0)

    def report_progress(self, stage: str) -> None:
        done_s, total_s = self._completed_s + self._skipped_s, self._cost.total_seconds
        elapsed_s = time.monotonic() - self._start_time
        slowdown = (elapsed_s + _ESTIMATE_PRIOR_S) / (self._completed_s + _ESTIMATE_PRIOR_S)
        self._on_event(ProgressEvent(stage, min(done_s / total_s, 1), max(total_s - done_s, 0) * slowdown))
