"""Every encoding gives the same stored values."""

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate

from support.dicom_files import ENCODERS, build_mammogram, build_tomosynthesis, generate_noise, write_dicom
from tomolens import read_stack
from tomolens.core.errors import ImageError

SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    *ENCODERS,
]
parametrize_syntax = pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)


@parametrize_syntax
def test_unsigned_values(tmp_path, syntax):
    stack = read_stack(write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a", syntax))
    assert stack[3].dtype == stack.dtype == np.uint16
    np.testing.assert_array_equal(list(stack), generate_noise())


@parametrize_syntax
def test_signed_values(tmp_path, syntax):
    frame = generate_noise()[0].astype(np.int16) - 512
    stack = read_stack(write_dicom(build_mammogram(frame), tmp_path / "a", syntax))
    assert stack[0].dtype == np.int16
    np.testing.assert_array_equal(stack[0], frame)


def test_bits_above_bits_stored_are_cleared(tmp_path):
    frame = generate_noise()[0]
    np.testing.assert_array_equal(
        read_stack(write_dicom(build_mammogram(frame | 0x8000), tmp_path / "a"))[0], frame
    )


@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEGLosslessSV1])
@pytest.mark.parametrize("fragments", [1, 3])
@pytest.mark.parametrize("offset_table", [True, False])
def test_fragmented_frames(tmp_path, syntax, fragments, offset_table):
    path = write_dicom(
        build_tomosynthesis(generate_noise()),
        tmp_path / "a",
        syntax,
        fragments_per_frame=fragments,
        has_bot=offset_table,
    )
    np.testing.assert_array_equal(list(read_stack(path)), generate_noise())


def test_offset_table_that_omits_item_headers(tmp_path):
    dataset = dcmread(
        write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a", uid.JPEG2000Lossless)
    )
    offsets = np.frombuffer(dataset.PixelData, "<u4", 4, 8) - 8 * np.arange(4, dtype="<u4")
    dataset.PixelData = dataset.PixelData[:8] + offsets.tobytes() + dataset.PixelData[24:]
    dataset.save_as(tmp_path / "b")
    np.testing.assert_array_equal(list(read_stack(tmp_path / "b")), generate_noise())


def test_lossy_8_bit_jpeg(tmp_path):
    frame = np.tile(np.arange(0, 200, 10, dtype=np.uint8), (24, 1))
    dataset = dcmread(
        write_dicom(build_mammogram(frame, BitsAllocated=8, BitsStored=8, HighBit=7), tmp_path / "a")
    )
    dataset.add_new("PixelData", "OB", encapsulate([bytes(imagecodecs.jpeg8_encode(frame, 98))]))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.save_as(tmp_path / "b")
    np.testing.assert_allclose(read_stack(tmp_path / "b")[0].astype(int), frame, atol=2)


def test_file_without_preamble_or_file_meta(tmp_path):
    dcmwrite(tmp_path / "a", build_mammogram(generate_noise()[0]), implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_stack(tmp_path / "a")[0], generate_noise()[0])


def test_colour_is_converted_to_greyscale(tmp_path):
    grey = (generate_noise()[0] // 4).astype(np.uint8)
    dataset = build_mammogram(
        grey, BitsAllocated=8, BitsStored=8, HighBit=7, SamplesPerPixel=3, PlanarConfiguration=0
    )
    dataset.PhotometricInterpretation, dataset.PixelData = "RGB", np.dstack([grey] * 3).tobytes()
    np.testing.assert_array_equal(read_stack(write_dicom(dataset, tmp_path / "a"))[0], grey)


def test_unsupported_transfer_syntax_is_named(tmp_path):
    dataset = dcmread(
        write_dicom(build_tomosynthesis(generate_noise()), tmp_path / "a", uid.JPEG2000Lossless)
    )
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    dataset.save_as(tmp_path / "film.dcm")
    with pytest.raises(ImageError, match=r"film\.dcm.*MPEG2"):
        read_stack(tmp_path / "film.dcm")


def test_real_files_match_pydicom(shared_data):
    paths = sorted((shared_data / "dicom").glob("*.dcm"))
    assert paths
    for path in paths:
        expected = dcmread(path).pixel_array
        np.testing.assert_array_equal(
            np.squeeze(list(read_stack(path))), expected, err_msg=path.name, strict=True
        )
