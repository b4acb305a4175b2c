"""Lesion tables resolved to images, cohorts, patient identity and duplicate detection."""
