"""Recognition of a DICOM file from the Duke BCS-DBT collection."""

import re

from pydicom import Dataset

from tomolens.io.dicom.header import get_text

_COLLECTION_TAG = (0x0013, 0x1010)
_PATIENT_AND_STUDY_ID = re.compile(r"DBT-P\d{5} DBT-S\d{5}")


def is_duke_dataset(dataset: Dataset) -> bool:
    collection = dataset.get(_COLLECTION_TAG)
    if collection is not None and "Breast-Cancer-Screening-DBT" in str(collection.value):
        return True
    # A second de-identification removes that private element but does not correct the laterality.
    return bool(
        _PATIENT_AND_STUDY_ID.fullmatch(f"{get_text(dataset, 'PatientID')} {get_text(dataset, 'StudyID')}")
    )
