"""Fitting the detector's network to images with and without lesions."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.models.backends.device import Device
from tomolens.models.backends.training_loop import EpochCallback, Schedule, train_module
from tomolens.models.detection.losses import compute_loss
from tomolens.models.detection.network import DetectorNetwork
from tomolens.models.detection.sampling import TrainingImage, sample_crop
from tomolens.models.detection.settings import DetectionSettings


def fit_detector(
    network: DetectorNetwork,
    images: Sequence[TrainingImage],
    settings: DetectionSettings,
    device: Device,
    seed: int,
    *,
    checkpoint_path: Path | None = None,
    on_epoch: EpochCallback | None = None,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Train `network` in place. The weights after the last epoch are kept, so no data selects an epoch."""
    probabilities = _compute_sampling_probabilities(images, settings.normal_fraction)

    def compute_batch_loss(batch: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        sources = [images[index] for index in rng.choice(len(images), len(batch), p=probabilities)]
        crops, boxes = zip(*(sample_crop(source, settings.crop_px, rng) for source in sources), strict=True)
        is_dbt = torch.tensor([source.is_dbt for source in sources], device=device.torch)
        return compute_loss(network, network(torch.stack(crops).to(device.torch), is_dbt), list(boxes), rng)

    train_module(
        network,
        np.arange(settings.crops_per_epoch),
        compute_batch_loss,
        Schedule(settings.epochs, settings.batch, settings.learning_rate, seed, cosine_decay=True),
        device,
        checkpoint_path=checkpoint_path,
        on_epoch=on_epoch,
        progress=progress,
    )


def _compute_sampling_probabilities(images: Sequence[TrainingImage], normal_fraction: float) -> np.ndarray:
    """DBT and mammograms with lesions get equal weight, however different their numbers are."""
    counts = Counter(image.is_dbt for image in images if len(image.boxes))
    normal_count = len(images) - counts.total()
    weights = np.array(
        [
            (1 - normal_fraction) / (len(counts) * counts[image.is_dbt])
            if len(image.boxes)
            else normal_fraction / normal_count
            for image in images
        ]
    )
    return weights / weights.sum()
