"""One usable row of a cohort, with the keys that identify its patient."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from tomolens.core.patient_ids import get_base_patient_id, get_patient_keys
from tomolens.core.stack import Stack
from tomolens.workflows.rows import Row


@dataclass(frozen=True)
class CohortRow(ABC):
    """A table row and its image.

    Attributes
    ----------
    pixel_keys
        Hashes that other exports of its images share.
    same_patient_as
        The alphabetically first ID of its patient, if that is another ID.
    """

    row: Row
    table: Path
    stack: Stack
    pixel_keys: frozenset[str] = field(default=frozenset(), kw_only=True)
    same_patient_as: str = field(default="", kw_only=True)

    @property
    @abstractmethod
    def stacks(self) -> list[Stack]:
        """`stack`, and the image of a linked view if there is one."""

    @property
    @abstractmethod
    def slice_index(self) -> int:
        """The slice of `stack` that a 2-D export would most likely show."""

    @property
    def patient_id(self) -> str:
        """The ID from the data or, with `patient_per_file`, one derived from the image."""
        return self.row.patient_id or _get_image_key(self.stack)

    @property
    def identity_keys(self) -> set[str]:
        """Keys of the ID and the images. Runs store their hashes, so their formats must not change."""
        id_keys = get_patient_keys(self.row.patient_id) or _get_file_name_keys(self.stack)
        return {
            self.patient_id.strip().casefold(),
            *id_keys,
            *map(_get_image_key, self.stacks),
            *self.pixel_keys,
        }

    def format_table_path(self, start_directory: Path) -> str:
        try:
            return Path(os.path.relpath(self.table.resolve(), start_directory.resolve())).as_posix()
        except ValueError:  # on Windows, the two are on different drives
            return self.table.as_posix()


def _get_image_key(stack: Stack) -> str:
    return f"image-{stack.fingerprint[:12]}"


def _get_file_name_keys(stack: Stack) -> set[str]:
    """Return a key shared by files in one directory whose names differ only by side or view."""
    if (path := stack.info.path) and (base := get_base_patient_id(path.stem)) != path.stem.casefold():
        return {f"file-{path.parent / base}"}
    return set()
