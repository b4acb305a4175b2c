"""Each bad input produces one error message and a non-zero exit status. Other rows are still written."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid

import tomolens
from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    write_dicom,
    write_series,
)
from support.tables import read_table, write_table
from tomolens.core.errors import ImageError, LesionError, ModelError, NoTissueError, format_error
from tomolens.models.directory import read_card, resolve_model_directory

FOR_PROCESSING = {"PresentationIntentType": "FOR PROCESSING"}
UNSCORABLE_ATTRIBUTES = {
    "raw projections": {"SOPClassUID": uid.BreastProjectionXRayImageStorageForProcessing},
    "FOR PROCESSING": FOR_PROCESSING,
    "not a breast": {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "ViewPosition": None},
}
MEMORY_ERRORS = [MemoryError(), RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")]


def fail_first_call(function, error):
    errors = [error]

    def wrapper(*arguments, **options):
        if errors:
            raise errors.pop()
        return function(*arguments, **options)

    return wrapper


@pytest.mark.parametrize(
    ("file", "changes", "error_class"),
    [
        ("absent.dcm", {}, ImageError),
        ("text.dcm", {}, ImageError),
        ("volume.dcm", {"x": 5000}, LesionError),
        ("volume.dcm", {"slice": 5}, LesionError),
        ("volume.dcm", {"x": 175, "y": 0}, NoTissueError),
    ],
)
@pytest.mark.network
@pytest.mark.slow
def test_invalid_row_is_reported_and_kept(
    run_cli, cached_model, phantom, volume_path, write_boxes, tmp_path, file, changes, error_class
):
    (tmp_path / "text.dcm").write_text("This is no image.")
    lesion = replace(phantom.smooth, **changes)
    boxes = write_boxes((file, lesion), (volume_path, phantom.smooth))
    with pytest.raises(error_class) as raised:
        cached_model.classify(tomolens.read_stack(tmp_path / file), lesion)

    result = run_cli("classify", "--boxes", boxes, "--out", "scores.csv")

    failed_row, valid = read_table(tmp_path / "scores.csv")
    assert (file if error_class is ImageError else str(raised.value)) in failed_row["problem"]
    assert result.error_message == f"tomolens: Line 2: {failed_row['problem']}"
    assert failed_row["malignancy"] == failed_row["verdict"] == valid["problem"] == ""
    assert 0 <= float(valid["malignancy"]) <= 1


@pytest.mark.network
@pytest.mark.slow
def test_truncated_file_is_reported_and_complete_slices_are_scored(
    run_cli, cached_model, phantom, volume_path
):
    volume_path.write_bytes(volume_path.read_bytes()[: -phantom.volume[0].nbytes // 2])
    result = run_cli("quality", volume_path)
    assert result.exit_status == 1
    assert "5 of 5" in result.stderr
    assert volume_path.name in result.rows[4]["problem"]
    assert [bool(row["quality"]) for row in result.rows] == [True] * 4 + [False]


@pytest.mark.network
@pytest.mark.slow
def test_unreadable_file_does_not_prevent_scoring_other_files(run_cli, cached_model, phantom, tmp_path):
    valid = write_dicom(build_mammogram(phantom.volume[2]), tmp_path / "good.dcm")
    (tmp_path / "bad.png").write_text("This is no image.")
    result = run_cli("quality", "bad.png", valid)
    note, error_message = result.stderr.splitlines()
    assert "mammogram" in note
    assert (
        result.exit_status,
        cached_model.card.get_quality_note("mammogram") in note,
        "bad.png" in error_message,
    ) == (1, True, True)
    assert [(row["file"], row["problem"]) for row in result.rows] == [(str(valid), "")]


@pytest.mark.network
@pytest.mark.slow
def test_missing_slice_is_a_warning(run_cli, cached_model, phantom, write_boxes, tmp_path):
    paths = write_series(build_slice_series(phantom.volume), tmp_path / "series")
    paths[3].unlink()
    (note,) = tomolens.read_stack(paths[0]).info.notes
    for arguments in [
        ("classify", "--boxes", write_boxes(("series", phantom.smooth), ("series", phantom.spiculated))),
        ("quality", "series"),
        ("distort", "series", "--kind", "blur", "--level", 3, "--out", "blurred.png"),
    ]:
        result = run_cli(*arguments)
        assert (result.exit_status, result.stderr.count(note)) == (0, 1)


@pytest.mark.parametrize("kind", UNSCORABLE_ATTRIBUTES)
@pytest.mark.network
@pytest.mark.slow
def test_unscorable_image_is_rejected(run_cli, cached_model, phantom, write_boxes, tmp_path, kind):
    image = write_dicom(
        build_mammogram(phantom.volume[2], **UNSCORABLE_ATTRIBUTES[kind]), tmp_path / "image.dcm"
    )
    lesion = replace(phantom.smooth, slice=0)
    with pytest.raises(LesionError) as raised:
        cached_model.classify(tomolens.read_stack(image), lesion)
    for arguments in [("classify", "--boxes", write_boxes((image, lesion))), ("quality", image)]:
        refused, allowed = run_cli(*arguments), run_cli(*arguments, "--for-processing")
        assert str(raised.value) in refused.error_message
        assert [(row["quality"], row["problem"]) for row in refused.rows] == [("", str(raised.value))]
        assert (allowed.exit_status == 0) == bool(allowed.rows[0]["quality"]) == (kind == "FOR PROCESSING")


@pytest.mark.network
@pytest.mark.slow
def test_padding_frame_has_no_score(run_cli, cached_model, phantom, write_boxes, tmp_path):
    def write_padded_volume(name, frames):
        dataset = build_tomosynthesis(np.array(frames))
        dataset.add_new("PixelPaddingValue", "US", 1000)
        return write_dicom(dataset, tmp_path / name)

    padding = np.full_like(phantom.volume[0], 1000)
    image = write_padded_volume("partly.dcm", [padding, phantom.volume[2]])
    result = run_cli("quality", image)
    assert result.exit_status == 0
    assert [(bool(row["quality"]), "no tissue" in row["problem"]) for row in result.rows] == [
        (False, True),
        (True, False),
    ]
    with pytest.raises(NoTissueError) as raised:
        cached_model.classify(tomolens.read_stack(image), replace(phantom.smooth, slice=0))
    assert (
        str(raised.value)
        in run_cli(
            "classify", "--boxes", write_boxes((image, replace(phantom.smooth, slice=0)))
        ).error_message
    )
    assert (
        "no tissue" in run_cli("quality", write_padded_volume("wholly.dcm", [padding, padding])).error_message
    )


@pytest.mark.parametrize("error", MEMORY_ERRORS, ids=["python", "torch"])
@pytest.mark.network
@pytest.mark.slow
def test_out_of_memory_fails_only_the_current_row(
    run_cli, cached_model, phantom, write_boxes, tmp_path, monkeypatch, error
):
    image = write_dicom(build_tomosynthesis(phantom.volume[1:3]), tmp_path / "two.dcm")
    boxes = write_boxes(*((image, replace(phantom.smooth, slice=index)) for index in (0, 1)))
    for method, arguments in [("classify", ("--boxes", boxes)), ("quality", (image,))]:
        with monkeypatch.context() as patch:
            patch.setattr(cached_model, method, fail_first_call(getattr(cached_model, method), error))
            result = run_cli(method, *arguments)
        assert format_error(MemoryError()) in result.error_message
        assert [bool(row["quality"]) for row in result.rows] == [False, True]


@pytest.mark.parametrize("error", MEMORY_ERRORS, ids=["python", "torch"])
def test_out_of_memory_while_loading_the_model_is_reported(run_cli, volume_path, monkeypatch, error):
    monkeypatch.setattr("tomolens.models.loading.load_model", fail_first_call(None, error))
    assert format_error(MemoryError()) in run_cli("quality", volume_path).error_message


@pytest.mark.parametrize("command", ["classify", "quality", "demo", "view"])
def test_missing_model_is_reported(run_cli, phantom, volume_path, write_boxes, command):
    extra_arguments = {
        "classify": ("--boxes", write_boxes((volume_path, phantom.smooth))),
        "quality": (volume_path,),
    }
    assert (
        "nowhere" in run_cli(command, *extra_arguments.get(command, ()), "--model", "nowhere").error_message
    )


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_text"),
    [
        ("weights.safetensors", lambda content: content[:-100], "copy"),
        ("weights.safetensors", None, "copy"),
        ("model.json", lambda content: content[:100], "model.json"),
        ("model.json", lambda _: b"[]", "copy"),
        ("model.json", lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(), "copy"),
    ],
)
@pytest.mark.slow
def test_corrupt_model_keeps_previous_output(
    run_cli, phantom, volume_path, write_boxes, tmp_path, name, corrupt, expected_text
):
    file = shutil.copytree(resolve_model_directory(), tmp_path / "copy") / name
    file.write_bytes(corrupt(file.read_bytes())) if corrupt else file.unlink()
    previous_output = write_table(tmp_path / "scores.csv", "earlier")

    result = run_cli(
        "classify",
        "--boxes",
        write_boxes((volume_path, phantom.smooth)),
        "--model",
        "copy",
        "--out",
        previous_output,
    )

    with pytest.raises(ModelError) as raised:
        tomolens.load_model(file.parent)
    assert result.error_message == f"tomolens: {raised.value}"
    assert expected_text in result.error_message
    assert previous_output.read_text() == "earlier\n"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_first_download_without_network_is_reported(volume_path, tmp_path):
    script = "import runpy, time; time.sleep = lambda seconds: None; runpy.run_module('tomolens')"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with socket.socket() as unused_socket:  # reserves a port without listening
        unused_socket.bind(("127.0.0.1", 0))
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "empty cache"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script, "quality", volume_path]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)

    announcement, message = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    backbone = read_card().quality.backbone
    assert backbone in announcement
    assert backbone in message
    assert "network" in message


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("classify", "--boxes", "absent.csv"), "absent.csv"),
        (("classify", "--boxes", "short.csv"), "y, width, height"),
        (("classify", "--boxes", "short.csv", "--mapping", "short.csv"), "short.csv"),
        (("quality", "absent.dcm"), "absent.dcm"),
        (("quality", "empty"), "empty"),
        (("quality", "volume.dcm", "--device", "abacus"), "abacus"),
        (("info", "short.csv"), "short.csv"),
        (("info", "volume.dcm", "--view", "sideways"), "sideways"),
        (("view", "absent.dcm"), "absent.dcm"),
        (("view", "volume.dcm"), "display"),
    ],
)
@pytest.mark.slow
def test_invalid_argument_is_reported(run_cli, volume_path, tmp_path, arguments, expected_text):
    write_table(tmp_path / "short.csv", "file,x", "volume.dcm,3")
    (tmp_path / "empty").mkdir()
    result = run_cli(*arguments)
    assert expected_text in result.error_message
    assert result.stdout == ""


@pytest.mark.slow
def test_qt_initialization_failure_is_reported(run_cli, volume_path, monkeypatch):
    monkeypatch.setenv("DISPLAY", "unused")
    monkeypatch.setenv("QT_QPA_PLATFORM", "no-such-platform")
    assert "Qt" in run_cli("view", volume_path).error_message
