"""Parsing and formatting of numeric cells in any spreadsheet locale. An ambiguous number is rejected."""

import math
import re
from collections.abc import Iterable, Mapping

from tomolens.core.errors import TableError

_BLANK_VALUES = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "\N{EN DASH}", "\N{EM DASH}", "?"}
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_GROUPED_DIGITS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)") for mark in ".,"}
_FLOAT_LITERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_ASCII_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH FULL STOP}\N{FULLWIDTH COMMA}", "-.,")


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in _BLANK_VALUES


def get_cell_text(cells: Mapping[str, str], column: str) -> str:
    """Return the stripped cell, or an empty string if it is absent or a missing value such as "N/A"."""
    return "" if is_blank(cell := cells.get(column, "")) else cell.strip()


def detect_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark that a table's numeric `cells` prove, or None if they are inconclusive."""
    proven_marks, ambiguous_marks, has_ungrouped_thousands = set[str](), set[str](), False
    for cell in map(_normalize_signs, cells):
        if not (mark := _find_last_mark(cell)):
            has_ungrouped_thousands |= len(cell) > 3 and cell.isdigit()
        elif _FLOAT_LITERAL.fullmatch(_to_float_literal(cell, mark)):
            (ambiguous_marks if _GROUPED_DIGITS[mark].fullmatch(cell) else proven_marks).add(mark)
    if not proven_marks and (has_ungrouped_thousands or (delimiter == "," and ambiguous_marks == {"."})):
        proven_marks = ambiguous_marks
    return proven_marks.pop() if len(proven_marks) == 1 else None


def parse_number(cell: str, column: str, decimal_mark: str | None) -> float:
    """Return the finite number in `cell`. `decimal_mark` is the result of `detect_decimal_mark`."""
    text = _normalize_signs(cell)
    mark = _find_last_mark(text) or "."
    if _GROUPED_DIGITS[mark].fullmatch(text):
        if decimal_mark is None:
            raise TableError(
                f"The {column} {text} is ambiguous: {mark!r} may be a decimal or a thousands separator. "
                "Save the table without thousands separators, or with another number of decimals."
            )
        mark = decimal_mark
    if not (text := _to_float_literal(text, mark)):
        raise TableError(f"The {column} is empty.")
    if not _FLOAT_LITERAL.fullmatch(text) or not math.isfinite(float(text)):
        raise TableError(f'The {column} is not a number: "{cell[:40]}".')
    return float(text)


def parse_small_number(cell: str, column: str) -> float:
    """Parse a quantity that is always below 1000, so that a comma and a point are both decimal marks."""
    return parse_number(cell.replace(",", "."), column, ".")


def format_number(value: float) -> str:
    """Return the shortest text that parses to exactly `value`."""
    return repr(float(value) + 0.0).removesuffix(".0")


def format_coordinate(value: float) -> str:
    """Return a computed coordinate as text that `parse_number` parses equally under either decimal mark."""
    text = format_number(round(value, 9))
    return f"{text}0" if text[-4:-3] == "." else text  # three decimals could be a group of thousands


def _normalize_signs(cell: str) -> str:
    return _THOUSANDS_SPACE.sub("", cell.strip().removeprefix("'")).translate(_ASCII_SIGNS)


def _find_last_mark(text: str) -> str | None:
    return next((character for character in reversed(text) if character in ".,"), None)


def _to_float_literal(text: str, decimal_mark: str) -> str:
    separator = "," if decimal_mark == "." else "."
    ungrouped = text.replace(separator, "") if _GROUPED_DIGITS[separator].match(text) else text
    return ungrouped.replace(decimal_mark, ".")
