"""A training run in a worker process, so that it can neither block nor crash the viewer."""

import queue
import threading
import time

from tomolens.core.errors import Cancelled, format_error
from tomolens.core.frame_source import MAX_CACHE_BYTES, limit_frame_cache
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess
from tomolens.workflows.training.events import (
    EpochEvent,
    FailedEvent,
    FinishedEvent,
    ProgressEvent,
    StoppedEvent,
    TrainingCallback,
    TrainingEvent,
)
from tomolens.workflows.training.job import Job

_PROGRESS_INTERVAL_S = 0.1
_STOP_TIMEOUT_S = 5


class TrainingProcess:
    """Runs `job`. The last event is always a `FinishedEvent`, `StoppedEvent` or `FailedEvent`."""

    def __init__(self, job: Job, overwrite: bool = False) -> None:
        self._worker = WorkerProcess()
        self._events: queue.SimpleQueue[TrainingEvent] = queue.SimpleQueue()
        self._is_stopping = False
        self._thread = threading.Thread(
            target=self._supervise_run, args=(job, overwrite), name="tomolens-training", daemon=True
        )
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """True until the last event has been polled."""
        return self._thread.is_alive() or not self._events.empty()

    def poll_events(self) -> list[TrainingEvent]:
        """Return the events since the last call, without blocking."""
        return [self._events.get() for _ in range(self._events.qsize())]

    def stop(self) -> None:
        """Cancel the run at its next event."""
        self._is_stopping = True

    def close(self) -> None:
        """Cancel the run and wait. After a timeout the process is killed, which its checkpoints survive."""
        self.stop()
        self._thread.join(_STOP_TIMEOUT_S)
        self._worker.close()
        self._thread.join()

    def _handle_event(self, event: TrainingEvent) -> None:
        if self._is_stopping:
            raise Cancelled
        self._events.put(event)

    def _supervise_run(self, job: Job, overwrite: bool) -> None:
        last_event: TrainingEvent = FinishedEvent(job.out / "model", job.out / "report.html")
        try:
            with self._worker:
                self._worker.call(_train_in_worker, job, overwrite, progress=self._handle_event)
        except Cancelled:
            last_event = StoppedEvent()
        except Exception as error:
            last_event = StoppedEvent() if self._is_stopping else FailedEvent(format_error(error))
        self._events.put(last_event)


def _train_in_worker(job: Job, overwrite: bool, progress: TrainingCallback) -> None:
    progress(ProgressEvent("Loading the libraries", 0, None))
    from tomolens.workflows.training.run import train

    last_sent_time = 0.0

    def send_throttled(event: ProgressEvent | EpochEvent) -> None:
        nonlocal last_sent_time
        if isinstance(event, ProgressEvent):
            if time.monotonic() - last_sent_time < _PROGRESS_INTERVAL_S:
                return
            last_sent_time = time.monotonic()
        progress(event)

    limit_frame_cache(MAX_CACHE_BYTES)  # unlike an inference worker, this one decodes the images itself
    train(job, overwrite=overwrite, on_event=send_throttled)
