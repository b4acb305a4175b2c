"""Maps between napari's world coordinates and canvas pixels, and fits, zooms and pans the camera."""

import numpy as np
from napari import Viewer
from numpy.typing import ArrayLike
from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.napari_private import connect_before_napari, get_canvas_widget

_FIT_FRACTION = 0.985
_ZOOM_RANGE = (0.2, 400.0)  # in multiples of the zoom that fits


class Camera(QObject):
    """`moved` is emitted after a pan or zoom, and `mode_changed` when `is_slice_mode` changes."""

    moved = Signal()
    mode_changed = Signal()

    def __init__(
        self,
        parent: QObject,
        viewer: Viewer,
        viewports: ViewportController,
        annotations: AnnotationController,
    ) -> None:
        super().__init__(parent)
        self._viewer, self._viewports, self._annotations = viewer, viewports, annotations
        self._camera, self._canvas = viewer.scene.camera, get_canvas_widget(viewer)
        self._was_slice_mode, self._is_fitted = self.is_slice_mode, True
        self._refit_timer = QTimer(self, interval=0, singleShot=True, timeout=self._refit_viewports)
        viewports.layout_changed.connect(self.fit_viewports)
        viewports.layout_changed.connect(self._refit_timer.start)  # napari refits for its first layer
        viewer.canvas.events.size.connect(self._on_resize)
        for event in (self._camera.events.zoom, self._camera.events.center):
            event.connect(self._on_move)
        # Connected first, so that layers can be hidden before napari requests all of their slices.
        dims_events = viewer.dims.events
        for event in (dims_events.ndisplay, dims_events.order, viewer.canvas.grid.events.enabled):
            connect_before_napari(event, self._on_mode_changed)

    @property
    def is_slice_mode(self) -> bool:
        """False in 3-D, in grid mode or with transposed axes, where napari handles mouse and sliders."""
        dims = self._viewer.dims
        return (
            tuple(dims.displayed) == (dims.ndim - 2, dims.ndim - 1) and not self._viewer.canvas.grid.enabled
        )

    @property
    def zoom(self) -> float:
        return self._camera.zoom

    def map_to_canvas(self, world: ArrayLike) -> np.ndarray:
        """Map world (y, x) points to canvas (y, x) pixels."""
        return (np.asarray(world, float) - self._camera.center[-2:]) * self._scale + self._size / 2

    def map_to_world(self, point: ArrayLike) -> np.ndarray:
        return (np.asarray(point, float) - self._size / 2) / self._scale + self._camera.center[-2:]

    def get_viewport_at(self, point: ArrayLike) -> Viewport | None:
        world = self.map_to_world(point)
        return next(
            (viewport for viewport in self._viewports.visible if viewport.contains_point(world)), None
        )

    def fit_viewports(self) -> None:
        if self._viewports.all and self.is_slice_mode:
            self._camera.center, self._camera.zoom = self._compute_fit()
            self._is_fitted = True

    def _refit_viewports(self) -> None:
        if self._is_fitted:
            self.fit_viewports()

    def restore_slice_mode(self) -> None:
        dims = self._viewer.dims
        dims.ndisplay = 2
        dims.order = tuple(range(dims.ndim))
        self._viewer.canvas.grid.enabled = False
        self.fit_viewports()

    def zoom_to_actual_size(self) -> None:
        """Show one image pixel per screen pixel, centered on the selected lesion or the active viewport."""
        if viewport := self._viewports.active:
            focus = self._get_selection_corners()
            pixel_size = np.linalg.norm(viewport.affine[1:3, 1:3], axis=0).min()
            self._camera.center = tuple((viewport.corners if focus is None else focus).mean(axis=0))
            self._camera.zoom = 1 / (pixel_size * self._canvas.devicePixelRatioF())
            self._is_fitted = False

    def zoom_by(self, factor: float, point: np.ndarray) -> None:
        """Zoom by `factor` about the canvas `point`, which stays fixed."""
        anchor = self.map_to_world(point)
        self._camera.zoom = float(
            np.clip(self.zoom * factor, *np.multiply(_ZOOM_RANGE, self._compute_fit()[1]))
        )
        self.pan_by(point - self.map_to_canvas(anchor))

    def pan_by(self, offset: np.ndarray) -> None:
        self._camera.center = tuple(self._camera.center[-2:] - offset / self._scale)
        self._is_fitted = False

    def reveal_selection(self) -> None:
        """Center the selected lesion, unless it is entirely visible."""
        if (corners := self._get_selection_corners()) is not None:
            points = self.map_to_canvas(corners)
            if (points < -1).any() or (points > self._size + 1).any():
                self._camera.center = tuple(corners.mean(axis=0))

    def _get_selection_corners(self) -> np.ndarray | None:
        """Return the world corners of the selected lesion, if it is in the active viewport."""
        viewport, selected = self._viewports.active, self._annotations.selected
        if viewport and selected and selected.stack.source is viewport.stack.source:
            return viewport.map_to_world(selected.finding.lesion.corners)
        return None

    @property
    def _size(self) -> np.ndarray:
        return np.array([self._canvas.height(), self._canvas.width()], float)

    @property
    def _scale(self) -> np.ndarray:
        vertical, horizontal = map(str, self._camera.orientation2d)
        return self.zoom * np.array([1 if vertical == "down" else -1, 1 if horizontal == "right" else -1])

    def _compute_fit(self) -> tuple[tuple[float, ...], float]:
        corners = np.concatenate([viewport.corners for viewport in self._viewports.visible])
        low, high = corners.min(axis=0), corners.max(axis=0)
        zoom = _FIT_FRACTION * (np.maximum(self._size, 1) / (high - low)).min()
        return tuple((low + high) / 2), float(zoom)

    def _on_resize(self) -> None:
        self._refit_timer.start()

    def _on_move(self) -> None:
        self.moved.emit()

    def _on_mode_changed(self) -> None:
        if self.is_slice_mode != self._was_slice_mode:
            self._was_slice_mode = self.is_slice_mode
            self.mode_changed.emit()
