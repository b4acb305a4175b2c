"""Draws an occlusion map in two colors over its image region."""

import numpy as np
from qtpy.QtCore import QPointF
from qtpy.QtGui import QImage, QPainter, QPolygonF, QTransform

_POSITIVE_COLOR, _NEGATIVE_COLOR = (255, 120, 30), (60, 150, 255)
_MAX_ALPHA = 150
_MIN_FULL_SCALE = 0.25  # in logits, so that negligible values are not amplified into a pattern


def format_heat_map_legend(values: np.ndarray) -> str:
    odds_ratio = np.exp(_get_full_scale(values))
    return f"Orange raised the score and blue lowered it; full colour changes the odds {odds_ratio:.1f}-fold"


def paint_heat_map(painter: QPainter, values: np.ndarray, corners: QPolygonF) -> None:
    """Draw `values` between the four canvas `corners`, given clockwise from `values[0, 0]`."""
    rows, columns = values.shape
    colors = np.where(values[..., None] > 0, _POSITIVE_COLOR, _NEGATIVE_COLOR)
    data = (
        np.dstack([colors, _MAX_ALPHA * np.abs(values) / _get_full_scale(values)]).astype(np.uint8).tobytes()
    )
    column_step, row_step = (corners[1] - corners[0]) / columns, (corners[3] - corners[0]) / rows
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    painter.setTransform(
        QTransform(
            column_step.x(), column_step.y(), row_step.x(), row_step.y(), corners[0].x(), corners[0].y()
        )
    )
    painter.drawImage(QPointF(), QImage(data, columns, rows, 4 * columns, QImage.Format.Format_RGBA8888))
    painter.restore()


def _get_full_scale(values: np.ndarray) -> float:
    return max(float(np.abs(values).max()), _MIN_FULL_SCALE)
