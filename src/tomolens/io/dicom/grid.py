"""A DICOM stack's voxel grid as ITK reads it, which 3D Slicer and ITK-SNAP use to display the image.

ITK's spacing is not always the anatomical one: it ignores magnification, and substitutes 1 mm for some
headers. Lengths are therefore measured with `Stack.get_pixel_spacing`, never with this grid.
"""

import numpy as np
from pydicom import uid

from tomolens.core.voxel_grid import VoxelGrid, build_affine
from tomolens.io.dicom.geometry import (
    compute_slice_spacing,
    read_direction_cosines,
    read_plane_spacing,
    read_slice_positions,
)
from tomolens.io.dicom.header import (
    Header,
    get_number,
    get_numbers,
    get_text,
    is_secondary_capture,
    read_header,
    translate_header_errors,
)
from tomolens.io.dicom.instance import Instance
from tomolens.io.dicom.source import DicomSource

_IMAGER_SPACING_CLASSES = {
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
}
_ITK_SLICE_TOLERANCE_MM = 1e-3
_MIN_NORMAL_LENGTH = 0.5


def read_dicom_grid(source: DicomSource) -> VoxelGrid:
    """Read the grid from the headers of the first and last file. Raises `ImageError`."""
    first, last = source.instances[0], source.instances[-1]
    header = read_header(first.file)
    with translate_header_errors(first.file.path):
        directions, origin = _read_directions(header), _read_position(header)
        positions = read_slice_positions(header, first.format.shape[0])
        spacing = _read_spacing(header, positions)
        has_pixel_spacing = bool(read_plane_spacing(header)[0])
    if last is not first:
        positions = tuple(position for instance in source.instances for position in instance.slice_positions)
        last_origin = _read_file_position(last)
        if origin is not None and last_origin is not None and (span := last_origin - origin).any():
            spacing[2] = np.copysign(np.linalg.norm(span), span @ directions[:, 2]) / (source.shape[0] - 1)
    in_plane_measured = origin is not None and has_pixel_spacing
    return VoxelGrid(
        build_affine(directions * spacing, (0, 0, 0) if origin is None else origin),
        measured_axes=(in_plane_measured, in_plane_measured, compute_slice_spacing(positions) is not None),
        slice_direction_unknown=compute_slice_spacing(positions) is None,
    )


def _read_file_position(instance: Instance) -> np.ndarray | None:
    header = read_header(instance.file)
    with translate_header_errors(instance.file.path):
        return _read_position(header)


def _read_position(header: Header) -> np.ndarray | None:
    position = header.get_frame_numbers(0, "PlanePositionSequence", "ImagePositionPatient")
    return np.array(position) if len(position) == 3 else None


def _read_directions(header: Header) -> np.ndarray:
    """Return orthonormal axes as columns; the identity if the direction cosines are absent or degenerate."""
    along_row, down_column = np.array(read_direction_cosines(header) or np.zeros((2, 3)))
    normal = np.cross(along_row, down_column)
    if np.linalg.norm(normal) < _MIN_NORMAL_LENGTH:
        return np.eye(3)
    axes = np.column_stack([np.cross(down_column, normal), down_column, normal])
    return axes / np.linalg.norm(axes, axis=0)


def _read_spacing(header: Header, positions: tuple[float, ...]) -> np.ndarray:
    """Return one file's (column, row, slice) spacing. The last is negative for descending frames."""
    dataset = header.dataset
    sop_class = get_text(dataset, "SOPClassUID")
    measures = header.find_group(0, "PixelMeasuresSequence", "PixelSpacing")
    pixel_spacing, slice_spacing = (
        get_numbers(measures, "PixelSpacing"),
        get_number(measures, "SpacingBetweenSlices", 1),
    )
    if sop_class in _IMAGER_SPACING_CLASSES:
        pixel_spacing = get_numbers(dataset, "ImagerPixelSpacing")
    elif is_secondary_capture(sop_class):
        pixel_spacing = pixel_spacing or get_numbers(dataset, "NominalScannedPixelSpacing")
    if measures is not dataset and sop_class not in _IMAGER_SPACING_CLASSES and len(positions) != 1:
        steps = np.diff(positions)
        if not steps.size or np.abs(steps - steps.mean()).max() > _ITK_SLICE_TOLERANCE_MM:
            return np.ones(3)
        slice_spacing = float(steps.mean()) or slice_spacing
    row_mm, column_mm = pixel_spacing if len(pixel_spacing) == 2 and min(pixel_spacing) > 0 else (1.0, 1.0)
    return np.array([column_mm, row_mm, slice_spacing or 1.0])
