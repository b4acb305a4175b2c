"""Choosing the detection task."""

import pandas as pd
import pytest

from tomolens.workflows.training.job import read_job

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_detection_task_is_checked_with_normal_images(training, table, tmp_path):
    rows = pd.read_csv(table)[:6].drop(columns="label")
    rows["file"] = [table.parent / name for name in rows["file"]]
    rows[:4].to_csv(boxes := tmp_path / "boxes.csv", index=False)
    rows[4:][["file", "patient_id"]].to_csv(normals := tmp_path / "normals.csv", index=False)
    changes = {"detection.backbone": "test_resnet", "detection.crop_px": 48, "validation.folds": 2}
    training.load_job(boxes, tmp_path / "run", changes)
    page = training.setup_page
    assert not page.normal_tables.isVisible()

    training.driver.select_combo_item(page.task, "Find lesions")
    training.type_text(page.normal_tables.line_edit, normals)
    training.driver.trigger_menu_item("File", "Save settings", tmp_path / "saved.json")
    training.click_and_wait("Check")

    job = read_job(tmp_path / "saved.json")
    assert (job.settings.task, job.data.normal_tables) == ("detection", (normals,))
    assert not training.controller.readiness.errors
    assert "4 lesions on 4 images, and 2 normal images" in training.panel_text
