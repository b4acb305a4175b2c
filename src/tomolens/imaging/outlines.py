"""Geometric operations on lesion outlines."""

from dataclasses import replace

import numpy as np

from tomolens.core.lesion import Lesion, Outline

MAX_PROPAGATION_SLICES = 10
"""The number of slices that an outline is propagated in each direction. CISTM reads twenty slices."""


def find_mask_bounds(mask: np.ndarray) -> tuple[slice, ...] | None:
    """Return the bounding box of a boolean `mask` as one slice per axis, or None if the mask is empty."""
    # On a large mask, reductions are much faster than `scipy.ndimage.find_objects`.
    all_axes = set(range(mask.ndim))
    indices = [np.flatnonzero(mask.any(axis=tuple(all_axes - {axis}))) for axis in range(mask.ndim)]
    return tuple(slice(int(index[0]), int(index[-1]) + 1) for index in indices) if indices[0].size else None


def get_outline_extent(outline: Outline) -> tuple[slice, ...]:
    """Return the (slices, rows, columns) index of the outline's mask in its stack."""
    origin = outline.first_slice, outline.top, outline.left
    return tuple(slice(start, start + size) for start, size in zip(origin, outline.mask.shape, strict=True))


def trim_outline(outline: Outline) -> Outline | None:
    """Crop the outline to its bounding box. Return None if it is empty."""
    if (bounds := find_mask_bounds(outline.mask)) is None:
        return None
    slices, rows, columns = bounds
    origin = outline.first_slice + slices.start, outline.top + rows.start, outline.left + columns.start
    return Outline(*origin, outline.mask[bounds].copy())


def compute_slice_box(outline: Outline, slice_index: int) -> Lesion | None:
    """Return a lesion with the outline's bounding box on one slice, or None if it is empty there."""
    mask_index = slice_index - outline.first_slice
    plane = (
        trim_outline(replace(outline, mask=outline.mask[mask_index : mask_index + 1]))
        if mask_index >= 0
        else None
    )
    if plane is None:
        return None
    return Lesion(
        slice_index, plane.left, plane.top, plane.mask.shape[2], plane.mask.shape[1], outline=outline
    )


def find_largest_slice(outline: Outline) -> int:
    """Return the index of the slice with the largest area, or the middle one if several are equal."""
    areas = outline.mask.sum(axis=(1, 2))
    largest_indices = np.flatnonzero(areas == areas.max())
    return outline.first_slice + int(largest_indices[len(largest_indices) // 2])


def rasterize_box(lesion: Lesion) -> Outline:
    """Return the pixels whose centres are in the clipped box of `lesion`, and always at least one."""
    (top, left), _, (bottom, right), _ = np.ceil(lesion.corners - 0.5).astype(int).tolist()
    top, left = (top if bottom > top else int(lesion.y)), (left if right > left else int(lesion.x))
    return Outline(lesion.slice, top, left, np.ones((1, max(bottom - top, 1), max(right - left, 1)), bool))


def combine_outlines(outline: Outline, other: Outline, *, add: bool) -> Outline | None:
    """Return the union of the outlines if `add`, or else their difference. Return None if it is empty."""
    spans = [
        [(axis.start, axis.stop) for axis in get_outline_extent(operand)] for operand in (outline, other)
    ]
    start, stop = np.min(spans, axis=(0, 2)), np.max(spans, axis=(0, 2))
    mask = np.zeros(stop - start, bool)
    for operand, span, value in zip((outline, other), spans, (True, add), strict=True):
        mask[tuple(slice(*limits) for limits in np.subtract(span, start[:, None]))][operand.mask] = value
    return trim_outline(Outline(*start.tolist(), mask))  # type: ignore[call-arg]
