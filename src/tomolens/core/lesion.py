"""The box and outline of a lesion, always in stored pixel coordinates."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tomolens.core.errors import LesionError


@dataclass(frozen=True, eq=False)
class Outline:
    """A boolean (slices, rows, columns) `mask` of a lesion, and the origin of that mask in the stack."""

    first_slice: int
    top: int
    left: int
    mask: np.ndarray

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Outline)
            and (self.first_slice, self.top, self.left) == (other.first_slice, other.top, other.left)
            and np.array_equal(self.mask, other.mask)
        )

    def __hash__(self) -> int:
        return hash((self.first_slice, self.top, self.left, self.mask.shape))


@dataclass(frozen=True)
class Lesion:
    """A half-open box on one slice.

    Parameters
    ----------
    slice
        The slice index, from 0.
    x, y
        Column and row of the top-left corner in stored pixels, whatever the display orientation.
        (0, 0) is the outer corner of the first pixel. The values may be fractional.
    width, height
        The size in stored pixels.
    subtype
        The kind of finding, such as "mass" or "calcifications"; empty when it was not recorded.
    outline
        The lesion's mask, if it has been outlined.
    """

    slice: int
    x: float
    y: float
    width: float
    height: float
    subtype: str = ""
    outline: Outline | None = None

    def __post_init__(self) -> None:
        values = (self.slice, self.x, self.y, self.width, self.height)
        if not all(map(math.isfinite, values)):
            raise LesionError(f"A box's slice, x, y, width and height must be finite numbers, not {values}.")
        if self.slice != int(self.slice):
            raise LesionError(f"The slice must be an integer, not {self.slice:g}.")
        if self.width <= 0 or self.height <= 0:
            raise LesionError(
                f"A box needs a positive width and height, not {self.width:g} x {self.height:g}."
            )
        object.__setattr__(self, "slice", int(self.slice))

    @classmethod
    def from_points(cls, slice: int, points: ArrayLike) -> Self:
        """Return the bounding box of `points`, an (n, 2) array of (row, column) coordinates."""
        corners = np.asarray(points, dtype=float)
        (top, left), (bottom, right) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
        return cls(slice, left, top, right - left, bottom - top)

    @property
    def corners(self) -> np.ndarray:
        """The four (row, column) corners, clockwise from the top left."""
        bottom, right = self.y + self.height, self.x + self.width
        return np.array([[self.y, self.x], [self.y, right], [bottom, right], [bottom, self.x]], dtype=float)

    def clip_to_shape(self, shape: tuple[int, int, int]) -> Self:
        """Return the part of the box inside a stack of `shape`. Raise `LesionError` if there is none."""
        slices, rows, columns = shape
        if not 0 <= self.slice < slices:
            raise LesionError(f"There is no slice {self.slice}: the image has slices 0 to {slices - 1}.")
        left, top = max(self.x, 0), max(self.y, 0)
        right, bottom = min(self.x + self.width, columns), min(self.y + self.height, rows)
        if right <= left or bottom <= top:
            raise LesionError(
                f"The box lies outside the image: it has x={self.x:g} and y={self.y:g}, "
                f"and the image has {columns} columns and {rows} rows."
            )
        if (left, top, right, bottom) == (self.x, self.y, self.x + self.width, self.y + self.height):
            return self  # subtracting would round a fractional size
        return replace(self, x=left, y=top, width=right - left, height=bottom - top)


def compute_box_iou(first: Lesion, second: Lesion) -> float:
    """Return the intersection over union of two boxes, whatever their slices."""
    width = min(first.x + first.width, second.x + second.width) - max(first.x, second.x)
    height = min(first.y + first.height, second.y + second.height) - max(first.y, second.y)
    intersection = max(width, 0) * max(height, 0)
    union = first.width * first.height + second.width * second.height - intersection
    return intersection / union
