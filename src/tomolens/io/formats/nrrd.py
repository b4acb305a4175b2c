"""NRRD files with attached raw or gzip data."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from tomolens.core.voxel_grid import VoxelGrid, build_affine
from tomolens.io.files import CorruptDataError, FileSnapshot
from tomolens.io.formats.volume import MM_PER_UNIT, VolumeFormat, VolumeHeader

_MAX_HEADER_BYTES = 1024**2
_DETACHED_DATA_FIELDS = ("data file", "datafile", "byte skip", "byteskip", "line skip", "lineskip")
_AXIS_SIGNS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1)),
}


class NrrdFormat(VolumeFormat):
    name = "NRRD"
    suffixes = (".nrrd",)

    def read_header(self, file: FileSnapshot) -> VolumeHeader:
        import nrrd

        fields, offset = _read_fields(file)
        if any(map(fields.get, _DETACHED_DATA_FIELDS)) or fields["encoding"] not in ("raw", "gzip", "gz"):
            raise CorruptDataError("only attached raw or gzip data is supported, so save it in that encoding")
        if not {*fields.get("kinds", ())[:2]} <= {"domain", "space", "???", "none"}:
            raise CorruptDataError("it contains colours, vectors or layers instead of a greyscale image")
        if "space directions" in fields:
            steps = np.linalg.norm(np.asarray(fields["space directions"], dtype=float), axis=1)
        else:
            steps = np.asarray(fields.get("spacings", ()), dtype=float)
        steps = steps * MM_PER_UNIT.get(fields.get("space units", fields.get("units", [""]))[0], 1.0)
        # pynrrd has no public function that returns the dtype without reading every pixel.
        dtype = nrrd.reader._determine_datatype(fields)
        return VolumeHeader(fields["sizes"], dtype, steps.tolist(), fields["encoding"] != "raw", offset)

    def read_geometry(self, file: FileSnapshot) -> tuple[np.ndarray | None, Sequence[float], int]:
        fields, _ = _read_fields(file)
        affine = _compute_affine(fields) if "space directions" in fields else None
        return affine, fields.get("spacings", ()), fields["dimension"]

    def read_description(self, file: FileSnapshot) -> str:
        return str(_read_fields(file)[0].get("content", ""))

    def write_mask(self, path: Path, mask: np.ndarray, grid: VoxelGrid, description: str) -> None:
        import nrrd

        axis_count = grid.dimension_count
        header = {
            **({"space": "left-posterior-superior"} if axis_count == 3 else {"space dimension": 2}),
            "space directions": grid.affine[:axis_count, :axis_count].T,
            "space origin": grid.origin[:axis_count],
            "content": description,
        }
        nrrd.write(str(path), mask, header, compression_level=1, index_order="C")


def _read_fields(file: FileSnapshot) -> tuple[dict[str, Any], int]:
    """Return the header's fields and its length in bytes."""
    import nrrd

    stream = BytesIO(file.read(0, _MAX_HEADER_BYTES))
    return nrrd.read_header(stream), stream.tell()


def _compute_affine(fields: dict[str, Any]) -> np.ndarray:
    header_axes = np.asarray(fields["space directions"], dtype=float)[:3, :3].T
    axes = np.zeros((3, 3))
    axes[: header_axes.shape[0], : header_axes.shape[1]] = np.nan_to_num(header_axes)
    if not axes[:, 2].any() and (normal := np.cross(axes[:, 0], axes[:, 1])).any():
        axes[:, 2] = normal / np.linalg.norm(normal) * (np.sign(normal[2]) or 1)
    origin = np.nan_to_num([*fields.get("space origin", ()), 0, 0, 0][:3])
    signs = _AXIS_SIGNS.get(fields.get("space", "").lower(), (1, 1, 1))
    return np.diag([*signs, 1]) @ build_affine(axes, origin)
