"""Stopping, killing and resuming a run, and which files a run may replace."""

import subprocess
import sys

import pytest

import tomolens
from support.cohort import (
    CISTM_ONLY,
    END_TO_END,
    HOLD_OUT,
    TEST_BACKBONE,
    TUNED,
    create_job,
    read_run_outputs,
    snapshot_directory,
)
from tomolens.core.errors import Cancelled, TrainingError
from tomolens.workflows.training.events import EpochEvent, ProgressEvent
from tomolens.workflows.training.readiness import check
from tomolens.workflows.training.run import train

pytestmark = pytest.mark.slow

# The settings, and the fold after whose second epoch the run is interrupted.
SCENARIOS = {
    "frozen": ({}, "fold 2"),
    "end to end": (END_TO_END | HOLD_OUT | {"with_cistm": False}, "hold-out"),
    "tuned": (TUNED | HOLD_OUT | {"with_cistm": False}, "fine-tuning"),
}
# The runs share one process, each in a thread that blocks at its epoch, so that torch is imported once.
BLOCKED_RUNS_SCRIPT = """
import sys, threading
from tomolens.workflows.training.events import EpochEvent
from tomolens.workflows.training.job import read_job
from tomolens.workflows.training.run import train

network, *jobs = sys.argv[1:]
for path, fold_label in zip(jobs[::2], jobs[1::2]):
    reached = threading.Event()

    def block_at_epoch(event, fold_label=fold_label, reached=reached):
        target = (network, fold_label, 2)
        if isinstance(event, EpochEvent) and (event.network_label, event.fold_label, event.epoch) == target:
            reached.set()
            threading.Event().wait()

    options = {"on_event": block_at_epoch}
    threading.Thread(target=train, args=(read_job(path),), kwargs=options, daemon=True).start()
    assert reached.wait(200)
print("blocked", flush=True)
sys.stdin.read()
"""


def create_scenario_job(directory, cohort_rows, scenario):
    return create_job(cohort_rows[:24], directory / scenario / "run", SCENARIOS[scenario][0])


def cancel_run(job, should_cancel, **options):
    def handle_event(event):
        if should_cancel(event):
            raise Cancelled

    with pytest.raises(Cancelled):
        train(job, on_event=handle_event, **options)


def match_stage(name):
    return lambda event: isinstance(event, ProgressEvent) and event.stage.startswith(name)


@pytest.fixture(scope="module")
def killed_runs(cohort_rows, tmp_path_factory):
    directory, arguments = tmp_path_factory.mktemp("killed"), []
    for scenario, (_, fold_label) in SCENARIOS.items():
        create_scenario_job(directory, cohort_rows, scenario).save(directory / f"{scenario}.json")
        arguments += [directory / f"{scenario}.json", fold_label]
    command = [sys.executable, "-c", BLOCKED_RUNS_SCRIPT, TEST_BACKBONE, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "blocked\n"
            with pytest.raises(TrainingError, match="locked"):
                train(create_scenario_job(directory, cohort_rows, "frozen"))
        finally:
            child.kill()
    return directory


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_stopped_and_killed_runs_resume_to_uninterrupted_result(
    cohort_rows, killed_runs, tmp_path_factory, scenario
):
    uninterrupted, stopped = (
        create_scenario_job(tmp_path_factory.mktemp(name), cohort_rows, scenario)
        for name in ("uninterrupted", "stopped")
    )
    all_events, last_epoch = [], (TEST_BACKBONE, SCENARIOS[scenario][1], 2)
    train(uninterrupted, on_event=all_events.append)
    cancel_run(
        stopped,
        lambda event: (
            isinstance(event, EpochEvent)
            and (event.network_label, event.fold_label, event.epoch) == last_epoch
        ),
    )
    for job in (stopped, create_scenario_job(killed_runs, cohort_rows, scenario)):
        assert check(job).state == "resumable"
        assert not (job.out / "model").exists()
        events = []
        train(job, on_event=events.append)
        assert read_run_outputs(job.out) == read_run_outputs(uninterrupted.out)
        assert check(job).state == "finished"
        trains_tomoqa = any(
            isinstance(event, EpochEvent) and event.network_label == "TomoQA" for event in events
        )
        assert trains_tomoqa == (scenario == "tuned")  # only fine-tuning precedes TomoQA
        is_member_event = match_stage(
            f"Fine-tuning {TEST_BACKBONE}" if scenario == "tuned" else TEST_BACKBONE
        )
        assert sum(map(is_member_event, events)) < sum(map(is_member_event, all_events))


def test_model_is_replaced_only_with_overwrite_and_atomically(rows, tmp_path):
    output_directory = tmp_path / "run"
    first, second = (
        create_job(rows, output_directory, CISTM_ONLY | HOLD_OUT | {"seed": seed}) for seed in (0, 1)
    )
    train(first)
    before, identity = snapshot_directory(output_directory), tomolens.load_model(output_directory).identity
    for job in (first, second):
        with pytest.raises(TrainingError, match="--overwrite"):
            train(job)
    assert snapshot_directory(output_directory) == before
    cancel_run(second, match_stage("Writing the report"), overwrite=True)
    assert tomolens.load_model(output_directory).identity == identity
    train(second)
    assert tomolens.load_model(output_directory).identity != identity


def test_unfinished_run_rejects_other_data_or_settings_and_is_kept(rows, tmp_path):
    output_directory, changes = tmp_path / "run", CISTM_ONLY | HOLD_OUT
    cancel_run(create_job(rows, output_directory, changes), match_stage("Writing the report"))
    before = snapshot_directory(output_directory)
    for table, extra_changes in ((rows, {"cistm.C": 2}), (rows.assign(x=rows["x"] + 1), {}), (rows[1:], {})):
        with pytest.raises(TrainingError, match="--overwrite"):
            train(create_job(table, output_directory, changes | extra_changes))
    assert snapshot_directory(output_directory) == before
    assert check(create_job(rows, output_directory, changes | {"name": "renamed"})).state == "resumable"


@pytest.mark.parametrize("name", ["model/notes.txt", "settings.json"])
def test_user_files_are_not_replaced_even_with_overwrite(rows, tmp_path, name):
    user_path = tmp_path / "run" / name
    user_path.parent.mkdir(parents=True)
    user_path.write_text('{"theme": "dark"}')
    with pytest.raises(TrainingError, match=name.split("/")[0]):
        train(create_job(rows, tmp_path / "run", CISTM_ONLY), overwrite=True)
    assert snapshot_directory(tmp_path / "run") == {user_path: b'{"theme": "dark"}'}


def test_checkpoint_names_are_those_of_released_runs(finished_run, unseen_patient_rows, tmp_path):
    comparisons = {"validation.without_quality": True, "validation.kstm": True}
    job = create_job(unseen_patient_rows, tmp_path / "run", TUNED | HOLD_OUT | comparisons)
    cancel_run(job, match_stage("Writing the report"))
    per_fold = ["TomoQA", "test_resnet", "test_resnet_without_TomoQA", "CISTM", "KSTM1", "KSTM2", "KSTM3"]
    assert {path.stem for path in job.out.glob("checkpoints/*/*")} == {
        "Tuning_test_resnet",
        "Reading_patches_for_TomoQA",
        "Reading_crops_with_test_resnet",
        *(f"{name}_hold-out" for name in per_fold),
    }
    job = create_job(unseen_patient_rows, tmp_path / "reuse", HOLD_OUT | {"quality_from": str(finished_run)})
    cancel_run(job, match_stage("Extracting features"))
    assert [path.stem for path in job.out.glob("checkpoints/*/*")] == ["Scoring_the_slices_quality"]
