"""Choosing the data and the settings."""

import pandas as pd
import pytest
from qtpy.QtCore import QCoreApplication, QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import QComboBox, QScrollArea

from support.dicom_files import write_duke_download
from support.training_driver import PATIENT_COUNT, TrainingPanelDriver, write_table_variant
from tomolens.workflows.training.job import TrainingData, read_job
from tomolens.workflows.training.settings import PRESETS

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_custom_columns_label_values_and_pathology_sheet(training, table, tmp_path):
    def rename_columns(rows):
        return rows.drop(columns="label").rename(columns={"x": "Left edge", "patient_id": "MRN"})

    labels = pd.read_csv(table)["label"].map({"benign": "fibroadenoma", "malignant": "IDC"}).tolist()
    sheet = pd.DataFrame({"Case": [f"P{n}" for n in (*range(23), 99)], "Histology": ["lost", *labels[1:]]})
    sheet.to_excel(tmp_path / "pathology.xlsx", index=False)
    training.load_job(write_table_variant(table, tmp_path, rename_columns), tmp_path / "run")
    training.click_button("Columns and labels")
    dialog = training.dialog

    training.select_in_dialog(dialog.columns["x"], "Left edge")
    training.select_in_dialog(dialog.columns["patient_id"], "Left edge")
    assert "two fields" in dialog.warnings.toPlainText()
    assert not dialog.ok_button.isEnabled()
    training.select_in_dialog(dialog.columns["patient_id"], "MRN")
    training.type_text(dialog.sheet.line_edit, tmp_path / "pathology.xlsx")
    for box, text in (
        (dialog.pathology_column, "Histology"),
        *zip(dialog.join_keys[0], ("MRN", "Case"), strict=True),
    ):
        training.select_in_dialog(box, text)
    assert "fibroadenoma" in dialog.warnings.toPlainText()
    for value, label_class in {"IDC": "malignant", "fibroadenoma": "benign", "lost": "exclude"}.items():
        training.select_in_dialog(dialog.labels[value], label_class)
    unmatched_lesion, unmatched_result = dialog.warnings.toPlainText().splitlines()
    assert all(value in unmatched_lesion for value in ("25", "variant.csv", "P23"))
    assert all(value in unmatched_result for value in ("25", "pathology.xlsx", "P99"))
    training.click_button("OK")
    training.click_and_wait("Check")
    assert "22 lesions of 22 patients: 12 benign, 10 malignant." in training.panel_text


def test_duke_download_source(training, tmp_path):
    download = write_duke_download(tmp_path / "duke")
    training.driver.select_combo_item(training.setup_page.source, "A Duke download")
    paths = download.paths.rename(tmp_path / "elsewhere.csv")
    for field, path in (("tables", download.boxes), ("images", download.directory), ("paths_table", paths)):
        training.type_text(getattr(training.setup_page, field).line_edit, path)
    training.type_text(training.setup_page.output_directory.line_edit, tmp_path / "run")
    training.click_and_wait("Check")
    assert training.panel.readiness_page.gallery.count() == len(pd.read_csv(download.boxes))
    assert not training.controller.readiness.bad_rows


def test_viewer_lesions_source(open_window, table, tmp_path):
    training = TrainingPanelDriver(open_window())
    training.load_job(tmp_path / "unused.csv", tmp_path / "run")
    training.driver.select_combo_item(training.setup_page.source, "The lesions labelled")
    training.click_and_wait("Check")
    assert "No lesion of the open cases has a pathology" in training.panel_text

    training.driver.session.loader.open_paths([], table)
    training.driver.wait_until_idle()
    training.click_and_wait("Check")
    assert "24 lesions of 24 patients" in training.panel_text
    assert not training.controller.readiness.errors
    assert sorted(file.suffix for file in table.parent.iterdir()) == [".csv"] + [".png"] * PATIENT_COUNT


@pytest.mark.parametrize("preset", PRESETS)
def test_every_setting_has_field_that_keeps_its_value(training, preset):
    training.driver.select_combo_item(training.setup_page.preset, preset)
    training.show_all_settings()
    assert set(pd.json_normalize(PRESETS[preset].model_dump())) < set(training.dialog.fields)
    training.click_button("OK")
    assert training.setup_page.build_job().settings == PRESETS[preset]
    assert training.setup_page.preset.currentText() == preset


def test_changed_settings_are_validated_and_saved(training, table, tmp_path):
    training.type_text(training.setup_page.tables.line_edit, table)
    training.show_all_settings()
    fields = training.dialog.fields
    training.type_text(fields["fusion.learning_rate"].widget.native, "fast")
    training.click_button("OK")
    assert "fusion.learning_rate" in training.dialog.error.text()
    for name, text in {"fusion.learning_rate": "3e-5", "fusion.backbones": "vgg16, resnet18"}.items():
        training.type_text(fields[name].widget.native, text)
    training.driver.select_combo_item(fields["data.image_type"].widget.native, "mammogram")
    training.click_button("OK")
    assert "Custom settings" in training.panel_text

    training.driver.trigger_menu_item("File", "Save settings", tmp_path / "mine.json")
    saved = read_job(tmp_path / "mine.json")
    changes = {"fusion.learning_rate": 3e-5, "fusion.backbones": ["vgg16", "resnet18"]}
    assert saved.settings == PRESETS["quick"].changed(changes)
    assert saved.data == TrainingData(tables=[table], image_type="mammogram")


def test_setup_page_fits_small_screen(training):
    assert (training.driver.window.width(), training.driver.window.height()) == (1366, 768)
    for source in ("A table", "A Duke download"):
        training.driver.select_combo_item(training.setup_page.source, source)
        training.driver.process_events()
        area = training.setup_page.findChild(QScrollArea)
        assert area.widget().size() == area.viewport().size()


def test_pathology_from_same_workbook_and_wheel_changes_no_field(training, table, tmp_path):
    rows = pd.read_csv(table)
    labels = rows["label"].map({"benign": "FA", "malignant": "IDC"}).where(rows.index != 3, "idc")
    boxes = rows.drop(columns="label").assign(file=[str(table.parent / name) for name in rows["file"]])
    with pd.ExcelWriter(workbook := tmp_path / "study.xlsx") as writer:
        boxes.to_excel(writer, sheet_name="Boxes", index=False)
        pd.DataFrame({"Case": rows["patient_id"], "Result": labels}).to_excel(writer, sheet_name="Lab")
    training.load_job(workbook, tmp_path / "run")
    training.click_button("Columns and labels")
    dialog = training.dialog

    training.type_text(dialog.sheet.line_edit, workbook)
    for box, text in (
        (dialog.pathology_column, "Result"),
        *zip(dialog.join_keys[0], ("patient_id", "Case"), strict=True),
    ):
        training.select_in_dialog(box, text)
    assert set(dialog.labels) == {"FA", "IDC"}
    training.select_in_dialog(dialog.labels["FA"], "benign")
    training.select_in_dialog(dialog.labels["IDC"], "malignant")
    boxes = training.panel.findChildren(QComboBox)
    selections = [box.currentText() for box in boxes]
    for box in boxes:
        wheel_arguments = (
            QPoint(0, -120),
            Qt.MouseButton.NoButton,
            Qt.KeyboardModifier.NoModifier,
            Qt.ScrollPhase.NoScrollPhase,
        )
        QCoreApplication.sendEvent(box, QWheelEvent(QPointF(), QPointF(), QPoint(), *wheel_arguments, False))
    assert [box.currentText() for box in boxes] == selections
    training.click_button("OK")
    training.click_and_wait("Check")
    assert "fa as benign (12)" in training.panel_text
    assert "idc as malignant (12)" in training.panel_text
