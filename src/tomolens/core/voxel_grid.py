"""Voxel grids in DICOM's patient space (LPS, millimetres), and the axis mapping between two of them.

Axes are in file order, (column, row, slice), which is the reverse of a stack's array order.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_DIRECTION_TOLERANCE = 2e-3  # NIfTI's float32 quaternion is imprecise near 180-degree rotations
_POSITION_TOLERANCE_VOXELS = 0.4
_RELATIVE_POSITION_TOLERANCE = 5e-4


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The position of an image's voxels.

    Attributes
    ----------
    affine
        The 4 x 4 matrix from a (column, row, slice) index to the position of that voxel's centre.
    measured_axes
        Whether each axis has a spacing that another grid must agree with. Programs substitute different
        defaults for the others.
    slice_direction_unknown
        The slices state no regular positions, so programs disagree on the sign of the slice axis.
    dimension_count
        2 for a file without a slice axis, else 3.
    """

    affine: np.ndarray
    measured_axes: tuple[bool, bool, bool] = (False, False, False)
    slice_direction_unknown: bool = False
    dimension_count: int = 3

    @property
    def origin(self) -> np.ndarray:
        return self.affine[:3, 3]

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def directions(self) -> np.ndarray:
        """Each axis as a unit column vector."""
        return self.affine[:3, :3] / self.spacing


@dataclass(frozen=True)
class AxisMapping:
    """For each image axis, the mask axis that runs along it and whether that one is reversed."""

    mask_axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[bool, ...] = (False, False, False)

    def reorder_array(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask`, in its file's array order, as the image's (slices, rows, columns)."""
        flipped_axes = tuple(axis for axis, flipped in enumerate(self.flipped) if flipped)
        return np.ascontiguousarray(np.flip(mask.T.transpose(self.mask_axes), flipped_axes).T)


def build_affine(axes: np.ndarray, origin: Sequence[float] | np.ndarray = (0, 0, 0)) -> np.ndarray:
    """Return the homogeneous matrix whose columns are the three `axes` and `origin`."""
    return np.vstack([np.column_stack([axes, origin]), [0, 0, 0, 1]]).astype(float)


def find_axis_mapping(
    mask: VoxelGrid,
    mask_sizes: Sequence[int],
    image: VoxelGrid,
    image_sizes: Sequence[int],
    alternative_spacing: Sequence[float | None] = (None, None, None),
) -> AxisMapping | None:
    """Return the permutation and flips that put the mask's voxels on the image's, or None if none does.

    On a measured axis, the mask's spacing must equal the image's or its `alternative_spacing`.
    """
    to_image_axes = np.linalg.inv(image.directions)
    for mask_axes in itertools.permutations(range(3)):
        if [mask_sizes[axis] for axis in mask_axes] != list(image_sizes):
            continue
        last_indices, spacing = np.subtract(image_sizes, 1), mask.spacing[list(mask_axes)]
        spacing_error = np.fmin(
            abs(spacing - image.spacing), abs(spacing - np.array(alternative_spacing, dtype=float))
        )
        tolerance = spacing * (_POSITION_TOLERANCE_VOXELS + _RELATIVE_POSITION_TOLERANCE * last_indices)
        if (spacing_error * last_indices > tolerance)[list(image.measured_axes)].any():
            continue
        steps = mask.affine[:3, list(mask_axes)]
        for flipped in itertools.product((False, True), repeat=3):
            directions = to_image_axes @ (steps / spacing * np.where(flipped, -1, 1))
            if image.slice_direction_unknown:
                directions[2, 2] = abs(directions[2, 2])
            if (abs(directions - np.eye(3))[:, last_indices > 0] > _DIRECTION_TOLERANCE).any():
                continue
            to_first_voxel = steps @ (last_indices * flipped)
            offset = to_image_axes @ (mask.origin + to_first_voxel - image.origin)
            if image_sizes[2] == 1 and 2 in (mask.dimension_count, image.dimension_count):
                offset[2] = 0  # ITK discards the third coordinate of a 2-D file
            rounding_error = _RELATIVE_POSITION_TOLERANCE * np.linalg.norm(to_first_voxel)
            if (abs(offset) <= spacing * _POSITION_TOLERANCE_VOXELS + rounding_error).all():
                return AxisMapping(mask_axes, flipped)
    return None
