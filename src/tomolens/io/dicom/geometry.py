"""The position of a file's pixels in the patient: spacing, directions and slice positions."""

from collections.abc import Sequence

import numpy as np
from pydicom.tag import Tag

from tomolens.core.spacing import PixelSpacing
from tomolens.io.dicom.header import Header, get_code_strings, get_items, get_number, get_numbers, get_text
from tomolens.io.limits import is_valid_pixel_spacing

Vector = tuple[float, ...]
Directions = tuple[Vector, Vector]
"""The row and column directions in DICOM's patient axes: x is left, y is posterior and z is superior."""

_DIRECTION_BY_LETTER = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}
_STEP_TOLERANCE = 0.1  # of a step; positions are often rounded
_SPACING_MACROS = tuple(
    map(Tag, ("PixelMeasuresSequence", "FramePixelDataPropertiesSequence", "XRayGeometrySequence"))
)
_MAX_CONTACT_MAGNIFICATION = 1.2
_MAX_MAGNIFICATION = 5.0  # a larger value indicates mixed units


def read_plane_spacing(header: Header) -> tuple[Vector, str]:
    """The first frame's row and column spacing in millimetres, and its source; empty if unknown."""
    spacing, source = _read_pixel_spacing(header, 0)
    return (spacing[:2] if spacing else ()), source


def read_frame_spacings(header: Header, frame_count: int) -> tuple[PixelSpacing | None, ...]:
    """Return each frame's own pixel spacing, or None for a frame that has none."""
    per_frame_groups = get_items(header.dataset, "PerFrameFunctionalGroupsSequence")
    shared, _ = _read_pixel_spacing(header, len(per_frame_groups))  # an index that has no groups of its own
    return tuple(
        _read_pixel_spacing(header, frame)[0]
        if frame < len(per_frame_groups) and any(tag in per_frame_groups[frame] for tag in _SPACING_MACROS)
        else shared
        for frame in range(frame_count)
    )


def _read_pixel_spacing(header: Header, frame: int) -> tuple[PixelSpacing | None, str]:
    pixel_spacing = _get_valid_spacing(
        header.get_frame_numbers(frame, "PixelMeasuresSequence", "PixelSpacing")
    )
    detector_spacing = _get_valid_spacing(
        header.get_frame_numbers(frame, "FramePixelDataPropertiesSequence", "ImagerPixelSpacing")
    )
    source = "Imager Pixel Spacing"
    if (
        pixel_spacing
        and not detector_spacing
        and pixel_spacing == get_numbers(header.dataset, "NominalScannedPixelSpacing")
    ):
        detector_spacing, source = pixel_spacing, "Nominal Scanned Pixel Spacing"
    # A Pixel Spacing that only repeats the detector's is uncorrected (PS3.3 10.7.1.1).
    if pixel_spacing and (
        pixel_spacing != detector_spacing or get_text(header.dataset, "PixelSpacingCalibrationType")
    ):
        return PixelSpacing(pixel_spacing[0], pixel_spacing[1]), "Pixel Spacing"
    if not detector_spacing:
        return None, ""
    if factor := _read_magnification(header, frame):
        corrected = PixelSpacing(detector_spacing[0] / factor, detector_spacing[1] / factor)
        return corrected, f"{source}, corrected for a magnification of {factor:g}"
    return (
        PixelSpacing(detector_spacing[0], detector_spacing[1], uncorrected=True),
        f"{source}, at the detector and not corrected for magnification",
    )


def _read_magnification(header: Header, frame: int) -> float | None:
    """Return the stated factor, else the ratio of the source distances; None if neither is plausible."""
    factor, to_detector_mm, to_patient_mm = (
        get_number(header.find_group(frame, "XRayGeometrySequence", keyword), keyword, 0)
        for keyword in (
            "EstimatedRadiographicMagnificationFactor",
            "DistanceSourceToDetector",
            "DistanceSourceToPatient",
        )
    )
    if 1 < factor <= _MAX_MAGNIFICATION:
        return factor
    ratio = to_detector_mm / to_patient_mm if to_patient_mm > 0 else 0
    # A factor of exactly 1 on a magnification stand is a default value, which the distances contradict.
    if (_MAX_CONTACT_MAGNIFICATION if factor == 1 else 1) < ratio <= _MAX_MAGNIFICATION:
        return ratio
    return factor if factor == 1 else None


def read_pixel_aspect(header: Header, spacing: Vector) -> float:
    height, width = spacing or _get_valid_spacing(get_numbers(header.dataset, "PixelAspectRatio")) or (1, 1)
    return height / width


def _get_valid_spacing(steps: Vector) -> Vector:
    return steps if len(steps) == 2 and is_valid_pixel_spacing(*steps) else ()


def read_direction_cosines(header: Header) -> Directions | None:
    cosines = header.get_frame_numbers(0, "PlaneOrientationSequence", "ImageOrientationPatient")
    return (cosines[:3], cosines[3:]) if len(cosines) == 6 else None


def read_patient_directions(header: Header) -> Directions | None:
    """Prefer Patient Orientation, because exporters often write default direction cosines."""
    codes = get_code_strings(header.dataset, "PatientOrientation")
    if len(codes) != 2 or not all(code and set(code) <= set(_DIRECTION_BY_LETTER) for code in codes):
        return read_direction_cosines(header)
    # A code's first letter is its main direction, and each further one refines it.
    row_direction, column_direction = (
        sum(np.array(_DIRECTION_BY_LETTER[letter]) / 2**index for index, letter in enumerate(code))
        for code in codes
    )
    return tuple(np.ravel(row_direction).tolist()), tuple(np.ravel(column_direction).tolist())


def read_slice_positions(header: Header, frame_count: int) -> Vector:
    """Return each frame's position along the slice normal in mm, or an empty tuple unless all are known."""
    plane = read_direction_cosines(header)
    if not plane:
        return ()
    (ax, ay, az), (dx, dy, dz) = plane
    normal = (ay * dz - az * dy, az * dx - ax * dz, ax * dy - ay * dx)
    positions = []
    for frame in range(frame_count):
        position = header.get_frame_numbers(frame, "PlanePositionSequence", "ImagePositionPatient")
        if len(position) != 3:
            return ()
        positions.append(round(sum(p * n for p, n in zip(position, normal, strict=True)), 4))
    return tuple(positions)


def compute_slice_spacing(positions: Sequence[float]) -> float | None:
    """Return the spacing in mm if `positions` are distinct, monotonic and evenly spaced, else None."""
    if len(set(positions)) < 2:
        return None
    steps = np.diff(positions)
    mean = float(steps.mean())
    return round(abs(mean), 4) if np.abs(steps - mean).max() < _STEP_TOLERANCE * abs(mean) else None
