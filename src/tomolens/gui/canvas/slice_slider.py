"""The slice slider, with markers on the slices that have lesions and a plot of the known quality scores."""

from napari import Viewer
from qtpy.QtCore import QPointF, QRectF
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF, QWheelEvent
from qtpy.QtWidgets import QSizePolicy, QWidget

from tomolens.gui.canvas.mouse import MouseController
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.quality import QualityController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.widgets.colors import get_marker_color
from tomolens.gui.widgets.factories import get_theme_color, set_tooltip

_MARGIN_PX = 8
_PLOT_HEIGHT_PX = 20
_TRACK_Y_PX = 27
_SNAP_DISTANCE_PX = 5


class SliceSlider(QWidget):
    """Replaces napari's slider, which decodes every slice that it passes on the GUI thread."""

    def __init__(
        self,
        viewer: Viewer,
        viewports: ViewportController,
        annotations: AnnotationController,
        quality: QualityController,
        mouse: MouseController,
    ) -> None:
        super().__init__()
        self._viewer, self._viewports, self._annotations = viewer, viewports, annotations
        self._quality, self._mouse = quality, mouse
        self.setFixedHeight(36)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        set_tooltip(self, "Drag to change slice. Triangles mark lesions and candidates. Dots plot quality.")
        for signal in (viewports.changed, annotations.changed, quality.changed):
            signal.connect(self.update)

    @property
    def lesion_slices(self) -> dict[int, str]:
        """The marker color of each slice that has a lesion or a candidate, by slice index."""
        viewport = self._viewports.active
        annotations = self._annotations.get_for_stack(viewport.stack) if viewport else []
        return {
            annotation.finding.lesion.slice: get_marker_color(annotation.finding)
            for annotation in annotations
        }

    @property
    def qualities(self) -> dict[int, float]:
        viewport = self._viewports.active
        return self._quality.get_slice_scores(viewport.stack) if viewport else {}

    def get_slice_x(self, index: float) -> float:
        return _MARGIN_PX + (index + 0.5) * self._slice_width

    def mousePressEvent(self, event: QMouseEvent) -> None:
        x = event.position().x()
        nearest = min(self.lesion_slices, key=lambda index: abs(self.get_slice_x(index) - x), default=None)
        if nearest is not None and abs(self.get_slice_x(nearest) - x) <= _SNAP_DISTANCE_PX:
            self._viewports.go_to_slice(nearest)
        else:
            self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._viewports.go_to_slice(int((event.position().x() - _MARGIN_PX) // self._slice_width))

    def wheelEvent(self, event: QWheelEvent) -> None:
        self._mouse.scroll_slices(event.angleDelta().y())

    def paintEvent(self, _event: QPaintEvent) -> None:
        if (viewport := self._viewports.active) is None:
            return
        background_color, track_color, accent_color, text_color = (
            get_theme_color(self._viewer, name) for name in ("foreground", "secondary", "current", "text")
        )
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        width = self.width() - 2 * _MARGIN_PX
        painter.fillRect(QRectF(_MARGIN_PX, 1, width, _PLOT_HEIGHT_PX), background_color)
        painter.fillRect(QRectF(_MARGIN_PX, _TRACK_Y_PX - 1.5, width, 3), track_color)
        slab = viewport.rendered.slice_range
        slab_color = QColor(accent_color)
        slab_color.setAlpha(110)
        painter.fillRect(
            QRectF(
                self.get_slice_x(slab[0] - 0.5), 1, max(1.5, len(slab) * self._slice_width), _PLOT_HEIGHT_PX
            ),
            slab_color,
        )

        points = {
            index: QPointF(self.get_slice_x(index), 3 + (1 - value) * (_PLOT_HEIGHT_PX - 4))
            for index, value in self.qualities.items()
        }
        painter.setPen(QPen(text_color, 1))
        painter.setBrush(text_color)
        for index, point in points.items():
            painter.drawEllipse(point, 1, 1)
            if index - 1 in points:  # no line is drawn across slices that were not scored
                painter.drawLine(points[index - 1], point)

        painter.setBrush(accent_color)
        painter.drawEllipse(QPointF(self.get_slice_x(viewport.requested_index), _TRACK_Y_PX), 6, 6)
        painter.setPen(QPen(QColor("#20232a"), 0.8))
        for index, color in self.lesion_slices.items():
            apex = QPointF(self.get_slice_x(index), _TRACK_Y_PX - 1)
            painter.setBrush(QColor(color))
            painter.drawPolygon(QPolygonF([apex, apex + QPointF(-5, 9), apex + QPointF(5, 9)]))
        painter.end()

    @property
    def _slice_width(self) -> float:
        viewport = self._viewports.active
        return max(self.width() - 2 * _MARGIN_PX, 1) / (len(viewport.stack) if viewport else 1)
