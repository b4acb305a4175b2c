"""The slow steps of opening a study, which run on worker threads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tomolens.core.errors import TomoLensError, format_error
from tomolens.core.finding import Finding
from tomolens.core.progress import ProgressCallback, iter_with_progress
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType
from tomolens.gui.controllers.rendering import DisplaySettings, RenderedSlice, render_slice
from tomolens.io.read import find_stacks, with_image_type, with_view
from tomolens.io.views import require_single_image
from tomolens.workflows.reading.autosave import preload_saved_findings
from tomolens.workflows.reading.worklist import verify_done_marks


@dataclass(frozen=True)
class OpenRequest:
    """Images to open and a lesion table to import, as in the arguments of `tomolens view`."""

    paths: Sequence[Path] = ()
    boxes: Path | None = None
    paths_table: Path | None = None
    view: str | None = None
    image_type: ImageType | None = None


@dataclass
class OpenResult:
    stacks: list[Stack]
    findings: list[tuple[Stack, Finding]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def load_request(
    request: OpenRequest, open_stacks: Sequence[Stack], progress: ProgressCallback
) -> OpenResult:
    """Read `request.paths`, or else use `open_stacks`, and add the findings and images of `request.boxes`."""
    result = OpenResult(list(open_stacks))
    if request.paths:
        scan = find_stacks(request.paths, progress)
        require_single_image(request.view, len(scan.stacks))
        result = OpenResult([_apply_overrides(stack, request) for stack in scan.stacks], [], scan.problems)
    if request.boxes and (result.stacks or not request.paths):
        try:
            _import_table(request.boxes, request, result, progress)
        except (TomoLensError, OSError) as error:  # the images still open
            result.warnings.insert(0, format_error(error))
    elif any(stack.info.duke for stack in result.stacks):
        from tomolens.io.duke.paths_table import apply_views_from_directories

        result.stacks = apply_views_from_directories(result.stacks, request.paths)
    verify_done_marks(result.stacks, progress)
    return result


def prepare_stack(stack: Stack) -> Stack:
    """Cache the fingerprint and saved findings of `stack`, so that the GUI thread never reads its file."""
    _ = stack.fingerprint
    preload_saved_findings(stack)
    return stack


def prepare_stacks(stacks: Sequence[Stack], warnings: list[str], progress: ProgressCallback) -> list[Stack]:
    """Return the `stacks` that can be prepared, and append a message to `warnings` for each other one."""
    readable_stacks = []
    for stack in iter_with_progress(stacks, "Opening", progress):
        try:
            readable_stacks.append(prepare_stack(stack))
        except (TomoLensError, OSError) as error:
            warnings.append(format_error(error))
    return readable_stacks


def render_initial_slices(
    slice_indices: dict[Stack, int],
    settings: DisplaySettings,
    warnings: list[str],
    progress: ProgressCallback,
) -> list[RenderedSlice]:
    slices = []
    for stack in iter_with_progress(slice_indices, "Opening", progress):
        try:
            slices.append(render_slice(stack, slice_indices[stack], settings))
        except TomoLensError as error:  # even the orientation is unreadable
            warnings.append(str(error))
    warnings += [rendered.error_message for rendered in slices if rendered.error_message]
    return slices


def _apply_overrides(stack: Stack, request: OpenRequest) -> Stack:
    if request.image_type:
        stack = with_image_type(stack, request.image_type)
    return with_view(stack, request.view) if request.view else stack


def _import_table(table: Path, request: OpenRequest, result: OpenResult, progress: ProgressCallback) -> None:
    from tomolens.io.duke.paths_table import apply_paths_table_views
    from tomolens.workflows.rows import place_rows, problem_lines

    rows = place_rows(
        table,
        result.stacks,
        paths_table=request.paths_table,
        view=request.view,
        image_type=request.image_type,
        progress=progress,
    )
    findings = [(row.stack, row.finding) for row in rows if row.stack is not None and row.finding]
    table_stacks = {stack.source: stack for stack, _ in findings}
    readable_stacks = set(prepare_stacks(list(table_stacks.values()), result.warnings, progress))
    stacks = list(({stack.source: stack for stack in result.stacks} | table_stacks).values())
    result.stacks = apply_paths_table_views(stacks, table, request.paths_table)
    result.findings = [(stack, finding) for stack, finding in findings if stack in readable_stacks]
    # The table of a collection lists many images besides the open ones, which is not an error.
    errors = problem_lines([row for row in rows if not row.absent])
    result.warnings += errors if errors or findings else problem_lines(rows)
    if not rows:
        result.warnings.append(f"{table.name} contains no lesions.")
