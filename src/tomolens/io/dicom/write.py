"""Writing a generated volume as a Breast Tomosynthesis object."""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import DSfloat

from tomolens.io.dicom.classification import PHANTOM_MODEL
from tomolens.io.dicom.header import create_dataset
from tomolens.io.views import PROJECTION_CODES, parse_view
from tomolens.utils.atomic_write import write_atomically

_FRAME_TYPE = ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "NONE"]
_DATE, _TIME = "20000101", "000000"  # constant, so that the output is reproducible
_TILT_DEGREES = {"mlo": 45, "lmo": 45, "ml": 90, "lm": 90, "sio": 135, "iso": 135}


def create_decimal_string(number: float) -> DSfloat:
    """Format `number` within the 16 characters of the DS value representation."""
    return DSfloat(float(number), auto_format=True)


def save_dataset(dataset: Dataset, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def write_volume(
    path: Path, volume: np.ndarray, *, view: str, spacing_mm: tuple[float, float, float], description: str
) -> None:
    """Write a generated volume, marked as synthetic and without patient data.

    Parameters
    ----------
    volume
        (slices, rows, columns) of 10-bit values with air at 0, in the display orientation of `view`.
    view
        Such as "lcc".
    spacing_mm
        Between slices, rows and columns.
    description
        The series' description, of at most 64 characters.
    """
    save_dataset(
        build_volume_dataset(volume, view=view, spacing_mm=spacing_mm, description=description), Path(path)
    )


def build_volume_dataset(
    volume: np.ndarray, *, view: str, spacing_mm: tuple[float, float, float], description: str
) -> Dataset:
    """Return the data set that `write_volume` writes."""
    side, projection, _ = parse_view(view)
    pixels = volume.astype("<u2").tobytes()
    seed = [xxhash.xxh3_128_hexdigest(pixels), view, repr(spacing_mm), description]
    study, series, instance, frame_of_reference = (
        uid.generate_uid(entropy_srcs=[*seed, level]) for level in ("study", "series", "instance", "frame")
    )
    sign, tilt = 1 if side == "r" else -1, np.radians(_TILT_DEGREES.get(projection, 0))
    along_row, down_column = np.array([0, sign, 0]), np.array([sign * np.cos(tilt), 0, -np.sin(tilt)])
    step = spacing_mm[0] * np.cross(along_row, down_column)
    frame_attributes = {
        "PixelPresentation": "MONOCHROME",
        "VolumetricProperties": "VOLUME",
        "VolumeBasedCalculationTechnique": "TOMOSYNTHESIS",
    }
    shared_groups = create_dataset(
        PixelMeasuresSequence=[
            create_dataset(
                PixelSpacing=_create_decimal_strings(spacing_mm[1:]),
                SliceThickness=_create_decimal_strings(spacing_mm[:1]),
            )
        ],
        PlaneOrientationSequence=[
            create_dataset(ImageOrientationPatient=_create_decimal_strings([*along_row, *down_column]))
        ],
        FrameAnatomySequence=[
            create_dataset(
                FrameLaterality=side.upper(),
                AnatomicRegionSequence=[_create_snomed_code("76752008", "Breast")],
            )
        ],
        PixelValueTransformationSequence=[
            create_dataset(RescaleIntercept=0, RescaleSlope=1, RescaleType="US")
        ],
        FrameVOILUTSequence=[create_dataset(WindowCenter=512, WindowWidth=512)],
    )
    per_frame_groups = [
        create_dataset(
            FrameContentSequence=[create_dataset(FrameAcquisitionNumber=1)],
            PlanePositionSequence=[
                create_dataset(ImagePositionPatient=_create_decimal_strings(index * step))
            ],
            XRay3DFrameTypeSequence=[create_dataset(FrameType=_FRAME_TYPE, **frame_attributes)],
        )
        for index in range(len(volume))
    ]
    code, _, meaning = PROJECTION_CODES[projection]
    dataset = create_dataset(
        SpecificCharacterSet="ISO_IR 192", ContentQualification="RESEARCH",
        SOPClassUID=uid.BreastTomosynthesisImageStorage, SOPInstanceUID=instance,
        PatientName="Phantom^Synthetic", PatientID="PHANTOM", PatientBirthDate="", PatientSex="",
        StudyInstanceUID=study, StudyID="1", StudyDate=_DATE, StudyTime=_TIME,
        AccessionNumber="", ReferringPhysicianName="",
        SeriesInstanceUID=series, SeriesNumber=1, SeriesDescription=description,
        Modality="MG", BodyPartExamined="BREAST",
        FrameOfReferenceUID=frame_of_reference, PositionReferenceIndicator="",
        Manufacturer="TomoLens", ManufacturerModelName=PHANTOM_MODEL,
        DeviceSerialNumber="0", SoftwareVersions="1",
        InstanceNumber=1, ContentDate=_DATE, ContentTime=_TIME, ImageType=_FRAME_TYPE, **frame_attributes,
        AcquisitionContextSequence=[], BreastImplantPresent="NO",
        ViewCodeSequence=[_create_snomed_code(code, meaning, ViewModifierCodeSequence=[])],
        BurnedInAnnotation="NO", LossyImageCompression="00", PresentationLUTShape="IDENTITY",
        SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=volume.shape[0], Rows=volume.shape[1], Columns=volume.shape[2],
        BitsAllocated=16, BitsStored=max(10, int(volume.max()).bit_length()), PixelRepresentation=0,
        SharedFunctionalGroupsSequence=[shared_groups], PerFrameFunctionalGroupsSequence=per_frame_groups,
    )  # fmt: skip
    dataset.HighBit = dataset.BitsStored - 1
    dataset.add_new("PixelData", "OW", pixels)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def _create_snomed_code(code: str, meaning: str, **attributes: Any) -> Dataset:
    return create_dataset(CodeValue=code, CodingSchemeDesignator="SCT", CodeMeaning=meaning, **attributes)


def _create_decimal_strings(numbers: Any) -> list[DSfloat]:
    return [create_decimal_string(round(number, 6) + 0.0) for number in numbers]
