"""Uncertainty maps and image-level scores for trained segmentation models, without retraining.

Names are imported on first use, so that the command line answers before torch has loaded.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "errors": ["UncertaintyError"],
    "cases.find": ["find_cases"],
    "measures.scores": ["ape", "cv", "depth_groups", "fiu_od", "fiu_sq", "fuzzy_band", "pairwise_dice", "soft_dice"],
    "sampling.dropout": ["DropoutWrapper", "FrequencyDropout", "SignalDropout"],
    "sampling.inferer": ["UncertaintyInferer"],
    "sampling.recipe": ["Recipe"],
    "sampling.sites": ["Site"],
    "sampling.tta": [
        f"TTA{kind}{form}" for kind in ("Flip", "Gamma", "Noise", "Rotate", "Scale") for form in ("", "d")
    ],
    "models.bundle.loader": ["load_bundle"],
    "models.medsam.loader": ["load_medsam"],
    "models.nnunet.loader": ["load_decathlon", "load_nnunet"],
    "core.model": ["Model", "load"],
    "core.result": ["Result"],
    "models.segmenter": ["Segmenter"],
    "engine.evaluator": ["UncertaintyEvaluator"],
    "batch.writer": ["CaseSaver", "ReportSaver", "ScoreTableSaver"],
    "batch.progress": ["SamplingProgress"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
