"""Random augmentation of lesion crops that simulates box variation and different scanners."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tomolens.imaging.crops import MAX_Z_SCORE
from tomolens.models.settings import TuningSettings

AUGMENTATION_MARGIN = 1.625
"""The ratio of source size to crop size that keeps a rotated and shifted crop inside its source."""


def augment_crops(wide_crops: Tensor, size_px: int, settings: TuningSettings) -> Tensor:
    """Return (lesions, size_px, size_px) random crops of `wide_crops`, cut with `AUGMENTATION_MARGIN`."""
    crops = _apply_random_affine(wide_crops[:, None].float(), size_px, settings)
    if settings.scanner:
        crops = _simulate_scanner(crops, settings.scanner)
    return crops[:, 0].clamp(-MAX_Z_SCORE, MAX_Z_SCORE)


def _apply_random_affine(wide_crops: Tensor, size_px: int, settings: TuningSettings) -> Tensor:
    count = len(wide_crops)
    angle = _sample_uniform(count) * math.pi if settings.rotate else torch.randint(2, (count,)) * math.pi
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).reshape(count, 2, 2)
    scale = (settings.jitter * (_sample_uniform(count, 1, 1) + 0.5 * _sample_uniform(count, 1, 2))).exp()
    scale[:, 0, 0] *= _sample_uniform(count).sign()  # random reflection
    shift = settings.jitter * 0.8 * _sample_uniform(count, 2, 1)
    affine = torch.cat([rotation * scale, shift], dim=2) * size_px / wide_crops.shape[-1]
    grid = functional.affine_grid(
        affine.to(wide_crops.device), [count, 1, size_px, size_px], align_corners=False
    )
    return functional.grid_sample(wide_crops, grid, padding_mode="reflection", align_corners=False)


def _simulate_scanner(crops: Tensor, strength: float) -> Tensor:
    """Digital mammograms and DBT slices differ from films in sharpness, local contrast and noise."""

    def sample_strength() -> Tensor:
        return (strength * _sample_uniform(len(crops), 1, 1, 1)).to(crops.device)

    mean, deviation = crops.mean((2, 3), keepdim=True), crops.std((2, 3), keepdim=True)
    fine, coarse = _smooth_crops(crops, 2), _smooth_crops(crops, 16)
    crops = (
        coarse * (1 - 0.7 * sample_strength().clamp(min=0))
        + (fine - coarse)
        + (crops - fine) * sample_strength().exp()
    )
    crops = (
        crops
        + 0.08 * sample_strength() * crops**2
        + 0.15 * sample_strength().clamp(min=0) * torch.randn_like(crops)
    )
    standardized = (crops - crops.mean((2, 3), keepdim=True)) / (crops.std((2, 3), keepdim=True) + 1e-4)
    return standardized * deviation * (0.2 * sample_strength()).exp() + mean + 0.2 * sample_strength()


def _smooth_crops(crops: Tensor, factor: int) -> Tensor:
    downsampled = functional.interpolate(crops, scale_factor=1 / factor, mode="bilinear", antialias=True)
    return functional.interpolate(downsampled, crops.shape[-2:], mode="bicubic")


def _sample_uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1
