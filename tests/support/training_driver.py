"""Drives the Train panel, and provides small tables and settings for it."""

import pandas as pd
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QDialog, QPushButton

from support.viewer_driver import wait_until
from tomolens.workflows.training.job import Job, TrainingData
from tomolens.workflows.training.settings import TrainingSettings

PATIENT_COUNT = 24
CISTM_ONLY_SETTINGS = {"with_quality": False, "with_fusion": False, "validation.folds": 2}
TINY_SETTINGS = {
    "random_start": True,
    "crop.size_px": 32,
    "quality.backbone": "test_resnet",
    "quality.patches": 2,
    "quality.patch_px": 32,
    "quality.slices": 8,
    "quality.copies": 1,
    "quality.epochs": 3,
    "tuning.share": 0,
    "fusion.backbones": ["test_resnet"],
    "fusion.frozen": False,
    "fusion.epochs": 25,
    "validation.folds": 2,
}


class TrainingPanelDriver:
    def __init__(self, driver):
        self.driver, self.panel = driver, driver.show_panel("Train")
        self.setup_page, self.controller = self.panel.setup_page, self.panel.controller

    @property
    def panel_text(self):
        return self.driver.get_panel_text("Train")

    @property
    def dialog(self):
        self.driver.process_events()
        return next((widget for widget in self.panel.findChildren(QDialog) if widget.isVisible()), None)

    def type_text(self, line_edit, text):
        line_edit.selectAll()
        QTest.keyClick(line_edit, Qt.Key.Key_Delete)
        QTest.keyClicks(line_edit, str(text))

    def click_button(self, text):
        self.driver.process_events()
        buttons = (self.dialog or self.panel).findChildren(QPushButton)
        button = next(widget for widget in buttons if widget.isVisible() and widget.text().startswith(text))
        assert button.isEnabled()
        QTest.mouseClick(button, Qt.MouseButton.LeftButton)

    def click_and_wait(self, text):
        self.click_button(text)
        self.wait_until_idle()

    def select_in_dialog(self, combo, text):
        dialog = self.dialog
        wait_until(lambda: not dialog.is_busy)
        self.driver.select_combo_item(combo, text)
        wait_until(lambda: not dialog.is_busy)

    def show_all_settings(self):
        self.click_button("All settings")
        for page in range(self.dialog.pages.count()):
            self.dialog.pages.setCurrentIndex(page)

    def wait_while_running(self, condition):
        wait_until(lambda: condition() or not self.controller.is_busy)
        assert self.controller.is_running, self.panel_text

    def wait_until_idle(self):
        wait_until(lambda: not self.controller.is_busy)
        self.driver.process_events()

    def load_job(self, table, output_directory, changes=CISTM_ONLY_SETTINGS):
        Job(
            data=TrainingData(tables=[table]),
            settings=TrainingSettings().changed(changes),
            out=output_directory,
        ).save(settings_path := output_directory.with_suffix(".json"))
        self.driver.trigger_menu_item("File", "Load settings", settings_path)


def write_table_variant(table, directory, transform):
    rows = pd.read_csv(table)
    transform(rows.assign(file=[table.parent / name for name in rows["file"]])).to_csv(
        path := directory / "variant.csv", index=False
    )
    return path
