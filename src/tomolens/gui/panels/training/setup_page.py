"""The form that builds a `Job`: data, settings and run directory."""

from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QLayout, QWidget

from tomolens.core.errors import TrainingError
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import WorkerPool
from tomolens.gui.panels.training.mapping_dialog import MappingDialog
from tomolens.gui.panels.training.settings_dialog import SettingsDialog
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.path_edit import PathEdit
from tomolens.io.tables.mapping import TableMapping
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.settings import PRESETS

_TABLE_SOURCE, _DUKE_SOURCE, _VIEWER_SOURCE = range(3)
_SOURCE_DESCRIPTIONS = {
    "A table of lesions": "CSV or .xlsx, with a row for each box and its pathology.",
    "A Duke download": "Duke's boxes table, and the folder that its volumes were downloaded into.",
    "The lesions labelled in the viewer": "Every lesion with a pathology, in all the cases that are open.",
}
_PRESET_DESCRIPTIONS = {
    "quick": "Frozen networks on small crops: minutes on a laptop.",
    "paper": "The papers' settings, trained end to end. Requires a GPU.",
    "best": "The bundled model's settings.",
}
_COMPONENTS = {"with_quality": "TomoQA", "with_fusion": "Fusion", "with_cistm": "CISTM"}
_TASKS = {"Classify lesions": "classification", "Find lesions": "detection"}
_DETECTION_DESCRIPTION = (
    "Trains a detector on the boxes, which need no pathology, and adds it to the bundled model, or to the "
    "model in All settings > General > start from."
)


class SetupPage(QWidget):
    edited = Signal()

    def __init__(self, status: StatusController, file_pool: WorkerPool) -> None:
        super().__init__()
        self._status, self._file_pool = status, file_pool
        self._base_job = Job()  # holds the values that have no field on this page
        self.task = ui.create_combo_box(lambda _: self._handle_edit(), focusable=True)
        self.task.addItems(_TASKS)
        self.source = ui.create_combo_box(lambda _: self._reset_data_options(), focusable=True)
        self.source.addItems(_SOURCE_DESCRIPTIONS)
        self.tables = PathEdit("Required", multiple=True)
        self.images = PathEdit("If the table has no image paths", is_directory=True, multiple=True)
        self.paths_table = PathEdit("If it is not beside the boxes")
        self.normal_tables = PathEdit("Optional: a table of files and patients", multiple=True)
        self._normal_fields = ui.create_container(_create_titled_field("Normal images", self.normal_tables))
        self.preset = ui.create_combo_box(lambda _: self._choose_preset(), focusable=True)
        self.preset.setPlaceholderText("custom")
        self.preset.addItems(PRESETS)
        self.components = {name: QCheckBox(title) for name, title in _COMPONENTS.items()}
        self.output_directory = PathEdit("A new folder, or a run to resume", is_directory=True)
        self._source_description = ui.create_label(small=True)
        self._preset_description = ui.create_label(small=True)
        self._mapping_summary = ui.create_label(small=True)
        self._duke_fields = ui.create_container(_create_titled_field("File-paths table", self.paths_table))
        self._file_fields = ui.create_container(
            ui.create_column(
                _create_titled_field("Table", self.tables),
                _create_titled_field("Images", self.images),
                self._duke_fields,
                ui.create_button(
                    "Columns and labels\N{HORIZONTAL ELLIPSIS}",
                    self._edit_mapping,
                    "Also joins a pathology sheet",
                ),
                self._mapping_summary,
            )
        )
        settings_button = ui.create_button("All settings\N{HORIZONTAL ELLIPSIS}", self._edit_settings)
        presets = ui.create_row(self.preset, settings_button, expand=0)
        self._component_fields = ui.create_container(ui.create_row(*self.components.values(), None))
        body = ui.create_column(
            *(4, ui.create_row(ui.create_label("Task", bold=True, wrap=False), self.task, expand=1)),
            *(
                2,
                ui.create_label("Data", bold=True),
                self.source,
                self._source_description,
                self._file_fields,
                self._normal_fields,
            ),
            *(6, ui.create_label("Models", bold=True), presets, self._preset_description),
            self._component_fields,
            *(6, ui.create_label("Run folder", bold=True), self.output_directory, None),
        )
        self.setLayout(ui.create_column(ui.create_scroll_area(body)))

        self.tables.edited.connect(self._reset_data_options)
        for field in (self.images, self.paths_table, self.normal_tables, self.output_directory):
            field.edited.connect(self._handle_edit)
        for checkbox in self.components.values():
            checkbox.clicked.connect(self._handle_edit)
        self.show_job(Job(settings=PRESETS["quick"]))

    @property
    def from_viewer(self) -> bool:
        """Whether the lesions come from the viewer, in which case `build_job` sets no table."""
        return self.source.currentIndex() == _VIEWER_SOURCE

    @property
    def _is_detection(self) -> bool:
        return _TASKS[self.task.currentText()] == "detection"

    def build_job(self) -> Job:
        """Build a job from the form. Raises `TrainingError` if the selected components are invalid."""
        files: dict[str, Any] = {"tables": (), "images": (), "paths_table": None, "mapping": None}
        if not self.from_viewer:
            files = {"tables": self.tables.paths, "images": self.images.paths}
            files["paths_table"] = (
                self.paths_table.path if self.source.currentIndex() == _DUKE_SOURCE else None
            )
        files["normal_tables"] = self.normal_tables.paths if self._is_detection else ()
        return Job(
            data=self._base_job.data.model_copy(update=files),
            settings=self._base_job.settings.changed(
                {name: checkbox.isChecked() for name, checkbox in self.components.items()}
                | {"task": _TASKS[self.task.currentText()]}
            ),
            out=self.output_directory.path or self._base_job.out,
        )

    def show_job(self, job: Job) -> None:
        """Populate the form. A job without tables leaves the data fields unchanged."""
        if job.data.tables:
            self.source.setCurrentIndex(_DUKE_SOURCE if job.data.paths_table else _TABLE_SOURCE)
            self.tables.set_paths(*job.data.tables)
            self.normal_tables.set_paths(*job.data.normal_tables)
            self.images.set_paths(*job.data.images)
            self.paths_table.set_paths(job.data.paths_table)
        if "out" in job.model_fields_set:
            self.output_directory.set_paths(job.out)
        self._set_base_job(job if job.data.tables else job.model_copy(update={"data": self._base_job.data}))

    def update_data(self, **fields: Any) -> None:
        self._base_job = self._base_job.model_copy(
            update={"data": self._base_job.data.model_copy(update=fields)}
        )
        self._handle_edit()

    def _set_base_job(self, job: Job) -> None:
        self._base_job = job
        self.task.setCurrentIndex(list(_TASKS.values()).index(job.settings.task))
        for name, checkbox in self.components.items():
            checkbox.setChecked(getattr(job.settings, name))
        self._handle_edit()

    def _reset_data_options(self) -> None:
        """Clear the options that the user accepted for the previous table."""
        self.update_data(patient_per_file=False, skip_bad_rows=False)

    def _choose_preset(self) -> None:
        self._base_job = self._base_job.model_copy(update={"settings": PRESETS[self.preset.currentText()]})
        self._handle_edit()

    def _edit_settings(self) -> None:
        try:
            dialog = SettingsDialog(self, self.build_job())
        except TrainingError as error:
            self._status.show_error(error)
            return
        dialog.accepted.connect(lambda: self._set_base_job(dialog.job))
        ui.open_dialog(dialog)

    def _edit_mapping(self) -> None:
        if not (table := self.tables.path):
            self._status.show_message("Choose the table first.", is_warning=True)
            return
        dialog = MappingDialog(self, self._file_pool, table, self._base_job.data.mapping or TableMapping())
        dialog.accepted.connect(lambda: self.update_data(mapping=dialog.mapping))
        ui.open_dialog(dialog)

    def _handle_edit(self) -> None:
        self._source_description.setText(_SOURCE_DESCRIPTIONS[self.source.currentText()])
        self._source_description.setVisible(not self._is_detection)
        self._file_fields.setVisible(not self.from_viewer)
        self._duke_fields.setVisible(self.source.currentIndex() == _DUKE_SOURCE)
        ui.set_optional_text(self._mapping_summary, _format_mapping_summary(self._base_job.data))
        excluded = {*_COMPONENTS, "task"}
        settings = self._base_job.settings.model_dump(exclude=excluded)
        name = next((name for name in PRESETS if PRESETS[name].model_dump(exclude=excluded) == settings), "")
        self.preset.setCurrentIndex(self.preset.findText(name))
        description = _PRESET_DESCRIPTIONS.get(name, "Custom settings.")
        self._preset_description.setText(_DETECTION_DESCRIPTION if self._is_detection else description)
        self._normal_fields.setVisible(self._is_detection)
        for widget in (self.preset, self._component_fields):
            widget.setVisible(not self._is_detection)
        self.edited.emit()


def _create_titled_field(title: str, field: QWidget) -> QLayout:
    return ui.create_column(ui.create_label(title, small=True), field, spacing=0)


def _format_mapping_summary(data: TrainingData) -> str:
    mapping = data.mapping or TableMapping()
    conditions = {
        f"Columns mapped: {len(mapping.columns)}.": mapping.columns,
        f"Label values mapped: {len(mapping.labels)}.": mapping.labels,
        "A pathology sheet is joined.": mapping.pathology,
        "Bad rows are skipped.": data.skip_bad_rows,
        "Each image without a patient ID counts as a separate patient.": data.patient_per_file,
    }
    return " ".join(sentence for sentence, applies in conditions.items() if applies)
