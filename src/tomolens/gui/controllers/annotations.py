"""The findings of the open case, the selection, and every edit that the user makes to them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QObject, Signal

from tomolens.core.errors import LesionError
from tomolens.core.finding import Finding, Pathology
from tomolens.core.finding_store import FindingStore
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.models import ModelController, Priority
from tomolens.gui.controllers.rendering import RenderedSlice
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.tasks import BackgroundTask, ResultCallback, TaskFunction
from tomolens.imaging.outlines import MAX_PROPAGATION_SLICES

_CLICK_RADIUS_PX = 8


@dataclass(frozen=True)
class Annotation:
    """A finding with its stack, and the number that identifies it in the list and on the canvas."""

    number: int
    stack: Stack
    finding: Finding


class AnnotationController(QObject):
    """`all` holds the case's annotations in number order, and `listed` those that are not hidden.

    A candidate is hidden if its detector score is below `threshold`, or if `candidates_shown` is false.
    """

    changed = Signal()
    outline_proposed = Signal(str)

    def __init__(
        self,
        parent: QObject,
        status: StatusController,
        store: FindingStore,
        case: CaseController,
        models: ModelController,
    ) -> None:
        super().__init__(parent)
        self.store, self._status, self._case, self._models = store, status, case, models
        self.all: list[Annotation] = []
        self.listed: list[Annotation] = []
        self.threshold = -math.inf
        self.boxes_shown = self.outlines_shown = self.candidates_shown = True
        self._selected_id: str | None = None
        self._image_ids: set[str] = set()
        self._provisional_boxes: list[tuple[Stack, Lesion, BackgroundTask]] = []
        store.subscribe(self._update_list)
        case.changed.connect(self._update_list)

    @property
    def selected(self) -> Annotation | None:
        return self.get(self._selected_id)

    @property
    def candidates(self) -> list[Finding]:
        """The detector candidates that are neither accepted nor dismissed, regardless of `threshold`."""
        return [
            finding
            for image_id in self._case.stacks
            for finding in self.store.get_findings(image_id)
            if finding.candidate
        ]

    def get(self, id: str | None, *, include_hidden: bool = False) -> Annotation | None:
        annotations = self.all if include_hidden else self.listed
        return next((annotation for annotation in annotations if annotation.finding.id == id), None)

    def get_for_stack(self, stack: Stack) -> list[Annotation]:
        return [annotation for annotation in self.listed if annotation.stack.fingerprint == stack.fingerprint]

    def get_linked(self, annotation: Annotation) -> list[Annotation]:
        """Return the annotations of the same lesion in other views."""
        link = annotation.finding.link
        return [
            other for other in self.listed if link and other.finding.link == link and other is not annotation
        ]

    def get_accepted(self, stack: Stack | None = None) -> list[tuple[Stack, Finding]]:
        """Return the findings of `stack`, or of the whole case, without candidates."""
        annotations = self.listed if stack is None else self.get_for_stack(stack)
        return [(item.stack, item.finding) for item in annotations if not item.finding.candidate]

    def get_provisional_boxes(self, stack: Stack) -> list[Lesion]:
        """Return the boxes of masses whose segmentation is still running."""
        return [
            box for box_stack, box, task in self._provisional_boxes if box_stack is stack and task.is_pending
        ]

    def select(self, id: str | None) -> None:
        if id != self._selected_id:
            self._selected_id = id
            self.changed.emit()

    def jump_to(self, id: str) -> None:
        if annotation := self.get(id):
            self.select(id)
            self._case.show_slice(annotation.stack.fingerprint, annotation.finding.lesion.slice)

    def jump_to_lesion(self, image_id: str, lesion: Lesion, label: Pathology | None) -> None:
        """Jump to the finding that has the box of `lesion`, adding it if there is none."""
        stack = self._case.stacks[image_id]
        findings = (
            item.finding for item in self.get_for_stack(stack) if item.finding.lesion.slice == lesion.slice
        )
        matches = (
            finding for finding in findings if np.allclose(finding.lesion.corners, lesion.corners, atol=0.01)
        )
        self.jump_to((next(matches, None) or self.add(stack, lesion, label)).id)

    def step_selection(self, offset: int) -> None:
        if self.listed:
            index = self.listed.index(self.selected) if self.selected else -1 if offset > 0 else 0
            self.jump_to(self.listed[(index + offset) % len(self.listed)].finding.id)

    def set_threshold(self, threshold: float) -> None:
        self.threshold = threshold
        self._update_list()

    def set_candidates_shown(self, is_shown: bool) -> None:
        self.candidates_shown = is_shown
        self._update_list()

    def toggle_candidates(self) -> None:
        self.set_candidates_shown(not self.candidates_shown)

    def toggle_boxes(self) -> None:
        self.boxes_shown = not self.boxes_shown
        self.changed.emit()

    def toggle_outlines(self) -> None:
        self.outlines_shown = not self.outlines_shown
        self.changed.emit()

    def add(self, stack: Stack, lesion: Lesion, label: Pathology | None = None) -> Finding:
        finding = Finding(lesion, label=label)
        self._selected_id, self.boxes_shown = finding.id, True
        self.store.add(stack.fingerprint, finding)
        return finding

    def set_box(self, stack: Stack, index: int, points: np.ndarray, id: str | None = None) -> str | None:
        """Add the bounding box of stored `points`, or move finding `id` there and discard its outline.

        Returns the finding's ID, or None if the box is invalid.
        """
        try:
            box = Lesion.from_points(index, np.round(points, 2)).clip_to_shape(stack.shape)
        except LesionError as error:
            self._status.show_error(error)
            return None
        if id is None:
            return self.add(stack, box).id
        if finding := self.store.get(id):
            self.store.update(finding.with_lesion(replace(box, subtype=finding.lesion.subtype)))
        return id

    def draw_box(self, stack: Stack, index: int, points: np.ndarray, id: str | None = None) -> None:
        """As `set_box`, as a whole user action, which clears the warning of the previous one."""
        self._status.clear_warning()
        self.set_box(stack, index, points, id)

    def update_assessment(self, **fields: Any) -> None:
        """Set `fields` of the selected finding and of those linked to it."""
        with self.store.group_undo_steps():
            for annotation in (self.selected, *self.get_linked(self.selected)) if self.selected else ():
                self.store.update(replace(annotation.finding, **fields))

    def set_subtype(self, subtype: str) -> None:
        if selected := self.selected:
            self.store.update(selected.finding.with_lesion(replace(selected.finding.lesion, subtype=subtype)))

    def set_link(self, other_id: str) -> None:
        """Link the selected finding to `other_id` only, or unlink it if `other_id` is empty."""
        if selected := self.selected:
            with self.store.group_undo_steps():
                self.store.unlink(selected.finding.id)
                if other_id:
                    self.store.link(selected.finding.id, other_id)

    def set_note(self, note: str) -> None:
        if selected := self.selected:
            self.store.update_coalesced(replace(selected.finding, note=note))

    def remove_selected(self) -> None:
        if selected := self.selected:
            self.store.remove(selected.finding.id)
            self._status.show_message(f"Lesion {selected.number} was removed. Undo restores it.")

    def accept_selected(self) -> None:
        if selected := self.selected:
            self.store.update(replace(selected.finding, candidate=False))

    def propose_outline(self, rendered: RenderedSlice, point: np.ndarray) -> None:
        """Segment the mass at a stored `point`. A provisional box is shown while further slices decode."""
        stack, model = rendered.stack, self._models.model
        detector = model if model and model.card.detector else None

        def submit(function: TaskFunction, on_result: ResultCallback) -> BackgroundTask:
            if detector is None:
                return self._status.run_task("Outlining", function, on_result)
            task = self._models.pool.submit(
                function, on_result, self._status.show_error, priority=Priority.SELECTED_LESION
            )
            return self._status.track_task(task, "Outlining")

        def segment(_progress: object, **options: int) -> Lesion:
            from tomolens.workflows.reading.outline_editing import propose_lesion

            row, column = point.tolist()
            slice_index = _find_brightest_slice(rendered, point)
            return propose_lesion(stack, slice_index, row, column, detector=detector, **options)

        def on_box(box: Lesion) -> None:
            pending_boxes = [entry for entry in self._provisional_boxes if entry[2].is_pending]
            task = submit(segment, on_lesion)
            self._provisional_boxes = [*pending_boxes, (stack, box, task)]
            self.changed.emit()

        def on_lesion(lesion: Lesion) -> None:
            if stack.fingerprint in self._case.stacks:
                id = self.add(stack, lesion).id
                if lesion.outline:
                    self.outline_proposed.emit(id)
                else:  # a fallback box is not classified automatically
                    self._status.show_message(
                        "No clear outline was found. Fit the box to the lesion, then press C."
                    )

        slab = replace(rendered.settings, slab_size=2 * MAX_PROPAGATION_SLICES + 1)
        if all(map(stack.is_decoded, slab.get_slice_range(stack, rendered.slice_index))):
            submit(segment, on_lesion)
        else:
            submit(partial(segment, max_slice_offset=0), on_box)

    def outline_selected(self) -> None:
        """Segment the mass in a box that was drawn or imported."""
        if selected := self.selected:

            def segment(_progress: object) -> Lesion:
                from tomolens.workflows.reading.outline_editing import outline_box

                if (lesion := outline_box(selected.stack, selected.finding.lesion)).outline is None:
                    raise LesionError(
                        "No clear outline was found in this box. Draw one with the Outline tool."
                    )
                return lesion

            self._status.run_task("Outlining", segment, partial(self._replace_lesion, selected.finding))

    def edit_outline(self, stack: Stack, index: int, polygon: np.ndarray, *, add: bool) -> None:
        """Add a `polygon` of stored points to the selected lesion's outline, or subtract it."""
        from tomolens.workflows.reading.outline_editing import edit_outline

        selected = self.selected
        if selected is None or selected.stack.fingerprint != stack.fingerprint:
            self._status.show_message("Select a lesion in this view first, then draw the region to add.")
            return
        try:
            self._replace_lesion(
                selected.finding, edit_outline(stack, selected.finding.lesion, index, polygon, add)
            )
        except LesionError as error:
            self._status.show_error(error)

    def _replace_lesion(self, original: Finding, lesion: Lesion) -> None:
        if (finding := self.store.get(original.id)) and finding.lesion == original.lesion:
            self.outlines_shown = True
            self._status.clear_warning()
            self.store.update(finding.with_lesion(lesion))

    def _update_list(self, _image_ids: object = None) -> None:
        stacks = self._case.stacks
        if stacks.keys() != self._image_ids:  # boxes hidden in one case must not be missed in the next
            self._image_ids, self.boxes_shown, self.candidates_shown = set(stacks), True, True
        annotations = (
            Annotation(finding.number or 0, stack, finding)
            for image_id, stack in stacks.items()
            for finding in self.store.get_findings(image_id)
        )
        self.all = sorted(annotations, key=lambda annotation: annotation.number)
        self.listed = [annotation for annotation in self.all if not self._is_hidden(annotation.finding)]
        self.changed.emit()

    def _is_hidden(self, finding: Finding) -> bool:
        is_below_threshold = finding.detector_score is not None and finding.detector_score < self.threshold
        return finding.candidate and (is_below_threshold or not self.candidates_shown)


def _find_brightest_slice(rendered: RenderedSlice, point: np.ndarray) -> int:
    """Return the slice of the slab that is brightest at `point`, which is the one that the user saw."""
    stack, indices = rendered.stack, rendered.slice_range
    if len(indices) == 1:
        return rendered.slice_index
    region = tuple(
        slice(max(int(value) - _CLICK_RADIUS_PX, 0), int(value) + _CLICK_RADIUS_PX) for value in point
    )
    return max(indices, key=lambda index: stack.get_greyscale(index).render(stack[index][region]).mean())
