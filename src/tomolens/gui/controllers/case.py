"""The open case: its stacks, their user-supplied metadata, and which of them the viewports display."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from qtpy.QtCore import QObject, Signal

from tomolens.core.errors import TomoLensError
from tomolens.core.finding_store import FindingStore
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType, Spacing
from tomolens.gui.controllers.loading_tasks import prepare_stacks, render_initial_slices
from tomolens.gui.controllers.rendering import DisplaySettings, RenderedSlice
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, ResultCallback, TaskFunction
from tomolens.gui.controllers.viewport_geometry import Viewport, arrange_viewports
from tomolens.gui.controllers.viewports import ViewportController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.io.read import allowing_for_processing, with_image_type, with_spacing, with_view
from tomolens.workflows.reading.autosave import Autosave

_Callback = Callable[[], object] | None


class CaseController(QObject):
    """`changed` is emitted for the case and the worklist, and `slice_shown` after `show_slice`.

    Attributes
    ----------
    stacks
        Every image of the case, displayed or not, by image ID (`Stack.fingerprint`).
    warnings
        The warnings of the last load or import.
    layer_affine
        The 4 x 4 transform of the user's layer, if the case was opened from one.
    """

    changed = Signal()
    slice_shown = Signal()

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        store: FindingStore,
        autosave: Autosave,
        worklist: WorklistController,
        viewports: ViewportController,
    ) -> None:
        super().__init__(parent)
        self._status, self._store, self._autosave = status, store, autosave
        self._worklist, self._viewports = worklist, viewports
        self.stacks: dict[str, Stack] = {}
        self.warnings: list[str] = []
        self.layer_affine: np.ndarray | None = None
        self.names_shown, self._requested_index = False, 0
        self._task: BackgroundTask | None = None
        store.restrict_undo(())
        worklist.done_changed.connect(self.changed)
        status.cancelled.connect(self._close_if_incomplete)

    def start_loading(self, function: TaskFunction, on_result: ResultCallback) -> None:
        """Run one step of opening a case, cancelling any step in progress."""
        if self._task:
            self._task.cancel()
        self._task = self._status.run_task("Opening", function, on_result)

    def set_warnings(self, warnings: list[str]) -> None:
        self.warnings = warnings

    def add_warning(self, warning: str) -> None:
        self.warnings.append(warning)

    def show_warnings(self) -> None:
        if self.warnings:
            self._status.show_warnings(self.warnings)
            self.changed.emit()

    def replace_worklist(self, stacks: list[Stack], preferred_stacks: list[Stack]) -> int:
        """Make `stacks` the worklist, close the case if it is not among them, and return the case to open."""
        self._worklist.set_stacks(stacks, self.stacks.values())
        index = self._worklist.choose_case(preferred_stacks)
        if self._worklist.case_index is None and self.stacks:
            self._clear(index)
        return index

    def update_stacks(self, stacks: dict[str, Stack]) -> None:
        """Replace the open stacks that have an image ID in `stacks`."""
        if stacks.keys() & self.stacks.keys():
            self.stacks = {image_id: stacks.get(image_id, stack) for image_id, stack in self.stacks.items()}
            self.changed.emit()

    def show_case(self, index: int) -> None:
        self.warnings = []
        self._status.show_message("")
        self.load_case(index)

    def load_case(self, index: int, on_shown: _Callback = None) -> None:
        """As `show_case`, but keep the current warnings and message."""
        self._requested_index = index
        prepare = partial(prepare_stacks, self._worklist.cases[index].stacks, self.warnings)
        self.start_loading(prepare, partial(self.show_stacks, index, on_shown=on_shown))

    def step_case(self, offset: int) -> None:
        index = self._worklist.case_index
        if index is None or (self._task and self._task.is_pending):
            index = self._requested_index
        if 0 <= index + offset < len(self._worklist.cases):
            self.show_case(index + offset)
        elif self._worklist.cases:
            self._status.show_message(f"This is the {'last' if offset > 0 else 'first'} case.")

    def show_stacks(
        self,
        index: int,
        stacks: list[Stack],
        *,
        affine: np.ndarray | None = None,
        slice_indices: dict[str, int] | None = None,
        on_shown: _Callback = None,
    ) -> None:
        """Display the prepared `stacks` of case `index`, with their saved findings."""
        attached = self._autosave.attach_all(stacks)
        self._worklist.select_case(index, attached.values())
        self._requested_index = index
        if attached.keys() != self.stacks.keys():
            self._viewports.reset()
            self.layer_affine = affine
        self._set_stacks(attached)
        self.warnings += dict.fromkeys(note for stack in attached.values() for note in stack.info.notes)
        readable_case = replace(self._worklist.cases[index], stacks=list(attached.values()))
        image_ids = [stack.fingerprint for stack in readable_case.select_stacks_to_hang()]
        slice_indices = slice_indices or {
            image_id: self._get_initial_slice(image_id) for image_id in image_ids
        }
        self._display_slices(slice_indices, next(filter(self._store.get_findings, image_ids), None), on_shown)
        self.changed.emit()  # last, so that listeners prepare their layers while the slices decode

    def close(self) -> None:
        """Remove the case from the screen. Its findings are saved, and it stays in the worklist."""
        if self._task:
            self._task.cancel()
        self._clear(None)

    def set_names_shown(self, names_shown: bool) -> None:
        self.names_shown = names_shown
        self._viewports.update_settings(names_shown=names_shown)
        self.changed.emit()

    def show_slice(self, image_id: str, index: int | None = None) -> None:
        """Go to slice `index` of an image. One without a viewport replaces the image of the same view."""
        if viewport := self._viewports.get_viewport(image_id):
            self._viewports.activate(viewport)
            self._viewports.go_to_slice(viewport.requested_index if index is None else index)
            self.slice_shown.emit()
        elif active := self._viewports.active:
            info, slice_indices = self.stacks[image_id].info, self._get_displayed_slices()
            same_view = (
                viewport
                for viewport in self._viewports.all
                if (viewport.stack.info.side, viewport.stack.info.projection) == (info.side, info.projection)
            )
            del slice_indices[(next(same_view, active) if info.view else active).stack.fingerprint]
            slice_indices[image_id] = self._get_initial_slice(image_id) if index is None else index
            self._display_slices(slice_indices, image_id, self.slice_shown.emit)

    def set_view(self, view: str) -> None:
        self._update_metadata(lambda stack: with_view(stack, view))

    def set_spacing(self, spacing_mm: Spacing) -> None:
        self._update_metadata(lambda stack: with_spacing(stack, spacing_mm))

    def set_image_type(self, image_type: ImageType) -> None:
        self._update_metadata(lambda stack: with_image_type(stack, image_type))

    def allow_for_processing(self) -> None:
        """Allow scoring of the active FOR PROCESSING image while it stays in the worklist."""
        self._update_metadata(allowing_for_processing)

    def _update_metadata(self, update: Callable[[Stack], Stack]) -> None:
        if (viewport := self._viewports.active) is None or self._worklist.case_index is None:
            return
        image_id = viewport.stack.fingerprint
        try:
            stack = update(self.stacks[image_id])
        except TomoLensError as error:
            self._status.show_error(error)
            return
        # For example, that the header contradicts the given image type.
        self.warnings = [note for note in stack.info.notes if note not in self.stacks[image_id].info.notes]
        self.stacks[image_id] = stack
        self._autosave.update_stack(stack)
        self._worklist.select_case(self._worklist.case_index, [stack])
        self._status.show_message("")
        self.changed.emit()
        self._display_slices(self._get_displayed_slices(), image_id)

    def _set_stacks(self, stacks: dict[str, Stack]) -> None:
        self.stacks = stacks
        self._store.restrict_undo(stacks)
        self._store.set_numbered_images(stacks)

    def _clear(self, next_case_index: int | None) -> None:
        self._worklist.select_case(next_case_index)
        self.layer_affine = None
        self._set_stacks({})
        self._viewports.set_viewports([])
        self.changed.emit()

    def _get_displayed_slices(self) -> dict[str, int]:
        return {viewport.stack.fingerprint: viewport.slice_index for viewport in self._viewports.all}

    def _get_initial_slice(self, image_id: str) -> int:
        indices = (
            finding.lesion.slice for finding in self._store.get_findings(image_id) if not finding.candidate
        )
        return next(indices, len(self.stacks[image_id]) // 2)

    def _display_slices(
        self, slice_indices: dict[str, int], active_id: str | None, on_shown: _Callback = None
    ) -> None:
        def on_rendered(slices: list[RenderedSlice]) -> None:
            if self.layer_affine is None:
                viewports = arrange_viewports(slices)
            else:
                viewports = [Viewport(rendered, self.layer_affine) for rendered in slices]
            active = next(
                (viewport for viewport in viewports if viewport.stack.fingerprint == active_id), None
            )
            self._viewports.set_viewports(viewports, active)
            if viewports and settings.names_shown != self.names_shown:  # toggled while rendering
                self._viewports.update_settings(names_shown=self.names_shown)
            self.show_warnings()
            if on_shown:
                on_shown()

        settings = self._viewports.settings if self._viewports.all else DisplaySettings()
        settings = replace(settings, distortion=None, names_shown=self.names_shown)
        by_stack = {self.stacks[image_id]: index for image_id, index in slice_indices.items()}
        self.start_loading(partial(render_initial_slices, by_stack, settings, self.warnings), on_rendered)

    def _close_if_incomplete(self) -> None:
        """Close a case whose loading was cancelled before its viewports were displayed."""
        stacks = {viewport.stack for viewport in self._viewports.all}
        if self._worklist.current_case and not (stacks and stacks <= set(self.stacks.values())):
            self.close()
