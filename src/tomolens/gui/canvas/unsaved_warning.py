"""The banner above the canvas that is shown while autosave is failing."""

from napari import Viewer
from qtpy.QtCore import QEvent, QObject, QTimer

from tomolens.gui.napari_private import get_canvas_widget, get_main_window
from tomolens.gui.widgets.factories import WARNING_STYLE, ask_confirmation, create_label
from tomolens.workflows.reading.autosave import Autosave

_RETRY_INTERVAL_MS = 1000


class UnsavedWarning(QObject):
    """Also retries the save, and asks for confirmation before the window closes with unsaved findings."""

    def __init__(self, parent: QObject, viewer: Viewer, autosave: Autosave) -> None:
        super().__init__(parent)
        self._autosave, self._window = autosave, get_main_window(viewer)
        self.banner = create_label()
        self.banner.setStyleSheet(WARNING_STYLE)
        self.banner.hide()
        get_canvas_widget(viewer).parentWidget().layout().insertWidget(0, self.banner)
        self._is_close_confirmed = False
        self._window.installEventFilter(self)
        QTimer(self, interval=_RETRY_INTERVAL_MS, timeout=self._refresh).start()

    def eventFilter(self, _window: QObject, event: QEvent) -> bool:
        if event.type() != QEvent.Type.Close or self._is_close_confirmed or self._autosave.is_closed:
            return False
        self._autosave.flush()
        if not self._autosave.failure_message:
            return False
        event.ignore()
        ask_confirmation(
            self._window, self._message, "Close and lose it", "Keep the window open", self._close_window
        )
        return True

    @property
    def _message(self) -> str:
        return f"Your work is not saved; export it to keep it. {self._autosave.failure_message}"

    def _refresh(self) -> None:
        if has_failed := bool(self._autosave.failure_message):
            self.banner.setText(self._message)
            self._autosave.retry()
        self.banner.setVisible(has_failed)

    def _close_window(self) -> None:
        self._is_close_confirmed = True
        self._window.close()
