"""`--out` replaces a previous result, but never an input or an image."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.dicom_files import write_duke_download
from support.tables import read_table, write_noise_image, write_table

DISTORT_OPTIONS = ("--kind", "blur", "--level", 5)


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "output", ["volume.dcm", "IM0001", "other.png", "mask.nii.gz", "scores.xlsx", "directory"]
)
def test_output_table_never_replaces_an_image(run_cli, phantom, volume_path, write_boxes, tmp_path, output):
    boxes = write_boxes((volume_path, phantom.smooth))
    shutil.copy(volume_path, tmp_path / "IM0001")
    write_noise_image(tmp_path / "other.png")
    (tmp_path / "directory").mkdir()
    before = snapshot_directory(tmp_path)
    for arguments in [("classify", "--boxes", boxes), ("quality", volume_path)]:
        assert output.partition(".")[0] in run_cli(*arguments, "--out", output).error_message
    assert snapshot_directory(tmp_path) == before


def test_output_never_replaces_an_input_table(run_cli, tmp_path):
    download = write_duke_download(tmp_path / "download")
    sheet = write_table(tmp_path / "pathology.csv", "id,result", "DBT-P90001,benign", "DBT-P90002,cancer")
    mapping = tmp_path / "mapping.json"
    pathology = {"path": str(sheet), "column": "result", "keys": {"PatientID": "id"}}
    mapping.write_text(json.dumps({"pathology": pathology}))
    os.link(download.boxes, tmp_path / "second name.csv")
    before = snapshot_directory(tmp_path)

    for output in (download.boxes, "second name.csv", download.paths, sheet, mapping):
        result = run_cli("classify", "--boxes", download.boxes, "--mapping", mapping, "--out", output)
        assert Path(output).name in result.error_message
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.slow
def test_predictions_used_as_input_are_not_replaced(run_cli, tmp_path, command):
    boxes = write_table(tmp_path / "predictions.csv", "file,x,y,width,height,label")
    assert boxes.name in run_cli(command, "--boxes", boxes, "--out", tmp_path).error_message


@pytest.mark.network
@pytest.mark.slow
def test_previous_scores_are_replaced(run_cli, cached_model, phantom, volume_path, write_boxes, tmp_path):
    output = tmp_path / "new directory" / "scores.csv"
    for lesion in (phantom.smooth, phantom.spiculated):
        assert (
            run_cli("classify", "--boxes", write_boxes((volume_path, lesion)), "--out", output).exit_status
            == 0
        )
        assert [float(row["x"]) for row in read_table(output)] == [lesion.x]
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_pipe_is_not_replaced_by_a_file(run_cli, volume_path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in run_cli("quality", volume_path, "--out", "pipe").error_message
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("output", ["slice1.png", "slice2.png", "volume.dcm"])
def test_output_image_never_replaces_a_user_image(run_cli, volume_path, tmp_path, output):
    write_noise_image(tmp_path / "slice1.png")
    write_noise_image(tmp_path / "slice2.png", seed=1)
    before = snapshot_directory(tmp_path)
    assert output in run_cli("distort", "slice1.png", *DISTORT_OPTIONS, "--out", output).error_message
    assert output in run_cli("demo", "--no-window", "--out", output).error_message
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("output", ["result.png", "result.JPG", "result.tif"])
def test_output_image_replaces_a_previous_output_unless_it_is_the_input(
    run_cli, volume_path, tmp_path, output
):
    assert (
        run_cli("distort", volume_path, "--kind", "gamma", "--level", 0.6, "--out", output).exit_status == 0
    )
    first_content = (tmp_path / output).read_bytes()
    assert output in run_cli("distort", output, *DISTORT_OPTIONS, "--out", output).error_message
    assert run_cli("distort", volume_path, *DISTORT_OPTIONS, "--out", output).exit_status == 0
    assert (tmp_path / output).read_bytes() != first_content
