"""Commands and batches.

A command's time is that of its whole process, and its memory is the process's peak. The baseline of
`--help` and `info` is Python importing pydicom, and that of one lesion is Python importing torch and timm.
Eight volumes are copies of the full-size one with three lesions each, under the bundled model; their baseline
decodes, then loads the model, then scores, all through the same functions. On the slow disk every read of an
image waits as if for a shared 20 MB/s.

The bundled model would take an hour over 10,000 rows, so the long tables use one tiny network with random
weights on small synthetic images, ten rows per file. They measure the scaling of the batch, not the cost of
inference. Their baseline is ten times the shorter table's time, less nine starts of the command.
The report uses random scores from three members, with two lesions per patient.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from fixtures import BenchmarkContext, BenchmarkVolume, write_labelled_phantoms
from measurement import Measurement, measure_median_seconds, measure_seconds, run_command

from tomolens.workflows.evaluation.report import write_evaluation

TINY_MODEL_OPTIONS = (
    "--random-start --crop-size-px 32 --fusion-backbones test_resnet --fusion-epochs 2 --no-with-cistm "
    "--quality-backbone test_resnet --quality-patches 2 --quality-patch-px 32 --quality-slices 8 "
    "--quality-epochs 2 --validation-holdout 0.25"
)
SLOW_DISK_SCRIPT = """
import io, pathlib, threading, time

class SlowFile(io.FileIO):
    disk_lock = threading.Lock()

    def readinto(self, buffer):
        with self.disk_lock:
            time.sleep((count := super().readinto(buffer)) / 20e6)
        return count

original_open = pathlib.Path.open
pathlib.Path.open = lambda path, *args, **kwargs: (
    io.BufferedReader(SlowFile(path)) if path.suffix == ".dcm" else original_open(path, *args, **kwargs)
)
"""
COMMAND_SCRIPT = "import sys; from tomolens.cli.main import main; sys.exit(main())"
SEQUENTIAL_SCRIPT = """
import sys, tomolens
from tomolens.workflows.rows import place_rows

rows = place_rows(sys.argv[-1])
for row in rows:
    row.stack[row.finding.lesion.slice]
model = tomolens.load_model()
for row in rows:
    model.classify(row.stack, row.finding.lesion)
"""


def measure_script(script: str, *arguments: object) -> tuple[float, int]:
    """Run `script` in a new process, and return its duration in seconds and its peak memory in bytes."""
    start, peak = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, "-c", script, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, child.memory_info().rss)
        time.sleep(0.02)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, arguments)
    return time.perf_counter() - start, peak


def write_lesion_table(volume: BenchmarkVolume, files: list[Path], lesions_per_file: int, path: Path) -> Path:
    box = {name: getattr(volume.lesion, name) for name in ("x", "y", "width", "height")}
    slices = (volume.lesion.slice + np.arange(lesions_per_file)) % len(volume.open_stack())
    rows = [{"file": file, "view": volume.view, "slice": index, **box} for file in files for index in slices]
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def measure_startup(context: BenchmarkContext) -> Iterator[Measurement]:
    def measure_import(modules: str) -> float:
        return measure_median_seconds(
            [partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True)] * 3
        )

    volume, pydicom_seconds = context.full_size, measure_import("pydicom")
    yield Measurement(
        "`--help`",
        "",
        "command",
        measure_median_seconds([partial(run_command, "--help")] * 5),
        pydicom_seconds,
    )
    yield Measurement(
        "`info`",
        volume.name,
        "command",
        measure_median_seconds([partial(run_command, "info", volume.path)] * 5),
        pydicom_seconds,
    )
    table = write_lesion_table(volume, [volume.path], 1, context.directory / "one.csv")
    classify_seconds = measure_median_seconds([partial(run_command, "classify", "--boxes", table)] * 3)
    yield Measurement(
        "`classify`, one lesion", volume.name, "command", classify_seconds, measure_import("torch, timm")
    )


def measure_volumes(context: BenchmarkContext) -> Iterator[Measurement]:
    for volume in (context.small, context.full_size):
        seconds = measure_seconds(partial(run_command, "quality", volume.path))
        yield Measurement(f"`quality`, {len(volume.open_stack())} slices", volume.name, "command", seconds)
    copies = [shutil.copy(volume.path, context.directory / f"copy-{number}.dcm") for number in range(8)]
    table = write_lesion_table(volume, copies, 3, context.directory / "eight.csv")
    seconds, peak = measure_script(SLOW_DISK_SCRIPT + COMMAND_SCRIPT, "classify", "--boxes", table)
    operation, size = "`classify`, 24 lesions on a slow disk", "8 full-size volumes"
    yield Measurement(
        operation, size, "command", seconds, measure_script(SLOW_DISK_SCRIPT + SEQUENTIAL_SCRIPT, table)[0]
    )
    yield Measurement("Its peak memory", size, "command", peak, unit="bytes")


def measure_long_tables(context: BenchmarkContext) -> Iterator[Measurement]:
    directory = context.directory
    labelled_table = write_labelled_phantoms(directory, 24)
    run_command("train", "--boxes", labelled_table, "--out", directory / "tiny", *TINY_MODEL_OPTIONS.split())
    patients = pd.read_csv(labelled_table).to_dict("records")

    def prepare_arguments(count: int) -> tuple[object, ...]:
        lines = []
        for number in range(count):
            patient, file = patients[number // 10 % len(patients)], directory / f"copy-{number // 10}.png"
            if not file.exists():
                shutil.copy(directory / patient["file"], file)
            lines.append(patient | {"file": file, "x": patient["x"] + number % 10})
        pd.DataFrame(lines).to_csv(table := directory / f"{count}.csv", index=False)
        return "--boxes", table, "--model", directory / "tiny"

    runs = {
        count: measure_script(COMMAND_SCRIPT, "classify", *prepare_arguments(count))
        for count in (1, 1000, 10_000)
    }
    linear_estimates = {10_000: 10 * runs[1000][0] - 9 * runs[1][0]}
    for count in (1000, 10_000):
        size, (seconds, peak) = f"{count:,} rows", runs[count]
        yield Measurement("`classify`, tiny model", size, "command", seconds, linear_estimates.get(count))
        yield Measurement("Its peak memory", size, "command", peak, unit="bytes")
    for count in (100, 1000):
        run_evaluation = partial(
            run_command,
            "evaluate",
            *prepare_arguments(count),
            "--include-seen",
            "--out",
            directory / "report",
        )
        yield Measurement(
            "`evaluate`, tiny model", f"{count:,} rows", "command", measure_seconds(run_evaluation)
        )


def measure_reports(context: BenchmarkContext) -> Iterator[Measurement]:
    def measure_report(count: int) -> float:
        rng, numbers = np.random.default_rng(0), np.arange(count)
        columns = ("malignancy", "fusion", "cistm", "member:a", "member:b", "member:c")
        predictions = pd.DataFrame({name: rng.random(count) for name in columns}).assign(
            patient_id=numbers // 2, fold=numbers // 2 % 5, label=rng.choice(["benign", "malignant"], count)
        )
        return measure_seconds(partial(write_evaluation, predictions, context.directory / "report"))

    measure_report(20)  # the first plot loads its fonts
    for count in (1000, 10_000):
        yield Measurement("The evaluation's report", f"{count:,} lesions", "Python", measure_report(count))


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    for measure_group in (measure_startup, measure_volumes, measure_long_tables, measure_reports):
        yield from measure_group(context)
