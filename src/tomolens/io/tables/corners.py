"""Boxes that a table specifies by two corners. Its `width` and `height` may then be those of the image."""

from collections.abc import Iterable, Mapping

from tomolens.core.errors import TableError
from tomolens.io.tables.columns import BOX_COLUMNS, CORNER_COLUMNS, index_columns, normalize_column_name
from tomolens.io.tables.numbers import format_coordinate, parse_number

# Lookup keys, in the order of `CORNER_COLUMNS`.
_CORNER_KEYS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
    ("xleft", "ytop", "xright", "ybottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("xstart", "ystart", "xend", "yend"),
    ("startx", "starty", "endx", "endy"),
    ("colmin", "rowmin", "colmax", "rowmax"),
    ("mincol", "minrow", "maxcol", "maxrow"),
    ("topleftx", "toplefty", "bottomrightx", "bottomrighty"),
]
# The second corner, if the first is in the columns x and y.
_MAXIMUM_KEYS = (("xmax", "ymax"), ("maxx", "maxy"), ("x2", "y2"), ("right", "bottom"))
# Other prefixes are rejected: breast_xmin or crop_xmin does not describe the lesion.
_PREFIXES = ("", "bbox", "box", "boundingbox", "roi", "lesion")


def list_corner_sets(header: Iterable[str], x_column: str = "") -> list[tuple[str, ...]]:
    """Return each complete set of corner columns. The prefix of the mapped `x_column` is accepted too."""
    columns, x_key = index_columns(header), normalize_column_name(x_column)
    return [
        tuple(columns[prefix + key] for key in keys)
        for keys in _CORNER_KEYS
        for prefix in dict.fromkeys([*_PREFIXES, x_key.removesuffix(keys[0])])
        if all(prefix + key in columns for key in keys)
        and not ("x1" in keys and f"{prefix}x3" in columns)  # the vertices of a polygon
    ]


def resolve_corner_columns(header: list[str], mapped: Mapping[str, str], table_name: str) -> dict[str, str]:
    """Return `mapped`, with `CORNER_COLUMNS` instead of `BOX_COLUMNS` if `header` has corner columns."""
    mapped = {{"xmin": "x", "ymin": "y"}.get(name, name): column for name, column in mapped.items()}
    without_size = {name: column for name, column in mapped.items() if name not in ("width", "height")}
    if mapped.keys() & {"xmax", "ymax"}:
        return {"xmax": "xmax", "ymax": "ymax"} | without_size
    corners = _select_corner_set(header, mapped, table_name)
    return without_size | dict(zip(CORNER_COLUMNS, corners, strict=True)) if corners else mapped


def convert_corner_cells(cells: Mapping[str, str], decimal_mark: str | None) -> dict[str, str]:
    """Return `cells` with `width` and `height` instead of `xmax` and `ymax`."""
    converted = {name: cell for name, cell in cells.items() if name not in ("xmax", "ymax")}
    for axis, size_name in (("x", "width"), ("y", "height")):
        minimum = parse_number(cells[axis], f"{axis}min", decimal_mark)
        maximum = parse_number(cells[f"{axis}max"], f"{axis}max", decimal_mark)
        if maximum <= minimum:
            raise TableError(f"{axis}max ({maximum:g}) must be greater than {axis}min ({minimum:g}).")
        converted[size_name] = format_coordinate(maximum - minimum)
    return converted


def _select_corner_set(header: list[str], mapped: Mapping[str, str], table_name: str) -> tuple[str, ...]:
    columns = index_columns(header)
    x_column, y_column = (columns.get(normalize_column_name(mapped.get(axis, axis)), "") for axis in "xy")
    corner_sets = list_corner_sets(header, mapped.get("x", ""))
    for left, top, right, bottom in corner_sets:
        if x_column == left:
            return left, top, right, bottom
        if (x_column, y_column) == (top, left):  # the mapping swaps the axes
            return top, left, bottom, right
    width_key = normalize_column_name(mapped.get("width", ""))
    if set(BOX_COLUMNS) <= mapped.keys() and width_key not in ("width", *dict(_MAXIMUM_KEYS)):
        return ()  # the mapping specifies a complete box in other columns
    if len(corner_sets) > 1:
        raise TableError(
            f"The table {table_name} has several sets of corner columns: "
            f"{'; '.join(map(', '.join, corner_sets))}. Remove all but one, or map x and y to the lesion's."
        )
    if corner_sets:
        return corner_sets[0]
    if not x_column or not y_column:
        return ()
    for keys in _MAXIMUM_KEYS:
        present = [columns[key] for key in keys if key in columns]
        if len(present) == 2 and "x3" not in columns:
            return x_column, y_column, *present
        if len(present) == 1 and keys[0] == "xmax" and normalize_column_name(x_column) == "xmin":
            raise TableError(f"The table {table_name} has {present[0]}, but a box needs both xmax and ymax.")
    return ()
