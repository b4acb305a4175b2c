import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from tomolens.imaging.outlines import find_mask_bounds


@given(arrays(bool, array_shapes(min_dims=2, max_dims=3)))
def test_mask_bounds_match_scipy(mask):
    assert find_mask_bounds(mask) == ndimage.find_objects(mask.astype(np.uint8), max_label=1)[0]
