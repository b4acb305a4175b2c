"""How a 2-D mammogram was acquired, and which public collection it is from, according to its header."""

from pydicom import Dataset, uid

from tomolens.core.stack_info import Acquisition
from tomolens.io.dicom.header import get_code_strings, get_text

_CBIS_COLLECTION = "CBIS-DDSM"
_COLLECTION_TAG = (0x0013, 0x1010)  # private; written by The Cancer Imaging Archive
_DIGITAL_CLASSES = {
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.ComputedRadiographyImageStorage,
}


def read_collection(dataset: Dataset) -> str:
    """Return "CBIS-DDSM" if the header names that collection, or else an empty string."""
    element = dataset.get(_COLLECTION_TAG)
    return _CBIS_COLLECTION if element is not None and _CBIS_COLLECTION in str(element.value) else ""


def read_acquisition(dataset: Dataset) -> Acquisition:
    """Film is tested first, because digitizers also write the digital mammography SOP class."""
    if (
        get_code_strings(dataset, "DetectorType") == ["FILM"]
        or get_code_strings(dataset, "ConversionType") == ["DF"]
        or read_collection(dataset) == _CBIS_COLLECTION
    ):
        return "film"
    return "digital" if get_text(dataset, "SOPClassUID") in _DIGITAL_CLASSES else "unstated"
