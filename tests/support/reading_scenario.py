"""A complete reading session in a separate process, which then waits to be killed."""

import sys
import time
from pathlib import Path

import numpy as np

import tomolens
from support.viewer_driver import CTRL, RIGHT, SHIFT, ViewerDriver, get_center, wait_until
from tomolens.imaging.phantom import generate_phantom
from tomolens.workflows.reading.autosave import load_saved_findings

SHAPE = (9, 512, 400)


def run_scenario(directory, table):
    driver = ViewerDriver(tomolens.view())
    driver.trigger_menu_item("Open", "Folder", directory)
    assert [viewport.stack.info.view for viewport in driver.session.viewports.all] == [
        "rcc",
        "lcc",
        "rmlo",
        "lmlo",
    ]
    lcc, rmlo = generate_phantom(SHAPE, side="l", seed=11), generate_phantom(SHAPE, side="r", seed=12)
    mass = driver.map_to_canvas(get_center(lcc.smooth), "lcc")

    driver.scroll_wheel(2, mass)
    driver.wait_until_idle()
    assert [viewport.slice_index for viewport in driver.session.viewports.all] == [4, 6, 4, 4]
    driver.press_key("Up")
    driver.press_key("Up")
    driver.wait_until_idle()

    before = driver.grab_canvas().mean()
    driver.drag(mass, mass + np.array([60, 0]), button=RIGHT)
    driver.wait_until_idle()
    assert driver.grab_canvas().mean() < 0.8 * before

    driver.press_key("M")
    driver.click(mass)
    driver.wait_until_idle()
    (proposed,) = driver.findings
    assert proposed.lesion.outline
    assert proposed.score
    assert np.abs(get_center(proposed.lesion) - get_center(lcc.smooth)).max() < 5

    corner = proposed.lesion.corners[2]
    driver.drag(driver.map_to_canvas(corner), driver.map_to_canvas(corner + 12))
    (corrected,) = driver.findings
    assert np.allclose(corrected.lesion.corners[[0, 2]], [proposed.lesion.corners[0], corner + 12], atol=0.1)
    assert corrected.score is None
    driver.press_key("Z", CTRL)
    assert driver.findings == [proposed]
    driver.press_key("Z", CTRL | SHIFT)
    assert driver.findings == [corrected]

    driver.draw_box(rmlo.spiculated, "rmlo")
    driver.select_combo_item(driver.get_panel("Lesions").form.birads, "4C")
    driver.press_key("A")
    driver.wait_until_idle()
    assert all(finding.score for finding in driver.findings)
    driver.trigger_menu_item("Export", "Table of this case", table)

    stacks = driver.session.worklist.all_stacks
    wait_until(lambda: sum(bool(finding.score) for _, finding in load_saved_findings(stacks)) == 2)


if __name__ == "__main__":
    run_scenario(*map(Path, sys.argv[1:]))
    print("saved", flush=True)
    time.sleep(600)
