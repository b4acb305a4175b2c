"""The predictions of an unfinished batch. The cache file contains no pixels, paths or IDs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pydantic import TypeAdapter, ValidationError

from tomolens.core.score import Score
from tomolens.core.stack import Stack
from tomolens.utils.app_directories import create_data_directory, get_data_directory, open_private
from tomolens.workflows.execution.provenance import compute_digest, get_source_files
from tomolens.workflows.inference.requests import InferenceRequest


@dataclass(frozen=True)
class CacheEntry:
    """The predictions of one task, by cache key."""

    predictions: dict[str, Score | float]
    device_name: str


_ENTRY_ADAPTER = TypeAdapter(CacheEntry)


class ResultCache:
    """The cache file of the batch `name`. `model_key` is a hash of the code, the model and its options."""

    def __init__(self, name: object, model_key: str) -> None:
        self._path, self._model_key = (
            get_data_directory() / "batches" / f"{compute_digest(name)}.jsonl",
            model_key,
        )

    def compute_keys(self, requests: Sequence[InferenceRequest]) -> list[str]:
        """Return a key for each request, which changes with every input that can change its prediction."""
        get_stack_key = cache(_compute_stack_key)
        return [compute_digest(self._model_key, request.get_cache_key(get_stack_key)) for request in requests]

    def read_entries(self) -> list[CacheEntry]:
        entries = []
        with suppress(OSError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValidationError):  # a killed process or a full disk can truncate a line
                    entries.append(_ENTRY_ADAPTER.validate_json(line))
        return entries

    def append_entry(self, entry: CacheEntry) -> None:
        create_data_directory(self._path.parent.name)
        with open(self._path, "ab", opener=open_private) as file:
            file.write(b"\n" + _ENTRY_ADAPTER.dump_json(entry))

    def delete_file(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _compute_stack_key(stack: Stack) -> str:
    """Hash the metadata, but no pixels. A copy can preserve a file's size and mtime, but not ctime."""
    file_states = []
    for path in get_source_files(stack):
        with suppress(OSError):  # inference reports the error
            status = path.stat()
            file_states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return compute_digest(vars(stack.info), file_states)
