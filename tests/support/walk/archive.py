"""The random walk's images: noise, so that a few pixels identify their image, slice and position."""

import numpy as np
from pydicom import uid

from support.dicom_files import build_mammogram, build_tomosynthesis, write_dicom

USER_LAYER = "User image"

# Patient number, view, stored shape and, for a mammogram, Patient Orientation.
_IMAGES = [
    (1, "rcc", (5, 72, 60), None),
    (1, "lcc", (4, 72, 60), None),
    (1, "lcc", (3, 64, 56), None),  # a repeated view, displayed only on request
    (1, "rmlo", (6, 80, 60), None),
    (1, "lmlo", (5, 72, 60), None),
    (2, "rcc", (1, 60, 84), ["L", "P"]),
    (2, "lcc", (1, 84, 60), ["P", "L"]),
    (3, "lmlo", (7, 90, 70), None),
]


def write_archive(directory):
    """Write three studies. Return the stored pixels by file name, and an array for the user's layer."""
    rng, pixels = np.random.default_rng(0), {}

    def generate_tissue(shape):
        volume = rng.integers(420, 750, shape, dtype=np.uint16)
        volume[:, :4] = volume[:, -4:] = 0  # background, which the breast mask needs
        return volume

    for index, (patient, view, shape, orientation) in enumerate(_IMAGES):
        pixels[name := f"{index}.dcm"] = volume = generate_tissue(shape)
        identifiers = {
            "PatientID": f"P{patient}",
            "StudyInstanceUID": uid.generate_uid(entropy_srcs=[str(patient)]),
        }
        dataset = (
            build_mammogram(
                volume[0], ImageLaterality=view[0].upper(), PatientOrientation=orientation, **identifiers
            )
            if orientation
            else build_tomosynthesis(volume, view, **identifiers)
        )
        write_dicom(dataset, directory / name)
    return pixels | {USER_LAYER: generate_tissue((4, 70, 66))}


def get_image_name(stack):
    return stack.info.path.name if stack.info.path else USER_LAYER
