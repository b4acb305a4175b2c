"""The result of a benchmark, and timing functions."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Measurement:
    """The time or memory of an operation through one interface, and that of its baseline."""

    operation: str
    size: str
    interface: Literal["panel", "command", "Python"]
    value: float
    baseline: float | None = None
    unit: Literal["s", "bytes"] = "s"


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_seconds(functions: Iterable[Callable[[], object]]) -> float:
    return statistics.median(map(measure_seconds, functions))


def run_command(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "tomolens", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
