"""Parallel decoding under a thread limit: one frame gets all threads, and several frames divide them."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

MAX_THREAD_COUNT = min(os.cpu_count() or 1, 32)  # each frame in flight takes about 40 MB

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread_limit = ContextVar("thread_limit", default=MAX_THREAD_COUNT)


def get_thread_limit() -> int:
    """Return the number of threads that the caller may decode on."""
    return _thread_limit.get()


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit this thread's decoding to `thread_count` threads, for example in background work."""
    token = _thread_limit.set(thread_count)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def map_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, on up to `get_thread_limit()` threads. It prefetches only enough to keep them busy."""
    worker_count = max(1, min(get_thread_limit(), len(items)))
    limited_function = limit_threads(get_thread_limit() // worker_count)(function)
    pool = ThreadPoolExecutor(worker_count, "tomolens-frames")
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(pool.submit(limited_function, item))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
