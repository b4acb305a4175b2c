"""The arrangement of weight vectors over a collection, and the position of a slice on the canvas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

KSTM_VARIANTS = (1, 2, 3)

Weights = tuple[np.ndarray, ...]
"""Float32, one array for each mode."""


class Mode(NamedTuple):
    """The extent of one weight vector: along `axis` of a slice, or across the slices if `axis` is None.

    The weights have shape (slices, side) if `per_slice`, and otherwise (1, side).
    """

    axis: int | None
    per_slice: bool = True

    def get_weight_shape(self, slices: int, canvas: Sequence[int]) -> tuple[int, int]:
        return slices if self.per_slice else 1, 1 if self.axis is None else canvas[self.axis]


def build_modes(order: int, kstm: int | None = None) -> tuple[Mode, ...]:
    """Return the modes of CISTM, or of KSTM1, 2 or 3, for slices with `order` axes.

    Concatenating slices horizontally (KSTM1) shares the row weights, concatenating them vertically (KSTM2)
    shares the column weights, and stacking them (KSTM3) shares both.
    """
    if kstm is None:
        return tuple(Mode(axis) for axis in range(order))
    if kstm == 3:
        return (Mode(None), *(Mode(axis, False) for axis in range(order)))
    concatenated_axis = {1: 1, 2: 0}[kstm]
    return tuple(Mode(axis, axis == concatenated_axis) for axis in range(order))


def get_centred_slice(side: int, canvas_side: int) -> slice:
    """Return the range of `side` centred pixels. Centres coincide, so a larger canvas shifts nothing."""
    first = canvas_side // 2 - side // 2
    return slice(first, first + side)


def pad_to_canvas(array: np.ndarray, canvas: Sequence[int]) -> np.ndarray:
    """Centre the last axes of `array` on zeros of shape `canvas`."""
    leading = array.ndim - len(canvas)
    if array.shape[leading:] == tuple(canvas):
        return array
    padded = np.zeros((*array.shape[:leading], *canvas), array.dtype)
    padded[tuple(map(get_centred_slice, array.shape, padded.shape))] = array
    return padded
