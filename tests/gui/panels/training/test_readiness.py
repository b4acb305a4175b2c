"""The readiness check that precedes a run."""

import subprocess
import sys

import pytest

from support.training_driver import CISTM_ONLY_SETTINGS, TINY_SETTINGS, write_table_variant
from support.viewer_driver import wait_until
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.settings import TrainingSettings

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_bad_rows_and_missing_patient_ids_need_confirmation(training, table, tmp_path):
    def corrupt_rows(rows):
        rows.loc[0, "file"] = "<b>gone</b>.png"
        return rows.drop(columns="patient_id")

    training.load_job(write_table_variant(table, tmp_path, corrupt_rows), tmp_path / "run")
    training.click_and_wait("Start")
    assert "<b>gone</b>.png" in training.panel.readiness_page.bad_rows.toPlainText().replace("\\", "/")
    assert training.controller.readiness.needs_patient_ids
    assert not (tmp_path / "run").exists()

    training.click_and_wait("Skip these rows")
    training.click_and_wait("Each image is of another patient")
    assert "23 lesions of 23 patients" in training.panel_text
    assert not training.controller.readiness.errors

    training.type_text(training.setup_page.tables.line_edit, table)
    data = training.setup_page.build_job().data
    assert (data.skip_bad_rows, data.patient_per_file) == (False, False)


def test_blocking_errors_are_reported(training, table, tmp_path):
    training.click_and_wait("Start")
    assert "Choose a table" in training.panel_text
    training.type_text(training.setup_page.tables.line_edit, tmp_path / "missing.csv")
    training.click_and_wait("Start")
    assert "Choose a folder" in training.panel_text
    training.type_text(training.setup_page.output_directory.line_edit, tmp_path / "run")
    training.click_and_wait("Start")
    assert "missing.csv" in training.panel_text
    training.type_text(
        training.setup_page.tables.line_edit,
        write_table_variant(table, tmp_path, lambda rows: rows.assign(label="benign")),
    )
    training.click_and_wait("Start")
    assert "benign" in training.panel.readiness_page.errors.text()
    training.load_job(table, tmp_path / "run", CISTM_ONLY_SETTINGS | {"validation.folds": 20})
    training.click_and_wait("Start")
    assert "20" in training.panel.readiness_page.errors.text()
    training.setup_page.components["with_cistm"].click()
    training.click_and_wait("Start")
    assert "cistm" in training.panel.status.message.text().lower()
    training.driver.trigger_menu_item("File", "Load settings", table)
    assert "lesions.csv" in training.panel.status.message.text()
    assert not (tmp_path / "run").exists()


def test_stop_terminates_check_process(training, table, tmp_path, monkeypatch):
    workers = []
    monkeypatch.setattr(
        "tomolens.gui.panels.training.controller.WorkerProcess",
        lambda: workers.append(WorkerProcess()) or workers[0],
    )
    training.load_job(table, tmp_path / "run")
    training.click_button("Check")
    wait_until(lambda: workers)
    training.click_and_wait("Stop")
    wait_until(lambda: not workers[0].is_alive)
    assert (training.controller.readiness, training.driver.session.status.message) == (None, "")


CHECK_SCRIPT = """
import pathlib, sys, time
from qtpy.QtWidgets import QApplication
import tomolens

viewer = tomolens.view()
panel = viewer.window.dock_widgets["Train"]
print({"torch", "sklearn"} & set(sys.modules))
panel.open_run(pathlib.Path(sys.argv[1]))
panel.controller.check_readiness(panel.setup_page.build_job(), False, start_if_ready=False)
while panel.controller.is_busy:
    QApplication.processEvents()
    time.sleep(0.01)
print(panel.controller.readiness.errors, panel.controller.readiness.seconds > 0, "torch" in sys.modules)
viewer.close()
"""


def test_check_imports_no_torch_into_viewer(table, tmp_path):
    job = Job(
        data=TrainingData(tables=[table]), settings=TrainingSettings().changed(TINY_SETTINGS), out=tmp_path
    )
    job.save(tmp_path / "settings.json")
    output = subprocess.check_output([sys.executable, "-c", CHECK_SCRIPT, tmp_path], text=True)
    assert output.splitlines() == ["set()", "[] True False"]
