"""Detector output in the format of the DBTex challenge, which is in Duke's coordinates."""

from collections.abc import Iterable
from typing import TextIO

from tomolens.core.errors import TableError
from tomolens.core.finding import Finding
from tomolens.core.stack import Stack
from tomolens.io.duke.laterality import detect_chest_wall_side
from tomolens.io.duke.tables import KEY_COLUMNS, map_lesion_to_stored
from tomolens.io.tables.numbers import format_number
from tomolens.io.tables.sheet import write_sheet

_COLUMNS = (*KEY_COLUMNS, "X", "Width", "Y", "Height", "Z", "Depth", "Score")
_REMEDY = "Use the tomolens format instead."


def get_dbtex_key(stack: Stack) -> tuple[str, str, str]:
    """Return the image's `KEY_COLUMNS`. Raise `TableError` if the format cannot represent its boxes."""
    info = stack.info
    if not (info.patient_id and (study := info.study_id or info.study_uid)):
        raise TableError(f"The DBTex format needs a patient ID and a study ID in the header. {_REMEDY}")
    if not info.view:
        raise TableError(
            "The DBTex format needs the view, which the file does not record. Specify a directory that "
            "contains Duke's file-paths table, or specify only this file and its view."
        )
    if not (side := detect_chest_wall_side(stack)) or (side != info.side and not info.duke):
        raise TableError(
            f"Duke's coordinates are undefined, because the stored image's chest wall is not on the side "
            f"of its view, {info.view}. {_REMEDY}"
        )
    return info.patient_id, study, info.view


def write_dbtex_table(candidates: Iterable[tuple[Stack, Finding]], stream: TextIO) -> None:
    """Write each candidate with a `Depth` of 1, so that the centre that DBTex scores is its best slice."""
    rows = []
    for stack, finding in candidates:
        box = map_lesion_to_stored(finding.lesion, stack, {})  # a rotation by 180 degrees is its own inverse
        numbers = (box.x, box.width, box.y, box.height, box.slice, 1, finding.detector_score or 0)
        cells = (*get_dbtex_key(stack), *(format_number(round(number, 6)) for number in numbers))
        rows.append(dict(zip(_COLUMNS, cells, strict=True)))
    write_sheet(stream, _COLUMNS, rows)
