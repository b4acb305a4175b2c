"""The viewports on screen, their slices and display settings, and the decoding that supplies them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

from qtpy.QtCore import QObject, QTimer, Signal

from tomolens.core.stack import Stack
from tomolens.gui.controllers.rendering import (
    MAX_CACHE_BYTES,
    DisplaySettings,
    RenderedSlice,
    is_rendered,
    render_slice,
)
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, TaskFunction, WorkerPool
from tomolens.gui.controllers.viewport_geometry import Viewport
from tomolens.imaging.outlines import MAX_PROPAGATION_SLICES
from tomolens.utils.thread_pool import MAX_THREAD_COUNT, limit_threads

Layout = Literal["all", "pair", "one"]

PREFETCH_THREAD_COUNT = min(4, max(1, MAX_THREAD_COUNT // 2))
_NEIGHBOR_SLICE_COUNT = 2
_DEFAULT_SLAB_SIZE = 7


class ViewportController(QObject):
    """`layout_changed` is emitted when the visible viewports change, and `changed` after any change."""

    layout_changed = Signal()
    changed = Signal()

    def __init__(self, parent: QObject, status: StatusController) -> None:
        super().__init__(parent)
        self.all: list[Viewport] = []
        self.active: Viewport | None = None
        self.layout: Layout = "all"
        self.settings = DisplaySettings()
        self.pool = WorkerPool(self, "decoding", PREFETCH_THREAD_COUNT + 1)
        self.cine_timer = QTimer(self, interval=100, timeout=self._advance_cine)
        self._status, self._direction, self._last_slab_size = status, 1, _DEFAULT_SLAB_SIZE
        self._render_tasks: dict[Viewport, BackgroundTask] = {}
        self._prefetch_tasks: list[BackgroundTask] = []
        self._prefetch_indices: Iterator[int] = iter(())

    @property
    def visible(self) -> list[Viewport]:
        if (active := self.active) is None or self.layout == "all":
            return self.all
        if self.layout == "one":
            return [active]
        return [viewport for viewport in self.all if viewport.row_index == active.row_index]

    @property
    def is_up_to_date(self) -> bool:
        """Whether every viewport displays its requested slice with the current settings."""
        return all(map(self._is_current, self.all))

    def get_viewport(self, image_id: str) -> Viewport | None:
        return next((viewport for viewport in self.all if viewport.stack.fingerprint == image_id), None)

    def set_viewports(self, viewports: list[Viewport], active: Viewport | None = None) -> None:
        self.pool.cancel_all()
        self.cine_timer.stop()
        self._render_tasks.clear()
        self.all, self.active = viewports, active or next(iter(viewports), None)
        self.settings = viewports[0].rendered.settings if viewports else DisplaySettings()
        self.layout_changed.emit()
        self._refresh()
        self.prefetch_slices(fill_cache=False)

    def reset(self) -> None:
        """Remove all viewports and restore the default layout, for a new case."""
        if self.all:
            self.set_viewports([])
        self.layout = "all"

    def activate(self, viewport: Viewport) -> None:
        if viewport is not self.active:
            was_visible, self.active = viewport in self.visible, viewport
            self._refresh()
            if not was_visible:
                self.layout_changed.emit()
            self.prefetch_slices(fill_cache=False)

    def activate_next(self) -> None:
        if self.active:
            self.activate(self.all[(self.all.index(self.active) + 1) % len(self.all)])

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        self.layout_changed.emit()
        self.changed.emit()

    def go_to_slice(self, index: int) -> None:
        """Request slice `index` of the active viewport, which keeps its current slice until that is ready."""
        if viewport := self.active:
            index = min(max(index, 0), len(viewport.stack) - 1)
            if offset := index - viewport.requested_index:
                self._direction, viewport.requested_index = 1 if offset > 0 else -1, index
                self._refresh()
                self.prefetch_slices(fill_cache=abs(offset) <= _NEIGHBOR_SLICE_COUNT)

    def step_slice(self, offset: int) -> None:
        if self.active:
            self.go_to_slice(self.active.requested_index + offset)

    def update_settings(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)
        if self.settings.slab_size > 1:
            self._last_slab_size = self.settings.slab_size
        self.stop_prefetch()
        self._refresh()

    def reset_settings(self) -> None:
        self.update_settings(**asdict(DisplaySettings(names_shown=self.settings.names_shown)))

    def toggle_slab(self) -> None:
        self.update_settings(slab_size=1 if self.settings.slab_size > 1 else self._last_slab_size)

    def toggle_cine(self) -> None:
        if self.cine_timer.isActive() or not self.active or len(self.active.stack) == 1:
            self.cine_timer.stop()
        else:
            self.cine_timer.start()
        self.changed.emit()

    def set_cine_rate(self, slices_per_second: int) -> None:
        self.cine_timer.setInterval(round(1000 / slices_per_second))

    def prefetch_slices(self, *, fill_cache: bool) -> None:
        """Decode the active viewport's next slices in the scroll direction, and then the previous ones."""
        if viewport := self.active:
            count = _NEIGHBOR_SLICE_COUNT
            if fill_cache and self.settings.slab_size == 1 and not self.settings.distortion:
                # At most half the cache in each direction, or prefetching would evict its own results.
                count = min(MAX_CACHE_BYTES // viewport.rendered.pixels.nbytes // 2, 2 * len(viewport.stack))
            ahead, behind, split = (
                range(1, count + 1),
                range(-1, -count * 3 // 4 - 1, -1),
                MAX_PROPAGATION_SLICES,
            )
            offsets = [*ahead[:split], *behind[:split], *ahead[split:], *behind[split:]]
            indices = [viewport.requested_index + self._direction * offset for offset in offsets]
            self._prefetch_indices = iter([index for index in indices if 0 <= index < len(viewport.stack)])
            self._continue_prefetch()

    def stop_prefetch(self) -> None:
        """Stop prefetching until the next scroll, which frees the CPU for inference."""
        self._prefetch_indices = iter(())

    def _continue_prefetch(self, _result: object = None) -> None:
        self._prefetch_tasks = [task for task in self._prefetch_tasks if task.is_pending]
        while self.active and len(self._prefetch_tasks) < PREFETCH_THREAD_COUNT:
            if (index := next(self._prefetch_indices, None)) is None:
                return
            if not is_rendered(self.active.stack, index, self.settings):
                render = limit_threads(1)(_create_render_function(self.active.stack, index, self.settings))
                # An error is ignored here, and reported if the slice is requested.
                task = self.pool.submit(render, self._continue_prefetch, self._continue_prefetch, priority=2)
                self._prefetch_tasks.append(task)

    def _advance_cine(self) -> None:
        viewport = self.active
        if viewport and self._is_current(viewport):  # slow decoding lowers the rate and skips no slice
            is_at_end = not 0 <= viewport.slice_index + self._direction < len(viewport.stack)
            self.step_slice(-self._direction if is_at_end else self._direction)

    def _get_settings(self, viewport: Viewport) -> DisplaySettings:
        return self.settings if viewport is self.active else replace(self.settings, distortion=None)

    def _is_current(self, viewport: Viewport) -> bool:
        has_slice = viewport.slice_index == viewport.requested_index
        return has_slice and viewport.rendered.settings == self._get_settings(viewport)

    def _refresh(self) -> None:
        for viewport in sorted(self.all, key=lambda viewport: viewport is not self.active):
            request = (viewport.stack, viewport.requested_index, self._get_settings(viewport))
            if self._is_current(viewport):
                continue
            if is_rendered(*request):
                viewport.rendered = render_slice(*request)
            elif viewport not in self._render_tasks:  # one task per viewport: a fast drag builds no queue
                self._render_tasks[viewport] = self.pool.submit(
                    _create_render_function(*request),
                    partial(self._on_rendered, viewport),
                    partial(self._on_render_error, viewport),
                    priority=viewport is not self.active,
                )
        self.changed.emit()

    def _on_rendered(self, viewport: Viewport, rendered: RenderedSlice) -> None:
        del self._render_tasks[viewport]
        if not self._is_current(viewport):
            viewport.rendered = rendered
            if rendered.error_message:
                self._status.show_message(rendered.error_message, is_warning=True)
        self._refresh()

    def _on_render_error(self, viewport: Viewport, error: Exception) -> None:
        del self._render_tasks[viewport]
        viewport.requested_index = viewport.slice_index
        self.cine_timer.stop()
        self._status.show_error(error)
        self.changed.emit()


def _create_render_function(stack: Stack, index: int, settings: DisplaySettings) -> TaskFunction:
    return lambda _progress: render_slice(stack, index, settings)
