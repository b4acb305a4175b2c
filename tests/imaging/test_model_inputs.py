"""Crops, patches and distortions, which are the inputs of the networks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tomolens import Lesion
from tomolens.core.errors import NoTissueError
from tomolens.core.orientation import FLIPS
from tomolens.imaging.crops import CropSettings, extract_lesion_crop
from tomolens.imaging.distortions import DISTORTIONS, apply_distortion
from tomolens.imaging.patches import extract_breast_patches
from tomolens.imaging.phantom import generate_phantom
from tomolens.imaging.slice_image import SliceImage

PHANTOM = generate_phantom((5, 256, 200))
PIXELS = np.clip((PHANTOM.volume[2] - np.float32(256)) / 511, 0, 1)
OFF_CENTRE = PIXELS[:230]

# Some boxes extend beyond the chest wall, and some beyond the skin.
lesions = st.builds(
    Lesion, st.just(0), st.floats(0, 90), st.floats(60, 150), st.floats(8, 70), st.floats(8, 70)
)
crop_settings = st.builds(
    CropSettings,
    size_px=st.sampled_from([32, 49]),
    context=st.floats(1, 3),
    shape=st.sampled_from(["square", "box"]),
)
kinds = st.sampled_from(list(DISTORTIONS))


@given(lesions, crop_settings, st.floats(0.3, 0.8), st.floats(0, 0.2))
def test_crop_is_invariant_to_gain_and_offset(lesion, settings, gain, offset):
    crop = extract_lesion_crop(SliceImage(PIXELS), lesion, settings)
    rescaled_crop = extract_lesion_crop(
        SliceImage(PIXELS * np.float32(gain) + np.float32(offset)), lesion, settings
    )
    assert (crop.shape, crop.dtype) == ((settings.size_px,) * 2, np.float32)
    assert crop.std() > 0.5
    np.testing.assert_allclose(rescaled_crop, crop, atol=1e-3)


@given(lesions, crop_settings, st.sampled_from(FLIPS))
def test_flipped_image_gives_flipped_crop(lesion, settings, flip):
    flipped = Lesion.from_points(0, flip.map_to_display(lesion.corners, PIXELS.shape))
    crop = extract_lesion_crop(SliceImage(np.ascontiguousarray(flip.orient_array(PIXELS))), flipped, settings)
    assert (
        np.abs(crop - flip.orient_array(extract_lesion_crop(SliceImage(PIXELS), lesion, settings))).mean()
        < 0.02
    )


@given(st.integers(0, 170), st.integers(0, 200), st.integers(10, 28), st.sampled_from([0.5, 1, 2]))
def test_physical_square_is_centred_square_in_crop(x, y, side, aspect):
    pixels = np.full((256, 200), 0.2, np.float32)
    height = round(side / aspect)
    pixels[y : y + height, x : x + side] = 0.8
    crop = extract_lesion_crop(
        SliceImage(pixels, aspect), Lesion(0, x, y, side, height), CropSettings(size_px=64, context=2)
    )
    bright = np.argwhere(crop > (crop.min() + crop.max()) / 2)
    np.testing.assert_allclose([bright.min(axis=0), bright.max(axis=0) + 1], [[16, 16], [48, 48]], atol=2)


@pytest.mark.slow
@given(st.integers(1, 25), st.integers(8, 48), st.sampled_from(FLIPS))
def test_patches_lie_on_breast_in_every_storage_orientation(count, size, flip):
    patches = extract_breast_patches(SliceImage(OFF_CENTRE), count, size)
    assert patches.shape == (count, size, size)
    assert (patches > 0).mean(axis=(1, 2)).min() > 0.85
    flipped = SliceImage(np.ascontiguousarray(flip.orient_array(OFF_CENTRE)))
    np.testing.assert_array_equal(extract_breast_patches(flipped, count, size), patches)


@pytest.mark.slow
@given(st.sampled_from([16, 64, 300]), st.integers(1, 20))
def test_margin_does_not_move_patches(size, margin):
    enlarged_patches = extract_breast_patches(SliceImage(PIXELS), 3, size, margin)
    np.testing.assert_array_equal(
        enlarged_patches[:, margin:-margin, margin:-margin],
        extract_breast_patches(SliceImage(PIXELS), 3, size),
    )


def test_empty_slice_raises_no_tissue_error():
    with pytest.raises(NoTissueError):
        extract_breast_patches(SliceImage(np.zeros_like(PIXELS)), 3, 16)


@given(kinds, st.floats(0, 1), st.integers(0, 99))
def test_distortion_is_reproducible_bounded_and_preserves_input_and_air(kind, strength, seed):
    level = np.interp(
        strength, [0, 1], [DISTORTIONS[kind].mildest_level, DISTORTIONS[kind].strongest_level]
    ).item()
    pixels = PIXELS.copy()

    result = apply_distortion(pixels, kind, level, seed)

    assert (result.shape, result.dtype) == (PIXELS.shape, np.float32)
    assert 0 <= result.min() < result.max() <= 1
    assert result[:, -15:].max() < 1e-5
    np.testing.assert_array_equal(pixels, PIXELS)
    np.testing.assert_array_equal(apply_distortion(pixels, kind, level, seed), result)


@pytest.mark.parametrize("kind", DISTORTIONS)
def test_stronger_level_increases_squared_error(kind):
    levels = np.linspace(DISTORTIONS[kind].mildest_level, DISTORTIONS[kind].strongest_level, 4).tolist()
    errors = [np.square(apply_distortion(PIXELS, kind, level) - PIXELS).mean() for level in levels]
    assert (np.diff([0, *errors]) > 0).all()


def test_speckle_is_multiplicative_with_unit_mean():
    factor = apply_distortion(np.full((300, 300), 0.3, np.float32), "speckle", 0.2) / 0.3
    assert (factor.mean(), factor.std()) == pytest.approx((1, 0.2), abs=0.005)
