"""Execution of one task on a Dask worker."""

import pickle
import threading
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from distributed import Reschedule, get_worker

from tomolens.core.errors import Cancelled, ClusterError, ImageError, format_error, is_expected_error
from tomolens.core.frame_source import limit_frame_cache
from tomolens.io.error_log import log_unexpected_error
from tomolens.utils.thread_pool import limit_threads
from tomolens.workflows.execution.cluster.payload import SerializedPayload
from tomolens.workflows.execution.prefetch import BATCH_CACHE_BYTES

_PROGRESS_INTERVAL_S = 0.5

# Torch's random generator is process-wide, so concurrent tasks would not be reproducible.
_task_lock = threading.Lock()


@dataclass(frozen=True)
class TaskOutcome:
    """A result or an error. Dask logs raised exceptions, which may name a patient's file."""

    result: Any = field(default=None, repr=False)
    error: Exception | None = field(default=None, repr=False)


def run_task(task: SerializedPayload, shared: SerializedPayload, topic: str) -> TaskOutcome:
    worker = get_worker()
    prefix = f"The worker {worker.address}"
    try:
        with _task_lock, limit_threads(worker.state.nthreads):
            import torch

            torch.set_num_threads(worker.state.nthreads)
            limit_frame_cache(BATCH_CACHE_BYTES)  # Dask pauses a worker whose memory stays high
            emit_event = _EventEmitter(worker, topic)
            emit_event.check_cancelled()
            return TaskOutcome(task.content.run(shared.content, emit_event))
    except Cancelled:
        raise Reschedule from None  # Dask drops the task, or reruns it if it is requested again
    except Exception as error:
        log_unexpected_error(error)
        if isinstance(error, ImageError):
            return TaskOutcome(error=ImageError(f"{prefix} cannot read an image. {error}"))
        if is_expected_error(error):
            return TaskOutcome(error=ClusterError(f"{prefix} cannot run the task. {format_error(error)}"))
        return TaskOutcome(error=RuntimeError(f"{prefix} failed.\n{traceback.format_exc()}"))


class _EventEmitter:
    """Sends the running task's events to the client, and raises `Cancelled` once the client releases it."""

    def __init__(self, worker: Any, topic: str) -> None:
        self._worker, self._topic, self._last_progress_time = worker, topic, 0.0
        self._state = worker.state.tasks[worker.get_current_task()]

    def check_cancelled(self) -> None:
        if self._state.state == "cancelled":
            raise Cancelled

    def __call__(self, event: object) -> None:
        self.check_cancelled()
        if isinstance(event, int | float):
            if time.monotonic() - self._last_progress_time < _PROGRESS_INTERVAL_S:
                return
            self._last_progress_time = time.monotonic()
        self._worker.log_event(self._topic, (self._state.key, pickle.dumps(event)))
