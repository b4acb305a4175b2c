"""NIfTI-1 and NIfTI-2 files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tomolens.core.voxel_grid import VoxelGrid
from tomolens.io.compressed_stream import GZIP_SIGNATURE, GZIP_WBITS, Inflater
from tomolens.io.files import CorruptDataError, FileSnapshot, translate_read_errors
from tomolens.io.formats.volume import MM_PER_UNIT, VolumeFormat, VolumeHeader, is_invertible

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Converts between NIfTI's and DICOM's patient axes, in either direction."""

_SCANNER_FORM_CODE = 1


class NiftiFormat(VolumeFormat):
    name = "NIfTI"
    suffixes = (".nii", ".nii.gz")

    def read_header(self, file: FileSnapshot) -> VolumeHeader:
        fields = _read_fields(file)
        scale = MM_PER_UNIT.get(fields.get_xyzt_units()[0], 1.0)
        slope, intercept = fields.get_slope_inter()
        return VolumeHeader(
            fields.get_data_shape(),
            fields.get_data_dtype(),
            # The conversion through `str` maps float32 0.1 to float64 0.1.
            [abs(float(str(step))) * scale for step in fields.get_zooms()],
            _is_gzipped(file),
            data_offset=max(fields.get_data_offset(), fields.single_vox_offset),
            rescale=(slope or 1, intercept or 0),
        )

    def read_geometry(self, file: FileSnapshot) -> tuple[np.ndarray | None, Sequence[float], int]:
        """ITK uses the qform, unless it is unset or the sform has the scanner code."""
        fields = _read_fields(file)
        scale, pixdim = MM_PER_UNIT.get(fields.get_xyzt_units()[0], 1.0), fields["pixdim"]
        affine, sform_code = fields.get_sform(coded=True)
        if fields["qform_code"] and sform_code != _SCANNER_FORM_CODE:
            pixdim[0] = -1 if pixdim[0] < 0 else 1  # NIfTI reads 0 as 1, and nibabel raises
            pixdim[1:4] = [abs(step) or 1 for step in pixdim[1:4]]
            affine = fields.get_qform()
        if affine is not None:
            affine = RAS_TO_LPS @ np.diag([scale, scale, scale, 1]) @ affine
        return affine, np.multiply(fields.get_zooms(), scale).tolist(), len(fields.get_data_shape())

    def read_description(self, file: FileSnapshot) -> str:
        return _read_fields(file)["descrip"].item().decode("latin-1")

    def write_mask(self, path: Path, mask: np.ndarray, grid: VoxelGrid, description: str) -> None:
        import nibabel

        affine = RAS_TO_LPS @ grid.affine
        image = nibabel.Nifti1Image(mask.T, affine)
        image.set_sform(affine, "scanner")
        image.set_qform(affine, "scanner")
        image.header.set_xyzt_units("mm")
        image.header["descrip"] = description
        nibabel.save(image, path)


def read_nibabel_grid(path: Path) -> VoxelGrid | None:
    """Return the grid as nibabel reads it, which differs from ITK's for unset or conflicting forms."""
    with translate_read_errors(path):
        affine = RAS_TO_LPS @ _read_fields(FileSnapshot.from_path(path)).get_best_affine()
    return VoxelGrid(affine, (True, True, True)) if is_invertible(affine) else None


def _read_fields(file: FileSnapshot) -> Any:
    """Read only the header: `nibabel.load` also reads extensions of any size and prints its corrections."""
    import nibabel

    with file.open() as stream:
        size = nibabel.Nifti2Header.sizeof_hdr
        block = Inflater(0, GZIP_WBITS).read(stream, size) if _is_gzipped(file) else stream.read(size)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr], check=False)
    raise CorruptDataError("it is not a NIfTI image")


def _is_gzipped(file: FileSnapshot) -> bool:
    # A browser may decompress a download and keep its .gz suffix.
    return file.read(0, len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
