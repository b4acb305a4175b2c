"""Validation of output paths, which must never overwrite a user's image or an input file."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from tomolens.core.errors import TomoLensError
from tomolens.io.files import is_dicom
from tomolens.io.formats.raster import RasterFormat
from tomolens.io.formats.registry import get_format_by_suffix
from tomolens.utils.atomic_write import write_atomically

SOFTWARE_NAME = "TomoLens"
"""Identifies the raster images and masks that TomoLens wrote."""


def require_non_image_path(output_path: Path) -> None:
    """Validate the path of an output that is not an image."""
    if get_format_by_suffix(output_path) or (output_path.is_file() and is_dicom(output_path)):
        raise TomoLensError(
            f"{output_path.name} is an image name, and images are never overwritten. Choose another name."
        )


def require_dicom_export_path(output_path: Path) -> None:
    """Validate the path of a DICOM export, which may overwrite only a non-image DICOM object."""
    from tomolens.io.dicom.instance import read_instance

    if not (output_path.is_file() and is_dicom(output_path)) or read_instance(output_path):
        require_non_image_path(output_path)


def require_non_input_path(output_path: Path, input_paths: Iterable[Path | None]) -> None:
    if output_path.exists() and any(
        path and path.exists() and output_path.samefile(path) for path in input_paths
    ):
        raise TomoLensError(
            f"{output_path.name} is one of the inputs, and would be overwritten. Choose another name."
        )


def require_raster_export_path(output_path: Path) -> None:
    """Validate the path of a raster export, which may overwrite only the output of `save_raster_image`."""
    if not isinstance(get_format_by_suffix(output_path), RasterFormat):
        raise TomoLensError(f"{output_path.name} is not a raster image name. Use .png, .jpg or .tif.")
    if output_path.is_file() and output_path.stat().st_size and not _has_software_tag(output_path):
        raise TomoLensError(f"{output_path.name} was not written by TomoLens. Choose another name.")


def save_raster_image(image: Image.Image, output_path: Path) -> None:
    require_raster_export_path(output_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SOFTWARE_NAME
    with write_atomically(output_path) as temporary_path:
        image.save(temporary_path, exif=exif)


def _has_software_tag(path: Path) -> bool:
    with suppress(OSError, SyntaxError, Image.DecompressionBombError), Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Software) == SOFTWARE_NAME
    return False
