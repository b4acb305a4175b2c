"""Keeps one dock widget per panel class."""

from napari import Viewer
from qtpy.QtCore import QEvent, QObject, QTimer
from qtpy.QtWidgets import QWidget

from tomolens.gui.napari_private import get_main_window


class DuplicatePanelFilter(QObject):
    """Replaces a newly docked duplicate of a panel by raising the existing one, which keeps its state.

    napari identifies a dock widget by name, and its Plugins menu, `add_plugin_dock_widget` and
    `dock_panels` each give the same panel a different one.
    """

    def __init__(self, parent: QObject, viewer: Viewer) -> None:
        super().__init__(parent)
        self._viewer = viewer
        self._timer = QTimer(self, interval=0, singleShot=True, timeout=self._remove_duplicates)
        get_main_window(viewer).installEventFilter(self)

    def eventFilter(self, _window: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ChildAdded:
            self._timer.start()
        return False

    def _remove_duplicates(self) -> None:
        first_panels: dict[type, QWidget] = {}
        for panel in list(self._viewer.window.dock_widgets.values()):
            if not type(panel).__module__.startswith("tomolens."):
                continue
            if (first_panel := first_panels.setdefault(type(panel), panel)) is not panel:
                self._viewer.window.remove_dock_widget(panel)
                raise_panel(first_panel)


def raise_panel(panel: QWidget) -> None:
    """Show the dock widget of `panel` as the current tab."""
    dock = panel.parentWidget()
    dock.show()
    dock.raise_()
    QTimer.singleShot(0, dock.raise_)  # a visible window creates its tab bar on the next event loop pass
