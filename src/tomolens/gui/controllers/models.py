"""The model lifecycle, and the single thread that runs inference."""

from enum import IntEnum
from functools import partial
from pathlib import Path

from qtpy.QtCore import QObject, Signal

from tomolens.core.errors import TomoLensError
from tomolens.core.finding_store import FindingStore
from tomolens.core.score import Aggregate
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, WorkerPool
from tomolens.io.read import AnyPath
from tomolens.models.card import ModelCard
from tomolens.models.directory import read_card
from tomolens.models.interfaces import LesionModel
from tomolens.workflows.inference.model_process import load_model_in_subprocess
from tomolens.workflows.reading.autosave import Autosave


class Priority(IntEnum):
    """The order of tasks in `ModelController.pool`, lowest first."""

    LOAD_MODEL, SELECTED_LESION, DISPLAYED_SLICE, ALL_LESIONS, SEARCH, ALL_SLICES, NEXT_CASE = range(7)


class ModelController(QObject):
    """`replaced` is emitted when another model is chosen. `model` is then None until `loaded` is emitted."""

    changed = Signal()
    replaced = Signal()
    loaded = Signal()
    load_failed = Signal()

    def __init__(
        self, parent: QObject, status: StatusController, store: FindingStore, autosave: Autosave
    ) -> None:
        super().__init__(parent)
        self._status, self._store, self._autosave = status, store, autosave
        self.pool = WorkerPool(self, "inference")
        self.directory: Path | None = None
        self.manifest: ModelCard | None = None
        self.model: LesionModel | None = None
        self.aggregate: Aggregate = "median"
        self._device: str | None = None
        self._load_task: BackgroundTask | None = None
        self._reported_notes: set[str] = set()
        self.pool.task_finished.connect(self._report_device_notes)

    def set_device(self, device: str | None) -> None:
        self._device = device

    def set_model(self, directory: AnyPath | None) -> None:
        """Use the model in `directory`, or the bundled one if None. An unreadable model changes nothing."""
        path = None if directory is None else Path(directory)
        try:
            self.manifest, self.directory = read_card(path), path
        except (TomoLensError, OSError) as error:
            self._status.show_error(error)
            return
        self.pool.cancel_all()
        self.model = self._load_task = None
        self.replaced.emit()
        self.set_aggregate(self.manifest.fusion.aggregate if self.manifest.fusion else self.aggregate)

    def require_model(self, directory: AnyPath) -> None:
        """As `set_model`, but an unreadable model leaves none, so that no other model scores instead."""
        self.manifest, self.directory = None, Path(directory)
        self._restore_saved_scores()
        self.set_model(directory)
        self.changed.emit()

    def set_aggregate(self, aggregate: Aggregate) -> None:
        """Set `aggregate` and clear all scores. `InferenceController.set_aggregate` also recomputes them."""
        self.aggregate = aggregate
        self._store.clear_scores()
        self._restore_saved_scores()
        self.changed.emit()

    def load_model(self, *, retry: bool = True) -> None:
        """Start loading. If `retry` is false, do so only if this model's loading was never attempted."""
        if self._load_task is None or (retry and not self._load_task.is_pending):
            load = partial(load_model_in_subprocess, self.directory, device=self._device)
            task = self.pool.submit(load, self._on_loaded, self._on_load_error, priority=Priority.LOAD_MODEL)
            self._load_task = self._status.track_task(task, "Loading the model")

    def close(self) -> None:
        self.pool.close()
        self.model = None

    def _on_loaded(self, model: LesionModel) -> None:
        self.model, self.manifest = model, model.card
        self._restore_saved_scores()
        self.loaded.emit()
        self.changed.emit()

    def _on_load_error(self, error: Exception) -> None:
        self.load_failed.emit()
        self._status.show_error(error)

    def _restore_saved_scores(self) -> None:
        """Restore the scores of this model and aggregate, which needs the manifest but not the weights."""
        identity = self.manifest.identity if self.manifest else ""
        if self.manifest and self.manifest.fusion and self.aggregate != self.manifest.fusion.aggregate:
            identity += f", by {self.aggregate}"
        self._autosave.set_model_identity(identity)

    def _report_device_notes(self) -> None:
        """Show each device fallback once, appended to any current warning."""
        if self.model and (
            notes := [note for note in self.model.device_notes if note not in self._reported_notes]
        ):
            self._reported_notes.update(notes)
            warnings = [self._status.message] if self._status.is_warning else []
            self._status.show_message(" ".join([*warnings, *notes]), is_warning=True)
            self.changed.emit()
