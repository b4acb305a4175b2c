"""The page that displays the result of the readiness check."""

from collections.abc import Callable

from qtpy.QtWidgets import QPlainTextEdit, QWidget

from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.gallery import Gallery
from tomolens.workflows.training.readiness import Readiness

_MAX_CROPS = 200


class ReadinessPage(QWidget):
    """`enable_option` is called with the name of the `TrainingData` flag that the user accepts."""

    def __init__(self, enable_option: Callable[[str], object]) -> None:
        super().__init__()
        self.errors = ui.create_label(style=ui.WARNING_STYLE)
        self.summary, self.warnings = ui.create_label(), ui.create_label(small=True)
        self.bad_rows = QPlainTextEdit(readOnly=True, maximumHeight=96, styleSheet="font-size: 8pt")
        self._skip_button = ui.create_button("Skip these rows", lambda: enable_option("skip_bad_rows"))
        self._per_file_button = ui.create_button(
            "Each image is of another patient", lambda: enable_option("patient_per_file")
        )
        self._caption = ui.create_label(small=True, bold=True)
        self.gallery = Gallery(68)
        errors = self.errors, self._per_file_button, self.bad_rows, self._skip_button
        body = ui.create_column(4, *errors, self.summary, self.warnings, self._caption)
        self.setLayout(
            ui.create_column(ui.create_scroll_area(ui.create_column(body, self.gallery, expand=1)))
        )
        self.show_readiness(None)

    def show_readiness(self, readiness: Readiness | None) -> None:
        report = readiness or Readiness()
        hint = "Check shows the crops, the classes, bad rows, and the time and memory that a run needs."
        self.summary.setText("\n".join(report.lines()) if readiness else hint)
        ui.set_optional_text(self.errors, "\n".join(report.errors))
        ui.set_optional_text(self.warnings, "\n".join(report.warnings))
        self.bad_rows.setPlainText(ui.truncate_lines(report.bad_rows))
        self.bad_rows.setVisible(bool(report.bad_rows))
        self._skip_button.setVisible(bool(report.bad_rows and report.errors))
        self._per_file_button.setVisible(report.needs_patient_ids)
        crops = report.crops[:: 1 + len(report.crops) // _MAX_CROPS]
        prefix = f"{len(crops)} of the" if len(crops) < len(report.crops) else "The"
        self._caption.setText(f"{prefix} input crops" if crops else "")
        self.gallery.show_crops(crops)
