"""Segmentation of the breast from the background of a downsampled slice."""

import numpy as np
from scipy import ndimage

_MIN_CONTRAST = 0.01


def segment_breast(pixels: np.ndarray) -> np.ndarray:
    """Return the boolean breast mask of (rows, columns) `pixels` in [0, 1], without air or markers."""
    air_level, tissue_level = np.percentile(pixels, [2, 99])
    contrast = tissue_level - air_level
    if contrast < _MIN_CONTRAST:
        return np.zeros(pixels.shape, dtype=bool)
    threshold = air_level + 0.04 * contrast
    # Noisy air is distributed around its own median, well above the darkest pixels.
    dark_pixels = pixels[pixels < air_level + 0.12 * contrast]
    if dark_pixels.size > 0.15 * pixels.size:
        low, median = np.percentile(dark_pixels, [16, 50])
        threshold = max(threshold, median + 4 * (median - low))
    # The opening cuts thin connections to a marker or a film's edge. The padding preserves the chest wall.
    foreground = ndimage.binary_opening(np.pad(pixels > threshold, 2, mode="edge"), iterations=2)[2:-2, 2:-2]
    labels, component_count = ndimage.label(foreground)
    if not component_count:
        return foreground
    breast = labels == 1 + np.argmax(np.bincount(labels.ravel())[1:])
    # Fat that the window maps to black is still breast, including where it touches the chest wall.
    return ndimage.binary_fill_holes(breast | (_fill_along_axis(breast, 0) & _fill_along_axis(breast, 1)))


def _fill_along_axis(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return the pixels that have `mask` on both sides along `axis`. The chest wall counts as `mask`."""
    has_mask_before = np.logical_or.accumulate(mask, axis)
    has_mask_after = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    first_coverage, last_coverage = mask.take(0, axis).mean(), mask.take(-1, axis).mean()
    if max(first_coverage, last_coverage) > 0.3:
        return has_mask_after if first_coverage > last_coverage else has_mask_before
    return has_mask_before & has_mask_after
