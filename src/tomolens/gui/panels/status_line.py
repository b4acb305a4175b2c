"""The status message and task progress that every panel displays."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QProgressBar, QSizePolicy, QWidget

from tomolens.gui.controllers.status import StatusController
from tomolens.gui.widgets import factories as ui

_PROGRESS_STEPS = 1000  # a byte count would overflow QProgressBar's 32-bit range


class StatusLine(QWidget):
    def __init__(self, status: StatusController) -> None:
        super().__init__()
        self._status = status
        self._displayed_message = "", False
        self.message, self.stage = ui.create_label(small=True), ui.create_label(small=True)
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.message.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.progress_bar = QProgressBar(textVisible=False, maximumHeight=6, maximum=_PROGRESS_STEPS)
        progress = ui.create_column(self.stage, self.progress_bar, spacing=0)
        self.progress_row = ui.create_container(
            ui.create_row(progress, ui.create_button("Cancel", status.cancel), expand=0)
        )
        self.setLayout(ui.create_column(self.message, self.progress_row, spacing=2))
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        status.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        status = self._status
        if (status.message, status.is_warning) != self._displayed_message:
            self._displayed_message = status.message, status.is_warning
            self.message.setText(status.message)
            self.message.setStyleSheet("font-size: 9pt;" + (ui.WARNING_STYLE if status.is_warning else ""))
        self.message.setVisible(bool(status.message))
        self.progress_row.setVisible(status.displayed_activity is not None)
        if activity := status.displayed_activity:
            stage, completed, total = activity
            self.stage.setText(f"{stage}\N{HORIZONTAL ELLIPSIS}")
            # Qt's indeterminate mode is avoided: each of its animation frames also redraws the canvas.
            self.progress_bar.setValue(_PROGRESS_STEPS * completed // total if total else 0)
