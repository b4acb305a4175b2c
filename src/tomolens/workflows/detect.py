"""The search of a set of images for lesions, and the classification of each candidate."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tomolens.core.errors import (
    ImageError,
    LesionError,
    ModelError,
    TomoLensError,
    format_error,
    is_expected_error,
)
from tomolens.core.finding import Finding
from tomolens.core.lesion import Lesion
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageType
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.duke.paths_table import apply_views_from_directories
from tomolens.io.duke.predictions import get_dbtex_key
from tomolens.io.read import AnyPath, ScanResult, find_stacks, read_stack, with_image_type, with_view
from tomolens.io.tables.columns import BOX_COLUMNS, SPACING_COLUMNS, sort_columns
from tomolens.io.views import get_display_rank, require_single_image
from tomolens.models import loading
from tomolens.models.card import ModelCard
from tomolens.models.detection.manifest import DetectorManifest
from tomolens.models.interfaces import LesionModel
from tomolens.workflows.classify import classify_rows
from tomolens.workflows.inference.batch import MessageCallback, ignore_message
from tomolens.workflows.inference.lesion_search import Candidate, compute_case_score, search_stack
from tomolens.workflows.rows import Row, format_row_cells

if TYPE_CHECKING:
    import pandas as pd

_ZERO_THRESHOLD_CANDIDATE_COUNT = 10
_NUMERIC_COLUMNS = (
    *("slice", *BOX_COLUMNS, "pixel_aspect", *SPACING_COLUMNS),
    *("detector_score", "malignancy", "lesion_probability", "fusion", "cistm", "quality"),
)


@dataclass
class DetectionOutput:
    """A row for each candidate, and a message for each image or candidate that failed."""

    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def detect_lesions(
    paths: AnyPath | Iterable[AnyPath],
    model: LesionModel | AnyPath | None = None,
    *,
    threshold: float | None = None,
    view: str | None = None,
    image_type: ImageType | None = None,
    device: str | None = None,
) -> "pd.DataFrame":
    """Search images for lesions, and classify each candidate.

    Parameters
    ----------
    paths
        Image files or directories.
    model
        A loaded model or a model directory. The default is the bundled model.
    threshold
        The minimum `detector_score`, by default the model's. 0 keeps the ten best candidates of each image.
    view
        The view of a single image, such as "lcc".
    image_type
        "dbt" or "mammogram", for files whose metadata gives no image type.
    device
        The device of a model that is not yet loaded.

    Returns
    -------
    pandas.DataFrame
        The lesion table that `tomolens detect` writes. Each image that failed causes a warning, and is
        listed in `attrs["problems"]`. `attrs["notes"]` has the other messages, which include the images
        without a candidate. The absence of candidates does not exclude a lesion.

    Raises
    ------
    TomoLensError
        If no image can be opened, or the model has no detector.
    """
    import pandas as pd

    require_valid_threshold(threshold)
    scan = open_search_stacks([paths] if isinstance(paths, str | os.PathLike) else paths, view, image_type)
    notes = [f"{stack.info.path}: {note}" for stack in scan.stacks for note in stack.info.notes]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if model is None or isinstance(model, str | os.PathLike):
        model = loading.load_model(Path(model) if model else None, device=device)
    output = detect_in_stacks(model, scan.stacks, threshold, on_message=notes.append)
    problems = [*scan.problems, *output.problems]
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    columns, cells = format_candidate_table(output.rows, None)
    table = pd.DataFrame(cells, columns=columns).fillna("")
    for name in table.columns.intersection(_NUMERIC_COLUMNS):
        table[name] = pd.to_numeric(table[name]).astype(int if name == "slice" else float)
    table.attrs = {"problems": problems, "notes": notes}
    return table


def require_detector(card: ModelCard) -> DetectorManifest:
    if not card.detector:
        raise ModelError(
            f"The model {card.name} has no detector. Use the bundled model, or add one with "
            "`tomolens train --task detection --start-from MODEL`."
        )
    return card.detector


def require_valid_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise TomoLensError(f"The threshold must be from 0 to 1, not {threshold:g}.")


def open_search_stacks(
    paths: Iterable[AnyPath],
    view: str | None = None,
    image_type: ImageType | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ScanResult:
    """Open the images under `paths` from their headers. Raise `ImageError` if there is none.

    Numbered raster files are separate images if `image_type` is "mammogram". Otherwise they are the slices of
    one volume, which `info.notes` states, because such files do not identify their patient.
    """
    inputs = [Path(path) for path in paths]
    scan, stacks = find_stacks(inputs, progress), []
    for stack in scan.stacks:
        info = stack.info
        if len(info.files) < 2 or info.modality:
            stacks.append(stack)
        elif image_type == "mammogram":
            for path in info.files:
                with scan.collect_errors():
                    stacks.append(read_stack(path))
        else:
            note = (
                f"Its {len(info.files)} numbered files are searched as the slices of one volume. If they are "
                "separate images, specify the files individually, or the image type mammogram."
            )
            stacks.append(stack.with_info(notes=(*info.notes, note)))
    if not stacks:
        raise ImageError("\n".join(scan.problems) or "No image was specified.")
    require_single_image(view, len(stacks))
    stacks = [with_view(stack, view) if view else stack for stack in stacks]
    stacks = [with_image_type(stack, image_type) if image_type else stack for stack in stacks]
    directories = dict.fromkeys(path if path.is_dir() else path.parent for path in inputs)
    return ScanResult(apply_views_from_directories(stacks, directories), scan.problems)


def select_dbtex_stacks(scan: ScanResult) -> ScanResult:
    """Keep the images that the DBTex format can identify, and add a problem for each other image."""
    stacks_by_key: dict[tuple[str, str, str], Stack] = {}
    problems = list(scan.problems)
    for stack in sorted(scan.stacks, key=lambda stack: get_display_rank(stack.info)):
        try:
            if stack.info.refusal_message:
                raise LesionError(stack.info.refusal_message)
            if (first := stacks_by_key.setdefault(get_dbtex_key(stack), stack)) is not stack:
                raise ImageError(
                    f"The DBTex format cannot distinguish it from {first.info.path}, which has the same "
                    "patient, study and view. Search it separately."
                )
        except TomoLensError as error:
            problems.append(f"{stack.info.path}: {error}")
    return ScanResult(list(stacks_by_key.values()), problems)


def detect_in_stacks(
    model: LesionModel,
    stacks: Sequence[Stack],
    threshold: float | None = None,
    progress: ProgressCallback = ignore_progress,
    on_message: MessageCallback = ignore_message,
    *,
    classify: bool = True,
) -> DetectionOutput:
    """Return each image's candidates in descending order of `detector_score`. A failed image is skipped."""
    manifest, output = require_detector(model.card), DetectionOutput()
    for stack in stacks:
        info = stack.info
        min_score = manifest.get_thresholds(info.image_type).candidate if threshold is None else threshold
        candidates, problem = _find_candidates(model, stack, min_score, progress, on_message)
        if problem:
            output.problems.append(f"{info.path}: {problem}")
        elif not candidates:
            on_message(
                f"{info.path}: No candidate reached the threshold {min_score:.2f}. "
                "The detector misses some lesions, so this does not exclude one."
            )
        findings = (
            Finding(candidate.lesion, detector_score=round(candidate.score, 6), candidate=True)
            for candidate in candidates
        )
        rows = [
            Row(line, {}, stack, finding, patient_id=info.patient_id)
            for line, finding in enumerate(findings, start=len(output.rows) + 2)
        ]
        if classify:  # before the next search evicts this image's frames from the cache
            rows = classify_rows(model, rows, progress=progress)
        output.rows += rows
        output.problems += [
            f"{info.path}: The candidate on slice {finding.lesion.slice} has no score. {finding.problem}"
            for row in rows
            if (finding := row.finding) and finding.problem
        ]
    return output


def format_case_scores(rows: Iterable[Row]) -> list[str]:
    """Return a message for each study that has a case score. An image without a study UID is its own case."""
    cases: defaultdict[object, list[tuple[Stack, Finding]]] = defaultdict(list)
    for row in rows:
        if row.stack and row.finding:
            cases[row.patient_id, row.stack.info.study_uid or row.stack].append((row.stack, row.finding))
    return [
        f"{', '.join(dict.fromkeys(str(stack.info.path) for stack, _ in candidates))}: "
        f"The case score, which is the highest malignancy of a recognized lesion, is {score:.2f}."
        for candidates in cases.values()
        if (score := compute_case_score(finding for _, finding in candidates)) is not None
    ]


def format_candidate_table(
    rows: Iterable[Row], base_directory: Path | None
) -> tuple[list[str], list[dict[str, str]]]:
    """Return the columns and cells of the lesion table. An empty table also has the candidate columns."""
    cells = [format_row_cells(row, base_directory) for row in rows]
    return sort_columns(["detector_score", "candidate", *(name for row in cells for name in row)]), cells


def _find_candidates(
    model: LesionModel,
    stack: Stack,
    threshold: float,
    progress: ProgressCallback,
    on_message: MessageCallback,
) -> tuple[list[Candidate], str]:
    """Return the candidates, and the error message if the search was not complete."""
    candidates: list[Candidate] = []
    problem = ""
    try:
        for candidate in search_stack(
            model, stack, threshold, progress, lambda message: on_message(f"{stack.info.path}: {message}")
        ):
            candidates.append(candidate)
    except Exception as error:
        if not is_expected_error(error):
            raise
        problem = format_error(error)
    candidates.sort(key=lambda candidate: -candidate.score)
    if threshold == 0:  # the weakest boxes include slivers at the skin, which cannot be classified
        scorable = (candidate for candidate in candidates if _is_on_tissue(stack, candidate.lesion))
        candidates = list(islice(scorable, _ZERO_THRESHOLD_CANDIDATE_COUNT))
    return candidates, problem


def _is_on_tissue(stack: Stack, lesion: Lesion) -> bool:
    try:
        SliceImage.from_stack(stack, lesion.slice).require_tissue(lesion)
    except (LesionError, ImageError):
        return False
    return True
