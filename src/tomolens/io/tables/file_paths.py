"""Conversion between `file` cells and paths, including files that moved or come from another system."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath


def normalize_path(path: Path) -> Path:
    """Return the canonical path. A final symbolic link is kept, because its suffix determines the format."""
    if (path := path.absolute()).name == "..":
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def resolve_file_cell(cell: str, table_directory: Path) -> Path:
    """Return the path in `cell`, which may use either path separator."""
    return table_directory / _normalize_separators(cell).replace("\0", "")


def find_rerooted_paths(cell: str, table_directory: Path) -> list[Path]:
    """Return the suffixes of another machine's absolute path that exist under `table_directory`."""
    path = PureWindowsPath(_normalize_separators(cell))  # also parses POSIX paths
    candidates = (table_directory.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    return list(filter(os.path.lexists, candidates)) if path.anchor else []


def format_file_cell(path: Path, table_directory: Path | None) -> str:
    """Return a relative path for an image under `table_directory`, so that both can be moved together."""
    path = normalize_path(path)
    if table_directory is not None and path.is_relative_to(table_directory := table_directory.resolve()):
        return path.relative_to(table_directory).as_posix()
    return str(path)


def normalize_path_parts(path: str | Path) -> tuple[str, ...]:
    """Return the components of `path` as Windows and macOS compare them."""
    parts = PurePosixPath(unicodedata.normalize("NFC", _normalize_separators(str(path))).casefold()).parts
    return tuple(part for part in parts if part not in ("/", ".."))


def is_other_case_path(
    expected: tuple[str, ...], actual: tuple[str, ...], suffix_length: int, patient_id: str
) -> bool:
    """Return whether paths with `suffix_length` equal last parts are of two cases: 1/cc.png and 2/cc.png."""
    if suffix_length >= min(len(expected), len(actual)):
        return False
    if (id_parts := normalize_path_parts(patient_id)) and id_parts[0] in expected[:-suffix_length]:
        return not any(id_parts[0] in part for part in actual)
    has_number = any(re.search(r"\d\d", part) for part in expected[-suffix_length:])
    parent_patterns = {re.sub(r"\d+", "0", parts[-suffix_length - 1]) for parts in (expected, actual)}
    return not has_number and len(parent_patterns) == 1


class PathSuffixIndex:
    """An index of files and directory trees by the trailing components of their paths."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._paths_by_suffix: dict[tuple[str, ...], list[Path]] = {}
        for path in dict.fromkeys(path for root in roots for path in _iter_tree(root)):
            parts = normalize_path_parts(path)
            for start in range(len(parts)):
                self._paths_by_suffix.setdefault(parts[start:], []).append(path)

    def find_longest_match(self, parts: tuple[str, ...]) -> tuple[list[Path], int]:
        """Return the paths with the longest common suffix with `parts`, and that suffix's length."""
        for start in range(len(parts)):
            if paths := self._paths_by_suffix.get(parts[start:]):
                return paths, len(parts) - start
        return [], 0


def _iter_tree(root: Path) -> Iterator[Path]:
    yield root
    for directory, subdirectories, files in os.walk(root):
        yield from (Path(directory, name) for name in (*subdirectories, *files))


def _normalize_separators(cell: str) -> str:
    return cell.strip().strip('"').replace("\\", "/")
