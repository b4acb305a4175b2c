"""Constructs the controllers and canvas components of a viewer, and closes them with its window."""

from napari import Viewer
from qtpy.QtCore import QEvent, QObject, QTimer

from tomolens.core.finding_store import FindingStore
from tomolens.gui.canvas.actions import ActionRegistry
from tomolens.gui.canvas.bars import SliceBar, ToolBar, install_bars
from tomolens.gui.canvas.box_layers import BoxLayers
from tomolens.gui.canvas.camera import Camera
from tomolens.gui.canvas.external_layers import ExternalLayerController
from tomolens.gui.canvas.file_dialogs import FileDialogs
from tomolens.gui.canvas.image_layers import ImageLayers
from tomolens.gui.canvas.layer_metadata import PLUGIN_NAME
from tomolens.gui.canvas.layer_order import LayerOrderController
from tomolens.gui.canvas.mouse import MouseController
from tomolens.gui.canvas.overlay import Overlay
from tomolens.gui.canvas.slice_slider import SliceSlider
from tomolens.gui.canvas.unsaved_warning import UnsavedWarning
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.explanation import ExplanationController
from tomolens.gui.controllers.import_export import ImportExportController
from tomolens.gui.controllers.inference import InferenceController
from tomolens.gui.controllers.loading import LoadingController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.previews import PreviewController
from tomolens.gui.controllers.quality import QualityController
from tomolens.gui.controllers.search import SearchController
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import WorkerPool
from tomolens.gui.controllers.thumbnails import ThumbnailController
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.gui.napari_private import (
    get_canvas_widget,
    get_viewer_widget,
    set_writer_priority,
    unwrap_viewer,
)
from tomolens.gui.widgets.duplicate_panels import DuplicatePanelFilter
from tomolens.gui.widgets.frame_pacing import FramePacer
from tomolens.workflows.reading.autosave import Autosave


def get_session(viewer: Viewer) -> "ViewerSession":
    """Return the session of `viewer`, creating it on first use. It outlives any panel."""
    viewer = unwrap_viewer(viewer)
    return get_viewer_widget(viewer).findChild(ViewerSession) or ViewerSession(viewer)


class ViewerSession(QObject):
    """Panels take their dependencies from here. No controller or canvas component refers to the session."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__(get_viewer_widget(viewer))
        self.viewer, self.canvas, self._is_closed = viewer, get_canvas_widget(viewer), False

        self.store = store = FindingStore()
        self.autosave = autosave = Autosave(store, lambda message: case.add_warning(message))
        self.file_pool = WorkerPool(self, "files", thread_count=2)
        self.status = status = StatusController(self, self.file_pool)
        self.worklist = worklist = WorklistController(self, status)
        self.viewports = viewports = ViewportController(self, status)
        case: CaseController = CaseController(self, status, store, autosave, worklist, viewports)
        self.case = case
        self.models = models = ModelController(self, status, store, autosave)
        self.annotations = annotations = AnnotationController(self, status, store, case, models)
        self.loader = loader = LoadingController(status, store, autosave, worklist, case, annotations)
        self.inference = inference = InferenceController(
            self, status, self.file_pool, viewports, annotations, models
        )
        self.search = search = SearchController(
            self, status, worklist, viewports, case, annotations, models, inference
        )
        self.previews = PreviewController(self, status, viewports, models)
        self.quality = quality = QualityController(self, status, viewports, models, self.previews)
        self.explanation = explanation = ExplanationController(self, status, annotations, models)
        self.thumbnails = ThumbnailController(self, annotations, models)
        self.import_export = import_export = ImportExportController(
            self, status, autosave, worklist, viewports, case, annotations, loader, models, inference
        )

        self.frame_pacer = FramePacer(self)
        self.camera = camera = Camera(self, viewer, viewports, annotations)
        self.mouse = mouse = MouseController(self, viewer, viewports, annotations, camera)
        self.actions = actions = ActionRegistry(
            worklist, viewports, case, annotations, inference, search, explanation, camera, mouse
        )
        self.image_layers = images = ImageLayers(self, viewer, status, viewports, case, camera)
        self.box_layers = boxes = BoxLayers(
            self, viewer, status, worklist, viewports, annotations, import_export, camera, self.frame_pacer
        )
        self.external_layers = ExternalLayerController(
            self,
            viewer,
            status,
            self.file_pool,
            viewports,
            case,
            annotations,
            loader,
            import_export,
            images,
            boxes,
        )
        self.layer_order = LayerOrderController(self, viewer, status, viewports, case, images, boxes)
        self.dialogs = FileDialogs(self, viewer, worklist, loader, models, import_export)
        self.overlay = Overlay(
            self.canvas, status, worklist, viewports, case, annotations, inference, explanation, camera, mouse
        )
        self.tool_bar = ToolBar(worklist, viewports, case, mouse, actions)
        slider = SliceSlider(viewer, viewports, annotations, quality, mouse)
        self.slice_bar = SliceBar(viewer, worklist, viewports, case, quality, camera, actions, slider)
        install_bars(self.canvas, self.tool_bar, self.slice_bar)
        self.unsaved_warning = UnsavedWarning(self, viewer, autosave)
        DuplicatePanelFilter(self, viewer)

        actions.bind_keys(viewer)
        for layers in (images, boxes):
            layers.added.connect(lambda layer: actions.bind_keys(layer))
        inference.scored.connect(quality.record_score)
        case.slice_shown.connect(camera.reveal_selection)
        models.set_model(None)
        viewer.layers.events.removing.connect(self._make_gl_context_current)
        self.parent().installEventFilter(self)
        # The window's close button destroys it without closing the viewer. A bound method would be
        # disconnected before the signal is emitted.
        self.parent().destroyed.connect(lambda: self.close())

    @property
    def is_busy(self) -> bool:
        """Whether any requested operation is unfinished. Prefetching is excluded."""
        components = (self.models.pool, self.thumbnails.pool, self.quality, self.import_export)
        is_waiting = self.is_opening or self.inference.is_deferred or not self.viewports.is_up_to_date
        return is_waiting or any(component.is_busy for component in components)

    @property
    def is_opening(self) -> bool:
        components = (self.file_pool, self.external_layers, self.box_layers)
        return not self._is_closed and any(component.is_busy for component in components)

    def close(self) -> None:
        """Cancel all tasks and save the findings. No result is delivered afterwards."""
        if not self._is_closed:
            self._is_closed = True
            set_writer_priority(PLUGIN_NAME, is_default=False)
            for component in (
                self.file_pool,
                self.viewports.pool,
                self.thumbnails.pool,
                self.models,
                self.autosave,
            ):
                component.close()

    def eventFilter(self, _widget: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Close:
            for timer in self.findChildren(QTimer):
                timer.blockSignals(True)
            self.close()
        return False

    def _make_gl_context_current(self) -> None:
        """Removing a layer makes napari flush OpenGL, which in Qt's own context crashes the next draw."""
        if not self._is_closed:
            self.canvas.makeCurrent()
