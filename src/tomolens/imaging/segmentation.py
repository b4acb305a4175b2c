"""Mass segmentation: Chan-Vese on one slice, propagated to adjacent slices by shape and position.

Contours evolve on a fixed-size grid over the lesion, so the cost does not depend on the size of the mass.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from tomolens.core.errors import ImageError
from tomolens.core.lesion import Lesion, Outline
from tomolens.core.stack import Stack
from tomolens.imaging.crops import resample_region
from tomolens.imaging.outlines import (
    MAX_PROPAGATION_SLICES,
    compute_slice_box,
    find_mask_bounds,
    trim_outline,
)
from tomolens.imaging.slice_image import SliceImage

_CELL_COUNT = 64
_CONTEXT = 2.0  # the grid size divided by the box size
_MAX_ITERATIONS = 30
_SMOOTHING_CELLS = 1.0
_LENGTH_WEIGHT = 1.0
_ELLIPSE_PRIOR_WEIGHT = 0.5
_NEIGHBOUR_PRIOR_WEIGHT = 2.0
_INITIAL_RADIUS = 0.8
_BAND_CELLS = 8
_MIN_SEPARATION = 1.5  # of the two means, in pooled standard deviations
_MIN_REGION_CELLS = 30
_MIN_DICE = 0.6  # with the contour on the previous slice
_MIN_CONTRAST_RATIO = 0.5


@dataclass(frozen=True)
class SamplingGrid:
    """A square grid with `cell_count` cells per side, over a fractional region in stored pixels."""

    top: float
    left: float
    height: float
    width: float
    cell_count: int

    @classmethod
    def from_box(cls, box: Lesion, context: float, cell_count: int) -> Self:
        height, width = box.height * context, box.width * context
        top, left = box.y + (box.height - height) / 2, box.x + (box.width - width) / 2
        return cls(top, left, height, width, cell_count)

    def sample(self, pixels: np.ndarray | SliceImage) -> np.ndarray:
        return resample_region(pixels, (self.top, self.left, self.height, self.width), (self.cell_count,) * 2)

    def sample_breast_mask(self, slice_image: SliceImage) -> np.ndarray:
        sample_offsets = (np.arange(self.cell_count) + 0.5) / self.cell_count
        return slice_image.sample_breast_mask(
            self.top + sample_offsets * self.height, self.left + sample_offsets * self.width
        )


@dataclass(frozen=True)
class _Contour:
    """`level_set` is positive inside. `contrast` is the inner mean minus the mean of the surrounding band."""

    level_set: np.ndarray
    contrast: float

    @property
    def inside(self) -> np.ndarray:
        return self.level_set > 0


def segment_box(
    stack: Stack, lesion: Lesion, max_slice_offset: int = MAX_PROPAGATION_SLICES
) -> Outline | None:
    """Return the outline of the mass in the box, or None if no region contrasts with its surroundings."""
    box = lesion.clip_to_shape(stack.shape)
    return segment_mass(stack, SliceImage.from_stack(stack, box.slice), box, max_slice_offset, max_growth=1.0)


def segment_mass(
    stack: Stack, slice_image: SliceImage, box: Lesion, max_slice_offset: int, max_growth: float
) -> Outline | None:
    """Evolve an outline from the ellipse in `box`, up to `max_growth` times the box size.

    The outline is propagated by at most `max_slice_offset` slices in each direction.
    """
    grid = SamplingGrid.from_box(box, _CONTEXT, _CELL_COUNT)
    tissue = grid.sample_breast_mask(slice_image)
    offsets = np.abs((np.arange(_CELL_COUNT) + 0.5) * 2 / _CELL_COUNT - 1) * _CONTEXT  # 1 at the box's edge
    allowed = tissue & (np.maximum.outer(offsets, offsets) < max_growth)
    ellipse = np.hypot.outer(offsets, offsets) < _INITIAL_RADIUS
    seed_contour = _fit_chan_vese(grid.sample(slice_image), tissue, allowed, ellipse, _ELLIPSE_PRIOR_WEIGHT)
    if seed_contour is None:
        return None

    def propagate_contour(step: int) -> dict[int, _Contour]:
        propagated, previous = {}, seed_contour
        for index in range(box.slice + step, box.slice + step * (max_slice_offset + 1), step):
            values = _sample_slice(stack, index, grid)
            if values is None:
                break
            contour = _fit_chan_vese(values, tissue, allowed, previous.inside, _NEIGHBOUR_PRIOR_WEIGHT)
            if contour is None or not _is_continuation(contour, previous, seed_contour):
                break
            propagated[index] = previous = contour
        return propagated

    contours = propagate_contour(-1) | {box.slice: seed_contour} | propagate_contour(1)
    outline = _rasterize_contours(contours, grid, stack.shape)
    return outline if outline and compute_slice_box(outline, box.slice) else None


def _fit_chan_vese(
    values: np.ndarray, tissue: np.ndarray, allowed: np.ndarray, prior: np.ndarray, prior_weight: float
) -> _Contour | None:
    """Minimize the Chan-Vese energy plus the distance from the contour `prior`, by threshold dynamics.

    The outer mean is taken over a band of tissue around the contour, because air and distant glandular
    tissue are uninformative.
    """
    inside = prior & allowed
    signed_distance = ndimage.distance_transform_edt(prior) - ndimage.distance_transform_edt(~prior)
    prior_term = prior_weight * signed_distance / math.sqrt(prior.sum() / math.pi)
    values = _subtract_background_plane(values, tissue & ~prior)
    for _ in range(_MAX_ITERATIONS):
        band = ndimage.maximum_filter(inside, 2 * _BAND_CELLS + 1) & tissue & ~inside
        if min(inside.sum(), band.sum()) < _MIN_REGION_CELLS:
            return None
        inner_values, outer_values = values[inside], values[band]
        contrast = float(inner_values.mean() - outer_values.mean())
        if contrast <= 1e-4:
            return None
        data_term = np.clip((values - outer_values.mean()) / contrast - 0.5, -1, 1)
        force = np.where(allowed, data_term + prior_term, -1) + _LENGTH_WEIGHT * (inside - 0.5)
        level_set = ndimage.gaussian_filter(force, _SMOOTHING_CELLS)
        previous, inside = inside, _select_component((level_set > 0) & allowed, prior)
        if np.array_equal(previous, inside):
            break
    if not inside.any() or contrast < _MIN_SEPARATION * math.sqrt(
        (inner_values.var() + outer_values.var()) / 2
    ):
        return None
    return _Contour(ndimage.gaussian_filter(inside - np.float32(0.5), 0.7), contrast)


def _subtract_background_plane(values: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Remove the background gradient, which is steep near the skin and the pectoral muscle."""
    rows, columns = np.indices(values.shape)
    plane = np.stack([rows, columns, np.ones_like(rows)], axis=-1)
    return values - plane @ np.linalg.lstsq(plane[background], values[background])[0]


def _select_component(mask: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the connected component of `mask` that overlaps `prior` most, with its holes filled."""
    labels, _ = ndimage.label(mask)
    overlaps = np.bincount(labels[prior & mask])
    return ndimage.binary_fill_holes(labels == overlaps.argmax()) if overlaps.size else np.zeros_like(mask)


def _is_continuation(contour: _Contour, previous: _Contour, seed_contour: _Contour) -> bool:
    """Test contrast and shape, because a mass leaves an out-of-plane artefact on every slice."""
    return (
        _compute_dice(contour.inside, previous.inside) >= _MIN_DICE
        and _compute_dice(contour.inside, seed_contour.inside) >= _MIN_DICE / 2
        and contour.contrast >= _MIN_CONTRAST_RATIO * seed_contour.contrast
    )


def _compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def _sample_slice(stack: Stack, index: int, grid: SamplingGrid) -> np.ndarray | None:
    if not 0 <= index < len(stack):
        return None
    try:
        return grid.sample(SliceImage.from_stack(stack, index))
    except ImageError:  # a damaged slice ends the propagation, and the outline so far remains usable
        return None


def _rasterize_contours(
    contours: dict[int, _Contour], grid: SamplingGrid, shape: tuple[int, int, int]
) -> Outline | None:
    """Convert the contours of consecutive slices to an outline in stored pixels."""
    level_sets = [contours[index].level_set for index in sorted(contours)]
    if (bounds := find_mask_bounds(np.max(level_sets, axis=0) > 0)) is None:
        return None
    cell_height, cell_width = grid.height / grid.cell_count, grid.width / grid.cell_count
    top, height = _convert_cells_to_pixels(bounds[0], grid.top, cell_height, shape[1])
    left, width = _convert_cells_to_pixels(bounds[1], grid.left, cell_width, shape[2])
    if min(height, width) <= 0:
        return None
    origin = (top - grid.top) / cell_height, (left - grid.left) / cell_width
    region = (*origin, height / cell_height, width / cell_width)
    mask = np.stack([resample_region(level_set, region, (height, width)) > 0 for level_set in level_sets])
    return trim_outline(Outline(min(contours), top, left, mask))


def _convert_cells_to_pixels(cells: slice, origin: float, cell_size: float, side_px: int) -> tuple[int, int]:
    """Return the first index and the number of the image pixels that `cells` cover along one axis."""
    start = origin + cells.start * cell_size
    first_index = max(math.floor(start), 0)
    return first_index, min(math.ceil(start + (cells.stop - cells.start) * cell_size), side_px) - first_index
