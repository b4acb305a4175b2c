"""Opens files, lesion tables and napari layers as cases of the worklist."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tomolens.core.finding import Finding, Pathology
from tomolens.core.finding_store import FindingStore
from tomolens.core.formatting import format_count
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType
from tomolens.gui.controllers.annotations import AnnotationController
from tomolens.gui.controllers.case import CaseController
from tomolens.gui.controllers.loading_tasks import OpenRequest, OpenResult, load_request, prepare_stack
from tomolens.gui.controllers.status import StatusController
from tomolens.gui.controllers.worklist import WorklistController
from tomolens.io.read import AnyPath, read_stack
from tomolens.workflows.reading.autosave import Autosave


@dataclass(eq=False)
class LoadingController:
    """Every method returns at once, and continues in the file pool."""

    _status: StatusController
    _store: FindingStore
    _autosave: Autosave
    _worklist: WorklistController
    _case: CaseController
    _annotations: AnnotationController

    def open_paths(
        self,
        paths: Iterable[AnyPath],
        boxes: AnyPath | None = None,
        *,
        paths_table: AnyPath | None = None,
        view: str | None = None,
        image_type: ImageType | None = None,
    ) -> None:
        """Replace the worklist with `paths`, unless that is empty, and import the table `boxes`."""
        boxes, paths_table = (None if path is None else Path(path) for path in (boxes, paths_table))
        request = OpenRequest([Path(path) for path in paths], boxes, paths_table, view, image_type)
        self._status.show_message("")
        load = partial(load_request, request, self._worklist.all_stacks)
        self._case.start_loading(load, partial(self._on_loaded, request))

    def open_layer(self, read: Callable[[], Stack], affine: np.ndarray, depth: float) -> None:
        """Display the stack of a user's layer with its 4 x 4 `affine`, at the world coordinate `depth`."""

        def on_read(stack: Stack) -> None:
            index = int(np.clip(round((depth - affine[0, 3]) / affine[0, 0]), 0, len(stack) - 1))
            case_index = self._add_to_worklist(stack)
            self._case.show_stacks(
                case_index, [stack], affine=affine, slice_indices={stack.fingerprint: index}
            )

        self._case.start_loading(lambda _: prepare_stack(read()), on_read)

    def show_lesion(
        self, image: AnyPath | Stack, lesion: Lesion, view: str | None = None, label: Pathology | None = None
    ) -> None:
        """Go to `lesion`, first adding `image` to the worklist and `lesion` to the image if necessary."""

        def read(_progress: object) -> Stack:
            return prepare_stack(image if isinstance(image, Stack) else read_stack(image, view or None))

        def on_read(stack: Stack) -> None:
            select = partial(self._annotations.jump_to_lesion, stack.fingerprint, lesion, label)
            self._case.load_case(self._add_to_worklist(stack), select)

        self._status.show_message("")
        self._case.start_loading(read, on_read)

    def _on_loaded(self, request: OpenRequest, result: OpenResult) -> None:
        self._case.set_warnings(result.warnings)
        if not (result.stacks if request.paths else result.findings):
            self._case.show_warnings()
            return
        findings_by_stack: dict[Stack, list[Finding]] = defaultdict(list)
        for stack, finding in result.findings:
            findings_by_stack[stack].append(finding)
        case_index = self._case.replace_worklist(result.stacks, list(findings_by_stack))
        # Immediately, so that no score computed with the previous metadata can be recorded.
        self._case.update_stacks(
            {stack.fingerprint: self._autosave.attach(stack) for stack in findings_by_stack}
        )
        with self._store.group_undo_steps():
            added = [
                self._store.add_missing(stack.fingerprint, findings)
                for stack, findings in findings_by_stack.items()
            ]
        if result.findings:
            count_text = format_count(sum(map(len, added)), "new lesion")
            self._status.show_message(f"Imported {count_text} of {len(result.findings)}.")
        self._case.load_case(case_index)

    def _add_to_worklist(self, stack: Stack) -> int:
        """Add `stack`, replacing any other with its path or pixels, and return its case index."""
        path = stack.info.path
        other_stacks = [
            other
            for other in self._worklist.all_stacks
            if other.info.path != path or (path is None and other.fingerprint != stack.fingerprint)
        ]
        self._case.set_warnings([])
        return self._case.replace_worklist([*other_stacks, stack], [stack])
