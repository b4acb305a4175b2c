"""Shared by reports and presentation states: the exported findings and their frame references."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from tomolens.core.errors import ImageError, LesionError
from tomolens.core.finding import Finding, compute_finding_numbers
from tomolens.core.lesion import Lesion
from tomolens.core.stack import Stack
from tomolens.io.dicom.header import create_dataset, read_header, translate_header_errors
from tomolens.io.dicom.instance import Instance
from tomolens.io.dicom.source import DicomSource

StackFindings = Sequence[tuple[Stack, Finding]]

MANUFACTURER = "TomoLens"
RESEARCH_USE_LABEL = "Research use only"

_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


@dataclass(frozen=True)
class ExportedFinding:
    """An accepted finding, with its `lesion` clipped to the image as DICOM requires."""

    number: int
    stack: Stack
    source: DicomSource
    finding: Finding
    lesion: Lesion

    @property
    def name(self) -> str:
        return f"Lesion {self.number}"

    @property
    def tracking_uid(self) -> str:
        """Equal for linked findings, and equal in a report and a presentation state."""
        lesion = ascii(self.finding.link or self.finding.id)
        return uid.generate_uid(entropy_srcs=[self.stack.info.study_uid, lesion])

    @property
    def polyline(self) -> np.ndarray:
        """The closed box as (column, row). DICOM too puts (0, 0) at the first pixel's outer corner."""
        return self.lesion.corners[[0, 1, 2, 3, 0], ::-1]


def prepare_findings(findings: StackFindings) -> list[ExportedFinding]:
    """Return the accepted findings. Raises if there are none, or if one cannot be exported."""
    exports: list[ExportedFinding] = []
    accepted = [(stack, finding) for stack, finding in findings if not finding.candidate]
    for number, (stack, finding) in zip(
        compute_finding_numbers([finding for _, finding in accepted]), accepted, strict=True
    ):
        if not isinstance(stack.source, DicomSource):
            name = stack.info.path.name if stack.info.path else "This image"
            raise ImageError(f"{name} is not DICOM, so DICOM cannot refer to it. Export a table instead.")
        try:
            lesion = finding.lesion.clip_to_shape(stack.shape)
        except LesionError as error:
            raise LesionError(f"Lesion {number} cannot be exported. {error}") from error
        exports.append(ExportedFinding(number, stack, stack.source, finding, lesion))
    if not exports:
        raise LesionError("There are no lesions to export.")
    return exports


def build_reference_datasets(source: DicomSource) -> dict[Instance, Dataset]:
    """Return a minimal data set for each file, because highdicom rejects many real headers."""
    images = {}
    for instance in source.instances:
        uids = (instance.sop_class, instance.sop_uid, instance.info.series_uid, instance.info.study_uid)
        if not all(uids):
            raise ImageError(f"{instance.file.path.name} lacks its UIDs, so DICOM cannot refer to it.")
        frame_count, rows, columns = instance.format.shape
        with translate_header_errors(instance.file.path):
            images[instance] = create_dataset(
                **dict(zip(_UID_KEYWORDS, uids, strict=True)),
                **dict.fromkeys(_TYPE_2_KEYWORDS),
                NumberOfFrames=frame_count, Rows=rows, Columns=columns, SamplesPerPixel=1,
            )  # fmt: skip
    if len({instance.sop_uid for instance in images}) < len(images):
        raise ImageError("The slices share one SOP Instance UID, so DICOM cannot distinguish them.")
    return images


def get_frame_number(source: DicomSource, index: int) -> int | None:
    """Return the one-based frame number of slice `index`, or None in a single-frame file."""
    instance, frame = source.frames[index]
    return frame + 1 if instance.format.shape[0] > 1 else None


def build_series_arguments(number: int) -> dict[str, Any]:
    """Return highdicom's constructor arguments for an object in a new series."""
    return {
        "series_instance_uid": uid.generate_uid(),
        "series_number": number,
        "series_description": f"{MANUFACTURER} lesions. {RESEARCH_USE_LABEL}",
        "sop_instance_uid": uid.generate_uid(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": version("napari-tomolens"),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def copy_study_attributes(derived: Any, source: DicomSource) -> None:
    """Copy the patient and study attributes of `source`, unvalidated, to the highdicom object `derived`."""
    file = source.instances[0].file
    with translate_header_errors(file.path):
        dataset = read_header(file).dataset
        # Every image has these modules, but highdicom looks them up by a standard SOP class.
        dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
        dataset.pop("PerFrameFunctionalGroupsSequence", None)
        dataset.remove_private_tags()
        dataset.decode()
        derived.copy_patient_and_study_information(dataset)
