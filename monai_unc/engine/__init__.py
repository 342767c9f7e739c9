"""The adapters for MONAI's workflows."""
