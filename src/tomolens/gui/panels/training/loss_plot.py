"""A plot of loss by epoch, drawn with QPainter because importing matplotlib would stall the GUI."""

import math
from itertools import pairwise

from napari import Viewer
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen
from qtpy.QtWidgets import QWidget

from tomolens.gui.panels.training.controller import LossCurves
from tomolens.gui.widgets import factories as ui

# Both colors are legible in napari's light and dark themes.
_SERIES = {"loss": ("training", "#2f8fe0"), "validation_loss": ("validation", "#e0761f")}
_LEFT, _RIGHT = Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignRight


class LossPlot(QWidget):
    """The last of `curves` is drawn opaque, and those of earlier folds translucent."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__(minimumHeight=150, maximumHeight=150, styleSheet="font-size: 8pt")
        self._viewer = viewer
        self.curves: LossCurves = []

    def paintEvent(self, _event: QPaintEvent) -> None:
        series = [
            (color, curve is self.curves[-1], points)
            for curve in self.curves
            for name, (_, color) in _SERIES.items()
            if (points := [(point.epoch, y) for point in curve if _is_finite(y := getattr(point, name))])
        ]
        if not series:
            return
        epochs, losses = zip(*(point for *_, points in series for point in points), strict=True)
        first_epoch, last_epoch, min_loss, max_loss = min(epochs), max(epochs), min(losses), max(losses)
        text_px = self.fontMetrics().height()
        area = QRectF(self.rect()).adjusted(44, text_px + 4, -6, -text_px - 2)
        with QPainter(self) as painter:
            painter.setPen(ui.get_theme_color(self._viewer, "primary"))
            painter.drawRect(area)
            painter.setPen(ui.get_theme_color(self._viewer, "text"))
            y_axis_area = QRectF(0, area.top(), area.left() - 4, area.height())
            painter.drawText(y_axis_area, _RIGHT, f"{max_loss:.3g}")
            painter.drawText(y_axis_area, _RIGHT | Qt.AlignmentFlag.AlignBottom, f"{min_loss:.3g}")
            x_axis_area, legend_area = area.translated(0, area.height() + 2), area.translated(0, -area.top())
            painter.drawText(x_axis_area, _LEFT, str(first_epoch))
            painter.drawText(
                x_axis_area, Qt.AlignmentFlag.AlignHCenter, f"epoch ({self.curves[-1][-1].fold_label})"
            )
            painter.drawText(x_axis_area, _RIGHT, str(last_epoch))
            for (name, color), alignment in zip(_SERIES.values(), (_LEFT, _RIGHT), strict=True):
                if any(color == series_color for series_color, *_ in series):
                    painter.setPen(QColor(color))
                    painter.drawText(legend_area, alignment, f"{name} loss")
            x_scale, y_scale = (
                area.width() / (last_epoch - first_epoch or 1),
                area.height() / (max_loss - min_loss or 1),
            )
            for color, is_latest, points in series:
                painter.setRenderHint(QPainter.RenderHint.Antialiasing, is_latest)
                painter.setOpacity(1 if is_latest else 0.3)
                painter.setPen(QPen(QColor(color), 2 if is_latest else 1))
                offsets = [((x - first_epoch) * x_scale, (min_loss - y) * y_scale) for x, y in points]
                positions = [area.bottomLeft() + QPointF(*offset) for offset in offsets]
                painter.drawLines([QLineF(*ends) for ends in pairwise(positions)])  # polylines are slow
                if is_latest:
                    painter.drawEllipse(positions[-1], 1.5, 1.5)


def _is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)
