"""Drives a real viewer window with Qt mouse and key events."""

import csv
import time
from itertools import pairwise
from unittest import mock

import numpy as np
from qtpy.QtCore import QEvent, QMimeData, QPoint, QPointF, Qt, QUrl
from qtpy.QtGui import QDragEnterEvent, QDropEvent, QMouseEvent, QWheelEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QFileDialog, QLabel, QPushButton

from tomolens.gui.napari_private import get_main_window, get_viewer_widget
from tomolens.gui.session import get_session

LEFT, RIGHT, NO_BUTTON = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton, Qt.MouseButton.NoButton
NO_MODIFIER, CTRL, SHIFT = (
    Qt.KeyboardModifier.NoModifier,
    Qt.KeyboardModifier.ControlModifier,
    Qt.KeyboardModifier.ShiftModifier,
)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout_s} s."
        QApplication.processEvents()
        time.sleep(0.003)  # unlike QTest.qWait, this releases the GIL for the worker threads


class ViewerDriver:
    """Image points are stored (row, column) coordinates; canvas points are (y, x)."""

    def __init__(self, viewer):
        self.viewer, self.session, self.window = viewer, get_session(viewer), get_main_window(viewer)
        self.is_open = True
        self.window.destroyed.connect(lambda: setattr(self, "is_open", False))
        self.window.setGeometry(0, 0, 1366, 768)
        self.process_events()

    @property
    def findings(self):
        return [annotation.finding for annotation in self.session.annotations.listed]

    @property
    def message(self):
        return self.get_panel("Lesions").status.message.text()

    def process_events(self):
        for _ in range(3):
            QApplication.processEvents()

    def wait_until_idle(self):
        self.process_events()
        wait_until(lambda: not self.session.is_busy)
        self.process_events()

    def has_panel(self, name):
        return any(title.startswith(name) for title in self.viewer.window.dock_widgets)

    def get_panel(self, name):
        dock_widgets = self.viewer.window.dock_widgets
        return next(panel for title, panel in dock_widgets.items() if title.startswith(name))

    def show_panel(self, name):
        self.get_panel(name).parent().raise_()
        self.process_events()
        return self.get_panel(name)

    def get_panel_text(self, name):
        return "\n".join(
            widget.text() for widget in self.show_panel(name).findChildren(QLabel) if widget.isVisible()
        )

    def get_viewport(self, view=None):
        viewports = self.session.viewports.all
        return (
            next(viewport for viewport in viewports if viewport.stack.info.view == view)
            if view
            else self.session.viewports.active
        )

    def map_to_canvas(self, point, view=None):
        return self.session.camera.map_to_canvas(self.get_viewport(view).map_to_world(point))

    def get_button(self, text):
        visible_buttons = (
            widget for widget in self.window.findChildren(QPushButton) if not widget.visibleRegion().isEmpty()
        )
        return next(widget for widget in visible_buttons if widget.text() == text)

    def click_button(self, text):
        self.process_events()
        QTest.mouseClick(self.get_button(text), LEFT)

    def trigger_menu_item(self, button, item, path=None):
        """Trigger the menu item that starts with `item`, and return `path` from its file dialog."""
        menu = self.get_button(button).menu()
        menu.popup(QPoint(0, 0))
        action = next(action for action in menu.actions() if action.text().startswith(item))
        dialog_results = {
            "getOpenFileName": lambda *_: (str(path), ""),
            "getOpenFileNames": lambda *_: ([str(path)], ""),
            "getSaveFileName": lambda *_: (str(path), ""),
            "getExistingDirectory": lambda *_: str(path),
        }
        with mock.patch.multiple(QFileDialog, **dialog_results):
            QTest.mouseClick(menu, LEFT, pos=menu.actionGeometry(action).center())
        self.wait_until_idle()

    def select_combo_item(self, combo, text):
        """Select the item that starts with `text`, using the arrow keys."""
        target_index = next(index for index in range(combo.count()) if combo.itemText(index).startswith(text))
        combo.showPopup()
        for _ in range(abs(target_index - combo.currentIndex())):
            QTest.keyClick(
                combo.view(), Qt.Key.Key_Down if target_index > combo.currentIndex() else Qt.Key.Key_Up
            )
        QTest.keyClick(combo.view(), Qt.Key.Key_Return)

    def click_list_row(self, widget, row):
        widget.scrollToItem(widget.item(row))
        QTest.mouseClick(widget.viewport(), LEFT, pos=widget.visualItemRect(widget.item(row)).center())

    def press_key(self, name, modifiers=NO_MODIFIER):
        key = getattr(Qt.Key, f"Key_{name}")
        QTest.keyClick(self.window.focusWidget() or self.session.canvas, key, modifiers)

    def scroll_wheel(self, notches, point, modifiers=NO_MODIFIER):
        """Send a wheel event at `point`. Positive `notches` scroll down."""
        position = QPointF(point[1], point[0])
        angle_delta = QPoint(0, -120 * notches)
        event = QWheelEvent(
            position,
            position,
            QPoint(),
            angle_delta,
            NO_BUTTON,
            modifiers,
            Qt.ScrollPhase.NoScrollPhase,
            False,
        )
        QApplication.sendEvent(self.session.canvas, event)

    def send_mouse_event(self, event_type, point, button=LEFT, modifiers=NO_MODIFIER):
        position = QPointF(point[1], point[0])
        changed_button = NO_BUTTON if event_type == "Move" else button
        held_buttons = NO_BUTTON if event_type == "ButtonRelease" else button
        event = QMouseEvent(
            getattr(QEvent.Type, f"Mouse{event_type}"),
            position,
            position,
            changed_button,
            held_buttons,
            modifiers,
        )
        QApplication.sendEvent(self.session.canvas, event)

    def click(self, point):
        self.drag(point)

    def drag(self, *points, button=LEFT, modifiers=NO_MODIFIER):
        self.send_mouse_event("ButtonPress", points[0], button, modifiers)
        for start, end in pairwise(points):
            for point in np.linspace(start, end, 3)[1:]:
                self.send_mouse_event("Move", point, button, modifiers)
                time.sleep(0.012)  # vispy drops moves that come within 10 ms of each other
                self.process_events()
        self.send_mouse_event("ButtonRelease", points[-1], button, modifiers)
        self.process_events()

    def draw_box(self, lesion, view=None):
        """Draw a box on the displayed slice and return its finding."""
        self.press_key("M")
        self.drag(*self.map_to_canvas(lesion.corners[[0, 2]], view))
        self.press_key("B")
        return self.session.annotations.selected.finding

    def drop_files(self, *paths, wait=True):
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
        arguments = Qt.DropAction.CopyAction, data, LEFT, NO_MODIFIER
        QApplication.sendEvent(get_viewer_widget(self.viewer), QDragEnterEvent(QPoint(50, 50), *arguments))
        QApplication.sendEvent(get_viewer_widget(self.viewer), QDropEvent(QPointF(50, 50), *arguments))
        if wait:
            self.wait_until_idle()

    def grab_canvas(self):
        """Return the OpenGL canvas without the overlay, with shape (rows, columns, 3)."""
        self.process_events()
        return self.viewer.screenshot(flash=False)[..., :3]


def get_center(lesion):
    return lesion.corners.mean(axis=0)


def read_csv_rows(table):
    with table.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))
