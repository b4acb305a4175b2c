"""Function calls in a worker process, whose imports, locks and crashes cannot block the GUI.

The processes alternate messages over a pair of pipes. During a call, the worker calls back into the parent
to report progress and to fetch the frames of `Stack` arguments. No file is therefore decoded twice, and an
in-memory stack behaves like a file.
"""

import io
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from operator import attrgetter
from typing import IO, Any, Self, TypeVar

import numpy as np
import psutil

from tomolens.core.errors import Cancelled, ProcessExitedError, TomoLensError, is_out_of_memory
from tomolens.core.frame_source import FrameSource, limit_frame_cache
from tomolens.core.greyscale import Greyscale
from tomolens.core.stack import Stack
from tomolens.io.error_log import log_unexpected_error

Result = TypeVar("Result")

WORKER_CACHE_BYTES = 256 * 1024**2
_PIPE_ERRORS = (OSError, EOFError, ValueError, pickle.UnpicklingError)

_source_id_counter = itertools.count()
_source_ids: weakref.WeakKeyDictionary[FrameSource, int] = weakref.WeakKeyDictionary()


class _MessageType(Enum):
    PROGRESS = 0
    STACK_ACCESS = 1
    RETURN = 2
    RAISE = 3


class WorkerProcess:
    """A worker process that runs until it is closed or garbage-collected. Any thread may close it."""

    def __init__(self) -> None:
        # `multiprocessing` would execute the user's main script again in the worker.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve_requests; _serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sys.__stderr__ else subprocess.DEVNULL,  # pythonw has no stderr to inherit
        )
        self.pid, self._lock = self._process.pid, threading.Lock()
        self.close = weakref.finalize(self, _kill_process, self._process)
        with suppress(psutil.Error):  # the GUI has priority
            psutil.Process(self.pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        # `poll` returns None for an exited process while another thread is waiting for it.
        return self.close.alive and self._process.poll() is None

    def call(
        self, function: Callable[..., Result], *args: Any, progress: Callable[..., None] = lambda *_: None
    ) -> Result:
        """Return `function(*args, progress=progress)`, evaluated in the worker.

        `function` must be importable by name. `progress` runs in this process, and its exceptions propagate
        into `function`. If this process exits, the worker's next callback raises `Cancelled`.

        Raises the exception of `function`, or `ProcessExitedError` if the worker exits during the call.
        """
        pickler = _StackPickler(request := io.BytesIO())
        pickler.dump((function, args))
        handlers = {_MessageType.PROGRESS: progress, _MessageType.STACK_ACCESS: pickler.access_stack}
        with self._lock:
            message_type, content = self._exchange_messages(request.getvalue())
            while message_type in handlers:
                response = _build_response(handlers[message_type], *content)
                message_type, content = self._exchange_messages(response)
        return _unpack_response(message_type, content)

    def _exchange_messages(self, message: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            _send_message(self._process.stdin, message)
            return pickle.load(self._process.stdout)
        except BaseException as error:
            self.close()  # an interrupted exchange leaves the pipes out of sync
            if not isinstance(error, _PIPE_ERRORS):
                raise
            raise ProcessExitedError(
                f"The worker process exited unexpectedly (exit code {self._process.wait()}). "
                "It may have run out of memory. Try again."
            ) from None


class _StackPickler(pickle.Pickler):
    """Replaces each `Stack` with a reference through which the worker accesses it."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._stacks: dict[int, Stack] = {}

    def persistent_id(self, value: Any) -> tuple | None:
        if not isinstance(value, Stack):
            return None
        source_id = _source_ids.setdefault(value.source, next(_source_id_counter))
        self._stacks[source_id] = value
        return source_id, value.shape, value.dtype, value.info

    def access_stack(self, source_id: int, accessor: Callable[..., Any], *args: Any) -> Any:
        return accessor(self._stacks[source_id], *args)


class _StackUnpickler(pickle.Unpickler):
    def __init__(self, request: bytes, connection: "_ParentConnection") -> None:
        super().__init__(io.BytesIO(request))
        self._connection = connection

    def persistent_load(self, reference: tuple) -> Stack:
        source_id, shape, dtype, info = reference
        source = _get_remote_source(self._connection, source_id, shape, dtype)
        return Stack(source, info, lambda _: source.access_stack(attrgetter("orientation")))


class _ParentConnection:
    """The worker's end of the pipes."""

    def __init__(self) -> None:
        self._output, self._lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # a library's output goes to stderr, where it cannot corrupt a message

    def run_request(self, request: bytes) -> Any:
        function, args = _StackUnpickler(request, self).load()
        return function(*args, progress=partial(self.call_parent, _MessageType.PROGRESS))

    def call_parent(self, message_type: _MessageType, *args: Any) -> Any:
        return _unpack_response(*self.exchange_messages((message_type, args)))

    def exchange_messages(self, message: object) -> Any:
        with self._lock:
            try:
                _send_message(self._output, message)
                return pickle.load(sys.stdin.buffer)
            except _PIPE_ERRORS:  # the parent has exited
                raise Cancelled from None


class _RemoteFrameSource(FrameSource):
    def __init__(
        self, connection: _ParentConnection, source_id: int, shape: tuple[int, int, int], dtype: np.dtype
    ) -> None:
        self.access_stack = partial(connection.call_parent, _MessageType.STACK_ACCESS, source_id)
        self.shape, self.dtype = shape, dtype

    def read_frame(self, index: int) -> np.ndarray:
        return self.access_stack(Stack.__getitem__, index)

    def compute_fingerprint(self) -> str:
        return self.access_stack(attrgetter("fingerprint"))

    def get_greyscale(self, index: int) -> Greyscale:
        return self.access_stack(Stack.get_greyscale, index)


# A model caches slice scores by source, so an image must keep its source object between calls.
_get_remote_source = lru_cache(256)(_RemoteFrameSource)


def _send_message(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _build_response(function: Callable[..., Any], *args: Any) -> tuple[_MessageType, Any]:
    try:
        return _MessageType.RETURN, function(*args)
    except (Exception, Cancelled) as error:
        log_unexpected_error(error)  # pickling discards the traceback
        if isinstance(error, TomoLensError | Cancelled) or type(error).__module__ == "builtins":
            return _MessageType.RAISE, error
        # Unpickling a library's exception would import that library in the other process.
        return _MessageType.RAISE, MemoryError() if is_out_of_memory(error) else RuntimeError(repr(error))


def _unpack_response(message_type: _MessageType, content: Any) -> Any:
    if message_type is _MessageType.RAISE:
        raise content
    return content


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()

    def reap_process() -> None:
        with suppress(OSError), process:  # `Popen.__exit__` closes the pipes and waits
            pass

    # A large process exits slowly, so a thread waits for it. No thread can start at interpreter shutdown.
    with suppress(RuntimeError):
        threading.Thread(target=reap_process, name="tomolens-reaping", daemon=True).start()


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook's interrupt targets only the running cell
    limit_frame_cache(WORKER_CACHE_BYTES)
    connection = _ParentConnection()
    with suppress(Cancelled, *_PIPE_ERRORS):  # the parent has exited
        request = pickle.load(sys.stdin.buffer)
        while True:
            request = connection.exchange_messages(_build_response(connection.run_request, request))
    os._exit(0)
