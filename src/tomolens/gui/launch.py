"""Starts napari with the panels docked."""

import gc
import os
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import napari
from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtWidgets import QTabWidget

from tomolens.core.stack_info import ImageType
from tomolens.gui.interpreter import prioritize_gui_thread
from tomolens.gui.napari_private import get_layer_docks, get_main_window, suppress_qt_deprecation_notice
from tomolens.gui.panels.cases import CasesPanel
from tomolens.gui.panels.lesions import LesionsPanel
from tomolens.gui.panels.quality import QualityPanel
from tomolens.gui.panels.training.panel import TrainingPanel
from tomolens.gui.session import ViewerSession, get_session
from tomolens.gui.widgets.duplicate_panels import raise_panel
from tomolens.io.read import AnyPath

_PANELS = {"Lesions": LesionsPanel, "Quality": QualityPanel, "Cases": CasesPanel, "Train": TrainingPanel}
_PANEL_WIDTH_PX = 350


def view(
    path: AnyPath | Iterable[AnyPath] | None = None,
    boxes: AnyPath | None = None,
    *,
    paths: AnyPath | None = None,
    view: str | None = None,
    image_type: ImageType | None = None,
    model: AnyPath | None = None,
    device: str | None = None,
    show: bool = True,
) -> napari.Viewer:
    """Open a study in napari with the panels docked, and return once it is on screen.

    It does not block: in a script, call `napari.run()` after it. Input errors appear in the panel.

    Parameters
    ----------
    path
        Image files or directories.
    boxes
        A lesion table (TomoLens, Duke or detector output), or a DICOM SR that TomoLens wrote.
    paths
        Duke's file-paths table, if it is not in the directory of `boxes`.
    view
        The view of a single image, such as "lcc".
    image_type
        "dbt" or "mammogram", for files whose metadata gives no image type.
    model
        A model directory or a training run directory. The default is the bundled model.
    device
        "cuda", "mps" or "cpu"; by default the first of those that is usable.
    show
        Whether to show the window.
    """
    suppress_qt_deprecation_notice()
    warnings.filterwarnings("ignore", "System theme detection requires a Qt6 backend")
    # Without an X11 resource name Qt parses the program's arguments, which crashes PyQt5 5.15.13.
    os.environ.setdefault("RESOURCE_NAME", "tomolens")
    viewer = napari.Viewer(title="TomoLens", show=False)
    session = get_session(viewer)
    session.frame_pacer.install(get_main_window(viewer))
    session.models.set_device(device)
    images = [path] if isinstance(path, str | os.PathLike) else list(path or ())
    if images or boxes:
        session.loader.open_paths(images, boxes, paths_table=paths, view=view, image_type=image_type)
    else:
        import_module("tomolens.io.dicom.series")  # preloaded, so that the first file opens quickly
    if model is not None:
        session.models.require_model(model)
    dock_panels(viewer)
    for dock in get_layer_docks(viewer):  # the Window menu shows them again
        dock.hide()
    window = get_main_window(viewer)
    window.statusBar().hide()  # it shows 0-based slices and rendered values, not stored ones
    if show:
        viewer.show()
        window.resize(window.screen().availableSize())  # for a display with no window manager
        window.showMaximized()
    napari.layers.Shapes()  # the first layer is slow to create, so do that while the files load
    _wait_until_open(session)
    if session.models.manifest is None:
        session.models.set_model(model)  # repeats the error, which opening the study may have replaced
    session.canvas.setFocus()
    return viewer


def run_viewer(
    path: AnyPath | Iterable[AnyPath] | None = None,
    boxes: AnyPath | None = None,
    *,
    classify: bool = False,
    find_lesions: bool = False,
    **options: Any,
) -> int:
    """Call `view` and run the event loop until the window closes.

    `classify` classifies all lesions, and `find_lesions` searches the displayed images.
    """
    with prioritize_gui_thread():
        session = get_session(view(path, boxes, **options))
        gc.freeze()  # the window's objects too
        if classify:
            session.inference.classify_all()
        if find_lesions:
            session.search.find_lesions()
        napari.run()
        session.close()
    return 0


def _wait_until_open(session: ViewerSession) -> None:
    """Process events until the requested study is displayed or has failed to open."""
    loop, timer = QEventLoop(), QTimer(interval=10)
    timer.timeout.connect(lambda: None if session.is_opening else loop.quit())
    timer.start()
    loop.exec()
    timer.stop()


def dock_panels(viewer: napari.Viewer) -> None:
    """Dock the panels that are not yet open, as tabs on the right, and raise Lesions."""
    window = get_main_window(viewer)
    window.setTabPosition(Qt.DockWidgetArea.RightDockWidgetArea, QTabWidget.TabPosition.North)
    docks = [
        viewer.window.add_dock_widget(panel_class(viewer), name=name, area="right", tabify=True)
        for name, panel_class in _PANELS.items()
        if not any(isinstance(widget, panel_class) for widget in viewer.window.dock_widgets.values())
    ]
    if docks:
        window.resizeDocks(docks[:1], [_PANEL_WIDTH_PX], Qt.Orientation.Horizontal)
    raise_panel(
        next(widget for widget in viewer.window.dock_widgets.values() if isinstance(widget, LesionsPanel))
    )
