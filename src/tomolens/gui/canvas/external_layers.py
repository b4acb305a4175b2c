"""Exchanges images, boxes and masks with the layers that the user or another plugin created."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image, Labels, Layer, Shapes
from qtpy.QtCore import QObject, QTimer

from tomolens.core.errors import ImageError, LesionError
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.gui.canvas.box_layers import BoxLayers
from tomolens.gui.canvas.image_layers import ImageLayers
from tomolens.gui.canvas.layer_metadata import BOXES_KEY, PATHS_KEY, VIEW_LAYER_KEY
from tomolens.gui.canvas.layer_order import is_view_layer
from tomolens.gui.canvas.transforms import TRANSFORM_EVENTS, get_affine
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.import_export import NO_LESIONS_MESSAGE, ImportExportController
from tomolens.gui.controllers.loading import LoadingController
from tomolens.gui.controllers.rendering import LazyDisplayArray
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import WorkerPool
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.io.read import read_stack


@dataclass(eq=False)
class ExternalLayerController(QObject):
    """Opens the image layer that the user selects as a case, without modifying it."""

    _parent: QObject
    _viewer: Viewer
    _status: StatusController
    _file_pool: WorkerPool
    _viewports: ViewportController
    _case: CaseController
    _annotations: AnnotationController
    _loader: LoadingController
    _import_export: ImportExportController
    _images: ImageLayers
    _boxes: BoxLayers

    def __post_init__(self) -> None:
        super().__init__(self._parent)
        self._layers, self._needs_reload = self._viewer.layers, False
        self._open_layer: Image | None = None
        self._sync_timer = QTimer(self, interval=0, singleShot=True, timeout=self._sync_with_layers)
        for event in (self._layers.selection.events.active, self._layers.events.removed):
            event.connect(self._schedule_sync)
        self._viewports.layout_changed.connect(self._on_layout_changed)
        self._schedule_sync()

    @property
    def is_busy(self) -> bool:
        return self._sync_timer.isActive()

    @property
    def image_layers(self) -> list[Image]:
        """Excludes copies of TomoLens layers, whose window and slab must never be a model's input."""
        layers = (layer for layer in self._layers if isinstance(layer, Image))
        return [
            layer
            for layer in layers
            if not (isinstance(layer.data, LazyDisplayArray) or is_view_layer(layer))
        ]

    @property
    def annotation_layers(self) -> list[Layer]:
        layers = (layer for layer in self._layers if isinstance(layer, Labels | Shapes))
        return [layer for layer in layers if not self._boxes.owns_layer(layer)]

    def open_layer(self, layer: Image) -> None:
        self._release_layer()
        self._open_layer = layer
        layer.events.connect(self._on_layer_event)
        self._images.close_case()
        self._status.show_message("")
        layer.visible = True
        if layer.ndim > 3:
            self._status.show_error(ImageError(f"{layer.name} has {layer.ndim} axes; expected 2 or 3."))
            return
        affine = np.eye(4)
        affine[3 - layer.ndim :, 3 - layer.ndim :] = get_affine(layer)
        if affine[0, 1:3].any() or affine[1:3, 0].any():
            self._status.show_error(
                ImageError(f"{layer.name} is tilted out of its slice plane. Reset its transform.")
            )
            return
        dims, data = self._viewer.dims, layer.data[0] if layer.multiscale else layer.data
        read = partial(_create_stack, data, layer.rgb, layer.source.path)
        self._loader.open_layer(read, affine, dims.point[-3] if dims.ndim > 2 else 0)

    def import_layer(self, layer: Layer) -> None:
        """Copy the boxes of a Shapes layer, or the outlines of a Labels layer, to the active viewport."""
        viewport = self._viewports.active
        if viewport and isinstance(layer, Labels):
            extract = partial(_extract_lesions, viewport, layer.data, get_affine(layer))
            self._import_export.import_lesions(viewport.stack, extract)
        elif viewport:
            self._status.clear_warning()
            with self._annotations.store.group_undo_steps():
                for shape in layer.data:
                    world = np.array([layer.data_to_world(vertex) for vertex in shape])
                    index = viewport.get_slice_index(world[0, -3]) if layer.ndim > 2 else viewport.slice_index
                    self._annotations.set_box(viewport.stack, index, viewport.map_to_stored(world[:, -2:]))

    def export_labels_layer(self) -> None:
        from tomolens.workflows.reading.outline_editing import build_label_mask

        if (viewport := self._viewports.active) is None:
            return
        stack = viewport.stack

        def add_layer(mask: np.ndarray) -> None:
            if viewport in self._viewports.all:
                self._viewports.activate(viewport)
                data, metadata = stack.orientation.orient_array(mask), {VIEW_LAYER_KEY: True}
                self._viewer.add_labels(data, name="Outlines", affine=viewport.affine, metadata=metadata)

        if lesions := [finding.lesion for _, finding in self._annotations.get_accepted(stack)]:
            self._status.run_task("Exporting", lambda _: build_label_mask(stack, lesions), add_layer)
        else:
            self._status.show_message(NO_LESIONS_MESSAGE)

    def _release_layer(self) -> None:
        if self._open_layer is not None:
            self._open_layer.events.disconnect(self._on_layer_event)
        self._open_layer = None
        self._images.set_external_layer(None)

    def _on_layout_changed(self) -> None:
        if self._viewports.all and self._case.layer_affine is None:
            self._release_layer()
        elif self._viewports.all:
            self._images.set_external_layer(self._open_layer)

    def _schedule_sync(self) -> None:
        self._sync_timer.start()

    def _on_layer_event(self, event: Any) -> None:
        if event.type in {*TRANSFORM_EVENTS, "data"}:
            self._needs_reload = True
            self._schedule_sync()

    def _sync_with_layers(self) -> None:
        open_layer, active = self._open_layer, self._layers.selection.active
        needs_reload, self._needs_reload = self._needs_reload, False
        if reader_layers := [layer for layer in self._layers if PATHS_KEY in layer.metadata]:
            self._open_reader_layers(reader_layers)
        elif open_layer is not None and open_layer not in self._layers:
            self._release_layer()
            self._images.close_case()
            self._schedule_sync()
        elif open_layer is not None and needs_reload:
            self.open_layer(open_layer)
        elif active is not open_layer and active in self.image_layers:
            # An array that is added over a study, such as a heat map, does not replace the study.
            is_study_open = open_layer is None and (self._viewports.all or self._file_pool.is_busy)
            if active.source.path or not is_study_open:
                self.open_layer(active)

    def _open_reader_layers(self, layers: list[Image]) -> None:
        """Open the whole study of which napari's reader hook returned only one view."""
        paths = [path for layer in layers for path in layer.metadata.pop(PATHS_KEY)]
        boxes = layers[0].metadata.pop(BOXES_KEY, None)
        self._release_layer()
        self._images.close_case()
        self._images.adopt_layer(layers[0])
        for layer in layers[1:]:
            self._layers.remove(layer)
        self._loader.open_paths(paths, boxes)


def _create_stack(data: Any, is_rgb: bool, path: str | None) -> Stack:
    stack = Stack.from_array(data[..., :3].mean(axis=-1).astype(data.dtype) if is_rgb else data)
    with suppress(ImageError):
        # The file supplies the window and the path for tables, if its pixels match the layer's.
        stored, index = read_stack(path) if path else None, len(stack) // 2
        if stored is not None and stored.shape == stack.shape and np.array_equal(stored[index], stack[index]):
            stack = Stack(stored.source, stored.info)
    return stack


def _extract_lesions(viewport: Viewport, labels: Any, affine: np.ndarray) -> list[Lesion]:
    """Return the lesions in `labels`, which are in the display orientation of `viewport`."""
    from tomolens.workflows.reading.outline_editing import extract_mask_lesions

    mask, stack = np.asarray(labels), viewport.stack
    shape = stack.orientation.get_display_shape(stack.shape)
    if mask.shape in (shape, shape[1:]) and not np.allclose(
        affine[-3:, -3:], viewport.affine[1:, 1:], atol=1e-3
    ):
        raise LesionError("The layer is not aligned with the active view. Click the view it was painted on.")
    return extract_mask_lesions(stack, stack.orientation.inverse.orient_array(mask))
