from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydicom import Dataset
from pydicom.pixels import apply_windowing

from tomolens import Stack
from tomolens.core.greyscale import Greyscale, Window

functions = st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"])
windows = st.builds(Window, st.integers(-500, 3000), st.integers(2, 4000), functions)
greyscales = st.builds(
    Greyscale,
    st.tuples(windows),
    slope=st.sampled_from([0.5, 1.0, 3.0]),
    intercept=st.integers(-1000, 1000),
    inverted=st.booleans(),
)
frames = arrays(st.sampled_from([np.uint8, np.int8, np.uint16, np.int16]), (4, 6))


@given(windows)
def test_window_matches_pydicom(window):
    dataset = Dataset()
    dataset.update({"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 12, "PixelRepresentation": 0})
    dataset.update(
        {"WindowCenter": window.centre, "WindowWidth": window.width, "VOILUTFunction": window.function}
    )
    stored = np.arange(4096, dtype=np.uint16)
    with np.errstate(over="ignore"):
        expected = apply_windowing(stored, dataset) / 4095
    np.testing.assert_allclose(Greyscale((window,)).render(stored), expected, atol=1e-5)


@given(greyscales, frames)
def test_rendering_does_not_depend_on_dtype(greyscale, frame):
    rendered = greyscale.render(frame)
    assert rendered.dtype == np.float32
    for dtype in (np.float32, np.int32, frame.dtype.newbyteorder()):
        np.testing.assert_allclose(greyscale.render(frame.astype(dtype)), rendered, atol=1e-5)


@given(greyscales)
def test_rendering_is_monotonic_and_inverted_once(greyscale):
    stored = np.arange(-2000, 5000, 7, dtype=np.int16)
    normal, inverted = (
        replace(greyscale, inverted=is_inverted).render(stored) for is_inverted in (False, True)
    )
    assert 0 <= normal.min() <= normal.max() <= 1
    assert (np.diff(normal) >= -1e-6).all()
    np.testing.assert_allclose(inverted, 1 - normal, atol=1e-6)


@given(greyscales, frames, st.integers(-100, 100), st.integers(0, 100))
def test_padding_is_black_and_other_pixels_are_unchanged(greyscale, frame, low, span):
    padding = (frame >= low) & (frame <= low + span)
    rendered = replace(greyscale, padding=(low, low + span)).render(frame)
    np.testing.assert_array_equal(rendered, np.where(padding, 0, greyscale.render(frame)))


def test_default_window_is_shared_and_ignores_non_finite_values():
    stack = Stack.from_array(np.array([[[10, 20, np.nan]], [[20, 50, np.inf]]]))
    np.testing.assert_allclose([stack.display(0), stack.display(1)], [[[0, 0.25, 0]], [[0.25, 1, 0]]])
