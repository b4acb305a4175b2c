"""The columns and coordinates of the BCS-DBT boxes table, and of detector output in the DBTex format."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tomolens.core.errors import TableError
from tomolens.core.lesion import Lesion
from tomolens.core.orientation import ROTATE_180
from tomolens.core.stack import Stack
from tomolens.io.duke.laterality import detect_chest_wall_side
from tomolens.io.tables import columns
from tomolens.io.tables.columns import BOX_COLUMNS, index_columns, normalize_column_name
from tomolens.io.tables.export_detection import has_column_with_values, has_export_order
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.numbers import format_number, get_cell_text, parse_number
from tomolens.io.tables.sheet import Sheet

KEY_COLUMNS = ("PatientID", "StudyUID", "View")
NUMERIC_COLUMNS = ("Z", "Depth", "VolumeSlices")

_COLUMN_MAPPING = {"study_id": "StudyUID", "label": "Class", "detector_score": "Score"}
# The columns without a standard equivalent that are read under Duke's spelling.
_EXTRA_COLUMNS = index_columns(("AD", "classic_path", *NUMERIC_COLUMNS))


def is_duke_table(sheet: Sheet, mapped: Mapping[str, str]) -> bool:
    """Return whether a table that was not detected as a TomoLens export has Duke's coordinates."""
    keys, table_name = index_columns(sheet.columns).keys(), sheet.path.name
    has_files = "file" in columns.match_standard_columns(sheet.columns, mapped)
    missing = [name for name in KEY_COLUMNS if normalize_column_name(name) not in keys]
    has_duke_columns = "volumeslices" in keys or {"z", "depth"} <= keys or {"class", "ad"} <= keys
    if missing and (has_files or not has_duke_columns):
        return False
    # An export without its slice_id and scores still has the image type, which Duke's tables lack.
    has_image_type = has_column_with_values(sheet, {"dbt", "mammogram"})
    if has_image_type and has_export_order(sheet, mapped):
        return False
    if missing:
        raise TableError(f"{table_name} is a Duke table without the column {', '.join(missing)}. Restore it.")
    has_derived_columns = {"z", "slice"} <= keys or has_column_with_values(sheet, {"mass", "distortion"})
    if has_duke_columns and has_image_type and has_derived_columns:
        raise TableError(
            f"{table_name} has columns both of Duke's tables and of a TomoLens export, so its "
            "coordinates are ambiguous. If they are stored pixels, rename StudyUID to study_id. "
            "If they are Duke's, remove the image_type column."
        )
    return has_duke_columns or not has_files


def build_duke_renames(header: list[str], mapped: Mapping[str, str], table_name: str) -> dict[str, str]:
    """Return the result of `build_column_renames` for a Duke table."""
    keys = index_columns(header).keys()
    if "xmax" not in mapped and keys.isdisjoint(BOX_COLUMNS):
        raise TableError(f"{table_name} is a Duke table without box columns. Open the boxes table instead.")
    defaults = {name: column for name, column in _COLUMN_MAPPING.items() if column.lower() in keys}
    renames = columns.build_column_renames(header, {**defaults, **mapped}, table_name)
    return {column: _EXTRA_COLUMNS.get(normalize_column_name(name), name) for column, name in renames.items()}


def derive_standard_cells(cells: dict[str, str], decimal_mark: str | None) -> dict[str, str]:
    """Return the `subtype`, `slice` and `candidate` cells that Duke's columns imply."""
    derived = {}
    if "AD" in cells and "subtype" not in cells:
        derived["subtype"] = "distortion" if normalize_value(cells["AD"]) in ("1", "true", "yes") else "mass"
    if "Z" in cells and "slice" not in cells:
        # The DBTex challenge scores the centre of the Depth slices that start at Z.
        first, depth = (parse_number(cells.get(name, "0"), name, decimal_mark) for name in ("Z", "Depth"))
        derived["slice"] = format_number(math.floor(first + depth / 2))
    if "detector_score" in cells and "label" not in cells:
        derived["candidate"] = "yes"
    return derived


def map_lesion_to_stored(lesion: Lesion, stack: Stack, cells: Mapping[str, str]) -> Lesion:
    """Convert a box to stored pixels. In Duke's coordinates, the chest wall is on the view's side."""
    slice_count = get_cell_text(cells, "VolumeSlices")
    if slice_count and parse_number(slice_count, "VolumeSlices", ".") != len(stack):
        raise TableError(f"VolumeSlices is {slice_count}, but the image has {len(stack)} slices.")
    if not stack.info.side:
        raise TableError("The row's View has no laterality. Use a value such as lcc or rmlo.")
    if not (chest_wall_side := detect_chest_wall_side(stack)):
        raise TableError("The breast touches neither edge of the image, so Duke's rotation is unknown.")
    if chest_wall_side == stack.info.side:
        return lesion
    if not stack.info.duke:  # a converted copy may have been mirrored instead of rotated
        raise TableError(
            "The image is not Duke's original, and its chest wall is not on the side of the row's View. "
            "Use Duke's file, or a table in stored pixels."
        )
    y, x = ROTATE_180.map_to_stored(lesion.corners, stack.shape).min(axis=0).tolist()
    return replace(lesion, x=x, y=y)


def mark_unmapped_box(cells: dict[str, str]) -> dict[str, str]:
    """Move unconverted coordinates to other columns, so that they are never read back as stored pixels."""
    return cells | {"x": "", "y": "", "duke_x": cells["x"], "duke_y": cells["y"]}


def has_unmapped_box(cells: Mapping[str, str]) -> bool:
    return "duke_x" in cells
