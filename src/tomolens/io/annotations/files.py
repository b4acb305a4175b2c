"""Reading and locked editing of annotation files: one JSON file per image, named by its fingerprint."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tomolens.core.errors import TomoLensError
from tomolens.io.annotations.schema import SCHEMA_VERSION, SavedImage
from tomolens.utils.app_directories import PRIVATE_FILE_MODE, create_data_directory, get_data_directory
from tomolens.utils.atomic_write import write_atomically

_LOCK_TIMEOUT_S = 10


class AnnotationFileError(TomoLensError):
    """An annotation file cannot be read or written."""


class CorruptAnnotationFileError(AnnotationFileError):
    """An annotation file does not conform to any schema version."""


def get_annotation_directory() -> Path:
    return get_data_directory() / "work"


def get_annotation_path(fingerprint: str) -> Path:
    return get_annotation_directory() / f"{fingerprint}.json"


def list_annotation_files() -> list[Path]:
    return sorted(get_annotation_directory().glob("[!.]*.json"))


def read_annotation_file(path: Path, shape: tuple[int, int, int] | None = None) -> SavedImage | None:
    """Return the file's content, or None if it does not exist. Its rows and columns must match `shape`."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > SCHEMA_VERSION:
            raise AnnotationFileError(f"{path} has the newer version {content['version']}. Upgrade TomoLens.")
        saved = SavedImage.model_validate(content | {"version": SCHEMA_VERSION})
        saved.check_consistency()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except AnnotationFileError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError, TomoLensError) as error:
        raise CorruptAnnotationFileError(f"The saved work in {path} is corrupt.") from error
    if saved.image != path.stem or (shape and shape[1:] != saved.shape[1:]):
        raise CorruptAnnotationFileError(f"The saved work in {path} belongs to another image.")
    return saved


@contextmanager
def edit_annotation_file(path: Path, default: SavedImage) -> Iterator[SavedImage]:
    """Yield the file's content, or `default`, and write it back, all under an inter-process lock."""
    create_data_directory(path.parent.name)
    try:
        with FileLock(path.parent / "lock", timeout=_LOCK_TIMEOUT_S, mode=PRIVATE_FILE_MODE):
            try:
                saved = read_annotation_file(path, default.shape) or default
            except CorruptAnnotationFileError:
                path.replace(path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))
                saved = default
            yield saved
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(saved.model_dump()), encoding="ascii")
    except Timeout as error:
        raise AnnotationFileError(f"Another TomoLens window has locked {path.parent}. Close it.") from error
