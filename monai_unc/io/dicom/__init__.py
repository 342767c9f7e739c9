"""DICOM series. Only `is_dicom` works without the ``dicom`` extra."""
