"""Lookup of the volume that a row of a Duke table refers to."""

from collections.abc import Callable, Mapping, Sequence

from tomolens.core.errors import TableError
from tomolens.core.stack import Stack
from tomolens.io.duke.paths_table import VolumeKey, parse_series_uid, read_sibling_paths_tables
from tomolens.io.tables.lesion_table import LesionTable
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.metadata_overrides import normalize_view, parse_image_identity


class VolumeLookup:
    """`listed_series` is an explicit file-paths table. If it is None, those beside `table` are read."""

    def __init__(
        self, table: LesionTable, stacks: Sequence[Stack], listed_series: Mapping[VolumeKey, str] | None
    ) -> None:
        joined = {
            VolumeKey(*parse_image_identity(record.cells)): parse_series_uid(
                record.cells.get("classic_path", "")
            )
            for record in table.records
        }
        if listed_series is None:
            listed_series = read_sibling_paths_tables(table.path, [key for key in joined if not joined[key]])
        self._series_uids = {**{key: uid for key, uid in joined.items() if uid}, **listed_series}
        self._stacks_by_series = {stack.info.series_uid: stack for stack in reversed(stacks)}
        self._listed_uids = set(self._series_uids.values())

    def find_stack(
        self, volume: VolumeKey, patient_stacks: Sequence[Stack], get_view: Callable[[Stack], str | None]
    ) -> Stack | None:
        if not normalize_view(volume.view):
            raise TableError(f'The View "{volume.view[:40]}" must be a side and a projection, such as lcc.')
        if series_uid := self._series_uids.get(volume):
            return self._stacks_by_series.get(series_uid)
        # Without a file-paths table, the side is known only from a view that the file or the user supplies.
        study_stacks = [
            stack
            for stack in patient_stacks
            if volume.study in (normalize_value(stack.info.study_id), stack.info.study_uid)
            and stack.info.series_uid not in self._listed_uids
        ]
        matches = [stack for stack in study_stacks if get_view(stack) == volume.view]
        if len({stack.info.series_uid for stack in matches}) > 1:
            raise TableError(f"Several images of this study are {volume.view}. Provide the file-paths table.")
        projections = (stack.info.projection or "" for stack in study_stacks if not get_view(stack))
        if not matches and any(projection in volume.view for projection in projections):
            raise TableError(
                "The file does not record its laterality. Put Duke's file-paths table beside the boxes "
                "table, or open only this file and specify its view."
            )
        return matches[0] if matches else None
