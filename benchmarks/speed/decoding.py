"""Opening and decoding.

The baseline is pydicom with pylibjpeg decoding the whole file, as Duke's reader does. Each run opens the file
again, with nothing decoded; the first slice is the header, the middle frame and its windowed image.

The slow disk is simulated: each read of a file waits 10 ms, and all share 50 MB/s. Eight volumes are opened
on it at once, and every slice of each is shown. Their memory is capped at 3 GB, and its baseline is their
size decoded.
The longest hold is the most processor time that reading took while another Python thread could not run.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from io import FileIO
from unittest.mock import patch

import numpy as np
import psutil
from fixtures import BenchmarkContext, BenchmarkVolume
from measurement import Measurement, measure_median_seconds, measure_seconds
from pydicom.pixels import pixel_array

from tomolens import Stack
from tomolens.utils.thread_pool import limit_threads

VOLUME_COUNT = 8
_SEEK_SECONDS, _BYTES_PER_SECOND = 0.01, 50e6


class SlowFile(FileIO):
    _disk_lock = threading.Lock()

    def readinto(self, buffer: memoryview) -> int:
        count = super().readinto(buffer)
        time.sleep(_SEEK_SECONDS)
        with self._disk_lock:
            time.sleep(count / _BYTES_PER_SECOND)
        return count


@contextmanager
def sample_periodically(take_sample: Callable[[], None], interval_s: float) -> Iterator[None]:
    stop_event = threading.Event()

    def run_sampler() -> None:
        while not stop_event.wait(interval_s):
            take_sample()

    (sampler := threading.Thread(target=run_sampler)).start()
    try:
        yield
    finally:
        stop_event.set()
        sampler.join()


def measure_longest_gil_hold(operation: Callable[[], object]) -> float:
    timestamps = [time.process_time()]
    with limit_threads(1), sample_periodically(lambda: timestamps.append(time.process_time()), 0.001):
        operation()
    return float(np.diff([*timestamps, time.process_time()]).max())


def display_first_slice(volume: BenchmarkVolume) -> Stack:
    stack = volume.open_stack()
    stack.display(len(stack) // 2)
    return stack


def compare_with_pydicom(volume: BenchmarkVolume) -> Iterator[Measurement]:
    stack = display_first_slice(volume)  # a warm-up, which performs the imports
    size, decode_with_pydicom = (
        " x ".join(map(str, stack.shape)),
        partial(pixel_array, decoding_plugin="pylibjpeg"),
    )
    create_row = partial(
        Measurement,
        size=size,
        interface="Python",
        baseline=measure_seconds(partial(decode_with_pydicom, volume.path)),
    )
    yield create_row("First slice", value=measure_median_seconds([partial(display_first_slice, volume)] * 5))
    yield create_row(
        "All frames, `np.asarray(stack)`", value=measure_seconds(lambda: np.asarray(volume.open_stack()))
    )
    yield create_row(
        "All frames, `for frame in stack`", value=measure_seconds(lambda: list(volume.open_stack()))
    )
    operations = partial(display_first_slice, volume), partial(decode_with_pydicom, volume.path, index=0)
    yield Measurement(
        "Longest hold of the interpreter", size, "Python", *map(measure_longest_gil_hold, operations)
    )


def measure_slow_disk(volume: BenchmarkVolume) -> Iterator[Measurement]:
    def display_all_slices(stack: Stack) -> None:
        with limit_threads(1):
            for index in range(len(stack)):
                stack.display_uint8(index)

    process, memory_samples = psutil.Process(), []
    create_row = partial(Measurement, size=f"{VOLUME_COUNT} volumes, slow disk", interface="Python")
    with (
        patch("tomolens.io.files.FileIO", SlowFile),
        ThreadPoolExecutor(VOLUME_COUNT) as pool,
        sample_periodically(lambda: memory_samples.append(process.memory_info().rss), 0.02),
    ):
        stacks: list[Stack] = []
        yield create_row(
            "First slices",
            value=measure_seconds(
                lambda: stacks.extend(pool.map(display_first_slice, [volume] * VOLUME_COUNT))
            ),
        )
        yield create_row(
            "Every slice", value=measure_seconds(lambda: list(pool.map(display_all_slices, stacks)))
        )
    decoded_bytes = sum(math.prod(stack.shape) * stack.dtype.itemsize for stack in stacks)
    yield create_row(
        "Peak memory of the process", value=max(memory_samples), baseline=decoded_bytes, unit="bytes"
    )


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    yield from compare_with_pydicom(context.small)
    yield from compare_with_pydicom(context.full_size)
    yield from measure_slow_disk(context.full_size)
