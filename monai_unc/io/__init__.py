"""Reading scans, DICOM, labels and lists of cases; writing volumes; and downloads."""
