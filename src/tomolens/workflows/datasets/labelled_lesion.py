"""One lesion of a cohort, with its pathology."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.io.tables.retention import select_prediction_cells
from tomolens.workflows.datasets.cohort_row import CohortRow
from tomolens.workflows.rows import format_row_cells


@dataclass(frozen=True)
class LabelledLesion(CohortRow):
    """A row that is usable for training or testing."""

    lesion: Lesion
    malignant: bool
    second_view: tuple[Stack, Lesion] | None

    @property
    def slice_index(self) -> int:
        return self.lesion.slice

    @property
    def stacks(self) -> list[Stack]:
        return [self.stack, self.second_view[0]] if self.second_view else [self.stack]

    def format_prediction_cells(
        self, output_directory: Path, requested_columns: Sequence[str] = ()
    ) -> dict[str, str]:
        """Return its row in predictions.csv. Of the user's columns, only `requested_columns` are copied."""
        cells = {"vendor": self.stack.info.vendor} if self.stack.info.vendor else {}
        copied_keys = {name.casefold() for name in ("vendor", *requested_columns)}
        cells |= {name: cell for name, cell in self.row.cells.items() if name.casefold() in copied_keys}
        table_cell = self.format_table_path(output_directory)
        cells |= select_prediction_cells(
            format_row_cells(self.row, output_directory), table_cell, self.row.line
        )
        cells["patient_id"] = self.patient_id
        return cells | ({"same_patient_as": self.same_patient_as} if self.same_patient_as else {})
