import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens import Lesion
from tomolens.core.errors import LesionError
from tomolens.core.orientation import ROTATE_180, Orientation

orientations = st.builds(Orientation, st.booleans(), st.booleans(), st.booleans())
shapes = st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12))


def build_index_array(shape):
    return np.arange(math.prod(shape)).reshape(shape)


@given(orientations, shapes)
def test_mapped_pixel_centres_match_oriented_array(orientation, shape):
    stored = build_index_array(shape)
    displayed = orientation.orient_array(stored)
    centres = np.argwhere(np.ones(shape[1:])) + 0.5

    mapped = orientation.map_to_display(centres, shape)

    assert displayed.shape == orientation.get_display_shape(shape)
    np.testing.assert_array_equal(displayed[:, *mapped.astype(int).T], stored.reshape(shape[0], -1))
    np.testing.assert_array_equal(orientation.map_to_stored(mapped, shape), centres)
    np.testing.assert_array_equal(orientation.inverse.orient_array(displayed), stored)


@given(orientations, shapes, st.data())
def test_box_contains_same_pixels_in_every_orientation(orientation, shape, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in shape[1:])
    height, width = (
        data.draw(st.integers(1, side - start)) for side, start in [(shape[1], top), (shape[2], left)]
    )
    stored = build_index_array(shape)[0]

    displayed = Lesion.from_points(
        0, orientation.map_to_display(Lesion(0, left, top, width, height).corners, shape)
    )

    (first_row, first_column), _, (last_row, last_column), _ = displayed.corners.astype(int)
    np.testing.assert_array_equal(
        orientation.orient_array(stored)[first_row:last_row, first_column:last_column],
        orientation.orient_array(stored[top : top + height, left : left + width]),
    )


def test_rotate_180_matches_numpy():
    np.testing.assert_array_equal(
        ROTATE_180.orient_array(build_index_array((3, 4))), np.rot90(build_index_array((3, 4)), 2)
    )


@given(shapes, st.integers(-6, 13), st.integers(-6, 13), st.integers(1, 14), st.integers(1, 14))
def test_clipping_keeps_exactly_the_pixels_inside_image(shape, x, y, width, height):
    rows, columns = np.ogrid[: shape[1], : shape[2]]
    covered = np.argwhere((y <= rows) & (rows < y + height) & (x <= columns) & (columns < x + width))
    lesion = Lesion(0, x, y, width, height, "mass")

    if len(covered):
        corners = [covered.min(axis=0), covered.max(axis=0) + 1]
        np.testing.assert_array_equal(lesion.clip_to_shape(shape).corners[[0, 2]], corners)
        assert lesion.clip_to_shape(shape).subtype == "mass"
    else:
        with pytest.raises(LesionError, match=f"x={x} .*y={y}"):
            lesion.clip_to_shape(shape)


@given(*[st.floats(0, 500)] * 2, *[st.floats(0.01, 500)] * 2)
def test_clipping_preserves_fractional_box_inside_image(x, y, width, height):
    lesion = Lesion(0, x, y, width, height)
    assert lesion.clip_to_shape((1, 1000, 1000)) == lesion


@pytest.mark.parametrize(
    "values",
    [(0, 1, 1, 0, 5), (0, 1, 1, 5, -5), (0, math.nan, 1, 5, 5), (0, 1, 1, math.inf, 5), (0.5, 1, 1, 5, 5)],
)
def test_invalid_box_is_rejected(values):
    with pytest.raises(LesionError):
        Lesion(*values)


@pytest.mark.parametrize("index", [-1, 3])
def test_out_of_range_slice_is_rejected(index):
    with pytest.raises(LesionError, match=f"slice {index}"):
        Lesion(index, 1, 1, 5, 5).clip_to_shape((3, 10, 10))
