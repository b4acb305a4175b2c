"""The effect of a drag or a click on the canvas. Points are canvas (y, x) coordinates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tomolens.core.finding import Finding
from tomolens.core.formatting import format_length
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController

_PIXELS_PER_WIDTH_DOUBLING = 250
_PIXELS_PER_LEVEL_UNIT = 500


@dataclass(eq=False)
class Gesture:
    """A mouse press until its release. `points` are the stored coordinates of the shape being drawn."""

    camera: Camera
    viewport: Viewport
    start: np.ndarray

    def __post_init__(self) -> None:
        self.rendered = self.viewport.rendered  # cine may advance during a drag
        self.previous, self.origin = self.start, self.map_to_stored(self.start)
        self.points: np.ndarray | None = None

    def map_to_stored(self, point: np.ndarray) -> np.ndarray:
        return self.viewport.map_to_stored(self.camera.map_to_world(point))

    def drag(self, point: np.ndarray) -> None:
        """Handle a move of the cursor to `point`."""

    def finish_drag(self) -> None:
        """Handle the release after a drag."""

    def click(self) -> None:
        """Handle a release without a drag."""


@dataclass(eq=False)
class PanGesture(Gesture):
    annotations: AnnotationController

    def drag(self, point: np.ndarray) -> None:
        self.camera.pan_by(point - self.previous)
        self.previous = point

    def click(self) -> None:
        self.annotations.select(None)


@dataclass(eq=False)
class WindowGesture(Gesture):
    """Dragging right widens the window and dragging down raises the level, as on a workstation."""

    viewports: ViewportController

    def drag(self, point: np.ndarray) -> None:
        dy, dx = point - self.previous
        self.previous, settings = point, self.viewports.settings
        self.viewports.update_settings(
            level=float(np.clip(settings.level + settings.width * dy / _PIXELS_PER_LEVEL_UNIT, -20, 20)),
            width=float(np.clip(settings.width * 2 ** (dx / _PIXELS_PER_WIDTH_DOUBLING), 0.02, 20)),
        )


@dataclass(eq=False)
class MarkGesture(Gesture):
    annotations: AnnotationController

    def drag(self, point: np.ndarray) -> None:
        self.points = _build_rectangle(np.array([self.origin, self.map_to_stored(point)]))

    def finish_drag(self) -> None:
        if self.points is not None:
            self.annotations.draw_box(self.viewport.stack, self.rendered.slice_index, self.points)

    def click(self) -> None:
        if self.viewport.contains_point(self.camera.map_to_world(self.start)):
            self.annotations.propose_outline(self.rendered, self.origin)


@dataclass(eq=False)
class ResizeGesture(Gesture):
    """Moves the box edges that are true in `edges`, given as stored [[top, left], [bottom, right]]."""

    annotations: AnnotationController
    finding: Finding
    edges: np.ndarray

    def drag(self, point: np.ndarray) -> None:
        offset = self.map_to_stored(point) - self.origin
        self.points = _build_rectangle(self.finding.lesion.corners[[0, 2]] + self.edges * offset)

    def finish_drag(self) -> None:
        if self.points is not None:
            self.annotations.draw_box(
                self.viewport.stack, self.finding.lesion.slice, self.points, self.finding.id
            )


@dataclass(eq=False)
class Ruler(Gesture):
    """Measures between two stored `endpoints`, and stays on its slice after the drag."""

    on_click: Callable[[], object]

    @property
    def endpoints(self) -> np.ndarray:
        return np.array([self.origin, self._end])

    @property
    def text(self) -> str:
        return format_length(self.viewport.stack, self.endpoints, self.rendered.slice_index)

    def drag(self, point: np.ndarray) -> None:
        self._end = self.map_to_stored(point)

    def click(self) -> None:
        self.on_click()


@dataclass(eq=False)
class LassoGesture(Gesture):
    annotations: AnnotationController
    add: bool

    def drag(self, point: np.ndarray) -> None:
        self.points = np.vstack(
            [self.origin if self.points is None else self.points, self.map_to_stored(point)]
        )

    def finish_drag(self) -> None:
        if self.points is not None and len(self.points) > 2:
            self.annotations.edit_outline(
                self.viewport.stack, self.rendered.slice_index, self.points, add=self.add
            )


def _build_rectangle(opposite_corners: np.ndarray) -> np.ndarray:
    (top, left), (bottom, right) = opposite_corners
    return np.array([[top, left], [top, right], [bottom, right], [bottom, left]])
