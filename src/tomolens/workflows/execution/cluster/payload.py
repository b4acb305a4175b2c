"""Data sent to a worker: opaque, so that no log can display it, and with file paths instead of pixels."""

import io
import pickle
from dataclasses import fields
from functools import cached_property
from typing import Any

import xxhash

from tomolens.core.errors import ImageError
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.io.files import translate_read_errors
from tomolens.io.read import read_stack
from tomolens.workflows.execution.provenance import get_source_files

_SAMPLED_BYTES = 64 * 1024


class SerializedPayload:
    """A pickle that is loaded once in each process that reads its `content`."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @classmethod
    def from_object(cls, content: object) -> "SerializedPayload":
        _PathPickler(data := io.BytesIO()).dump(content)
        return cls(data.getvalue())

    @cached_property
    def content(self) -> Any:
        """The unpickled object. Raises `ImageError` if this machine cannot open one of its stacks."""
        return pickle.loads(self._data)

    def __reduce__(self) -> tuple:
        return SerializedPayload, (self._data,)


class _PathPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Stack):
            return _reopen_stack, (
                _select_task_fields(value.info),
                value.shape,
                _compute_sample_digest(value),
            )
        return NotImplemented


def _select_task_fields(info: StackInfo) -> dict[str, Any]:
    """Return the fields that a worker needs. It reads the others from the file.

    `StackInfo` declares every identifying field with `repr=False`, and `notes` is free text.
    """
    return {
        field.name: getattr(info, field.name)
        for field in fields(info)
        if field.repr and field.name != "notes"
    }


def _reopen_stack(task_fields: dict[str, Any], shape: tuple[int, int, int], sample_digest: str) -> Stack:
    stack = read_stack(path := task_fields["path"])
    if (stack.shape, _compute_sample_digest(stack)) != (shape, sample_digest):
        raise ImageError(f"{path.name} differs from the client's file at the same path, or has changed.")
    return stack.with_info(**task_fields)


def _compute_sample_digest(stack: Stack) -> str:
    """Hash parts of each file, to detect a different file without the client reading every file in full."""
    digest = xxhash.xxh3_128()
    for path in get_source_files(stack):
        with translate_read_errors(path), path.open("rb") as file:
            size = path.stat().st_size
            for offset in (0, size // 2):
                file.seek(offset)
                digest.update(b"%d %b" % (size, file.read(_SAMPLED_BYTES)))
    return digest.hexdigest()
