"""Gets and sets a layer's transform as one matrix, which napari stores as five components."""

import numpy as np
from napari.layers import Layer, Shapes

TRANSFORM_EVENTS = {"scale", "translate", "rotate", "shear", "affine"}


def get_affine(layer: Layer) -> np.ndarray:
    """Return the data-to-world transform of `layer` as a homogeneous matrix."""
    origin = np.array(layer.data_to_world(np.zeros(layer.ndim)))
    matrix = np.eye(layer.ndim + 1)
    matrix[:-1, :-1] = np.transpose([layer.data_to_world(axis) - origin for axis in np.eye(layer.ndim)])
    matrix[:-1, -1] = origin
    return matrix


def set_shapes_affine(layer: Shapes, matrix: np.ndarray) -> None:
    """As `set_affine`, with the in-plane magnification in `layer.scale`, from which napari sizes handles."""
    scale = np.ones(layer.ndim)
    scale[-2:] = np.sqrt(abs(np.linalg.det(matrix[-3:-1, -3:-1])))
    if not np.allclose(get_affine(layer), layer.affine.affine_matrix @ np.diag([*scale, 1])):
        set_affine(layer, np.eye(layer.ndim + 1))
        layer.scale = scale
    layer.affine = matrix @ np.diag([*1 / scale, 1])


def set_affine(layer: Layer, matrix: np.ndarray) -> None:
    """Make `matrix` the whole transform of `layer`. Setting a component redraws it, so few are set."""
    if not np.allclose(get_affine(layer), layer.affine.affine_matrix):
        layer.scale, layer.translate = np.ones(layer.ndim), np.zeros(layer.ndim)
        layer.rotate, layer.shear = np.eye(layer.ndim), np.eye(layer.ndim)
    # Set even if unchanged: only this updates the extent of data that was assigned to a hidden layer.
    layer.affine = matrix
