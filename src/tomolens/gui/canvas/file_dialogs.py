"""The file dialogs and the drop handler, which supply paths to the controllers."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from napari import Viewer
from qtpy.QtCore import QEvent, QObject
from qtpy.QtGui import QDropEvent
from qtpy.QtWidgets import QFileDialog

from tomolens.core.errors import ImageError
from tomolens.gui.controllers.import_export import EXPORTERS, IMPORTERS, ImportExportController
from tomolens.gui.controllers.loading import LoadingController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.napari_private import get_canvas_widget, get_drop_targets
from tomolens.io.files import is_dicom
from tomolens.io.read import is_breast_study

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


class FileDialogs(QObject):
    def __init__(
        self,
        parent: QObject,
        viewer: Viewer,
        worklist: WorklistController,
        loader: LoadingController,
        models: ModelController,
        import_export: ImportExportController,
    ) -> None:
        super().__init__(parent)
        self._canvas, self._worklist, self._loader = get_canvas_widget(viewer), worklist, loader
        self._models, self._import_export = models, import_export
        self._export_directory = Path.home()  # never the images' directory, unless the user chooses it
        for widget in get_drop_targets(viewer):
            widget.installEventFilter(self)

    def open_files(self) -> None:
        if paths := QFileDialog.getOpenFileNames(self._canvas, "Open images")[0]:
            self._loader.open_paths(paths)

    def open_directory(self) -> None:
        if path := QFileDialog.getExistingDirectory(self._canvas, "Open a study, or a folder of studies"):
            self._loader.open_paths([path])

    def choose_model(self) -> None:
        if path := QFileDialog.getExistingDirectory(self._canvas, "Choose a model folder"):
            self._models.set_model(path)

    def import_file(self, importer_id: str) -> None:
        importer = IMPORTERS[importer_id]
        if path := QFileDialog.getOpenFileName(self._canvas, importer.dialog_title, "", importer.file_filter)[
            0
        ]:
            self._import_export.import_file(importer_id, Path(path))

    def export_file(self, exporter_id: str) -> None:
        choose_path = partial(self._choose_export_path, EXPORTERS[exporter_id].file_filter)
        self._import_export.export_file(exporter_id, choose_path)

    def eventFilter(self, _widget: QObject, event: QEvent) -> bool:
        """Open dropped studies and tables, for which napari would first ask which reader to use."""
        if event.type() != QEvent.Type.Drop or not isinstance(event, QDropEvent):
            return False
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        tables = [path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES or _is_sr_file(path)]
        images = [path for path in paths if path not in tables]
        if not any(map(is_breast_study, images[:20])) and all(map(self._is_napari_table, tables)):
            return False
        self._loader.open_paths(images, next(iter(tables), None))
        event.accept()
        return True

    def _is_napari_table(self, table: Path) -> bool:
        """Whether `table` is napari's CSV of a Points layer, or of a Shapes layer while no case is open."""
        with suppress(OSError), table.open("rb") as stream:
            header = stream.read(32)
            is_shapes = header.startswith(b"index,shape-type,")
            return header.startswith(b"index,axis-0,") or (is_shapes and self._worklist.current_case is None)
        return False

    def _choose_export_path(self, file_filter: str, file_name: str | None) -> Path | None:
        default_path = str(self._export_directory / (file_name or ""))
        if file_name is None:
            path = QFileDialog.getExistingDirectory(self._canvas, "Export into", default_path)
        else:
            path = QFileDialog.getSaveFileName(self._canvas, "Export", default_path, file_filter)[0]
        if path:
            self._export_directory = Path(path).parent
        return Path(path) if path else None


def _is_sr_file(path: Path) -> bool:
    with suppress(ImageError):  # reported when the file is opened
        if path.is_file() and is_dicom(path):
            from tomolens.io.dicom.sr import is_sr

            return is_sr(path)
    return False
