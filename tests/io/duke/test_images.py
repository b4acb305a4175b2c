"""The header conventions and the orientation rule of the Duke BCS-DBT collection."""

import numpy as np
import pytest
from pydicom import dcmread, uid

from support.dicom_files import (
    build_duke_dataset,
    generate_noise,
    update_attributes,
    write_dicom,
    write_duke_download,
)
from tomolens import read_stack
from tomolens.core.orientation import IDENTITY_ORIENTATION, ROTATE_180
from tomolens.io.read import with_spacing, with_view


def generate_breast_volume(edge, frame_count=4):
    volume = generate_noise((frame_count, 24, 20))
    volume[..., slice(12, None) if edge == "left" else slice(8)] = 0
    return volume


@pytest.fixture
def path(tmp_path):
    return write_dicom(build_duke_dataset(generate_noise()), tmp_path / "1-1.dcm", uid.JPEG2000Lossless)


def test_only_requested_frame_is_decoded(path):
    stack = read_stack(path)
    assert not any(map(stack.is_decoded, range(4)))
    stack.display(2)
    assert list(map(stack.is_decoded, range(4))) == [False, False, True, False]


def test_ten_bit_values_are_exact_and_in_stored_order(path):
    np.testing.assert_array_equal(list(read_stack(path)), generate_noise())


def test_shared_window_is_applied(path):
    expected = np.clip((generate_noise()[1] - 511.5) / 511 + 0.5, 0, 1)
    np.testing.assert_allclose(read_stack(path).display(1), expected, atol=1e-6)


def test_spacing_is_unknown_until_specified(path):
    stack = read_stack(path)
    assert stack.spacing_mm == (None, None, None)
    assert stack.info.kind_description == "tomosynthesis slices"  # not slabs, whatever the Slice Thickness
    info = with_spacing(stack, (1, 0.2, 0.1)).info
    assert (info.spacing_mm, info.pixel_aspect) == ((1, 0.2, 0.1), 2)
    assert info.is_spacing_overridden
    assert not stack.info.is_spacing_overridden


def test_more_per_frame_items_than_frames(tmp_path):
    dataset = build_duke_dataset(generate_noise())
    dataset.PerFrameFunctionalGroupsSequence = list(dataset.PerFrameFunctionalGroupsSequence) * 3
    np.testing.assert_array_equal(list(read_stack(write_dicom(dataset, tmp_path / "a"))), generate_noise())


def test_side_is_unknown_until_specified(path):
    stack = read_stack(path)
    assert (stack.info.side, stack.info.projection, stack.orientation) == (None, "cc", IDENTITY_ORIENTATION)
    assert with_view(stack, "rcc2").info.view == "rcc2"


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_collection_is_detected_by_private_element_or_ids(tmp_path, syntax):
    dataset = build_duke_dataset(generate_noise())
    assert read_stack(write_dicom(dataset, tmp_path / "a", syntax)).info.duke
    dataset.remove_private_tags()
    assert not read_stack(write_dicom(dataset, tmp_path / "b", syntax)).info.duke
    update_attributes(dataset, PatientID="DBT-P00013", StudyID="DBT-S00163")
    assert read_stack(write_dicom(dataset, tmp_path / "c", syntax)).info.duke


@pytest.mark.parametrize(
    ("edge", "view", "expected"),
    [
        ("left", "lcc", IDENTITY_ORIENTATION),
        ("left", "rcc", ROTATE_180),
        ("right", "rmlo1", IDENTITY_ORIENTATION),
        ("right", "lmlo", ROTATE_180),
    ],
)
def test_opposite_chest_wall_is_rotated_not_mirrored(tmp_path, edge, view, expected):
    stack = read_stack(write_dicom(build_duke_dataset(generate_breast_volume(edge)), tmp_path / "a"), view)
    assert stack.orientation == expected
    np.testing.assert_array_equal(list(stack), generate_breast_volume(edge))


def test_blank_middle_frame_does_not_determine_side(tmp_path):
    volume = generate_breast_volume("right", frame_count=5)
    volume[2] = 0
    assert (
        read_stack(write_dicom(build_duke_dataset(volume), tmp_path / "a"), "rcc").orientation
        == IDENTITY_ORIENTATION
    )


def test_rotated_phantom_is_displayed_upright(tmp_path):
    rotated = write_duke_download(tmp_path).rotated
    stack = read_stack(rotated.path, rotated.view)
    np.testing.assert_array_equal(stack.orientation.orient_array(stack[0]), rotated.phantom.volume[0])


def test_real_header(shared_data):
    path = shared_data / "dicom" / "DBT-P00853_jpeg2k_3d.dcm"
    stack = read_stack(path)
    assert (stack.info.duke, stack.info.side, stack.info.projection) == (True, None, "cc")
    assert (stack.shape, stack.spacing_mm) == ((4, 128, 128), (None, None, None))
    assert stack.info.study_id == dcmread(path).StudyID
    assert stack.get_greyscale(0).windows[0].limits == (256, 767)
    assert stack.get_greyscale(0).padding == (0, 4)
