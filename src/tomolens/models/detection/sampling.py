"""Augmented training crops for the detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.display_orientation import orient_lesion
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.detection.images import AIR_VALUE, MAX_VALUE, DetectorImage, build_detector_image

_LESION_CROP_FRACTION = 0.75
_NON_BREAST_FRACTION = 0.05
_SCALE_RANGE = (0.7, 1.45)


@dataclass(frozen=True)
class TrainingImage:
    """An image with its (lesions, 4) corner boxes in resampled pixels. A normal image has none."""

    image: DetectorImage
    boxes: np.ndarray
    is_dbt: bool


def build_training_image(
    stack: Stack, slice_index: int, lesions: Sequence[Lesion], longer_side_px: int
) -> TrainingImage:
    """One slice as the detector reads it, with `lesions`, which are in stored pixels."""
    image = build_detector_image(SliceImage.from_stack(stack, slice_index).displayed, longer_side_px)
    corners = [orient_lesion(stack, lesion).corners[[0, 2], ::-1] for lesion in lesions]
    return TrainingImage(
        image, np.reshape(corners, (-1, 4)) * image.scale, stack.info.image_type != "mammogram"
    )


def sample_crop(
    source: TrainingImage, size_px: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A (size, size) crop at a random position, rotation, mirror and scale, and its (lesions, 4) boxes."""
    centers = (source.boxes[:, :2] + source.boxes[:, 2:]) / 2
    if len(centers) and rng.random() < _LESION_CROP_FRACTION:
        center = rng.choice(centers) + rng.uniform(-0.3, 0.3, 2) * size_px
    else:
        mask = source.image.breast_mask
        index = rng.choice(np.flatnonzero(mask)) if mask.any() else rng.integers(mask.size)
        center = np.array(np.unravel_index(index, mask.shape))[::-1]
    angle = rng.uniform(0, 2 * math.pi)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    scales = np.exp(rng.uniform(*np.log(_SCALE_RANGE)) + rng.uniform(-0.1, 0.1, 2)) * [rng.choice([-1, 1]), 1]
    to_crop = rotation * scales
    crop = _warp_image(source.image.pixels, np.linalg.inv(to_crop), center, size_px)
    if rng.random() < _NON_BREAST_FRACTION:
        return _generate_non_breast_crop(crop, rng), torch.zeros(0, 4)
    # A lesion is taken to be the ellipse inside its box, so that rotation does not enlarge the box.
    radii = (source.boxes[:, 2:] - source.boxes[:, :2]) / 2
    radii = np.sqrt(radii**2 @ (to_crop**2).T)
    centers = (centers - center) @ to_crop.T + size_px / 2
    boxes = torch.from_numpy(np.hstack([centers - radii, centers + radii])).float()
    return _vary_appearance(crop, rng), boxes


def _warp_image(pixels: np.ndarray, to_source: np.ndarray, center: np.ndarray, size_px: int) -> torch.Tensor:
    extent = np.array(pixels.shape[::-1])
    matrix = np.column_stack([to_source * size_px / extent[:, None], 2 * center / extent - 1])
    grid = functional.affine_grid(
        torch.from_numpy(matrix).float()[None], [1, 1, size_px, size_px], align_corners=False
    )
    image = torch.from_numpy(pixels).float()[None, None]
    return functional.grid_sample(image - AIR_VALUE, grid, align_corners=False)[0, 0] + AIR_VALUE


def _resize_image(image: torch.Tensor, size_px: int) -> torch.Tensor:
    return functional.interpolate(image[None, None], (size_px, size_px), mode="bicubic", antialias=True)[0, 0]


def _generate_noise(cell_count: int, size_px: int, rng: np.random.Generator) -> torch.Tensor:
    return _resize_image(torch.from_numpy(rng.standard_normal((cell_count,) * 2, np.float32)), size_px)


def _vary_appearance(crop: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Vary what scanners and their processing vary: tone curve, local contrast, sharpness and noise."""
    size_px = len(crop)
    unit = ((crop + MAX_VALUE) / (2 * MAX_VALUE)).clamp(0, 1)
    exponent = math.exp(rng.uniform(-0.5, 0.5))
    crop = (unit**exponent - 0.5**exponent) * (2 * MAX_VALUE) / (exponent * 0.5 ** (exponent - 1))
    for reduction, strength_range in ((12, (-0.2, 0.6)), (2, (-0.8, 0.8))):
        blurred = _resize_image(_resize_image(crop, size_px // reduction), size_px)
        crop = crop + rng.uniform(*strength_range) * (crop - blurred)
    crop = crop * math.exp(rng.uniform(-0.3, 0.3)) + rng.uniform(-0.4, 0.4)
    noise = torch.from_numpy(rng.standard_normal(crop.shape, np.float32))
    return (crop + 0.15 * rng.random() ** 2 * noise).clamp(-MAX_VALUE, MAX_VALUE)


def _generate_non_breast_crop(crop: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """An inverted crop, smoothed noise, or discs on a smooth background. None of them holds a lesion."""
    size_px, variant = len(crop), rng.integers(3)
    if variant == 0:
        return _vary_appearance(torch.where(crop == AIR_VALUE, crop, -crop), rng)
    image = _generate_noise(int(math.exp(rng.uniform(math.log(3), math.log(size_px / 2)))), size_px, rng)
    if variant == 1:
        return image * rng.uniform(0.8, 1.4)
    image = image * rng.uniform(0, 0.3) + rng.uniform(-MAX_VALUE, 0)
    coordinates = torch.arange(size_px)
    for x, y, radius in rng.uniform([0, 0, 0.04], [1, 1, 0.35], (rng.integers(1, 4), 3)) * size_px:
        distance = torch.hypot(coordinates - x, coordinates[:, None] - y)
        image += rng.uniform(1.5, 5) * torch.sigmoid((radius - distance) / rng.uniform(0.3, 4))
    return image.clamp(-MAX_VALUE, MAX_VALUE)
