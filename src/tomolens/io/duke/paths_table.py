"""The BCS-DBT file-paths table, which gives the patient, study and view of each series."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tomolens.core.errors import TableError
from tomolens.core.stack import Stack
from tomolens.io.duke.tables import KEY_COLUMNS
from tomolens.io.read import with_view
from tomolens.io.tables.columns import find_column
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.metadata_overrides import normalize_view
from tomolens.io.tables.sheet import read_sheet_with_columns

_COLUMNS = (*KEY_COLUMNS, "classic_path")
_MAX_PROBED_BYTES = 32 * 1024**2


class VolumeKey(NamedTuple):
    """The identifier of a volume in Duke's tables. `study` is the DICOM Study ID."""

    patient: str
    study: str
    view: str

    @classmethod
    def from_text(cls, *values: str) -> "VolumeKey":
        return cls(*map(normalize_value, values))


def parse_series_uid(classic_path: str) -> str:
    """Return the Series Instance UID, which is the last directory of a `classic_path`."""
    return "".join(classic_path.strip().replace("\\", "/").split("/")[-2:-1])


def read_paths_table(path: Path) -> dict[VolumeKey, str]:
    """Return the Series Instance UID of each volume."""
    sheet = read_sheet_with_columns(path, _COLUMNS)
    columns = [find_column(sheet.columns, name, path.name) for name in _COLUMNS]
    rows = ([row.cells[column] for column in columns] for row in sheet.rows)
    return {VolumeKey.from_text(*key): parse_series_uid(classic_path) for *key, classic_path in rows}


def is_paths_table(path: Path) -> bool:
    return bool(_probe_paths_table(path))


def read_sibling_paths_tables(table: Path, required: Collection[VolumeKey]) -> dict[VolumeKey, str]:
    """Read the file-paths tables in the directory of `table` until all `required` volumes are listed."""
    series_uids: dict[VolumeKey, str] = {}
    siblings = [path for path in table.parent.glob("*") if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    for path in sorted(siblings, key=lambda path: ("path" not in path.name.lower(), path.name)):
        if path.name != table.name and not all(volume in series_uids for volume in required):
            series_uids = _probe_paths_table(path) | series_uids
    return series_uids


def apply_paths_table_views(
    stacks: Sequence[Stack], table: Path, paths_table: Path | None = None
) -> list[Stack]:
    """Set the view of Duke volumes that have no box in `table`, so that the whole study can be hung."""
    infos = [stack.info for stack in stacks if stack.info.duke]
    if all(info.view for info in infos):
        return list(stacks)
    known = {VolumeKey.from_text(info.patient_id, info.study_id, info.view) for info in infos if info.view}
    series_uids = read_paths_table(paths_table) if paths_table else read_sibling_paths_tables(table, known)
    views = {series_uid: normalize_view(volume.view) for volume, series_uid in series_uids.items()}
    return [
        with_view(stack, view)
        if stack.info.duke and not stack.info.view and (view := views.get(stack.info.series_uid))
        else stack
        for stack in stacks
    ]


def apply_views_from_directories(stacks: Sequence[Stack], directories: Iterable[Path]) -> list[Stack]:
    """Call `apply_paths_table_views` for each file-paths table in `directories`."""
    if any(stack.info.duke and not stack.info.view for stack in stacks):
        for path in (path for parent in directories if parent.is_dir() for path in sorted(parent.iterdir())):
            if "path" in path.name.lower() and is_paths_table(path):
                stacks = apply_paths_table_views(stacks, path, path)
    return list(stacks)


def _probe_paths_table(path: Path) -> dict[VolumeKey, str]:
    with suppress(TableError, OSError):  # most tables in a directory are not file-paths tables
        return read_paths_table(path) if path.stat().st_size <= _MAX_PROBED_BYTES else {}
    return {}
