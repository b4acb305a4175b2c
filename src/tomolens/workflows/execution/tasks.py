"""The interface of tasks, which run unchanged on any executor, and the in-process executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from tomolens.core.errors import ImageError
from tomolens.workflows.execution.prefetch import prefetch_jobs

Shared = TypeVar("Shared")
Result = TypeVar("Result")

EventCallback = Callable[[Any], None]
"""Receives a task's event, which must not identify a patient. It raises `Cancelled` to stop the task."""
TaskEventCallback = Callable[[int, Any], None]
"""Receives a task's index and its event. It raises `Cancelled` to stop all tasks."""


class Task(ABC, Generic[Shared, Result]):
    """A picklable unit of work. A `Stack` is pickled as its path. A task is rerun if its worker is lost."""

    @abstractmethod
    def run(self, shared: Shared, emit_event: EventCallback) -> Result:
        """Compute the result. The tasks of a process run one at a time, with the same `shared` object."""

    def prepare(self) -> None:
        """Prefetch the inputs of `run`. This is called on another thread while earlier tasks run."""

    def handle_image_error(self, error: ImageError) -> Result:
        """Return the result of a task whose images a worker cannot open, or raise `error`."""
        raise error


class Executor:
    """Runs tasks sequentially in this process."""

    def map(
        self,
        shared: Shared,
        tasks: Sequence[Task[Shared, Result]],
        on_event: TaskEventCallback = lambda *_: None,
    ) -> Iterator[tuple[int, Result]]:
        """Yield each task's index and result, in order of completion."""
        with prefetch_jobs([task.prepare for task in tasks]) as advance_to:
            for index, task in enumerate(tasks):
                advance_to(index)
                yield index, task.run(shared, partial(on_event, index))


LOCAL_EXECUTOR = Executor()
