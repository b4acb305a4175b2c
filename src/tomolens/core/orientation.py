"""The mapping between stored orientation and display orientation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Orientation:
    """An optional transposition of rows and columns, followed by optional flips.

    Points are (row, column), with (0, 0) at the outer corner of the first pixel. Shapes and arrays may have
    leading axes, which are unaffected.
    """

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @property
    def inverse(self) -> "Orientation":
        return Orientation(True, self.flip_columns, self.flip_rows) if self.transpose else self

    def orient_array(self, stored: np.ndarray) -> np.ndarray:
        """Return a view of `stored` in display orientation."""
        transposed = stored.swapaxes(-2, -1) if self.transpose else stored
        return transposed[..., :: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def get_display_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        *leading, rows, columns = stored_shape
        return (*leading, columns, rows) if self.transpose else stored_shape

    def map_to_display(self, points: ArrayLike, stored_shape: tuple[int, ...]) -> np.ndarray:
        """Map `points` of shape (..., 2) from stored to display coordinates."""
        mapped = np.asarray(points, dtype=float)[..., :: -1 if self.transpose else 1]
        size = np.array(self.get_display_shape(stored_shape)[-2:])
        return np.where([self.flip_rows, self.flip_columns], size - mapped, mapped)

    def map_to_stored(self, points: ArrayLike, stored_shape: tuple[int, ...]) -> np.ndarray:
        """Map `points` of shape (..., 2) from display to stored coordinates."""
        return self.inverse.map_to_display(points, self.get_display_shape(stored_shape))


IDENTITY_ORIENTATION = Orientation()
ROTATE_180 = Orientation(flip_rows=True, flip_columns=True)
FLIPS = (IDENTITY_ORIENTATION, Orientation(flip_columns=True), Orientation(flip_rows=True), ROTATE_180)
