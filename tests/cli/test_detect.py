"""`tomolens detect`, `detect_lesions` and the demo's search, with a fake model."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tomolens
from support.dicom_files import (
    SMALL_SHAPE,
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    write_dicom,
    write_duke_download,
    write_series,
)
from support.fake_detector import MANIFEST, BlobDetector
from support.fake_model import FakeModel
from tomolens.cli import detection
from tomolens.core.errors import ModelError
from tomolens.imaging.phantom import generate_phantom
from tomolens.models import loading
from tomolens.workflows.reading import demo
from tomolens.workflows.rows import place_rows


@pytest.fixture(autouse=True)
def fake_model(monkeypatch):
    model = FakeModel()
    model.card.detector, model.detect_on_slice = MANIFEST, BlobDetector().detect_on_slice
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: model)
    monkeypatch.setattr(detection, "read_card", lambda _: model.card)
    return model


def assert_boxes_match_masses(boxes, phantom):
    centers = sorted(box.corners.mean(0).tolist() for box in boxes)
    expected = [mass.corners.mean(0) for mass in (phantom.smooth, phantom.spiculated)]
    assert np.array(centers) == pytest.approx(np.array(expected), abs=4)
    assert {box.slice for box in boxes} == {phantom.smooth.slice}


def test_table_reads_back_as_scored_candidates(run_cli, fake_model, phantom, volume_path):
    result = run_cli("detect", volume_path, "--out", "candidates.csv")

    assert (result.exit_status, result.stdout) == (0, "")
    rows, table = place_rows("candidates.csv"), pd.read_csv("candidates.csv")
    assert_boxes_match_masses([row.finding.lesion for row in rows], phantom)
    assert all(row.finding.candidate and row.finding.detector_score >= 0.6 for row in rows)
    assert table.detector_score.is_monotonic_decreasing
    expected = [fake_model.compute_expected_score(row.stack, row.finding.lesion, None) for row in rows]
    assert list(table.malignancy) == pytest.approx(expected, abs=1e-6)
    assert f"{max(expected):.2f}" in result.stderr
    assert run_cli("classify", "--boxes", "candidates.csv", "--out", "scores.csv").exit_status == 0
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv"), table)


def test_python_returns_the_commands_table(run_cli, volume_path):
    run_cli("detect", volume_path, "--out", "candidates.csv")
    table, expected = tomolens.detect_lesions(volume_path), pd.read_csv("candidates.csv")
    assert list(table.columns) == list(expected.columns)
    assert set(table.file) == {str(volume_path)}
    columns = ["slice", "x", "y", "width", "height", "detector_score", "malignancy", "verdict", "candidate"]
    assert table[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()


def test_zero_threshold_keeps_the_ten_best_of_each_image(run_cli, fake_model, volume_path):
    shutil.copy(volume_path, "copy.dcm")
    all_scores = tomolens.detect_lesions(volume_path, threshold=1e-9).detector_score
    fake_model.calls.clear()
    result = run_cli("detect", volume_path, "copy.dcm", "--threshold", 0)
    assert len(all_scores) > 10
    assert [float(row["detector_score"]) for row in result.rows] == 2 * list(all_scores[:10])
    assert (result.exit_status, len(fake_model.calls)) == (0, 20)


@pytest.mark.parametrize("threshold", ["-0.1", "1.5", "nan", "high"])
def test_invalid_threshold_is_a_usage_error(run_cli, volume_path, threshold):
    with pytest.raises(SystemExit, match="2"):
        run_cli("detect", volume_path, f"--threshold={threshold}")


def test_image_without_candidates_is_named_and_not_called_normal(run_cli, volume_path):
    result = run_cli("detect", volume_path, "--threshold", 1)
    assert (result.exit_status, result.rows) == (0, [])
    assert "detector_score" in result.stdout
    assert str(volume_path) in result.stderr
    assert not any(word in result.stderr.replace(str(volume_path), "") for word in ("normal", "benign"))
    table = tomolens.detect_lesions([volume_path], threshold=1)
    assert (len(table), table.detector_score.dtype, len(table.attrs["notes"])) == (0, float, 1)


def test_failed_images_are_named_and_the_rest_are_written(run_cli, phantom, volume_path, tmp_path):
    (tmp_path / "unreadable.dcm").write_bytes(b"not an image")
    write_dicom(
        build_mammogram(phantom.volume[2], PresentationIntentType="FOR PROCESSING"), tmp_path / "raw.dcm"
    )
    volume = phantom.volume.copy()
    volume[1] = 0
    write_dicom(build_tomosynthesis(volume), tmp_path / "gap.dcm")
    names = ["unreadable.dcm", "raw.dcm", "gap.dcm", "missing.dcm"]

    result = run_cli("detect", *names, volume_path)

    assert result.exit_status == 1
    assert all(name in result.stderr for name in names)
    assert "No candidate" not in result.stderr
    assert [row["file"] for row in result.rows] == 2 * [str(tmp_path / "gap.dcm")] + 2 * [str(volume_path)]
    with pytest.warns(UserWarning, match=r"\.dcm"):
        assert len(tomolens.detect_lesions([*names, volume_path]).attrs["problems"]) == 4


def test_model_without_a_detector_is_rejected(run_cli, fake_model, volume_path):
    fake_model.card.detector = None
    assert "detector" in run_cli("detect", volume_path).error_message
    with pytest.raises(ModelError):
        tomolens.detect_lesions(volume_path, fake_model)


def test_output_never_replaces_an_image(run_cli, volume_path):
    content = volume_path.read_bytes()
    assert run_cli("detect", volume_path, "--out", volume_path).exit_status == 1
    assert volume_path.read_bytes() == content


def test_numbered_mammograms_are_separate_images(run_cli, phantom, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(3):
        Image.fromarray(phantom.volume[2]).save(tmp_path / "images" / f"{number}.png")

    result = run_cli("detect", "images", "--image-type", "mammogram", "--out", "candidates.csv")
    as_volume = run_cli("detect", "images")

    assert result.exit_status == 0
    rows = place_rows("candidates.csv")
    assert [(row.stack.info.path.name, len(row.stack)) for row in rows[::2]] == [
        (f"{number}.png", 1) for number in range(3)
    ]
    assert len(as_volume.rows) == 2
    assert "one volume" in as_volume.stderr


def test_slices_of_different_patients_are_not_merged(run_cli, phantom, tmp_path):
    datasets = build_slice_series(phantom.volume[[2, 2, 2]])
    for number, dataset in enumerate(datasets):
        dataset.PatientID = f"P{number}"
    write_series(datasets, tmp_path / "images")
    assert sorted(row["patient_id"] for row in run_cli("detect", "images").rows[::2]) == ["P0", "P1", "P2"]


def test_dbtex_format_is_in_dukes_coordinates_and_reads_back(run_cli, tmp_path):
    download = write_duke_download(tmp_path / "duke")

    result = run_cli("detect", "duke", "--format", "dbtex", "--out", "duke/predictions.csv")

    assert result.exit_status == 0
    table = pd.read_csv("duke/predictions.csv")
    assert ",".join(table.columns) == "PatientID,StudyUID,View,X,Width,Y,Height,Z,Depth,Score"
    for volume in (download.upright, download.rotated):
        boxes = table.loc[table.View == volume.view, ["Z", "X", "Y", "Width", "Height"]].to_numpy()
        assert_boxes_match_masses([tomolens.Lesion(*box) for box in boxes], volume.phantom)
    run_cli("detect", "duke", "--out", "candidates.csv")
    actual, expected = (
        [
            (row.stack.info.path, row.finding.lesion, row.finding.detector_score, row.finding.candidate)
            for row in rows
        ]
        for rows in map(place_rows, ("duke/predictions.csv", "candidates.csv"))
    )
    assert actual == expected


def test_dbtex_format_rejects_images_that_it_cannot_identify(run_cli, phantom, volume_path, tmp_path):
    rotated = write_duke_download(tmp_path / "duke").rotated
    Image.fromarray(phantom.volume[2]).save("slice.png")
    shutil.copy(volume_path, "copy.dcm")

    result = run_cli("detect", volume_path, "copy.dcm", "slice.png", rotated.path, "--format", "dbtex")

    assert (result.exit_status, len(result.rows)) == (1, 2)
    assert all(name in result.stderr for name in ("copy.dcm", "slice.png", str(rotated.path)))
    with_view = run_cli("detect", rotated.path, "--view", "rmlo", "--format", "dbtex")
    assert [row["View"] for row in with_view.rows] == ["rmlo", "rmlo"]


def test_demo_scores_only_what_the_detector_finds(run_cli, fake_model, private_home, monkeypatch):
    monkeypatch.setattr(demo, "generate_phantom", lambda: generate_phantom(SMALL_SHAPE))
    result = run_cli("demo", "--no-window")
    assert (result.exit_status, result.stdout.count(" mass: malignancy")) == (0, 2)
    stack = tomolens.read_stack(private_home / "demo" / "synthetic-phantom.dcm")
    for _, lesion in fake_model.calls:
        assert f"malignancy {fake_model.compute_expected_score(stack, lesion, None):.2f}" in result.stdout
    assert_boxes_match_masses([lesion for _, lesion in fake_model.calls], generate_phantom(SMALL_SHAPE))

    fake_model.detect_on_slice = lambda stack, index: []
    result = run_cli("demo", "--no-window")
    assert ("mass: malignancy" in result.stdout, result.stdout.count("missed")) == (False, 2)

    fake_model.card.detector = None
    assert run_cli("demo", "--no-window").stdout.count(" mass: malignancy") == 2
