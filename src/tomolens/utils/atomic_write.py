"""Atomic file replacement, which leaves no partial file after a crash or on a full disk."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tomolens.utils.app_directories import PRIVATE_FILE_MODE, create_data_directory, get_data_directory

_MAX_SUFFIX_LENGTH = 50  # characters of up to 4 bytes, so that a temporary name fits in 255 bytes


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, with the same suffix, and rename it over `path` on success.

    A replaced file keeps its mode and group; a file in the data directory gets mode 0600. Every `OSError`
    names `path`, never the temporary file.
    """
    temporary_path = None
    try:
        if path.exists() and not path.is_file():  # renaming would replace /dev/null with a regular file
            raise OSError(errno.EINVAL, "The output path must be a regular file, not a directory or device")
        target, data_directory = path.resolve(), get_data_directory().resolve()  # a symlink stays a symlink
        if is_private := target.is_relative_to(data_directory):
            create_data_directory(target.parent.relative_to(data_directory))
        path.parent.mkdir(parents=True, exist_ok=True)
        if previous_stat := target.stat() if target.exists() else None:
            target.open("r+b").close()  # read-only, or locked by a spreadsheet: fail before writing
        temporary_path = target.with_name(f".{uuid.uuid4().hex[:8]}-{path.name[-_MAX_SUFFIX_LENGTH:]}")
        if is_private or previous_stat:
            temporary_path.touch(PRIVATE_FILE_MODE)  # other users must not read it while it is written either
        yield temporary_path
        with temporary_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        if previous_stat and not is_private:
            _copy_permissions(previous_stat, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        cause = error.strerror or str(error)
        cause = cause.replace(temporary_path.name, path.name) if temporary_path else cause
        raise OSError(error.errno, cause, str(path)) from error
    finally:
        if temporary_path:
            with suppress(OSError):  # on a read-only file system even an absent file cannot be unlinked
                temporary_path.unlink()


def _copy_permissions(previous_stat: os.stat_result, temporary_path: Path) -> None:
    mode = stat.S_IMODE(previous_stat.st_mode)
    if temporary_path.stat().st_gid != previous_stat.st_gid:
        try:
            os.chown(temporary_path, -1, previous_stat.st_gid)
        except OSError:  # the new file's group then gets only the access that all other users have
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # FAT and some network file systems have no modes
        temporary_path.chmod(mode)
