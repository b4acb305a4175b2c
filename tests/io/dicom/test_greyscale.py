"""The greyscale pipeline from stored values to display values (DICOM PS3.3 C.11)."""

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from support.dicom_files import (
    build_mammogram,
    build_tomosynthesis,
    generate_noise,
    get_shared_groups,
    update_attributes,
    write_dicom,
)
from tomolens import read_stack
from tomolens.imaging.slice_image import SliceImage
from tomolens.io.dicom.header import create_dataset

FRAME = generate_noise()[0]


@pytest.fixture
def open_dataset(tmp_path):
    return lambda dataset, *syntax: read_stack(write_dicom(dataset, tmp_path / "a.dcm", *syntax))


def apply_linear_window(values, centre=512, width=512):
    return np.clip((values - (centre - 0.5)) / (width - 1) + 0.5, 0, 1)


def build_lookup_table(entries, first, bits, vr="OW", order="<", **attributes):
    dataset = create_dataset(**attributes)
    dataset.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    dataset.add_new("LUTData", vr, entries.astype(f"{order}u2").tobytes() if vr == "OW" else entries.tolist())
    return dataset


@pytest.mark.parametrize("shape", [None, "INVERSE"])
def test_monochrome1_is_inverted_once_after_windowing(open_dataset, shape):
    frame = FRAME.copy()
    frame[:, :3], frame[:, 3] = 1023, 0  # air, and padding that inversion would turn white
    dataset = build_mammogram(
        frame, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape=shape, WindowCenter=400
    )
    dataset.add_new("PixelPaddingValue", "US", 0)
    image = open_dataset(dataset).display(0)
    assert not image[:, :4].any()
    np.testing.assert_allclose(image[:, 4:], 1 - apply_linear_window(FRAME[:, 4:], 400), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        ("LINEAR", lambda x: apply_linear_window(x, 500, 8)),
        ("LINEAR_EXACT", lambda x: np.clip((x - 500) / 8 + 0.5, 0, 1)),
        ("SIGMOID", lambda x: 1 / (1 + np.exp(-4 * (x - 500) / 8))),
    ],
)
@pytest.mark.parametrize("is_title_case", [False, True])
def test_window_functions(tmp_path, function, formula, is_title_case):
    frame = (FRAME % 40 + 480).astype(np.uint16)
    path = write_dicom(
        build_mammogram(frame, WindowCenter=500, WindowWidth=8, VOILUTFunction=function), tmp_path / "a"
    )
    if is_title_case:
        path.write_bytes(path.read_bytes().replace(function.encode(), function.title().encode()))
    np.testing.assert_allclose(read_stack(path).display(0), formula(frame.astype(float)), atol=1e-6)


@pytest.mark.parametrize(
    ("syntax", "vr", "order"),
    [
        (uid.ExplicitVRLittleEndian, "OW", "<"),
        (uid.ExplicitVRLittleEndian, "US", "<"),
        (uid.ImplicitVRLittleEndian, "OW", "<"),
        (uid.ExplicitVRBigEndian, "OW", ">"),
    ],
)
def test_voi_table_precedes_windows(open_dataset, syntax, vr, order):
    entries = (np.linspace(0, 1, 600) ** 2 * 4000).astype(int)
    tables = [build_lookup_table(entries, 200, 12, vr, order, LUTExplanation="SOFTER")]
    stack = open_dataset(build_mammogram(FRAME, VOILUTSequence=tables), syntax)
    assert [window.name for window in stack.get_greyscale(0).windows] == ["SOFTER", "Window 1"]
    np.testing.assert_allclose(stack.display(0), entries[np.clip(FRAME, 200, 799) - 200] / 4095, atol=1e-6)


def test_rescale_precedes_window(open_dataset):
    stack = open_dataset(build_mammogram(FRAME, RescaleSlope=2, RescaleIntercept=-1000, WindowCenter=0))
    np.testing.assert_allclose(stack.display(0), apply_linear_window(2.0 * FRAME - 1000, 0), atol=1e-6)


def test_first_of_several_windows_is_default(open_dataset):
    stack = open_dataset(
        build_mammogram(
            FRAME, WindowCenter=[300, 600], WindowWidth=[200, 50], WindowCenterWidthExplanation=["A", "B"]
        )
    )
    first, second = stack.get_greyscale(0).windows
    assert (first.name, second.name) == ("A", "B")
    np.testing.assert_allclose(stack.display(0), apply_linear_window(FRAME, 300, 200), atol=1e-6)
    np.testing.assert_allclose(stack.display(0, second), apply_linear_window(FRAME, 600, 50), atol=1e-6)


def test_window_precedence_is_frame_then_shared_then_top_level(open_dataset):
    dataset = build_tomosynthesis(generate_noise(), WindowCenter=100, WindowWidth=512)
    dataset.PerFrameFunctionalGroupsSequence[1].FrameVOILUTSequence = [
        create_dataset(WindowCenter=700, WindowWidth=512)
    ]
    assert [open_dataset(dataset).get_greyscale(index).windows[0].centre for index in range(3)] == [
        512,
        700,
        512,
    ]
    update_attributes(get_shared_groups(dataset), FrameVOILUTSequence=None)
    assert [open_dataset(dataset).get_greyscale(index).windows[0].centre for index in range(3)] == [
        100,
        700,
        100,
    ]


def test_zero_width_window_falls_back_to_value_range(open_dataset):
    image = open_dataset(build_mammogram(FRAME, WindowCenter=0, WindowWidth=0)).display(0)
    np.testing.assert_allclose(image, (FRAME - FRAME.min()) / np.ptp(FRAME), atol=1e-6)


def test_padding_frame_is_black_and_excluded_from_range(open_dataset):
    volume = generate_noise() // 4 + 100
    volume[0] = 1023
    dataset = build_tomosynthesis(volume)
    dataset.add_new("PixelPaddingValue", "US", 1023)
    update_attributes(get_shared_groups(dataset), FrameVOILUTSequence=None)
    stack = open_dataset(dataset)
    assert not stack.display(0).any()
    assert not SliceImage.from_stack(stack, 0).compute_breast_mask().any()
    assert stack.get_greyscale(1).windows[0].limits == (volume[1:].min(), volume[1:].max())


def test_real_modality_table_matches_pydicom(shared_data):
    path = shared_data / "dicom" / "mlut_18.dcm"
    dataset, stack = dcmread(path), read_stack(path)
    np.testing.assert_array_equal(
        stack.get_greyscale(0).rescale(stack[0]), apply_modality_lut(dataset.pixel_array, dataset)
    )


def test_window_matches_pydicom(tmp_path):
    path = write_dicom(build_mammogram(FRAME, WindowCenter=333, WindowWidth=401), tmp_path / "a")
    np.testing.assert_allclose(
        read_stack(path).display(0), apply_voi_lut(FRAME, dcmread(path)) / 1023, atol=1e-6
    )
