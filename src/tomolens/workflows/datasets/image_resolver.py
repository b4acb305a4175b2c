"""Resolution of a table row to its image. An ambiguous row is rejected, never guessed."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from tomolens.core.errors import ImageError, TableError
from tomolens.core.patient_ids import get_patient_keys, is_same_patient
from tomolens.core.stack import Stack
from tomolens.io.duke.paths_table import VolumeKey, read_paths_table
from tomolens.io.duke.volume_lookup import VolumeLookup
from tomolens.io.tables import file_paths
from tomolens.io.tables.columns import IDENTITY_COLUMNS
from tomolens.io.tables.file_paths import PathSuffixIndex, normalize_path, normalize_path_parts
from tomolens.io.tables.lesion_table import LesionTable
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.metadata_overrides import normalize_view, parse_image_identity
from tomolens.io.tables.napari_shapes import SHAPES_REMEDY
from tomolens.io.tables.numbers import get_cell_text
from tomolens.workflows.datasets.image_collection import ImageCollection, MissingImageError

_UID = re.compile(r"\d+(\.\d+){2,}")


class ImageResolver:
    """Finds an image by the row's `file`, or else by its patient, study and view.

    `view` overrides the view of the image if there is only one.
    """

    def __init__(
        self, table: LesionTable, images: ImageCollection, paths_table: str | Path | None, view: str | None
    ) -> None:
        self._table, self._images, self._view = table, images, view
        self._listed_series = read_paths_table(Path(paths_table)) if paths_table else None
        self._has_files = any(record.cells.get("file", "").strip() for record in table.records)
        self._file_results: dict[tuple[str, str | None, str], Stack | Exception] = {}

    def resolve_stack(self, cells: Mapping[str, str]) -> Stack:
        """Return the same object for all rows of one image."""
        if not (name := cells.get("file", "").strip()):
            return self._resolve_duke_volume(cells) if self._table.is_duke else self._resolve_identity(cells)
        # The patient is part of the key, because a moved file must match the patient of each row.
        key = name, normalize_view(cells.get("view", "")), get_cell_text(cells, "patient_id")
        if key not in self._file_results:
            try:
                self._file_results[key] = self._resolve_file(*key)
            except (ImageError, TableError) as error:
                self._file_results[key] = error
        if isinstance(result := self._file_results[key], Exception):
            raise result.with_traceback(None)
        return result

    def _resolve_file(self, name: str, view: str | None, patient_id: str) -> Stack:
        """Open `name` or, if it has moved, the supplied image that a path suffix identifies uniquely."""
        directory, parts = self._table.path.parent, normalize_path_parts(name)
        if self._images.has_path(path := normalize_path(file_paths.resolve_file_cell(name, directory))):
            return self._images.open_stack(path, view)
        paths, suffix_length = self._images.suffix_index.find_longest_match(parts)
        if not paths:
            rerooted_index = PathSuffixIndex(file_paths.find_rerooted_paths(name, directory)[:1])
            paths, suffix_length = rerooted_index.find_longest_match(parts)
        if len(paths) > 1:
            raise TableError(f"There is no file {name}, and {len(paths)} supplied images have its name.")
        if paths and self._file_suffix_counts[parts[-suffix_length:]] == 1:
            stack = self._images.open_stack(normalize_path(paths[0]), view)
            if patient_id and stack.info.patient_id:
                is_other_case = not is_same_patient(patient_id, stack.info.patient_id)
            else:
                actual_parts = normalize_path_parts(paths[0])
                is_other_case = file_paths.is_other_case_path(parts, actual_parts, suffix_length, patient_id)
            # DICOM names such as 1-1.dcm recur in every directory, so the directory must match too.
            if not is_other_case and (not stack.info.series_uid or suffix_length >= min(2, len(parts))):
                return stack
        raise MissingImageError(f"There is no file {name}. If it has moved, supply its new directory.")

    def _resolve_identity(self, cells: Mapping[str, str]) -> Stack:
        stacks, append_errors = self._images.stacks, self._images.append_read_errors
        if not stacks or self._has_files:  # then the empty cell is a missing value
            raise TableError(append_errors("The row names no file."))
        if self._table.is_napari_shapes and len(stacks) > 1:
            raise TableError(f"A Shapes CSV names no image, and {len(stacks)} are supplied. {SHAPES_REMEDY}")
        _, study, view = parse_image_identity(cells)
        candidates = self._find_patient_stacks(get_cell_text(cells, "patient_id"))
        matches = [
            stack for stack in candidates if self._has_study(stack, study) and self._has_view(stack, view)
        ]
        if not matches:
            columns = "study_id and view" if candidates else "patient_id"
            raise MissingImageError(append_errors(f"The row names no file, and no image has its {columns}."))
        if len(matches) > 1:
            raise TableError(f"The row names no file, and {len(matches)} images match it. Add a file column.")
        if self._images.scan_result.problems and view != matches[0].info.view:
            raise TableError(append_errors("The row names no file, and may refer to an unreadable one."))
        return matches[0]

    def _resolve_duke_volume(self, cells: Mapping[str, str]) -> Stack:
        volume = VolumeKey(*parse_image_identity(cells))
        stack = self._duke_volumes.find_stack(
            volume, self._stacks_by_id.get(volume.patient, []), self._get_view
        )
        if stack is None:
            name = " ".join(token for column in IDENTITY_COLUMNS for token in cells[column].split())
            raise MissingImageError(self._images.append_read_errors(f"The volume {name} was not supplied."))
        return stack

    def _find_patient_stacks(self, patient_id: str) -> list[Stack]:
        # A table of one patient may supply the ID that all files lack.
        if not patient_id or (self._stacks_by_id.keys() == {""} and self._distinct_counts["patient_id"] == 1):
            return self._images.stacks
        if exact_matches := self._stacks_by_id.get(normalize_value(patient_id)):
            return exact_matches
        keys = sorted(get_patient_keys(patient_id))
        return list(dict.fromkeys(stack for key in keys for stack in self._stacks_by_id_key.get(key, [])))

    def _has_study(self, stack: Stack, study: str) -> bool:
        if not study or study in (normalize_value(stack.info.study_id), stack.info.study_uid):
            return True
        is_contradicted = stack.info.study_uid if _UID.fullmatch(study) else stack.info.study_id
        return not is_contradicted and len(self._images.stacks) == 1 == max(self._distinct_counts.values())

    def _has_view(self, stack: Stack, view: str) -> bool:
        if stack_view := self._get_view(stack):
            return view in ("", stack_view, stack.info.projection)
        if stack.info.side and normalize_view(view) and view[0] != stack.info.side:
            return False
        return self._distinct_counts["view"] == 1 and (not view or (stack.info.projection or "") in view)

    def _get_view(self, stack: Stack) -> str | None:
        return self._view if self._view and len(self._images.stacks) == 1 else stack.info.view

    @cached_property
    def _file_suffix_counts(self) -> Counter[tuple[str, ...]]:
        files = {normalize_path_parts(record.cells.get("file", "")) for record in self._table.records}
        return Counter(parts[start:] for parts in files for start in range(len(parts)))

    @cached_property
    def _distinct_counts(self) -> dict[str, int]:
        rows = [parse_image_identity(record.cells) for record in self._table.records if not record.problem]
        return {name: len({keys[index] for keys in rows}) for index, name in enumerate(IDENTITY_COLUMNS)}

    @cached_property
    def _duke_volumes(self) -> VolumeLookup:
        return VolumeLookup(self._table, self._images.stacks, self._listed_series)

    @cached_property
    def _stacks_by_id(self) -> dict[str, list[Stack]]:
        return self._index_by_patient(lambda patient_id: [normalize_value(patient_id)])

    @cached_property
    def _stacks_by_id_key(self) -> dict[str, list[Stack]]:
        return self._index_by_patient(get_patient_keys)

    def _index_by_patient(self, get_keys: Callable[[str], Iterable[str]]) -> dict[str, list[Stack]]:
        index = defaultdict(list)
        for stack in self._images.stacks:
            for key in get_keys(stack.info.patient_id):
                index[key].append(stack)
        return index
