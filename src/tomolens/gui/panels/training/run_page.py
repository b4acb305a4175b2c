"""The page that displays a run's progress, and then its results and misclassified lesions."""

from napari import Viewer
from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QListWidgetItem, QProgressBar, QWidget

from tomolens.gui.controllers.loading import LoadingController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.panels.training.controller import TrainingController
from tomolens.gui.panels.training.loss_plot import LossPlot
from tomolens.gui.widgets import factories as ui
from tomolens.gui.widgets.gallery import Gallery
from tomolens.workflows.evaluation.results import EvaluationResults
from tomolens.workflows.training.events import FailedEvent, StoppedEvent
from tomolens.workflows.training.readiness import format_duration

_MAX_WARNINGS = 3  # the report lists all of them


class RunPage(QWidget):
    def __init__(
        self,
        viewer: Viewer,
        controller: TrainingController,
        status: StatusController,
        models: ModelController,
        loader: LoadingController,
    ) -> None:
        super().__init__()
        self._controller, self._status, self._models, self._loader = controller, status, models, loader
        self._displayed_results: EvaluationResults | None = None
        self.stage, self.time_left = ui.create_label(), ui.create_label(small=True)
        self.error, self.progress_bar = ui.create_label(style=ui.WARNING_STYLE), QProgressBar()
        self.network = ui.create_combo_box(lambda _: self._refresh(), focusable=True)
        self.plot = LossPlot(viewer)
        self.summary, self.warnings = ui.create_label(bold=True), ui.create_label(small=True)
        self.gallery = Gallery(94)
        self.gallery.setMinimumHeight(280)  # two rows, with their captions
        self._use_button = ui.create_button("Use this model", self._use_model, "Classify with it from now on")
        self._buttons = ui.create_container(
            ui.create_row(self._use_button, ui.create_button("Open the report", self._open_report))
        )
        self._plot_container = ui.create_container(ui.create_column(self.network, self.plot))
        self._caption = ui.create_label("The largest errors. Click one to open it.", small=True, bold=True)
        body = ui.create_column(
            *(4, self.error, self.stage, self.progress_bar, self.time_left, self.summary, self.warnings),
            *(self._buttons, self._plot_container, self._caption),
        )
        self.setLayout(
            ui.create_column(ui.create_scroll_area(ui.create_column(body, self.gallery, expand=1)))
        )
        self.gallery.itemClicked.connect(self._open_misclassified_lesion)
        controller.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        controller = self._controller
        progress = controller.progress if controller.is_running else None
        remaining_seconds = progress.remaining_seconds if progress else None
        self.progress_bar.setVisible(progress is not None)
        self.progress_bar.setValue(int(100 * progress.fraction) if progress else 0)
        results = controller.results
        for label, text in (
            (self.stage, self._format_stage()),
            (
                self.time_left,
                "" if remaining_seconds is None else f"About {format_duration(remaining_seconds)} left.",
            ),
            (
                self.error,
                controller.final_event.message if isinstance(controller.final_event, FailedEvent) else "",
            ),
            (self.summary, results.summary if results else ""),
            (self.warnings, "\n".join(results.warnings[:_MAX_WARNINGS]) if results else ""),
        ):
            ui.set_optional_text(label, text)
        self._buttons.setVisible(controller.run_directory is not None)
        has_model = bool(
            controller.run_directory and (controller.run_directory / "model").is_dir()
        )  # an evaluation has none
        self._use_button.setVisible(has_model)
        self._refresh_curves()
        self._caption.setVisible(bool(results and results.misclassified_lesions))
        if results is not self._displayed_results:
            self._displayed_results, lesions = results, results.misclassified_lesions if results else []
            self.gallery.show_crops(
                (lesion.crop, f"is {lesion.label}\nscored {lesion.malignancy:.2f}") for lesion in lesions
            )

    def _format_stage(self) -> str:
        controller = self._controller
        if controller.is_stopping:
            return "Stopping\N{HORIZONTAL ELLIPSIS}"
        if controller.is_running and controller.progress:
            return controller.progress.stage
        if isinstance(controller.final_event, StoppedEvent) and not controller.is_busy:
            return "Stopped. Completed stages are kept: press Resume to continue."
        return (
            ""
            if controller.final_event or controller.run_directory
            else "A run's progress and results appear here."
        )

    def _refresh_curves(self) -> None:
        curves, combo = self._controller.curves, self.network
        if list(curves) != [combo.itemText(index) for index in range(combo.count())]:
            # Select the newest network, unless the user has selected an earlier one.
            follows_newest, selected_index = combo.currentIndex() == combo.count() - 1, combo.currentIndex()
            combo.clear()
            combo.addItems(curves)
            combo.setCurrentIndex(combo.count() - 1 if follows_newest else selected_index)
        self._plot_container.setVisible(bool(curves))
        self.plot.curves = curves.get(combo.currentText(), [])
        self.plot.update()

    def _use_model(self) -> None:
        previous_manifest = self._models.manifest
        self._models.set_model(self._controller.run_directory)
        if (manifest := self._models.manifest) and manifest is not previous_manifest:
            self._status.show_message(f"Lesions are now classified with {manifest.name}.")

    def _open_report(self) -> None:
        if run_directory := self._controller.run_directory:
            report = run_directory / "report.html"
            if not QDesktopServices.openUrl(QUrl.fromLocalFile(str(report))):
                self._status.show_message(
                    f"Cannot start a web browser. Open {report} manually.", is_warning=True
                )

    def _open_misclassified_lesion(self, item: QListWidgetItem) -> None:
        if self._displayed_results:
            misclassified = self._displayed_results.misclassified_lesions[self.gallery.row(item)]
            self._loader.show_lesion(misclassified.stack, misclassified.lesion, label=misclassified.label)
