"""`classify`, `quality` and `evaluate` resume after an interruption, and reuse no stale result."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from PIL import Image, ImageOps

from support.cohort import CISTM_ONLY, train_and_read_predictions, write_cohort_table
from tomolens.cli.main import main
from tomolens.io.dicom.source import DicomSource
from tomolens.models.model import Model

pytestmark = pytest.mark.slow

KILL_AT_FIFTH_CALL_SCRIPT = """
import itertools, sys
import psutil
from tomolens.cli.main import main
from tomolens.models.model import Model

classify, calls = Model.classify, itertools.count()
Model.classify = lambda *a, **k: psutil.Process().kill() if next(calls) == 4 else classify(*a, **k)
main(sys.argv[1:])
"""


class CommandRunner:
    """Runs a command with the tiny model. It counts inference calls, and can interrupt one of them."""

    def __init__(self, model, monkeypatch):
        self.model, self.calls, self.stop_at = model, 0, None
        for name in ("classify", "quality"):
            monkeypatch.setattr(Model, name, self._wrap_method(getattr(Model, name)))

    def __call__(self, *arguments, stop_at=None):
        self.calls, self.stop_at = 0, stop_at
        return main([arguments[0], "--model", str(self.model), *map(str, arguments[1:])])

    def _wrap_method(self, method):
        def count_call(*arguments, **options):
            if self.calls == self.stop_at:
                raise KeyboardInterrupt
            self.calls += 1
            return method(*arguments, **options)

        return count_call


@pytest.fixture
def run_command(finished_run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return CommandRunner(finished_run, monkeypatch)


@pytest.fixture
def mutable_rows(unseen_patient_rows, tmp_path):
    """Eight rows on images that a test may modify."""
    return unseen_patient_rows[:8].assign(
        file=[str(shutil.copy(path, tmp_path)) for path in unseen_patient_rows["file"][:8]]
    )


def read_all_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("command", "output_name", "result"),
    [("classify", "a.csv", "a.csv"), ("quality", "a.csv", "a.csv"), ("evaluate", "a", "a/predictions.csv")],
)
def test_interrupted_command_scores_only_remaining_rows(
    run_command, mutable_rows, tmp_path, private_home, capsys, command, output_name, result
):
    inputs = (
        mutable_rows["file"]
        if command == "quality"
        else ("--boxes", write_cohort_table(mutable_rows, tmp_path / "boxes.csv"))
    )
    arguments = (command, *inputs, "--out", output_name)
    assert run_command(*arguments) == 0
    uninterrupted = (tmp_path / result).read_bytes()
    (tmp_path / result).write_bytes(b"earlier")

    assert run_command(*arguments, stop_at=5) == 130
    assert "same command" in capsys.readouterr().err
    assert (tmp_path / result).read_bytes() == b"earlier"
    assert 0 < len(cache_content := read_all_bytes(private_home)) < 5 * 1000
    assert not any(text in cache_content for text in (b"Subject", b"picture"))

    assert (run_command(*arguments), run_command.calls) == (0, 3)
    assert (tmp_path / result).read_bytes() == uninterrupted
    assert not read_all_bytes(private_home)


def test_kill_loses_only_truncated_entry_and_leaves_no_temporary_file(
    run_command, finished_run, mutable_rows, tmp_path, private_home
):
    arguments = [
        "classify",
        "--boxes",
        write_cohort_table(mutable_rows, tmp_path / "boxes.csv"),
        "--out",
        "out/scores.csv",
    ]
    assert subprocess.run(
        [sys.executable, "-c", KILL_AT_FIFTH_CALL_SCRIPT, *arguments, "--model", finished_run]
    ).returncode
    assert not list((tmp_path / "out").iterdir())
    (cache_path,) = private_home.glob("batches/*")
    cache_path.write_bytes(cache_path.read_bytes()[:-20])

    assert run_command(*arguments, stop_at=2) == 130
    assert (run_command(*arguments), run_command.calls) == (0, 3)
    resumed = (tmp_path / "out/scores.csv").read_bytes()
    assert (run_command(*arguments), run_command.calls) == (0, 8)
    assert (tmp_path / "out/scores.csv").read_bytes() == resumed


@pytest.mark.parametrize(
    ("change", "reused_count"),
    [("box", 4), ("image", 4), ("type", 4), ("order", 5), ("aggregate", 0), ("precision", 0), ("model", 0)],
)
def test_changed_input_invalidates_cached_scores(
    run_command, mutable_rows, rows, tmp_path, change, reused_count
):
    run_command.model = shutil.copytree(run_command.model / "model", tmp_path / "model")
    with Image.open(mutable_rows["file"].iloc[0]) as image:  # uncompressed, so that a change keeps its size
        image.save(first_path := tmp_path / "first.tif")
        modified_image = ImageOps.posterize(image, 4)
    mutable_rows.iloc[0, mutable_rows.columns.get_loc("file")] = str(first_path)
    arguments = [
        "classify",
        "--boxes",
        write_cohort_table(mutable_rows, tmp_path / "boxes.csv"),
        "--out",
        "scores.csv",
    ]
    assert run_command(*arguments, stop_at=5) == 130

    if change == "box":
        mutable_rows.iloc[0, mutable_rows.columns.get_loc("width")] += 1
    elif change == "image":
        before = first_path.stat()
        modified_image.save(first_path)
        os.utime(first_path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert first_path.stat().st_size == before.st_size
        if sys.platform == "win32":  # Windows has no change time that is independent of the mtime
            first_path.touch()
    elif change == "type":
        mutable_rows.iloc[0, mutable_rows.columns.get_loc("image_type")] = "mammogram"
    elif change == "model":
        train_and_read_predictions(rows, tmp_path / "other", CISTM_ONLY | {"name": "first"})
        shutil.copytree(tmp_path / "other/model", run_command.model, dirs_exist_ok=True)
    arguments += {"aggregate": ["--aggregate", "median"], "precision": ["--float32"]}.get(change, [])
    write_cohort_table(mutable_rows[::-1] if change == "order" else mutable_rows, tmp_path / "boxes.csv")

    assert (run_command(*arguments), run_command.calls) == (0, 8 - reused_count)
    resumed = (tmp_path / "scores.csv").read_bytes()
    assert (run_command(*arguments), run_command.calls) == (0, 8)
    assert (tmp_path / "scores.csv").read_bytes() == resumed


def test_unwritable_result_cache_warns_once_and_completes(run_command, mutable_rows, private_home, capsys):
    (private_home / "batches").touch()
    assert (run_command("quality", *mutable_rows["file"]), run_command.calls) == (0, 8)
    assert capsys.readouterr().err.count("resume") == 1


def test_shuffled_table_decodes_each_required_frame_once(run_command, volume_rows, tmp_path, monkeypatch):
    rows, reads, read = volume_rows.drop(columns="link"), Counter(), DicomSource.read_frame
    rows = rows.loc[[*rows.index] * 3].assign(slice=[1, 2, 2] * len(rows)).sample(frac=1, random_state=0)
    monkeypatch.setattr(DicomSource, "read_frame", lambda *frame: reads.update([frame]) or read(*frame))
    assert run_command("classify", "--boxes", write_cohort_table(rows, tmp_path / "boxes.csv")) == 0
    assert (len(reads), set(reads.values())) == (len(rows.drop_duplicates(["file", "slice"])), {1})
