"""Operations that napari permits on layers and windows at any time."""

from dataclasses import replace

import numpy as np
import pytest
from qtpy.QtCore import QCoreApplication, QEvent
from qtpy.QtTest import QTest

from support.dicom_files import write_four_view_study
from support.viewer_driver import wait_until
from tomolens.gui.panels.lesions import LesionsPanel
from tomolens.workflows.reading.autosave import load_saved_findings

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def test_layers_can_be_renamed_moved_and_removed(driver, study):
    drawn, layers = driver.draw_box(study["rcc"].phantom.smooth, "rcc"), driver.viewer.layers
    before = driver.grab_canvas()
    layers["Lesions"].name, layers["RCC"].name = "Boxes", "Picture"
    layers["Picture"].translate = (0, 50, 50)
    layers["Boxes"].translate = (0, 80, 0)
    layers["LCC still"].rotate = 30
    driver.wait_until_idle()
    assert np.array_equal(driver.grab_canvas(), before)

    layers.remove("Boxes")
    driver.wait_until_idle()
    assert layers["Lesions"].nshapes == 1
    layers.remove("LCC still")
    driver.wait_until_idle()
    assert len(layers) == 0
    driver.click_list_row(driver.show_panel("Cases").cases, 0)
    driver.wait_until_idle()
    assert driver.findings == [drawn]
    assert np.array_equal(driver.grab_canvas(), before)


def test_3d_and_swapped_axes_disable_tools_until_fit(driver, study):
    drawn, dims = driver.draw_box(study["rcc"].phantom.smooth, "rcc"), driver.viewer.dims
    before = driver.grab_canvas()
    for change in (dims.roll, dims.transpose, lambda: setattr(dims, "ndisplay", 3)):
        change()
        driver.wait_until_idle()
        assert [layer.name for layer in driver.viewer.layers if layer.visible] == ["RCC"]
        driver.press_key("M")
        driver.drag([300, 400], [350, 450])
        driver.press_key("F")
        driver.wait_until_idle()
        assert driver.findings == [drawn]
        assert np.array_equal(driver.grab_canvas(), before)

    dims.set_current_step(0, 7)
    assert driver.get_viewport().slice_index == 7


def test_panel_can_close_during_task(single_view_driver, fake_model, study):
    driver = single_view_driver
    driver.draw_box(study["lcc"].phantom.smooth)
    fake_model.release_event.clear()
    driver.press_key("C")
    for panel in list(driver.viewer.window.dock_widgets.values()):
        driver.viewer.window.remove_dock_widget(panel)
        panel.deleteLater()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    fake_model.release_event.set()
    driver.wait_until_idle()
    panel = LesionsPanel(driver.viewer)
    driver.viewer.window.add_dock_widget(panel)
    assert f"{driver.findings[0].score.malignancy:.2f}" in panel.score_card.verdict.text()


@pytest.mark.parametrize("closer", ["viewer", "window"])
def test_window_can_close_during_task(single_view_driver, fake_model, study, closer):
    driver, stack = single_view_driver, single_view_driver.get_viewport().stack
    drawn = driver.draw_box(study["lcc"].phantom.smooth)
    driver.wait_until_idle()
    fake_model.release_event.clear()
    driver.press_key("C")
    driver.press_key("Space")
    wait_until(lambda: fake_model.calls[-1][0] == "classify")
    getattr(driver, closer).close()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    fake_model.release_event.set()
    (thread,) = fake_model.threads
    wait_until(lambda: not thread.is_alive())
    assert [finding for _, finding in load_saved_findings([stack])] == [drawn]


def test_user_layers_do_not_cover_images_or_findings(open_window, fake_model, study, tmp_path):
    driver = open_window([study["lcc"].path.parent, write_four_view_study(tmp_path, patient=2)["lcc"].path])
    layers = driver.viewer.layers
    driver.draw_box(study["rcc"].phantom.smooth, "rcc")
    driver.wait_until_idle()
    before = driver.grab_canvas()
    heat = driver.viewer.add_image(np.eye(600), name="Heat")
    layers.move(layers.index("Lesions"), 0)
    driver.wait_until_idle()
    assert np.array_equal(driver.grab_canvas()[50:300, 300:490], before[50:300, 300:490])
    assert "Heat" in driver.message
    heat.opacity = 0.5
    layers.move(layers.index(heat), len(layers))
    driver.wait_until_idle()
    assert layers[-1] is heat

    driver.trigger_menu_item("Export", "This view's outlines as a Labels")
    visibility = []
    for view in ("lcc", "rcc"):
        driver.session.viewports.activate(driver.get_viewport(view))
        visibility.append((layers["Outlines"].visible, heat.visible))
    driver.session.case.step_case(1)
    driver.wait_until_idle()
    assert [*visibility, (layers["Outlines"].visible, heat.visible)] == [
        (False, True),
        (True, True),
        (False, False),
    ]


def test_move_to_front_draws_no_box_of_another_slice(single_view_driver, study):
    driver, masses = single_view_driver, study["lcc"].phantom
    for key, mass in (("Down", masses.smooth), ("Up", masses.spiculated)):
        driver.press_key(key)
        driver.wait_until_idle()
        driver.draw_box(mass)
    driver.wait_until_idle()
    before, layer = driver.grab_canvas(), driver.viewer.layers["Lesions"]
    layer.selected_data = {0}
    layer.move_to_front()
    layer.selected_data = set()
    driver.wait_until_idle()
    assert np.array_equal(driver.grab_canvas(), before)


def test_slice_or_case_can_change_during_napari_drag(single_view_driver):
    driver, session = single_view_driver, single_view_driver.session
    for change_view in (lambda: session.viewports.go_to_slice(1), lambda: session.case.show_case(0)):
        driver.viewer.layers["Lesions"].mode = "add_ellipse"
        start = driver.map_to_canvas([200, 250])
        driver.send_mouse_event("ButtonPress", start)
        for step, callback in ((20, change_view), (40, driver.process_events)):
            driver.send_mouse_event("Move", start + step)
            QTest.qWait(30)
            callback()
            driver.wait_until_idle()
        driver.send_mouse_event("ButtonRelease", start + 40)
        driver.wait_until_idle()
        assert driver.viewer.layers["Lesions"].nshapes == len(driver.findings)


def test_drag_interrupted_by_case_change_adds_no_box(open_window, fake_model, tmp_path):
    driver = open_window([write_four_view_study(tmp_path / str(n), patient=n)["lcc"].path for n in range(2)])
    driver.viewer.layers["Lesions"].mode = "add_rectangle"
    driver.send_mouse_event("ButtonPress", start := driver.map_to_canvas([200, 250]))
    driver.send_mouse_event("Move", start + 40)
    QTest.qWait(30)
    assert driver.viewer.layers["Lesions"].nshapes == 1
    driver.session.case.step_case(1)
    driver.wait_until_idle()
    driver.send_mouse_event("ButtonRelease", start + 40)
    driver.wait_until_idle()
    assert driver.session.store.get_findings() == []
    assert driver.viewer.layers["Lesions"].nshapes == 0


def test_napari_drag_ends_when_its_shape_is_hidden(single_view_driver):
    driver, dims = single_view_driver, single_view_driver.viewer.dims
    dims.transpose()
    layer = driver.viewer.add_shapes(ndim=3)
    layer.mode = "add_ellipse"
    driver.wait_until_idle()
    driver.send_mouse_event("ButtonPress", [300, 300])
    dims.set_current_step(0, dims.current_step[0] - 1)
    for point in ([320, 320], [340, 340]):
        driver.send_mouse_event("Move", point)
        QTest.qWait(30)
    driver.send_mouse_event("ButtonRelease", point)
    assert layer.nshapes == 1


def test_napari_tool_draws_after_undo_and_slice_change(single_view_driver):
    driver = single_view_driver
    driver.viewer.layers["Lesions"].mode = "add_ellipse"
    driver.drag(*(corners := driver.map_to_canvas([[200, 250], [240, 300]])))
    (first,) = driver.findings
    driver.session.store.undo()
    driver.scroll_wheel(1, corners[0])
    driver.wait_until_idle()
    driver.drag(*corners)
    assert [finding.lesion for finding in driver.findings] == [
        replace(first.lesion, slice=first.lesion.slice + 1)
    ]


def test_napari_tool_is_reset_when_hidden_boxes_are_shown(single_view_driver):
    layer = single_view_driver.viewer.layers["Lesions"]
    layer.mode = "add_ellipse"
    single_view_driver.session.canvas.setFocus()
    for key in "HMH":
        single_view_driver.press_key(key)
    assert (layer.visible, layer.mode) == (True, "pan_zoom")


def test_cancelled_case_change_skips_no_case(open_window, fake_model, tmp_path):
    driver = open_window([write_four_view_study(tmp_path / str(n), patient=n)["lcc"].path for n in range(3)])
    driver.session.case.step_case(1)
    driver.session.status.cancel()
    driver.press_key("PageDown")
    driver.wait_until_idle()
    assert driver.session.worklist.case_index == 1


@pytest.mark.parametrize("remaining_count", [0, 1])
def test_moved_layer_of_removed_viewport_is_hidden(driver, remaining_count):
    viewports = driver.session.viewports
    static_layers = [layer for layer in driver.viewer.layers if layer.name.endswith(" still")]
    static_layers[-1].translate = (30, 30)
    viewports.set_viewports([viewports.active][:remaining_count])
    driver.process_events()
    assert [layer.visible for layer in static_layers] == [False] * 3
