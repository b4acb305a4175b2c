"""A score without a recognized lesion in each output."""

import csv

import pydicom
import pytest

from support.dicom_files import build_mammogram, generate_noise, write_dicom
from tomolens import Lesion
from tomolens.core.finding import Finding
from tomolens.core.formatting import format_result
from tomolens.core.score import Score
from tomolens.io.annotations.schema import SavedScore
from tomolens.io.dicom.sr import write_sr
from tomolens.io.read import read_stack
from tomolens.io.tables.lesion_table import read_lesion_table
from tomolens.io.tables.mapping import TableMapping
from tomolens.workflows.inference.result_cache import CacheEntry, ResultCache
from tomolens.workflows.reading.case_report import write_case_report
from tomolens.workflows.reading.table_export import export_table

SCORE = Score(0.07, "indeterminate", {"fusion": 0.06, "quality": 0.93}, {}, "m", ("A note.",), 0.02, False)
FINDING = Finding(Lesion(0, 2, 2, 10, 10), score=SCORE)


@pytest.fixture
def annotations(tmp_path):
    return [(read_stack(write_dicom(build_mammogram(generate_noise()[0]), tmp_path / "a.dcm")), FINDING)]


def test_result_text_and_report_omit_the_malignancy(annotations, tmp_path):
    assert not any(map(str.isdigit, format_result(FINDING)))
    write_case_report(annotations, tmp_path / "report.html", model_lines=[])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [text in page for text in ("0.07", "0.06", "0.02", "A note.")] == [False, False, True, True]


def test_structured_report_has_the_lesion_probability_and_no_malignancy(annotations, tmp_path):
    write_sr(tmp_path / "sr.dcm", annotations)
    elements = pydicom.dcmread(tmp_path / "sr.dcm").iterall()
    values = {float(element.value) for element in elements if element.keyword == "NumericValue"}
    assert values & {0.07, 0.06, 0.93, 0.02} == {0.93, 0.02}


def test_table_has_the_lesion_probability_and_ignores_it_on_reading(annotations, tmp_path):
    export_table(annotations, tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["lesion_probability"] == "0.020000"
    [record] = read_lesion_table(tmp_path / "scores.csv", TableMapping()).records
    assert "0.020000" not in record.cells.values()


def test_saved_work_and_result_cache_preserve_the_score():
    assert (
        SavedScore.model_validate_json(SavedScore.from_score(SCORE, 1).model_dump_json()).to_score() == SCORE
    )
    cache = ResultCache("batch", "model")
    cache.append_entry(CacheEntry({"key": SCORE}, "cpu"))
    assert cache.read_entries()[0].predictions == {"key": SCORE}
