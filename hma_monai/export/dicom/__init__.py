"""Predictions as DICOM objects in the study of their images. Only this package needs highdicom."""
