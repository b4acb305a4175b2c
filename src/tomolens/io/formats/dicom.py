"""DICOM's entry in the format registry. It defers the slow import of pydicom until a file needs it."""

from pathlib import Path

from tomolens.core.stack import Stack
from tomolens.io.files import is_dicom
from tomolens.io.formats.base import ImageFormat


class DicomFormat(ImageFormat):
    name = "DICOM"

    def matches_content(self, path: Path) -> bool:
        return is_dicom(path)

    def open_stack(self, path: Path) -> Stack:
        from tomolens.io.dicom.series import open_dicom

        return open_dicom(path)
