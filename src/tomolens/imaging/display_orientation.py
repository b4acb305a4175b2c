"""Stacks and lesions in display orientation, which makes scores independent of the storage orientation."""

import weakref
from dataclasses import replace

import numpy as np

from tomolens.core.greyscale import Greyscale
from tomolens.core.lesion import Lesion, Outline
from tomolens.core.orientation import IDENTITY_ORIENTATION
from tomolens.core.spacing import PixelSpacing
from tomolens.core.stack import Stack

_COORDINATE_DECIMALS = 8  # removes the rounding error of a flip, which could cross a pixel boundary


class _DisplayedStack(Stack):
    """A view for reading pixels and in-plane spacing. It shares the frame cache of `stored`."""

    def __init__(self, stored: Stack) -> None:
        info = stored.info
        if stored.orientation.transpose:
            slice_mm, row_mm, column_mm = info.spacing_mm
            info = replace(info, spacing_mm=(slice_mm, column_mm, row_mm), pixel_aspect=1 / info.pixel_aspect)
        super().__init__(stored.source, info)
        self.stored = stored

    @property
    def shape(self) -> tuple[int, int, int]:
        slice_count, row_count, column_count = self.stored.orientation.get_display_shape(self.stored.shape)
        return slice_count, row_count, column_count

    def __getitem__(self, index: int) -> np.ndarray:
        return self.stored.orientation.orient_array(self.stored[index])

    def get_greyscale(self, index: int) -> Greyscale:
        return self.stored.get_greyscale(index)

    def get_pixel_spacing(self, index: int) -> PixelSpacing | None:
        spacing = self.stored.get_pixel_spacing(index)
        if spacing and self.stored.orientation.transpose:
            return spacing._replace(row_mm=spacing.column_mm, column_mm=spacing.row_mm)
        return spacing


def orient_stack(stack: Stack) -> Stack:
    """Return a view of `stack` whose frames are in display orientation."""
    return stack if stack.orientation == IDENTITY_ORIENTATION else _DisplayedStack(stack)


def orient_lesion(stack: Stack, lesion: Lesion) -> Lesion:
    """Convert `lesion` from the stored pixels of `stack` to the pixels of `orient_stack(stack)`."""
    if stack.orientation == IDENTITY_ORIENTATION:
        return lesion
    corners = stack.orientation.map_to_display(lesion.corners, stack.shape).round(_COORDINATE_DECIMALS)
    outline = lesion.outline and _orient_outline(stack, lesion.outline)
    box = Lesion.from_points(lesion.slice, corners)
    return replace(lesion, x=box.x, y=box.y, width=box.width, height=box.height, outline=outline)


def get_slice_key(stack: Stack, index: int) -> tuple:
    """Return a cache key for a displayed slice. A source changes orientation if its view is edited."""
    stored = stack.stored if isinstance(stack, _DisplayedStack) else stack
    return weakref.ref(stored.source), index, stored.orientation  # weak, so a cache retains no volume


def _orient_outline(stack: Stack, outline: Outline) -> Outline:
    origin = np.array([outline.top, outline.left])
    corners = stack.orientation.map_to_display([origin, origin + outline.mask.shape[1:]], stack.shape)
    top, left = corners.min(axis=0).astype(int).tolist()
    return replace(outline, top=top, left=left, mask=stack.orientation.orient_array(outline.mask))
