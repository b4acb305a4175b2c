"""Files that are displayed equally get equal scores, whichever way their pixels are stored."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import tomolens
from support.dicom_files import build_duke_dataset, build_mammogram, write_dicom
from support.model_directory import PHANTOM
from tomolens.core.lesion import Lesion, Outline
from tomolens.core.orientation import IDENTITY_ORIENTATION, ROTATE_180, Orientation
from tomolens.imaging.crops import render_thumbnail
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.read import with_view
from tomolens.models.cistm.collection import build_collection
from tomolens.models.cistm.settings import CistmSettings
from tomolens.workflows.inference.distortion_preview import compute_distortion_preview
from tomolens.workflows.inference.occlusion_map import compute_occlusion_map
from tomolens.workflows.training.inputs import LesionInputs
from tomolens.workflows.training.settings import PRESETS

pytestmark = pytest.mark.slow

ORIENTATIONS = [Orientation(*flags) for flags in product([False, True], repeat=3)]
OPPOSITE = str.maketrans("APRL", "PALR")
BOX = replace(PHANTOM.spiculated, x=PHANTOM.spiculated.x + 0.3, height=PHANTOM.spiculated.height + 4.6)


@pytest.fixture(scope="module")
def small_model(saved_models):
    return tomolens.load_model(saved_models / "exported", device="cpu", float32=True)


def map_box(box, storage):
    return Lesion.from_points(0, storage.map_to_display(box.corners, PHANTOM.volume.shape))


def read_stored(directory, storage):
    """The phantom as a left CC with non-square pixels, stored in the orientation `storage`."""
    step = -1 if storage.transpose else 1
    row_letter, column_letter = "AR"[::step]
    letters = [
        row_letter.translate(OPPOSITE) if storage.flip_columns else row_letter,
        column_letter.translate(OPPOSITE) if storage.flip_rows else column_letter,
    ]
    dataset = build_mammogram(
        storage.orient_array(PHANTOM.volume[0]), PatientOrientation=letters, PixelSpacing=[0.3, 0.25][::step]
    )
    stack = tomolens.read_stack(write_dicom(dataset, directory / f"{ORIENTATIONS.index(storage)}.dcm"))
    np.testing.assert_array_equal(stack.orientation.orient_array(stack[0]), PHANTOM.volume[0])
    return stack


@pytest.mark.parametrize("storage", ORIENTATIONS[1:])
def test_scores_heat_map_and_preview_are_equal(small_model, tmp_path, storage):
    reference, stack, box = (
        read_stored(tmp_path, IDENTITY_ORIENTATION),
        read_stored(tmp_path, storage),
        map_box(BOX, storage),
    )
    expected, score = small_model.classify(reference, BOX), small_model.classify(stack, box)
    for name in ("malignancy", "members", "cistm", "quality"):
        assert getattr(score, name) == pytest.approx(getattr(expected, name), abs=1e-6)

    expected_heat, heat = (
        compute_occlusion_map(small_model, reference, BOX),
        compute_occlusion_map(small_model, stack, box),
    )
    assert expected_heat.values.any()
    tolerance = 0.05 * np.abs(expected_heat.values).max()
    np.testing.assert_allclose(heat.values, storage.orient_array(expected_heat.values), atol=tolerance)
    np.testing.assert_allclose(heat.box.corners, map_box(expected_heat.box, storage).corners)

    expected_preview, result = (
        compute_distortion_preview(small_model, source, 0, "speckle", 0.2) for source in (reference, stack)
    )
    np.testing.assert_array_equal(result.image, storage.orient_array(expected_preview.image))
    assert (result.quality, result.label) == pytest.approx((expected_preview.quality, expected_preview.label))
    np.testing.assert_array_equal(render_thumbnail(stack, box), render_thumbnail(reference, BOX))


@pytest.mark.parametrize("storage", ORIENTATIONS[1:])
def test_training_inputs_are_equal(tmp_path, storage):
    def build_inputs(orientation):
        stack = read_stored(tmp_path, orientation)
        labelled = SimpleNamespace(stack=stack, lesion=map_box(BOX, orientation), second_view=None)
        return LesionInputs.from_lesion(PRESETS["best"], labelled, SliceImage.from_stack(stack, 0))

    expected, inputs = build_inputs(IDENTITY_ORIENTATION), build_inputs(storage)
    for name in ("crops", "wide_crop", "patches", "collection"):
        np.testing.assert_array_equal(np.asarray(getattr(inputs, name)), np.asarray(getattr(expected, name)))


@pytest.mark.parametrize("storage", ORIENTATIONS[1:])
@pytest.mark.parametrize("has_outline", [False, True])
def test_outlined_and_resampled_collections_are_equal(tmp_path, storage, has_outline):
    def build_pixels(orientation):
        lesion = map_box(BOX, orientation)
        if has_outline:
            corner = map_box(Lesion(0, 30, 60, 25, 18), orientation)
            mask = orientation.orient_array(np.tri(18, 25, dtype=bool)[None])
            lesion = replace(lesion, outline=Outline(0, int(corner.y), int(corner.x), mask))
        return build_collection(read_stored(tmp_path, orientation), lesion, CistmSettings(slices=1)).pixels

    np.testing.assert_array_equal(build_pixels(storage), build_pixels(IDENTITY_ORIENTATION))


def test_duke_scores_follow_the_stated_view_and_not_earlier_calls(small_model, tmp_path):
    reused = tomolens.read_stack(write_dicom(build_duke_dataset(PHANTOM.volume), tmp_path / "upright.dcm"))
    rotated_path = write_dicom(
        build_duke_dataset(ROTATE_180.orient_array(PHANTOM.volume)), tmp_path / "turned.dcm"
    )
    for view in ("rcc", "lcc"):
        stack, uncached = with_view(reused, view), with_view(tomolens.read_stack(rotated_path), view)
        assert stack.orientation != uncached.orientation
        score, expected = (
            small_model.classify(stack, BOX),
            small_model.classify(uncached, map_box(BOX, ROTATE_180)),
        )
        for name in ("malignancy", "members", "cistm", "quality"):
            assert getattr(score, name) == pytest.approx(getattr(expected, name), abs=1e-6)
