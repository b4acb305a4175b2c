"""The four commands on a real Dask scheduler with two workers."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from support.cluster import LocalDaskCluster
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    TUNED,
    create_job,
    read_run_metrics,
    read_run_outputs,
    write_cohort_table,
)
from tomolens.cli.main import main
from tomolens.core.errors import Cancelled
from tomolens.core.progress import ignore_progress
from tomolens.workflows.classify import classify_rows
from tomolens.workflows.execution.cluster import client
from tomolens.workflows.execution.executors import open_executor
from tomolens.workflows.inference.batch import InferenceOptions, ignore_message, open_resumable_batch
from tomolens.workflows.rows import place_rows
from tomolens.workflows.training.events import EpochEvent, ProgressEvent
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

PROCESS_DIRECTORY = Path("/proc/self/cwd")  # resolves to a different directory in each process
requires_proc = pytest.mark.skipif(not PROCESS_DIRECTORY.exists(), reason="it needs Linux's /proc")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    cluster = LocalDaskCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster.ensure_workers(2)
    events = shared_cluster.client.run_on_scheduler(
        lambda dask_scheduler: repr(dask_scheduler.transition_log)
    )
    messages = shared_cluster.log_path.read_text("utf-8") + events + repr(shared_cluster.client.get_events())
    assert not [text for text in ("Subject-", "picture-", "volume-") if text in messages]


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call_main(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call_main


def test_cluster_scores_and_failures_equal_local(cluster, run_command, finished_run, volume_rows, tmp_path):
    rows = volume_rows[:12].copy()
    rows.loc[3, ["x", "y", "width", "height"]] = [195, 0, 5, 5]
    table = write_cohort_table(pd.concat([rows, rows.assign(y=rows["y"] + 2)]), tmp_path / "boxes.csv")
    for arguments, status in [(("classify", "--boxes", table), 1), (("quality", *rows["file"][:4]), 0)]:
        local = run_command(*arguments, "--model", finished_run)
        assert local[0] == status
        assert "Device: " in local[2]
        assert run_command(*arguments, "--model", finished_run, "--scheduler", cluster.address) == local
    assert all(cluster.client.run(lambda: "tomolens.models.model" in sys.modules).values())


def test_cluster_evaluation_equals_local(
    cluster, run_command, finished_run, rows, unseen_patient_rows, tmp_path
):
    table = write_cohort_table(
        pd.concat([unseen_patient_rows, rows[:1].assign(patient_id="Subject-new")]), tmp_path / "boxes.csv"
    )
    for name, location in [("local", ()), ("remote", ("--scheduler", cluster.address))]:
        assert (
            run_command("evaluate", "--boxes", table, "--model", finished_run, "--out", name, *location)[0]
            == 0
        )
    assert (tmp_path / "remote/predictions.csv").read_bytes() == (
        tmp_path / "local/predictions.csv"
    ).read_bytes()
    assert read_run_metrics(tmp_path / "remote") == read_run_metrics(tmp_path / "local")
    assert read_run_metrics(tmp_path / "remote")["lesions"] == len(unseen_patient_rows)


def test_cluster_training_equals_local(cluster, run_command, finished_run, cohort_rows, tmp_path):
    changes = TUNED | {"quality_from": os.path.relpath(finished_run)}
    jobs = [
        create_job(cohort_rows[24:56], tmp_path / location / "run", changes)
        for location in ("local", "remote")
    ]
    train(jobs[0])
    jobs[1].save(tmp_path / "job.json")
    arguments = ("train", "--settings", "job.json", "--out", jobs[1].out, "--scheduler", cluster.address)
    assert run_command(*arguments)[0] == 0
    assert read_run_outputs(jobs[1].out) == read_run_outputs(jobs[0].out)


def test_run_stopped_on_cluster_resumes_locally(cluster, rows, tmp_path):
    uninterrupted, job = (
        create_job(rows, tmp_path / location / "run", CISTM_ONLY) for location in ("uninterrupted", "stopped")
    )

    def cancel_after_checkpoint(event):
        if list(job.out.glob("checkpoints/*/C*")):
            raise Cancelled

    with pytest.raises(Cancelled), open_executor(cluster.address) as executor:
        train(job, on_event=cancel_after_checkpoint, executor=executor)
    completed, events = {path.stem for path in job.out.glob("checkpoints/*/C*")}, []
    train(job, on_event=events.append)
    train(uninterrupted)
    assert read_run_outputs(job.out) == read_run_outputs(uninterrupted.out)
    assert not completed & {event.stage.replace(", ", "_").replace(" ", "_") for event in events}


@requires_proc
def test_missing_or_different_image_on_worker_fails_only_its_row(
    cluster, run_command, finished_run, rows, tmp_path
):
    rows = rows[:3].copy()
    for index in (0, 1):
        name = Path(shutil.copy(rows["file"][index], tmp_path)).name
        (link := tmp_path / f"link-{name}").symlink_to(PROCESS_DIRECTORY / name)
        rows.loc[index, "file"] = str(link)
    shutil.copy(rows["file"][2], cluster.directory / "picture-1.png")
    arguments = (
        "classify",
        "--boxes",
        write_cohort_table(rows, tmp_path / "boxes.csv"),
        "--model",
        finished_run,
        "--out",
        "scores.csv",
    )

    assert run_command(*arguments, "--scheduler", cluster.address)[0] == 1
    missing_error, other, no_error = pd.read_csv(tmp_path / "scores.csv")["problem"].fillna("")
    assert missing_error.count("tcp://127.0.0.1:") == 1
    assert "picture-0.png" in missing_error
    assert "picture-1.png" in other
    assert not no_error
    status, _, stderr = run_command(*arguments)
    assert status == 0
    assert "1 of 3" in stderr


@requires_proc
def test_worker_with_different_model_or_run_directory_is_reported(
    cluster, run_command, finished_run, rows, tmp_path
):
    shutil.copytree(finished_run / "model", tmp_path / "model")
    job = create_job(rows, PROCESS_DIRECTORY / "other" / "run", CISTM_ONLY)
    job.save(tmp_path / "job.json")
    remote = ("--scheduler", cluster.address)
    status, _, stderr = run_command("train", "--settings", "job.json", "--out", job.out, *remote)
    assert (status, str(job.out) in stderr) == (1, True)

    job = create_job(rows, cluster.directory / "run", CISTM_ONLY)
    train(job)
    (job.out / "model").rename(cluster.directory / "model")
    status, stdout, stderr = run_command(
        "classify", "--boxes", *job.data.tables, "--model", PROCESS_DIRECTORY / "model", *remote
    )
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert json.loads((finished_run / "model" / "model.json").read_bytes())["name"] in stderr


@pytest.mark.parametrize("worker_version", ["9.9", None])
def test_worker_with_different_or_missing_package_is_reported_and_survives(
    run_command, rows, tmp_path, worker_version
):
    # A worker imports from its working directory before the installed packages.
    (package := tmp_path / "cluster" / "tomolens" / "workflows" / "execution").mkdir(parents=True)
    (package.parents[1] / "__init__.py").touch()
    if worker_version:
        (package / "provenance.py").write_text("get_build_id = lambda: '9.9'")
    with closing(LocalDaskCluster(tmp_path / "cluster")) as other:
        status, stdout, stderr = run_command(
            "quality", rows["file"][0], "--scheduler", other.ensure_workers(1).address
        )
        assert len(other.client.nthreads()) == 1
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert "tcp://127.0.0.1:" in stderr
    assert ("9.9" in stderr) == bool(worker_version)


def test_killed_worker_loses_no_score(cluster, finished_run, cohort_rows, tmp_path):
    rows, killed = place_rows(write_cohort_table(cohort_rows, tmp_path / "boxes.csv")), []

    def compute_scores(scheduler, progress):
        with open_resumable_batch(
            "batch", InferenceOptions(finished_run, scheduler=scheduler), ignore_progress, ignore_message
        ) as batch:
            return [row.finding.score for row in classify_rows(batch, rows, progress=progress)]

    def kill_worker(_, completed, total):
        if completed > 3 and not any(killed):
            killed.append(cluster.kill_busy_worker())

    local = compute_scores(None, ignore_progress)
    assert all(local)
    assert compute_scores(cluster.address, kill_worker) == local
    assert any(killed)


def test_killed_worker_loses_no_training_progress(cluster, rows, tmp_path):
    changes = END_TO_END | {"with_cistm": False, "fusion.epochs": 6}
    uninterrupted, job = (
        create_job(rows, tmp_path / location / "run", changes) for location in ("local", "remote")
    )
    killed, events = [], []

    def kill_worker(event):
        events.append(event)
        if isinstance(event, EpochEvent) and event.network_label != "TomoQA" and not any(killed):
            killed.append(cluster.kill_busy_worker())

    train(uninterrupted)
    with open_executor(cluster.address) as executor:
        train(job, on_event=kill_worker, executor=executor)
    assert any(killed)
    assert read_run_outputs(job.out) == read_run_outputs(uninterrupted.out)
    assert read_run_metrics(job.out)["tomoqa"] == read_run_metrics(uninterrupted.out)["tomoqa"]
    fractions = [event.fraction for event in events if isinstance(event, ProgressEvent)]
    assert fractions == sorted(fractions)


def test_unreachable_or_empty_scheduler_gives_one_error_line(run_command, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "CONNECTION_TIMEOUT_S", 2)
    with closing(LocalDaskCluster(tmp_path)) as empty, socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        causes = {
            f"127.0.0.1:{unlistened_socket.getsockname()[1]}": "127.0.0.1",
            "nonsense://127.0.0.1": "nonsense://",
            "": "empty",
            empty.address: "no workers",
        }
        messages = [run_command("quality", rows["file"][0], "--scheduler", address) for address in causes]
    for (status, _, stderr), cause in zip(messages, causes.values(), strict=True):
        assert (status, stderr.count("\n"), cause in stderr) == (1, 1, True)


def test_missing_dask_rejects_scheduler_option_only(finished_run, rows):
    script = """
import sys
sys.modules["distributed"] = sys.modules["dask"] = None
from tomolens.cli.main import main
assert main([*sys.argv[1:], "--scheduler", ""]) == 1
assert main(sys.argv[1:]) == 0
"""
    arguments = [sys.executable, "-c", script, "quality", rows["file"][0], "--model", finished_run]
    assert "cluster" in subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
