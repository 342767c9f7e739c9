"""Any MONAI segmentation bundle."""
