"""Lengths on screen, in the report and in the SR: the frame's spacing, magnification, and outline axes."""

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from skimage.draw import ellipse

from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    write_dicom,
    write_series,
)
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.core.formatting import format_length, format_lesion_size
from tomolens.core.lesion import Outline
from tomolens.core.measurement import measure_axes
from tomolens.core.spacing import PixelSpacing
from tomolens.io.dicom.header import create_dataset
from tomolens.io.dicom.sr import write_sr
from tomolens.io.read import with_spacing
from tomolens.workflows.reading.case_report import write_case_report

RULER = np.array([[0, 0], [0, 100]])
SPACINGS_MM = [0.22, 0.21, 0.2, 0.198]
BOX_CODES = ("BOXWIDTHMM", "BOXHEIGHTMM")
AXIS_CODES = ("103339001", "103340004")


def export_lesion(directory, stack, lesion):
    """Return the SR's measurements in millimetres by code, and the report's text."""
    findings = [(stack, Finding(lesion))]
    write_sr(directory / "sr.dcm", findings)
    write_case_report(findings, directory / "report.html", model_lines=[])
    (group,) = highdicom.sr.srread(directory / "sr.dcm").content.get_planar_roi_measurement_groups()
    lengths = {entry.name.value: entry for entry in group.get_measurements() if entry.unit.value == "mm"}
    return lengths, (directory / "report.html").read_text(encoding="utf-8")


@pytest.fixture(params=["frames", "files"])
def varying_stack(request, tmp_path):
    if request.param == "files":
        datasets = build_slice_series(generate_noise())
        for dataset, spacing_mm in zip(datasets, SPACINGS_MM, strict=True):
            dataset.PixelSpacing = [spacing_mm] * 2
        return read_stack(write_series(datasets, tmp_path / "series")[0])
    dataset = build_tomosynthesis(generate_noise())
    for groups, spacing_mm in zip(dataset.PerFrameFunctionalGroupsSequence, SPACINGS_MM, strict=True):
        groups.PixelMeasuresSequence = [create_dataset(PixelSpacing=[spacing_mm] * 2)]
    return read_stack(write_dicom(dataset, tmp_path / "a.dcm"))


def test_lengths_use_per_frame_spacing(tmp_path, varying_stack):
    rulers = [format_length(varying_stack, RULER, index) for index in range(4)]
    assert rulers == ["22.0 mm", "21.0 mm", "20.0 mm", "19.8 mm"]
    lengths, report = export_lesion(tmp_path, varying_stack, Lesion(3, 0, 0, 10, 20))
    assert [lengths[code].value for code in BOX_CODES] == pytest.approx([1.98, 3.96])
    assert "box 4.0 \N{MULTIPLICATION SIGN} 2.0 mm" in report


def test_only_changed_pixel_spacing_overrides_frames(varying_stack):
    assert format_length(with_spacing(varying_stack, (2, 0.22, 0.22)), RULER, 3) == "19.8 mm"
    assert format_length(with_spacing(varying_stack, (2, 0.1, 0.1)), RULER, 3) == "10.0 mm"
    assert format_length(with_spacing(varying_stack, (2, None, None)), RULER, 3) == "100 px"


def test_frame_without_spacing_uses_shared_spacing(tmp_path):
    dataset = build_tomosynthesis(generate_noise())
    dataset.PerFrameFunctionalGroupsSequence[0].PixelMeasuresSequence = [
        create_dataset(PixelSpacing=[0.1, 0.1])
    ]
    stack = read_stack(write_dicom(dataset, tmp_path / "a.dcm"))
    assert [stack.get_pixel_spacing(index).row_mm for index in range(4)] == [0.1, 0.25, 0.25, 0.25]


DISTANCES = {"DistanceSourceToDetector": 648, "DistanceSourceToPatient": 360}


@pytest.mark.parametrize(
    ("attributes", "magnification"),
    [
        (DISTANCES, 1.8),
        (DISTANCES | {"PixelSpacing": [0.14, 0.14]}, 1.8),
        (DISTANCES | {"EstimatedRadiographicMagnificationFactor": 1}, 1.8),
        (DISTANCES | {"EstimatedRadiographicMagnificationFactor": 2}, 2),
        (DISTANCES | {"PixelSpacing": [0.07, 0.07]}, 2),
        ({}, None),
        ({"DistanceSourceToDetector": 648}, None),
        (DISTANCES | {"DistanceSourceToPatient": 0}, None),
        (DISTANCES | {"DistanceSourceToPatient": 36}, None),
        (DISTANCES | {"DistanceSourceToPatient": 700}, None),
    ],
)
def test_length_is_corrected_for_magnification_or_flagged(tmp_path, attributes, magnification):
    dataset = build_mammogram(generate_noise()[0], ImagerPixelSpacing=[0.14, 0.14], **attributes)
    stack, lesion = read_stack(write_dicom(dataset, tmp_path / "a.dcm")), Lesion(0, 0, 0, 10, 10)
    lengths, report = export_lesion(tmp_path, stack, lesion)
    assert [entry.value for entry in lengths.values()] == pytest.approx([1.4 / (magnification or 1)] * 2)
    sr_texts = [
        entry.value for entry in dcmread(tmp_path / "sr.dcm").iterall() if entry.keyword == "TextValue"
    ]
    for text in (
        format_length(stack, RULER, 0),
        format_lesion_size(stack, lesion),
        report,
        " ".join(sr_texts),
    ):
        assert ("uncorrected" in text) == (magnification is None)
    assert all((entry.method is not None) == (magnification is None) for entry in lengths.values())


@pytest.mark.parametrize("seed", range(8))
def test_axes_of_rotated_ellipse_equal_its_diameters(seed):
    rng = np.random.default_rng(seed)
    short_radius, long_radius = np.sort(rng.uniform(15, 55, 2))
    mask = np.zeros((1, 128, 128), bool)
    mask[0][ellipse(64, 64, short_radius, long_radius, rotation=rng.uniform(-3, 3))] = True
    lesion = Lesion(0, 0, 0, 128, 128, outline=Outline(0, 0, 0, mask[:, ::2]))
    axes = measure_axes(lesion, PixelSpacing(0.2, 0.1))
    assert (axes.long, axes.short) == pytest.approx((0.2 * long_radius, 0.2 * short_radius), abs=0.2)


def test_exports_report_outline_axes_as_lesion_size(tmp_path):
    stack = read_stack(write_dicom(build_tomosynthesis(generate_noise((4, 64, 64))), tmp_path / "a.dcm"))
    mask = np.zeros((1, 41, 41), bool)
    mask[0][ellipse(20, 20, 10.5, 16.5)] = True
    outline = Outline(1, 10, 10, mask)
    lengths, report = export_lesion(tmp_path, stack, Lesion(1, 5, 5, 47, 47, outline=outline))
    assert tuple(lengths) == AXIS_CODES
    long_mm, short_mm = (entry.value for entry in lengths.values())
    assert (long_mm, short_mm) == pytest.approx((8.25, 5.25), abs=0.2)
    assert f"outline {long_mm:.1f} \N{MULTIPLICATION SIGN} {short_mm:.1f} mm" in report
    assert "11.8 mm" not in report
    lengths, report = export_lesion(tmp_path, stack, Lesion(2, 5, 5, 47, 47, outline=outline))
    assert tuple(lengths) == BOX_CODES
    assert "box 11.8" in report
