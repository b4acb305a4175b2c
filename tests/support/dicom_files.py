"""Builders of small DICOM files with the layouts that scanners and archives use."""

import copy
import csv
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import FileMetaDataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from tomolens.imaging.phantom import Phantom, generate_phantom
from tomolens.io.dicom.header import create_dataset
from tomolens.io.dicom.write import build_volume_dataset

SMALL_SHAPE = (5, 256, 200)
SPACING_MM = (1.0, 0.25, 0.25)
STUDY_UID = uid.generate_uid(entropy_srcs=["study"])

ENCODERS = {
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, level=0, codecformat="j2k"),
    uid.HTJ2KLossless: lambda frame: imagecodecs.htj2k_encode(frame, reversible=True),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=16),
}


def generate_noise(shape=(4, 24, 20), seed=0):
    """Return random 10-bit values, so that all frames, rows and columns differ."""
    return np.random.default_rng(seed).integers(5, 1024, shape, dtype=np.uint16)


def update_attributes(dataset, **attributes):
    """Set attributes, or remove those given as None."""
    for keyword, value in attributes.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    return dataset


def build_tomosynthesis(volume, view="lcc", **attributes):
    """Return a patient's Breast Tomosynthesis object. `volume` is in the display orientation of `view`."""
    dataset = build_volume_dataset(volume, view=view, spacing_mm=SPACING_MM, description="Tomosynthesis")
    update_attributes(dataset, PatientName="Doe^Jane", PatientID="ID-0042", StudyInstanceUID=STUDY_UID)
    return update_attributes(update_attributes(dataset, ManufacturerModelName="Scanner"), **attributes)


def get_shared_groups(dataset):
    return dataset.SharedFunctionalGroupsSequence[0]


def build_mammogram(frame, **attributes):
    """A left craniocaudal mammogram, with every attribute at the top level."""
    dataset = create_dataset(
        SOPClassUID=uid.DigitalMammographyXRayImageStorageForPresentation,
        SOPInstanceUID=uid.generate_uid(), StudyInstanceUID=STUDY_UID, SeriesInstanceUID="1.2.3.1",
        PatientName="Doe^Jane", PatientID="ID-0042", StudyDate="20000101",
        Modality="MG", ImageType=["DERIVED", "PRIMARY"], ImageLaterality="L", ViewPosition="CC",
        SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
        Rows=frame.shape[0], Columns=frame.shape[1], BitsAllocated=16, BitsStored=10, HighBit=9,
        PixelRepresentation=int(frame.dtype.kind == "i"), WindowCenter=512, WindowWidth=512,
    )  # fmt: skip
    dataset.add_new("PixelData", "OW", frame.tobytes())
    return update_attributes(dataset, **attributes)


def build_slice_series(volume, **attributes):
    """Return a single-frame LCC series with 1 mm slice spacing and descending Instance Numbers."""
    series = {
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "ImageOrientationPatient": [0, -1, 0, -1, 0, 0],  # the normal points to the feet
        "PixelSpacing": list(SPACING_MM[1:]),
    }
    return [
        build_mammogram(
            frame,
            ImagePositionPatient=[0, 0, -index],
            InstanceNumber=len(volume) - index,
            **series | attributes,
        )
        for index, frame in enumerate(volume)
    ]


def write_dicom(dataset, path, syntax=uid.ExplicitVRLittleEndian, **encapsulation):
    """Write a copy of `dataset` in the transfer syntax `syntax`, and return `path`."""
    dataset = copy.deepcopy(dataset)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if syntax == uid.RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax in ENCODERS:
        dtype = "i2" if dataset.PixelRepresentation and syntax == uid.JPEG2000Lossless else "u2"
        frames = np.frombuffer(dataset.PixelData, dtype).reshape(-1, dataset.Rows, dataset.Columns)
        encoded = [bytes(ENCODERS[syntax](frame)) for frame in frames]
        dataset.add_new("PixelData", "OB", encapsulate(encoded, **encapsulation))
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = np.frombuffer(dataset.PixelData, "u2").byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dcmwrite(path, dataset, enforce_file_format=True)
    return path


def write_series(datasets, directory, prefix="IM"):
    """Write `datasets` under randomly permuted names, and return the paths."""
    names = np.random.default_rng(1).permutation(len(datasets))
    return [
        write_dicom(dataset, directory / f"{prefix}{name}")
        for dataset, name in zip(datasets, names, strict=True)
    ]


def build_duke_dataset(volume, view="lcc", **attributes):
    """Return a Duke-style data set: no spacing, one position for all frames, and laterality "L"."""
    dataset = build_tomosynthesis(volume, view, ViewPosition=view[1:].upper(), PatientOrientation=["A", "R"])
    update_attributes(
        get_shared_groups(dataset),
        PixelMeasuresSequence=[create_dataset(SliceThickness=len(volume))],
        PlaneOrientationSequence=None,
    )
    get_shared_groups(dataset).FrameAnatomySequence[0].FrameLaterality = "L"
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        groups.PlanePositionSequence = [create_dataset(ImagePositionPatient=[-1.129034, 0, 0.3492512])]
        groups.PlaneOrientationSequence = [
            create_dataset(ImageOrientationPatient=[0, 1, 0, 0.2955202, 0, -0.9553365])
        ]
    dataset.add_new("PixelPaddingValue", "US", 0)
    dataset.add_new("PixelPaddingRangeLimit", "US", 4)
    dataset.private_block(0x0013, "CTP", create=True).add_new(0x10, "LO", "Breast-Cancer-Screening-DBT")
    return update_attributes(dataset, **attributes)


@dataclass(frozen=True)
class PhantomVolume:
    """A file of `phantom`, whose boxes are in the display orientation even if the file `is_rotated`."""

    path: Path
    view: str
    phantom: Phantom
    is_rotated: bool = False


@dataclass(frozen=True)
class DukeDownload:
    directory: Path
    boxes: Path
    paths: Path
    upright: PhantomVolume
    rotated: PhantomVolume


def write_duke_download(directory, shape=SMALL_SHAPE):
    """Write an upright LCC and a rotated RMLO of two patients, each with a benign and then a cancer row."""
    volumes, boxes, paths = [], [], []
    for number, (view, is_rotated) in enumerate([("lcc", False), ("rmlo", True)], 1):
        phantom = generate_phantom(shape, side=view[0], seed=number)
        key = {"PatientID": f"DBT-P9000{number}", "StudyUID": f"DBT-S9000{number}", "View": view}
        dataset = build_duke_dataset(
            phantom.volume[:, ::-1, ::-1] if is_rotated else phantom.volume,
            view,
            PatientID=key["PatientID"],
            PatientName=key["PatientID"],
            StudyID=key["StudyUID"],
            StudyInstanceUID=uid.generate_uid(entropy_srcs=[key["StudyUID"]]),
        )
        patient = f"Breast-Cancer-Screening-DBT/{key['PatientID']}"
        study = f"{patient}/01-01-2000-{key['StudyUID']}-MAMMO screening digital bilateral-1000{number}"
        path = write_dicom(
            dataset, directory / study / f"{number}.000000-NA-2000{number}/1-1.dcm", uid.JPEG2000Lossless
        )
        volumes.append(PhantomVolume(path, view, phantom, is_rotated))
        classic_path = f"{patient}/{dataset.StudyInstanceUID}/{dataset.SeriesInstanceUID}/1-1.dcm"
        paths.append(
            key
            | {
                "descriptive_path": f"{study}/{number}.000000-2000{number}/1-1.dcm",
                "classic_path": classic_path,
            }
        )
        boxes += [
            key
            | {"Subject": 0, "Slice": box.slice, "X": box.x, "Y": box.y, "Width": box.width}
            | {"Height": box.height, "Class": label, "AD": 0, "VolumeSlices": shape[0]}
            for box, label in [(phantom.smooth, "benign"), (phantom.spiculated, "cancer")]
        ]
    return DukeDownload(
        directory,
        _write_table(directory / "BCS-DBT boxes-train-v2.csv", boxes),
        _write_table(directory / "BCS-DBT file-paths-train-v2.csv", paths),
        *volumes,
    )


def write_four_view_study(directory, shape=SMALL_SHAPE, *, patient=1):
    """Write one study's RCC, LCC, RMLO and LMLO, and return a `PhantomVolume` for each view."""
    volumes = {}
    for number, view in enumerate(["rcc", "lcc", "rmlo", "lmlo"]):
        phantom = generate_phantom(shape, side=view[0], seed=10 * patient + number)
        dataset = build_tomosynthesis(
            phantom.volume,
            view,
            PatientID=f"ID-{41 + patient:04}",
            StudyInstanceUID=uid.generate_uid(entropy_srcs=[f"study of {patient}"]),
        )
        volumes[view] = PhantomVolume(write_dicom(dataset, directory / f"{view}.dcm"), view, phantom)
    return volumes


def _write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path
