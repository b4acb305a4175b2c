"""Undo history, saved scores, exports and messages across imports, restarts and failures."""

import pydicom
import pytest

from support.dicom_files import write_four_view_study
from support.viewer_driver import CTRL, SHIFT, read_csv_rows, wait_until
from tomolens.core.lesion import Lesion
from tomolens.gui.controllers import models
from tomolens.io.error_log import get_log_path
from tomolens.workflows.reading.worklist import is_case_done

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_import_across_cases_is_undone_and_keeps_earlier_history(open_window, fake_model, tmp_path):
    volumes = [write_four_view_study(tmp_path / str(index), patient=index)["lcc"] for index in range(2)]
    driver = open_window([volume.path for volume in volumes])
    store = driver.session.store
    drawn = driver.draw_box(volumes[0].phantom.smooth)
    rows = "".join(f"{volume.path},1,20,100,30,30\n" for volume in volumes)
    (tmp_path / "boxes.csv").write_text("file,slice,x,y,width,height\n" + rows)
    driver.drop_files(tmp_path / "boxes.csv")
    assert len(store.get_findings()) == 3
    assert driver.get_button("Undo").isEnabled()
    driver.press_key("Z", CTRL)
    assert store.get_findings() == [drawn]
    driver.press_key("Z", CTRL)
    assert store.get_findings() == []
    for _ in range(2):
        driver.press_key("Z", CTRL | SHIFT)
    assert len(store.get_findings()) == 3


def test_saved_scores_are_shown_before_the_model_loads(open_window, single_view_driver, study, monkeypatch):
    single_view_driver.draw_box(study["lcc"].phantom.smooth)
    single_view_driver.press_key("C")
    single_view_driver.wait_until_idle()
    score = single_view_driver.findings[0].score
    single_view_driver.viewer.close()
    monkeypatch.setattr(models.ModelController, "load_model", lambda *_, **__: None)
    driver = open_window(study["lcc"].path)
    assert driver.session.models.model is None
    assert score is not None
    assert driver.findings[0].score == score
    driver.session.models.set_model("other")
    assert driver.findings[0].score is None


def test_export_waits_for_scores_and_counts_missing_ones(single_view_driver, fake_model, study, tmp_path):
    driver, phantom, import_export = (
        single_view_driver,
        study["lcc"].phantom,
        single_view_driver.session.import_export,
    )
    driver.draw_box(phantom.smooth)
    fake_model.release_event.clear()
    driver.press_key("C")
    driver.draw_box(phantom.spiculated)
    import_export.export_file("table", lambda _: tmp_path / "case.csv")
    import_export.export_file("all_cases_table", lambda _: tmp_path / "all.csv")
    wait_until(lambda: not driver.session.file_pool.is_busy)
    assert not list(tmp_path.glob("*.csv"))
    fake_model.release_event.set()
    driver.wait_until_idle()
    for name in ("case.csv", "all.csv"):
        assert [bool(row["malignancy"]) for row in read_csv_rows(tmp_path / name)] == [True, False]
    assert "2 lesions" in driver.message
    assert "1 lesion" in driver.message


def test_valid_box_clears_error_of_earlier_box(single_view_driver, study):
    driver, box = single_view_driver, study["lcc"].phantom.smooth
    outside = Lesion(0, 900, 900, 20, 20)
    layer = driver.viewer.add_shapes([outside.corners, box.corners])
    driver.session.external_layers.import_layer(layer)
    assert driver.session.status.is_warning  # a valid box of the same import does not hide it
    driver.viewer.layers.remove(layer)
    driver.draw_box(study["lcc"].phantom.spiculated)
    assert driver.message == ""
    for lesion, is_warning in ((outside, True), (box, False)):
        driver.viewer.layers["Lesions"].add_rectangles([[[4, *point] for point in lesion.corners]])
        driver.wait_until_idle()
        assert driver.session.status.is_warning == is_warning


def test_device_is_passed_to_loader_and_failures_are_reported(open_window, fake_model, study, monkeypatch):
    devices = []
    fake_model.device_notes = ["Card 7 is unusable, so the CPU is used."]
    monkeypatch.setattr(
        models, "load_model_in_subprocess", lambda *_, device: devices.append(device) or fake_model
    )
    driver = open_window(study["lcc"].path, device="cuda")
    assert devices == ["cuda"]
    assert fake_model.device_notes[0] in driver.message

    fake_model.error = ZeroDivisionError()
    driver.draw_box(study["lcc"].phantom.smooth)
    driver.press_key("C")
    driver.wait_until_idle()
    log_text = get_log_path().read_text()
    assert "ZeroDivisionError" in log_text
    assert "classify" in log_text


def test_unrestorable_work_is_reported_and_case_is_not_done(open_window, fake_model, tmp_path):
    volume = write_four_view_study(tmp_path / "images")["lcc"]
    driver = open_window(volume.path)
    driver.draw_box(volume.phantom.smooth)
    driver.press_key("D")
    driver.viewer.close()
    dataset = pydicom.dcmread(volume.path)
    dataset.PixelData = (dataset.pixel_array // 2).tobytes()
    dataset.save_as(volume.path)
    driver = open_window(volume.path)
    assert driver.findings == []
    assert driver.session.status.is_warning
    assert not is_case_done(driver.session.worklist.current_case)
