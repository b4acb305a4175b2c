"""Training runs, from Start to the results."""

import json

import pandas as pd
import psutil
import pytest
from qtpy.QtCore import QCoreApplication, QEvent, Qt
from qtpy.QtGui import QDesktopServices
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QMessageBox, QPushButton

import tomolens
from support.training_driver import (
    CISTM_ONLY_SETTINGS,
    PATIENT_COUNT,
    TINY_SETTINGS,
    TrainingPanelDriver,
    write_table_variant,
)
from support.viewer_driver import wait_until
from tomolens.gui.panels.training.panel import TrainingPanel
from tomolens.workflows.evaluation.report import write_evaluation
from tomolens.workflows.training.events import FailedEvent, FinishedEvent, StoppedEvent
from tomolens.workflows.training.run import train

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def get_child_processes():
    return {child for child in psutil.Process().children() if "tomolens" in " ".join(child.cmdline())}


def test_train_stop_resume_and_classify_with_result(training, table, tmp_path, monkeypatch):
    driver, controller, run = training.driver, training.controller, tmp_path / "my-run"
    training.load_job(table, run, TINY_SETTINGS)
    training.click_and_wait("Check")
    assert "24 lesions of 24 patients: 12 benign, 12 malignant." in training.panel_text
    assert "GB of memory" in training.panel_text
    assert training.panel.readiness_page.gallery.count() == PATIENT_COUNT
    assert not run.exists()

    def get_fold_labels():
        return {
            line[0].fold_label
            for name, lines in controller.curves.items()
            if name != "TomoQA"
            for line in lines
        }

    training.click_button("Start")
    training.wait_while_running(lambda: "fold 2" in get_fold_labels())
    assert "left." in training.panel_text
    assert training.panel.run_page.plot.isVisible()
    assert training.panel.run_page.plot.curves[0][-1].validation_loss > 0
    assert 0 < training.panel.run_page.progress_bar.value() < 100
    training.click_and_wait("Stop")
    assert isinstance(controller.final_event, StoppedEvent)
    assert not (run / "model").exists()

    training.click_button("Resume")
    driver.session.loader.open_paths([table.parent / "0.png"])  # the viewer stays usable
    driver.wait_until_idle()
    assert (driver.get_viewport() is not None, controller.is_busy) == (True, True)
    training.wait_until_idle()
    assert isinstance(controller.final_event, FinishedEvent), controller.final_event
    assert "final model" in get_fold_labels()
    assert "fold 1" not in get_fold_labels()
    metrics = json.loads((run / "metrics.json").read_text())
    assert f"AUC {metrics['auc']:.3f}" in training.panel_text

    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened.append(url.toLocalFile()) or True)
    training.click_button("Open the report")
    assert opened == [(run / "report.html").as_posix()]

    training.click_button("Use this model")
    assert training.panel.run_page.gallery.count() == len(metrics["mistakes"]) > 0
    driver.click_list_row(training.panel.run_page.gallery, 0)
    driver.wait_until_idle()
    worst_row = pd.read_csv(table).iloc[metrics["mistakes"][0]["row"]]
    annotation = driver.session.annotations.selected
    assert annotation.stack.info.path.resolve() == table.parent / worst_row["file"]
    assert (annotation.finding.lesion.x, annotation.finding.lesion.y) == pytest.approx(
        (worst_row["x"], worst_row["y"]), abs=0.01
    )
    driver.show_panel("Lesions")
    driver.click_button("Classify all")
    driver.wait_until_idle()
    score = driver.session.annotations.selected.finding.score
    assert score.model.startswith("my-run")
    expected = tomolens.load_model(run).classify(annotation.stack, annotation.finding.lesion)
    assert score.malignancy == pytest.approx(expected.malignancy, abs=1e-4)


def test_model_is_overwritten_only_after_confirmation(training, table, tmp_path):
    training.load_job(table, tmp_path / "run")
    train(training.setup_page.build_job())
    card = tmp_path / "run" / "model" / "model.json"
    first_mtime_ns = card.stat().st_mtime_ns  # training is deterministic, so the content would be equal

    training.click_and_wait("Start")
    assert isinstance(training.dialog, QMessageBox)
    assert "finished model" in training.dialog.text()
    QTest.keyClick(training.dialog, Qt.Key.Key_Return)
    assert (training.dialog, training.controller.is_busy) == (None, False)
    assert card.stat().st_mtime_ns == first_mtime_ns

    training.click_and_wait("Start")
    training.click_and_wait("Overwrite")
    assert isinstance(training.controller.final_event, FinishedEvent), training.panel_text
    assert card.stat().st_mtime_ns > first_mtime_ns


def test_killed_run_resumes_in_another_window(open_window, table, tmp_path):
    training, run = TrainingPanelDriver(open_window()), tmp_path / "run"
    training.load_job(table, run, CISTM_ONLY_SETTINGS | {"validation.repeats": 6})
    other_processes = get_child_processes()
    training.click_button("Start")
    training.wait_while_running(lambda: any(run.glob("checkpoints/*/[!.]*.safetensors")))
    (child,) = get_child_processes() - other_processes
    child.kill()
    training.wait_until_idle()
    assert isinstance(training.controller.final_event, FailedEvent)
    assert training.controller.final_event.message in training.panel_text

    later = TrainingPanelDriver(open_window())
    later.driver.trigger_menu_item("File", "Open a run", run)
    later.click_and_wait("Check")
    assert "will be resumed" in later.panel_text
    later.click_and_wait("Resume")
    assert "AUC" in later.panel_text


def test_run_outlives_its_panel_but_not_its_window(table, tmp_path, open_window):
    training = TrainingPanelDriver(open_window())
    viewer = training.driver.viewer
    training.load_job(table, tmp_path / "run", TINY_SETTINGS | {"fusion.epochs": 1000})
    other_processes = get_child_processes()
    training.click_button("Start")
    training.wait_while_running(lambda: training.controller.is_running)
    (child,) = get_child_processes() - other_processes
    viewer.window.remove_dock_widget(training.panel)
    viewer.window.add_dock_widget(TrainingPanel(viewer), name="Train", tabify=True)
    reopened = TrainingPanelDriver(training.driver)
    assert reopened.controller.is_running
    assert reopened.setup_page.output_directory.path == tmp_path / "run"

    training.driver.window.close()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    wait_until(lambda: not child.is_running(), timeout_s=5)  # a killed worker is reaped asynchronously


def test_evaluation_gallery_reports_missing_image(training, table, tmp_path):
    rows = pd.read_csv(write_table_variant(table, tmp_path, lambda rows: rows))
    rows.loc[1, "file"] = "gone.png"
    write_evaluation(rows.assign(malignancy=0.9), tmp_path / "evaluation")
    training.driver.trigger_menu_item("File", "Open a run", tmp_path / "evaluation")
    training.wait_until_idle()
    assert training.panel.run_page.gallery.count() == 11
    assert "can no longer be read" in training.panel_text
    assert "Use this model" not in [
        button.text() for button in training.panel.findChildren(QPushButton) if button.isVisible()
    ]
