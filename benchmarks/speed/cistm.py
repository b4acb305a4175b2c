"""CISTM.

Synthetic 16-bit lesions of 20 slices, whose sides are drawn like those of Duke's 224 training boxes. Every
machine is given three rounds, on the CPU. A fit is four machines, three of which calibrate; the grid is 243.
The baseline pads each lesion to 767 x 695 in float32 and fits one machine after another; the run stops
unless its outputs match. 926 lesions would not fit in memory that way, so there the baseline is a
lower bound: only the time that it spent reading pixels, and the pixels' bytes, scaled up from the small set.
Memory is the peak of a new process, with its input and its libraries.
"""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
from fixtures import BenchmarkContext
from measurement import Measurement

SMALL_COUNT, LARGE_COUNT, SLICE_COUNT, CANVAS, ROUND_COUNT = 30, 926, 20, (767, 695), 3
FIT, SEARCH = "One fit", "The 9 x 9 grid"
# The distribution of the logarithms of the boxes' heights and widths.
_MEAN, _COVARIANCE = (5.30, 5.34), ((0.358, 0.289), (0.289, 0.318))


class RunResult(NamedTuple):
    seconds: float
    peak_bytes: int
    output: np.ndarray
    reading_s: float = 0


def generate_lesions(count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Generate noise around a blob, which on average is slightly brighter in every second lesion."""
    rng = np.random.default_rng(0)
    sides = np.exp(rng.multivariate_normal(_MEAN, _COVARIANCE, count)).clip(55, CANVAS).astype(int)
    noise = rng.integers(-2000, 2000, (2 * SLICE_COUNT, 2 * CANVAS[0], CANVAS[1]), np.int16)
    collections, labels = [], np.arange(count) % 2
    for (height, width), label in zip(sides, labels, strict=True):
        first, top = rng.integers((SLICE_COUNT, CANVAS[0]))
        blob = np.outer(np.hanning(height), np.hanning(width)) * rng.normal(4000 + 1500 * label, 1000)
        collections.append(
            noise[first : first + SLICE_COUNT, top : top + height, :width] + blob.astype(np.int16)
        )
    return collections, labels


def profile_call(function: Callable[[], object]) -> tuple[float, int, object]:
    """Return the duration of `function`, the peak resident memory during it, and its result."""
    process, stop_event, sizes = psutil.Process(), threading.Event(), []

    def sample_memory() -> None:
        while not stop_event.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    stop_event.set()
    return seconds, max(sizes), result


def run_cistm(operation: str, count: int) -> RunResult:
    from tomolens import CISTM

    collections, labels = generate_lesions(count)
    estimator = CISTM(max_rounds=ROUND_COUNT, tol=1e-300, device="cpu")
    if operation == SEARCH:
        return RunResult(*profile_call(lambda: estimator.search(collections, labels).auc))
    seconds, peak, _ = profile_call(lambda: estimator.fit(collections, labels))
    slope, offset = estimator.calibration_
    return RunResult(seconds, peak, (estimator.decision_function(collections[:SMALL_COUNT]) - offset) / slope)


def run_dense_baseline(operation: str, count: int) -> RunResult:
    from dense_cistm import DenseCistm

    estimator = DenseCistm(*generate_lesions(count), CANVAS, ROUND_COUNT)
    if operation == SEARCH:
        return RunResult(*profile_call(estimator.search), estimator.reading_s)
    seconds, peak, margins = profile_call(estimator.fit)
    reading_s = estimator.reading_s
    return RunResult(seconds, peak, margins(np.arange(SMALL_COUNT)), reading_s)


def run_in_subprocess(method: Callable[[str, int], RunResult], operation: str, count: int) -> RunResult:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(method, operation, count).result()


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    for operation in (FIT, SEARCH):
        small, baseline = (
            run_in_subprocess(run_cistm, operation, SMALL_COUNT),
            run_in_subprocess(run_dense_baseline, operation, SMALL_COUNT),
        )
        np.testing.assert_allclose(small.output, baseline.output, atol=0.02)
        size = f"{SMALL_COUNT} lesions"
        yield Measurement(operation, size, "Python", small.seconds, baseline.seconds)
        yield Measurement(
            f"{operation}: memory", size, "Python", small.peak_bytes, baseline.peak_bytes, "bytes"
        )
        large, size = (
            run_in_subprocess(run_cistm, operation, LARGE_COUNT),
            f"{LARGE_COUNT} lesions; baseline scaled",
        )
        yield Measurement(
            operation, size, "Python", large.seconds, baseline.reading_s * LARGE_COUNT / SMALL_COUNT
        )
        dense_bytes = LARGE_COUNT * SLICE_COUNT * CANVAS[0] * CANVAS[1] * 4
        yield Measurement(f"{operation}: memory", size, "Python", large.peak_bytes, dense_bytes, "bytes")
