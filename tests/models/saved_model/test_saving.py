"""A save that is killed or fails leaves a complete model."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tomolens.core.errors import ModelError
from tomolens.models.directory import read_card
from tomolens.models.storage import read_weights, save_model

pytestmark = pytest.mark.slow


def read_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def read_saved_value(model_directory):
    return read_weights(model_directory, read_card(model_directory))["part/value"].item()


@pytest.fixture
def save_value(saved_models):
    card = read_card(saved_models)
    return lambda model_directory, value: save_model(
        model_directory, card, {"part": {"value": np.array([value])}}
    )


def test_kill_at_any_system_call_leaves_a_complete_model(save_value, tmp_path):
    run, snapshots = tmp_path / "run", []
    save_value(run / "model", 1)

    def record_snapshot(frame, event, function):
        is_system_call = event == "c_return" and function.__name__ in {"open", "write", "rename", "unlink"}
        if is_system_call and (files := read_files(run)) not in snapshots:
            snapshots.append(files)

    sys.setprofile(record_snapshot)
    try:
        save_value(run / "model", 2)
    finally:
        sys.setprofile(None)
    values = []
    for index, files in enumerate(snapshots):
        snapshot_directory = tmp_path / str(index)
        for name, content in files.items():
            (snapshot_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot_directory / name).write_bytes(content)
        # Between the two renames, the previous model is in the backup directory.
        values.append(
            read_saved_value(
                snapshot_directory
                / ("model" if (snapshot_directory / "model").exists() else ".model.replaced")
            )
        )
        save_value(snapshot_directory / "model", 3)
        assert read_saved_value(snapshot_directory / "model") == 3
        assert [path.name for path in snapshot_directory.iterdir()] == ["model"]
    assert values == sorted(values)
    assert min(values.count(1), values.count(2)) > 1


@pytest.mark.parametrize(
    ("call", "failing_call_number", "code"),
    [
        ("mkdir", 1, errno.EROFS),
        ("fsync", 2, errno.ENOSPC),
        ("rename", 1, errno.EACCES),
        ("rename", 2, errno.EIO),
    ],
)
def test_failed_save_raises_and_keeps_the_previous_model(
    save_value, tmp_path, monkeypatch, call, failing_call_number, code
):
    save_value(model_directory := tmp_path / "run" / "model", 1)
    before, original_function, calls = read_files(model_directory.parent), getattr(os, call), []

    def fail_once(*arguments):
        if call == "mkdir" and Path(arguments[0]).is_dir():
            return original_function(*arguments)  # `exist_ok` ignores any error for an existing directory
        calls.append(arguments)
        if len(calls) == failing_call_number:
            raise OSError(code, os.strerror(code))
        return original_function(*arguments)

    monkeypatch.setattr(os, call, fail_once)
    with pytest.raises(ModelError, match=f"model: {os.strerror(code)}"):
        save_value(model_directory, 2)
    assert read_files(model_directory.parent) == before
