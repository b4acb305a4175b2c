"""The supported image formats, and detection of a file's format."""

from pathlib import Path

from tomolens.core.errors import ImageError
from tomolens.io.formats.base import ImageFormat
from tomolens.io.formats.dicom import DicomFormat
from tomolens.io.formats.nifti import NiftiFormat
from tomolens.io.formats.nrrd import NrrdFormat
from tomolens.io.formats.raster import RasterFormat

IMAGE_FORMATS: tuple[ImageFormat, ...] = (DicomFormat(), NiftiFormat(), NrrdFormat(), RasterFormat())
"""In order of precedence. To add a format, implement `ImageFormat` or `VolumeFormat` and list it here."""


def get_format_by_suffix(path: Path) -> ImageFormat | None:
    """Return the format that the name of `path` implies, without reading the file."""
    return next((entry for entry in IMAGE_FORMATS if path.name.lower().endswith(entry.suffixes)), None)


def detect_format(path: Path) -> ImageFormat | None:
    """Return the format of `path`, or None if it is not an image file.

    Content takes precedence over the suffix. A corrupt or unreadable file has the format of its suffix,
    so that it keeps its slice index in a directory. Raises `ImageError` for any other unreadable file.
    """
    suffix_format = get_format_by_suffix(path)
    try:
        return next((entry for entry in IMAGE_FORMATS if entry.matches_content(path)), suffix_format)
    except ImageError:
        if suffix_format is None:
            raise
        return suffix_format
