"""Recovery from a kill or a full disk during any write, and escaping of user text in the outputs."""

import os
import shutil
from contextlib import contextmanager
from html.parser import HTMLParser

import pytest

import tomolens
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    HOLD_OUT,
    create_job,
    read_run_metrics,
    read_run_outputs,
    snapshot_directory,
    write_cohort_table,
)
from tomolens.cli.main import main
from tomolens.workflows.evaluation.predictions import read_predictions
from tomolens.workflows.training.readiness import check
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

USER_TEXTS = [
    '=cmd|"/c calc"!A1',
    "<img src=x onerror='a'>",
    'a, "b"\nc',
    "乳房 Иванова",
    "{{ 7 * 7 }} $\\x$",
    "007",
]


@contextmanager
def limit_file_size(size_bytes):
    """Simulate a full disk: a write fails if it extends a file beyond `size_bytes`."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_kill_at_any_save_step_resumes_to_same_result(rows, tmp_path, monkeypatch):
    job, snapshots = create_job(rows, tmp_path / "run", CISTM_ONLY | HOLD_OUT), []
    train(create_job(rows, job.out, CISTM_ONLY | HOLD_OUT | {"seed": 1}))
    identities = {tomolens.load_model(job.out).identity}

    def wrap_with_snapshot(function):
        def snapshot_and_call(*arguments, **options):
            if (files := snapshot_directory(job.out)) not in snapshots:
                snapshots.append(files)
            return function(*arguments, **options)

        return snapshot_and_call

    with monkeypatch.context() as patched:
        for name in ("fsync", "replace", "rename", "unlink", "rmdir"):
            patched.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        train(job, overwrite=True)
    uninterrupted = read_run_outputs(job.out)
    identities.add(tomolens.load_model(job.out).identity)

    assert len(snapshots) > 10
    for files in snapshots:
        shutil.rmtree(job.out)
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if (job.out / "model").exists():
            assert tomolens.load_model(job.out).identity in identities
        train(job, overwrite=True)
        assert read_run_outputs(job.out) == uninterrupted
        assert not [path.name for path in job.out.glob(".*") if path.name != ".lock"]


def test_disk_full_at_any_size_is_reported_and_resumable(rows, tmp_path, capsys):
    changes = END_TO_END | HOLD_OUT | {"with_cistm": False}
    uninterrupted, job = (
        create_job(rows, tmp_path / name / "run", changes) for name in ("uninterrupted", "limited")
    )
    train(uninterrupted)
    job.save(tmp_path / "job.json")
    failure_count = 0
    for size_bytes in (500 * 4**power for power in range(12)):
        with limit_file_size(size_bytes):
            status = main(["train", "--settings", str(tmp_path / "job.json"), "--out", str(job.out)])
        if not status:
            break
        failure_count += 1
        assert "File too large" in capsys.readouterr().err.splitlines()[-1]
    assert failure_count > 3
    assert read_run_outputs(job.out) == read_run_outputs(uninterrupted.out)
    assert check(job).state == "finished"


def test_evaluation_on_full_disk_keeps_previous_report_and_scores(
    finished_run, unseen_patient_rows, tmp_path, capsys
):
    table, output_directory = (
        write_cohort_table(unseen_patient_rows[:6], tmp_path / "boxes.csv"),
        tmp_path / "report",
    )
    arguments = [
        "evaluate",
        "--boxes",
        str(table),
        "--model",
        str(finished_run),
        "--out",
        str(output_directory),
        "--float32",
    ]
    assert main(arguments) == 0
    assert "bfloat16" not in read_run_metrics(output_directory)["about"]["Device"]
    before = snapshot_directory(output_directory)
    write_cohort_table(unseen_patient_rows[:8], table)
    with limit_file_size(8000):  # enough for the predictions, but not for the metrics
        assert main(arguments) == 1
    assert snapshot_directory(output_directory) == before
    capsys.readouterr()
    assert main(arguments) == 0
    assert "8 of 8" in capsys.readouterr().err


def test_user_text_is_escaped_in_predictions_and_report(rows, tmp_path):
    ids, sites = [f"{text}{index}" for index, text in enumerate(USER_TEXTS * 4)], sorted(USER_TEXTS * 4)
    changes = CISTM_ONLY | {"name": USER_TEXTS[1], "validation.by": [USER_TEXTS[1]]}
    train(
        create_job(
            rows.assign(patient_id=ids, **{USER_TEXTS[1]: sites}),
            output_directory := tmp_path / "run",
            changes,
        )
    )

    predictions = read_predictions(output_directory)
    assert (list(predictions["patient_id"]), list(predictions[USER_TEXTS[1]])) == (ids, sites)
    written = (output_directory / "predictions.csv").read_text("utf-8")
    assert written.count("'=cmd") == written.count("=cmd") == 8
    page, text_nodes, attributes = HTMLParser(), [], set()
    page.handle_data = text_nodes.append
    page.handle_starttag = lambda _, pairs: attributes.update(dict(pairs))
    page.feed((output_directory / "report.html").read_text("utf-8"))
    assert "onerror" not in attributes
    assert all(text in "".join(text_nodes) for text in USER_TEXTS)
