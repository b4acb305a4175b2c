"""Entry points for opening images: one path as a stack, or every stack under several paths."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import get_args

from tomolens.core.errors import ImageError
from tomolens.core.progress import ProgressCallback, ignore_progress
from tomolens.core.stack import Stack
from tomolens.core.stack_info import ImageKind, ImageType, RefusalCode, Spacing
from tomolens.io.files import get_absolute_path, list_directory
from tomolens.io.formats.dicom import DicomFormat
from tomolens.io.formats.raster import RasterFormat
from tomolens.io.formats.raster_series import open_raster_series
from tomolens.io.formats.registry import IMAGE_FORMATS, detect_format
from tomolens.io.formats.volume import VolumeFormat
from tomolens.io.views import get_display_rank, parse_view

AnyPath = str | os.PathLike[str]

_MAX_PROBED_HEADERS = 20
_MAX_PROBED_DIRECTORIES = 200
_MAX_PROBED_FILES = 2000


@dataclass
class ScanResult:
    """The stacks under a set of paths, and an error message for each file that cannot be opened."""

    stacks: list[Stack] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except ImageError as error:
            self.problems.append(str(error))


def read_stack(
    path: AnyPath,
    view: str | None = None,
    *,
    image_type: ImageType | None = None,
    pixel_aspect: float | None = None,
) -> Stack:
    """Open an image from its header. Frames are decoded on demand.

    Parameters
    ----------
    path
        A DICOM, raster image, NIfTI or NRRD file, or a directory that contains one stack. Any file of a
        single-frame DICOM series opens the whole series.
    view
        Such as "lcc". It overrides the header, and selects among the views in a directory.
    image_type
        "dbt" or "mammogram". It applies where the header has no evidence of the type; a conflict with the
        header is reported in `info.notes`.
    pixel_aspect
        Pixel height divided by width. It applies only if the file has no pixel spacing.

    Returns
    -------
    Stack
        Shaped (slices, rows, columns).

    Raises
    ------
    ImageError
        If there is no such image, or a directory contains several.
    """
    path = get_absolute_path(path)
    stack = _read_single_stack(path, view) if path.is_dir() else _open_file(path)
    if image_type:
        stack = with_image_type(stack, image_type)
    if pixel_aspect is not None:
        if not 0 < pixel_aspect < math.inf:
            raise ImageError(f"The pixel aspect must be a finite number above zero, not {pixel_aspect:g}.")
        if not stack.spacing_mm[1]:
            stack = stack.with_info(pixel_aspect=pixel_aspect)
    return with_view(stack, view) if view else stack


def with_image_type(stack: Stack, image_type: ImageType) -> Stack:
    """Apply a user's `image_type`. Every source of that value must call this function.

    The first rule that applies decides:

    1. The header has positive evidence of the image kind: it is kept.
    2. One file or DICOM series has several slices: the type is "dbt".
    3. `image_type` is used.

    If the result differs from `image_type`, `info.image_type_conflict` and `info.notes` report it.
    """
    if image_type not in get_args(ImageType):
        raise ImageError(f'"{image_type}" is not an image type. Use dbt or mammogram.')
    info = stack.info
    confirmed_type = info.stated_image_type or (image_type if info.is_kind_certain else None)
    if image_type == info.image_type == confirmed_type:
        return stack
    is_raster_directory = bool(info.files) and not info.modality
    if info.is_kind_certain:
        resolved_type = info.kind.image_type
    elif len(stack) > 1 and info.path and not is_raster_directory:
        resolved_type = "dbt"
    else:
        resolved_type = image_type
    kind = info.kind
    if kind.image_type not in (None, resolved_type):
        kind = ImageKind.SLICES if resolved_type == "dbt" else ImageKind.MAMMOGRAM
    stack = stack.with_info(kind=kind, image_type=resolved_type, stated_image_type=image_type)
    notes = [note for note in info.notes if note != info.image_type_conflict]
    return stack.with_info(notes=tuple(filter(None, [*notes, stack.info.image_type_conflict])))


def with_view(stack: Stack, view: str) -> Stack:
    """Return a copy of `stack` that has `view` and its orientation. The frame cache is shared."""
    side, projection, repeat = parse_view(view)
    return stack.with_info(side=side, projection=projection, repeat=repeat)


def with_spacing(stack: Stack, spacing_mm: Spacing) -> Stack:
    """Return a copy of `stack` with a user's (slice, row, column) spacing. None means unknown."""
    slice_mm, row_mm, column_mm = spacing_mm
    if not all(step is None or 0 < step < math.inf for step in spacing_mm):
        raise ImageError(f"Each spacing must be a finite number of millimetres above zero, not {spacing_mm}.")
    if (row_mm is None) != (column_mm is None):
        raise ImageError(f"The spacing {spacing_mm} must include both rows and columns, or neither.")
    return stack.with_info(
        spacing_mm=(slice_mm, row_mm, column_mm),
        spacing_source="given by the user" if any(spacing_mm) else "",
        is_spacing_overridden=any(spacing_mm),
        pixel_aspect=row_mm / column_mm if row_mm and column_mm else stack.info.pixel_aspect,
    )


def allowing_for_processing(stack: Stack) -> Stack:
    """Return `stack` with a FOR PROCESSING refusal waived. Any other refusal remains."""
    is_waivable = stack.info.refusal_code is RefusalCode.FOR_PROCESSING
    return stack.with_info(refusal_code=None) if is_waivable else stack


def find_stacks(paths: Iterable[AnyPath], progress: ProgressCallback = ignore_progress) -> ScanResult:
    """Open every stack in `paths` from its header, searching directories recursively."""
    result = ScanResult()
    file_paths: list[Path] = []
    files_by_directory: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(map(get_absolute_path, paths)):
        if not path.is_dir():
            file_paths.append(path)
            continue
        for directory, files in _walk_directory(path, result):
            files_by_directory[directory] = files
            progress("Listing directories", len(files_by_directory), 0)

    total_count = len(file_paths) + sum(map(len, files_by_directory.values()))
    completed_count = 0

    def iter_with_progress(files: Sequence[Path]) -> Iterator[Path]:
        nonlocal completed_count
        for file in files:
            progress("Reading headers", completed_count, total_count)
            completed_count += 1
            yield file

    for files in files_by_directory.values():
        _scan_directory(iter_with_progress(files), result)
    opened_paths = {file for stack in result.stacks for file in (stack.info.path, *stack.info.files)}
    for path in iter_with_progress(file_paths):
        if path not in opened_paths:
            with result.collect_errors():
                result.stacks.append(stack := _open_file(path))
                opened_paths.update(stack.info.files)
    progress("Reading headers", total_count, total_count)
    if files_by_directory and not (result.stacks or result.problems):
        result.problems.append(f"There are no images in {next(iter(files_by_directory))}.")
    return result


def is_breast_study(path: AnyPath) -> bool:
    """Return whether `path` is a volume file, a DICOM breast X-ray, or a directory that begins with one."""
    path = get_absolute_path(path)
    candidates: Iterable[Path] = [path]
    if path.is_dir():
        listings = islice(_walk_directory(path, ScanResult()), _MAX_PROBED_DIRECTORIES)
        candidates = islice((file for _, files in listings for file in files), _MAX_PROBED_FILES)
    header_count = 0
    for file in candidates:
        with suppress(ImageError):
            file_format = detect_format(file)
            if isinstance(file_format, VolumeFormat) and file == path:
                return True  # napari has no reader of its own for these
            if isinstance(file_format, DicomFormat):
                from tomolens.io.dicom.instance import is_breast_file

                if (header_count := header_count + 1) > _MAX_PROBED_HEADERS:
                    break
                if is_breast_file(file):
                    return True
    return False


def _open_file(path: Path) -> Stack:
    if image_format := detect_format(path):
        return image_format.open_stack(path)
    names = ", ".join(entry.name for entry in IMAGE_FORMATS)
    raise ImageError(f"{path.name} is not a {names} image.")


def _walk_directory(root: Path, result: ScanResult) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory under `root` with its files, once even if symbolic links form a cycle."""
    pending, visited = [root], set()
    while pending:
        directory = pending.pop()
        if (resolved_path := directory.resolve()) not in visited:
            visited.add(resolved_path)
            files: list[Path] = []
            with result.collect_errors():
                files, subdirectories = list_directory(directory)
                pending += reversed(subdirectories)
            yield directory, files


def _scan_directory(files: Iterable[Path], result: ScanResult) -> None:
    instances, raster_paths, other_paths = [], [], []
    for path in files:
        with result.collect_errors():
            file_format = detect_format(path)
            if isinstance(file_format, RasterFormat):
                raster_paths.append(path)
            elif isinstance(file_format, DicomFormat):
                from tomolens.io.dicom.instance import read_instance

                if instance := read_instance(path):
                    instances.append(instance)
            elif file_format:
                other_paths.append(path)
            elif path.suffix.lower() == ".dcm":
                _open_file(path)  # reports the unsupported format
    if instances:  # raster images and volumes beside DICOM images are thumbnails and masks
        from tomolens.io.dicom.series import build_stack, group_instances

        for group in group_instances(instances):
            with result.collect_errors():
                result.stacks.append(build_stack(group))
        return
    with result.collect_errors():
        if len(raster_paths) > 1 and (stack := open_raster_series(raster_paths)):
            result.stacks.append(stack)
            raster_paths = []
    for path in raster_paths + other_paths:
        with result.collect_errors():
            result.stacks.append(_open_file(path))


def _read_single_stack(directory: Path, view: str | None) -> Stack:
    result = find_stacks([directory])
    if not result.stacks:
        raise ImageError(result.problems[0])
    # A directory of slices is one stack, regardless of its subdirectories.
    stacks = [stack for stack in result.stacks if stack.info.path == directory] or result.stacks
    if view and len(stacks) > 1:
        requested_view = parse_view(view)[:2]
        if matching := [
            stack for stack in stacks if (stack.info.side, stack.info.projection) == requested_view
        ]:
            stacks = matching
        elif all(stack.info.view for stack in stacks):
            raise ImageError(f"{directory.name} contains {len(stacks)} separate images, but no {view} view.")
    if len({(stack.info.study_uid, stack.info.view) for stack in stacks}) == 1:
        best_rank = min(get_display_rank(stack.info) for stack in stacks)
        stacks = [stack for stack in stacks if get_display_rank(stack.info) == best_rank]
    if len(stacks) > 1:
        views = ", ".join(sorted({stack.info.view for stack in stacks if stack.info.view}))
        remedy = f"specify one file, or one view ({views})" if views and not view else "specify one file"
        raise ImageError(f"{directory.name} contains {len(stacks)} separate images: {remedy}.")
    return stacks[0].with_info(notes=(*stacks[0].info.notes, *result.problems))
