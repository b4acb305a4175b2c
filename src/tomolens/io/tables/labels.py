"""Classification of label values as benign, malignant or excluded, and the join with a pathology sheet."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tomolens.core.errors import TableError
from tomolens.io.tables.columns import find_column, validate_pathology_column
from tomolens.io.tables.mapping import LabelClass, PathologySheet, normalize_value
from tomolens.io.tables.numbers import get_cell_text, is_blank
from tomolens.io.tables.sheet import read_sheet_with_columns

JoinKey = tuple[str, ...]

_DEFAULT_CLASSES: dict[str, LabelClass] = {
    **dict.fromkeys(("benign", "b", "benign without callback"), "benign"),
    **dict.fromkeys(("malignant", "m", "cancer"), "malignant"),
    "exclude": "exclude",
}
_BINARY_CLASSES: dict[str, LabelClass] = {"0": "benign", "1": "malignant"}


def classify_labels(labels: Iterable[str], mapped: Mapping[str, LabelClass]) -> dict[str, LabelClass | None]:
    """Return the class of each non-blank value of one label column, or None for an unknown value."""
    keys = {label: normalize_value(label) for label in labels if not is_blank(label)}
    classes = _DEFAULT_CLASSES | {normalize_value(label): value for label, value in mapped.items()}
    # In a column with any other number, 0 and 1 are grades or BI-RADS categories.
    if not any(re.search(r"\d", key) for key in keys.values() if key not in _BINARY_CLASSES):
        classes = _BINARY_CLASSES | classes
    return {label: classes.get(key) for label, key in keys.items()}


def select_row_class(
    labels: Sequence[str], classes: Mapping[str, LabelClass | None], *, is_joined: bool
) -> tuple[LabelClass | None, str]:
    """Return the common class of one row's `labels`, or None and the error message, if any."""
    if not labels:
        return None, "The pathology sheet has no result for this row." if is_joined else ""
    for label in labels:
        if classes[label] is None:
            remedy = "Map it to benign, malignant or exclude."
            if re.search(r"\d", label):
                remedy = "Numeric labels must all be 0 or 1, and a BI-RADS category is not pathology."
            return None, f'The label "{label[:40]}" is not recognized. {remedy}'
    if len({classes[label] for label in labels}) > 1:
        return None, f"The pathology sheet has conflicting results for this row: {', '.join(labels)}."
    return classes[labels[0]], ""


def join_pathology(
    lesion_keys: Sequence[JoinKey], pathology: PathologySheet
) -> tuple[list[list[str]], dict[int, JoinKey]]:
    """Return the labels for each of `lesion_keys`, and the keys of unmatched sheet rows by line number."""
    validate_pathology_column(pathology.column)
    required = [*pathology.keys.values(), pathology.column]
    sheet = read_sheet_with_columns(pathology.path, required, require_unique=True)
    *key_columns, label_column = (find_column(sheet.columns, name, sheet.path.name) for name in required)
    labels_by_key = defaultdict[JoinKey, set[str]](set)
    lines_by_key = defaultdict[JoinKey, dict[int, JoinKey]](dict)
    for row in sheet.rows:
        if row.problem:
            raise TableError(f"Line {row.line_number} of {sheet.path.name}: {row.problem}")
        key_cells = tuple(row.cells[name] for name in key_columns)
        lines_by_key[key := tuple(map(normalize_value, key_cells))][row.line_number] = key_cells
        if all(key):  # empty cells do not match each other
            labels_by_key[key].add(get_cell_text(row.cells, label_column))
    keys = [tuple(map(normalize_value, key)) for key in lesion_keys]
    for key in labels_by_key.keys() & keys:
        del lines_by_key[key]
    unmatched = {line: key_cells for lines in lines_by_key.values() for line, key_cells in lines.items()}
    return [sorted(labels_by_key[key] - {""}) for key in keys], unmatched
