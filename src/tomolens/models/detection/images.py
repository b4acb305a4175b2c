"""The detector's input: a slice at a fixed resolution, with square pixels and equalized local contrast."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from tomolens.imaging.slice_image import SliceImage

MAX_VALUE = 4.0
AIR_VALUE = -2.5
_BACKGROUND_GRID_STEP_PX = 8
_BACKGROUND_SIGMA_FRACTION = 0.05
_BACKGROUND_REMOVAL_FRACTION = 0.85  # the remainder keeps the inside of a large mass bright


@dataclass(frozen=True)
class DetectorImage:
    """A resampled slice.

    Attributes
    ----------
    pixels
        Float16 (rows, columns), in units of the tissue's local contrast.
    breast_mask
        Boolean (rows, columns).
    scale
        Resampled pixels per source pixel along (x, y, x, y), so that it multiplies a corner box.
    """

    pixels: np.ndarray
    breast_mask: np.ndarray
    scale: np.ndarray


def build_detector_image(image: SliceImage, longer_side_px: int) -> DetectorImage:
    row_count, column_count = image.shape
    extent = np.array([row_count * image.pixel_aspect, column_count])
    height, width = np.maximum(np.rint(extent * longer_side_px / extent.max()), 1).astype(int).tolist()
    breast_mask = image.sample_breast_mask(
        (np.arange(height) + 0.5) * row_count / height, (np.arange(width) + 0.5) * column_count / width
    )
    pixels = _equalize_contrast(_resize_image(image.pixels, (height, width)), breast_mask)
    return DetectorImage(
        pixels.astype(np.float16), breast_mask, np.tile([width / column_count, height / row_count], 2)
    )


def _resize_image(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _equalize_contrast(pixels: np.ndarray, breast_mask: np.ndarray) -> np.ndarray:
    """Remove the thickness gradient, which dominates a film's contrast and is absent from DBT."""
    if not breast_mask.any():
        return np.full(pixels.shape, AIR_VALUE)
    weights = breast_mask.astype(np.float32)
    grid_shape = tuple(-(-side // _BACKGROUND_GRID_STEP_PX) for side in pixels.shape)
    blurred_tissue, blurred_weights = (
        ndimage.gaussian_filter(_resize_image(part, grid_shape), _BACKGROUND_SIGMA_FRACTION * max(grid_shape))
        for part in (pixels * weights, weights)
    )
    background = _resize_image(blurred_tissue / np.maximum(blurred_weights, 1e-6), pixels.shape)
    detail = pixels - _BACKGROUND_REMOVAL_FRACTION * background
    # The darker half includes the falloff at a film's skin line, so only the brighter half sets the scale.
    median, upper = np.percentile(detail[breast_mask], [50, 84])
    compressed = 2 * np.arcsinh((detail - median) / (2 * max(upper - median, 1e-4)))
    opacity = np.minimum(2 * ndimage.uniform_filter(weights, 7), 1)
    return opacity * compressed.clip(-MAX_VALUE, MAX_VALUE) + (1 - opacity) * AIR_VALUE
