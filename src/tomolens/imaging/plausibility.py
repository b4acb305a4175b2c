"""A model-free check that a slice resembles a breast X-ray. It detects gross mismatches only."""

import numpy as np
from PIL import Image
from scipy import ndimage

from tomolens.imaging.slice_image import SliceImage

_ANALYSIS_SIDE_PX = 256
_MAX_SAMPLED_SIDE_PX = 1024
_SIGMAS_PX = (1, 2, 4, 8, 16, 32)
_BRIGHT_LEVEL, _FLAT_AMPLITUDE = 0.85, 0.002  # fractions of the slice's contrast
_MAX_BRIGHT_FLAT_FRACTION = 0.2
_MIN_TISSUE_FRACTION_WITHOUT_AIR = 0.85
# Bounds on log2 ratios of band-pass amplitudes. Breast tissue has detail at every scale.
_MAX_FINE_LOG_RATIO, _MIN_COARSE_LOG_RATIO = 0.3, -0.2


def find_implausibility(slice_image: SliceImage) -> str:
    """Return a phrase that says why `slice_image` is unlike a breast X-ray, or "" if it is plausible."""
    pixels = _read_downsampled(slice_image)
    levels = np.stack([pixels, *(ndimage.gaussian_filter(pixels, sigma) for sigma in _SIGMAS_PX)])
    bands = np.abs(np.diff(levels, axis=0))
    low, high = np.percentile(pixels, [2, 98])
    is_bright = pixels > low + _BRIGHT_LEVEL * (high - low)
    is_flat = bands[0] + bands[1] < _FLAT_AMPLITUDE * (high - low)
    if (is_bright & is_flat).mean() > _MAX_BRIGHT_FLAT_FRACTION:
        return "a large area is uniformly bright, as in an inverted image"
    # A skin line against air would dominate the bands, so only an image without air is tested for texture.
    if slice_image.coarse_breast_mask.mean() < _MIN_TISSUE_FRACTION_WITHOUT_AIR:
        return ""
    amplitudes = np.log2(np.median(bands, axis=(1, 2)) + 1e-6)
    if (
        amplitudes[1] - amplitudes[0] > _MAX_FINE_LOG_RATIO
        or amplitudes[5] - amplitudes[3] < _MIN_COARSE_LOG_RATIO
    ):
        return "it has neither the outline of a breast nor the texture of breast tissue"
    return ""


def _read_downsampled(slice_image: SliceImage) -> np.ndarray:
    step = slice(None, None, max(1, max(slice_image.shape) // _MAX_SAMPLED_SIDE_PX))
    pixels = np.ascontiguousarray(slice_image.read_region(step, step), np.float32)
    scale = max(1.0, max(pixels.shape) / _ANALYSIS_SIDE_PX)
    rows, columns = (max(1, round(side / scale)) for side in pixels.shape)
    return np.asarray(Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BOX))
