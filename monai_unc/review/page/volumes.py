"""Volumes as the page gives them."""

from monai_unc.records.results import ClassRecord, LesionRecord


def volume(part: ClassRecord | LesionRecord) -> tuple[float, str]:
    """Return a class's or a lesion's volume as a number to sort by and as text: in mL, or else in pixels."""
    if part.volume_ml is None:
        return part.voxels, f"{part.voxels} px"
    return part.volume_ml, f"{millilitres(part.volume_ml)} mL"


def millilitres(value: float) -> str:
    return f"{value:.1g}" if 0 < value < 0.01 else f"{value:.{2 if value < 10 else 1}f}"
