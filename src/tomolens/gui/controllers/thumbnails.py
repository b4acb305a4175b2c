"""The model's input crop of each listed lesion, rendered on a worker thread."""

from functools import partial

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.gui.controllers.annotations import Annotation, AnnotationController
from tomolens.gui.controllers.models import ModelController
from tomolens.gui.controllers.rendering import redact_stack
from tomolens.gui.controllers.tasks import BackgroundTask, WorkerPool
from tomolens.imaging.crops import CropSettings, render_thumbnail

_CacheKey = tuple[Stack, Lesion, CropSettings]


class ThumbnailController(QObject):
    changed = Signal()

    def __init__(self, parent: QObject, annotations: AnnotationController, models: ModelController) -> None:
        super().__init__(parent)
        self.pool = WorkerPool(self, "thumbnails")
        self._annotations, self._models = annotations, models
        self._cache: dict[_CacheKey, np.ndarray | BackgroundTask] = {}
        # A repaint for each of a detector's hundreds of crops would cost more than rendering them.
        self._throttle_timer = QTimer(self, interval=200, singleShot=True, timeout=self.changed)
        annotations.changed.connect(self._evict_unlisted)

    def get_thumbnail(self, annotation: Annotation) -> np.ndarray | None:
        """Return the uint8 crop, or None while it is rendering or if its slice is unreadable."""
        key = self._get_key(annotation)
        if key not in self._cache:
            self._cache[key] = self.pool.submit(
                lambda _: render_thumbnail(redact_stack(key[0]), *key[1:]),
                partial(self._on_rendered, key),
                lambda _: None,
            )
        return thumbnail if isinstance(thumbnail := self._cache[key], np.ndarray) else None

    def _get_key(self, annotation: Annotation) -> _CacheKey:
        manifest = self._models.manifest
        return annotation.stack, annotation.finding.lesion, manifest.crop if manifest else CropSettings()

    def _on_rendered(self, key: _CacheKey, thumbnail: np.ndarray) -> None:
        self._cache[key] = thumbnail
        if not self.pool.is_busy:
            self.changed.emit()
        elif not self._throttle_timer.isActive():
            self._throttle_timer.start()

    def _evict_unlisted(self) -> None:
        for key in self._cache.keys() - set(map(self._get_key, self._annotations.listed)):
            if isinstance(task := self._cache.pop(key), BackgroundTask):
                task.cancel()
