import base64
import html
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from support.tables import make_score
from tomolens import Lesion, Stack
from tomolens.core.errors import OutOfScopeError
from tomolens.core.finding import Finding
from tomolens.core.frame_source import ArraySource
from tomolens.core.orientation import IDENTITY_ORIENTATION, ROTATE_180, Orientation
from tomolens.core.stack_info import StackInfo
from tomolens.workflows.reading.case_report import write_case_report

BOX = Lesion(0, 10, 20, 30, 12)
INFO = StackInfo(
    side="l", projection="cc", spacing_mm=(None, 0.2, 0.2), patient_name="Doe^Jane", patient_id="ID7"
)


def create_stack_with_bright_box(orientation=IDENTITY_ORIENTATION):
    pixels = np.full((100, 80), 60, np.uint8)
    pixels[20:32, 10:40] = 250
    return Stack(ArraySource(pixels), INFO, lambda stack: orientation)


def render_report(directory, findings, stack=None, **options):
    stack = stack or create_stack_with_bright_box()
    annotations = [(stack, finding) for finding in findings]
    write_case_report(annotations, directory / "report.html", model_lines=["AUC <0.7>"], **options)
    return (directory / "report.html").read_text(encoding="utf-8")


def test_report_contains_escaped_scores_and_limitations_and_no_name_by_default(tmp_path):
    findings = [
        Finding(BOX, note="<script>x</script>", link="a").with_result(make_score(notes=("One slice.",))),
        Finding(BOX, link="a").with_result(OutOfScopeError("Never learned.")),
        Finding(BOX, candidate=True),
        Finding(replace(BOX, slice=9)),
    ]
    page = render_report(tmp_path, findings)
    for expected_text in (
        *("Research use only", "malignant 0.80", "out of scope", "Never learned.", "One slice.", "model one"),
        *("AUC &lt;0.7&gt;", "&lt;script&gt;", "6.0 \N{MULTIPLICATION SIGN} 2.4 mm", "same lesion as 2"),
        *("2 marked lesions in 3 boxes", "ID7", "1 unaccepted candidate", "The slice cannot be read"),
    ):
        assert expected_text in page
    assert not re.search(r'<script|Doe|(src|href)="(?!data:)', page)
    assert "Doe^Jane, ID7" in render_report(tmp_path, findings, show_name=True)


@pytest.mark.parametrize(
    "orientation", [IDENTITY_ORIENTATION, ROTATE_180, Orientation(transpose=True, flip_rows=True)]
)
def test_drawn_box_covers_the_lesion_in_both_figures(tmp_path, orientation):
    page = render_report(tmp_path, [Finding(BOX)], create_stack_with_bright_box(orientation))
    figures = re.findall(r'base64,([^"]+)".*?<i style="([^"]+)"', page)
    assert len(figures) == 2
    for data, style in figures:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))), float)
        bright = np.argwhere(pixels > (pixels.min() + pixels.max()) / 2)[:, ::-1] * 100 / pixels.shape[::-1]
        drawn_box = [float(number) for number in re.findall(r"[\d.]+", style)]
        assert drawn_box == pytest.approx([*bright.min(axis=0), *np.ptp(bright, axis=0)], abs=2.5)


def test_long_note_is_complete_and_escaped(tmp_path):
    note = '左 <i>a</i> & {{ 1 + 1 }} "quoted"\n' * 9
    page = render_report(tmp_path, [Finding(BOX, note=note)])
    assert note in html.unescape(page)
    assert "<i>a" not in page


def test_highest_scores_have_cards_and_all_lesions_are_listed(tmp_path):
    page = render_report(
        tmp_path, [Finding(BOX).with_result(make_score(number / 20)) for number in range(1, 16)]
    )
    assert re.findall(r"<h3><span>(\d+)\.", page) == ["15", "14", "13", "12"]
    assert re.findall(r"<tr><td>(\d+)</td>", page) == [str(number) for number in range(1, 16)]
