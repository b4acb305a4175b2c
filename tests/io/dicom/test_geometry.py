"""Spacing, side, view and display orientation."""

import itertools

import numpy as np
import pytest

from support.dicom_files import (
    build_mammogram,
    build_tomosynthesis,
    generate_noise,
    get_shared_groups,
    update_attributes,
    write_dicom,
)
from tomolens import Lesion, read_stack
from tomolens.core.errors import ImageError
from tomolens.core.orientation import IDENTITY_ORIENTATION, Orientation
from tomolens.io.dicom.header import create_dataset
from tomolens.io.read import with_spacing, with_view

FRAME = generate_noise()[0]
ORIENTATIONS = [Orientation(*flags) for flags in itertools.product([False, True], repeat=3)]
# Row and column directions of each view as displayed, from IHE's Mammography Image profile.
CONVENTION = {
    "rcc": ("P", "L"),
    "lcc": ("A", "R"),
    "rmlo": ("P", "FL"),
    "lmlo": ("A", "FR"),
    "lml": ("A", "F"),
}
OPPOSITE = str.maketrans("APLRHF", "PARLFH")


@pytest.fixture
def open_dataset(tmp_path):
    return lambda dataset: read_stack(write_dicom(dataset, tmp_path / "a.dcm"))


@pytest.mark.parametrize(
    ("attributes", "spacing", "source"),
    [
        ({"PixelSpacing": [0.2, 0.1]}, (0.2, 0.1), "Pixel Spacing"),
        ({"ImagerPixelSpacing": [0.2, 0.1]}, (0.2, 0.1), "not corrected"),
        ({"ImagerPixelSpacing": [0.2, 0.1], "factor": 2}, (0.1, 0.05), "magnification of 2"),
        ({"ImagerPixelSpacing": [0.2, 0.1], "PixelSpacing": [0.2, 0.1], "factor": 2}, (0.1, 0.05), "of 2"),
        (
            {"ImagerPixelSpacing": [0.2, 0.1], "PixelSpacing": [0.1, 0.05], "factor": 2},
            (0.1, 0.05),
            "Pixel Sp",
        ),
        ({"PixelSpacing": [0, 0], "PixelAspectRatio": [2, 1]}, (None, None), ""),
    ],
)
def test_spacing_and_its_source(open_dataset, attributes, spacing, source):
    factor = attributes.pop("factor", None)
    info = open_dataset(
        build_mammogram(FRAME, EstimatedRadiographicMagnificationFactor=factor, **attributes)
    ).info
    assert info.spacing_mm == (None, *spacing)
    assert info.pixel_aspect == 2
    assert source in info.spacing_source


def test_slice_spacing_requires_positions(open_dataset):
    dataset = build_tomosynthesis(generate_noise(), "rmlo")
    assert open_dataset(dataset).spacing_mm == (1, 0.25, 0.25)
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    assert open_dataset(dataset).spacing_mm == (None, 0.25, 0.25)


def test_frames_keep_their_stored_order(open_dataset):
    dataset = build_tomosynthesis(generate_noise())
    dataset.PerFrameFunctionalGroupsSequence = list(dataset.PerFrameFunctionalGroupsSequence)[::-1]
    stack = open_dataset(dataset)
    np.testing.assert_array_equal(list(stack), generate_noise())
    assert stack.spacing_mm[0] == 1


@pytest.mark.parametrize(("code", "scheme"), [("R-10226", "SRT"), ("R-10226", "SNM3"), ("399368009", "SCT")])
def test_side_and_view_are_read_from_codes(open_dataset, code, scheme):
    view = [create_dataset(CodeValue=code, CodingSchemeDesignator=scheme, CodeMeaning="oblique")]
    assert (
        open_dataset(build_tomosynthesis(generate_noise(), "rcc", ViewCodeSequence=view)).info.view == "rmlo"
    )


@pytest.mark.parametrize("view", CONVENTION)
@pytest.mark.parametrize("stored", ORIENTATIONS)
def test_patient_orientation_orients_image_and_boxes(open_dataset, view, stored):
    along_row, down_column = CONVENTION[view][:: -1 if stored.transpose else 1]
    letters = [along_row.translate(OPPOSITE) if stored.flip_columns else along_row]
    letters += [down_column.translate(OPPOSITE) if stored.flip_rows else down_column]
    tags = {
        "ImageLaterality": view[0].upper(),
        "ViewPosition": view[1:].upper(),
        "PatientOrientation": letters,
    }
    stack = open_dataset(build_mammogram(stored.orient_array(FRAME), **tags))
    np.testing.assert_array_equal(stack.orientation.orient_array(stack[0]), FRAME)

    displayed = Lesion.from_points(
        0, stack.orientation.map_to_display(Lesion(0, 2, 3, 4, 5).corners, stack.shape)
    )
    covered = FRAME[
        int(displayed.y) : int(displayed.y + displayed.height),
        int(displayed.x) : int(displayed.x + displayed.width),
    ]
    assert sorted(covered.flat) == sorted(stack[0][3:8, 2:6].flat)


@pytest.mark.parametrize("view", CONVENTION)
@pytest.mark.parametrize("stored", ORIENTATIONS)
def test_direction_cosines_orient_image(open_dataset, view, stored):
    dataset = build_tomosynthesis(stored.orient_array(generate_noise((2, 24, 20))), view)
    plane = get_shared_groups(dataset).PlaneOrientationSequence[0]
    along_row, down_column = np.reshape(plane.ImageOrientationPatient, (2, 3))[
        :: -1 if stored.transpose else 1
    ]
    cosines = [
        *along_row * (-1 if stored.flip_columns else 1),
        *down_column * (-1 if stored.flip_rows else 1),
    ]
    update_attributes(plane, ImageOrientationPatient=cosines)
    assert open_dataset(dataset).orientation == stored.inverse


def test_orientation_is_identity_until_side_is_specified(open_dataset):
    stack = open_dataset(build_mammogram(FRAME, ImageLaterality=None, PatientOrientation=["P", "L"]))
    assert (stack.info.view, stack.orientation) == (None, IDENTITY_ORIENTATION)
    assert with_view(stack, "L CC").orientation == Orientation(flip_rows=True, flip_columns=True)


@pytest.mark.parametrize("view", ["cc", "left", "xcc", "lcc22", "r"])
def test_invalid_view_is_rejected(open_dataset, view):
    with pytest.raises(ImageError, match=f'"{view}"'):
        with_view(open_dataset(build_mammogram(FRAME)), view)


@pytest.mark.parametrize("spacing", [(1, 0, 0), (-1, 1, 1), (1, np.nan, 1), (1, np.inf, 1), (1, 0.1, None)])
def test_invalid_spacing_is_rejected(open_dataset, spacing):
    with pytest.raises(ImageError, match="spacing"):
        with_spacing(open_dataset(build_mammogram(FRAME)), spacing)
