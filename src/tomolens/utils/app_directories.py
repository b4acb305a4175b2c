"""The private data directory, which keeps TomoLens's files apart from the user's images."""

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_data_path

PRIVATE_FILE_MODE = 0o600
_DIRECTORY_MODE = 0o700
_SHARED_BITS = stat.S_IRWXG | stat.S_IRWXO
_SUBDIRECTORIES = ("work", "done", "batches", "tables", "logs", "demo")


def get_data_directory() -> Path:
    """Return `TOMOLENS_HOME`, or else the platform's user data directory."""
    return Path(os.environ.get("TOMOLENS_HOME") or user_data_path("tomolens", appauthor=False))


def create_data_directory(name: str | Path) -> Path:
    """Create the subdirectory `name` of the data directory with mode 0700, and return its path."""
    directory = get_data_directory()
    directory.mkdir(mode=_DIRECTORY_MODE, parents=True, exist_ok=True)
    _restrict_tree_once(directory)
    for part in Path(name).parts:
        directory /= part
        directory.mkdir(mode=_DIRECTORY_MODE, exist_ok=True)
    return directory


def restrict_data_directory() -> None:
    """Remove the group's and others' access from an existing data directory. Errors are ignored."""
    _restrict_tree(get_data_directory())


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file with mode 0600."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def _restrict_tree(root: Path) -> None:
    if os.name != "posix":
        return
    _restrict_mode(root.resolve())
    # `TOMOLENS_HOME` may name a directory that also holds the user's images, whose modes must stay.
    for name in _SUBDIRECTORIES:
        with suppress(OSError):
            for path in (root / name, *(root / name).rglob("*")):
                _restrict_mode(path)


_restrict_tree_once = cache(_restrict_tree)


def _restrict_mode(path: Path) -> None:
    with suppress(OSError):  # it is absent, another user owns it, or the file system has no modes
        mode = path.lstat().st_mode
        if mode & _SHARED_BITS and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~_SHARED_BITS)
