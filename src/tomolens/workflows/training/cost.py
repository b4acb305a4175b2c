"""Estimates of a run's time, memory and disk space, from throughput measured on this machine."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from cachetools import LRUCache, cached

from tomolens.core.errors import TrainingError, is_out_of_memory
from tomolens.core.frame_source import MAX_CACHE_BYTES
from tomolens.core.orientation import FLIPS
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.backends.backbone import Backbone
from tomolens.models.backends.device import Device
from tomolens.models.fusion.network import FusionHead
from tomolens.models.quality.network import QualityHead
from tomolens.models.quality.synthetic import create_synthetic_sample, sample_distortions
from tomolens.models.settings import QUALITY_FEATURE_COUNT, FusionMode
from tomolens.workflows.training.pipeline import build_task_stages
from tomolens.workflows.training.plan import TrainingPlan
from tomolens.workflows.training.stages.quality import PATCHES_PER_SAMPLE
from tomolens.workflows.training.tasks import TaskKind

_PASSES_PER_STEP = 3  # the cost of a training step, in forward passes
_PROBE_IMAGE_COUNT = 8
_LIBRARY_BYTES = 1500 * 1024**2
_ACTIVATION_BYTES_PER_PIXEL = 2000
# Timing a CISTM fit would take as long as fitting it, so these were measured once, on two CPU cores.
_CISTM_S_PER_VALUE, _CISTM_S_PER_PAIR, _GRID_SEARCH_FITS = 4e-8, 3e-7, 40


@dataclass
class CostEstimate:
    task_seconds: dict[str, float] = field(default_factory=dict)  # by task ID
    total_seconds: float = 3.0  # starts at the time for the report
    memory_bytes: int = _LIBRARY_BYTES
    disk_bytes: int = 20 * 1024**2
    parameter_counts: dict[str, int] = field(default_factory=dict)  # by ensemble member


def estimate_cost(plan: TrainingPlan, device: Device) -> CostEstimate:
    settings, lesion_count, fold_count = plan.settings, len(plan.lesions), len(plan.folds)
    train_count = float(np.mean([len(fold.train) for fold in plan.folds]))
    cost, input_bytes, peak_bytes = CostEstimate(), 0, [0]
    seconds: dict[tuple[TaskKind, str], float] = {}

    def add_end_to_end_storage(parameter_count: int, batch_pixels: int) -> None:
        peak_bytes.append(24 * parameter_count + batch_pixels * _ACTIVATION_BYTES_PER_PIXEL)
        cost.disk_bytes += 40 * parameter_count

    if settings.with_quality:
        quality = settings.quality
        image_s, parameter_count, width = _probe_backbone(quality.backbone, quality.patch_px, device)
        distortions = sample_distortions(quality, np.random.default_rng(0))
        sample_count = len(plan.distortion_indices) * len(distortions)
        input_bytes += (lesion_count + sample_count) * quality.patches * quality.patch_px**2
        cost.disk_bytes += (lesion_count + sample_count) * (quality.patches + fold_count) * 4096
        task_s = (lesion_count + sample_count) * quality.patches * image_s
        if plan.resolved.trains_quality:
            image = SliceImage.from_stack(plan.lesions[0].stack, plan.lesions[0].lesion.slice)
            distort = partial(create_synthetic_sample, image, *distortions[-1], quality)
            distortion_s = sample_count * timeit.timeit(distort, number=1)
            seconds[TaskKind.PATCH_ENCODING, ""] = distortion_s + task_s
            pass_count = _PASSES_PER_STEP * sample_count * train_count / lesion_count * quality.epochs
            if quality.frozen:
                task_s = pass_count * _probe_head(width, quality.batch)
            else:
                task_s += distortion_s / fold_count + pass_count * quality.patches * image_s
                add_end_to_end_storage(parameter_count, quality.batch * quality.patch_px**2)
        seconds[TaskKind.QUALITY, ""] = task_s

    fusion, tuning, crop_pixels = settings.fusion, settings.tuning, settings.crop.size_px**2
    slice_count, tuning_count = 2 * fusion.neighbours + 1, len(plan.tuning_indices)
    input_bytes += (
        settings.with_fusion * lesion_count * (slice_count + 3 * bool(tuning_count)) * crop_pixels * 2
    )
    for name in plan.resolved.member_names:
        image_s, parameter_count, width = _probe_backbone(name, settings.crop.size_px, device)
        cost.parameter_counts[name], crop_count = parameter_count, lesion_count * len(FLIPS) * slice_count
        pass_count = _PASSES_PER_STEP * train_count * fusion.epochs
        if tuning_count:
            peak_bytes.append(8 * parameter_count + tuning.batch * crop_pixels * _ACTIVATION_BYTES_PER_PIXEL)
            step_s = (_PASSES_PER_STEP - tuning.fixed_share) * image_s
            seconds[TaskKind.LORA, name] = tuning_count * tuning.epochs * step_s
        if fusion.frozen:
            cost.disk_bytes += crop_count * 8192 + 4 * parameter_count * settings.random_start
            seconds[TaskKind.CROP_ENCODING, name] = crop_count * image_s
            # The inner splits and the final fit add up to three times the training set.
            seconds[TaskKind.MEMBER, name] = 3 * pass_count * _probe_head(width, fusion.batch, fusion.mode)
        else:
            seconds[TaskKind.MEMBER, name] = pass_count * slice_count * image_s
            add_end_to_end_storage(parameter_count, fusion.batch * slice_count * crop_pixels)

    if settings.with_cistm:
        cistm, areas = settings.cistm, [sample.lesion.width * sample.lesion.height for sample in plan.lesions]
        value_count = float(np.minimum(areas, np.prod(cistm.canvas)).mean()) * cistm.collection_slice_count
        input_bytes += int(lesion_count * value_count * 2)
        cost.disk_bytes += lesion_count * cistm.collection_slice_count * max(cistm.canvas) * 8 * cistm.starts
        start_s = train_count * value_count * _CISTM_S_PER_VALUE + train_count**2 * _CISTM_S_PER_PAIR + 0.05
        seconds[TaskKind.CISTM, ""] = cistm.starts * start_s * (3 + _GRID_SEARCH_FITS * cistm.search)

    stages = build_task_stages(plan)
    cost.task_seconds = {task.id: seconds[task.kind, task.backbone] for stage in stages for task in stage}
    cost.total_seconds += sum(cost.task_seconds.values())
    stacks = (sample.stack for sample in plan.lesions)
    frame_bytes = sum(stack.shape[1] * stack.shape[2] * stack.dtype.itemsize for stack in stacks)
    cost.memory_bytes += min(frame_bytes, MAX_CACHE_BYTES) + 2 * input_bytes + max(peak_bytes)
    return cost


@cached(LRUCache(64), key=lambda name, side_px, device: (name, side_px, device.name))
def _probe_backbone(name: str, side_px: int, device: Device) -> tuple[float, int, int]:
    """Return the seconds per image of a forward pass, the parameter count and the feature width."""
    backbone, images = Backbone(name, device), np.zeros((_PROBE_IMAGE_COUNT, side_px, side_px), np.float32)
    try:
        seconds = _measure_seconds(
            partial(device.run_with_fallback, partial(backbone.extract_features, images))
        )
    except (RuntimeError, AssertionError) as error:  # timm asserts the input sizes that a network accepts
        if is_out_of_memory(error):
            raise
        raise TrainingError(
            f"The backbone {name} does not accept images of {side_px} px. "
            "Change --crop-size-px or --quality-patch-px."
        ) from error
    return (
        seconds / len(images),
        sum(weights.numel() for weights in backbone.parameters()),
        backbone.feature_count,
    )


@cache
def _probe_head(width: int, batch_size: int, mode: FusionMode | None = None) -> float:
    """Return the seconds per sample of a CPU forward pass of a fusion head; without `mode`, of TomoQA's."""
    features = torch.zeros(batch_size, 1 if mode else PATCHES_PER_SAMPLE, width)
    inputs = (features, torch.zeros(batch_size, QUALITY_FEATURE_COUNT)) if mode else (features,)
    return (
        _measure_seconds(partial(FusionHead(width, mode) if mode else QualityHead(width), *inputs))
        / batch_size
    )


def _measure_seconds(operation: Callable[[], object]) -> float:
    return min(timeit.repeat(operation, number=1, repeat=2))  # the first call also builds the kernels
