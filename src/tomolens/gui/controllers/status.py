"""The status message and the task progress that every panel displays."""

from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.errors import format_error
from tomolens.gui.controllers.tasks import (
    BackgroundTask,
    ResultCallback,
    TaskFunction,
    TaskProgress,
    WorkerPool,
)

_POLL_INTERVAL_MS = 100  # progress is polled, so that a fast loop cannot flood the event queue
_MIN_POLLS_TO_DISPLAY = 4  # a progress bar for a short task would only flicker and slow it down


class StatusController(QObject):
    """`displayed_activity` is `activity` once it has lasted `_MIN_POLLS_TO_DISPLAY` polls."""

    changed = Signal()
    cancelled = Signal()

    def __init__(self, parent: QObject, file_pool: WorkerPool) -> None:
        super().__init__(parent)
        self.message, self.is_warning = "", False
        self.displayed_activity: TaskProgress | None = None
        self._file_pool, self._poll_count = file_pool, 0
        self._tracked_tasks: list[tuple[BackgroundTask, str]] = []
        self._poll_timer = QTimer(self, interval=_POLL_INTERVAL_MS, timeout=self._poll_progress)

    @property
    def activity(self) -> TaskProgress | None:
        """The progress of the oldest pending task, or the task count if several share its title."""
        for task, title in self._tracked_tasks:
            if task.is_pending:
                states = [other.is_pending for other, name in self._tracked_tasks if name == title]
                if len(states) > 1:
                    return title, states.count(False), len(states)
                stage, completed, total = task.progress
                return stage or title, completed, total
        return None

    def show_message(self, message: str, *, is_warning: bool = False) -> None:
        if (message, is_warning) != (self.message, self.is_warning):
            self.message, self.is_warning = message, is_warning
            self.changed.emit()

    def clear_warning(self) -> None:
        """Remove the warning of an earlier action. Call it before an action reports its own."""
        if self.is_warning:
            self.show_message("")

    def show_error(self, error: Exception) -> None:
        self.show_message(format_error(error), is_warning=True)

    def show_warnings(self, warnings: list[str], prefix: str = "") -> None:
        """Show `prefix`, the first of `warnings` and the count of the others."""
        suffix = f" ({len(warnings) - 1} more)" if len(warnings) > 1 else ""
        self.show_message(" ".join([prefix, *warnings[:1]]).strip() + suffix, is_warning=bool(warnings))

    def run_task(self, title: str, function: TaskFunction, on_result: ResultCallback) -> BackgroundTask:
        """Run `function` in the file pool, showing its progress and any error."""
        return self.track_task(self._file_pool.submit(function, on_result, self.show_error), title)

    def track_task(self, task: BackgroundTask, title: str) -> BackgroundTask:
        """Show the progress of `task` until it ends, and include it in `cancel`."""
        self._tracked_tasks.append((task, title))
        if not self._poll_timer.isActive():
            self._poll_timer.start()
        return task

    def cancel(self) -> None:
        for task, _ in self._tracked_tasks:
            task.cancel()
        self.cancelled.emit()
        self.show_message("Cancelled.")

    def _poll_progress(self) -> None:
        titles = {title for task, title in self._tracked_tasks if task.is_pending}
        self._tracked_tasks = [(task, title) for task, title in self._tracked_tasks if title in titles]
        self._poll_count = self._poll_count + 1 if titles else 0
        if not titles:
            self._poll_timer.stop()
        activity = self.activity if self._poll_count >= _MIN_POLLS_TO_DISPLAY else None
        if activity != self.displayed_activity:
            self.displayed_activity = activity
            self.changed.emit()
