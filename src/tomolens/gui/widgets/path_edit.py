"""A text field for paths, with a Browse button."""

import os
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QLineEdit, QWidget

from tomolens.gui.widgets.factories import create_button, create_row

_TABLE_FILTER = "Tables (*.csv *.tsv *.txt *.xlsx);;All files (*)"


class PathEdit(QWidget):
    """Holds table paths or, if `is_directory`, directories. Semicolons separate `multiple` paths."""

    edited = Signal()

    def __init__(self, placeholder: str, *, is_directory: bool = False, multiple: bool = False) -> None:
        super().__init__()
        self._is_directory, self._multiple = is_directory, multiple
        self._assigned_names: list[str] = []
        self.line_edit = QLineEdit(placeholderText=placeholder)
        self.line_edit.textEdited.connect(lambda: self.edited.emit())
        self.setLayout(
            create_row(
                self.line_edit, create_button("\N{HORIZONTAL ELLIPSIS}", self._browse, "Browse"), spacing=2
            )
        )

    @property
    def paths(self) -> tuple[Path, ...]:
        """Absolute paths. `os.path` is used because `Path` raises for an overlong name or unknown ~user."""
        text = self.line_edit.text()
        if text == "; ".join(self._assigned_names):  # unedited: keep semicolons and quotes in names
            names = self._assigned_names
        else:
            parts = text.split(";") if self._multiple and not os.path.exists(text) else [text]  # noqa: PTH110
            names = [part.strip(' "') for part in parts]  # Windows' "Copy as path" adds the quotes
        return tuple(Path(os.path.expanduser(name)).absolute() for name in names if name)  # noqa: PTH111

    @property
    def path(self) -> Path | None:
        return next(iter(self.paths), None)

    def set_paths(self, *paths: Path | str | None) -> None:
        self._assigned_names = [str(path) for path in paths if path]
        self.line_edit.setText("; ".join(self._assigned_names))

    def _browse(self) -> None:
        initial_path = str(self.path or "")
        if self._is_directory:
            names = [QFileDialog.getExistingDirectory(self, "Choose a folder", initial_path)]
        elif self._multiple:
            names = QFileDialog.getOpenFileNames(self, "Choose tables", initial_path, _TABLE_FILTER)[0]
        else:
            names = [QFileDialog.getOpenFileName(self, "Choose a table", initial_path, _TABLE_FILTER)[0]]
        if any(names):
            self.set_paths(*names)
            self.edited.emit()
