"""`check` and the train command report invalid input before any network is trained."""

import errno
import shutil
from pathlib import Path

import pytest

from support.cohort import (
    CISTM_ONLY,
    HOLD_OUT,
    TEST_BACKBONE,
    create_job,
    read_run_metrics,
    train_and_read_predictions,
)
from tomolens.cli.main import main
from tomolens.core.errors import ModelError
from tomolens.workflows.training.readiness import check

pytestmark = pytest.mark.slow

SPLIT_COLUMN = {"validation.split_column": "split"}
SPLIT_VALUES = ["train"] * 16 + ["test"] * 8


def set_cells(**cells):
    """Return a function that changes the row on line 4 of the table."""
    return lambda rows: rows.assign(
        **{name: rows[name].where(rows.index != 2, cell) for name, cell in cells.items()}
    )


def set_split(names, **cells):
    return lambda rows: set_cells(**cells)(rows.assign(split=names))


def keep_rows(rows):
    return rows


INVALID_INPUTS = {
    "one class": (lambda rows: rows.assign(label="benign"), {}, "benign"),
    "no labels": (lambda rows: rows.drop(columns="label"), {}, "label"),
    "an unknown label": (set_cells(label="suspicious"), {}, "suspicious"),
    "a missing file": (set_cells(file="gone.png"), {}, "gone.png"),
    "a box on background": (set_cells(x=180, y=0, width=16, height=16), {}, "line 4"),
    "no patient": (set_cells(patient_id=""), {}, "patient_id"),
    "too many folds": (keep_rows, {"validation.folds": 13}, "--validation-folds 13"),
    "too few patients": (lambda rows: rows[:8], {}, "minimum is 3"),
    "a hold-out of one": (keep_rows, {"validation.holdout": 0.03}, "test set"),
    "too few to tune": (keep_rows, {"tuning.share": 0.1}, "--tuning-share"),
    "no split column": (keep_rows, SPLIT_COLUMN, "'split'"),
    "no test patient": (set_split("train"), SPLIT_COLUMN, "'split'"),
    "a misspelt split": (set_split(SPLIT_VALUES, split="trian"), SPLIT_COLUMN, "'trian'"),
    "a patient in both sets": (set_split(SPLIT_VALUES, patient_id="Subject-020"), SPLIT_COLUMN, "4 and 22"),
    "an unknown backbone": (keep_rows, {"fusion.backbones": ["no_such_net"]}, "no_such_net"),
    "too small a crop": (keep_rows, {"fusion.backbones": ["inception_v3"]}, "32 px"),
    "no model to start from": (keep_rows, {"start_from": "nowhere"}, "nowhere"),
    "no run to compare with": (keep_rows, {"validation.against": "nowhere.csv"}, "nowhere.csv"),
    "no such device": (keep_rows, {"device": "abacus"}, "abacus"),
}


def run_failing_command(job, capsys):
    """Return the command's stderr, after checking that it started no run."""
    job.save(path := job.data.tables[0].with_suffix(".json"))
    assert main(["train", "--settings", str(path), "--out", str(job.out)]) == 1
    assert not job.out.exists()
    output = capsys.readouterr()
    assert not output.out
    return output.err


@pytest.mark.parametrize(
    ("modify_rows", "changes", "expected_value"), INVALID_INPUTS.values(), ids=INVALID_INPUTS
)
def test_invalid_input_is_reported_before_training(
    rows, tmp_path, capsys, modify_rows, changes, expected_value
):
    job = create_job(modify_rows(rows), tmp_path / "run", changes)
    assert expected_value in run_failing_command(job, capsys).lower()
    readiness = check(job)
    assert readiness.errors
    assert expected_value in " ".join([*readiness.errors, *readiness.bad_rows]).lower()


def test_full_disk_is_reported_before_training(rows, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    job = create_job(rows, tmp_path / "run")
    assert "1 MB" in run_failing_command(job, capsys)
    assert "1 MB" in check(job).errors[0]


def test_disk_full_during_training_keeps_checkpoints(rows, tmp_path, capsys, monkeypatch):
    job, write_bytes = create_job(rows, tmp_path / "run", CISTM_ONLY), Path.write_bytes
    job.save(tmp_path / "job.json")
    command = ["train", "--settings", str(tmp_path / "job.json"), "--out", str(job.out)]

    def fail_at_second_fold(path, content):
        if "fold_2" in path.name:
            write_bytes(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", fail_at_second_fold)
        assert main(command) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert [path.name for path in job.out.glob("checkpoints/*/*")] == ["CISTM_fold_1.safetensors"]
    assert main(command) == 0


def test_skipped_rows_are_listed_in_report(rows, tmp_path):
    (tmp_path / "cut.png").write_bytes(Path(rows["file"][1]).read_bytes()[:2000])
    rows.loc[:1, "file"] = ["gone.png", "cut.png"]
    train_and_read_predictions(rows, tmp_path / "run", CISTM_ONLY, skip_bad_rows=True)
    metrics = read_run_metrics(tmp_path / "run")
    assert metrics["lesions"] == 22
    assert all(name in " ".join(metrics["warnings"]) for name in ("gone.png", "cut.png"))


@pytest.mark.parametrize(
    ("backbone", "expected_value"),
    [("alexnet", "alexnet"), ("ghostnet", "ghostnet_100.in1k"), ("resnet18.nope", "nope")],
)
def test_unavailable_weights_are_reported_without_random_fallback(
    rows, tmp_path, capsys, backbone, expected_value
):
    job = create_job(rows, tmp_path / "run", {"random_start": False, "fusion.backbones": [backbone]})
    stderr = run_failing_command(job, capsys)
    assert expected_value in stderr
    assert "weights" in stderr


def test_corrupt_pretrained_weights_error_names_file(rows, tmp_path, hub):
    hub.weights_path.write_bytes(b"truncated")
    with pytest.raises(ModelError, match=f"{TEST_BACKBONE}.*model.safetensors"):
        train_and_read_predictions(rows, tmp_path / "run", HOLD_OUT | {"random_start": False})
