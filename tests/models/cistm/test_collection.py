from dataclasses import replace

import numpy as np
import pytest

from tomolens.core.errors import LesionError
from tomolens.core.lesion import Lesion, Outline
from tomolens.core.orientation import ROTATE_180
from tomolens.core.stack import Stack
from tomolens.core.stack_info import StackInfo
from tomolens.imaging.phantom import generate_phantom
from tomolens.models.cistm.collection import build_collection
from tomolens.models.cistm.settings import PAPER_CISTM_SETTINGS, PLAIN_BOX_CISTM_SETTINGS, CistmSettings

BOXES = CistmSettings(outline=False)
PAIRED = CistmSettings(slices=3, outline=False, paired_views=True)
BOX = Lesion(2, 20, 100, 40, 30)


@pytest.fixture(scope="module")
def phantom():
    return generate_phantom((8, 400, 320))


def create_stack(phantom, **info):
    return Stack.from_array(phantom.volume, StackInfo(**info))


def list_nonzero_slices(collection):
    return np.flatnonzero(collection.pixels.any(axis=(1, 2))).tolist()


def test_twenty_slices_are_centred_on_the_lesion_and_zero_padded(phantom):
    collection = build_collection(create_stack(phantom), BOX, BOXES)
    assert (collection.pixels.shape, collection.pixels.dtype) == ((20, 30, 40), np.int16)
    assert list_nonzero_slices(collection) == list(range(8, 16))
    assert np.corrcoef(collection.pixels[10].ravel(), phantom.volume[2, 100:130, 20:60].ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("info", "shape", "note"),
    [
        ({"spacing_mm": (1, 0.2, 0.05)}, (60, 20), ""),
        ({}, (30, 40), "0.1 mm"),
        ({"pixel_aspect": 1.5}, (45, 40), "0.1 mm"),
        ({"spacing_mm": (1, 2.0, 3.475)}, (300, 695), "canvas"),
    ],
)
def test_pixels_are_a_tenth_of_a_millimetre_only_where_that_is_known(phantom, info, shape, note):
    collection = build_collection(create_stack(phantom, **info), BOX, BOXES)
    assert collection.pixels.shape[1:] == shape
    assert [note in text for text in collection.notes] == [True] * bool(note)


def test_plain_box_fills_the_canvas_and_notes_its_single_slice(phantom):
    collection = build_collection(create_stack(phantom), BOX, PLAIN_BOX_CISTM_SETTINGS)
    single_slice = build_collection(
        Stack.from_array(phantom.volume[2]), replace(BOX, slice=0), PLAIN_BOX_CISTM_SETTINGS
    )
    assert collection.pixels.shape == (1, 36, 48)
    assert np.abs(collection.pixels - single_slice.pixels).max() <= 2
    assert "one slice" in collection.notes[0]
    assert not single_slice.notes


def test_collection_is_invariant_to_gain_and_offset(phantom):
    eight_bit = (phantom.volume // 4).astype(np.uint8)
    faint = (eight_bit // 2 + 60).astype(np.uint8)
    first, second = (
        build_collection(Stack.from_array(volume), BOX, BOXES).pixels
        for volume in (eight_bit // 2 * 2, faint)
    )
    assert first.std() > 500
    assert np.abs(first - second).max() <= 2


def test_existing_outline_masks_the_collection(phantom):
    mask = np.zeros((3, 20, 20), bool)
    mask[:, 4:14, 2:8] = mask[1, 4:7, 8:18] = True
    lesion = replace(BOX, outline=Outline(3, 105, 25, mask))
    collection = build_collection(create_stack(phantom), lesion, PAPER_CISTM_SETTINGS)
    assert list_nonzero_slices(collection) == [9, 10, 11]
    assert np.array_equal(collection.pixels[9:12] != 0, mask[:, 4:14, 2:18])


def test_a_box_is_outlined_first(phantom):
    collection = build_collection(create_stack(phantom), phantom.smooth, PAPER_CISTM_SETTINGS)
    assert 0.5 < (collection.pixels[10] != 0).mean() < 0.95
    assert not any("outlined" in note for note in collection.notes)


def test_failed_segmentation_falls_back_to_the_box_with_a_note():
    flat = Stack.from_array(np.full((200, 200), 100, np.uint8))
    collection = build_collection(flat, replace(BOX, slice=0), PAPER_CISTM_SETTINGS)
    assert collection.pixels[10].all()
    assert any("outlined" in note for note in collection.notes)
    assert "19" in collection.notes[-1]


def test_box_outside_the_image_raises(phantom):
    with pytest.raises(LesionError, match="outside"):
        build_collection(create_stack(phantom), replace(BOX, x=5000), PLAIN_BOX_CISTM_SETTINGS)


def test_two_views_are_one_collection_with_the_cc_first(phantom):
    other = generate_phantom((8, 400, 320), seed=1).volume
    cc, box = create_stack(phantom, projection="cc"), Lesion(4, 30, 200, 20, 20)
    mlo = Stack.from_array(other, StackInfo(projection="mlo"))
    rotated = Stack(
        Stack.from_array(ROTATE_180.orient_array(other)).source, mlo.info, lambda stack: ROTATE_180
    )
    rotated_box = Lesion.from_points(4, ROTATE_180.map_to_stored(box.corners, other.shape))

    pair = build_collection(cc, BOX, PAIRED, (mlo, box)).pixels

    single = PAIRED.model_copy(update={"paired_views": False})
    assert np.array_equal(pair[:3], build_collection(cc, BOX, single, (mlo, box)).pixels)
    assert np.array_equal(pair[3:, 5:25, 10:30], build_collection(mlo, box, single).pixels)
    assert np.array_equal(pair, build_collection(mlo, box, PAIRED, (cc, BOX)).pixels)
    assert np.abs(pair - build_collection(cc, BOX, PAIRED, (rotated, rotated_box)).pixels).max() <= 2


def test_missing_view_is_repeated_with_a_note(phantom):
    collection = build_collection(create_stack(phantom), BOX, PAIRED)
    assert np.array_equal(collection.pixels[:3], collection.pixels[3:])
    assert "linked view" in collection.notes[-1]
