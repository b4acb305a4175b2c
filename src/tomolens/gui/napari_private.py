"""Every use of napari's private API, so that a napari release can break only this module."""

from collections.abc import Callable
from typing import Any

from napari import Viewer
from napari._qt import qt_main_window
from napari.layers import Layer, Shapes
from napari.utils.events import EventEmitter
from npe2 import PluginManager
from qtpy.QtWidgets import QMainWindow, QWidget


def unwrap_viewer(viewer: Any) -> Viewer:
    """Unwrap the proxy that napari passes to plugins, which breaks `is` and warns on private access."""
    return getattr(viewer, "__wrapped__", viewer)


def get_main_window(viewer: Viewer) -> QMainWindow:
    return viewer.window._qt_window


def get_viewer_widget(viewer: Viewer) -> QWidget:
    """Return the parent widget of the canvas and the sliders, which `Viewer.close` closes first."""
    return viewer.window._qt_viewer


def get_canvas_widget(viewer: Viewer) -> QWidget:
    return get_viewer_widget(viewer).canvas.native


def get_drop_targets(viewer: Viewer) -> list[QWidget]:
    return [get_viewer_widget(viewer), get_viewer_widget(viewer)._welcome_widget]


def get_sliders_widget(viewer: Viewer) -> QWidget:
    return get_viewer_widget(viewer).dims


def get_layer_docks(viewer: Viewer) -> list[QWidget]:
    return [get_viewer_widget(viewer).dockLayerControls, get_viewer_widget(viewer).dockLayerList]


def connect_before_napari(emitter: EventEmitter, callback: Callable[[], None]) -> None:
    """Connect `callback` as a napari function, since napari calls those first regardless of `position`."""

    def wrapper() -> None:
        callback()

    wrapper.__module__ = "napari.tomolens"
    emitter.connect(wrapper, position="first")


def set_layer_drawn(viewer: Viewer, layer: Layer, drawn: bool) -> None:
    """Include or skip `layer` in rendering without hiding it, which would disable its tools."""
    node = get_viewer_widget(viewer).canvas.layer_to_visual[layer].node
    if node.visible != drawn:
        node.visible = drawn


def end_drag(layer: Layer) -> None:
    """Abort the drag in progress in the current tool of `layer`."""
    layer._mouse_drag_gen.clear()
    layer._persisted_mouse_event.clear()
    if isinstance(layer, Shapes):
        layer._finish_drawing()


def is_drawing_hidden_shape(layer: Layer) -> bool:
    """Return whether the shape being drawn is not displayed, in which case the next mouse move raises."""
    return isinstance(layer, Shapes) and layer._is_creating and layer._selected_box is None


def set_writer_priority(plugin_name: str, *, is_default: bool) -> None:
    """Move a plugin's writers to the start or the end of npe2's list, whose first match is the default."""
    writers = PluginManager.instance()._contrib._writers
    writers.sort(key=lambda entry: (entry[-1].plugin_name == plugin_name) != is_default)


def suppress_qt_deprecation_notice() -> None:
    """Hide napari's PyQt5 notice, on which the user cannot act because TomoLens selects the Qt binding."""
    qt_main_window.SHOW_QT_WARNING = False
