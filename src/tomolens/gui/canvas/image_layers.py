"""Displays the active viewport as a 3-D volume layer, and each other viewport as a 2-D slice layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image, Layer
from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.formatting import format_view
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.layer_metadata import IMAGE_STYLE
from tomolens.gui.canvas.transforms import TRANSFORM_EVENTS, set_affine
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.rendering import DisplaySettings, LazyDisplayArray, render_slice
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController


class ImageLayers(QObject):
    """Keeps the layers in sync with the viewports. napari's slider moves only once a slice is rendered.

    `added` is emitted with each new layer. If the user removes one, the case closes.
    """

    added = Signal(object)

    def __init__(
        self,
        parent: QObject,
        viewer: Viewer,
        status: StatusController,
        viewports: ViewportController,
        case: CaseController,
        camera: Camera,
    ) -> None:
        super().__init__(parent)
        self.volume: Image | None = None
        self.external_layer: Image | None = None
        """The user's layer of the image. `volume` covers it only with non-default display settings."""
        self._viewer, self._status, self._camera = viewer, status, camera
        self._case, self._viewports = case, viewports
        self._slice_layers: list[Image] = []
        self._layer_viewports: dict[Image, Viewport | None] = {}  # None after the user transforms it
        self._is_syncing = self._is_restoring_slice = False
        self._decode_task: BackgroundTask | None = None
        self._sync_timer = QTimer(self, interval=0, singleShot=True, timeout=self._apply_external_change)
        viewports.changed.connect(self._sync)
        case.changed.connect(self._sync_timer.start)
        camera.mode_changed.connect(self._on_mode_changed)
        viewer.dims.events.point.connect(self._follow_slider, position="last")
        viewer.layers.events.removed.connect(self._on_layer_removed)

    def owns_layer(self, layer: Layer) -> bool:
        return any(layer is owned_layer for owned_layer in self._layers)

    def adopt_layer(self, layer: Image) -> None:
        """Use the `layer` from the reader hook as the volume layer. Call `close_case` first."""
        self.volume = self._observe_layer(layer)

    def set_external_layer(self, layer: Image | None) -> None:
        self.external_layer = layer

    def close_case(self) -> None:
        """Remove the image layers and close the case."""
        layers, self.volume, self._slice_layers = self._layers, None, []
        self._layer_viewports.clear()
        with self._mark_syncing():
            for layer in layers:
                if layer in self._viewer.layers:
                    self._viewer.layers.remove(layer)
        self._case.close()

    @property
    def _layers(self) -> list[Image]:
        return [layer for layer in (self.volume, *self._slice_layers) if layer is not None]

    @contextmanager
    def _mark_syncing(self) -> Iterator[None]:
        was_syncing, self._is_syncing = self._is_syncing, True
        try:
            yield
        finally:
            self._is_syncing = was_syncing

    def _create_volume_layer(self) -> None:
        """Create the volume layer while its first slice decodes, which takes about as long."""
        if self.volume is None and self._case.stacks and self._case.layer_affine is None:
            with self._mark_syncing():
                self.volume = self._add_layer(np.zeros((2, 2, 2), np.uint8))

    def _sync(self) -> None:
        active = self._viewports.active
        # The white canvas of a light theme would make faint masses harder to see.
        self._viewer.canvas.background_color_override = "black" if self._layers or active else None
        if active is None:  # the previous case's images must not appear under the next case's name
            for layer in self._layer_viewports:
                _set_visible(layer, False)
        if active is None or any(layer not in self._viewer.layers for layer in self._layers):
            return
        if not self._camera.is_slice_mode:
            if self._layer_viewports.get(self.volume) is active:
                return
            self._camera.restore_slice_mode()  # a new view always opens in slice mode
        with self._mark_syncing():
            self._sync_volume(active)
            self._sync_slice_layers([viewport for viewport in self._viewports.all if viewport is not active])

    def _sync_volume(self, viewport: Viewport) -> None:
        if self.volume is None:
            self.volume = self._add_layer(LazyDisplayArray(viewport.rendered))
        layer, dims = self.volume, self._viewer.dims
        if self._layer_viewports.get(layer) is not viewport:
            layer.visible = False  # otherwise napari decodes the new view at the previous slice index
            layer.data = LazyDisplayArray(viewport.rendered)
            self._assign_viewport(layer, viewport, viewport.affine)
        layer.data.rendered = viewport.rendered
        if viewport.get_slice_index(dims.point[-3]) != viewport.slice_index:
            dims.set_point(dims.ndim - 3, viewport.get_depth(viewport.slice_index))
        elif layer.data.last_read is not viewport.rendered.pixels:
            layer.refresh(extent=False)
        has_defaults = viewport.rendered.settings == DisplaySettings(names_shown=self._case.names_shown)
        _set_visible(layer, self.external_layer is None or not has_defaults)

    def _sync_slice_layers(self, viewports: list[Viewport]) -> None:
        """A layer keeps its viewport, so that changing the active viewport redraws only one layer."""
        for viewport in viewports[len(self._slice_layers) :]:
            self._slice_layers.append(self._add_layer(viewport.rendered.pixels))
        assigned = {self._layer_viewports.get(layer): layer for layer in self._slice_layers}
        unused = [layer for layer in self._slice_layers if self._layer_viewports.get(layer) not in viewports]
        for viewport in viewports:
            layer = assigned[viewport] if viewport in assigned else unused.pop(0)
            if layer.data is not viewport.rendered.pixels:
                layer.data = viewport.rendered.pixels
            if viewport not in assigned:
                self._assign_viewport(layer, viewport, viewport.affine[1:, 1:])
            _set_visible(layer, viewport in self._viewports.visible)
        for layer in unused:  # kept for reuse, because removing a layer blocks the window
            if layer in self._layer_viewports:
                del self._layer_viewports[layer]
                layer.visible, layer.data, layer.name = False, np.zeros((2, 2), np.uint8), "Spare still"

    def _assign_viewport(self, layer: Image, viewport: Viewport, affine: np.ndarray) -> None:
        self._layer_viewports[layer] = viewport
        set_affine(layer, affine)
        layer.name = format_view(viewport.stack) + ("" if layer is self.volume else " still")

    def _add_layer(self, data: Any) -> Image:
        layer = Image(data, visible=False, **IMAGE_STYLE)
        # Above other images, and below any boxes or labels.
        indices = [index for index, other in enumerate(self._viewer.layers, 1) if isinstance(other, Image)]
        selected = self._viewer.layers.selection.active
        self._viewer.layers.insert(max(indices, default=0), layer)
        if selected is not None:
            self._viewer.layers.selection.active = selected
        return self._observe_layer(layer)

    def _observe_layer(self, layer: Image) -> Image:
        layer.events.connect(self._on_layer_event)
        self.added.emit(layer)
        return layer

    def _on_layer_event(self, event: Any) -> None:
        if event.type in TRANSFORM_EVENTS and not self._is_syncing and event.source in self._layer_viewports:
            self._layer_viewports[event.source] = None  # restored, or its boxes would mark the wrong tissue
            self._sync_timer.start()

    def _on_layer_removed(self) -> None:
        if not self._is_syncing:
            self._sync_timer.start()

    def _apply_external_change(self) -> None:
        self._is_restoring_slice = False
        if any(layer not in self._viewer.layers for layer in self._layers):
            self.close_case()
        else:
            self._create_volume_layer()
            self._sync()

    def _follow_slider(self) -> None:
        viewport, dims = self._viewports.active, self._viewer.dims
        is_ignored = self._is_syncing or self._is_restoring_slice or not self._camera.is_slice_mode
        if viewport is None or is_ignored or dims.ndim < 3:
            return
        if (index := viewport.get_slice_index(dims.point[-3])) != viewport.slice_index:
            self._viewports.go_to_slice(index)
            self._sync_timer.start()  # moves a slider that is past the last slice back to it

    def _on_mode_changed(self) -> None:
        if self._decode_task:
            self._decode_task.cancel()
        volume, viewport = self.volume, self._viewports.active
        if volume is None or viewport is None or volume not in self._layer_viewports:
            return
        for layer in self._layers:
            _set_visible(layer, False)
        if self._camera.is_slice_mode:
            self._is_restoring_slice = True  # napari moves its slider on leaving 3-D
            self._sync_timer.start()
        elif self.external_layer is None:
            rendered = volume.data.rendered

            def decode_all(progress: ProgressCallback) -> None:
                for index in iter_with_progress(range(len(rendered.stack)), "Decoding every slice", progress):
                    render_slice(rendered.stack, index, rendered.settings)

            self._decode_task = self._status.run_task(
                "Decoding", decode_all, lambda _: _set_visible(volume, True)
            )


def _set_visible(layer: Layer, visible: bool) -> None:
    if layer.visible != visible:  # setting it redraws the layer even if the value is unchanged
        layer.visible = visible
