"""The frame source of a stack that is stored in one or more DICOM files."""

from collections.abc import Iterable, Sequence

import numpy as np

from tomolens.core.frame_source import FrameSource
from tomolens.core.greyscale import Greyscale
from tomolens.io.dicom.instance import Instance
from tomolens.io.files import compute_digest, translate_read_errors


class DicomSource(FrameSource):
    """`frames` holds the instance and the zero-based frame index of each slice."""

    def __init__(self, instances: Sequence[Instance]) -> None:
        self.instances = instances
        self.frames = [
            (instance, frame_index)
            for instance in instances
            for frame_index in range(instance.format.shape[0])
        ]
        self.shape = (len(self.frames), *instances[0].format.shape[1:])
        self.dtype = instances[0].format.dtype

    def read_frame(self, index: int) -> np.ndarray:
        instance, frame_index = self.frames[index]
        with translate_read_errors(instance.file.path, (index, self.shape[0])):
            return instance.read_frame(frame_index)

    def get_greyscale(self, index: int) -> Greyscale:
        instance, frame_index = self.frames[index]
        return instance.get_greyscale(frame_index)

    def get_frame_key(self, index: int) -> str:
        instance, frame_index = self.frames[index]
        # Some anonymisers give all slices one UID, or none.
        return f"{instance.sop_uid or instance.file.path.name} {instance.number} {frame_index}"

    def get_image_key(self) -> str:
        # Some encoders assign a new SOP Instance UID even to a lossless copy, but keep the series.
        first = self.instances[0]
        uid = first.info.series_uid or first.sop_uid
        return uid and f"{uid} {first.info.view}"

    def compute_fingerprint(self) -> str:
        return self.hash_pixel_data(
            part for instance in self.instances for part in instance.iter_fingerprint_bytes()
        )

    def hash_pixel_data(self, parts: Iterable[bytes]) -> str:
        """Return the fingerprint that these instances would have if `parts` were their encoded pixels."""
        # The rest of the header is excluded because archives rewrite it when they forward an image.
        return compute_digest(
            " ".join([repr(self.shape), *(instance.sop_uid for instance in self.instances)]), parts
        )
