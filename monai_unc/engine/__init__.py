"""What the bundles' configs call under ``monai.bundle run``."""
