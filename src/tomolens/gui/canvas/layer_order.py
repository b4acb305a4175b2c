"""Orders and hides the user's layers, so that none is mistaken for the current view's image or findings."""

from typing import Any
from weakref import WeakKeyDictionary

from napari import Viewer
from napari.layers import Image, Layer
from qtpy.QtCore import QObject, QTimer

from tomolens.gui.canvas.box_layers import BoxLayers
from tomolens.gui.canvas.image_layers import ImageLayers
from tomolens.gui.canvas.layer_metadata import SAVE_TABLE_KEY, VIEW_LAYER_KEY
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.viewports import ViewportController

_OPAQUE_BLENDING_MODES = ("opaque", "translucent", "translucent_no_depth")
_UNDERLAY, _EXTERNAL_IMAGE, _IMAGE, _BOXES = range(4)


def is_view_layer(layer: Layer) -> bool:
    """Return whether `layer` is a TomoLens layer, or was copied or exported from one."""
    return VIEW_LAYER_KEY in layer.metadata or SAVE_TABLE_KEY in layer.metadata


class LayerOrderController(QObject):
    """Changes only the order and the visibility of the user's layers."""

    def __init__(
        self,
        parent: QObject,
        viewer: Viewer,
        status: StatusController,
        viewports: ViewportController,
        case: CaseController,
        image_layers: ImageLayers,
        box_layers: BoxLayers,
    ) -> None:
        super().__init__(parent)
        self._layers, self._status, self._viewports, self._case = viewer.layers, status, viewports, case
        self._image_layers, self._box_layers = image_layers, box_layers
        self._image_ids: set[str] = set()
        self._view_key: tuple | None = None
        self._layer_view_keys: WeakKeyDictionary[Layer, tuple | None] = WeakKeyDictionary()
        self._reorder_timer = QTimer(self, interval=0, singleShot=True, timeout=self._reorder_layers)
        events = self._layers.events
        for event in (events.inserted, events.reordered):
            event.connect(self._on_layers_changed)
        events.connect(self._on_any_event)
        self._image_layers.added.connect(lambda layer: layer.metadata.update({VIEW_LAYER_KEY: True}))
        self._viewports.layout_changed.connect(self._on_layout_changed)
        self._viewports.changed.connect(self._update_view_layers)

    @property
    def _user_layers(self) -> list[Layer]:
        return [layer for layer in self._layers if self._get_rank(layer) not in (_IMAGE, _BOXES)]

    def _on_layers_changed(self) -> None:
        for layer in filter(is_view_layer, self._layers):
            self._layer_view_keys.setdefault(layer, self._view_key)
        self._reorder_timer.start()

    def _on_any_event(self, event: Any) -> None:
        if event.type in ("opacity", "blending"):
            self._reorder_timer.start()

    def _on_layout_changed(self) -> None:
        """Hide the user's layers when another case opens, because they belong to the previous one."""
        if self._viewports.all and self._case.stacks.keys() != self._image_ids:
            self._image_ids = set(self._case.stacks)
            for layer in self._user_layers if self._case.layer_affine is None else ():
                layer.visible = False
        self._reorder_timer.start()

    def _update_view_layers(self) -> None:
        """Hide copies of other views: napari's only slider follows the active viewport's slice."""
        view_key = None
        if viewport := self._viewports.active:
            view_key = viewport.stack.fingerprint, viewport.stack.orientation, viewport.affine.tobytes()
        if view_key != self._view_key:
            self._view_key = view_key
            for layer in filter(is_view_layer, self._user_layers):
                layer.visible = (
                    layer.ndim == 3 and view_key is not None and self._layer_view_keys.get(layer) == view_key
                )

    def _get_rank(self, layer: Layer) -> int | None:
        if self._box_layers.owns_layer(layer):
            return _BOXES
        if self._image_layers.owns_layer(layer):
            return _IMAGE
        if layer is self._image_layers.external_layer:
            return _EXTERNAL_IMAGE
        is_opaque = (
            isinstance(layer, Image) and layer.opacity == 1 and layer.blending in _OPAQUE_BLENDING_MODES
        )
        return _UNDERLAY if is_opaque else None

    def _reorder_layers(self) -> None:
        if not self._viewports.all:
            return
        ranks = {
            index: rank for index, rank in enumerate(map(self._get_rank, self._layers)) if rank is not None
        }
        moves = dict(zip(ranks, sorted(ranks, key=ranks.__getitem__), strict=True))
        if lowered_layers := [
            self._layers[old_index] for new_index, old_index in moves.items() if old_index > new_index
        ]:
            selected = set(self._layers.selection)
            self._layers.move_multiple([moves.get(index, index) for index in range(len(self._layers))])
            self._layers.selection = selected
            opaque_layers = [
                layer for layer in lowered_layers if layer.visible and self._get_rank(layer) == _UNDERLAY
            ]
            if opaque_layers and self._case.layer_affine is None:
                self._status.show_message(
                    f"{opaque_layers[0].name} would hide the study, so it was moved beneath it. "
                    "To see both, lower its opacity and move it up."
                )
