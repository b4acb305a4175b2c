"""The demo's synthetic study, and an annotated image of it for a machine without a display."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tomolens.core.finding import Finding
from tomolens.core.formatting import format_result
from tomolens.core.stack import Stack
from tomolens.imaging.patches import convert_to_uint8
from tomolens.imaging.phantom import generate_phantom
from tomolens.io.dicom.write import write_volume
from tomolens.io.outputs import save_raster_image
from tomolens.io.read import read_stack
from tomolens.utils.app_directories import get_data_directory
from tomolens.workflows.inference.hit_merging import is_overlapping
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.rows import Row


def write_demo_study(directory: Path | None = None) -> tuple[Path, Path]:
    """Write the phantom as a DICOM volume, and a table of its two masses. Return both paths."""
    directory = directory or get_data_directory() / "demo"
    image_path, table_path = directory / "synthetic-phantom.dcm", directory / "synthetic-lesions.csv"
    phantom = generate_phantom()
    write_volume(
        image_path, phantom.volume, view="lcc", spacing_mm=(1.0, 0.15, 0.15), description="Synthetic phantom"
    )
    stack = read_stack(image_path)
    masses = {"Smooth mass": phantom.smooth, "Spiculated mass": phantom.spiculated}
    export_table([(stack, Finding(lesion, note=name)) for name, lesion in masses.items()], table_path)
    return image_path, table_path


def match_demo_candidates(candidates: Sequence[Row], masses: Sequence[Row]) -> tuple[list[Row], list[str]]:
    """Return the best candidate on each known mass, named after it, and a summary of the search."""
    missed = {row.finding.note: row.finding.lesion for row in masses if row.finding}
    matched_rows, summary = [], [f"Candidates found: {len(candidates)}. Those on a known mass are scored."]
    for rank, row in enumerate(candidates, start=1):
        if not (finding := row.finding):
            continue
        if name := next((name for name, box in missed.items() if is_overlapping(box, finding.lesion)), None):
            del missed[name]
            matched_rows.append(replace(row, finding=replace(finding, note=name)))
            summary.append(
                f"The {name.lower()} is candidate {rank}, on slice {finding.lesion.slice}, "
                f"with a detector score of {finding.detector_score:.2f}."
            )
    return matched_rows, [*summary, *(f"The detector missed the {name.lower()}." for name in missed)]


def write_demo_image(stack: Stack, rows: Sequence[Row], output_path: Path) -> None:
    """Save the phantom's middle slice with each lesion's box and score."""
    image = Image.fromarray(convert_to_uint8(stack.display(len(stack) // 2))).convert("RGB")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(24)
    draw.text((16, 12), "Synthetic phantom. Research use only.", "white", font)
    for finding in (row.finding for row in rows if row.finding):
        corners = stack.orientation.map_to_display(finding.lesion.corners, stack.shape)[:, ::-1]
        (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
        draw.rectangle((left, top, right, bottom), outline="gold", width=3)
        draw.text((left, top - 32), f"{finding.note}: {format_result(finding)}", "gold", font)
    save_raster_image(image, output_path)
