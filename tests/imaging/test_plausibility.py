import numpy as np
import pytest
from scipy import ndimage
from skimage import data

from tomolens import Stack
from tomolens.imaging.phantom import generate_phantom
from tomolens.imaging.plausibility import find_implausibility
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.read import read_stack


def is_plausible(pixels):
    return not find_implausibility(SliceImage.from_stack(Stack.from_array(pixels[None]), 0))


@pytest.mark.parametrize("sigma_px", [0, 2, 5, 12, 30])
def test_smoothed_noise_is_implausible(sigma_px):
    assert not is_plausible(ndimage.gaussian_filter(np.random.default_rng(0).random((400, 320)), sigma_px))


def test_micrograph_is_implausible():
    assert not is_plausible(data.cell())


@pytest.mark.parametrize("shape", [(1, 200, 160), (1, 1228, 944)])
def test_phantom_is_plausible_unless_inverted(shape):
    [pixels] = generate_phantom(shape).volume
    assert is_plausible(pixels)
    assert not is_plausible(1023 - pixels)


@pytest.mark.parametrize("collection", ["cbis-crops", "cbis-masses", "dbt-slices"])
def test_real_images_are_plausible(shared_data, collection):
    paths = sorted((shared_data / collection / "images").iterdir())[:4]
    assert [is_plausible(read_stack(path)[0]) for path in paths] == [True] * 4
