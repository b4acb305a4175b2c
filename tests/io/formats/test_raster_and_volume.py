"""PNG, JPEG and TIFF files, directories of them, and NIfTI and NRRD volumes."""

import imagecodecs
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image

from support.dicom_files import generate_noise
from tomolens import read_stack
from tomolens.core.errors import ImageError
from tomolens.core.orientation import IDENTITY_ORIENTATION
from tomolens.io.read import find_stacks, is_breast_study

VOLUME_16_BIT = generate_noise() * 60
VOLUME_8_BIT = (generate_noise() // 4).astype(np.uint8)


def save_png_files(directory, names, frames=VOLUME_8_BIT):
    for name, frame in zip(names, frames, strict=False):
        Image.fromarray(frame).save(directory / f"{name}.png")


def save_volume(path, volume, steps=(0.1, 0.2, 1.5)):
    """`steps` is the spacing in the file's axis order: columns, rows and slices."""
    if path.suffix == ".nrrd":
        nrrd.write(str(path), volume.T, {"space dimension": 3, "space directions": np.diag(steps)})
    else:
        nibabel.save(nibabel.Nifti1Image(volume.T, np.diag([-steps[0], *steps[1:], 1])), path)
    return path


@pytest.mark.parametrize("suffix", ["png", "TIF"])
@pytest.mark.parametrize("frame", [VOLUME_16_BIT[0], VOLUME_8_BIT[0]], ids=["16", "8"])
@pytest.mark.parametrize("as_rgb", [False, True])
def test_lossless_raster_is_exact(tmp_path, suffix, frame, as_rgb):
    path, pixels = tmp_path / f"a.{suffix}", np.dstack([frame] * 3) if as_rgb else frame
    path.write_bytes(imagecodecs.png_encode(pixels)) if suffix == "png" else tifffile.imwrite(path, pixels)
    stack = read_stack(path)
    assert stack.shape == (1, 24, 20)
    np.testing.assert_array_equal(stack[0], frame, strict=True)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_jpeg_matches_pillow_and_is_not_reoriented(tmp_path, mode):
    Image.fromarray(VOLUME_8_BIT[0]).convert(mode).save(tmp_path / "a.jpg")
    stack = read_stack(tmp_path / "a.jpg", "rcc", image_type="mammogram", pixel_aspect=1.5)
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_allclose(stack.display(0), np.asarray(image.convert("L")) / 255, atol=1e-6)
    assert (stack.orientation, stack.spacing_mm) == (IDENTITY_ORIENTATION, (None, None, None))
    assert (stack.info.view, stack.info.image_type, stack.info.pixel_aspect) == ("rcc", "mammogram", 1.5)
    assert not is_breast_study(tmp_path / "a.jpg")  # left to napari's own reader


def test_palette_is_applied(tmp_path):
    image = Image.fromarray(VOLUME_8_BIT[0]).convert("P")
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_stack(tmp_path / "a.png")[0], 255 - VOLUME_8_BIT[0])


def test_slices_stored_as_colour_planes_are_not_blended(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME_16_BIT[:3], photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(list(read_stack(tmp_path / "a.tif")), VOLUME_16_BIT[:3])


def test_multi_page_miniswhite_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME_8_BIT, photometric="miniswhite", compression="lzw")
    stack = read_stack(tmp_path / "a.tif")
    np.testing.assert_array_equal(list(stack), VOLUME_8_BIT)
    np.testing.assert_allclose(stack.display(2), 1 - VOLUME_8_BIT[2] / 255, atol=1e-6)


@pytest.mark.parametrize(
    "names", [["s1", "s2", "s10", "s11"], ["P7_lcc_8", "P7_lcc_9", "P7_lcc_10", "P7_lcc_11"]]
)
def test_numbered_images_form_one_stack_in_natural_order(tmp_path, names):
    save_png_files(tmp_path, names)
    (scanned_stack,) = find_stacks([tmp_path]).stacks
    for stack in (scanned_stack, read_stack(tmp_path), read_stack(scanned_stack.info.path)):
        np.testing.assert_array_equal(list(stack), VOLUME_8_BIT)
    assert len(read_stack(tmp_path / f"{names[0]}.png")) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["P1_lcc_s16", "P2_lcc_s17", "P3_lcc_s18"],
        ["00001_LEFT_CC", "00001_LEFT_MLO", "00004_LEFT_CC"],
        ["patient1", "patient2", "patient3"],
        ["lcc", "rcc", "lmlo"],
        ["10452", "20981", "77310"],
    ],
)
def test_unrelated_images_are_separate_stacks(tmp_path, names):
    save_png_files(tmp_path, names)
    assert [len(stack) for stack in find_stacks([tmp_path]).stacks] == [1, 1, 1]
    with pytest.raises(ImageError, match=" 3 "):
        read_stack(tmp_path)


def test_images_of_different_sizes_are_separate_stacks(tmp_path):
    save_png_files(tmp_path, ["1", "2"], [VOLUME_8_BIT[0], VOLUME_8_BIT[1, :10]])
    assert len(find_stacks([tmp_path]).stacks) == 2


def test_real_directory_has_separate_images(shared_data):
    directory = shared_data / "dbt-slices" / "images"
    assert [stack.info.path for stack in find_stacks([directory]).stacks] == sorted(directory.iterdir())


@pytest.mark.parametrize("length", [0, 200])
def test_corrupt_slice_keeps_its_index(tmp_path, length):
    save_png_files(tmp_path, "0123")
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:length])
    stack = read_stack(tmp_path)
    with pytest.raises(ImageError, match=r"Frame 2 of 4 in 1\.png"):
        stack[1]
    np.testing.assert_array_equal(stack[2], VOLUME_8_BIT[2])


def test_truncated_jpeg_is_rejected(tmp_path):
    Image.fromarray(VOLUME_8_BIT[0]).save(path := tmp_path / "a.jpg", quality=95)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ImageError, match=r"a\.jpg"):
        read_stack(path)[0]


def test_oversized_image_is_rejected_among_slices(tmp_path):
    save_png_files(tmp_path, "01")
    Image.new("1", (9000, 9000)).save(tmp_path / "2.png")
    with pytest.raises(ImageError, match="80,000,000"):
        read_stack(tmp_path / "2.png")
    result = find_stacks([tmp_path])
    assert (len(result.stacks), len(result.problems)) == (2, 1)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd"])
def test_volume_has_its_spacing(tmp_path, name):
    stack = read_stack(save_volume(tmp_path / name, VOLUME_16_BIT))
    np.testing.assert_array_equal(list(stack), VOLUME_16_BIT)
    np.testing.assert_array_equal(read_stack(tmp_path / name), VOLUME_16_BIT, strict=True)
    assert (stack.spacing_mm, stack.info.pixel_aspect) == ((1.5, 0.2, 0.1), 2)


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd"])
def test_one_millimetre_pixel_spacing_is_unknown(tmp_path, name):
    assert read_stack(save_volume(tmp_path / name, VOLUME_16_BIT, (1, 1, 1))).spacing_mm == (None, None, None)


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
def test_nrrd_encodings_and_byte_order(tmp_path, encoding):
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME_16_BIT.T.astype(">u2"), {"encoding": encoding})
    np.testing.assert_array_equal(read_stack(tmp_path / "a.nrrd"), VOLUME_16_BIT, strict=True)


def test_truncated_tiff_is_reported_and_not_zero_filled(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        for frame in VOLUME_16_BIT:
            tiff.write(frame, tile=(16, 16), metadata=None)
    path.write_bytes((data := path.read_bytes())[: len(data) * 5 // 8])
    stack = read_stack(path)
    assert [" 3 " in note for note in stack.info.notes] == [True]
    np.testing.assert_array_equal(stack[1], VOLUME_16_BIT[1])
    with pytest.raises(ImageError, match="3 of 3"):
        stack[2]


def test_nifti_scaling_applies_only_to_display(tmp_path):
    image = nibabel.Nifti1Image(VOLUME_16_BIT.T, np.eye(4))
    image.header.set_slope_inter(-2, 5)
    nibabel.save(image, tmp_path / "a.nii")
    stack = read_stack(tmp_path / "a.nii")
    np.testing.assert_array_equal(stack[1], VOLUME_16_BIT[1])
    np.testing.assert_allclose(
        stack.display(1), (VOLUME_16_BIT.max() - VOLUME_16_BIT[1]) / np.ptp(VOLUME_16_BIT), atol=1e-6
    )


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd"])
def test_truncated_volume_keeps_its_first_frames(tmp_path, name):
    volume = generate_noise((4, 200, 200))
    path = save_volume(tmp_path / name, volume)
    path.write_bytes(path.read_bytes()[:-100])
    stack = read_stack(path)
    np.testing.assert_array_equal(stack[1], volume[1])
    with pytest.raises(ImageError, match="4 of 4"):
        stack[3]


def test_four_dimensional_volume_is_rejected(tmp_path):
    with pytest.raises(ImageError, match=r"a\.nii"):
        read_stack(save_volume(tmp_path / "a.nii", np.stack([VOLUME_16_BIT, VOLUME_16_BIT])))
