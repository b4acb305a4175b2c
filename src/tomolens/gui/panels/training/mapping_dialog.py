"""A dialog that maps a table's columns and label values, and joins a pathology sheet to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

from pydantic import ValidationError
from qtpy.QtWidgets import QComboBox, QDialog, QFormLayout, QPlainTextEdit, QWidget

from tomolens.core.errors import TomoLensError, format_error
from tomolens.core.progress import ProgressCallback
from tomolens.gui.controllers.tasks import BackgroundTask, WorkerPool
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.path_edit import PathEdit
from tomolens.io.tables.columns import REQUIRED_COLUMNS, match_standard_columns
from tomolens.io.tables.mapping import LabelClass, PathologySheet, TableMapping, normalize_value
from tomolens.io.tables.sheet import list_all_columns
from tomolens.workflows.rows import read_label_classes, read_table_columns, unmatched_pathology

_MAPPED_COLUMNS = (*REQUIRED_COLUMNS, "patient_id", "label", "view", "subtype", "image_type", "link")
_JOIN_KEY_COUNT = 3
_MAX_LABEL_VALUES = 100  # more indicates that a free-text column was selected


@dataclass
class _TableContents:
    """The columns and label values that can be read under the current mapping."""

    columns: list[str] = field(default_factory=list)
    workbook_columns: list[str] = field(default_factory=list)
    sheet_columns: list[str] = field(default_factory=list)
    labels: dict[str, LabelClass | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class MappingDialog(QDialog):
    """Each edit updates `mapping` and reads the tables again in the background."""

    def __init__(self, parent: QWidget, pool: WorkerPool, table: Path, mapping: TableMapping) -> None:
        super().__init__(parent, windowTitle=f"Columns and labels of {table.name}")
        self.mapping = mapping
        self._pool, self._table = pool, table
        self._task: BackgroundTask | None = None
        self.columns = {name: self._create_combo(mapping.columns.get(name, "")) for name in _MAPPED_COLUMNS}
        self.labels: dict[str, QComboBox] = {}
        pathology = mapping.pathology
        self.sheet = PathEdit("Optional; it can be the same workbook")
        self.sheet.set_paths(pathology.path if pathology else None)
        self.sheet.edited.connect(self._update_mapping)
        self.pathology_column = self._create_combo(pathology.column if pathology else "")
        pairs = list(pathology.keys.items()) if pathology else []
        pairs += [("", "")] * (_JOIN_KEY_COUNT - len(pairs))
        self.join_keys = [
            (self._create_combo(table_key), self._create_combo(sheet_key)) for table_key, sheet_key in pairs
        ]
        self.warnings = QPlainTextEdit(readOnly=True, maximumHeight=110)

        columns, join_form, self._labels_form = QFormLayout(), QFormLayout(), QFormLayout()
        for name, combo in self.columns.items():
            columns.addRow(name, combo)
        join_form.addRow("Pathology column", self.pathology_column)
        for key_index, (table_key, sheet_key) in enumerate(self.join_keys):
            join_form.addRow(
                "and" if key_index else "Join where",
                ui.create_row(table_key, ui.create_label("=", wrap=False), sheet_key),
            )
        self._join_form = ui.create_container(join_form)
        right_column = ui.create_column(
            ui.create_label("A separate pathology sheet", bold=True),
            self.sheet,
            self._join_form,
            ui.create_label("Label values", bold=True),
            ui.create_scroll_area(self._labels_form),
        )
        left_column = ui.create_column(ui.create_label("Columns", bold=True), columns, None)
        body = ui.create_row(left_column, right_column, spacing=16, expand=1)
        self.ok_button = ui.set_dialog_layout(self, body, self.warnings)
        self.resize(760, 560)
        self.finished.connect(self._cancel_task)
        self._reload_tables()

    @property
    def is_busy(self) -> bool:
        return bool(self._task and self._task.is_pending)

    def _create_combo(self, selection: str) -> QComboBox:
        combo = ui.create_combo_box(lambda _: self._update_mapping(), focusable=True)
        combo.setMinimumContentsLength(14)
        combo.addItem(selection, selection)
        return combo

    def _update_mapping(self) -> None:
        keys = {table_key.currentData(): sheet_key.currentData() for table_key, sheet_key in self.join_keys}
        keys = {table_key: sheet_key for table_key, sheet_key in keys.items() if table_key and sheet_key}
        pathology_column, sheet = self.pathology_column.currentData(), self.sheet.path
        columns = self.mapping.columns | {name: combo.currentData() for name, combo in self.columns.items()}
        listed_values = set(map(normalize_value, self.labels))
        labels = {
            value: label_class
            for value, label_class in self.mapping.labels.items()
            if normalize_value(value) not in listed_values
        }
        labels |= {value: combo.currentData() for value, combo in self.labels.items()}
        try:
            self.mapping = TableMapping(
                columns={name: column for name, column in columns.items() if column},
                labels={value: label_class for value, label_class in labels.items() if label_class},
                pathology=PathologySheet(path=sheet, column=pathology_column, keys=keys)
                if sheet and pathology_column and keys
                else None,
            )
        except ValidationError:
            self._cancel_task()
            self.warnings.setPlainText("A column is assigned to two fields. Change one of them.")
            self.ok_button.setEnabled(False)
        else:
            self._reload_tables()

    def _reload_tables(self) -> None:
        self._cancel_task()
        is_join_incomplete = bool(self.sheet.path) and not self.mapping.pathology
        self.ok_button.setEnabled(not is_join_incomplete)
        self._join_form.setVisible(bool(self.sheet.path))
        self._task = self._pool.submit(
            partial(_inspect_tables, self._table, self.sheet.path, self.mapping),
            self._show_contents,
            lambda error: self.warnings.setPlainText(format_error(error)),
        )

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()

    def _show_contents(self, contents: _TableContents) -> None:
        matched_columns = match_standard_columns(contents.columns, {})
        for name, combo in self.columns.items():
            _set_choices(
                combo,
                f"({matched_columns.get(name, 'automatic')})",
                [*contents.columns, *contents.workbook_columns],
            )
        _set_choices(self.pathology_column, "(the sheet's column)", contents.sheet_columns)
        for table_key, sheet_key in self.join_keys:
            _set_choices(table_key, "(the table's column)", contents.columns)
            _set_choices(sheet_key, "(the sheet's column)", contents.sheet_columns)
        listed_values = list(contents.labels)[:_MAX_LABEL_VALUES]
        selection = {
            normalize_value(value): label_class for value, label_class in self.mapping.labels.items()
        }
        if listed_values != list(self.labels):
            while self._labels_form.rowCount():
                self._labels_form.removeRow(0)
            self.labels = {
                value: self._create_combo(selection.get(normalize_value(value), ""))
                for value in listed_values
            }
            for value, combo in self.labels.items():
                self._labels_form.addRow(ui.create_label(value[:40], wrap=False), combo)
        for value, combo in self.labels.items():
            default = (
                "automatic" if normalize_value(value) in selection else contents.labels[value] or "unknown"
            )
            _set_choices(combo, f"({default})", list(get_args(LabelClass)))
        self.warnings.setPlainText("\n".join(contents.warnings) or "All label values are mapped.")


def _set_choices(combo: QComboBox, placeholder: str, choices: Iterable[str]) -> None:
    ui.set_combo_items(combo, {"": placeholder} | {choice: choice for choice in choices}, combo.currentData())


def _inspect_tables(
    table: Path, sheet: Path | None, mapping: TableMapping, _: ProgressCallback
) -> _TableContents:
    contents = _TableContents()
    try:
        contents.workbook_columns = list_all_columns(table)
        contents.sheet_columns = list_all_columns(sheet) if sheet else []
        contents.columns = read_table_columns(table, mapping)
        if sheet and not mapping.pathology:
            contents.warnings.append("Choose the sheet's pathology column and the join columns.")
            return contents
        contents.labels = read_label_classes(table, mapping)
        if unknown := [value for value, label_class in contents.labels.items() if label_class is None]:
            contents.warnings.append(
                f"Choose a class for these label values: {', '.join(unknown[:_MAX_LABEL_VALUES])}."
            )
        if not contents.labels:
            contents.warnings.append("No row has a label. Choose the label column, or a pathology sheet.")
        contents.warnings += unmatched_pathology(table, mapping)
    except TomoLensError as error:
        contents.warnings.append(str(error))
    return contents
