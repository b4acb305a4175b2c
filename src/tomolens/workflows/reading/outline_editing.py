"""Outlines from a click, a box, a lasso or a mask. Points and masks are in stored orientation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from tomolens.core.errors import LesionError, NoTissueError
from tomolens.core.lesion import Lesion, Outline
from tomolens.core.stack import Stack
from tomolens.imaging.mass_localization import build_square_box, locate_mass
from tomolens.imaging.outlines import (
    MAX_PROPAGATION_SLICES,
    combine_outlines,
    compute_slice_box,
    find_largest_slice,
    get_outline_extent,
    rasterize_box,
)
from tomolens.imaging.segmentation import segment_box, segment_mass
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.files import get_absolute_path
from tomolens.io.formats.masks import read_mask, require_same_shape, write_mask
from tomolens.models.interfaces import LesionDetector

MAX_MASK_LESIONS = 255

_MAX_GROWTH = 1.25  # the size estimated from a click is only an initial value
_BOX_MARGIN = 0.2  # radiologists include some surrounding tissue in a box


def propose_lesion(
    stack: Stack,
    slice_index: int,
    row: float,
    column: float,
    max_slice_offset: int = MAX_PROPAGATION_SLICES,
    *,
    detector: LesionDetector | None = None,
) -> Lesion:
    """Segment the mass at a point, decoding up to `max_slice_offset` slices in each direction.

    If `detector` proposes a box that contains the point, that box is kept and initializes the outline.
    Otherwise the box is derived from the outline. If no outline is found, the lesion is the detector's box or
    a square box, without an outline, for the user to adjust.
    """
    Lesion(slice_index, column, row, 1e-6, 1e-6).clip_to_shape(stack.shape)
    slice_image = SliceImage.from_stack(stack, slice_index)
    if not slice_image.sample_breast_mask(np.array([row]), np.array([column])).all():
        raise NoTissueError(f"Row {row:.0f}, column {column:.0f} lies on air. Select a point on the breast.")
    if detector and not stack.info.refusal_message:
        detected_box = detector.propose_box(stack, slice_index, row, column)
        if detected_box and _contains_point(detected_box, row, column):
            return outline_box(stack, detected_box, max_slice_offset)
    outline = segment_mass(
        stack, slice_image, locate_mass(slice_image, slice_index, row, column), max_slice_offset, _MAX_GROWTH
    )
    box = compute_slice_box(outline, slice_index) if outline else None
    if box:
        margin_x, margin_y = round(_BOX_MARGIN * box.width), round(_BOX_MARGIN * box.height)
        box = Lesion(
            slice_index,
            box.x - margin_x,
            box.y - margin_y,
            box.width + 2 * margin_x,
            box.height + 2 * margin_y,
        )
    if not box or not _contains_point(box, row, column):
        corners = build_square_box(slice_image, slice_index, row, column).corners
        box = Lesion.from_points(slice_index, [np.floor(corners[0]), np.ceil(corners[2])])
        outline = None
    return replace(box, outline=outline).clip_to_shape(stack.shape)


def outline_box(stack: Stack, lesion: Lesion, max_slice_offset: int = MAX_PROPAGATION_SLICES) -> Lesion:
    """Return the same box with the outline of the mass inside it, or without an outline if none is found."""
    return replace(lesion, outline=segment_box(stack, lesion, max_slice_offset))


def edit_outline(stack: Stack, lesion: Lesion, slice_index: int, polygon: ArrayLike, add: bool) -> Lesion:
    """Add the (row, column) `polygon` to one slice of the lesion's outline, or subtract it if not `add`."""
    from skimage.draw import polygon2mask

    points = np.asarray(polygon, dtype=float)
    region = rasterize_box(Lesion.from_points(slice_index, points).clip_to_shape(stack.shape))
    inside = polygon2mask(region.mask.shape[1:], points - (region.top + 0.5, region.left + 0.5))
    polygon_outline = replace(region, mask=inside[np.newaxis])
    # Without an outline, an added polygon becomes the outline, and a subtracted one is cut from the box.
    base_outline = lesion.outline or (
        polygon_outline if add else rasterize_box(lesion.clip_to_shape(stack.shape))
    )
    outline = combine_outlines(base_outline, polygon_outline, add=add)
    if outline is None:
        raise LesionError("The edit would remove the whole outline. Delete the lesion instead.")
    box = compute_slice_box(outline, lesion.slice) or build_lesion_from_outline(outline)
    previous_box = compute_slice_box(lesion.outline, box.slice) if lesion.outline else None
    if previous_box and box.slice == lesion.slice:  # keep the margins, which are part of the model's input
        margins = np.maximum((lesion.corners - previous_box.corners)[::2] * [[-1], [1]], 0) * [[-1], [1]]
        box = Lesion.from_points(box.slice, box.corners[::2] + margins).clip_to_shape(stack.shape)
    return replace(box, subtype=lesion.subtype, outline=outline)


def build_lesion_from_outline(outline: Outline) -> Lesion:
    """Return the lesion whose box is the outline's bounding box on its largest slice."""
    lesion = compute_slice_box(outline, find_largest_slice(outline))
    if lesion is None:
        raise LesionError("The outline is empty.")
    return lesion


def extract_mask_lesions(stack: Stack, mask: ArrayLike) -> list[Lesion]:
    """Return a lesion per label of a (slices, rows, columns) mask, or per component of its only label."""
    labels = np.asarray(mask)
    labels = labels[np.newaxis] if labels.ndim == 2 else labels
    require_same_shape(labels.shape, stack)
    outlines = _extract_label_outlines(labels)
    if len(outlines) == 1:
        component_labels, _ = ndimage.label(outlines[0].mask, np.ones((3, 3, 3)))
        origin = outlines[0].first_slice, outlines[0].top, outlines[0].left
        outlines = _extract_label_outlines(component_labels, origin)
    if not outlines:
        raise LesionError("The mask is empty.")
    return [build_lesion_from_outline(outline) for outline in outlines]


def build_label_mask(stack: Stack, lesions: Sequence[Lesion]) -> np.ndarray:
    """Return uint8 labels from 1, with the stack's shape. A lesion without an outline fills its box."""
    _require_lesion_count_within_limit(len(lesions))
    mask = np.zeros(stack.shape, np.uint8)
    outlines = [lesion.outline or rasterize_box(lesion.clip_to_shape(stack.shape)) for lesion in lesions]
    # Smaller lesions are drawn last, so that an overlapping larger lesion cannot hide them.
    for label, outline in sorted(enumerate(outlines, start=1), key=lambda pair: -int(pair[1].mask.sum())):
        mask[get_outline_extent(outline)][outline.mask] = label
    return mask


def import_mask(stack: Stack, path: str | Path) -> list[Lesion]:
    return extract_mask_lesions(stack, read_mask(get_absolute_path(path), stack))


def export_mask(stack: Stack, lesions: Sequence[Lesion], path: str | Path) -> None:
    write_mask(get_absolute_path(path), build_label_mask(stack, lesions), stack)


def _contains_point(box: Lesion, row: float, column: float) -> bool:
    return 0 <= column - box.x <= box.width and 0 <= row - box.y <= box.height


def _extract_label_outlines(labels: np.ndarray, origin: ArrayLike = (0, 0, 0)) -> list[Outline]:
    """`origin` is the position of `labels` in the stack. Works by slice, so as never to copy a full mask."""
    corners_by_label: dict[float, list[tuple[int, ...]]] = {}
    for index, frame in enumerate(labels):
        rows, columns = np.nonzero(frame) if frame.any() else ((), ())
        values = frame[rows, columns] if len(rows) else np.empty(0)
        frame_labels = np.unique(values)
        if (invalid := frame_labels[(frame_labels < 0) | (frame_labels != np.round(frame_labels))]).size:
            raise LesionError(
                f"Mask labels must be non-negative integers, not {invalid[0]:g}. Threshold the mask first."
            )
        _require_lesion_count_within_limit(len(corners_by_label.keys() | set(frame_labels.tolist())))
        for label in frame_labels.tolist():
            coordinates = np.stack([rows, columns])[:, values == label]
            corners = [(index, *coordinates.min(axis=1)), (index, *coordinates.max(axis=1))]
            corners_by_label.setdefault(label, []).extend(corners)
    outlines = []
    for label, corners in sorted(corners_by_label.items()):
        start, stop = np.min(corners, axis=0), np.max(corners, axis=0) + 1
        first_slice, top, left = (start + origin).tolist()
        outlines.append(Outline(first_slice, top, left, labels[tuple(map(slice, start, stop))] == label))
    return outlines


def _require_lesion_count_within_limit(lesion_count: int) -> None:
    if lesion_count > MAX_MASK_LESIONS:
        raise LesionError(
            f"A mask can contain at most {MAX_MASK_LESIONS} lesions, but has at least {lesion_count}. "
            "Check that it is a label mask without noise."
        )
