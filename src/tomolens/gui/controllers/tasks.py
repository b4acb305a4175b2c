"""Prioritized, cancellable background tasks whose results are delivered on the GUI thread."""

import itertools
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from qtpy.QtCore import QObject, Qt, Signal

from tomolens.core.errors import Cancelled
from tomolens.core.progress import ProgressCallback
from tomolens.io.error_log import log_unexpected_error

TaskFunction = Callable[[ProgressCallback], Any]
ResultCallback = Callable[[Any], object]
ErrorCallback = Callable[[Exception], object]
TaskProgress = tuple[str, int, int]  # stage, completed count and total count (0 if unknown)


@dataclass(eq=False)
class BackgroundTask:
    """A submitted function. After `cancel`, neither `on_result` nor `on_error` is called."""

    function: TaskFunction
    on_result: ResultCallback
    on_error: ErrorCallback
    priority: int = 0
    preemptible: bool = False
    suspendable: bool = False
    is_pending: bool = True
    progress: TaskProgress = ("", 0, 0)

    def cancel(self) -> None:
        self.is_pending = False


class WorkerPool(QObject):
    """Runs the task with the lowest `priority` first. `task_finished` is emitted after its callback."""

    task_finished = Signal()
    _result_ready = Signal(object, object)

    def __init__(self, parent: QObject, name: str, thread_count: int = 1) -> None:
        super().__init__(parent)
        self._executor = ThreadPoolExecutor(thread_count, f"tomolens-{name}")
        self._queue: queue.PriorityQueue[tuple[int, int, BackgroundTask]] = queue.PriorityQueue()
        self._sequence_numbers = itertools.count()
        self._tasks: set[BackgroundTask] = set()
        self._is_closed = False
        self._result_ready.connect(self._deliver_result, Qt.ConnectionType.QueuedConnection)

    @property
    def is_busy(self) -> bool:
        return any(task.is_pending for task in self._tasks)

    def submit(
        self,
        function: TaskFunction,
        on_result: ResultCallback,
        on_error: ErrorCallback,
        *,
        priority: int = 0,
        preemptible: bool = False,
        suspendable: bool = False,
    ) -> BackgroundTask:
        """Queue `function(progress)`.

        If a more urgent task is queued when `function` reports progress, a `preemptible` task stops and
        restarts later. A `suspendable` task keeps its state: the urgent task runs inside the `progress` call,
        so `function` must not hold a lock during that call.
        """
        task = BackgroundTask(
            function, on_result, on_error, priority, preemptible, suspendable, not self._is_closed
        )
        self._tasks.add(task)
        self._enqueue(task)
        return task

    def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        """Shut down without blocking. A running task stops at its next progress report."""
        self._is_closed = True
        self.cancel_all()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _enqueue(self, task: BackgroundTask) -> None:
        if not self._is_closed:
            self._queue.put((task.priority, next(self._sequence_numbers), task))
            self._executor.submit(self._run_next_task)

    def _run_next_task(self) -> None:
        try:
            *_, task = self._queue.get_nowait()
        except queue.Empty:  # a suspended task has already run it
            return
        try:
            self._report_progress(task, "", 0, 0)
            callback = partial(task.on_result, task.function(partial(self._report_progress, task)))
        except Cancelled:
            if task.is_pending and task.preemptible:
                self._enqueue(task)
                return
            callback = None
        except Exception as error:
            log_unexpected_error(error)
            callback = partial(task.on_error, error)
        if not self._is_closed:
            self._result_ready.emit(task, callback)

    def _report_progress(self, task: BackgroundTask, stage: str, completed: int, total: int) -> None:
        task.progress = (stage, completed, total)
        while task.suspendable and task.is_pending and self._has_more_urgent_task(task):
            self._run_next_task()
        if not task.is_pending or (task.preemptible and self._has_more_urgent_task(task)):
            raise Cancelled

    def _has_more_urgent_task(self, task: BackgroundTask) -> bool:
        with self._queue.mutex:
            return any(
                queued.is_pending and priority < task.priority for priority, _, queued in self._queue.queue
            )

    def _deliver_result(self, task: BackgroundTask, callback: Callable[[], object] | None) -> None:
        self._tasks.discard(task)
        was_pending, task.is_pending = task.is_pending, False
        try:
            if was_pending and callback:
                callback()
        except Exception as error:
            log_unexpected_error(error)
            raise
        finally:
            if not self._is_closed:
                self.task_finished.emit()
