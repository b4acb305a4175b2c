"""Estimation of the centre and size of the mass at a clicked point, to initialize its segmentation."""

import math

import numpy as np
from scipy import ndimage

from tomolens.core.lesion import Lesion
from tomolens.imaging.segmentation import SamplingGrid
from tomolens.imaging.slice_image import SliceImage

# The weights come from the tuning half of benchmarks/outline_overlap.py.
# Sizes are fractions of the image's side, because many files give no spacing.
_TYPICAL_SIDE = 0.08
_CANDIDATE_SIDES = np.geomspace(0.02, 0.4, 18)
_SIDE_WEIGHT = 0.5
_OFFSET_WEIGHT = 0.5
_UNEVENNESS_WEIGHT = 0.5

_RADIUS_CELLS = 8
_CELL_COUNT = 41
_INNER_RADIUS, _OUTER_RADIUS, _BLUR_SIGMA = 0.7, 1.3, 0.2  # relative to the disc radius
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_DIRECTIONS = np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])
_OFFSETS = np.argwhere(np.hypot.outer(np.arange(-6, 7), np.arange(-6, 7)) <= 6).T - 6


def build_square_box(
    slice_image: SliceImage, slice_index: int, row: float, column: float, side_fraction: float = _TYPICAL_SIDE
) -> Lesion:
    """Return a physically square box centred on a point, by default of the size of a typical mass."""
    width = side_fraction * math.sqrt(math.prod(slice_image.shape) * slice_image.pixel_aspect)
    height = width / slice_image.pixel_aspect
    return Lesion(slice_index, column - width / 2, row - height / 2, width, height)


def locate_mass(slice_image: SliceImage, slice_index: int, row: float, column: float) -> Lesion:
    """Return the box of the disc near (`row`, `column`) with the most uniform intensity drop at its edge."""
    best = (-math.inf, 0.0, 0.0, _TYPICAL_SIDE)
    for side_fraction in _CANDIDATE_SIDES.tolist():
        box = build_square_box(slice_image, slice_index, row, column, side_fraction)
        grid = SamplingGrid.from_box(box, _CELL_COUNT / (2 * _RADIUS_CELLS), _CELL_COUNT)
        scores = _score_edges(grid.sample(slice_image.pixels), grid.sample_breast_mask(slice_image))
        scores -= _OFFSET_WEIGHT * (_OFFSETS**2).sum(axis=0) / _RADIUS_CELLS**2
        scores -= _SIDE_WEIGHT * math.log(side_fraction / _TYPICAL_SIDE) ** 2
        row_offset, column_offset = (_OFFSETS[:, scores.argmax()] / _CELL_COUNT).tolist()
        best = max(best, (scores.max(), row_offset * grid.height, column_offset * grid.width, side_fraction))
    _, row_offset, column_offset, side_fraction = best
    return build_square_box(slice_image, slice_index, row + row_offset, column + column_offset, side_fraction)


def _score_edges(values: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Score the intensity drop of a disc at each offset, in standard deviations of the grid's tissue."""
    if not tissue.any():
        return np.zeros(_OFFSETS.shape[1])
    # Air takes the nearest tissue's value, or the skin line would be the strongest edge in the image.
    nearest = ndimage.distance_transform_edt(~tissue, return_distances=False, return_indices=True)
    smoothed = ndimage.gaussian_filter(values[tuple(nearest)], _BLUR_SIGMA * _RADIUS_CELLS)
    inner, outer = (
        ndimage.map_coordinates(
            smoothed,
            _CELL_COUNT // 2 + _OFFSETS[:, :, None] + radius * _RADIUS_CELLS * _DIRECTIONS[:, None],
            order=1,
            mode="nearest",
        )
        for radius in (_INNER_RADIUS, _OUTER_RADIUS)
    )
    intensity_drop = (inner - outer) / (values[tissue].std() + 1e-3)
    return intensity_drop.mean(axis=1) - _UNEVENNESS_WEIGHT * intensity_drop.std(axis=1)
