"""Declared image types, burned-in annotations and stale exports in the viewer."""

import pydicom
import pytest

from support.dicom_files import build_mammogram, write_dicom
from tomolens import read_stack

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_conflicting_type_is_reported_and_stale_presentation_states_are_removed(
    single_view_driver, study, tmp_path
):
    driver = single_view_driver
    type_box = driver.show_panel("Cases").metadata_form.image_type
    driver.select_combo_item(type_box, "Mammogram")
    driver.wait_until_idle()
    assert (driver.get_viewport().stack.info.image_type, type_box.currentData()) == ("dbt", "dbt")
    assert driver.session.status.is_warning

    driver.show_panel("Lesions")
    driver.draw_box(study["lcc"].phantom.smooth)
    (output_directory := tmp_path / "states").mkdir()
    driver.trigger_menu_item("Export", "DICOM pres", output_directory)
    assert [pydicom.dcmread(path).Modality for path in output_directory.iterdir()] == ["PR"]
    driver.session.annotations.remove_selected()
    driver.trigger_menu_item("Export", "DICOM pres", output_directory)
    assert not list(output_directory.iterdir())


def test_burned_in_text_is_displayed_only_with_names(open_window, fake_model, study, tmp_path):
    frame = study["lcc"].phantom.volume[4].copy()
    frame[6:9, 340:390] = frame.max()
    path = write_dicom(build_mammogram(frame, BurnedInAnnotation="YES"), tmp_path / "annotated.dcm")
    driver = open_window(path)
    to_stored = read_stack(path).orientation.inverse.orient_array
    for names_shown in (False, True, False):
        driver.session.case.set_names_shown(names_shown)
        driver.session.viewports.reset_settings()
        driver.wait_until_idle()
        pixels = to_stored(driver.session.image_layers.volume.data[0])
        assert (pixels[7, 360] > pixels[20, 360]) == names_shown
        assert pixels[256, 100] > 0
