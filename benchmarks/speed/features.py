"""Every other feature, at its usual size and at ten times that.

They have no baseline: ten times the work should take at most ten times as long. The volume is the full-size
one, with the required slices already decoded unless the row states otherwise. The directory contains
headers like Duke's, of 70 frames each. Masks and previews grow in pixels, from a volume a tenth the size.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path

from fixtures import BenchmarkContext, BenchmarkVolume, create_phantom_volume
from measurement import Measurement, measure_seconds, run_command
from pydicom import dcmread

from tomolens.core.finding import Finding
from tomolens.gui.controllers.rendering import DisplaySettings, render_slice
from tomolens.imaging.distortions import DISTORTIONS
from tomolens.io.dicom.presentation import write_presentation_states
from tomolens.io.dicom.sr import read_sr, write_sr
from tomolens.io.tables.sheet import write_sheet
from tomolens.workflows.inference.distortion_preview import distort_slice
from tomolens.workflows.reading.case_report import write_case_report
from tomolens.workflows.reading.outline_editing import export_mask, import_mask, propose_lesion
from tomolens.workflows.reading.table_export import export_table
from tomolens.workflows.reading.worklist import scan_worklist
from tomolens.workflows.rows import place_rows

SCALE_FACTORS = (1, 10)
_TINY_SHAPE = (70, 96, 80)


def measure_operation(operation: str, size: str, function: Callable[[], object]) -> Measurement:
    return Measurement(operation, size, "Python", measure_seconds(function))


def _replace_text(data: bytes, texts: tuple[str, str]) -> bytes:
    return data.replace(*map(str.encode, texts))


def write_duke_download(directory: Path, tiny: BenchmarkVolume, volume_count: int) -> Path:
    """Write copies of `tiny` with headers like Duke's, and return their table of boxes and paths."""
    dataset = dcmread(tiny.path)
    for element in dataset.iterall():
        element.is_undefined_length = element.VR == "SQ"
    dataset.PatientID, dataset.StudyID = "DBT-P00000", "DBT-S00000"
    dataset.SeriesInstanceUID, dataset.StudyInstanceUID = "1.2.900000", "1.3.900000"
    dataset.save_as(template_path := directory.with_suffix(".dcm"))
    data, rows = template_path.read_bytes(), []
    for number in range(volume_count):
        replacements = {
            old: f"{old[:-5]}{number:05}" for old in ("DBT-P00000", "DBT-S00000", "1.2.900000", "1.3.900000")
        }
        patient, study, series, _ = replacements.values()
        (path := directory / patient / study / series / "1-1.dcm").parent.mkdir(parents=True)
        path.write_bytes(reduce(_replace_text, replacements.items(), data))
        box = {"Slice": "3", "X": "5", "Y": "30", "Width": "20", "Height": "20", "Class": "benign", "AD": "0"}
        rows.append({"PatientID": patient, "StudyUID": study, "View": "lcc", "classic_path": str(path)} | box)
    with (table := directory / "boxes.csv").open("w", newline="") as stream:
        write_sheet(stream, list(rows[0]), rows)
    return table


def measure_directory_scans(context: BenchmarkContext) -> Iterator[Measurement]:
    tiny = create_phantom_volume("Tiny", _TINY_SHAPE, context.directory)
    for volume_count in (100 * factor for factor in SCALE_FACTORS):
        table = write_duke_download(
            directory := context.directory / f"duke-{volume_count}", tiny, volume_count
        )
        size = f"{volume_count:,} volumes"
        yield measure_operation("Directory scan", size, partial(scan_worklist, [directory]))
        yield Measurement(
            "Directory scan, `info`",
            size,
            "command",
            measure_seconds(partial(run_command, "info", directory)),
        )
        yield measure_operation(
            "Import Duke's table, with the scan", f"{size} of 96 x 80", partial(place_rows, table)
        )


def measure_tables(volume: BenchmarkVolume, directory: Path) -> Iterator[Measurement]:
    for row_count in (1000 * factor for factor in SCALE_FACTORS):
        size, table = f"{row_count:,} rows", directory / "lesions.csv"
        yield measure_operation(
            "Export a table", size, partial(export_table, volume.create_annotations(row_count), table)
        )
        yield measure_operation("Import a table", size, partial(place_rows, table))


def measure_outlines(volume: BenchmarkVolume) -> Iterator[Measurement]:
    stack, point = volume.open_stack(), volume.lesion.corners.mean(axis=0)
    click = partial(propose_lesion, stack, volume.lesion.slice, *point)
    click(max_slice_offset=0)
    yield measure_operation("One-click box", "1 slice", partial(click, max_slice_offset=0))
    yield measure_operation("One-click outline, neighbours not decoded", "up to 21 slices", click)
    yield measure_operation("One-click outline", "up to 21 slices", click)


def measure_slabs(volume: BenchmarkVolume) -> Iterator[Measurement]:
    stack = volume.open_stack()
    list(stack)
    for slices in (5 * factor for factor in SCALE_FACTORS):
        uncached_stack, settings = stack.with_info(), DisplaySettings(slab_size=slices)
        yield measure_operation(
            "Slab", f"{slices} slices", partial(render_slice, uncached_stack, len(stack) // 2, settings)
        )
        yield measure_operation(
            "Slab, the next slice",
            f"{slices} slices",
            partial(render_slice, uncached_stack, len(stack) // 2 + 1, settings),
        )


def measure_masks_and_previews(volume: BenchmarkVolume, directory: Path) -> Iterator[Measurement]:
    stack, size = volume.open_stack(), " x ".join(map(str, volume.open_stack().shape))
    index = volume.lesion.slice
    lesion = propose_lesion(stack, index, *volume.lesion.corners.mean(axis=0), max_slice_offset=2)
    previews = (
        measure_seconds(partial(distort_slice, stack, index, kind, distortion.strongest_level))
        for kind, distortion in DISTORTIONS.items()
    )
    yield Measurement("Preview, the slowest distortion", size, "Python", max(previews))
    for name, path in (("NIfTI", directory / "mask.nii.gz"), ("NRRD", directory / "mask.nrrd")):
        yield measure_operation(f"Export a mask, {name}", size, partial(export_mask, stack, [lesion], path))
        yield measure_operation(f"Import a mask, {name}", size, partial(import_mask, stack, path))


def measure_reports(volume: BenchmarkVolume, directory: Path) -> Iterator[Measurement]:
    stack, report = volume.open_stack(), directory / "report.dcm"
    operations = {
        "Export a DICOM report": partial(write_sr, report),
        "Import a DICOM report": lambda _: read_sr(report, [stack]),
        "Export a presentation state": partial(write_presentation_states, directory),
        "Case report": partial(write_case_report, path=directory / "report.html", model_lines=[]),
    }
    for function in operations.values():
        function([(stack, Finding(volume.lesion))])  # imports its libraries
    for lesion_count in (4 * factor for factor in SCALE_FACTORS):
        annotations = [
            (stack, Finding(volume.lesion, note="A note.", birads="3")) for _ in range(lesion_count)
        ]
        for operation, function in operations.items():
            yield measure_operation(operation, f"{lesion_count} lesions", partial(function, annotations))


def run_benchmarks(context: BenchmarkContext) -> Iterator[Measurement]:
    large = context.full_size
    slices, *sides = large.open_stack().shape
    tenth = create_phantom_volume(
        "A tenth", (slices, *(round(side / math.sqrt(10)) for side in sides)), context.directory
    )
    measurements = [
        *measure_directory_scans(context),
        *measure_tables(large, context.directory),
        *measure_outlines(large),
        *measure_slabs(large),
        *measure_masks_and_previews(tenth, context.directory),
        *measure_masks_and_previews(large, context.directory),
        *measure_reports(large, context.directory),
    ]
    operations = [measurement.operation for measurement in measurements]
    yield from sorted(measurements, key=lambda measurement: operations.index(measurement.operation))
