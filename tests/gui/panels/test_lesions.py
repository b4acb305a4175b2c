import numpy as np
import pydicom
import pytest
from PIL import Image
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

from support.dicom_files import write_duke_download
from support.viewer_driver import CTRL, LEFT, SHIFT, get_center, read_csv_rows

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_list_shows_every_lesion_and_jumps_to_it(driver, study):
    driver.draw_box(study["rcc"].phantom.smooth, "rcc")
    driver.scroll_wheel(2, driver.map_to_canvas([200, 200], "lmlo"))
    driver.wait_until_idle()
    driver.draw_box(study["lmlo"].phantom.spiculated, "lmlo")
    driver.press_key("Down")
    driver.press_key("A")
    driver.wait_until_idle()
    lesions = driver.get_panel("Lesions").list
    for row, annotation in enumerate(driver.session.annotations.listed):
        assert f"{annotation.finding.score.malignancy:.2f}" in lesions.item(row).text()
        assert np.ptp(driver.session.thumbnails.get_thumbnail(annotation)) > 100
    layers = driver.viewer.layers
    assert list(layers["Lesions in other views"].features["malignancy"]) == [
        driver.findings[0].score.malignancy
    ]

    driver.click_list_row(lesions, 0)
    assert (driver.get_viewport().stack.info.view, driver.get_viewport().slice_index) == ("rcc", 4)
    driver.press_key("N")
    driver.wait_until_idle()
    assert (
        driver.get_viewport().stack.info.view,
        driver.get_viewport().slice_index,
        lesions.currentRow(),
    ) == ("lmlo", 6, 1)


def test_assessment_is_exported_and_calcifications_are_out_of_scope(driver, study, tmp_path):
    for view in ("lcc", "rcc", "lmlo"):
        driver.draw_box(study[view].phantom.spiculated, view)
    driver.press_key("A")
    driver.wait_until_idle()
    form, note = driver.get_panel("Lesions").form, '=SUM("<b>a, b</b>")'
    assert [form.link.itemText(index) for index in range(1, form.link.count())] == ["1 LCC"]
    for box, text in (
        (form.birads, "4A"),
        (form.pathology, "benign"),
        (form.link, "1"),
        (form.subtype, "calc"),
    ):
        driver.select_combo_item(box, text)
    QTest.mouseClick(form.note, LEFT)
    QTest.keyClicks(form.note, note)
    QTest.keyClick(form.note, Qt.Key.Key_Return)
    driver.wait_until_idle()
    assert driver.get_panel("Lesions").score_card.verdict.text() == "Out of scope"
    assert driver.findings[2].note == note
    driver.press_key("Z", CTRL)
    assert (driver.findings[2].note, driver.findings[2].lesion.subtype) == ("", "calcifications")
    driver.press_key("Z", CTRL | SHIFT)

    driver.trigger_menu_item("Export", "Table of this case", table := tmp_path / "lesions.csv")
    first, second, last = read_csv_rows(table)
    assert [last[name] for name in ("birads", "label", "subtype", "malignancy")] == [
        "4A",
        "benign",
        "calcifications",
        "",
    ]
    assert [(row["birads"], row["label"]) for row in (first, second)] == [("4A", "benign"), ("", "")]
    assert first["link"] == last["link"] != second["link"]
    driver.trigger_menu_item("Export", "Printable report", report := tmp_path / "report.html")
    page = report.read_text(encoding="utf-8")
    assert "This is a fake model." in page
    assert "<b>a" not in page
    assert "ID-0042" in page
    assert "2 marked lesions in 3 boxes" in page
    driver.trigger_menu_item("Export", "DICOM presentation states", states := tmp_path / "states")
    assert [pydicom.dcmread(path).Modality for path in states.iterdir()] == ["PR"] * 3


def test_outline_is_edited_with_lasso(single_view_driver, study):
    driver, center = single_view_driver, get_center(study["lcc"].phantom.smooth)
    driver.press_key("M")
    driver.click(driver.map_to_canvas(center))
    driver.wait_until_idle()

    def outline_contains(point):
        outline = driver.findings[0].lesion.outline
        pixels = np.argwhere(outline.mask[4 - outline.first_slice]) + np.array([outline.top, outline.left])
        return (pixels == np.floor(point)).all(axis=1).any()

    outside_point, square = center + np.array([0, 28]), np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    assert (outline_contains(center), outline_contains(outside_point)) == (True, False)
    driver.press_key("E")
    driver.drag(*driver.map_to_canvas(outside_point + square * [6, 16]))
    driver.drag(*driver.map_to_canvas(center + square * 4), modifiers=SHIFT)
    assert (outline_contains(center), outline_contains(outside_point)) == (False, True)
    assert driver.findings[0].score is None

    with_outline = driver.session.overlay.grab().toImage()
    driver.press_key("O")
    assert driver.session.overlay.grab().toImage() != with_outline
    driver.press_key("M")
    driver.click(driver.map_to_canvas([20, 380]))
    driver.wait_until_idle()
    assert driver.session.status.is_warning
    assert len(driver.findings) == 1


def test_outlines_round_trip_through_labels_layer_and_nifti_on_rotated_volume(
    open_window, fake_model, tmp_path
):
    volume = write_duke_download(tmp_path / "download").rotated
    driver = open_window(volume.path, view="rmlo")
    driver.viewer.add_labels(np.ones((5, 30, 20), np.uint8), name="Small")
    driver.trigger_menu_item("Import", "Layer: Small")
    assert all(size in driver.message for size in ("30", "256"))

    painted = np.zeros((5, 256, 200), np.uint8)
    painted[1:4, 100:120, 130:160] = 1
    driver.viewer.add_labels(painted, name="Painted")
    driver.trigger_menu_item("Import", "Layer: Painted")
    (imported,) = driver.findings
    assert imported.lesion.corners[[0, 2]].tolist() == [[256 - 120, 200 - 160], [256 - 100, 200 - 130]]
    driver.trigger_menu_item("Export", "This view's outlines as a Labels")
    assert np.array_equal(driver.viewer.layers["Outlines"].data, painted)

    driver.trigger_menu_item("Export", "This view's outlines as NIfTI", mask := tmp_path / "mask.nii.gz")
    driver.click_button("Delete")
    driver.trigger_menu_item("Import", "Outlines from NIfTI", mask)
    assert [finding.lesion for finding in driver.findings] == [imported.lesion]


def test_candidates_are_thresholded_accepted_and_dismissed(open_window, fake_model, tmp_path):
    download = write_duke_download(tmp_path)
    lines = [
        f"DBT-P90001,DBT-S90001,lcc,{20 * n},30,{60 + 30 * n},30,2,1,{score}"
        for n, score in enumerate((0.9, 0.6, 0.2))
    ]
    table = tmp_path / "detector.csv"
    table.write_text("\n".join(["PatientID,StudyUID,View,X,Width,Y,Height,Z,Depth,Score", *lines]))
    driver = open_window(download.upright.path, table)
    assert driver.session.annotations.get_accepted() == []
    driver.get_panel("Lesions").candidates.slider.setValue(50)
    assert [finding.detector_score for finding in driver.findings] == [0.9, 0.6]
    assert driver.viewer.layers["Lesions"].nshapes == 2

    driver.press_key("N")
    driver.click_button("Dismiss")
    driver.press_key("N")
    QTest.mouseClick(driver.get_panel("Lesions").form.note, LEFT)
    driver.press_key("Return")  # only ends editing the note
    assert driver.session.annotations.get_accepted() == []
    driver.press_key("Return")
    assert [finding.detector_score for _, finding in driver.session.annotations.get_accepted()] == [0.6]
    assert [finding.detector_score for finding in driver.session.annotations.candidates] == [0.2]


def test_napari_shape_tools_edit_lesions(single_view_driver, study):
    driver, masses = single_view_driver, study["lcc"].phantom
    driver.draw_box(masses.smooth)
    driver.press_key("C")
    driver.wait_until_idle()
    layer = driver.viewer.layers["Lesions"]
    layer.mode = "add_ellipse"
    driver.drag(*driver.map_to_canvas(masses.spiculated.corners[[0, 2]]))
    assert driver.findings[1].lesion.corners == pytest.approx(masses.spiculated.corners, abs=2)
    assert layer.shape_type == ["rectangle"] * 2
    assert list(layer.features["malignancy"].isna()) == [False, True]  # the new box has no score

    layer.mode = "select"
    driver.drag(
        driver.map_to_canvas(get_center(masses.smooth)), driver.map_to_canvas(get_center(masses.smooth) + 30)
    )
    assert driver.session.annotations.selected.finding == driver.findings[0]
    assert get_center(driver.findings[0].lesion) == pytest.approx(get_center(masses.smooth) + 30, abs=2)
    assert driver.findings[0].score is None

    layer.add_polygons([[[3, 100, 100], [5, 100, 140], [5, 140, 140]]])
    driver.process_events()
    assert (driver.session.status.is_warning, layer.nshapes) == (True, 2)
    layer.remove([0])
    assert len(driver.findings) == 1
    driver.press_key("Z", CTRL)
    assert layer.nshapes == len(driver.findings) == 2

    layer.selected_data = {0}
    driver.press_key("C", CTRL)
    driver.session.viewports.go_to_slice(1)
    driver.wait_until_idle()
    driver.press_key("V", CTRL)
    assert [finding.lesion.slice for finding in driver.findings] == [4, 4, 1]


def test_lesion_number_survives_removal_reopening_and_export(open_window, driver, study, tmp_path):
    def list_numbers(driver):
        return [
            (annotation.number, annotation.stack.info.view)
            for annotation in driver.session.annotations.listed
        ]

    for view in ("lmlo", "lcc", "rcc"):
        driver.draw_box(study[view].phantom.smooth, view)
    driver.press_key("P")
    driver.wait_until_idle()
    assert driver.get_panel("Lesions").score_card.title.text() == "Lesion 2 \N{MIDDLE DOT} LCC"
    driver.press_key("Delete")
    assert list_numbers(driver) == [(1, "lmlo"), (3, "rcc")]
    driver.viewer.close()

    reopened = open_window(study["rcc"].path.parent)
    reopened.draw_box(study["rmlo"].phantom.smooth, "rmlo")
    assert list_numbers(reopened) == [(1, "lmlo"), (3, "rcc"), (4, "rmlo")]
    reopened.trigger_menu_item("Export", "Printable report", report := tmp_path / "report.html")
    assert "3. RCC" in report.read_text(encoding="utf-8")
    reopened.trigger_menu_item("Export", "DICOM SR", sr := tmp_path / "sr.dcm")
    names = [item.value for item in pydicom.dcmread(sr).iterall() if item.keyword == "TextValue"]
    assert [name for name in names if name.startswith("Lesion")] == ["Lesion 1", "Lesion 3", "Lesion 4"]


def test_click_without_mass_adds_unscored_box(open_window, fake_model, tmp_path):
    fat = np.random.default_rng(0).normal(120, 2, (300, 300)) * (np.arange(300) < 250)
    Image.fromarray(fat.astype(np.uint8)).save(tmp_path / "fat.png")
    driver = open_window(tmp_path / "fat.png")
    driver.press_key("M")
    driver.click(driver.map_to_canvas([150, 120]))
    driver.wait_until_idle()
    assert [(item.lesion.outline, item.score) for item in driver.findings] == [(None, None)]
    assert "outline" in driver.message


def test_form_position_is_stable_when_scores_and_messages_change(single_view_driver, study):
    driver, panel = single_view_driver, single_view_driver.get_panel("Lesions")
    driver.draw_box(study["lcc"].phantom.smooth)
    driver.wait_until_idle()
    before = panel.form.note.mapTo(panel, QPoint())
    driver.press_key("C")
    driver.wait_until_idle()
    driver.session.status.show_message("A long message. " * 8)
    driver.wait_until_idle()
    assert panel.form.note.mapTo(panel, QPoint()) == before


def test_download_opens_first_unfinished_case_with_views_and_boxes(open_window, fake_model, tmp_path):
    directory = write_duke_download(tmp_path).directory
    driver = open_window(directory)
    assert driver.get_viewport().stack.info.view == "lcc"
    for key in "HD1":
        driver.press_key(key)
    assert driver.session.overlay.case_text.startswith("Case 1 of 2 \N{MIDDLE DOT} DBT-P90001")
    assert driver.session.overlay.case_text.endswith("done")
    driver.press_key("PageDown")
    driver.wait_until_idle()
    assert (driver.session.annotations.boxes_shown, driver.session.viewports.layout) == (True, "all")
    assert open_window(directory).session.overlay.case_text.startswith("Case 2 of 2")
