"""Time each feature against its baseline, and print the manual's tables as Markdown.

Run it on an idle machine, with the test extra; on Linux without a display, under `xvfb-run -a`.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
from fixtures import BenchmarkContext
from measurement import Measurement

TOPICS = ("window", "decoding", "scoring", "training", "cistm", "batches", "features")
"""Sibling modules. Each has `run_benchmarks(context)`, and a docstring with a heading and the method."""


def describe_hardware() -> str:
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():  # on Linux, `platform` gives only the architecture
        lines = info.read_text("utf-8").splitlines()
        names = (line.partition(":")[2] for line in lines if "model name" in line)
        processor = next(names, processor).strip()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "napari", "pydicom"))
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB; "
        f"{platform.system()}, Python {platform.python_version()}, {libraries}."
    )


def format_value(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / 1e9:.2f} GB"
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"


def format_row(measurement: Measurement) -> str:
    baseline_cells = ("", "")
    if measurement.baseline:
        baseline_cells = (
            format_value(measurement.baseline, measurement.unit),
            f"{measurement.baseline / measurement.value:.1f}",
        )
    cells = (
        measurement.operation,
        measurement.size,
        measurement.interface,
        format_value(measurement.value, measurement.unit),
        *baseline_cells,
    )
    return f"| {' | '.join(cells)} |"


def print_topic(name: str, download: Path | None, random_weights: bool) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ |= {"TOMOLENS_HOME": temporary_directory, "NAPARI_CONFIG": ""}  # isolates user settings
        topic = importlib.import_module(name)
        heading, _, method = topic.__doc__.partition("\n\n")
        print(f"\n## {heading.rstrip('.')}\n\n{method.strip()}\n")
        print("| Work | Size | Through | Measured | Baseline | Ratio |")
        print("| --- | --- | --- | ---: | ---: | ---: |")
        for measurement in topic.run_benchmarks(
            BenchmarkContext(Path(temporary_directory), download, random_weights)
        ):
            print(format_row(measurement), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "download", type=Path, nargs="?", help="a directory with tables; by default the phantom"
    )
    parser.add_argument("--only", choices=TOPICS, help="one topic")
    parser.add_argument("--random-weights", action="store_true", help="score and train without downloads")
    arguments = parser.parse_args()
    if arguments.only:
        print_topic(arguments.only, arguments.download, arguments.random_weights)
    else:
        print(describe_hardware(), flush=True)
        # One process per topic, so that no topic finds torch imported or a cache filled.
        runs = [subprocess.run([sys.executable, *sys.argv, "--only", topic]) for topic in TOPICS]
        sys.exit(max(run.returncode != 0 for run in runs))
