"""Format detection, padded Pixel Data, colour DICOM, and Netpbm, BMP and JPEG 2000 files."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate
from scipy.ndimage import gaussian_filter

from support.dicom_files import (
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    generate_noise,
    write_dicom,
)
from tomolens import read_stack
from tomolens.core.errors import ImageError
from tomolens.io.read import find_stacks, is_breast_study

FRAME = generate_noise()[0]
RGB = np.random.default_rng(0).integers(256, size=(24, 20, 3), dtype=np.uint8)
COLOUR_ATTRIBUTES = {
    "BitsAllocated": 8,
    "BitsStored": 8,
    "HighBit": 7,
    "SamplesPerPixel": 3,
    "PlanarConfiguration": 0,
    "PhotometricInterpretation": "RGB",
}
COLOUR_ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, level=0, codecformat="j2k"),
    uid.HTJ2KLossless: lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True),
}


def compute_luminance(pixels):
    return np.asarray(Image.fromarray(pixels).convert("L"), int)


def create_smooth_volume(shape):
    """Spatially correlated tissue above rows of air, so that the last pixels look like zero padding."""
    volume = gaussian_filter(generate_noise(shape).astype(float), 2).astype(np.uint16)
    volume[:, -4:] = 0
    return volume


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("shape", [(1, 40, 32), (1, 32, 32), (3, 40, 32)])
@pytest.mark.parametrize("padding_pixel_count", [3, 32, 40, 96, 120])
def test_padded_pixel_data_is_read(tmp_path, syntax, shape, padding_pixel_count):
    for name, volume in {"noise": generate_noise(shape), "smooth": create_smooth_volume(shape)}.items():
        dataset = build_tomosynthesis(volume)
        dataset.PixelData += bytes(2 * padding_pixel_count)
        np.testing.assert_array_equal(list(read_stack(write_dicom(dataset, tmp_path / name, syntax))), volume)


@pytest.mark.parametrize(("frame_count", "attributes"), [(1, {"Columns": 31}), (3, {"Rows": 39})])
def test_wrong_frame_size_is_refused_although_the_excess_is_zero(tmp_path, frame_count, attributes):
    dataset = build_tomosynthesis(create_smooth_volume((frame_count, 40, 32)), **attributes)
    with pytest.raises(ImageError, match=r"a\.dcm"):
        read_stack(write_dicom(dataset, tmp_path / "a.dcm"))


def test_pydicom_padded_sample_is_read():
    padded, original = (get_testdata_file(f"MR_small{name}.dcm", download=False) for name in ("_padded", ""))
    np.testing.assert_array_equal(read_stack(padded)[0], dcmread(original).pixel_array)


@pytest.mark.parametrize("syntax", [*COLOUR_ENCODERS, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless])
def test_lossless_colour_dicom_is_converted_to_luminance(tmp_path, syntax):
    dataset = build_mammogram(RGB, **COLOUR_ATTRIBUTES)
    if syntax in COLOUR_ENCODERS:
        dataset = dcmread(write_dicom(dataset, tmp_path / "a"))
        dataset.add_new("PixelData", "OB", encapsulate([bytes(COLOUR_ENCODERS[syntax](RGB))]))
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(tmp_path / "a")
    else:
        write_dicom(dataset, tmp_path / "a", syntax)
    np.testing.assert_allclose(read_stack(tmp_path / "a")[0], compute_luminance(RGB), atol=1)


@pytest.mark.parametrize(
    "name",
    [
        "SC_rgb_jpeg_dcmtk.dcm",
        "SC_rgb_dcmtk_+eb+cr.dcm",
        "SC_rgb_dcmtk_+eb+cy+np.dcm",
        "SC_jpeg_no_color_transform.dcm",
        "SC_rgb_gdcm_KY.dcm",
    ],
)
def test_colour_samples_agree_with_pydicom(name):
    path = get_testdata_file(name, download=False)
    np.testing.assert_allclose(read_stack(path)[0], compute_luminance(dcmread(path).pixel_array), atol=3)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".nii"])
def test_dicom_is_detected_under_any_suffix(tmp_path, suffix):
    for index, dataset in enumerate(build_slice_series(generate_noise())):
        write_dicom(dataset, tmp_path / "mixed" / f"{index}{suffix if index % 2 else '.dcm'}")
        write_dicom(dataset, tmp_path / "renamed" / f"{index}{suffix}")
    for directory in tmp_path.iterdir():
        np.testing.assert_array_equal(list(read_stack(directory)), generate_noise())
        assert is_breast_study(directory)


@pytest.mark.parametrize("name", ["a.dcm", "a"])
def test_raster_image_is_detected_by_signature(tmp_path, name):
    Image.fromarray(FRAME).save(tmp_path / name, "PNG")
    (stack,) = find_stacks([tmp_path]).stacks
    np.testing.assert_array_equal(stack[0], FRAME)


@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [
        *((suffix, RGB[..., 0]) for suffix in ("pgm", "bmp", "jp2", "j2k")),
        *((suffix, FRAME * 60) for suffix in ("pgm", "jp2")),
        *((suffix, RGB) for suffix in ("ppm", "bmp", "jp2")),
    ],
)
def test_raster_formats_written_by_pillow(tmp_path, suffix, pixels):
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}")
    stack = read_stack(path)
    assert (stack.shape, stack.dtype) == ((1, 24, 20), pixels.dtype)
    expected, tolerance = (compute_luminance(pixels), 1) if pixels.ndim == 3 else (pixels, 0)
    np.testing.assert_allclose(stack[0].astype(int), expected, atol=tolerance)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ImageError, match=path.name):
        read_stack(path)[0]


@pytest.mark.parametrize(
    ("signature", "samples"),
    [(b"P5", FRAME.astype(">u2").tobytes()), (b"P2", " ".join(map(str, FRAME.ravel())).encode())],
    ids=["binary", "ascii"],
)
def test_pgm_keeps_stored_values_for_any_maxval(tmp_path, signature, samples):
    (tmp_path / "a.pgm").write_bytes(signature + b"\n# 2 comments\n20 24\n#\n1023\n" + samples)
    np.testing.assert_array_equal(read_stack(tmp_path / "a.pgm")[0], FRAME, strict=True)
