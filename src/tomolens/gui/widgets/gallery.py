"""A grid of image crops with captions."""

from collections.abc import Iterable

import numpy as np
from qtpy.QtCore import QSize, Qt
from qtpy.QtWidgets import QListWidget, QListWidgetItem

from tomolens.gui.widgets.factories import create_icon, create_pixmap


class Gallery(QListWidget):
    def __init__(self, icon_size_px: int) -> None:
        super().__init__(
            iconSize=QSize(icon_size_px, icon_size_px), spacing=2, focusPolicy=Qt.FocusPolicy.NoFocus
        )
        self.setMinimumHeight(icon_size_px + 30)
        self.setViewMode(QListWidget.ViewMode.IconMode)
        self.setMovement(QListWidget.Movement.Static)
        self.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setStyleSheet("QListWidget { font-size: 8pt; background: transparent; border: none }")

    def show_crops(self, crops: Iterable[tuple[np.ndarray, str]]) -> None:
        """Replace the items with `crops`: pairs of a (rows, columns) uint8 image and its caption."""
        self.clear()
        for crop, caption in crops:
            self.addItem(QListWidgetItem(create_icon(create_pixmap(crop, self.iconSize().width())), caption))
