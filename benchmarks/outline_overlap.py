"""Overlap of a box proposed from one click with the radiologists' box, compared with a box of fixed size.

Patients are split in half by a hash of their ID. The segmentation constants and the fixed size come from the
tuning half, and the results from the other half. Each simulated click is uniformly distributed over the
central 40 % of the radiologists' box in both directions.

    python benchmarks/outline_overlap.py DATA/dbt-slices/lesions.csv DATA/cbis-masses/lesions.csv
"""

import argparse
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomolens import Lesion, Stack
from tomolens.core.errors import NoTissueError
from tomolens.workflows.reading.outline_editing import propose_lesion
from tomolens.workflows.rows import place_rows

CLICK_SPREAD = 0.2
RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Click:
    patient: str
    stack: Stack
    reference_box: Lesion
    row: float
    column: float

    @property
    def is_tuning(self) -> bool:
        return zlib.crc32(self.patient.encode()) % 2 == 0

    def build_fixed_box(self, width: float) -> Lesion:
        height = width / self.stack.info.pixel_aspect
        box = Lesion(self.reference_box.slice, self.column - width / 2, self.row - height / 2, width, height)
        return box.clip_to_shape(self.stack.shape)

    def propose_box(self) -> Lesion | None:
        try:
            return propose_lesion(self.stack, self.reference_box.slice, self.row, self.column)
        except NoTissueError:
            return None


def simulate_clicks(table: Path) -> list[Click]:
    rng, clicks = np.random.default_rng(0), []
    for row in place_rows(table):
        if row.stack is None or row.finding is None:
            raise SystemExit(f"Line {row.line}: {row.problem}")
        box = row.finding.lesion
        row_fraction, column_fraction = 0.5 + rng.uniform(-CLICK_SPREAD, CLICK_SPREAD, 2)
        clicks.append(
            Click(
                row.patient_id,
                row.stack,
                box,
                box.y + row_fraction * box.height,
                box.x + column_fraction * box.width,
            )
        )
    return clicks


def compute_iou(box: Lesion | None, reference_box: Lesion) -> float:
    """Intersection over union. A rejected click counts as 0."""
    if box is None:
        return 0.0
    sides = np.minimum(box.corners[2], reference_box.corners[2]) - np.maximum(
        box.corners[0], reference_box.corners[0]
    )
    intersection = float(np.maximum(sides, 0).prod())
    return intersection / (box.width * box.height + reference_box.width * reference_box.height - intersection)


def select_fixed_width(clicks: list[Click]) -> float:
    widths = np.percentile([click.reference_box.width for click in clicks], np.arange(10, 95, 5))
    return max(
        widths,
        key=lambda width: sum(
            compute_iou(click.build_fixed_box(width), click.reference_box) for click in clicks
        ),
    )


def format_mean_with_interval(values: np.ndarray, patients: list[str]) -> str:
    """The 95 % interval resamples patients, whose views are not independent."""
    _, patient_indices = np.unique(patients, return_inverse=True)
    sums, counts = np.bincount(patient_indices, values), np.bincount(patient_indices)
    resamples = np.random.default_rng(0).integers(len(sums), size=(RESAMPLE_COUNT, len(sums)))
    low, high = np.percentile(sums[resamples].sum(axis=1) / counts[resamples].sum(axis=1), [2.5, 97.5])
    return f"{values.mean():.2f} ({low:.2f} to {high:.2f})"


def print_report(table: Path) -> None:
    clicks = simulate_clicks(table)
    width = select_fixed_width([click for click in clicks if click.is_tuning])
    clicks = [click for click in clicks if not click.is_tuning]
    patients, proposals = [click.patient for click in clicks], [click.propose_box() for click in clicks]
    proposed_ious = np.array(
        [compute_iou(box, click.reference_box) for box, click in zip(proposals, clicks, strict=True)]
    )
    fixed_ious = np.array(
        [compute_iou(click.build_fixed_box(width), click.reference_box) for click in clicks]
    )
    metrics = {
        "Mean IoU, proposed": proposed_ious,
        f"Mean IoU, fixed box of {width:.0f} px": fixed_ious,
        "Difference": proposed_ious - fixed_ious,
        "Fraction with IoU of 0.5 or more, proposed": proposed_ious >= 0.5,
        "Fraction with IoU of 0.5 or more, fixed": fixed_ious >= 0.5,
        "Fraction with no outline": np.array([box is None or box.outline is None for box in proposals]),
    }
    print(f"{table.parent.name}: {len(clicks)} lesions of {len(set(patients))} patients")
    for name, values in metrics.items():
        print(f"  {name}: {format_mean_with_interval(values, patients)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", type=Path, nargs="+")
    for table in parser.parse_args().tables:
        print_report(table)
