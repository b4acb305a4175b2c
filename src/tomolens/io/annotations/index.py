"""An in-memory index of annotation files, for images whose fingerprint is not the name of a file."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from tomolens.io.annotations.files import get_annotation_directory

IndexKey = tuple[Literal["fingerprint", "image", "path", "directory", "single_slice", "version_1"], str]

# A directory that changed this recently can change again without a new modification time.
_MTIME_RESOLUTION_NS = 2 * 10**9
_MAX_CACHED_FILES = 2**18


def get_path_key(path: str | Path) -> IndexKey:
    """Omit the format's suffix, which a conversion changes. The last number of a UID is not a suffix."""
    path = Path(path)
    while path.suffix[1:2].isalpha() and len(path.suffix) <= len(".dicom"):
        path = path.with_suffix("")
    return "path", str(path)


def get_single_slice_key(frame_shape: Iterable[int]) -> IndexKey:
    return "single_slice", repr(tuple(frame_shape))


def get_version_1_key(shape: Iterable[int], file_view: str | None) -> IndexKey:
    """Return the key of a version 1 file, which records no UID."""
    return "version_1", repr((*shape, file_view))


def find_annotation_files(keys: Iterable[IndexKey]) -> list[Path]:
    """Return the annotation files that have one of `keys`, in the order of `keys`."""
    directory = get_annotation_directory()
    with suppress(OSError):  # the directory may not exist yet
        modified_ns = directory.stat().st_mtime_ns
        is_cacheable = time.time_ns() - modified_ns > _MTIME_RESOLUTION_NS
        index = _build_index(directory, modified_ns if is_cacheable else object())
        return list(dict.fromkeys(directory / name for key in keys for name in index.get(key, ())))
    return []


@lru_cache(1)
def _build_index(directory: Path, cache_key: object) -> dict[IndexKey, list[str]]:
    names_by_key = defaultdict(list)
    for entry in list(os.scandir(directory)):
        if entry.name.endswith(".json") and not entry.name.startswith("."):
            with suppress(OSError):
                for key in _read_keys(entry.path, (entry.stat().st_mtime_ns, entry.stat().st_size)):
                    names_by_key[key].append(entry.name)
    return names_by_key


@lru_cache(_MAX_CACHED_FILES)
def _read_keys(path: str, cache_key: object) -> list[IndexKey]:
    """Skip validation, which is slow. A corrupt file is reported when its image is opened."""
    keys: list[IndexKey] = []
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        content = json.loads(Path(path).read_bytes())
        keys += [("fingerprint", str(fingerprint)) for fingerprint in content.get("encodings", ())]
        if image_key := content.get("image_key"):
            keys.append(("image", str(image_key)))
        if image_path := content.get("path"):
            keys += [get_path_key(image_path), ("directory", str(Path(image_path).parent))]
        if content["shape"][0] == 1 and len(content.get("encodings", ())) <= 1:
            keys.append(get_single_slice_key(content["shape"][1:]))
        if content["version"] == 1 and content.get("findings"):
            keys.append(get_version_1_key(content["shape"], content.get("file_view")))
    return keys
