"""Tolerant DICOM reading and conformant DICOM writing."""
