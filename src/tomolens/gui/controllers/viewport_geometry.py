"""The position of each viewport in napari's world, and the mapping to and from stored coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from tomolens.core.stack import Stack
from tomolens.gui.controllers.rendering import RenderedSlice

_GAP_FRACTION = 0.008  # between viewports, as a fraction of the greatest height
_PROJECTION_ORDER = {"cc": 0, "mlo": 1}


@dataclass(eq=False)
class Viewport:
    """One view on the canvas.

    Attributes
    ----------
    rendered
        The slice on screen. Boxes and text follow this, never `requested_index`.
    affine
        The 4 x 4 transform from the layer's (slice, row, column), with integer pixel centers, to the world.
    row_index
        The layout row. Two viewports in one row are displayed back to back.
    requested_index
        The slice that the user requested, which may still be decoding.
    """

    rendered: RenderedSlice
    affine: np.ndarray
    row_index: int = 0
    requested_index: int = field(init=False)

    def __post_init__(self) -> None:
        self.requested_index = self.rendered.slice_index

    @property
    def stack(self) -> Stack:
        return self.rendered.stack

    @property
    def slice_index(self) -> int:
        return self.rendered.slice_index

    @property
    def corners(self) -> np.ndarray:
        """The world (y, x) coordinates of the image's four outer corners."""
        _, rows, columns = self.stack.shape
        return self.map_to_world([[0, 0], [0, columns], [rows, columns], [rows, 0]])

    def map_to_world(self, stored: ArrayLike) -> np.ndarray:
        """Map stored (row, column) points of shape (..., 2) to world (y, x) coordinates."""
        centers = self.stack.orientation.map_to_display(stored, self.stack.shape) - 0.5
        return centers @ self.affine[1:3, 1:3].T + self.affine[1:3, 3]

    def map_to_stored(self, world: ArrayLike) -> np.ndarray:
        centers = (np.asarray(world, float) - self.affine[1:3, 3]) @ np.linalg.inv(self.affine[1:3, 1:3]).T
        return self.stack.orientation.map_to_stored(centers + 0.5, self.stack.shape)

    def contains_point(self, world: ArrayLike) -> bool:
        stored = self.map_to_stored(world)
        return bool(((stored >= 0) & (stored < self.stack.shape[1:])).all())

    def get_depth(self, index: int) -> float:
        return float(index * self.affine[0, 0] + self.affine[0, 3])

    def get_slice_index(self, depth: float) -> int:
        return round((depth - self.affine[0, 3]) / self.affine[0, 0])


def arrange_viewports(slices: Sequence[RenderedSlice]) -> list[Viewport]:
    """Apply the hanging protocol: CC above MLO, the right breast on the left, chest walls adjacent."""
    ordered = sorted(slices, key=_get_hanging_order)
    rows: list[list[RenderedSlice]] = []
    for rendered in ordered:
        if rows and len(rows[-1]) == 1 and (len(ordered) == 2 or _can_pair(rows[-1][0], rendered)):
            rows[-1].append(rendered)
        else:
            rows.append([rendered])
    scales = dict(zip(ordered, _compute_scales([rendered.stack for rendered in ordered]), strict=True))
    sizes = {rendered: scales[rendered] * rendered.pixels.shape for rendered in ordered}
    gap = _GAP_FRACTION * max((size[0] for size in sizes.values()), default=0)
    left_slices = {row[0] for row in rows if len(row) == 2 or row[0].stack.info.side != "l"}
    center_x = max((sizes[rendered][1] for rendered in left_slices), default=-gap)

    viewports, top = [], 0.0
    for row_index, row in enumerate(rows):
        for rendered in row:
            left = center_x - sizes[rendered][1] if rendered in left_slices else center_x + gap
            affine = np.diag([1.0, *scales[rendered], 1.0])
            affine[1:3, 3] = np.array([top, left]) + (scales[rendered] - 1) / 2
            viewports.append(Viewport(rendered, affine, row_index))
        top += max(sizes[rendered][0] for rendered in row) + gap
    return viewports


def _get_hanging_order(rendered: RenderedSlice) -> tuple[int, str, bool]:
    info = rendered.stack.info
    return _PROJECTION_ORDER.get(info.projection or "", 2), info.projection or "", info.side != "r"


def _can_pair(first: RenderedSlice, second: RenderedSlice) -> bool:
    return first.stack.info.projection == second.stack.info.projection


def _compute_scales(stacks: Sequence[Stack]) -> list[np.ndarray]:
    """Return each stack's displayed pixel height and width, to a common scale if every spacing is known."""
    widths = [stack.spacing_mm[2] for stack in stacks]
    known_widths = [width for width in widths if width]
    factors = (
        [width / known_widths[0] for width in known_widths]
        if len(known_widths) == len(stacks)
        else [1.0] * len(stacks)
    )
    return [
        factor * np.array([stack.info.pixel_aspect, 1.0])[:: -1 if stack.orientation.transpose else 1]
        for stack, factor in zip(stacks, factors, strict=True)
    ]
