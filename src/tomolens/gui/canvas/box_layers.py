"""Displays the findings as Shapes layers, and writes edits made with napari's tools back to the store."""

import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Shapes
from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.score import COMPONENT_NAMES
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.layer_metadata import PLUGIN_NAME, SAVE_TABLE_KEY
from tomolens.gui.canvas.transforms import TRANSFORM_EVENTS, set_shapes_affine
from tomolens.gui.controllers.annotations import Annotation, AnnotationController
from tomolens.gui.controllers.import_export import ImportExportController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.napari_private import set_layer_drawn, set_writer_priority
from tomolens.gui.widgets.colors import get_marker_color
from tomolens.gui.widgets.frame_pacing import FramePacer

_EDGE_WIDTH_PX = 1.7


@dataclass(eq=False)
class BoxLayers(QObject):
    """`active` is 3-D and holds the active viewport's boxes. `others` is 2-D, like the slice layers below it.

    The data of `active` are pixel coordinates of the volume layer, so napari's Shapes CSV of it is
    independent of the layout. The data of `others` are world coordinates.
    """

    _parent: QObject
    _viewer: Viewer
    _status: StatusController
    _worklist: WorklistController
    _viewports: ViewportController
    _annotations: AnnotationController
    _import_export: ImportExportController
    _camera: Camera
    _frame_pacer: FramePacer

    added = Signal(object)

    def __post_init__(self) -> None:
        super().__init__(self._parent)
        self.active: Shapes | None = None
        self.others: Shapes | None = None
        self._layer_states: dict[Shapes, tuple] = {}
        self._affines: dict[Shapes, np.ndarray] = {}
        self._boxes: dict[str, np.ndarray] = {}  # as stored in the active layer, in float32
        self._viewport: Viewport | None = None
        self._is_writing = self._is_user_editing = False
        self._sync_timer = QTimer(self, interval=0, singleShot=True, timeout=self._sync)
        self._create_timer = QTimer(self, interval=0, singleShot=True, timeout=self._create_next_layer)
        self._zoom_timer = QTimer(self, interval=30, singleShot=True, timeout=self._set_edge_widths)
        self._edge_width = _EDGE_WIDTH_PX / self._camera.zoom
        self._viewports.changed.connect(self._sync)
        self._annotations.changed.connect(self._sync)
        self._camera.mode_changed.connect(self._sync_timer.start)
        self._camera.moved.connect(self._zoom_timer.start)
        self._viewer.layers.events.removed.connect(self._on_removed)
        self._viewer.layers.selection.events.active.connect(self._update_default_writer)

    @property
    def is_busy(self) -> bool:
        return self._create_timer.isActive()

    def owns_layer(self, layer: Any) -> bool:
        return layer is self.active or layer is self.others

    def _update_default_writer(self) -> None:
        """Make the lesion table the default file type only while one of these layers is selected."""
        layer = self._viewer.layers.selection.active
        set_writer_priority(PLUGIN_NAME, is_default=layer is not None and SAVE_TABLE_KEY in layer.metadata)

    def _sync(self) -> None:
        if self._is_writing or (self._is_user_editing and self._viewports.active is self._viewport):
            return
        self._is_writing, self._is_user_editing, self._viewport = True, False, self._viewports.active
        try:
            active = self._viewport
            other_viewports = [viewport for viewport in self._viewports.all if viewport is not active]
            # The layers are reused between cases, because removing a layer blocks the window.
            is_open = self._worklist.current_case is not None
            self.others = self._retain_layer(self.others, is_open)
            self.active = self._retain_layer(self.active, is_open)
            if active and (self.active is None or (other_viewports and self.others is None)):
                self._create_timer.start()
            if self.others is not None:
                self._write_layer(self.others, other_viewports)
            if self.active is not None:
                self._write_layer(self.active, [active] if active else [])
        finally:
            self._is_writing = False

    def _retain_layer(self, layer: Shapes | None, is_needed: bool) -> Shapes | None:
        is_present = layer is not None and layer in self._viewer.layers
        if is_needed and is_present:
            return layer
        if is_present:
            self._viewer.layers.remove(layer)
        self._layer_states.pop(layer, None)
        self._affines.pop(layer, None)
        return None

    def _create_next_layer(self) -> None:
        """Create one layer per event loop pass, after the image is drawn, because creating one is slow."""
        if self._frame_pacer.is_busy:
            self._create_timer.start()
            return
        viewports = self._viewports.all
        if len(viewports) > 1 and self.others is None:
            self.others = self._add_layer("Lesions in other views", 2)
            if self.active is not None:
                self._viewer.layers.selection.active = self.active
        elif viewports and self.active is None:
            self.active = self._add_layer("Lesions", 3)
        self._sync()

    def _add_layer(self, name: str, ndim: int) -> Shapes:
        layer = Shapes(ndim=ndim, name=name, opacity=1, face_color="transparent")
        # A plain function, so that napari can deep-copy it with the layer.
        layer.metadata[SAVE_TABLE_KEY] = lambda path: self._import_export.save_table(path)
        self._viewer.add_layer(layer)
        self.added.emit(layer)
        layer.events.connect(self._on_layer_event)
        layer.events.mode.connect(self._schedule_sync)
        if ndim == 3:
            layer.events.data.connect(self._on_edit)
            layer.events.features.connect(self._on_paste)
            layer.selected_data.events.items_changed.connect(self._on_select)
        return layer

    def _write_layer(self, layer: Shapes, viewports: list[Viewport]) -> None:
        entries = [(view, item) for view in viewports for item in self._annotations.get_for_stack(view.stack)]
        is_active, visible_viewports = layer is self.active, self._viewports.visible
        on_slice = [view.slice_index == item.finding.lesion.slice for view, item in entries]
        colors = [
            get_marker_color(item.finding)
            if is_active or (is_on_slice and view in visible_viewports)
            else "transparent"
            for (view, item), is_on_slice in zip(entries, on_slice, strict=True)
        ]
        geometry = [(view, item.finding.id, item.finding.lesion) for view, item in entries]
        results = [(item.number, item.finding.verdict, item.finding.score) for _, item in entries]
        affine = viewports[0].affine if is_active and viewports else np.eye(layer.ndim + 1)
        if layer not in self._affines or not np.array_equal(affine, self._affines[layer]):
            set_shapes_affine(layer, affine)
            self._affines[layer] = affine
        # An interrupted drag leaves a shape that is not in the store.
        previous = self._layer_states.get(layer) if layer.nshapes == len(entries) else None
        if previous != (geometry, results, colors):
            self._layer_states[layer] = geometry, results, colors
            if is_new := previous is None or previous[0] != geometry:
                layer.data = [(_get_layer_corners(*entry, layer.ndim), "rectangle") for entry in entries]
                layer.edge_width = layer.current_edge_width = self._edge_width / layer.scale[-1]
            layer.features = _build_features([annotation for _, annotation in entries])
            if entries:
                layer.edge_color = colors
            if entries and is_new:
                layer.face_color = "transparent"
            if is_active:
                self._boxes = dict(zip(layer.features["id"], map(np.array, layer.data), strict=True))
            else:
                layer.editable = False
        if _is_z_order_unsorted(layer):
            layer.z_index = 0
            layer.refresh(extent=False, thumbnail=False)
        visible = self._annotations.boxes_shown and self._camera.is_slice_mode
        if layer.visible != visible:
            layer.mode = "pan_zoom"  # otherwise napari restores its earlier tool
            layer.visible = visible
        # A drawn Shapes layer rebuilds two shaders for each slice, even if the slice has no shape.
        set_layer_drawn(self._viewer, layer, visible and (any(on_slice) or layer.mode != "pan_zoom"))

    def _set_edge_widths(self) -> None:
        """Keep the edge width constant on screen. It is in image pixels, so zooming would cover tissue."""
        width = _EDGE_WIDTH_PX / self._camera.zoom
        if not np.isclose(width, self._edge_width, rtol=0.02):
            self._edge_width = width
            for layer in (self.active, self.others):
                if layer is not None:
                    layer.edge_width = layer.current_edge_width = width / layer.scale[-1]
                    layer.refresh(extent=False, thumbnail=False)

    def _schedule_sync(self) -> None:
        self._sync_timer.start()

    def _on_removed(self, event: Any) -> None:
        if self.owns_layer(event.value):
            self._sync_timer.start()  # recreated, so that an annotated view never appears unannotated

    def _on_layer_event(self, event: Any) -> None:
        if event.type in TRANSFORM_EVENTS and not self._is_writing:
            self._affines.pop(event.source, None)
            self._sync_timer.start()
        elif event.type == "set_data" and _is_z_order_unsorted(event.source):
            self._sync_timer.start()

    def _on_select(self) -> None:
        if self.active is not None and not self._is_writing and len(self.active.selected_data) == 1:
            ids, (index,) = list(self._boxes), self.active.selected_data
            if index < len(ids):
                self._annotations.select(ids[index])

    def _on_paste(self) -> None:
        # Pasting is the only edit for which napari emits no data event.
        if not self._is_user_editing and self.active is not None and self.active.nshapes > len(self._boxes):
            self._store_edits()

    def _on_edit(self, event: Any) -> None:
        if not self._is_writing:
            self._is_user_editing = str(event.action) in ("adding", "changing", "removing")
            if not self._is_user_editing:
                self._store_edits()

    def _store_edits(self) -> None:
        layer, viewport, store = self.active, self._viewport, self._annotations.store
        if self._is_writing or layer is None or viewport is None:
            return
        self._is_writing = True  # napari's edit is in progress, so the layer is rewritten later
        try:
            remaining_boxes, ids, is_first_edit = dict(self._boxes), [], True
            with store.group_undo_steps():
                for id, shape in zip(layer.features["id"], layer.data, strict=True):
                    previous = remaining_boxes.pop(id, None)  # a new shape inherits the ID of an older one
                    if previous is None or not np.array_equal(previous, shape):
                        if is_first_edit:
                            self._status.clear_warning()
                            is_first_edit = False
                        id = self._store_shape(layer, viewport, shape, None if previous is None else id)
                    ids.append(id)
                for id in remaining_boxes:
                    if store.get(id):
                        store.remove(id)
            self._boxes = {id: np.array(shape) for id, shape in zip(ids, layer.data, strict=True)}
            layer.features = layer.features.assign(id=ids)
            self._layer_states.pop(layer, None)
        finally:
            self._is_writing = False
        self._sync_timer.start()

    def _store_shape(self, layer: Shapes, viewport: Viewport, shape: np.ndarray, id: str | None) -> str:
        """Store the bounding box of `shape`. An invalid shape gets an ID that is not in the store."""
        world = np.array([layer.data_to_world(vertex) for vertex in shape])
        slice_indices = {viewport.get_slice_index(depth) for depth in world[:, 0]}
        if len(slice_indices) > 1:
            self._status.show_message("A box must lie on one slice.", is_warning=True)
            return id or uuid.uuid4().hex
        points = viewport.map_to_stored(world[:, 1:])
        stored_id = self._annotations.set_box(viewport.stack, slice_indices.pop(), points, id)
        return id or stored_id or uuid.uuid4().hex


def _is_z_order_unsorted(layer: Shapes) -> bool:
    """With an unsorted `z_index`, napari draws the shapes of one slice on another."""
    return layer.z_index != sorted(layer.z_index)


def _get_layer_corners(viewport: Viewport, annotation: Annotation, ndim: int) -> np.ndarray:
    lesion = annotation.finding.lesion
    if ndim == 2:
        return viewport.map_to_world(lesion.corners)
    corners = viewport.stack.orientation.map_to_display(lesion.corners, viewport.stack.shape) - 0.5
    return np.insert(corners, 0, lesion.slice, axis=1)


def _build_features(annotations: list[Annotation]) -> dict[str, np.ndarray]:
    findings = [annotation.finding for annotation in annotations]
    columns = {
        "id": np.array([finding.id for finding in findings], object),
        "number": np.array([annotation.number for annotation in annotations], int),
        "view": np.array([annotation.stack.info.view or "" for annotation in annotations], object),
        "verdict": np.array([finding.verdict for finding in findings], object),
    }
    for name in ("slice", "x", "y", "width", "height"):  # in stored pixels, as in the table
        columns[name] = np.array([getattr(finding.lesion, name) for finding in findings])
    outputs = [finding.score.numeric_outputs if finding.score else {} for finding in findings]
    for name in ("malignancy", *COMPONENT_NAMES, "lesion_probability"):
        columns[name] = np.array([values.get(name) for values in outputs], float)
    return columns
