import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens import Stack, TomoLensError
from tomolens.core.errors import ImageError
from tomolens.core.frame_source import MAX_CACHE_BYTES, FrameSource
from tomolens.core.orientation import Orientation
from tomolens.utils.thread_pool import get_thread_limit, limit_threads
from tomolens.workflows.execution.prefetch import prefetch_slices


class CountingSource(FrameSource):
    """Records its reads. Each frame is its own index, broadcast so that a large frame needs no memory."""

    dtype = np.dtype(np.uint8)

    def __init__(self, frame_bytes=16, on_read=lambda index: None):
        self.shape, self.reads, self.on_read = (12, 1, frame_bytes), [], on_read

    def read_frame(self, index):
        self.reads.append(index)
        self.on_read(index)
        return np.broadcast_to(np.uint8(index), self.shape[1:])

    def compute_fingerprint(self):
        return "counting"


index_lists = st.lists(st.integers(0, 11), min_size=1, max_size=40)


@given(index_lists, st.integers(1, 5))
def test_cache_keeps_most_recent_frames_of_all_stacks(indices, cache_capacity):
    stacks = [Stack(CountingSource(MAX_CACHE_BYTES // cache_capacity)) for _ in range(2)]
    for index in indices:
        assert stacks[index % 2][index][0, 0] == index
    latest = list(dict.fromkeys(reversed(indices)))[:cache_capacity]
    assert {index for index in range(12) if stacks[index % 2].is_decoded(index)} == set(latest)


@given(index_lists)
def test_concurrent_readers_decode_each_frame_once(indices):
    stack = Stack(CountingSource(on_read=lambda _: threading.Event().wait(0.001)))
    with ThreadPoolExecutor(4) as pool:
        stacks = [stack, stack.with_info(side="l")]
        frames = list(
            pool.map(
                lambda request_index: stacks[request_index % 2][indices[request_index // 2]],
                range(2 * len(indices)),
            )
        )
    assert [frame[0, 0] for frame in frames[::2]] == indices
    assert Counter(stack.source.reads) == dict.fromkeys(indices, 1)


@given(index_lists)
def test_prefetch_decodes_only_requested_frames_once(indices):
    stack = Stack(CountingSource())
    with prefetch_slices([(stack, index) for index in indices]) as report_position:
        for request_index, index in enumerate(indices):
            report_position(request_index)
            stack[index]
    assert Counter(stack.source.reads) == dict.fromkeys(indices, 1)


@pytest.mark.parametrize("read_all", [np.asarray, lambda stack: np.stack(list(stack))])
def test_whole_stack_is_decoded_once_in_order_and_in_parallel(read_all):
    both_started = threading.Barrier(2, timeout=30)
    stack = Stack(CountingSource(on_read=lambda index: index < 2 and both_started.wait()))
    stack[5]
    with limit_threads(2):
        assert read_all(stack)[:, 0, 0].tolist() == list(range(12))
    assert sorted(stack.source.reads) == list(range(12))


def test_single_frame_gets_all_threads_and_several_frames_divide_them():
    thread_limits = {}
    stack = Stack(CountingSource(on_read=lambda index: thread_limits.update({index: get_thread_limit()})))
    with limit_threads(4):
        stack[0], list(stack.iter_frames([1, 2])), list(stack.iter_frames(range(3, 12)))
    assert thread_limits == {0: 4, 1: 2, 2: 2} | dict.fromkeys(range(3, 12), 1)


def test_iteration_prefetch_is_bounded():
    stack = Stack(CountingSource())
    with limit_threads(2):
        next(iter(stack))
    assert set(stack.source.reads) <= {0, 1, 2}


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_display_uint8_equals_rounded_display(dtype):
    array = np.random.default_rng(0).integers(0, 250, (300, 260)).astype(dtype)
    stack = Stack(Stack.from_array(array).source, orientation_rule=lambda _: Orientation(True, True))
    assert np.array_equal(stack.display_uint8(0), (stack.display(0) * 255 + 0.5).astype(np.uint8))
    assert np.corrcoef(stack.display(0).ravel(), array.T[::-1].ravel())[0, 1] > 0.9999


def test_failed_frame_can_be_retried():
    def fail_first_read(index):
        if len(stack.source.reads) == 1:
            raise ImageError("The disk is unavailable.")

    stack = Stack(CountingSource(on_read=fail_first_read))
    with pytest.raises(TomoLensError):
        stack[3]
    assert stack[3][0, 0] == 3


def test_frame_is_read_only_and_source_array_stays_writable():
    array = np.zeros((2, 3, 3))
    with pytest.raises(ValueError, match="read-only"):
        Stack.from_array(array)[-1][0, 0] = 1
    assert array.flags.writeable
