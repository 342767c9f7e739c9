"""The kinds of dropout and their placements. It imports no torch, so that ``monai-unc --help`` can read it."""

from typing import Literal

Dropout = Literal["frequency", "signal", "native", "none"]
Placement = Literal["encoder", "decoder", "global"]
