"""Test-time augmentation (TTA) as MONAI transforms."""

from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(
    __name__,
    {
        "tta": [f"TTA{kind}{form}" for kind in ("Flip", "Gamma", "Noise", "Rotate", "Scale") for form in ("", "d")],
        "views": ["TTALight"],
    },
)
