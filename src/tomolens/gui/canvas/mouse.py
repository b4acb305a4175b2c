"""Mouse input on the canvas: the wheel, the current tool, and the gesture that a press starts."""

import sys
from collections.abc import Iterator
from typing import Literal

import numpy as np
from napari import Viewer
from qtpy.QtCore import QEvent, QObject, Qt, Signal
from qtpy.QtGui import QMouseEvent, QWheelEvent

from tomolens.core.finding import Finding
from tomolens.gui.canvas import gestures
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.napari_private import end_drag, get_canvas_widget, is_drawing_hidden_shape

Tool = Literal["browse", "mark", "window", "ruler", "outline"]

CONTROL_KEY_NAME = "Cmd" if sys.platform == "darwin" else "Ctrl"  # Qt and napari swap them on macOS
TOOL_HINTS: dict[Tool, str] = {
    "browse": f"Wheel: slice · {CONTROL_KEY_NAME}+wheel: zoom · Drag: pan · Right-drag: window",
    "mark": "Click a mass to outline and classify it, or drag a box",
    "window": "Drag sideways for contrast, up or down for brightness",
    "ruler": "Drag to measure; click to clear",
    "outline": "Draw a loop to add it to the selected lesion; with Shift, to subtract it",
}

_ANGLE_PER_NOTCH = 120
_HIT_TOLERANCE_PX = 5
_MIN_DRAG_PX = 4
_Cursor = Qt.CursorShape


class MouseController(QObject):
    """Leaves events to napari outside slice mode, and while a layer is in one of napari's drawing modes."""

    changed = Signal()

    def __init__(
        self,
        parent: QObject,
        viewer: Viewer,
        viewports: ViewportController,
        annotations: AnnotationController,
        camera: Camera,
    ) -> None:
        super().__init__(parent)
        self._canvas, self._selection = get_canvas_widget(viewer), viewer.layers.selection
        self._viewports, self._annotations, self._camera = viewports, annotations, camera
        self.tool: Tool = "browse"
        self.gesture: gestures.Gesture | None = None
        self.rulers: list[gestures.Ruler] = []
        # napari's shape tools raise if the slice or the shapes change during a drag, so keys are ignored.
        self.is_napari_dragging = False
        self._has_dragged, self._wheel_remainder = False, 0
        self._canvas.installEventFilter(self)
        viewports.layout_changed.connect(self._discard_stale_gestures)
        viewer.mouse_drag_callbacks.append(self._monitor_napari_drag)

    def set_tool(self, tool: Tool) -> None:
        self.tool, self.gesture = tool, None
        if layer := self._selection.active:
            layer.mode = "pan_zoom"
        if tool == "mark":
            self._viewports.prefetch_slices(fill_cache=True)
        self._canvas.setCursor(self._get_tool_cursor())
        self.changed.emit()

    def scroll_slices(self, angle: int) -> None:
        """Change the slice by a wheel rotation of `angle`, in eighths of a degree."""
        self._wheel_remainder += angle  # a trackpad sends fractions of a notch
        notch_count = int(self._wheel_remainder / _ANGLE_PER_NOTCH)
        self._wheel_remainder -= notch_count * _ANGLE_PER_NOTCH
        self._viewports.step_slice(-notch_count)

    def eventFilter(self, _canvas: QObject, event: QEvent) -> bool:
        if not isinstance(event, QMouseEvent | QWheelEvent):
            return False
        viewports, self.is_napari_dragging = self._viewports, False
        if viewports.active is None or not self._camera.is_slice_mode:
            return False
        point = np.array([event.position().y(), event.position().x()])
        viewport = self._camera.get_viewport_at(point) or viewports.active
        is_napari_tool = self._selection.active is not None and self._selection.active.mode != "pan_zoom"
        self.is_napari_dragging = is_napari_tool and bool(event.buttons() & Qt.MouseButton.LeftButton)
        if isinstance(event, QWheelEvent):
            self._on_wheel(event, viewport, point)
            return True
        if is_napari_tool:
            if event.type() == QEvent.Type.MouseButtonPress:  # keep the displayed slice during the drag
                viewports.activate(viewport)
                if viewports.cine_timer.isActive():
                    viewports.toggle_cine()
                viewports.go_to_slice(viewport.slice_index)
            return False
        match event.type():
            case QEvent.Type.MouseButtonPress if self.gesture is None or event.buttons() == event.button():
                self._canvas.setFocus()
                viewports.activate(viewport)
                self.gesture, self._has_dragged = self._create_gesture(event, viewport, point), False
            case QEvent.Type.MouseMove if self.gesture is None:
                self._canvas.setCursor(self._get_cursor(viewport, point))
                return False  # napari's status bar follows the cursor
            case QEvent.Type.MouseMove if gesture := self.gesture:
                self._has_dragged |= bool(np.abs(point - gesture.start).max() >= _MIN_DRAG_PX)
                if self._has_dragged:
                    gesture.drag(point)
                    if isinstance(gesture, gestures.Ruler) and gesture not in self.rulers:
                        self.rulers.append(gesture)
            case QEvent.Type.MouseButtonRelease if gesture := self.gesture:
                self.gesture = None
                gesture.finish_drag() if self._has_dragged else gesture.click()
            case QEvent.Type.MouseButtonDblClick if self.tool == "browse":
                viewports.set_layout("one" if viewports.layout != "one" else "all")
        self.changed.emit()
        return True

    def _monitor_napari_drag(self, _viewer: object, _event: object) -> Iterator[None]:
        """End the drag if the slice or case changes. Viewer callbacks receive a move before the tool does."""
        layer, viewport = self._selection.active, self._viewports.active
        index = viewport and viewport.slice_index
        while layer is not None:
            yield
            has_changed = self._viewports.active is not viewport or (
                viewport and viewport.slice_index != index
            )
            if has_changed or is_drawing_hidden_shape(layer):
                end_drag(layer)
                return

    def _on_wheel(self, event: QWheelEvent, viewport: Viewport, point: np.ndarray) -> None:
        angle = event.angleDelta().y()
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self._camera.zoom_by(1.2 ** (angle / _ANGLE_PER_NOTCH), point)
        elif self.gesture is None and not self.is_napari_dragging:
            self._viewports.activate(viewport)
            self.scroll_slices(angle)

    def _create_gesture(self, event: QMouseEvent, viewport: Viewport, point: np.ndarray) -> gestures.Gesture:
        arguments, annotations = (self._camera, viewport, point), self._annotations
        if event.button() == Qt.MouseButton.LeftButton and (hit := self._hit_test(viewport, point)):
            annotations.select(hit[0].id)
            return gestures.ResizeGesture(*arguments, annotations, *hit)
        match {Qt.MouseButton.LeftButton: self.tool, Qt.MouseButton.RightButton: "window"}.get(
            event.button()
        ):
            case "mark":
                return gestures.MarkGesture(*arguments, annotations)
            case "window":
                return gestures.WindowGesture(*arguments, self._viewports)
            case "ruler":
                return gestures.Ruler(*arguments, self.rulers.clear)
            case "outline":
                add = not event.modifiers() & Qt.KeyboardModifier.ShiftModifier
                return gestures.LassoGesture(*arguments, annotations, add)
        return gestures.PanGesture(*arguments, annotations)

    def _hit_test(self, viewport: Viewport, point: np.ndarray) -> tuple[Finding, np.ndarray] | None:
        """Return the smallest box under `point` and the edges to drag: those near `point`, or else all."""
        if self.tool not in ("browse", "mark") or not self._annotations.boxes_shown:
            return None
        stored = viewport.map_to_stored(self._camera.map_to_world(point))
        tolerance = np.abs(
            viewport.map_to_stored(self._camera.map_to_world(point + _HIT_TOLERANCE_PX)) - stored
        )
        findings = [annotation.finding for annotation in self._annotations.get_for_stack(viewport.stack)]
        findings = [finding for finding in findings if finding.lesion.slice in viewport.rendered.slice_range]
        for finding in sorted(findings, key=lambda finding: finding.lesion.width * finding.lesion.height):
            low, high = finding.lesion.corners[[0, 2]]
            if ((stored >= low - tolerance) & (stored <= high + tolerance)).all():
                margin = np.minimum(tolerance, (high - low) / 4)  # a small box keeps a draggable center
                edges = np.array([stored <= low + margin, stored >= high - margin])
                return finding, edges if edges.any() else ~edges
        return None

    def _get_tool_cursor(self) -> Qt.CursorShape:
        return _Cursor.ArrowCursor if self.tool in ("browse", "window") else _Cursor.CrossCursor

    def _get_cursor(self, viewport: Viewport, point: np.ndarray) -> Qt.CursorShape:
        if (hit := self._hit_test(viewport, point)) is None:
            return self._get_tool_cursor()
        direction = np.diff(hit[1].astype(float), axis=0)[0]
        dy, dx = np.sign(np.round(viewport.map_to_world(direction) - viewport.map_to_world([0, 0]), 6))
        if dy and dx:
            return _Cursor.SizeFDiagCursor if dy == dx else _Cursor.SizeBDiagCursor
        return _Cursor.SizeVerCursor if dy else _Cursor.SizeHorCursor if dx else _Cursor.SizeAllCursor

    def _discard_stale_gestures(self) -> None:
        self.rulers[:] = [ruler for ruler in self.rulers if ruler.viewport in self._viewports.all]
        if self.gesture and self.gesture.viewport not in self._viewports.all:
            self.gesture = None
