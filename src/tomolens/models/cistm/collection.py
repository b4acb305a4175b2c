"""Building CISTM's input, a collection of slices, from a lesion in a stack."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tomolens.core.lesion import Lesion, Outline
from tomolens.core.stack import Stack
from tomolens.imaging.crops import MAX_Z_SCORE, compute_tissue_statistics, resample_region
from tomolens.imaging.display_orientation import orient_lesion, orient_stack
from tomolens.imaging.outlines import find_mask_bounds
from tomolens.imaging.segmentation import segment_box
from tomolens.imaging.slice_image import SliceImage
from tomolens.models.cistm.modes import pad_to_canvas
from tomolens.models.cistm.settings import CistmSettings

STEPS_PER_DEVIATION = 2048
_TISSUE_CONTEXT = 1.8


@dataclass(frozen=True, eq=False)
class Collection:
    """CISTM's input for one lesion.

    Attributes
    ----------
    pixels
        Int16 (slices, height, width) in display orientation, no larger than the canvas and not padded to it.
        One standard deviation of the surrounding tissue is `STEPS_PER_DEVIATION`; the background is zero.
    notes
        Limitations of a score of this collection, as sentences for the user.
    """

    pixels: np.ndarray
    notes: tuple[str, ...] = ()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pixels, dtype, copy=copy)


def build_collection(
    stack: Stack, lesion: Lesion, settings: CistmSettings, partner: tuple[Stack, Lesion] | None = None
) -> Collection:
    """Extract the slices around `lesion`, masked, resampled and normalized according to `settings`.

    `partner` is the same lesion in another view, and is used only with `settings.paired_views`. The CC view
    comes first. Without a partner, the single view is repeated.
    """
    collection = _build_view_collection(stack, lesion, settings)
    if not settings.paired_views:
        return collection
    if partner is None:
        note = "CISTM was trained on two views. This lesion has no linked view, so its one view is repeated."
        return Collection(np.concatenate([collection.pixels] * 2), (*collection.notes, note))
    views = sorted(
        [(stack, collection), (partner[0], _build_view_collection(*partner, settings))],
        key=lambda pair: _get_view_sort_key(pair[0]),
    )
    view_pixels = [view.pixels for _, view in views]
    shape = np.max([pixels.shape[1:] for pixels in view_pixels], axis=0).tolist()
    notes = dict.fromkeys(note for _, view in views for note in view.notes)
    return Collection(np.concatenate([pad_to_canvas(pixels, shape) for pixels in view_pixels]), tuple(notes))


def _get_view_sort_key(stack: Stack) -> tuple[bool, str]:
    """CC sorts first, and two views of one projection sort independently of which one is scored."""
    return "cc" not in (stack.info.projection or ""), stack.fingerprint


def _build_view_collection(stack: Stack, lesion: Lesion, settings: CistmSettings) -> Collection:
    stack, lesion = orient_stack(stack), orient_lesion(stack, lesion.clip_to_shape(stack.shape))
    outline = lesion.outline if settings.outline else None
    if settings.outline and (outline is None or not outline.mask.any()):
        outline = segment_box(stack, lesion)
    middle, box = (lesion.slice, lesion) if outline is None else _compute_outline_box(outline, stack)
    shape, notes = _compute_output_shape(stack, box, settings)
    if settings.outline and outline is None:
        notes.append("The lesion could not be outlined, so CISTM used its unmasked box.")
    if settings.slices == 1 < len(stack):
        notes.append("CISTM was trained on single slices, so it used one slice of this volume.")
    if len(stack) == 1 < settings.slices:
        notes.append(f"This image has one slice, so CISTM's other {settings.slices - 1} slices are empty.")

    top, left = math.floor(box.y), math.floor(box.x)
    rows, columns = slice(top, math.ceil(box.y + box.height)), slice(left, math.ceil(box.x + box.width))
    region = (box.y - top, box.x - left, box.height, box.width)
    mean, deviation = _measure_surrounding_tissue(SliceImage.from_stack(stack, lesion.slice), lesion)
    pixels = np.zeros((settings.slices, *shape), np.int16)
    first = middle - settings.slices // 2
    masks = {
        index: np.ones((), bool) if outline is None else _get_slice_mask(outline, index, rows, columns)
        for index in range(max(first, 0), min(first + settings.slices, len(stack)))
    }
    slice_indices = [index for index, mask in masks.items() if mask.any()]
    for index, frame in zip(slice_indices, stack.iter_frames(slice_indices), strict=True):
        windowed = stack.get_greyscale(index).render(frame[rows, columns])
        values = np.clip((windowed - mean) / deviation, -MAX_Z_SCORE, MAX_Z_SCORE)
        if settings.outline:  # offset from the zero background, so that a faint lesion keeps its shape
            values += MAX_Z_SCORE
        pixels[index - first] = np.rint(
            resample_region(values * masks[index], region, shape) * STEPS_PER_DEVIATION
        )
    return Collection(pixels, tuple(notes))


def _compute_outline_box(outline: Outline, stack: Stack) -> tuple[int, Lesion]:
    """Return the outline's middle slice and its bounding box over all slices."""
    bounds = find_mask_bounds(outline.mask)
    assert bounds
    _, rows, columns = bounds
    slices = np.flatnonzero(outline.mask.any(axis=(1, 2)))
    middle = outline.first_slice + int(slices[len(slices) // 2])
    corners = np.add([[rows.start, columns.start], [rows.stop, columns.stop]], (outline.top, outline.left))
    return middle, Lesion.from_points(middle, corners).clip_to_shape(stack.shape)


def _get_slice_mask(outline: Outline, index: int, rows: slice, columns: slice) -> np.ndarray:
    if not 0 <= index - outline.first_slice < len(outline.mask):
        return np.zeros((), bool)
    return outline.mask[
        index - outline.first_slice,
        rows.start - outline.top : rows.stop - outline.top,
        columns.start - outline.left : columns.stop - outline.left,
    ]


def _compute_output_shape(
    stack: Stack, box: Lesion, settings: CistmSettings
) -> tuple[tuple[int, int], list[str]]:
    """Return the box's size in the collection's square pixels, and notes on any deviation from `settings`."""
    notes = []
    spacing = stack.get_pixel_spacing(box.slice)
    size = np.array([box.height * stack.info.pixel_aspect, box.width])
    if settings.spacing_mm and spacing:
        size = np.array([box.height * spacing.row_mm, box.width * spacing.column_mm]) / settings.spacing_mm
    elif settings.spacing_mm and not settings.fill_canvas:
        notes.append(f"The spacing is unknown, so CISTM did not resample to {settings.spacing_mm:g} mm.")
    scale = float(np.min(settings.canvas / size))
    if scale < 1 and not settings.fill_canvas:
        notes.append("The lesion is larger than CISTM's canvas, so it was scaled down to fit.")
    rows, columns = np.maximum(np.rint(size * (scale if settings.fill_canvas else min(scale, 1))), 1)
    return (int(rows), int(columns)), notes


def _measure_surrounding_tissue(slice_image: SliceImage, lesion: Lesion) -> tuple[float, float]:
    """Return the mean and standard deviation of the tissue in and around the box."""
    spans = []
    for first, length, side in zip(
        (lesion.y, lesion.x), (lesion.height, lesion.width), slice_image.shape, strict=True
    ):
        margin = length * (_TISSUE_CONTEXT - 1) / 2
        spans.append(slice(max(math.floor(first - margin), 0), min(math.ceil(first + length + margin), side)))
    breast_mask = slice_image.sample_breast_mask(*(np.arange(span.start, span.stop) + 0.5 for span in spans))
    return compute_tissue_statistics(slice_image.read_region(*spans), breast_mask)
