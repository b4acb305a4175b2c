"""What the canvas displays, and which work stays off the GUI thread."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from support.dicom_files import build_tomosynthesis, write_dicom
from tomolens import Lesion

pytestmark = [pytest.mark.gui, pytest.mark.slow]


def grab_idle_canvas(driver):
    driver.wait_until_idle()
    return driver.viewer.screenshot(canvas_only=True, flash=False)[..., :3].astype(int)


def write_graded_volume(slice_count, directory):
    """Write a volume in which each slice has a different constant value."""
    volume = (
        np.zeros((slice_count, 64, 48), np.uint16)
        + 20 * np.arange(1, slice_count + 1, dtype=np.uint16)[:, None, None]
    )
    return write_dicom(build_tomosynthesis(volume), directory / f"{slice_count}.dcm")


def test_a_longer_volume_after_a_shorter_shows_the_slice_that_it_names(open_window, fake_model, tmp_path):
    driver = open_window(write_graded_volume(3, tmp_path))
    for slice_count in (12, 2, 30):
        driver.session.loader.open_paths([write_graded_volume(slice_count, tmp_path)])
        driver.wait_until_idle()
        for index in (slice_count - 1, 0):
            driver.session.viewports.go_to_slice(index)
            screenshot = grab_idle_canvas(driver)
            assert driver.viewer.dims.nsteps[0] == slice_count
            expected = 255 * driver.get_viewport().stack.display(index).mean()
            assert screenshot[len(screenshot) // 2, screenshot.shape[1] // 2] == pytest.approx(
                [expected] * 3, abs=2
            )


def test_a_box_is_drawn_on_its_slice_and_on_no_other(single_view_driver):
    driver = single_view_driver
    driver.session.annotations.add(driver.get_viewport().stack, Lesion(4, 60, 200, 80, 80))
    for index in (4, 5, 6, 4, 3):
        driver.viewer.dims.set_current_step(0, index)
        is_colored = np.ptp(grab_idle_canvas(driver), axis=-1) > 20
        assert is_colored.any() == (index == 4)


def test_three_dimensions_decode_nothing_on_the_gui_thread(single_view_driver, monkeypatch):
    source, threads = single_view_driver.get_viewport().stack.source, set()
    read = source.read_frame
    monkeypatch.setattr(
        source, "read_frame", lambda index: threads.add(threading.current_thread()) or read(index)
    )
    single_view_driver.viewer.dims.ndisplay = 3
    single_view_driver.wait_until_idle()
    assert threads
    assert threading.main_thread() not in threads
    assert single_view_driver.session.image_layers.volume.visible


def test_the_window_scores_without_ever_importing_torch():
    script = """
import sys, time, tomolens
from qtpy.QtWidgets import QApplication
from tomolens.gui.session import get_session
from tomolens.workflows.reading.demo import write_demo_study
session = get_session(tomolens.view(*write_demo_study()))
session.inference.classify_all()
while session.is_busy:
    QApplication.processEvents()
    time.sleep(0.01)
accepted = session.annotations.get_accepted()
print([finding.score is not None for _, finding in accepted], "torch" in sys.modules)
session.viewer.close()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True)
    assert result.stdout.strip() == "[True, True] False"
