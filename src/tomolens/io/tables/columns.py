"""The standard column names of a lesion table, and the matching of a user's header to them."""

import re
from collections.abc import Iterable, Mapping

from tomolens.core.errors import TableError

BOX_COLUMNS = ("x", "y", "width", "height")
CORNER_COLUMNS = ("x", "y", "xmax", "ymax")
IDENTITY_COLUMNS = ("patient_id", "study_id", "view")
SPACING_COLUMNS = ("slice_spacing_mm", "row_spacing_mm", "column_spacing_mm")
REQUIRED_COLUMNS = ("file", "slice", *BOX_COLUMNS)
OPTIONAL_COLUMNS = (
    *(*IDENTITY_COLUMNS, "label", "subtype", "image_type", "pixel_aspect", *SPACING_COLUMNS),
    *("birads", "note", "link", "detector_score", "candidate", "slice_id", "outline"),
)
STANDARD_COLUMNS = (*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS)
SCORE_COLUMNS = ("malignancy", "verdict", "fusion", "cistm", "quality", "model", "problem")
SCORE_NOTES_COLUMN = "score_notes"
OPTIONAL_SCORE_COLUMNS = ("lesion_probability", SCORE_NOTES_COLUMN)  # written only if a row has a value

# "class" is deliberately no alias of "label": in detector output, its 0 and 1 are finding types.
_COLUMN_ALIASES = {
    "file": ("filename", "filepath", "imagefile", "imagepath"),
    "patient_id": ("patient",),
    "label": ("pathology",),
    "note": ("notes",),
}


def normalize_column_name(name: str) -> str:
    """Return the lookup key of a column: its name without case, spaces, punctuation or a pixel unit."""
    return re.sub(r"[\W_]|(?<=[\W_])(px|pixels?)\W*$", "", name.casefold())


def index_columns(header: Iterable[str]) -> dict[str, str]:
    """Return the columns of `header` by lookup key. Of several with one key, the first is kept."""
    return {normalize_column_name(name): name for name in reversed(list(header))}


def find_column(header: Iterable[str], name: str, table_name: str) -> str:
    if (column := index_columns(header).get(normalize_column_name(name))) is None:
        raise TableError(f"The table {table_name} has no column {name}. Add it, or correct the mapping.")
    return column


def match_standard_columns(header: Iterable[str], mapped_columns: Mapping[str, str]) -> dict[str, str]:
    """Return the column of `header` for each standard name that has one. `mapped_columns` take precedence."""
    columns = index_columns(header)
    mapped_keys = {name: normalize_column_name(column) for name, column in mapped_columns.items()}
    matches = {name: columns[key] for name, key in mapped_keys.items() if key in columns}
    for name in STANDARD_COLUMNS:
        keys = (normalize_column_name(name), *_COLUMN_ALIASES.get(name, ()))
        unused = [columns[key] for key in keys if key in columns and columns[key] not in matches.values()]
        is_derived = name in ("width", "height") and "xmax" in mapped_columns
        # slice_id is detected by its values instead, because a user's column may have the same name.
        if unused and name not in mapped_columns and name != "slice_id" and not is_derived:
            matches[name] = unused[0]
    return matches


def build_column_renames(header: list[str], mapped: Mapping[str, str], table_name: str) -> dict[str, str]:
    """Return the internal name of each column of `header`, omitting the score columns of a previous run."""
    matches = match_standard_columns(header, mapped)
    box_columns = CORNER_COLUMNS if "xmax" in mapped else BOX_COLUMNS
    required = dict.fromkeys((*box_columns, *mapped))
    if missing := [mapped.get(name, name) for name in required if name not in matches]:
        header_text = ", ".join("".join(filter(str.isprintable, column[:40])) for column in header[:20])
        raise TableError(
            f"The table {table_name} has no column {', '.join(missing)}. Its columns are: {header_text}. "
            "A box is x, y, width, height or xmin, ymin, xmax, ymax. "
            "Rename the columns, or map them with --mapping or the Train panel's Columns and labels."
        )
    header_keys = [normalize_column_name(column.removesuffix(" #2")) for column in header]
    for name in (*REQUIRED_COLUMNS, "xmax", "ymax", "label"):
        if name in matches and header_keys.count(normalize_column_name(matches[name])) > 1:
            raise TableError(f"The table {table_name} has two columns named {matches[name]}. Rename one.")
    validate_pathology_column(matches.get("label", ""))
    renames = {column: name for name, column in matches.items()}
    score_keys = index_columns((*SCORE_COLUMNS, *OPTIONAL_SCORE_COLUMNS))
    reserved_keys = score_keys | index_columns((*STANDARD_COLUMNS, *box_columns))
    has_scores = index_columns(header).keys() >= {"malignancy", "verdict"}
    return {
        column: renames.get(column) or (f"source_{column}" if key in reserved_keys else column)
        for column, key in zip(header, map(normalize_column_name, header), strict=True)
        if column in renames or not (has_scores and key in score_keys)
    }


def validate_pathology_column(column: str) -> None:
    if "birads" in (key := normalize_column_name(column)) or key == "assessment":
        raise TableError(f"The column {column} is a BI-RADS assessment. Select a pathology column instead.")


def sort_columns(columns: Iterable[str]) -> list[str]:
    """Return the header of an output table: the standard columns, the user's columns, then the scores."""
    present = dict.fromkeys(columns)
    last = [
        *SCORE_COLUMNS,
        *(name for name in (*OPTIONAL_SCORE_COLUMNS, "slice_id", "outline") if name in present),
    ]
    first = [*REQUIRED_COLUMNS, *(name for name in OPTIONAL_COLUMNS if name in present), *present]
    return [*(name for name in dict.fromkeys(first) if name not in last), *last]
