"""The executor that submits tasks to a Dask scheduler."""

import copy
import logging
import pickle
import queue
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.utils import silence_logging_cmgr

from tomolens.core.errors import ClusterError, ImageError
from tomolens.workflows.execution.cluster import worker
from tomolens.workflows.execution.cluster.payload import SerializedPayload
from tomolens.workflows.execution.provenance import get_build_id
from tomolens.workflows.execution.tasks import Executor, Result, Shared, Task, TaskEventCallback

CONNECTION_TIMEOUT_S = 20.0
"""The timeout for connecting to the scheduler, and for a worker to start or restart."""
_POLL_INTERVAL_S = 1.0
_CONNECTION_LOST_MESSAGE = "The connection to the scheduler was lost. Run the same command again to resume."


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Executor]:
    if not address.strip():
        raise ClusterError("The scheduler address is empty. Specify an address such as tcp://host:8786.")
    with silence_logging_cmgr(logging.CRITICAL):  # Dask's tracebacks would repeat the ClusterError
        try:
            client = Client(address, timeout=CONNECTION_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(f"Cannot connect to a Dask scheduler at {address} ({error}).") from error
        with client:
            yield _DaskExecutor(client)


@dataclass(frozen=True)
class _RunningTask:
    index: int
    worker: str
    future: Future


class _DaskExecutor(Executor):
    """Submits one task at a time to each worker, because `run_task` holds a process-wide lock."""

    def __init__(self, client: Client) -> None:
        self._client, self._topic, self._build_id = client, _generate_key(), get_build_id()
        # A task's key with a pickled event, or with None when the task has completed.
        self._messages: queue.SimpleQueue[tuple[str, bytes | None]] = queue.SimpleQueue()
        client.subscribe_topic(self._topic, lambda event: self._messages.put(event[1]))
        self._verified_addresses: set[str] = set()
        self._wait_for_workers()

    def map(
        self,
        shared: Shared,
        tasks: Sequence[Task[Shared, Result]],
        on_event: TaskEventCallback = lambda *_: None,
    ) -> Iterator[tuple[int, Result]]:
        # Submitted rather than scattered, so that Dask can recompute it when a worker is lost.
        shared_future = self._client.submit(
            copy.copy, SerializedPayload.from_object(shared), key=_generate_key()
        )
        pending_tasks = deque(enumerate(tasks))
        running_tasks: dict[str, _RunningTask] = {}
        try:
            while pending_tasks or running_tasks:
                idle_addresses = self._wait_for_workers() - {entry.worker for entry in running_tasks.values()}
                while pending_tasks and idle_addresses:
                    index, task = pending_tasks.popleft()
                    try:
                        future = self._submit_task(task, shared_future, address := min(idle_addresses))
                    except ImageError as error:
                        yield index, task.handle_image_error(error)
                        continue
                    idle_addresses.remove(address)
                    running_tasks[str(future.key)] = _RunningTask(index, address, future)
                key, event_bytes = self._receive_message()
                if key in running_tasks and event_bytes:
                    on_event(running_tasks[key].index, pickle.loads(event_bytes))
                elif key in running_tasks:
                    completed = running_tasks.pop(key)
                    yield completed.index, _get_task_result(tasks[completed.index], completed.future)
        finally:
            for future in (*(entry.future for entry in running_tasks.values()), shared_future):
                future.release()

    def _submit_task(self, task: Task, shared_future: Future, address: str) -> Future:
        future = self._client.submit(
            worker.run_task,
            SerializedPayload.from_object(task),
            shared_future,
            self._topic,
            key=_generate_key(),
            workers=[address],
            allow_other_workers=True,
        )
        future.add_done_callback(lambda completed: self._messages.put((completed.key, None)))
        return future

    def _receive_message(self) -> tuple[str, bytes | None]:
        with suppress(queue.Empty):
            return self._messages.get(timeout=_POLL_INTERVAL_S)
        return "", None

    def _wait_for_workers(self) -> set[str]:
        deadline = time.monotonic() + CONNECTION_TIMEOUT_S
        while not (addresses := self._list_verified_workers()):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The scheduler has no workers after {CONNECTION_TIMEOUT_S:g} s. "
                    "Start a worker, and run the same command again."
                )
            time.sleep(_POLL_INTERVAL_S)
        return addresses

    def _list_verified_workers(self) -> set[str]:
        """Check each new worker's build ID first, because a task that it cannot unpickle would kill it."""
        try:
            addresses = set(self._client.nthreads())
            new_addresses = sorted(addresses - self._verified_addresses)
            build_ids = (
                self._client.run(get_build_id, workers=new_addresses, on_error="return")
                if new_addresses
                else {}
            )
        except (OSError, RuntimeError, AttributeError) as error:  # a closed client raises AttributeError
            raise ClusterError(_CONNECTION_LOST_MESSAGE) from error
        for address, build_id in build_ids.items():
            if build_id == self._build_id:
                self._verified_addresses.add(address)
            elif not isinstance(build_id, OSError):  # OSError means that the worker has just exited
                installed = (
                    f"TomoLens {build_id}"
                    if isinstance(build_id, str)
                    else "no working TomoLens installation"
                )
                raise ClusterError(
                    f"The worker {address} has {installed}, but the client has {self._build_id}. "
                    "Install the same version on every machine."
                )
        return addresses & self._verified_addresses


def _get_task_result(task: Task[Any, Result], future: Future) -> Result:
    try:
        outcome = future.result()
    except KilledWorker as error:
        raise ClusterError(
            "A task killed every worker that ran it. The workers may need more memory."
        ) from error
    except (CancelledError, OSError) as error:
        raise ClusterError(_CONNECTION_LOST_MESSAGE) from error
    except Exception as error:  # the task's exceptions are returned in its TaskOutcome
        raise ClusterError(
            f"The cluster could not start a task ({type(error).__name__}). "
            f"Install TomoLens {get_build_id()} on the scheduler too."
        ) from error
    if isinstance(outcome.error, ImageError):
        return task.handle_image_error(outcome.error)
    if outcome.error:
        raise outcome.error
    return outcome.result


def _generate_key() -> str:
    """Return a random task key or topic name, because these appear in logs and on the dashboard."""
    return f"tomolens-{uuid.uuid4().hex}"
