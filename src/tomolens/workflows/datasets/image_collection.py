"""The images that the user supplied with a table."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tomolens.core.errors import ImageError, TableError
from tomolens.core.progress import ProgressCallback
from tomolens.core.stack import Stack
from tomolens.io.files import get_absolute_path
from tomolens.io.read import ScanResult, find_stacks, read_stack
from tomolens.io.tables.file_paths import PathSuffixIndex, normalize_path

_MAX_LISTED_ERRORS = 3


class MissingImageError(TableError):
    """A row refers to an image that was not supplied."""


class ImageCollection:
    """Open stacks, and files and directories that are scanned only when a row requires it."""

    def __init__(self, images: Sequence[str | Path | Stack], progress: ProgressCallback) -> None:
        self._open_stacks = [image for image in images if isinstance(image, Stack)]
        self._paths = [
            normalize_path(get_absolute_path(path)) for path in images if not isinstance(path, Stack)
        ]
        self._progress = progress
        self._stacks_by_path: dict[Path, Stack] = {}
        for path in self._paths:
            if not os.path.lexists(path):
                raise ImageError(f"There is no file or directory {path}.")
        for stack in self._open_stacks:
            self._stacks_by_path |= dict.fromkeys(_list_paths(stack), stack)
        self._open_paths = list(self._stacks_by_path)

    @cached_property
    def scan_result(self) -> ScanResult:
        return find_stacks(self._paths, self._progress)

    @cached_property
    def stacks(self) -> list[Stack]:
        open_paths = {normalize_path(stack.info.path) for stack in self._open_stacks if stack.info.path}
        return self._open_stacks + [
            stack
            for stack in self.scan_result.stacks
            if stack.info.path is None or normalize_path(stack.info.path) not in open_paths
        ]

    @cached_property
    def suffix_index(self) -> PathSuffixIndex:
        return PathSuffixIndex([*self._open_paths, *self._paths])

    def has_path(self, path: Path) -> bool:
        return path in self._stacks_by_path or os.path.lexists(path)

    def open_stack(self, path: Path, view: str | None) -> Stack:
        """Return one shared stack for all files of an image. `view` selects within a study directory."""
        if path in self._stacks_by_path:
            return self._stacks_by_path[path]
        stack = read_stack(path, view if path.is_dir() else None)
        stack = self._stacks_by_path.get(normalize_path(stack.info.path or path), stack)
        self._stacks_by_path |= dict.fromkeys(_list_paths(stack), stack)
        return stack

    def append_read_errors(self, message: str) -> str:
        """Return `message` followed by the errors of the supplied files that cannot be read."""
        errors = self.scan_result.problems
        omitted_count = len(errors) - _MAX_LISTED_ERRORS
        remainder = [f"{omitted_count} more files cannot be read."] if omitted_count > 0 else []
        return " ".join([message, *errors[:_MAX_LISTED_ERRORS], *remainder])


def _list_paths(stack: Stack) -> list[Path]:
    series_files = stack.info.files if stack.info.series_uid else ()  # each opens the same DICOM series
    return [normalize_path(path) for path in (stack.info.path, *series_files) if path]
