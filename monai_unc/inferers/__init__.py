"""`UncertaintyInferer`, its recipes, and the Monte-Carlo loop."""

from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(__name__, {"inferer": ["UncertaintyInferer"], "recipe": ["Recipe"]})
