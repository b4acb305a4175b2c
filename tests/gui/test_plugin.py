"""The plugin in a plain napari viewer, and its handling of invalid input."""

import subprocess
import sys

import napari
import numpy as np
import pytest
from napari.components import ViewerModel
from npe2 import PluginManager
from PIL import Image
from pydicom.data import get_testdata_file

from support.dicom_files import write_duke_download, write_four_view_study
from support.viewer_driver import get_center, read_csv_rows, wait_until
from tomolens.core.lesion import Lesion
from tomolens.gui.plugin import get_reader

pytestmark = [pytest.mark.gui, pytest.mark.slow]

PLUGIN = "napari-tomolens"


def test_reader_accepts_only_breast_studies(study, tmp_path):
    frame = study["lcc"].phantom.volume[0]
    ct_path = get_testdata_file("CT_small.dcm")
    Image.fromarray(frame).save(tmp_path / "slice.png")
    assert get_reader(ct_path) is None
    assert get_reader(str(tmp_path / "slice.png")) is None
    PluginManager.instance().discover()
    (layer,) = ViewerModel().open(study["lcc"].path, plugin=PLUGIN)
    assert layer.data.shape == (9, 512, 400)
    assert np.abs(layer.data[2] - np.clip((study["lcc"].phantom.volume[2] - 256.0) / 2, 0, 255)).max() <= 1


def test_opening_study_in_plain_napari_docks_panels_and_saves(open_window, fake_model, study, tmp_path):
    def start():
        viewer = napari.Viewer()
        viewer.open(study["lcc"].path.parent, plugin=PLUGIN)
        wait_until(lambda: "Lesions" in viewer.window.dock_widgets)
        return viewer

    driver = open_window(start=start)
    assert (len(driver.session.viewports.all), len(driver.viewer.layers)) == (4, 6)
    assert not driver.get_panel("Lesions").visibleRegion().isEmpty()
    assert driver.get_panel("Train").visibleRegion().isEmpty()
    drawn = driver.draw_box(study["rmlo"].phantom.smooth, "rmlo")
    driver.viewer.layers["Lesions"].save(str(table := tmp_path / "saved.csv"), plugin=PLUGIN)
    (row,) = read_csv_rows(table)
    assert (row["view"], float(row["x"])) == ("rmlo", drawn.lesion.x)


def test_sample_is_labelled_synthetic_and_has_two_boxes(open_window, fake_model):
    driver = open_window()
    driver.viewer.open_sample(PLUGIN, "phantom")
    driver.wait_until_idle()
    assert "Synthetic" in [text for text, _ in driver.session.overlay.get_corner_lines(driver.get_viewport())]
    assert len(driver.findings) == 2


def test_panels_work_on_any_image_layer(open_window, fake_model, study, tmp_path):
    phantom = study["lcc"].phantom

    def start():
        viewer = napari.Viewer()
        viewer.add_image(phantom.volume, name="User image", scale=(0.5, 2, 1), translate=(3, 100, -40))
        for name in ("Quality", "Cases", "Lesions"):
            viewer.window.add_plugin_dock_widget(PLUGIN, name, tabify=True)
        return viewer

    driver = open_window(start=start)
    user_layer = driver.viewer.layers["User image"]
    assert [layer.name for layer in driver.viewer.layers if layer.visible] == ["User image", "Lesions"]
    driver.press_key("Down")
    driver.wait_until_idle()
    drawn = driver.draw_box(phantom.smooth)
    driver.click_button("Classify all")
    driver.wait_until_idle()
    boxes = driver.viewer.layers["Lesions"]
    center = user_layer.world_to_data(boxes.data_to_world(boxes.data[0].mean(axis=0)))
    assert center == pytest.approx([5, *(get_center(phantom.smooth) - 0.5)], abs=0.1)
    assert list(boxes.features["malignancy"]) == [
        fake_model.compute_expected_score(driver.get_viewport().stack, drawn.lesion)
    ]
    user_layer.translate = (3, 0, 0)
    driver.wait_until_idle()
    boxes = driver.viewer.layers["Lesions"]
    assert user_layer.world_to_data(boxes.data_to_world(boxes.data[0].mean(axis=0))) == pytest.approx(
        center, abs=0.01
    )

    Image.fromarray((phantom.volume[4] // 4).astype(np.uint8)).convert("RGB").save(
        image_path := tmp_path / "slice.png"
    )
    driver.viewer.open(image_path)
    driver.wait_until_idle()
    assert (driver.get_viewport().stack.info.path, driver.findings) == (image_path, [])
    driver.viewer.add_shapes([phantom.spiculated.corners - 0.5], name="Drawn")
    driver.trigger_menu_item("Import", "Layer: Drawn")
    assert driver.findings[0].lesion.corners == pytest.approx(phantom.spiculated.corners, abs=0.01)
    driver.click_button("Classify all")
    driver.wait_until_idle()
    assert driver.findings[0].score
    driver.select_combo_item(driver.show_panel("Cases").metadata_form.image_type, "Mammogram")
    driver.wait_until_idle()
    assert (driver.get_viewport().stack.info.image_type, driver.findings[0].score) == ("mammogram", None)
    driver.viewer.layers.selection.active = user_layer
    driver.wait_until_idle()
    assert [finding.lesion for finding in driver.findings] == [drawn.lesion]
    assert user_layer.data is phantom.volume


def test_invalid_input_is_reported_and_preserves_findings(single_view_driver, study, tmp_path):
    driver = single_view_driver
    drawn = driver.draw_box(study["lcc"].phantom.smooth)
    (tmp_path / "broken.dcm").write_bytes(b"no image")
    (tmp_path / "invalid.csv").write_text("no,table\n1,2")
    (tmp_path / "outside.csv").write_text("slice,x,y,width,height\n4,900,900,20,20")
    (tmp_path / "file").touch()
    for button, item, name, text in [
        ("Open", "Files", "broken.dcm", "broken.dcm"),
        ("Import", "Table", "invalid.csv", "invalid.csv"),
        ("Import", "Table", "outside.csv", "outside the image"),
        ("Export", "Table of this case", "file/lesions.csv", "file"),
    ]:
        driver.trigger_menu_item(button, item, tmp_path / name)
        assert text in driver.message
        assert driver.session.status.is_warning
        assert "Unexpected" not in driver.message
        assert driver.findings == [drawn]


def test_unreadable_slice_is_black_and_other_slices_display(open_window, fake_model, tmp_path):
    path = write_duke_download(tmp_path).upright.path
    content = path.read_bytes()
    last_offset = content.rindex(b"\xff\x4f\xff\x51")  # the start of a JPEG 2000 codestream
    path.write_bytes(content[:last_offset] + bytes(64) + content[last_offset + 64 :])
    driver = open_window(path)
    driver.session.viewports.go_to_slice(4)
    driver.wait_until_idle()
    assert path.name in driver.message
    assert driver.grab_canvas().max() == 0
    driver.press_key("Up")
    driver.wait_until_idle()
    assert driver.grab_canvas().max() > 100


def test_duke_boxes_import_only_after_view_is_set(open_window, fake_model, tmp_path):
    download = write_duke_download(tmp_path)
    download.paths.unlink()
    driver = open_window(download.rotated.path, download.boxes)
    assert driver.findings == []
    assert "view" in driver.message
    driver.select_combo_item(driver.show_panel("Cases").metadata_form.view, "RMLO")
    driver.wait_until_idle()
    driver.drop_files(download.boxes)
    assert len(driver.findings) == 2


def test_show_lesion_opens_its_image_at_its_slice(single_view_driver, tmp_path):
    path, lesion = write_four_view_study(tmp_path, patient=2)["rmlo"].path, Lesion(1, 120, 100, 30, 40)
    for _ in range(2):
        single_view_driver.session.loader.show_lesion(path, lesion)
        single_view_driver.wait_until_idle()
    assert (
        single_view_driver.get_viewport().stack.info.path,
        single_view_driver.get_viewport().slice_index,
    ) == (path, 1)
    assert [finding.lesion for finding in single_view_driver.findings] == [lesion]
    assert len(single_view_driver.session.worklist.cases) == 2


def test_viewer_opens_without_torch_or_notifications(study):
    script = f"""
import sys, tomolens
from napari.utils.notifications import notification_manager
from tomolens.gui.controllers import models
models.load_model_in_subprocess = lambda *_, **__: 1 / 0  # no model is needed
viewer = tomolens.view({str(study["lcc"].path)!r})
print(len(viewer.layers), "torch" in sys.modules, notification_manager.records)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "2 False []\n"


def test_case_with_missing_files_is_reported_and_other_cases_open(open_window, fake_model, study, tmp_path):
    download = write_duke_download(tmp_path)
    driver = open_window([study["lcc"].path.parent, download.directory])
    download.rotated.path.unlink()
    states = []
    for key in ("PageDown", "PageDown", "PageUp", "PageUp"):
        driver.press_key(key)
        driver.wait_until_idle()
        image_layers = [
            layer
            for layer in driver.viewer.layers
            if layer.visible and isinstance(layer, napari.layers.Image)
        ]
        states.append((len(image_layers), download.rotated.path.name in driver.message))
    assert states == [(0, True), (4, False), (0, True), (1, False)]
