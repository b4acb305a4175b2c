import threading

import numpy as np
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

import tomolens
from support.dicom_files import build_mammogram, write_dicom, write_duke_download, write_four_view_study
from support.viewer_driver import CTRL, LEFT, get_center, wait_until

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def get_corner_text(driver, view=None):
    return [text for text, _ in driver.session.overlay.get_corner_lines(driver.get_viewport(view))]


def get_layer_pixels(driver):
    """Return the image layer's pixels at the current slider position."""
    return driver.session.image_layers.volume.data[driver.viewer.dims.current_step[0]]


def to_uint8(image):
    return np.round(image * 255)


@pytest.fixture
def blocking_driver(open_window, fake_model, study, monkeypatch):
    """A driver that records each decode with its thread, and blocks it until `release_event` is set."""
    driver = open_window(study["lcc"].path)
    source, driver.release_event, driver.decoded = driver.get_viewport().stack.source, threading.Event(), []
    wait_until(lambda: not driver.session.viewports.pool.is_busy)
    read = source.read_frame

    def read_blocking(index):
        driver.decoded.append((index, threading.current_thread()))
        driver.release_event.wait(30)
        return read(index)

    monkeypatch.setattr(source, "read_frame", read_blocking)
    yield driver
    driver.release_event.set()


def test_views_hang_back_to_back_and_keep_their_slices(driver):
    left, right = (
        {view: driver.map_to_canvas([0, column], view) for view in ("rcc", "lcc", "rmlo", "lmlo")}
        for column in (0, 400)
    )
    for projection in ("cc", "mlo"):
        assert left[f"l{projection}"] - right[f"r{projection}"] == pytest.approx([0, 3], abs=3)
    assert left["rmlo"][0] > driver.map_to_canvas([512, 0], "rcc")[0]

    driver.scroll_wheel(-3, driver.map_to_canvas([200, 200], "rmlo"))
    driver.scroll_wheel(1, driver.map_to_canvas([200, 200], "lcc"))
    driver.press_key("Right")
    driver.wait_until_idle()
    assert [get_corner_text(driver, view)[:2] for view in left] == [
        ["RCC", "Slice 5 of 9"],
        ["LCC", "Slice 7 of 9"],
        ["RMLO", "Slice 2 of 9"],
        ["LMLO", "Slice 5 of 9"],
    ]
    assert sorted(
        layer.ndim for layer in driver.viewer.layers if layer.name[0] in "RL" and "es" not in layer.name
    ) == [2, 2, 2, 3]
    assert np.array_equal(get_layer_pixels(driver), to_uint8(driver.get_viewport("lcc").stack.display(6)))
    assert np.array_equal(
        driver.viewer.layers["RMLO still"].data, to_uint8(driver.get_viewport("rmlo").stack.display(1))
    )

    for key, views in (("2", ["rcc", "lcc"]), ("1", ["lcc"]), ("V", ["rmlo"])):
        driver.press_key(key)
        assert [viewport.stack.info.view for viewport in driver.session.viewports.visible] == views


def test_no_box_is_shown_over_stale_slice(blocking_driver, study):
    driver = blocking_driver
    driver.draw_box(study["lcc"].phantom.smooth)
    before = driver.grab_canvas()
    slider = driver.session.slice_bar.slider
    QTest.mouseClick(slider, LEFT, pos=QPoint(round(slider.get_slice_x(0)), 27))
    wait_until(lambda: driver.decoded)
    assert np.array_equal(driver.grab_canvas(), before)
    assert get_corner_text(driver)[1] == "Slice 5 of 9"

    driver.release_event.set()
    driver.wait_until_idle()
    assert get_corner_text(driver)[1] == "Slice 1 of 9"
    assert np.ptp(driver.grab_canvas(), axis=-1).max() == 0  # no color: the box is not on this slice
    assert threading.main_thread() not in {thread for _, thread in driver.decoded}
    assert list(slider.lesion_slices) == [4]


def test_scrolling_prefetches_in_scroll_direction(blocking_driver, monkeypatch):
    monkeypatch.setattr(
        "tomolens.gui.controllers.viewports.PREFETCH_THREAD_COUNT", 1
    )  # for a deterministic order
    blocking_driver.release_event.set()
    blocking_driver.press_key("Up")
    wait_until(lambda: not blocking_driver.session.viewports.pool.is_busy)
    assert [index for index, _ in blocking_driver.decoded] == [1, 0, 7, 8]


def test_changing_view_decodes_off_gui_thread(driver, monkeypatch):
    source_type, threads = type(driver.get_viewport().stack.source), set()
    read = source_type.read_frame
    monkeypatch.setattr(
        source_type,
        "read_frame",
        lambda *arguments: threads.add(threading.current_thread()) or read(*arguments),
    )
    driver.session.viewports.go_to_slice(0)
    driver.wait_until_idle()
    for _ in range(4):
        driver.press_key("V")
        driver.wait_until_idle()
    assert threads
    assert threading.main_thread() not in threads


def test_slab_invert_window_presets_and_reset(open_window, fake_model, study, tmp_path):
    driver = open_window(study["lcc"].path)
    stack = driver.get_viewport().stack
    driver.session.slice_bar.slab_size.setValue(3)
    driver.press_key("I")
    driver.wait_until_idle()
    assert np.array_equal(
        get_layer_pixels(driver),
        255 - to_uint8(np.max([stack.display(index) for index in (3, 4, 5)], axis=0)),
    )
    assert "Slab of 4 to 6" in get_corner_text(driver)
    driver.click_button("Reset")
    driver.click_button("Window")
    driver.drag([300, 400], [300, 650])
    driver.wait_until_idle()
    assert "W 1024  L 512" in get_corner_text(driver)

    frame = study["lcc"].phantom.volume[4]
    windows = {
        "WindowCenter": [500, 420],
        "WindowWidth": [600, 200],
        "WindowCenterWidthExplanation": ["SOFT", "HARD"],
    }
    driver.drop_files(write_dicom(build_mammogram(frame, **windows), tmp_path / "mammogram.dcm"))
    assert "W 600  L 500" in get_corner_text(driver)
    driver.trigger_menu_item("Presets", "HARD")
    assert np.abs(get_layer_pixels(driver) - np.clip((frame - 320.0) / 199, 0, 1) * 255).max() <= 1


def test_zoom_pan_fit_and_one_to_one(single_view_driver):
    driver, mass = single_view_driver, [170, 160]
    fitted = driver.map_to_canvas([[0, 0], [512, 400]])
    assert np.ptp(fitted[:, 0]) > 0.97 * driver.session.canvas.height()
    under_cursor = driver.map_to_canvas(mass)
    driver.scroll_wheel(-3, under_cursor, CTRL)
    assert driver.map_to_canvas(mass) == pytest.approx(under_cursor)
    assert np.ptp(driver.map_to_canvas([[0, 0], [512, 0]])[:, 0]) > 1.5 * driver.session.canvas.height()
    driver.drag(under_cursor, under_cursor + 40)
    assert driver.map_to_canvas(mass) == pytest.approx(under_cursor + 40)
    driver.click_button("1:1")
    assert driver.map_to_canvas([10, 20]) - driver.map_to_canvas([0, 0]) == pytest.approx([10, 20])
    driver.press_key("F")
    assert driver.map_to_canvas([[0, 0], [512, 400]]) == pytest.approx(fitted)
    assert driver.get_viewport().slice_index == 4


def test_cine_shows_every_slice_and_reverses_at_end(single_view_driver):
    viewports, shown = single_view_driver.session.viewports, [4]
    viewports.changed.connect(
        lambda: viewports.active.slice_index != shown[-1] and shown.append(viewports.active.slice_index)
    )
    single_view_driver.session.slice_bar.cine_rate.setValue(50)
    assert viewports.cine_timer.interval() == 20
    single_view_driver.press_key("Space")
    wait_until(lambda: len(shown) > 7)
    single_view_driver.press_key("Space")
    assert shown[:8] == [4, 5, 6, 7, 8, 7, 6, 5]
    assert not viewports.cine_timer.isActive()


def test_entered_view_and_spacing_are_applied_and_restored(open_window, fake_model, tmp_path):
    volume = write_duke_download(tmp_path).rotated
    driver = open_window(volume.path)
    assert get_corner_text(driver)[0] == "MLO, side unknown"
    driver.press_key("M")
    driver.drag(driver.map_to_canvas([100, 40]), driver.map_to_canvas([140, 70]))
    assert "40 \N{MULTIPLICATION SIGN} 30 px" in driver.get_panel("Lesions").list.item(0).text()
    box, as_stored = driver.findings[0].lesion, get_layer_pixels(driver)

    metadata_form = driver.show_panel("Cases").metadata_form
    driver.select_combo_item(metadata_form.view, "RMLO")
    driver.wait_until_idle()
    assert np.array_equal(get_layer_pixels(driver), as_stored[::-1, ::-1])
    metadata_form.pixel_size.selectAll()
    QTest.keyClicks(metadata_form.pixel_size, metadata_form.pixel_size.locale().toString(0.1))
    QTest.keyClick(metadata_form.pixel_size, Qt.Key.Key_Return)
    driver.wait_until_idle()
    driver.press_key("R")
    driver.drag(driver.map_to_canvas([100, 40]), driver.map_to_canvas([140, 70]))
    assert driver.session.mouse.rulers[0].text == "5.0 mm"
    driver.session.autosave.flush()

    reopened = open_window(volume.path)
    assert get_corner_text(reopened)[0] == "RMLO"
    assert reopened.findings[0].lesion == box
    assert "4.0 \N{MULTIPLICATION SIGN} 3.0 mm" in reopened.get_panel("Lesions").list.item(0).text()


def test_worklist_hides_names_and_persists_done_state(open_window, fake_model, tmp_path):
    studies = [write_four_view_study(tmp_path / "cases" / str(number), patient=number) for number in (1, 2)]
    driver = open_window(tmp_path / "cases")
    panel = driver.show_panel("Cases")

    def get_visible_text():
        return " ".join(
            [
                *get_corner_text(driver),
                panel.cases.item(0).text(),
                *(layer.name for layer in driver.viewer.layers),
            ]
        )

    assert "Doe" not in get_visible_text()
    QTest.mouseClick(panel.names_checkbox, LEFT, pos=QPoint(8, panel.names_checkbox.height() // 2))
    assert get_visible_text().count("Doe") == 2

    driver.draw_box(studies[0]["rcc"].phantom.smooth, "rcc")
    driver.press_key("D")
    driver.press_key("PageDown")
    driver.wait_until_idle()
    assert (driver.get_viewport().stack.info.patient_id, driver.findings) == ("ID-0043", [])
    driver.press_key("Z", CTRL)  # must not undo the previous case's box
    driver.draw_box(studies[1]["lcc"].phantom.smooth, "lcc")
    driver.show_panel("Lesions")
    driver.trigger_menu_item("Export", "Table of all cases", table := tmp_path / "all.csv")
    assert [line.count("ID-004") for line in table.read_text().splitlines()] == [0, 1, 1]

    reopened = open_window(tmp_path / "cases")
    cases = reopened.show_panel("Cases").cases
    assert ["done" in cases.item(row).text() for row in (0, 1)] == [True, False]
    reopened.click_list_row(cases, 1)
    reopened.wait_until_idle()
    assert get_center(reopened.findings[0].lesion) == pytest.approx(
        get_center(studies[1]["lcc"].phantom.smooth), abs=0.1
    )


def test_selected_image_replaces_viewport_of_same_view(open_window, fake_model, tmp_path):
    volumes = write_four_view_study(tmp_path)
    study_uid = tomolens.read_stack(volumes["lcc"].path).info.study_uid
    write_dicom(
        build_mammogram(volumes["lcc"].phantom.volume[2], StudyInstanceUID=study_uid, PatientID="ID-0042"),
        tmp_path / "2d",
    )
    driver = open_window(tmp_path)
    driver.click_list_row(driver.show_panel("Cases").images, 2)
    driver.wait_until_idle()
    assert [len(viewport.stack) for viewport in driver.session.viewports.all] == [5, 1, 5, 5]
    assert driver.get_viewport() is driver.get_viewport("lcc")


def test_window_fits_small_screen_and_lists_shortcuts(driver, study):
    driver.draw_box(study["rcc"].phantom.smooth, "rcc")
    driver.press_key("C")
    driver.wait_until_idle()
    assert driver.window.minimumSizeHint().width() <= 1366
    assert driver.window.minimumSizeHint().height() <= 700
    assert driver.session.canvas.width() * driver.session.canvas.height() > 0.6 * 1366 * 768
    note = driver.get_panel("Lesions").form.note
    assert note.visibleRegion().boundingRect().height() == note.height()
    driver.click_button("Keys")
    assert all(line in driver.get_panel_text("Lesions") for line in ("A\nClassify all", "N\nNext lesion"))


def test_duke_volume_without_box_is_oriented_by_paths_table(open_window, fake_model, tmp_path):
    download = write_duke_download(tmp_path)
    lines = download.boxes.read_text().splitlines()
    download.boxes.write_text("\n".join(line for line in lines if "rmlo" not in line))
    driver = open_window(download.directory, download.boxes)
    driver.press_key("PageDown")
    driver.wait_until_idle()
    assert (get_corner_text(driver)[0], driver.findings) == ("RMLO", [])
    assert (
        get_layer_pixels(driver)[:, -1].sum() > get_layer_pixels(driver)[:, 0].sum()
    )  # the chest wall is on the right


def test_case_with_lesions_opens_without_decoding_on_gui_thread(
    open_window, fake_model, tmp_path, monkeypatch
):
    download = write_duke_download(tmp_path / "download")
    driver = open_window(download.directory, download.boxes)
    source_type, threads = type(driver.get_viewport().stack.source), set()
    read = source_type.read_frame
    monkeypatch.setattr(
        source_type,
        "read_frame",
        lambda *arguments: threads.add(threading.current_thread()) or read(*arguments),
    )
    reopened = open_window(download.upright.path, view=download.upright.view)
    assert reopened.findings
    assert threads
    assert threading.main_thread() not in threads
