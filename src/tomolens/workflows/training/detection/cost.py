"""Estimates of a detection run's time and disk space."""

import time
from collections.abc import Sequence

from tomolens.models.backends.device import Device
from tomolens.models.detection.network import build_network
from tomolens.models.detection.sampling import TrainingImage
from tomolens.models.detection.training import fit_detector
from tomolens.models.directory import WEIGHTS_FILE
from tomolens.workflows.training.detection.plan import DetectionPlan
from tomolens.workflows.training.splits import Fold

_SEARCH_COST_RATIO = 0.5  # two forward passes over the breast, against a training step on the whole image
_STATE_COPY_COUNT = 6  # the weights and Adam's two moments, twice while their checkpoint is replaced


def count_training_pixels(plan: DetectionPlan) -> int:
    """Return the cost of fitting one detector. The unit of cost is one pixel of a training crop."""
    settings = plan.settings.detection
    return settings.epochs * settings.crops_per_epoch * settings.crop_px**2


def count_search_pixels(plan: DetectionPlan, fold: Fold) -> float:
    """Return the cost of searching the test images of `fold`."""
    slice_count = sum(len(plan.images[index].stack) for index in fold.test)
    return _SEARCH_COST_RATIO * slice_count * plan.settings.detection.image_px**2


def count_total_pixels(plan: DetectionPlan) -> float:
    return sum(count_training_pixels(plan) + count_search_pixels(plan, fold) for fold in plan.folds)


def estimate_seconds(plan: DetectionPlan, images: Sequence[TrainingImage], device: Device) -> float:
    """Extrapolate from the second of two training steps."""
    settings = plan.settings.detection
    steps = settings.model_copy(update={"epochs": 2, "crops_per_epoch": settings.batch})
    end_times: list[float] = []
    device.run_with_fallback(
        lambda: fit_detector(
            build_network(settings.backbone),
            images,
            steps,
            device,
            seed=0,
            on_epoch=lambda *_: end_times.append(time.monotonic()),
        )
    )
    return (end_times[-1] - end_times[-2]) * count_total_pixels(plan) / (settings.batch * settings.crop_px**2)


def estimate_disk_bytes(plan: DetectionPlan) -> int:
    network = build_network(plan.settings.detection.backbone)
    network_bytes = sum(parameter.nbytes for parameter in network.parameters())
    classifier_bytes = (plan.source_directory / WEIGHTS_FILE).stat().st_size
    return classifier_bytes + network_bytes * (len(plan.folds) + _STATE_COPY_COUNT)
