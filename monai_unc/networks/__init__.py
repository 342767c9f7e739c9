"""Frequency and signal dropout, and the wrapper that puts them into a trained network."""

from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(
    __name__, {"dropout": ["DropoutWrapper", "FrequencyDropout", "SignalDropout"], "sites": ["Site"]}
)
