"""Training, on phantoms.

The `paper` rows time a real run of that preset's six members from random weights, which take as long as
trained ones: the epochs after the first, with their validation. The baselines are a plain float32 loop on
the same device, with the same batches and validation. One has precomputed TomoQA features. The other computes
them per sample and epoch, which is timed on three slices and multiplied; against it, TomoLens's single
pass is amortized over the preset's 50 epochs. The `quick` rows are whole runs with public weights.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from fixtures import BenchmarkContext, write_labelled_phantoms
from measurement import Measurement, measure_median_seconds, measure_seconds, run_command
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from tomolens.core.progress import ignore_progress
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import Device, select_device
from tomolens.models.quality.network import TomoQA
from tomolens.models.settings import QUALITY_FEATURE_COUNT
from tomolens.workflows.datasets.cohort import load_cohort
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.plan import create_plan, resolve_settings
from tomolens.workflows.training.run import train
from tomolens.workflows.training.settings import PRESETS

PAPER = PRESETS["paper"]
SHORT_RUN = {"random_start": True, "with_cistm": False, "fusion.epochs": 4, "validation.holdout": 0.25}
PAPER_PATIENT_COUNT = 27  # 16 are in the training split, so that batches are full, as in a real cohort
PAPER_GPU_PATIENT_COUNT = 216
QUICK_PATIENT_COUNTS = (24, 96)


def measure_epoch(job: Job) -> float:
    """Return the duration in seconds of one epoch of every member."""
    end_times = defaultdict(list)

    def record_event(event: object) -> None:
        if isinstance(event, EpochEvent):
            end_times[event.network_label].append(time.perf_counter())

    train(job, on_event=record_event)
    return sum(np.diff(end_times[name]).mean() for name in PAPER.fusion.backbones)


def measure_baseline_epoch(name: str, training_count: int, validation_count: int, device: Device) -> float:
    backbone, torch_device, size_px = Backbone(name, device), device.torch, PAPER.crop.size_px
    network = nn.Sequential(backbone.network, nn.Linear(backbone.feature_count, QUALITY_FEATURE_COUNT)).to(
        torch_device
    )
    output = nn.Linear(QUALITY_FEATURE_COUNT, 1).to(torch_device)
    optimiser = torch.optim.Adam([*network.parameters(), *output.parameters()], PAPER.fusion.learning_rate)
    crops, quality = (
        torch.randn(training_count, 3, size_px, size_px),
        torch.randn(training_count, QUALITY_FEATURE_COUNT),
    )
    labels = torch.arange(training_count)[:, None] % 2.0

    def compute_loss(batch: torch.Tensor) -> torch.Tensor:
        logits = output(network(crops[batch].to(torch_device)) + quality[batch].to(torch_device))
        return binary_cross_entropy_with_logits(logits, labels[batch].to(torch_device))

    def run_epoch() -> None:
        network.train()
        for batch in torch.randperm(training_count).tensor_split(
            math.ceil(training_count / PAPER.fusion.batch)
        ):
            optimiser.zero_grad()
            compute_loss(batch).backward()
            optimiser.step()
        network.eval()
        with torch.no_grad():
            compute_loss(torch.arange(validation_count)).item()

    run_epoch()  # the first epoch builds kernels
    return measure_seconds(run_epoch)


def measure_quality_inference(device: Device) -> tuple[float, float]:
    """Return the seconds per slice of the paper's TomoQA, in TomoLens and in the baseline."""
    settings = PAPER.quality
    tomoqa = TomoQA(Backbone(settings.backbone, device).freeze(), settings)
    baseline_network = Backbone(settings.backbone, device).network.to(device.torch).requires_grad_(False)
    patches = torch.randint(256, (settings.patches, settings.patch_px, settings.patch_px), dtype=torch.uint8)
    rgb_patches = patches[:, None].repeat(1, 3, 1, 1) / 255
    functions = (
        lambda: tomoqa.predict_quality(tomoqa.encode_patches(patches.numpy())),
        lambda: baseline_network(rgb_patches.to(device.torch)).cpu(),
    )
    for function in functions:
        function()
    return measure_median_seconds([functions[0]] * 3), measure_median_seconds([functions[1]] * 3)


def write_cohort(context: BenchmarkContext, patient_count: int) -> Path:
    (directory := context.directory / f"{patient_count} patients").mkdir()
    return write_labelled_phantoms(directory, patient_count)


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    device = select_device()
    table = write_cohort(
        context, PAPER_PATIENT_COUNT if device.torch.type == "cpu" else PAPER_GPU_PATIENT_COUNT
    )
    settings = PAPER.changed(SHORT_RUN | {"quality_from": context.model})
    job = Job(data=TrainingData(tables=(table,)), settings=settings, out=table.parent / "run")
    lesions = load_cohort(job.data, ignore_progress).lesions
    [fold] = create_plan(resolve_settings(job.settings, lesions), lesions).folds
    training_count, validation_count = map(len, fold.inner_splits[0])

    epoch_seconds, members = measure_epoch(job), PAPER.fusion.backbones
    baseline_seconds = sum(
        measure_baseline_epoch(name, training_count, validation_count, device) for name in members
    )
    quality_seconds, baseline_quality_seconds = measure_quality_inference(device)
    create_row = partial(Measurement, size=f"{len(fold.train)} lesions, on {device.name}", interface="Python")
    yield create_row(
        "An epoch of the `paper` members, with TomoQA",
        value=epoch_seconds + len(fold.train) * quality_seconds / PAPER.fusion.epochs,
        baseline=baseline_seconds + len(fold.train) * baseline_quality_seconds * len(members),
    )
    yield create_row(
        "The same, with TomoQA's features at hand", value=epoch_seconds, baseline=baseline_seconds
    )

    for patient_count in () if context.random_weights else QUICK_PATIENT_COUNTS:
        table = write_cohort(context, patient_count)
        run = partial(
            run_command, "train", "--boxes", table, "--preset", "quick", "--out", table.parent / "run"
        )
        yield Measurement(
            "`train --preset quick`, five folds", f"{patient_count} lesions", "command", measure_seconds(run)
        )
