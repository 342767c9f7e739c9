"""The built-in estimate: what the scores say of a mask's Dice on any task, before any calibration.

Estimates are made on the scale of `log_odds`, where errors are about as large for good masks as for bad ones.
``scripts/fit_built_in.py`` fits the weights.
"""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import expit, logit

from monai_unc.inferers.settings import RecipeSettings
from monai_unc.metrics.scores import higher_is_better

#: The settings that decide the scale of the sampled scores. The estimate holds where these have their defaults. Its
#: scores are means over the samples, so their number does not matter.
_SCALING_SETTINGS = ("views", "dropout", "placement", "rate", "tta", "sites", "fft_axes", "preserve_dc")


class Weights(BaseModel):
    """The weights by which a mask's `log_odds` is estimated from its scores.

    Attributes:
        offset, scores: a mask's `log_odds` is the offset plus these weights times its `log_score` values.
        typical: the `log_odds` of a typical mask, which stands in under a recipe for which those do not hold.
        changes: how much it rises with each input of `risk.INPUTS`, which compare a mask with others of its task.
        spread: the scale of the logistic distribution of its errors on a new task.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    offset: float
    scores: dict[str, float]
    typical: float
    changes: dict[str, float]
    spread: float = Field(gt=0)

    def estimate(self, log_scores: Mapping[str, Any]) -> Any:
        """Estimate the `log_odds` of one mask, or of an array of them. It is NaN where a score is undefined."""
        return self.offset + sum(weight * log_scores[name] for name, weight in self.scores.items())


BUILT_IN = Weights.model_validate_json(resources.files(__package__).joinpath("built_in.json").read_bytes())
#: For a mask from elsewhere, ``soft_dice`` is its agreement with the model. A disagreement counts for less where the
#: model's own samples disagree too. The weights were set by hand on the tuning patients of `benchmarks.given_masks`.
FOR_GIVEN_MASKS = Weights(
    offset=-0.55,
    scores={"soft_dice": 1.5, "pairwise_dice": -0.375},
    typical=-1.8,
    changes={"pairwise_dice": -0.375, "soft_dice": 1.5, "ape": 0.0},
    spread=0.3,
)


def holds_for(recipe: Mapping[str, Any]) -> bool:
    """Whether this recipe gives scores on the scale that the built-in estimate was fitted to."""
    return all(recipe.get(name) == RecipeSettings.model_fields[name].default for name in _SCALING_SETTINGS)


def log_odds(dice: Any) -> Any:
    """Convert Dice to ln((1 - Dice) / Dice), which is higher for a worse mask."""
    return -logit(np.clip(dice, 1e-6, 1 - 1e-6))


def as_dice(odds: Any) -> Any:
    """Convert `log_odds` back to Dice."""
    return expit(-odds)


def log_score(name: str, values: Any) -> np.ndarray:
    """Bring a score to a log scale on which higher is worse. It is NaN where the score is None."""
    scores = np.array(values, dtype=float)
    return np.log(np.maximum(1 - scores if higher_is_better(name) else scores, 0) + 1e-3)
