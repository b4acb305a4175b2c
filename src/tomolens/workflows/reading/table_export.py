"""Export of findings as a lesion table that training accepts unchanged."""

from collections.abc import Sequence
from pathlib import Path

from tomolens.core.finding import Finding
from tomolens.core.stack import Stack
from tomolens.io.tables.numbers import get_cell_text
from tomolens.workflows.rows import Row, write_rows

StackFindings = Sequence[tuple[Stack, Finding]]


def build_lesion_rows(annotations: StackFindings) -> list[Row]:
    """Return a row for each finding, except unaccepted candidates."""
    # A box drawn next to imported boxes takes their table's patient ID, so that a patient is not split.
    patient_ids = {
        key: patient_id
        for stack, finding in annotations
        if (patient_id := get_cell_text(finding.columns, "patient_id"))
        for key in (stack.source, stack.info.patient_id)
        if key
    }
    rows: list[Row] = []
    for stack, finding in annotations:
        if not finding.candidate:
            image_patient_id = patient_ids.get(stack.source) or patient_ids.get(
                stack.info.patient_id, stack.info.patient_id
            )
            patient_id = get_cell_text(finding.columns, "patient_id") or image_patient_id
            rows.append(Row(len(rows) + 2, {}, stack, finding, patient_id=patient_id))
    return rows


def export_table(annotations: StackFindings, path: str | Path) -> int:
    """Write a lesion table, and return its row count."""
    rows = build_lesion_rows(annotations)
    write_rows(rows, path)
    return len(rows)
