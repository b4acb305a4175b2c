"""A gauge for a slice's quality score."""

import math

from napari import Viewer
from qtpy.QtCore import QPointF, QRectF, QSizeF, Qt
from qtpy.QtGui import QColor, QConicalGradient, QPainter, QPaintEvent, QPen
from qtpy.QtWidgets import QWidget

from tomolens.gui.widgets.factories import get_theme_color, set_tooltip

_POOR_COLOR, _FAIR_COLOR, _GOOD_COLOR = "#e5534b", "#e8b339", "#2fb477"
_CENTER = Qt.AlignmentFlag.AlignCenter


class Gauge(QWidget):
    """A semicircular gauge from 0 to 1. The needle is hidden while `value` is None."""

    def __init__(self, viewer: Viewer, width_px: int) -> None:
        super().__init__()
        self._viewer = viewer
        self._is_large = width_px > 100
        self.value: float | None = None
        self.setFixedSize(width_px, width_px // 2 + (44 if self._is_large else 4))

    @property
    def text(self) -> str:
        return "\N{EN DASH}" if self.value is None else f"{self.value:.2f}"

    def set_quality(self, quality: float | str | None) -> None:
        """Display a score, the reason why there is none (str), or an unknown score (None)."""
        self.value = None if isinstance(quality, str) else quality
        set_tooltip(self, quality if isinstance(quality, str) else "TomoQA score of the displayed slice")
        self.update()

    def paintEvent(self, _event: QPaintEvent) -> None:
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        arc_width = max(4.0, self.width() / 14)
        radius = (self.width() - arc_width) / 2 - 1
        center = QPointF(self.width() / 2, self.width() / 2)
        text_color = get_theme_color(self._viewer, "text")

        def get_point(value: float, length: float) -> QPointF:
            return center - QPointF(math.cos(value * math.pi), math.sin(value * math.pi)) * length

        gradient = QConicalGradient(center, -1)
        for position, color in ((0, _GOOD_COLOR), (0.25, _FAIR_COLOR), (0.5, _POOR_COLOR)):
            gradient.setColorAt(position, QColor(color))
        painter.setOpacity(0.3 if self.value is None else 1)
        painter.setPen(QPen(gradient, arc_width, Qt.PenStyle.SolidLine, Qt.PenCapStyle.FlatCap))
        painter.drawArc(
            QRectF(center - QPointF(radius, radius), center + QPointF(radius, radius)), 0, 180 * 16
        )
        painter.setOpacity(1)
        painter.setPen(QPen(text_color, 1))
        if self._is_large:
            for tenth in range(11):
                painter.drawLine(
                    get_point(tenth / 10, radius - arc_width * 0.8),
                    get_point(tenth / 10, radius - arc_width * 1.15),
                )
            for limit in (0, 1):
                painter.drawText(
                    QRectF(get_point(limit, radius) + QPointF(-10, 2), QSizeF(20, 16)), _CENTER, str(limit)
                )
            font = painter.font()
            font.setPixelSize(24)
            painter.setFont(font)
            painter.drawText(QRectF(0, center.y() + 10, self.width(), 32), _CENTER, self.text)
        if self.value is not None:
            painter.setPen(
                QPen(text_color, max(1.6, arc_width / 5), Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap)
            )
            painter.drawLine(center, get_point(self.value, radius))
            painter.setBrush(text_color)
            painter.drawEllipse(center, arc_width / 4, arc_width / 4)
        painter.end()
