"""File access for images: directory listing, change detection and translation of read errors."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader, FileIO
from pathlib import Path
from typing import BinaryIO, Self

import xxhash

from tomolens.core.errors import ImageError, TomoLensError

_CHUNK_BYTES = 1024**2
_BUFFER_BYTES = 64 * 1024  # reads a typical header in one system call


class CorruptDataError(Exception):
    """The message is a lower-case clause, which `translate_read_errors` appends to the file name."""


TRUNCATED = "the file is truncated"


@contextmanager
def translate_read_errors(path: Path, frame: tuple[int, int] | None = None) -> Iterator[None]:
    """Convert any failure to an `ImageError` that names `path` and the optional (index, count) `frame`."""
    try:
        yield
    except (TomoLensError, MemoryError):
        raise
    except Exception as error:  # parsers and codecs raise arbitrary exceptions on corrupt input
        if isinstance(error, CorruptDataError):
            cause = str(error)
        elif isinstance(error, FileNotFoundError):
            cause = f"there is no such file in {path.parent}"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror.lower()
        else:
            cause = "its data is corrupt or truncated"  # a parser's message may quote a patient's name
        subject = f"Frame {frame[0] + 1} of {frame[1]} in {path.name}" if frame else path.name
        raise ImageError(f"{subject} cannot be read: {cause}.") from error


@dataclass(frozen=True)
class FileSnapshot:
    """A path with its size, modification time and inode. Each read reopens it, and fails if they differ."""

    path: Path
    state: tuple[int, int, int]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with translate_read_errors(path):
            return cls(path, _get_file_state(path.stat()))

    @property
    def size(self) -> int:
        return self.state[0]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with BufferedReader(FileIO(self.path), _BUFFER_BYTES) as stream:
            self._require_unchanged(stream)
            yield stream
            self._require_unchanged(stream)  # detects a concurrent write

    def read(self, offset: int, count: int) -> bytes:
        """Read `count` bytes from `offset`, or fewer at the end of the file."""
        with self.open() as stream:
            stream.seek(min(offset, self.size))
            return stream.read(min(count, self.size))

    def iter_chunks(self, offset: int = 0) -> Iterator[bytes]:
        """Yield the file's content from `offset` to the end. Raises `ImageError`."""
        with translate_read_errors(self.path), self.open() as stream:
            stream.seek(offset)
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk

    def _require_unchanged(self, stream: BinaryIO) -> None:
        if _get_file_state(os.fstat(stream.fileno())) != self.state:
            raise CorruptDataError("the file has changed since it was opened, so open it again")


def _get_file_state(stat_result: os.stat_result) -> tuple[int, int, int]:
    # A network drive on Windows may give another inode at every call.
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ino if os.name == "posix" else 0


def compute_digest(identity: str, parts: Iterable[bytes]) -> str:
    """Return the hash by which saved annotations are found. It must never change between releases."""
    digest = xxhash.xxh3_128(identity.encode())
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def get_absolute_path(path: str | os.PathLike[str]) -> Path:
    # Symbolic links are not resolved: the other slices of a series are beside the link, not its target.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files and the subdirectories of `directory`, sorted by name and without hidden entries."""
    with translate_read_errors(directory), os.scandir(directory) as listing:
        entries = sorted((entry for entry in listing if entry.name[0] != "."), key=lambda entry: entry.name)
        return (
            [Path(entry.path) for entry in entries if entry.is_file()],
            [Path(entry.path) for entry in entries if entry.is_dir()],
        )


def is_dicom(path: Path) -> bool:
    """Check the content, as DICOM has no fixed suffix. Files without a preamble begin at group 2 or 8."""
    with translate_read_errors(path), path.open("rb") as stream:
        prefix = stream.read(132)
    return prefix[128:] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")
