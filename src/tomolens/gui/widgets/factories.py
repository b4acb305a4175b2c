"""Factory functions for the widgets and layouts that the panels and bars share."""

import html
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from napari import Viewer
from napari.utils.theme import get_theme
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QIcon, QImage, QPixmap
from qtpy.QtWidgets import (
    QComboBox,
    QDialog,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QMenu,
    QMessageBox,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

LayoutItem: TypeAlias = QWidget | QLayout | int | None
"""An integer is a spacing in pixels, and None is a stretch."""

WARNING_STYLE = "background: #ffe2a8; color: #3d2b00; border-radius: 3px; padding: 4px"
_MAX_LINES = 1000
_get_cached_theme = cache(get_theme)


class ShortcutAction(Protocol):
    @property
    def run(self) -> Callable[[], object]: ...

    @property
    def shortcut_text(self) -> str: ...


def create_label(
    text: str = "", *, small: bool = False, bold: bool = False, wrap: bool = True, style: str = ""
) -> QLabel:
    """Create a plain-text label, which never interprets markup from a file or a user."""
    widget = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    widget.setStyleSheet(
        ("font-size: 8pt;" if small else "") + ("font-weight: bold;" if bold else "") + style
    )
    if wrap:
        widget.setMinimumWidth(1)  # otherwise a long path widens the panel
    return widget


def truncate_lines(lines: list[str]) -> str:
    """Join at most `_MAX_LINES` lines and count the others: more would stall a text box."""
    omitted_count = len(lines) - _MAX_LINES
    return "\n".join([*lines[:_MAX_LINES], *[f"And {omitted_count:,} more."] * (omitted_count > 0)])


def set_optional_text(label: QLabel, text: str) -> None:
    """Set the text of `label`, and hide the label while the text is empty."""
    label.setText(text)
    label.setVisible(bool(text))


def set_tooltip(widget: QWidget, text: str) -> None:
    widget.setToolTip(f"<p>{html.escape(text)}</p>".replace("\n", "<br>") if text else "")


def create_button(
    text: str, action: ShortcutAction | Callable[[], object], tooltip: str = "", *, checkable: bool = False
) -> QPushButton:
    """Create a button that never takes the focus, so keyboard shortcuts still reach the canvas."""
    widget = QPushButton(text, checkable=checkable, focusPolicy=Qt.FocusPolicy.NoFocus)
    run = action if callable(action) else action.run
    set_tooltip(widget, tooltip if callable(action) else f"{tooltip or text} ({action.shortcut_text})")
    widget.clicked.connect(lambda: run())
    return widget


def create_combo_box(
    on_select: Callable[[Any], object], tooltip: str = "", *, focusable: bool = False
) -> QComboBox:
    """Create a combo box that calls `on_select` with the data of the item that the user selects."""
    focus = Qt.FocusPolicy.StrongFocus if focusable else Qt.FocusPolicy.NoFocus
    box = QComboBox(focusPolicy=focus, minimumWidth=60)
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    ignore_wheel_events(box)
    box.activated.connect(lambda: on_select(box.currentData()))
    set_tooltip(box, tooltip)
    return box


def set_combo_items(combo: QComboBox, labels: Mapping[str, str], current_value: str) -> None:
    """Offer `labels` by value and select `current_value`, which is appended if `labels` lacks it."""
    items = {**labels, current_value: labels.get(current_value, current_value)}
    if [(combo.itemData(index), combo.itemText(index)) for index in range(combo.count())] != [*items.items()]:
        combo.clear()
        for value, text in items.items():
            combo.addItem(text, value)
    combo.setCurrentIndex(list(items).index(current_value))


def ignore_wheel_events(widget: QWidget) -> None:
    """Prevent scrolling a page from changing the value of the field under the cursor."""
    widget.wheelEvent = lambda event: event.ignore()


def create_menu_button(text: str, populate_menu: Callable[[QMenu], object]) -> QPushButton:
    """Create a button whose menu is rebuilt by `populate_menu` each time it opens."""
    widget = QPushButton(text, focusPolicy=Qt.FocusPolicy.NoFocus)
    menu = QMenu(widget)
    menu.aboutToShow.connect(menu.clear)
    menu.aboutToShow.connect(lambda: populate_menu(menu))
    widget.setMenu(menu)
    widget.setStyleSheet("QPushButton { padding-right: 14px }")
    return widget


def add_menu_action(
    menu: QMenu, text: str, on_trigger: Callable[[], object], *, enabled: bool = True
) -> None:
    action = menu.addAction(text.replace("&", "&&"))
    action.setEnabled(enabled)
    action.triggered.connect(lambda: on_trigger())


def ask_confirmation(
    parent: QWidget, text: str, confirm_label: str, cancel_label: str, on_confirm: Callable[[], object]
) -> None:
    """Confirm an irreversible operation without blocking. Enter and Esc select `cancel_label`."""
    box = QMessageBox(parent, windowTitle="TomoLens", textFormat=Qt.TextFormat.PlainText, text=text)
    box.addButton(confirm_label, QMessageBox.ButtonRole.DestructiveRole).clicked.connect(lambda: on_confirm())
    box.setDefaultButton(box.addButton(cancel_label, QMessageBox.ButtonRole.RejectRole))
    open_dialog(box)


def set_dialog_layout(dialog: QDialog, *items: LayoutItem) -> QPushButton:
    """Lay out `items` above Cancel and OK buttons, and return the OK button."""
    ok_button = create_button("OK", dialog.accept)
    buttons = create_row(None, create_button("Cancel", dialog.reject), ok_button)
    dialog.setLayout(create_column(*items, buttons))
    dialog.layout().setContentsMargins(10, 10, 10, 10)
    return ok_button


def open_dialog(dialog: QDialog) -> None:
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.open()


def create_row(*items: LayoutItem, spacing: int = 4, expand: int | None = None) -> QHBoxLayout:
    """Lay out `items` horizontally. The item at index `expand` takes the remaining space."""
    return _populate_layout(QHBoxLayout(spacing=spacing), items, expand)


def create_column(*items: LayoutItem, spacing: int = 5, expand: int | None = None) -> QVBoxLayout:
    return _populate_layout(QVBoxLayout(spacing=spacing), items, expand)


def create_container(layout: QLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def create_scroll_area(layout: QLayout) -> QScrollArea:
    """Wrap `layout` in a scroll area, so that it never increases the window's minimum height."""
    area = QScrollArea(widgetResizable=True, focusPolicy=Qt.FocusPolicy.NoFocus)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setWidget(create_container(layout))
    return area


def set_panel_layout(panel: QWidget, *items: LayoutItem, expand: int | None = None) -> None:
    """Lay out a dock panel vertically, with the margins common to all panels."""
    panel.setLayout(create_column(*items, expand=expand))
    panel.layout().setContentsMargins(4, 8, 4, 2)
    panel.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
    panel.setMinimumWidth(330)
    stop_key_propagation(panel)


def stop_key_propagation(widget: QWidget) -> None:
    """Stop unhandled key events in `widget` from reaching the viewer, where Enter accepts a candidate."""
    widget.keyPressEvent = lambda event: event.accept()


def create_pixmap(pixels: np.ndarray, size_px: int) -> QPixmap:
    """Scale a (rows, columns) uint8 image to fit a square of side `size_px`."""
    rows, columns = pixels.shape
    data = pixels.tobytes()
    return QPixmap.fromImage(QImage(data, columns, rows, columns, QImage.Format.Format_Grayscale8)).scaled(
        size_px, size_px, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
    )


def create_icon(pixmap: QPixmap) -> QIcon:
    """Create an icon that Qt does not tint when its item is selected."""
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon


def get_theme_color(viewer: Viewer, name: str) -> QColor:
    """Return the color `name` of the viewer's theme, such as "text", "primary" or "current"."""
    return QColor(*getattr(_get_cached_theme(viewer.theme), name).as_rgb_tuple(alpha=False))


def _populate_layout(layout: Any, items: tuple[LayoutItem, ...], expand: int | None) -> Any:
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, int):
            layout.addSpacing(item)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    if expand is not None:
        layout.setStretch(expand, 1)
    return layout
