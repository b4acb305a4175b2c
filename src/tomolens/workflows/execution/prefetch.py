"""Background decoding of upcoming slices while the model loads or processes the current slice."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from tomolens.core.stack import Stack
from tomolens.utils.thread_pool import get_thread_limit, limit_threads

BATCH_CACHE_BYTES = 512 * 1024**2
"""The frame cache limit during a batch, which needs only the prefetched frames."""
_PREFETCH_DEPTH = 8
_MIN_THREAD_COUNT = 2  # one thread can wait for a slow disk while the other decodes


@contextmanager
def prefetch_jobs(jobs: Sequence[Callable[[], object]]) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the current index and starts the next few `jobs` in the background.

    A job's exception is ignored, because it recurs in the foreground operation, which reports it.
    """
    pool = ThreadPoolExecutor(max(get_thread_limit(), _MIN_THREAD_COUNT), "tomolens-prefetch")
    next_index = 0

    def advance_to(index: int) -> None:
        nonlocal next_index
        for job in jobs[max(next_index, index) : index + _PREFETCH_DEPTH]:
            pool.submit(limit_threads(1)(job))
        next_index = index + _PREFETCH_DEPTH

    try:
        yield advance_to
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_slices(slices: Sequence[tuple[Stack, int]]) -> AbstractContextManager[Callable[[int], None]]:
    return prefetch_jobs([partial(cache_frame, stack, index) for stack, index in slices])


def cache_frame(stack: Stack, index: int) -> None:
    """Decode a frame into the frame cache, unless the stack cannot be scored."""
    if not stack.info.refusal_message:
        stack[index]
