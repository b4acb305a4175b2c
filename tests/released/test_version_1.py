"""Every format that commit d74378a stored opens whole. `write_fixtures.py` wrote the archive."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tomolens
from support import cohort
from tomolens.io.dicom.sr import read_sr
from tomolens.workflows.reading import worklist
from tomolens.workflows.reading.autosave import load_saved_findings
from tomolens.workflows.rows import place_rows
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.job import read_job
from tomolens.workflows.training.run import train

OUTLINE_MASK = np.tri(9, 12, 2, dtype=bool)[None].repeat(2, axis=0)


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The unpacked archive, with the absolute paths in its settings and tables moved to where it now is."""
    shutil.unpack_archive(Path(__file__).with_name("version_1.tar.xz"), tmp_path, filter="data")
    original_root = json.loads((tmp_path / "expected.json").read_text())["root"]
    for path in (*tmp_path.glob("*/settings.json"), *tmp_path.glob("*.csv")):
        path.write_text(path.read_text("utf-8").replace(original_root, tmp_path.as_posix()), "utf-8")
    monkeypatch.setenv("TOMOLENS_HOME", str(tmp_path / "home"))
    return tmp_path


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def stack(release):
    return tomolens.read_stack(release / "study" / "lcc.dcm")


def assert_boxes_match(findings, expected):
    lesions = [finding.lesion for finding in findings]
    boxes = [[lesion.slice, lesion.x, lesion.y, lesion.width, lesion.height] for lesion in lesions]
    np.testing.assert_allclose(boxes, expected["boxes"], atol=1e-3)
    assert lesions[0].subtype == "mass"


def assert_findings_match(findings, expected):
    assert_boxes_match(findings, expected)
    outline = findings[0].lesion.outline
    assert [outline.first_slice, outline.top, outline.left] == expected["outline_origin"]
    np.testing.assert_array_equal(outline.mask, OUTLINE_MASK)
    assert [(finding.label, finding.birads, finding.note) for finding in findings] == [
        ("benign", "3", "Stable"),
        ("malignant", "4C", ""),
    ]


def test_saved_work_keeps_findings_scores_and_spacing(stack, expected):
    stacks, findings = zip(*load_saved_findings([stack]), strict=True)

    assert_findings_match(findings, expected)
    assert stacks[0].spacing_mm == (1.0, 0.25, 0.25)
    assert [finding.number for finding in findings] == [1, 2]
    for finding, stored in zip(findings, expected["scores"], strict=True):
        assert {name: getattr(finding.score, name) for name in stored} == stored | {
            "notes": tuple(stored["notes"])
        }


def test_done_case_stays_done(release):
    (case,) = worklist.scan_worklist([release / "study"]).cases

    assert worklist.is_case_done(case)


def test_lesion_table_keeps_findings_and_spacing(release, expected):
    rows = place_rows(release / "lesions.csv")

    assert_findings_match([row.finding for row in rows], expected)
    assert rows[0].stack.spacing_mm == (1.0, 0.25, 0.25)


def test_structured_report_keeps_findings(release, stack, expected):
    findings = [finding for _, finding in read_sr(release / "report.dcm", [stack])]

    assert_boxes_match(findings, expected)
    assert [(finding.label, finding.birads) for finding in findings] == [("benign", "3"), ("malignant", "4C")]


@pytest.mark.slow
def test_model_keeps_its_identity_and_scores(release, stack, expected):
    model = tomolens.load_model(release / "finished", device="cpu", float32=True)

    assert model.identity == expected["model_identity"]
    for (spaced_stack, finding), stored in zip(load_saved_findings([stack]), expected["scores"], strict=True):
        score = model.classify(spaced_stack, finding.lesion)
        for name in ("malignancy", "fusion", "cistm", "quality", "members"):
            assert getattr(score, name) == pytest.approx(stored[name], abs=1e-4)
        assert score.verdict == stored["verdict"]


def test_settings_keep_every_value(release):
    def assert_contains(actual, stored):
        for name, value in stored.items():
            if isinstance(value, dict):
                assert_contains(actual[name], value)
            else:
                assert actual[name] == value, name

    stored = json.loads((release / "unfinished" / "settings.json").read_text())
    job = read_job(release / "unfinished")

    assert_contains(job.settings.model_dump(mode="json"), stored["settings"])
    assert job.data.tables == (release / "unfinished.csv",)


@pytest.mark.slow
def test_unfinished_run_resumes_to_the_result_of_an_uninterrupted_run(release):
    events = []
    train(read_job(release / "unfinished"), on_event=events.append)

    trained = {
        event.fold_label
        for event in events
        if isinstance(event, EpochEvent) and event.network_label == cohort.TEST_BACKBONE
    }
    assert "fold 2" in trained
    assert "fold 1" not in trained
    resumed, uninterrupted = (
        pd.read_csv(release / name / "predictions.csv") for name in ("unfinished", "finished")
    )
    np.testing.assert_allclose(resumed["fusion"], uninterrupted["fusion"], atol=2e-3)
