"""Detection of a directory of raster images that are the slices of one stack."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tomolens.core.errors import ImageError
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.io.files import FileSnapshot
from tomolens.io.formats.raster import RasterSource, read_raster_header

_NAME_TOKEN = re.compile(r"[0-9]+|[^\W0-9_]+")
_CASE_PREFIXES = {"case", "exam", "id", "lesion", "mdb", "p", "pat", "patient", "pt", "study", "subject"}
_MIN_NUMBER_DENSITY = 0.25


def open_raster_series(paths: Sequence[Path]) -> Stack | None:
    """Return `paths` as one stack if they are numbered as slices and have one size and dtype, else None."""
    from natsort import natsorted

    if not _has_slice_numbering(paths):
        return None
    directory = paths[0].parent
    files = [FileSnapshot.from_path(path) for path in natsorted(paths, key=lambda path: path.stem.lower())]
    headers = set()
    for file in files:
        with suppress(ImageError):  # a corrupt slice keeps its index
            headers.add(read_raster_header(file))
    if len(headers) != 1 or len((header := headers.pop()).pages) > 1:
        return None
    source = RasterSource(directory, files, header)
    return Stack(source, StackInfo(path=directory, files=tuple(file.path for file in files)))


def _has_slice_numbering(paths: Sequence[Path]) -> bool:
    """Return whether the names differ only in one number, which is dense and is not a case number."""
    names = [_NAME_TOKEN.findall(path.stem.lower()) for path in paths]
    if len({len(name) for name in names}) != 1:
        return False
    varying_indices = [index for index, tokens in enumerate(zip(*names, strict=True)) if len(set(tokens)) > 1]
    if len(varying_indices) != 1:
        return False
    index = varying_indices[0]
    if not all(name[index].isdecimal() for name in names):
        return False
    if index and names[0][index - 1] in _CASE_PREFIXES:
        return False
    numbers = {int(name[index]) for name in names}
    return len(numbers) == len(names) >= _MIN_NUMBER_DENSITY * (max(numbers) - min(numbers) + 1)
