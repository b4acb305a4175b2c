"""Text and lines over the canvas, drawn in screen pixels so that zooming does not scale them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from qtpy.QtCore import QEvent, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from tomolens.core import formatting
from tomolens.core.greyscale import Window
from tomolens.core.lesion import Outline
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.heat_map import format_heat_map_legend, paint_heat_map
from tomolens.gui.canvas.mouse import TOOL_HINTS, MouseController
from tomolens.gui.controllers.annotations import Annotation, AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.explanation import ExplanationController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.widgets.colors import get_marker_color
from tomolens.workflows.reading.worklist import is_case_done

_TEXT, _SECONDARY_TEXT, _WARNING, _ACTIVE, _RULER = "#f0f1f2", "#a9afb8", "#ffc23d", "#6f8cf0", "#ffe680"
_INACTIVE = "#30343c"
_Align = Qt.AlignmentFlag


@dataclass(eq=False)
class Overlay(QWidget):
    """A transparent widget that covers the canvas."""

    _canvas: QWidget
    _status: StatusController
    _worklist: WorklistController
    _viewports: ViewportController
    _case: CaseController
    _annotations: AnnotationController
    _inference: InferenceController
    _explanation: ExplanationController
    _camera: Camera
    _mouse: MouseController

    def __post_init__(self) -> None:
        super().__init__(self._canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent")
        self._canvas.installEventFilter(self)
        self.case_text = ""
        self._case.changed.connect(self._update_case_text)
        sources = (
            self._viewports,
            self._annotations,
            self._inference,
            self._case,
            self._mouse,
            self._explanation,
        )
        signals = (self._camera.moved, self._camera.mode_changed, self._status.cancelled)
        for signal in (*signals, *(source.changed for source in sources)):
            signal.connect(self.update)
        self.resize(self._canvas.size())
        self.show()

    def eventFilter(self, canvas: QWidget, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.resize(canvas.size())
        return False

    def get_corner_lines(self, viewport: Viewport) -> list[tuple[str, str]]:
        """Return the (text, color) of each line in the corner of `viewport`."""
        stack, settings, info = viewport.stack, viewport.rendered.settings, viewport.stack.info
        slices = viewport.rendered.slice_range
        position_text = (
            formatting.format_slice(stack, viewport.slice_index) if len(stack) > 1 else info.kind_description
        )
        lines = [(formatting.format_view(stack), _TEXT if info.view else _WARNING), (position_text, _TEXT)]
        if len(slices) > 1:
            lines.append((f"Slab of {slices[0] + 1} to {slices[-1] + 1}", _TEXT))
        if info.refusal_message:
            lines.append((f"{info.kind_description}: not scored", _WARNING))
        if info.synthetic:
            lines.append(("Synthetic", _WARNING))
        if info.burned_in_annotation and not settings.names_shown:
            lines.append(("Masked outside the breast", _WARNING))
        if settings.distortion:
            lines.append(("Distorted preview", _WARNING))
        if viewport.rendered.error_message:
            lines.append(("This slice cannot be read", _WARNING))
        elif viewport is self._viewports.active and isinstance(
            window := settings.get_window(stack, viewport.slice_index), Window
        ):
            lines.append((f"W {window.width:.4g}  L {window.centre:.4g}", _SECONDARY_TEXT))
        if self._case.names_shown and info.patient_name:
            lines.append((info.patient_name, _TEXT))
        return lines

    def paintEvent(self, _event: QPaintEvent) -> None:
        if self._viewports.active is None:
            return
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        hint = "Press F to return to reading"
        if self._camera.is_slice_mode:
            heat_map = self._explanation.heat_map
            hint = format_heat_map_legend(heat_map.values) if heat_map else TOOL_HINTS[self._mouse.tool]
            for viewport in self._viewports.visible:
                self._paint_viewport(painter, viewport)
            if (gesture := self._mouse.gesture) and gesture.points is not None:
                self._paint_dashed_polygon(painter, gesture.viewport, gesture.points)
            if not self._annotations.boxes_shown:
                _draw_label(
                    painter, "Boxes are hidden: H shows them", QPointF(self.width() / 2 - 90, 4), _WARNING
                )
        _draw_label(painter, hint, QPointF(4, self.height() - 4), _SECONDARY_TEXT, _Align.AlignBottom)
        corner = QPointF(self.width() - 4, self.height() - 4)
        _draw_label(painter, self.case_text, corner, _TEXT, _Align.AlignBottom | _Align.AlignRight)
        painter.end()

    def _update_case_text(self) -> None:
        worklist, self.case_text = self._worklist, ""
        if (case := worklist.current_case) and worklist.case_index is not None:
            position = f"Case {worklist.case_index + 1} of {len(worklist.cases)}"
            parts = (
                position,
                case.patient_id[:40],
                case.study_date,
                "\N{CHECK MARK} done" * is_case_done(case),
            )
            self.case_text = " \N{MIDDLE DOT} ".join(filter(None, parts))

    def _map_polygon(self, viewport: Viewport, stored: np.ndarray) -> QPolygonF:
        return QPolygonF(
            [QPointF(x, y) for y, x in self._camera.map_to_canvas(viewport.map_to_world(stored)).tolist()]
        )

    def _paint_viewport(self, painter: QPainter, viewport: Viewport) -> None:
        _, rows, columns = viewport.stack.shape
        frame = self._map_polygon(viewport, np.array([[0, 0], [rows, columns]])).boundingRect()
        if len(self._viewports.visible) > 1:  # the frame shows which image the corner text belongs to
            painter.setPen(QPen(QColor(_ACTIVE if viewport is self._viewports.active else _INACTIVE), 1))
            painter.drawRect(frame)
        if (visible_frame := frame.intersected(QRectF(self.rect()))).width() > 60:
            corner, alignment = visible_frame.topLeft() + QPointF(4, 4), _Align.AlignLeft
            if viewport.stack.info.side == "l":  # opposite the chest wall, where there is no tissue
                corner, alignment = visible_frame.topRight() + QPointF(-4, 4), _Align.AlignRight
            for index, (text, color) in enumerate(self.get_corner_lines(viewport)):
                bounds = _draw_label(painter, text, corner, color, alignment, large=index == 0)
                corner += QPointF(0, bounds.height())
        if self._annotations.boxes_shown:
            for annotation in self._annotations.get_for_stack(viewport.stack):
                self._paint_annotation(painter, viewport, annotation, frame)
        for box in self._annotations.get_provisional_boxes(viewport.stack):
            if box.slice in viewport.rendered.slice_range:
                self._paint_dashed_polygon(painter, viewport, box.corners)
        for ruler in self._mouse.rulers:
            if ruler.viewport is viewport and ruler.rendered.slice_index == viewport.slice_index:
                line = self._map_polygon(viewport, ruler.endpoints)
                painter.setPen(QPen(QColor(_RULER), 1.2))
                painter.drawPolyline(line)
                for end in (0, 1):
                    painter.drawEllipse(line[end], 2, 2)
                _draw_label(painter, ruler.text, line[1] + QPointF(6, 6), _RULER)

    def _paint_annotation(
        self, painter: QPainter, viewport: Viewport, annotation: Annotation, frame: QRectF
    ) -> None:
        finding, lesion, annotations = annotation.finding, annotation.finding.lesion, self._annotations
        color = get_marker_color(finding)
        if lesion.outline and annotations.outlines_shown:
            painter.setPen(QPen(QColor(color), 1))
            for contour in _find_contours(lesion.outline, viewport.slice_index):
                painter.drawPolyline(self._map_polygon(viewport, contour))
        if lesion.slice not in viewport.rendered.slice_range:
            return
        if annotations.selected is annotation and (heat_map := self._explanation.heat_map):
            paint_heat_map(painter, heat_map.values, self._map_polygon(viewport, heat_map.box.corners))
        box = self._map_polygon(viewport, lesion.corners)
        caption = f"{annotation.number} {formatting.format_result(finding)}".strip()
        if self._inference.is_scoring(finding.id):
            caption = f"{annotation.number} \N{HORIZONTAL ELLIPSIS}"
        if lesion.slice != viewport.slice_index:  # in the slab, but not drawn by the Shapes layer
            painter.setPen(QPen(QColor(color), 1.2, Qt.PenStyle.DashLine))
            painter.drawPolygon(box)
            caption += f" (slice {lesion.slice + 1})"
        bounds = box.boundingRect()
        if not bounds.intersects(QRectF(self.rect())):
            return
        _draw_label(
            painter, caption, bounds.topLeft() - QPointF(1, 4), color, _Align.AlignBottom, clip_rect=frame
        )
        if annotations.selected is annotation:
            for corner in range(4):
                painter.fillRect(
                    QRectF(box[corner] - QPointF(2.5, 2.5), box[corner] + QPointF(2.5, 2.5)), QColor(_TEXT)
                )
            size_text = formatting.format_lesion_size(viewport.stack, lesion)
            _draw_label(painter, size_text, bounds.bottomLeft() + QPointF(-1, 4), _TEXT, clip_rect=frame)

    def _paint_dashed_polygon(self, painter: QPainter, viewport: Viewport, stored: np.ndarray) -> None:
        painter.setPen(QPen(QColor(_TEXT), 1.2, Qt.PenStyle.DashLine))
        painter.drawPolygon(self._map_polygon(viewport, stored))


def _draw_label(
    painter: QPainter,
    text: str,
    corner: QPointF,
    color: str,
    anchor: Qt.AlignmentFlag = _Align.AlignLeft,
    *,
    large: bool = False,
    clip_rect: QRectF | None = None,
) -> QRectF:
    """Draw `text` on a dark background, so that it is legible over bright tissue, and return its bounds."""
    if not text:
        return QRectF()
    painter.save()
    font = painter.font()
    font.setPixelSize(15 if large else 11)
    font.setBold(large)
    painter.setFont(font)
    width, height = painter.fontMetrics().horizontalAdvance(text) + 6, painter.fontMetrics().height() + 1
    left = corner.x() - (width if anchor & _Align.AlignRight else 0)
    if clip_rect is not None:  # otherwise it could appear to label the other breast
        left = max(min(left, clip_rect.right() - width), min(left, clip_rect.left()))
    area = QRectF(left, corner.y() - (height if anchor & _Align.AlignBottom else 0), width, height)
    painter.fillRect(area, QColor(0, 0, 0, 170))
    painter.setPen(QColor(color))
    painter.drawText(area, _Align.AlignCenter, text)
    painter.restore()
    return area


@lru_cache(maxsize=128)
def _find_contours(outline: Outline, index: int) -> list[np.ndarray]:
    """Return the contours of `outline` on slice `index`, in stored coordinates."""
    from skimage.measure import approximate_polygon, find_contours

    if not 0 <= index - outline.first_slice < len(outline.mask):
        return []
    contours = find_contours(np.pad(outline.mask[index - outline.first_slice], 1), 0.5)
    return [
        approximate_polygon(contour, 0.5) + np.array([outline.top, outline.left]) - 0.5
        for contour in contours
    ]
