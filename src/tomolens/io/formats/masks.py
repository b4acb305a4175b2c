"""Reading and writing masks on the voxel grid of their image, as ITK reads that grid."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from tomolens.core.errors import ImageError, LesionError
from tomolens.core.stack import Stack
from tomolens.core.voxel_grid import AxisMapping, VoxelGrid, build_affine, find_axis_mapping
from tomolens.io.dicom.grid import read_dicom_grid
from tomolens.io.dicom.source import DicomSource
from tomolens.io.files import FileSnapshot, translate_read_errors
from tomolens.io.formats.nifti import RAS_TO_LPS, NiftiFormat, read_nibabel_grid
from tomolens.io.formats.registry import IMAGE_FORMATS, get_format_by_suffix
from tomolens.io.formats.volume import VolumeFormat
from tomolens.io.limits import check_decompressed_size
from tomolens.io.outputs import SOFTWARE_NAME
from tomolens.utils.atomic_write import write_atomically

_SIGNATURE = f"{SOFTWARE_NAME} mask, version 2"
# Version 1 wrote the stack's array with axes along LPS and the origin at 0, whatever the image's geometry.
_VERSION_1_SIGNATURE = SOFTWARE_NAME
_MM_PER_INCH = 25.4


def require_same_shape(mask_shape: tuple[int, ...], stack: Stack, name: str = "The mask") -> None:
    if mask_shape != stack.shape:
        actual, expected = (" x ".join(map(str, shape)) for shape in (mask_shape, stack.shape))
        raise LesionError(f"{name} is {actual}, but the image is {expected} (slices x rows x columns).")


def read_mask(path: Path, stack: Stack) -> np.ndarray:
    """Return a file's labels in the stack's (slices, rows, columns) order, using the file's geometry.

    Raises `LesionError`, from the header alone, unless the file has the stack's voxels up to a permutation
    and flips of the axes.
    """
    mask = _get_mask_format(path).open_stack(path)
    mapping = _find_mapping(path, mask.shape, stack)
    check_decompressed_size(path, math.prod(mask.shape) * mask.dtype.itemsize)
    return mapping.reorder_array(np.asarray(mask))


def write_mask(path: Path, mask: np.ndarray, stack: Stack) -> None:
    """Write (slices, rows, columns) labels on the stack's grid, so that they overlay it in other programs."""
    mask_format = _get_mask_format(path)
    if stack.info.path and path.exists() and path.samefile(stack.info.path):
        raise ImageError(f"{path.name} is the image itself. Choose another name for the mask.")
    has_content = path.is_file() and path.stat().st_size
    if has_content and _read_signature(path) not in (_SIGNATURE, _VERSION_1_SIGNATURE):
        raise ImageError(f"{path.name} was not written by TomoLens. Choose another name for the mask.")
    grid = _read_stack_grid(stack)
    with write_atomically(path) as temporary_path:
        mask_format.write_mask(
            temporary_path, mask if grid.dimension_count == 3 else mask[0], grid, _SIGNATURE
        )


def _get_mask_format(path: Path) -> VolumeFormat:
    if isinstance(mask_format := get_format_by_suffix(path), VolumeFormat):
        return mask_format
    suffixes = [
        suffix for entry in IMAGE_FORMATS if isinstance(entry, VolumeFormat) for suffix in entry.suffixes
    ]
    raise ImageError(f"{path.name} is not a mask file name. Use one of the suffixes {', '.join(suffixes)}.")


def _read_signature(path: Path) -> str:
    with translate_read_errors(path):
        return _get_mask_format(path).read_description(FileSnapshot.from_path(path))


def _find_mapping(path: Path, mask_shape: tuple[int, int, int], stack: Stack) -> AxisMapping:
    name, mask_format = f"The mask {path.name}", _get_mask_format(path)
    if sorted(mask_shape) != sorted(stack.shape):
        require_same_shape(mask_shape, stack, name)
    mask_grid, has_orientation = mask_format.read_grid(path)
    if has_orientation:
        mappings = [
            find_axis_mapping(mask_grid, mask_shape[::-1], grid, stack.shape[::-1], stack.spacing_mm[::-1])
            for grid in _list_reference_grids(path, stack)
        ]
        if AxisMapping() in mappings:
            return AxisMapping()
        if mapping := next(filter(None, mappings), None):
            return mapping
        if not any(np.array_equal(mask_grid.affine, identity) for identity in (np.eye(4), RAS_TO_LPS)):
            raise LesionError(
                f"{name} is not on the image's voxel grid: it has {_describe_grid(mask_grid)}, and the image "
                f"has {_describe_grid(_read_stack_grid(stack))}. Resample it onto the image, or draw it on a "
                "mask exported from TomoLens."
            )
    elif isinstance(stack.source, DicomSource) and isinstance(mask_format, NiftiFormat):
        raise LesionError(
            f"{name} has no orientation (qform_code and sform_code are 0), and DICOM converters differ in "
            "the order of rows, so it could be mirrored. Draw it on the DICOM image or on a mask exported "
            "from TomoLens."
        )
    require_same_shape(mask_shape, stack, name)
    return AxisMapping()  # an array that was saved without geometry


def _list_reference_grids(mask_path: Path, stack: Stack) -> list[VoxelGrid]:
    """List the grids that the program which wrote the mask may have assigned to the image."""
    grids = [VoxelGrid(np.eye(4))] if _read_signature(mask_path) == _VERSION_1_SIGNATURE else []
    grids.append(_read_stack_grid(stack))
    path = stack.info.path
    if (
        path
        and isinstance(get_format_by_suffix(path), NiftiFormat)
        and not isinstance(stack.source, DicomSource)
    ):
        grids += filter(None, [read_nibabel_grid(path)])
    return grids


def _read_stack_grid(stack: Stack) -> VoxelGrid:
    path = stack.info.path
    if isinstance(stack.source, DicomSource):
        return read_dicom_grid(stack.source)
    if path and isinstance(image_format := get_format_by_suffix(path), VolumeFormat):
        return image_format.read_grid(path)[0]
    spacing = _read_raster_spacing(path) if path else [step or 1.0 for step in reversed(stack.spacing_mm)]
    return VoxelGrid(build_affine(np.diag(spacing)))


def _read_raster_spacing(path: Path) -> list[float]:
    """ITK uses the print resolution of a JPEG or TIFF file as its spacing, and otherwise 1 mm."""
    with suppress(OSError, SyntaxError, Image.DecompressionBombError), Image.open(path) as image:
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.ResolutionUnit) or image.info.get("jfif_unit"):
            dots_per_inch = [float(value) for value in image.info.get("dpi", ())]
            if len(dots_per_inch) == 2 and all(value > 0 for value in dots_per_inch):
                return [_MM_PER_INCH / value for value in dots_per_inch] + [1.0]
    return [1.0, 1.0, 1.0]


def _describe_grid(grid: VoxelGrid) -> str:
    def format_vector(vector: np.ndarray) -> str:
        return f"({', '.join(f'{round(value, 3) + 0.0:g}' for value in vector)})"

    axes = ", ".join(map(format_vector, grid.affine[:3, :3].T))
    return f"origin {format_vector(grid.origin)} and axes {axes} in LPS millimetres"
