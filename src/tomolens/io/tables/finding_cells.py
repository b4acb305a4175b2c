"""Conversion between the cells of a table row and a `Finding`."""

import re
from collections.abc import Mapping

from tomolens.core.errors import TableError
from tomolens.core.finding import BIRADS_CATEGORIES, Finding
from tomolens.core.lesion import Lesion
from tomolens.io.tables.columns import BOX_COLUMNS, REQUIRED_COLUMNS, SCORE_NOTES_COLUMN
from tomolens.io.tables.labels import classify_labels
from tomolens.io.tables.lesion_table import LesionRecord
from tomolens.io.tables.mapping import normalize_value
from tomolens.io.tables.numbers import format_number, get_cell_text, parse_number, parse_small_number
from tomolens.io.tables.outline_codec import decode_outline, encode_outline, is_encoded_outline

# These are stored in the fields of a `Finding`, and therefore omitted from `Finding.columns`.
_FIELD_COLUMNS = (*REQUIRED_COLUMNS, "subtype", "note", "link", "detector_score", "candidate", "slice_id")


def read_lesion(cells: Mapping[str, str], decimal_mark: str | None, shape: tuple[int, int, int]) -> Lesion:
    """Return the unclipped lesion of a row, for a stack of `shape` (slices, rows, columns)."""
    x, y, width, height = (parse_number(cells[name], name, decimal_mark) for name in BOX_COLUMNS)
    slice_text, outline_text = get_cell_text(cells, "slice"), get_cell_text(cells, "outline")
    if not slice_text and shape[0] > 1:
        raise TableError(f"The slice is empty, but the image has {shape[0]} slices. Enter its index, from 0.")
    return Lesion(
        parse_number(slice_text or "0", "slice", decimal_mark),  # type: ignore[arg-type]  # Lesion checks it
        *(x, y, width, height),
        subtype=cells.get("subtype", "").strip(),
        outline=decode_outline(outline_text, shape) if is_encoded_outline(outline_text) else None,
    )


def read_finding(record: LesionRecord, lesion: Lesion) -> Finding:
    cells = record.cells
    label = record.label if record.label != "exclude" else None
    category = re.sub(r"^BI-?RADS|[\s:]", "", normalize_value(cells.get("birads", "")).upper())
    birads = category if category in BIRADS_CATEGORIES else ""
    detector_score = get_cell_text(cells, "detector_score")
    columns = {name: cell for name, cell in get_portable_cells(record).items() if name not in _FIELD_COLUMNS}
    parsed_fields = {"label": label, "birads": birads, "outline": lesion.outline}
    return Finding(
        lesion,
        label=label,
        birads=birads,
        note=cells.get("note", ""),
        link=get_cell_text(cells, "link"),
        detector_score=parse_small_number(detector_score, "detector_score") if detector_score else None,
        candidate=normalize_value(cells.get("candidate", "")) in ("yes", "true", "1"),
        # A parsed cell is emptied, so that it is not exported again after the reader clears the field.
        columns=columns | {name: "" for name, value in parsed_fields.items() if value},
    )


def get_portable_cells(record: LesionRecord) -> dict[str, str]:
    """Return the row's cells, with a label that is interpreted identically in any output table."""
    if record.label:
        return record.cells | {"label": record.label}
    label = record.cells.get("label", "")
    if any(classify_labels([label], {}).values()):  # BI-RADS 1 in isolation would be parsed as malignant
        return record.cells | {"label": "", "source_label": label}
    return record.cells


def format_finding_cells(finding: Finding) -> dict[str, str]:
    """Return all cells of the finding's row, except those that describe its image."""
    lesion = finding.lesion
    cells = {
        **{name: format_number(getattr(lesion, name)) for name in ("slice", *BOX_COLUMNS)},
        "label": finding.label,
        "subtype": lesion.subtype,
        "birads": finding.birads,
        "note": finding.note,
        "link": finding.link,
        "detector_score": "" if finding.detector_score is None else format_number(finding.detector_score),
        "candidate": "yes" if finding.candidate else "",
        "outline": encode_outline(lesion.outline) if lesion.outline else "",
        "verdict": finding.verdict,
        "problem": finding.problem,
    }
    if score := finding.score:
        cells |= {name: f"{value:.6f}" for name, value in score.numeric_outputs.items()}
        cells |= {"model": score.model, SCORE_NOTES_COLUMN: " ".join(score.notes)}
    return {**finding.columns, **{name: cell for name, cell in cells.items() if cell}}
