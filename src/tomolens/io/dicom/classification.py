"""Classification of a DICOM image from its header: anatomy, image kind and refusal."""

import re
from dataclasses import dataclass, replace

from pydicom import Dataset, uid

from tomolens.core.stack_info import ImageKind, RefusalCode
from tomolens.io.dicom.header import (
    Header,
    get_code_strings,
    get_items,
    get_number,
    get_text,
    is_secondary_capture,
)
from tomolens.io.dicom.view_attributes import get_normalized_text, read_explicit_projection
from tomolens.io.duke.headers import is_duke_dataset

PHANTOM_MODEL = "Synthetic phantom"

_PROJECTION_CLASSES = {
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
_PROCESSING_CLASSES = {
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
_MAMMOGRAM_CLASSES = {
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
}
_BREAST_CLASSES = {uid.BreastTomosynthesisImageStorage, *_MAMMOGRAM_CLASSES, *_PROJECTION_CLASSES}
# Modalities under which breast X-rays are exported, besides MG and CT.
_GENERIC_MODALITIES = {"CR", "DX", "DR", "RG", "OT", "SC", "UNKNOWN", ""}
_MODALITY_BY_CLASS_NAME = {
    "CT Image": "CT",
    "MR ": "MR",
    "Ultrasound": "US",
    "US Volume": "US",
    "Nuclear Medicine": "NM",
    "Positron": "PT",
    "PET Image": "PT",
    "Angiographic": "XA",
    "Radiofluoroscopic": "RF",
    "Intra-Oral": "IO",
    "Ophthalmic": "OP",
    "VL ": "XC",
    "RT ": "RTIMAGE",
    "Segmentation": "SEG",
}
_BREAST_CODES = {"76752008", "T-04000", "80248007", "T-04030", "73056007", "T-04020"}
_BREAST_NAMES = re.compile(r"BREAST|MAMM[AO]|\b(SEINS?|MAMA)\b")
_PLACEHOLDER_BODY_PARTS = re.compile(r"(UNKNOWN|UNSPECIFIED|UNDEFINED|OTHER|NONE|N ?A|ANONYM\w*|REMOVED)?")
_OTHER_ANATOMY_NAMES = re.compile(r"\b(CHEST|THORAX|ABDOMEN|PELVIS|SPINE|SKULL|KNEE|HAND|FOOT|HIP)\b")
_RADIOGRAPHY_VIEWS = {"AP", "PA", "LL", "RL", "RLD", "LLD", "RLO", "LLO"}  # PS3.3 C.8.1.1
_MAMMOGRAPHY_KEYWORDS = ("PartialView", "BreastImplantPresent", "CompressionForce", "PaddleDescription")
_SPECIMEN_CODES = {"127457009", "G-8310"}

# These patterns match the output of `get_normalized_text`.
# The standard's term, then the names of Hologic (2), GE, Siemens and Fujifilm, then generic names.
_SYNTHETIC_NAMES = re.compile(
    r"\b(GENERATED 2D|C ?VIEW|INTELLIGENT ?2D|V ?PREVIEW|INSIGHT ?2D|S ?VIEW"
    r"|SYNTH\w* (2 ?D|MAMMO\w*)|2 ?D SYNTH\w*|S2D|SYN2D)\b"
)
_TOMOSYNTHESIS_NAMES = re.compile(r"\b(TOMO|TOMOSYNTHESIS|DBT|ROUTINE3D)\b")
_PROJECTION_NAMES = re.compile(r"(?<!INTENSITY )\bPROJ(ECTIONS?)?\b")
_ROTATING_MIP_NAME = re.compile(r"\bINSIGHT ?3D\b")  # Siemens; its frames are viewing angles
_SLAB_NAMES = re.compile(r"SLAB|\b(3D ?QUORUM|SMART ?SLICES?)\b")
_CONTRAST_NAMES = re.compile(r"\b(RECOMBINED|SUBTRACT(ED|ION)|HIGH ENERGY|INSIGHT CEM|IODINE)\b")
# DES (dual-energy subtraction) is also a French and German word, so it counts only beside a view or last.
_DUAL_ENERGY_NAME = re.compile(r"\bDES$|\bDES [LR]? ?(CC|MLO)\b|(CC|MLO) DES\b")
_SLAB_MM = (3, 20)  # anything thicker is the whole breast, as some archives record it


@dataclass(frozen=True)
class Classification:
    """The classification of one file's header.

    Attributes
    ----------
    kind, is_certain
        The kind of the file on its own, and whether the header has positive evidence of it.
    min_slice_count
        The number of such files in one series, without positions, from which they are the slices of one
        stack. None if they never are.
    """

    kind: ImageKind
    is_certain: bool = True
    min_slice_count: int | None = None


def is_synthetic(dataset: Dataset) -> bool:
    # The phantom is identified by its model name, because current validators reject Synthetic Data.
    return (
        get_code_strings(dataset, "SyntheticData") == ["YES"]
        or get_text(dataset, "ManufacturerModelName") == PHANTOM_MODEL
    )


def is_hologic_private_capture(dataset: Dataset) -> bool:
    """Whether this is Hologic's secondary capture, whose volume is in private elements."""
    creator = dataset.get((0x7E01, 0x0010))
    hologic = creator is not None and "HOLOGIC" in str(creator.value).upper()
    return hologic and is_secondary_capture(get_text(dataset, "SOPClassUID"))


def get_modality(dataset: Dataset) -> str:
    """Return Modality, else the modality that the SOP class implies, else an empty string."""
    if modality := get_text(dataset, "Modality").upper():
        return modality
    class_name = uid.UID(get_text(dataset, "SOPClassUID")).name
    return next((modality for name, modality in _MODALITY_BY_CLASS_NAME.items() if name in class_name), "")


def detect_breast_xray(header: Header) -> bool | None:
    """Return True for evidence of a breast X-ray, False for evidence of anything else, None for neither."""
    dataset = header.dataset
    modality = get_modality(dataset)
    if (
        modality == "MG"
        or get_text(dataset, "SOPClassUID") in _BREAST_CLASSES
        or is_hologic_private_capture(dataset)
    ):
        return True
    projection = read_explicit_projection(dataset)
    if modality in ("CT", "XA"):
        # Tomosynthesis is exported under these modalities, but so are breast CT and angiography.
        description = get_normalized_text(dataset, "ImageType", "SeriesDescription")
        if not (projection or _TOMOSYNTHESIS_NAMES.search(description)):
            return False
    elif modality not in _GENERIC_MODALITIES:
        return False
    anatomy = header.find_group(0, "FrameAnatomySequence", "AnatomicRegionSequence")
    region_codes = {get_text(item, "CodeValue") for item in get_items(anatomy, "AnatomicRegionSequence")} - {
        ""
    }
    body_part = get_normalized_text(dataset, "BodyPartExamined")
    if _BREAST_NAMES.search(body_part) or region_codes & _BREAST_CODES or projection in ("cc", "mlo"):
        return True
    if region_codes or not _PLACEHOLDER_BODY_PARTS.fullmatch(body_part):
        return False
    description = get_normalized_text(dataset, "SeriesDescription", "StudyDescription")
    names_other_anatomy = _OTHER_ANATOMY_NAMES.search(description) and not _BREAST_NAMES.search(description)
    return False if names_other_anatomy or get_text(dataset, "ViewPosition") in _RADIOGRAPHY_VIEWS else None


def has_mammography_attributes(dataset: Dataset) -> bool:
    """Whether an attribute that only mammography systems write survived de-identification."""
    return any(get_text(dataset, keyword) for keyword in _MAMMOGRAPHY_KEYWORDS)


def classify_image(header: Header, frame_count: int, is_breast: bool | None) -> Classification:
    """Classify one file by the first rule that applies. `is_breast` is from `detect_breast_xray`."""
    if is_breast is False:
        return Classification(ImageKind.NON_BREAST)
    dataset = header.dataset
    sop_class, type_values = get_text(dataset, "SOPClassUID"), _get_type_values(header)
    description = get_normalized_text(dataset, "ImageType", "SeriesDescription")
    processing = get_normalized_text(dataset, "AcquisitionDeviceProcessingDescription")
    names_tomosynthesis = bool(_TOMOSYNTHESIS_NAMES.search(f"{description} {processing}"))
    is_volume_class = sop_class in (uid.BreastTomosynthesisImageStorage, uid.CTImageStorage)
    if frame_count == 1 and (
        type_values & {"GENERATED_2D", "TOMO_2D"} or _SYNTHETIC_NAMES.search(f"{description} {processing}")
    ):
        return Classification(ImageKind.SYNTHETIC_2D)
    is_reconstruction = is_volume_class or bool(type_values & {"TOMO", "TOMOSYNTHESIS", "VOLUME"})
    if (
        sop_class in _PROJECTION_CLASSES
        or type_values & {"TOMO_PROJ", "PROJECTION"}
        or _ROTATING_MIP_NAME.search(description)
        or (names_tomosynthesis and _PROJECTION_NAMES.search(description) and not is_reconstruction)
    ):
        return Classification(ImageKind.PROJECTIONS, min_slice_count=2)
    if is_reconstruction or (frame_count > 1 and is_breast):
        return Classification(get_reconstruction_kind(header), min_slice_count=2)
    if get_code_strings(dataset, "VolumetricProperties") == ["VOLUME"]:
        # Fujifilm writes this on slices and on synthetic 2-D images, so only the file count can decide.
        return Classification(ImageKind.UNKNOWN, is_certain=False, min_slice_count=2)
    default = Classification(ImageKind.MAMMOGRAM if is_breast else ImageKind.UNKNOWN, is_certain=False)
    if (
        names_tomosynthesis
        or get_code_strings(dataset, "TomoClass") == ["TOMOSYNTHESIS"]
        or get_number(dataset, "NumberOfTomosynthesisSourceImages", 0) > 1
    ):
        # The 2-D exposure of a combined acquisition has these too, and two files may be a repeated exposure.
        return replace(default, min_slice_count=3)
    return replace(default, is_certain=sop_class in _MAMMOGRAM_CLASSES)


def get_reconstruction_kind(header: Header) -> ImageKind:
    """Return SLICES or SLABS for a file that is part of a reconstructed volume."""
    if is_duke_dataset(header.dataset):
        return ImageKind.SLICES  # its Slice Thickness is that of the whole breast
    thickness = (*header.get_frame_numbers(0, "PixelMeasuresSequence", "SliceThickness"), 0)[0]
    is_slab = (
        _SLAB_MM[0] <= thickness <= _SLAB_MM[1]
        or _get_type_values(header) & {"MAXIMUM", "MEAN"}
        or _SLAB_NAMES.search(get_normalized_text(header.dataset, "ImageType", "SeriesDescription"))
    )
    return ImageKind.SLABS if is_slab else ImageKind.SLICES


def get_refusal_code(header: Header, kind: ImageKind) -> RefusalCode | None:
    """Return the first refusal that applies. The one that can be waived is last."""
    dataset = header.dataset
    if kind is ImageKind.NON_BREAST:
        return RefusalCode.NON_BREAST
    if kind is ImageKind.PROJECTIONS:
        return RefusalCode.PROJECTIONS
    if _is_contrast_enhanced(header):
        return RefusalCode.CONTRAST_ENHANCED
    view_codes = {get_text(view, "CodeValue").upper() for view in get_items(dataset, "ViewCodeSequence")}
    description = get_normalized_text(dataset, "ViewPosition", "SeriesDescription")
    if view_codes & _SPECIMEN_CODES or "SPECIMEN" in description:
        return RefusalCode.SPECIMEN
    return RefusalCode.FOR_PROCESSING if is_for_processing(dataset) else None


def is_for_processing(dataset: Dataset) -> bool:
    intent = get_code_strings(dataset, "PresentationIntentType")
    return intent == ["FOR PROCESSING"] or get_text(dataset, "SOPClassUID") in _PROCESSING_CLASSES


def _get_type_values(header: Header) -> set[str]:
    frame_type = get_code_strings(header.find_group(0, "XRay3DFrameTypeSequence", "FrameType"), "FrameType")
    return {
        value.replace(" ", "_") for value in (*get_code_strings(header.dataset, "ImageType"), *frame_type)
    }


def _is_contrast_enhanced(header: Header) -> bool:
    """Whether this is a high-energy or recombined image (PS3.3 C.8.11.7.1.4). A low-energy image is not."""
    type_values = _get_type_values(header)
    type_text = " / ".join(type_values).replace("_", " ")
    if type_values & {"ADDITION", "DES"} or _CONTRAST_NAMES.search(type_text):
        return True
    description = get_normalized_text(header.dataset, "SeriesDescription")
    if "LOW_ENERGY" in type_values or "LOW ENERGY" in description:
        return False
    return bool(_CONTRAST_NAMES.search(description) or _DUAL_ENERGY_NAME.search(description))
