"""FIU-OD and the other scores of a mask, the uncertainty maps, and measures of shapes."""

from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(
    __name__, {"scores": ["ape", "cv", "depth_groups", "fiu_od", "fiu_sq", "fuzzy_band", "pairwise_dice", "soft_dice"]}
)
