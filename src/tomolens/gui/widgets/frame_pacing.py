"""Coalesces the repaints that one state change causes into a single frame."""

from qtpy.QtCore import QCoreApplication, QEvent, QObject, QTimer
from qtpy.QtWidgets import QWidget

_MAX_LAYOUT_DEPTH = 8  # a size change propagates one parent per pass


class FramePacer(QObject):
    """Defers a repaint until pending list and layout updates are processed.

    With an OpenGL canvas, every repaint composites the whole window. Over a remote desktop that takes
    tens of milliseconds, and a progress bar would request one at each step.
    """

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._window: QWidget | None = None
        self._is_drawing = False
        self._frame_timer = QTimer(self, interval=0, singleShot=True, timeout=self._draw_frame)

    def install(self, window: QWidget) -> None:
        """Start pacing `window`. Only for a window that TomoLens created, never for its host's."""
        self._window = window
        window.installEventFilter(self)

    @property
    def is_installed(self) -> bool:
        return self._window is not None

    @property
    def is_busy(self) -> bool:
        return self._frame_timer.isActive()

    def eventFilter(self, _window: QObject, event: QEvent) -> bool:
        if (
            event.type() != QEvent.Type.UpdateRequest
            or self._is_drawing
            or self._frame_timer.signalsBlocked()
        ):
            return False
        if not self.is_busy:
            self._frame_timer.start()
        return True

    def _draw_frame(self) -> None:
        for _ in range(_MAX_LAYOUT_DEPTH):
            QCoreApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        self._is_drawing = True
        try:
            QCoreApplication.sendEvent(self._window, QEvent(QEvent.Type.UpdateRequest))
        finally:
            self._is_drawing = False
