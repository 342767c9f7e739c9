"""Ignite handlers that write the masks, the maps, FIU-OD, the table and the page."""

from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(
    __name__, {"savers": ["CaseSaver", "ReportSaver", "SamplingProgress", "ScoreTableSaver"]}
)
