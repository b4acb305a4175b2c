"""Exported images do not depend on the text that is burned into an image."""

import re

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from support.dicom_files import build_mammogram, build_slice_series, write_dicom, write_series
from tomolens import Lesion, read_stack
from tomolens.core.finding import Finding
from tomolens.imaging.crops import render_thumbnail
from tomolens.imaging.redaction import redact_annotations
from tomolens.workflows.inference.distortion_preview import write_distorted_slice
from tomolens.workflows.reading.case_report import write_case_report

ROWS, COLUMNS = np.mgrid[:400, :320]
BREAST = np.hypot((ROWS - 200) / 170, COLUMNS / 180) < 1
LESION_NEAR_SKIN = Lesion(0, 110, 165, 70, 70)


def draw_frame(name, position=(195, 190)):
    text = Image.new("1", BREAST.shape[::-1])
    ImageDraw.Draw(text).text(position, name, fill=1, font=ImageFont.load_default(26))
    tissue = np.random.default_rng(0).integers(450, 650, BREAST.shape)
    return np.where(BREAST, tissue, np.asarray(text) * 1023).astype(np.uint16)


def read_frame(path, frame, **attributes):
    return read_stack(write_dicom(build_mammogram(frame, **attributes), path))


def export_report_images(directory, stack, show_name):
    path = directory / "report.html"
    write_case_report([(stack, Finding(LESION_NEAR_SKIN))], path, model_lines=[], show_name=show_name)
    images = re.findall(r'base64,([^"]+)"', path.read_text(encoding="utf-8"))
    assert len(images) == 2
    return images


@pytest.mark.parametrize(
    ("declared", "show_name", "redacted"),
    [
        ("YES", False, True),
        ("YES", True, True),
        (None, False, True),
        (None, True, False),
        ("NO", False, False),
    ],
)
def test_report_redaction_follows_the_header_and_show_name(tmp_path, declared, show_name, redacted):
    first, second = (
        export_report_images(
            tmp_path,
            read_frame(tmp_path / f"{index}.dcm", draw_frame(name), BurnedInAnnotation=declared),
            show_name,
        )
        for index, name in enumerate(["DOE JANE", ""])
    )
    assert [first_image == second_image for first_image, second_image in zip(first, second, strict=True)] == [
        redacted
    ] * 2


def test_thumbnails_and_saved_images_do_not_depend_on_the_text(tmp_path):
    exports = []
    for index, name in enumerate(["DOE JANE", ""]):
        stack = read_frame(tmp_path / f"{index}.dcm", draw_frame(name), BurnedInAnnotation="YES")
        write_distorted_slice(stack, 0, "blur", 3, tmp_path / "saved.png")
        exports.append(
            (render_thumbnail(stack, LESION_NEAR_SKIN).tobytes(), (tmp_path / "saved.png").read_bytes())
        )
    assert exports[0] == exports[1]


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("position", [(5, 0), (195, 370), (176, 190)])
def test_text_is_removed_even_where_it_touches_the_skin(tmp_path, position, inverted):
    frame = draw_frame("DOE JANE", position)
    stack = read_frame(
        tmp_path / "a.dcm",
        1023 - frame if inverted else frame,
        BurnedInAnnotation="YES",
        PhotometricInterpretation="MONOCHROME1" if inverted else "MONOCHROME2",
    )
    original, redacted = stack.apply_window(0), redact_annotations(stack).apply_window(0)
    beyond_skin = np.hypot((ROWS - 200) / 174, COLUMNS / 184) > 1
    assert original[beyond_skin].max() == 1
    assert redacted[beyond_skin].max() == 0
    assert (redacted == original)[BREAST].mean() > 0.98


def test_annotated_file_causes_redaction_of_the_whole_series(tmp_path):
    datasets = build_slice_series(np.stack([draw_frame("DOE JANE")] * 2), BurnedInAnnotation="NO")
    datasets[1].BurnedInAnnotation = "YES"
    stack = read_stack(write_series(datasets, tmp_path)[0])
    assert redact_annotations(stack).apply_window(1)[:, 190:].max() == 0


@pytest.mark.parametrize(("declared", "expected_maximum"), [(None, 1), ("YES", 0)])
def test_box_outside_the_breast_is_kept_only_without_declared_text(tmp_path, declared, expected_maximum):
    stack = read_frame(tmp_path / "a.dcm", draw_frame("DOE JANE"), BurnedInAnnotation=declared)
    lesion = Lesion(0, 190, 180, 40, 50)
    redacted = redact_annotations(stack, if_undeclared=True, lesion=lesion).apply_window(0)
    assert (redacted[:, 190:230].max(), redacted[:, 230:].max()) == (expected_maximum, 0)
