"""A lesion's size, measured with the pixel spacing of its own slice."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tomolens.core.lesion import Lesion, Outline
from tomolens.core.spacing import PixelSpacing

_CALIPER_ANGLES = np.radians(np.arange(0, 180, 0.5))
_CALIPER_DIRECTIONS = np.stack([np.cos(_CALIPER_ANGLES), np.sin(_CALIPER_ANGLES)])


@dataclass(frozen=True)
class Axes:
    """An outline's largest and smallest caliper (Feret) diameters, in the unit of the spacing."""

    long: float
    short: float


def measure_axes(lesion: Lesion, spacing: PixelSpacing) -> Axes | None:
    """Measure the outline on the lesion's slice. Return None if it has no pixel there."""
    return _measure_outline(lesion.outline, lesion.slice, spacing) if lesion.outline else None


@lru_cache(maxsize=256)  # labels are measured on every repaint
def _measure_outline(outline: Outline, slice_index: int, spacing: PixelSpacing) -> Axes | None:
    mask_index = slice_index - outline.first_slice
    if not (0 <= mask_index < len(outline.mask) and outline.mask[mask_index].any()):
        return None
    mask = outline.mask[mask_index]
    # The first and last pixel of each row include every vertex of the convex hull.
    rows = np.flatnonzero(mask.any(axis=1))
    first_columns = mask[rows].argmax(axis=1)
    last_columns = mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    centres = np.column_stack([np.tile(rows, 2), np.concatenate([first_columns, last_columns])])
    directions = _CALIPER_DIRECTIONS * [[spacing.row_mm], [spacing.column_mm]]
    # Each end extends half a pixel beyond its centre.
    diameters = np.ptp(centres @ directions, axis=0) + np.linalg.norm(directions, axis=0)
    return Axes(float(diameters.max()), float(diameters.min()))
