"""Masks overlay their image in patient space. SimpleITK is the oracle."""

import itertools

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid
from scipy.spatial.transform import Rotation

from support.dicom_files import (
    build_duke_dataset,
    build_mammogram,
    build_slice_series,
    build_tomosynthesis,
    get_shared_groups,
    write_dicom,
    write_series,
)
from tomolens import read_stack
from tomolens.core.errors import LesionError
from tomolens.io.formats.masks import read_mask, write_mask

# Square frames and as many slices, so that no wrong permutation is caught by its shape.
VOLUME = np.random.default_rng(0).integers(5, 1024, (6, 6, 6), dtype=np.uint16)
THRESHOLD = 600
ORIGIN = np.array([12.5, -30.25, 7.0])
OBLIQUE = Rotation.from_euler("xyz", [10, 38, -6], degrees=True).as_matrix()
STORAGE_ORIENTATIONS = [
    np.array([[0, y_sign, 0], [x_sign, 0, 0]], float)[::order]
    for y_sign, x_sign, order in itertools.product((1, -1), repeat=3)
]
MASK_NAMES = ("mask.nii.gz", "mask.nrrd")


def round_values(values):
    return [round(float(value), 6) for value in np.ravel(values)]


def write_multi_frame(directory, plane, depths):
    dataset = build_tomosynthesis(VOLUME)
    get_shared_groups(dataset).PlaneOrientationSequence[0].ImageOrientationPatient = round_values(plane)
    get_shared_groups(dataset).PixelMeasuresSequence[0].PixelSpacing = [0.2, 0.1]
    for depth, groups in zip(depths, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        groups.PlanePositionSequence[0].ImagePositionPatient = round_values(ORIGIN + depth * np.cross(*plane))
    return write_dicom(dataset, directory / "image.dcm")


def write_slice_files(directory, plane, step_mm, **attributes):
    datasets = build_slice_series(
        VOLUME, ImageOrientationPatient=round_values(plane), PixelSpacing=[0.2, 0.1], **attributes
    )
    for index, dataset in enumerate(datasets):
        dataset.ImagePositionPatient = round_values(ORIGIN + index * step_mm * np.cross(*plane))
    return write_series(datasets, directory / "series")[0].parent


def write_itk_volume(path, plane):
    image = sitk.GetImageFromArray(VOLUME)
    image.SetDirection(np.column_stack([*plane, -np.cross(*plane)]).ravel())
    image.SetOrigin(ORIGIN)
    image.SetSpacing((0.1, 0.2, 1.5))
    sitk.WriteImage(image, path)
    return path


SOURCE_WRITERS = {
    "ascending frames": lambda directory, plane: write_multi_frame(directory, plane, np.arange(6) * 1.5),
    "descending frames": lambda directory, plane: write_multi_frame(directory, plane, np.arange(6) * -1.5),
    "uneven frames": lambda directory, plane: write_multi_frame(directory, plane, [0, 1, 2, 4, 5, 6]),
    "ascending files": lambda directory, plane: write_slice_files(directory, plane, 1.5),
    "descending files": lambda directory, plane: write_slice_files(
        directory, plane, -1.5, ImagerPixelSpacing=[0.3, 0.15]
    ),
    "CT class files": lambda directory, plane: write_slice_files(
        directory, plane, 2, SOPClassUID=uid.CTImageStorage
    ),
    "NIfTI": lambda directory, plane: write_itk_volume(directory / "image.nii", plane),
    "NRRD": lambda directory, plane: write_itk_volume(directory / "image.nrrd", plane),
}


def read_itk_image(path):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)


def assert_masks_overlay_image(image_path, directory):
    """A threshold of the pixels must select the same voxels in both programs, in both directions."""
    stack, image = read_stack(image_path), read_itk_image(image_path)
    expected, itk_mask = (np.asarray(stack) > THRESHOLD).astype(np.uint8), image > THRESHOLD
    assert 0 < expected.sum() < expected.size
    for name, orientation in zip(MASK_NAMES, ("SLP", "AIR"), strict=True):
        write_mask(directory / name, expected, stack)
        resampled = sitk.Resample(
            sitk.ReadImage(directory / name), image, interpolator=sitk.sitkNearestNeighbor
        )
        np.testing.assert_array_equal(sitk.GetArrayFromImage(resampled), sitk.GetArrayFromImage(itk_mask))
        np.testing.assert_array_equal(read_mask(directory / name, stack), expected)
        reoriented = sitk.DICOMOrient(itk_mask, orientation) if image.GetDimension() == 3 else itk_mask
        sitk.WriteImage(reoriented, directory / f"itk-{name}")
        np.testing.assert_array_equal(read_mask(directory / f"itk-{name}", stack), expected)
    if image.GetDimension() == 3:
        canonical = nibabel.as_closest_canonical(nibabel.load(directory / "mask.nii.gz"))
        nibabel.save(canonical, directory / "canonical.nii")
        np.testing.assert_array_equal(read_mask(directory / "canonical.nii", stack), expected)


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCE_WRITERS)
def test_masks_overlay_the_image_in_every_storage_orientation(tmp_path, source):
    for index, plane in enumerate(STORAGE_ORIENTATIONS):
        rotation = OBLIQUE if index % 3 else np.eye(3)
        (directory := tmp_path / str(index)).mkdir()
        assert_masks_overlay_image(SOURCE_WRITERS[source](directory, plane @ rotation.T), directory)


@pytest.mark.parametrize(
    "attributes",
    [
        *(
            {"PatientOrientation": list(letters[::step])}
            for *letters, step in itertools.product("AP", "LR", [1, -1])
        ),
        {"PixelSpacing": [0.2, 0.1]},
        {"ImagerPixelSpacing": [0.2, 0.1], "EstimatedRadiographicMagnificationFactor": 1.8},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "NominalScannedPixelSpacing": [0.2, 0.1]},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "PixelSpacing": [0.2, 0.1]},
        {"NumberOfFrames": 6, "PixelData": VOLUME.tobytes(), "SpacingBetweenSlices": 2},
    ],
)
def test_masks_overlay_a_mammogram_without_a_position(tmp_path, attributes):
    assert_masks_overlay_image(
        write_dicom(build_mammogram(VOLUME[0], **attributes), tmp_path / "a.dcm"), tmp_path
    )


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_masks_overlay_a_duke_file(tmp_path, syntax):
    assert_masks_overlay_image(write_dicom(build_duke_dataset(VOLUME), tmp_path / "a.dcm", syntax), tmp_path)


def test_masks_overlay_volumes_with_unusual_headers(tmp_path):
    affine = np.array([[0, 0.1, 0, 5], [-0.2, 0, 0, 6], [0, 0, 1.5, 7], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(VOLUME.T, None), tmp_path / "unoriented.nii")
    nibabel.save(nibabel.Nifti1Image(VOLUME[0].T, affine), tmp_path / "planar.nii")
    for sform_code in (1, 2):
        conflicting = nibabel.Nifti1Image(VOLUME.T, affine)
        conflicting.set_qform(np.diag([0.2, 0.1, 1.5, 1]), 1)
        conflicting.set_sform(affine, sform_code)
        nibabel.save(conflicting, tmp_path / f"conflicting-{sform_code}.nii")
    ras = {"space": "right-anterior-superior", "space directions": affine[:3, :3].T, "space origin": ORIGIN}
    nrrd.write(str(tmp_path / "ras.nrrd"), VOLUME.T, ras)
    nrrd.write(str(tmp_path / "spacings.nrrd"), VOLUME.T, {"spacings": [0.1, 0.2, 2]})
    sitk.WriteImage(sitk.ReadImage(tmp_path / "planar.nii"), tmp_path / "planar.nrrd")
    for path in list(tmp_path.iterdir()):
        assert_masks_overlay_image(path, tmp_path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_raster_mask_has_the_itk_spacing(tmp_path, name):
    Image.fromarray((VOLUME[0] // 4).astype(np.uint8)).save(tmp_path / name, dpi=(300, 200))
    write_mask(tmp_path / "mask.nrrd", np.ones((1, 6, 6), np.uint8), read_stack(tmp_path / name))
    expected = sitk.ReadImage(tmp_path / name).GetSpacing()
    assert sitk.ReadImage(tmp_path / "mask.nrrd").GetSpacing()[:2] == pytest.approx(expected)


LABELS = (VOLUME > THRESHOLD).astype(np.uint8)


def test_dcm2niix_mask_of_series_is_aligned(tmp_path):
    """dcm2niix reverses the rows, and reads the Pixel Spacing that ITK ignores in a mammogram's class."""
    stack = read_stack(write_series(build_slice_series(VOLUME), tmp_path / "series")[0])
    affine = np.array([[0, -0.25, 0, 1.25], [0.25, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(LABELS[:, ::-1].T, affine), tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", stack), LABELS)


def test_dcm2niix_mask_of_duke_file_is_aligned(tmp_path):
    """dcm2niix reverses the rows and the slices, and takes Slice Thickness as the slice spacing."""
    stack = read_stack(write_dicom(build_duke_dataset(VOLUME), tmp_path / "a.dcm"))
    axes = np.array([[0, 0.2955202, 6 * 0.9553365], [-1, 0, 0], [0, 0.9553365, -6 * 0.2955202]])
    affine = nibabel.affines.from_matvec(axes, [1.129034, 0, 0.3492512] - axes @ [0, 5, 5])
    nibabel.save(nibabel.Nifti1Image(LABELS[::-1, ::-1].T, affine), tmp_path / "mask.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", stack), LABELS)


def test_dcm2niix_mask_without_position_is_rejected(tmp_path):
    stack = read_stack(write_dicom(build_mammogram(VOLUME[0]), tmp_path / "a.dcm"))
    nibabel.save(nibabel.Nifti1Image(LABELS[:1, ::-1].T, None), tmp_path / "header.nii")
    default_affine = nibabel.load(tmp_path / "header.nii").affine
    nibabel.save(nibabel.Nifti1Image(LABELS[:1, ::-1].T, default_affine), tmp_path / "affine.nii")
    for name in ("header.nii", "affine.nii"):
        with pytest.raises(LesionError, match=name):
            read_mask(tmp_path / name, stack)


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize(
    "move_mask",
    [
        lambda mask: mask.SetOrigin(mask.TransformIndexToPhysicalPoint((1, 0, 0))),
        lambda mask: mask.SetOrigin(mask.TransformIndexToPhysicalPoint((0, 0, 1))),
        lambda mask: mask.SetSpacing((0.2, 0.2, 1.5)),
        lambda mask: mask.SetSpacing((0.1, 0.2, 3)),
        lambda mask: mask.SetDirection(OBLIQUE.ravel()),
        lambda mask: mask.SetDirection((np.reshape(mask.GetDirection(), (3, 3)) * [1, 1, -1]).ravel()),
    ],
)
def test_mask_on_another_grid_is_rejected(tmp_path, name, move_mask):
    path = SOURCE_WRITERS["ascending frames"](tmp_path, STORAGE_ORIENTATIONS[0])
    mask = sitk.ReadImage(path) > THRESHOLD
    move_mask(mask)
    sitk.WriteImage(mask, tmp_path / name)
    with pytest.raises(LesionError, match=name):
        read_mask(tmp_path / name, read_stack(path))


def test_array_without_geometry_is_read_in_index_order(tmp_path):
    stack = read_stack(write_dicom(build_tomosynthesis(VOLUME), tmp_path / "a.dcm"))
    nibabel.save(nibabel.Nifti1Image(LABELS.T, np.eye(4)), tmp_path / "nibabel.nii")
    nrrd.write(str(tmp_path / "pynrrd.nrrd"), LABELS.T)
    sitk.WriteImage(sitk.GetImageFromArray(LABELS), tmp_path / "itk.nii")
    for name in ("nibabel.nii", "pynrrd.nrrd", "itk.nii"):
        np.testing.assert_array_equal(read_mask(tmp_path / name, stack), LABELS)


@pytest.mark.parametrize("source", ["descending frames", "ascending files", "NRRD", "NIfTI"])
def test_version_1_masks_are_read_and_can_be_replaced(tmp_path, source):
    stack = read_stack(SOURCE_WRITERS[source](tmp_path, STORAGE_ORIENTATIONS[3]))
    affine = nibabel.load(stack.info.path).affine if source == "NIfTI" else np.diag([-0.1, -0.2, 1.5, 1])
    image = nibabel.Nifti1Image(LABELS.T, affine)
    image.header["descrip"] = "TomoLens"
    nibabel.save(image, tmp_path / "mask.nii")
    nibabel.save(nibabel.as_closest_canonical(image), tmp_path / "canonical.nii")
    header = {"space": "left-posterior-superior", "space directions": np.diag([0.1, 0.2, 1.5])}
    nrrd.write(str(tmp_path / "mask.nrrd"), LABELS.T, header | {"content": "TomoLens"})
    for name in ("mask.nii", "canonical.nii", "mask.nrrd"):
        np.testing.assert_array_equal(read_mask(tmp_path / name, stack), LABELS)
        write_mask(tmp_path / name, 2 * LABELS, stack)
        np.testing.assert_array_equal(read_mask(tmp_path / name, stack), 2 * LABELS)
