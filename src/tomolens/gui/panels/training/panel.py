"""The Train panel: configure, check and monitor a run, and use its model."""

from pathlib import Path

from napari import Viewer
from qtpy.QtWidgets import QFileDialog, QMenu, QTabWidget, QWidget

from tomolens.core.errors import TomoLensError, TrainingError
from tomolens.core.formatting import RESEARCH_USE_NOTICE
from tomolens.gui.panels.status_line import StatusLine
from tomolens.gui.panels.training.controller import get_training_controller
from tomolens.gui.panels.training.readiness_page import ReadinessPage
from tomolens.gui.panels.training.run_page import RunPage
from tomolens.gui.panels.training.setup_page import SetupPage
from tomolens.gui.session import get_session
from tomolens.gui.widgets import factories as ui
from tomolens.workflows.evaluation.output_directory import JOB_FILE
from tomolens.workflows.training.events import StoppedEvent
from tomolens.workflows.training.job import Job, read_job

_SETTINGS_FILTER = "Settings (*.json)"
_OVERWRITE_DESCRIPTIONS = {
    "finished": "a finished model",
    "occupied": "a run with different data or settings",
}


class TrainingPanel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        session = get_session(napari_viewer)
        self._status = session.status
        self.controller = controller = get_training_controller(session)
        self._is_resumable = False
        self.setup_page = SetupPage(session.status, session.file_pool)
        self.readiness_page = ReadinessPage(self._enable_data_option)
        self.run_page = RunPage(session.viewer, controller, session.status, session.models, session.loader)
        self.pages = QTabWidget()
        pages: dict[str, QWidget] = {
            "Set up": self.setup_page,
            "Readiness": self.readiness_page,
            "Run": self.run_page,
        }
        for title, page in pages.items():
            page.layout().setContentsMargins(4, 2, 4, 2)
            self.pages.addTab(page, title)
        self._file_button = ui.create_menu_button("File", self._populate_menu)
        self._check_button = ui.create_button(
            "Check", self._check_job, "Validate the data and estimate time and memory"
        )
        self._start_button = ui.create_button(
            "Start", lambda: self._check_job(start_if_ready=True), "Check, and then train"
        )
        self._stop_button = ui.create_button("Stop", controller.stop, "Completed stages are kept")
        self.status = StatusLine(session.status)
        buttons = ui.create_row(self._file_button, self._check_button, self._start_button, self._stop_button)
        ui.set_panel_layout(
            self,
            self.pages,
            self.status,
            buttons,
            ui.create_label(RESEARCH_USE_NOTICE, small=True, bold=True),
        )

        if controller.job:  # the panel was closed and reopened
            self.setup_page.show_job(controller.job)
            self.pages.setCurrentWidget(self.run_page)
        self.setup_page.edited.connect(self._handle_edit)
        controller.checked.connect(self._show_readiness)
        controller.ready.connect(self._confirm_and_start)
        controller.ended.connect(self._handle_run_end)
        controller.changed.connect(self._refresh)
        self._refresh()

    def open_run(self, run_directory: Path) -> None:
        """Load a run's settings so that it can be resumed, and show its results if it has finished."""
        is_finished = (run_directory / "metrics.json").exists()
        if (run_directory / JOB_FILE).exists() or not is_finished:
            if not (job := self._read_job(run_directory)):
                return
            self.setup_page.show_job(job.model_copy(update={"out": run_directory}))  # the run may have moved
        self.controller.clear_run()
        if is_finished:
            self.controller.show_results(run_directory)
        self.pages.setCurrentWidget(self.run_page if is_finished else self.setup_page)
        self._is_resumable = not is_finished
        self._refresh()

    def _refresh(self) -> None:
        is_busy = self.controller.is_busy
        for widget in (self.setup_page, self._file_button, self._check_button, self._start_button):
            widget.setEnabled(not is_busy)
        self._stop_button.setEnabled(is_busy and not self.controller.is_stopping)
        self._start_button.setText("Resume" if self._is_resumable else "Start")

    def _handle_run_end(self) -> None:
        self._is_resumable = isinstance(self.controller.final_event, StoppedEvent)

    def _handle_edit(self) -> None:
        self._is_resumable = False
        self.readiness_page.show_readiness(None)
        self._refresh()

    def _show_readiness(self) -> None:
        self.readiness_page.show_readiness(readiness := self.controller.readiness)
        self._is_resumable = bool(readiness and readiness.state == "resumable")
        self.pages.setCurrentWidget(self.readiness_page)

    def _enable_data_option(self, option_name: str) -> None:
        if not self.controller.is_busy:
            self.setup_page.update_data(**{option_name: True})
            self._check_job()

    def _check_job(self, *, start_if_ready: bool = False) -> None:
        if job := self._build_valid_job():
            self.controller.check_readiness(job, self.setup_page.from_viewer, start_if_ready=start_if_ready)

    def _build_valid_job(self) -> Job | None:
        try:
            job = self.setup_page.build_job()
            if not (job.data.tables or self.setup_page.from_viewer):
                raise TrainingError("Choose a table of lesions.")
            if not self.setup_page.output_directory.path:
                raise TrainingError("Choose a folder for the run.")
        except TomoLensError as error:
            self._status.show_error(error)
            self.pages.setCurrentWidget(self.setup_page)
            return None
        return job

    def _confirm_and_start(self, job: Job, state: str) -> None:
        if state in _OVERWRITE_DESCRIPTIONS:
            message = f"{job.out} contains {_OVERWRITE_DESCRIPTIONS[state]}. Overwrite it?"
            ui.ask_confirmation(
                self, message, "Overwrite", "Keep it", lambda: self._start_run(job, overwrite=True)
            )
        else:
            self._start_run(job, overwrite=False)

    def _start_run(self, job: Job, *, overwrite: bool) -> None:
        self.controller.start(job, overwrite=overwrite)
        self.pages.setCurrentWidget(self.run_page)

    def _populate_menu(self, menu: QMenu) -> None:
        ui.add_menu_action(
            menu, "Open a run, to resume or review it\N{HORIZONTAL ELLIPSIS}", self._choose_run
        )
        ui.add_menu_action(menu, "Load settings\N{HORIZONTAL ELLIPSIS}", self._load_settings)
        ui.add_menu_action(menu, "Save settings\N{HORIZONTAL ELLIPSIS}", self._save_settings)

    def _choose_run(self) -> None:
        if name := QFileDialog.getExistingDirectory(self, "Choose a run's folder"):
            self.open_run(Path(name))

    def _load_settings(self) -> None:
        name = QFileDialog.getOpenFileName(self, "Load settings", "", _SETTINGS_FILTER)[0]
        if name and (job := self._read_job(Path(name))):
            self.setup_page.show_job(job)
            self.pages.setCurrentWidget(self.setup_page)

    def _save_settings(self) -> None:
        if name := QFileDialog.getSaveFileName(self, "Save settings", JOB_FILE, _SETTINGS_FILTER)[0]:
            try:
                self.setup_page.build_job().save(Path(name))
                self._status.show_message(f"Saved the settings to {name}.")
            except (TomoLensError, OSError) as error:
                self._status.show_error(error)

    def _read_job(self, path: Path) -> Job | None:
        try:
            return read_job(path)
        except TomoLensError as error:
            self._status.show_error(error)
            return None
