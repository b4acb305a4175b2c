"""A box covers the same stored pixels in every orientation and layout, and after export and import."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydicom.uid import generate_uid

from support.dicom_files import build_mammogram, write_dicom
from support.viewer_driver import get_center
from tomolens.core.frame_source import ArraySource
from tomolens.core.lesion import Lesion
from tomolens.core.orientation import Orientation
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.gui.controllers.rendering import DisplaySettings, render_slice
from tomolens.gui.controllers.viewport_geometry import arrange_viewports

pytestmark = [pytest.mark.gui, pytest.mark.slow]

ORIENTATIONS = [Orientation(*flags) for flags in itertools.product([False, True], repeat=3)]
ROWS, COLUMNS = 48, 36

# DICOM's Patient Orientation for each way in which a craniocaudal view can be stored.
PATIENT_ORIENTATIONS = [
    pair
    for directions in itertools.product("AP", "RL")
    for pair in (list(directions), list(directions[::-1]))
]

boxes = st.builds(
    Lesion, st.just(0), st.integers(1, 20), st.integers(1, 28), st.integers(6, 14), st.integers(6, 18)
)


def create_patch_frame(box, dtype, dim, bright):
    """Create a frame with value `bright` inside `box` and `dim` elsewhere."""
    frame = np.full((ROWS, COLUMNS), dim, dtype)
    frame[box.y : box.y + box.height, box.x : box.x + box.width] = bright
    return frame


views = st.tuples(
    st.sampled_from(ORIENTATIONS),
    st.sampled_from(["l", "r", None]),
    st.sampled_from(["cc", "mlo", "ml", None]),
    st.floats(0.5, 2),
)


@given(boxes, st.lists(views, min_size=1, max_size=4))
def test_box_covers_same_pixels_in_any_layout_and_no_other_viewport(box, views):
    stacks = [
        Stack(
            ArraySource(create_patch_frame(box, np.uint8, 0, 255)),
            StackInfo(side=side, projection=projection, pixel_aspect=aspect),
            lambda _, orientation=orientation: orientation,
        )
        for orientation, side, projection, aspect in views
    ]
    viewports = arrange_viewports([render_slice(stack, 0, DisplaySettings()) for stack in stacks])
    for viewport in viewports:
        bright = np.argwhere(viewport.rendered.pixels)  # napari draws pixel centres at whole numbers
        edges = np.array([bright.min(axis=0) - 0.5, bright.max(axis=0) + 0.5])
        drawn = edges @ viewport.affine[1:3, 1:3].T + viewport.affine[1:3, 3]
        world = viewport.map_to_world(box.corners)
        assert np.array([world.min(axis=0), world.max(axis=0)]) == pytest.approx(drawn)
        assert viewport.map_to_stored(world) == pytest.approx(box.corners)
        assert [other for other in viewports if any(map(other.contains_point, world))] == [viewport]


def find_patch_bounds(driver, viewport):
    """Find the bounds of a viewport's bright patch in the rendered canvas."""
    corners = driver.session.camera.map_to_canvas(viewport.corners)
    low, high = np.ceil(corners.min(axis=0)).astype(int), corners.max(axis=0).astype(int)
    bright = np.argwhere(driver.grab_canvas()[low[0] : high[0], low[1] : high[1]].min(axis=-1) > 140)
    return low + bright.min(axis=0), low + bright.max(axis=0) + 1


def test_drawn_box_survives_export_and_import_in_every_orientation(open_window, fake_model, tmp_path):
    driver, numbers, tested_orientations = open_window(), itertools.count(), set()

    def add_orientation_examples(test):
        for first in range(0, len(PATIENT_ORIENTATIONS), 2):
            test = example(Lesion(0, 3, 5, 9, 14), PATIENT_ORIENTATIONS[first : first + 2], "4")(test)
        return test

    @settings(max_examples=3)
    @add_orientation_examples
    @given(
        boxes, st.lists(st.sampled_from(PATIENT_ORIENTATIONS), min_size=2, max_size=2), st.sampled_from("14")
    )
    def check_round_trip(box, orientations, layout):
        directory = tmp_path / str(next(numbers))
        for side, orientation in zip("RL", orientations, strict=True):
            dataset = build_mammogram(
                create_patch_frame(box, np.uint16, 200, 1000),
                SeriesInstanceUID=generate_uid(),  # otherwise an earlier example's boxes are restored
                ImageLaterality=side,
                PatientOrientation=orientation,
                WindowCenter=512,
                WindowWidth=1024,
            )
            write_dicom(dataset, directory / "images" / f"{side}.dcm")
        driver.drop_files(directory / "images")
        driver.press_key(layout)
        driver.press_key("M")
        for viewport in driver.session.viewports.all:
            tested_orientations.add(viewport.stack.orientation)
            if viewport is not driver.get_viewport():
                driver.press_key("V")
                driver.wait_until_idle()
            driver.drag(*find_patch_bounds(driver, viewport))

        drawn = driver.session.annotations.get_accepted()
        assert [stack.info.side for stack, _ in drawn] == ["r", "l"]
        for _, finding in drawn:
            assert finding.lesion.corners == pytest.approx(box.corners, abs=0.2)
        for export, name in (("Table of this case", "lesions.csv"), ("DICOM SR", "report.dcm")):
            driver.trigger_menu_item("Export", export, directory / name)
            for _ in drawn:
                driver.press_key("N")
                driver.press_key("Delete")
            assert driver.findings == []
            driver.drop_files(directory / name)
            for (stack, before), (imported_stack, after) in zip(
                drawn, driver.session.annotations.get_accepted(), strict=True
            ):
                assert imported_stack.info.path == stack.info.path
                assert after.lesion.corners == pytest.approx(before.lesion.corners, abs=1e-3)

    check_round_trip()
    assert len(tested_orientations) == len(ORIENTATIONS)


def test_shapes_layers_draw_boxes_at_mouse_position(driver, study):
    for view in ("rcc", "lmlo"):
        driver.draw_box(study[view].phantom.smooth, view)
    driver.click(driver.map_to_canvas([5, 5]))
    driver.wait_until_idle()
    screen = driver.grab_canvas().astype(int)
    blue = np.argwhere(screen[..., 2] - screen[..., 0] > 100)
    for view in ("rcc", "lmlo"):
        box = study[view].phantom.smooth
        corners = driver.map_to_canvas(box.corners, view)
        edge = blue[np.abs(blue - driver.map_to_canvas(get_center(box), view)).max(axis=1) < 60]
        assert edge.min(axis=0) == pytest.approx(corners.min(axis=0), abs=2)
        assert edge.max(axis=0) == pytest.approx(corners.max(axis=0), abs=2)


def test_moved_box_is_clipped_and_rejected_outside_image(single_view_driver, study):
    driver, box = single_view_driver, study["lcc"].phantom.smooth
    driver.draw_box(box)
    driver.drag(driver.map_to_canvas(get_center(box)), driver.map_to_canvas([get_center(box)[0], 0]))
    clipped = driver.findings[0].lesion
    assert clipped.corners == pytest.approx(replace(box, x=0, width=box.width / 2).corners, abs=0.1)

    driver.drag(driver.map_to_canvas(get_center(clipped)), driver.map_to_canvas([200, -150]))
    assert "outside the image" in driver.message
    assert driver.findings[0].lesion == clipped
