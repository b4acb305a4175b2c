"""The lesion crop that training, inference and thumbnails share."""

import math
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.imaging.redaction import redact_annotations
from tomolens.imaging.slice_image import SliceImage

MAX_Z_SCORE = 4.0


class CropSettings(BaseModel):
    """The crop geometry. It is saved with a model, so that inference uses the same crop as training."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size_px: int = Field(160, ge=32, le=1024, description="The side of the input crop, in pixels.")
    context: float = Field(1.8, ge=1, le=8, description="The crop's extent, as a multiple of the box size.")
    shape: Literal["square", "box"] = Field(
        "square", description="'box' stretches the box to a square; 'square' keeps its aspect ratio."
    )


def extract_lesion_crop(
    slice_image: SliceImage, lesion: Lesion, settings: CropSettings, margin: float = 1
) -> np.ndarray:
    """Return a square float32 crop in display orientation, as z-scores of its tissue.

    The standardization makes the crop independent of gain and offset. `lesion` is in the coordinates of
    `slice_image`. The side is `settings.size_px` times `margin`: a `margin` above 1 adds a border for
    augmentation without changing the centre.
    """
    slice_image, lesion = slice_image.displayed, slice_image.orient_lesion(lesion)
    size, border = settings.size_px, round(settings.size_px * (margin - 1) / 2)
    top, left, height, width = compute_crop_region(lesion, settings, slice_image.pixel_aspect)
    border_fraction = border / size
    region = (
        top - border_fraction * height,
        left - border_fraction * width,
        height * (1 + 2 * border_fraction),
        width * (1 + 2 * border_fraction),
    )
    crop = resample_region(slice_image, region, (size + 2 * border,) * 2)
    centre, sample_offsets = (
        crop[border : border + size, border : border + size],
        (np.arange(size) + 0.5) / size,
    )
    breast_mask = slice_image.sample_breast_mask(top + sample_offsets * height, left + sample_offsets * width)
    mean, deviation = compute_tissue_statistics(centre, breast_mask)
    return np.clip((crop - mean) / deviation, -MAX_Z_SCORE, MAX_Z_SCORE)


def compute_tissue_statistics(pixels: np.ndarray, breast_mask: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation within `breast_mask`, or of all `pixels` if it is empty."""
    tissue = pixels[breast_mask] if breast_mask.any() else pixels
    return float(tissue.mean()), max(float(tissue.std()), 1e-4)


def render_thumbnail(stack: Stack, lesion: Lesion, settings: CropSettings | None = None) -> np.ndarray:
    """Return the lesion's crop as uint8, in display orientation. This decodes the slice."""
    stack = redact_annotations(stack)
    slice_image = SliceImage.from_stack(stack, lesion.slice)
    crop = extract_lesion_crop(slice_image, lesion.clip_to_shape(stack.shape), settings or CropSettings())
    return convert_crop_to_uint8(crop)


def convert_crop_to_uint8(crop: np.ndarray) -> np.ndarray:
    return np.clip((crop + 2.5) * (255 / 6), 0, 255).astype(np.uint8)


def resample_region(
    pixels: np.ndarray | SliceImage, region: tuple[float, float, float, float], shape: tuple[int, int]
) -> np.ndarray:
    """Resize the fractional `region` (top, left, height, width) of float32 `pixels` to `shape`.

    Pixels outside the image take the minimum value of the part of `region` that is inside it.
    """
    top, left, height, width = region
    first_row, first_column = math.floor(top), math.floor(left)
    last_row, last_column = math.ceil(top + height), math.ceil(left + width)
    slice_image = pixels if isinstance(pixels, SliceImage) else SliceImage(pixels)
    rows, columns = slice_image.shape
    visible_pixels = slice_image.read_region(
        slice(max(first_row, 0), last_row), slice(max(first_column, 0), last_column)
    )
    padding = [
        (max(-first_row, 0), max(last_row - rows, 0)),
        (max(-first_column, 0), max(last_column - columns, 0)),
    ]
    padded = Image.fromarray(np.pad(visible_pixels, padding, constant_values=visible_pixels.min()))
    x, y = left - first_column, top - first_row
    box = (x, y, min(x + width, padded.width), min(y + height, padded.height))
    return np.asarray(padded.resize(shape[::-1], Image.Resampling.BILINEAR, box))


def compute_crop_region(
    lesion: Lesion, settings: CropSettings, pixel_aspect: float
) -> tuple[float, float, float, float]:
    """Return the crop's (top, left, height, width) in pixels, which may extend beyond the image."""
    width, height = lesion.width * settings.context, lesion.height * settings.context
    if settings.shape == "square":  # square in physical units, for any pixel aspect
        width = max(width, height * pixel_aspect)
        height = width / pixel_aspect
    return lesion.y + (lesion.height - height) / 2, lesion.x + (lesion.width - width) / 2, height, width
