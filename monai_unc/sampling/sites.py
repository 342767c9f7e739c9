"""A place in a network where dropout goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError


@dataclass(frozen=True)
class Site:
    """The output of a module, and how its spatial axes are laid out.

    Attributes:
        module: the module's name, as in ``network.named_modules()``.
        item: which element holds the features, if the module returns several.
        channels_last: the features are ``(B, *spatial, C)``, not ``(B, C, *spatial)``.
        tokens: the features are ``(..., tokens, C)``, and the tokens fill a grid of this shape row by row.
            A class token before them is left alone.
        first_call: only the module's first call in a pass is a site.
    """

    module: str
    item: int = 0
    channels_last: bool = False
    tokens: tuple[int, ...] | None = None
    first_call: bool = False

    def perturb(self, output: Any, dropout: Callable[[Tensor], Tensor]) -> Any:
        """The module's output after ``dropout``, which sees the features as ``(B, C, *spatial)``."""
        if isinstance(output, tuple | list):
            items = list(output)
            items[self.item] = self.perturb(items[self.item], dropout)
            return items if isinstance(output, list) else tuple(items)
        if not isinstance(output, Tensor) or output.ndim < 3:
            raise UncertaintyError(f"Module {self.module!r} does not return a feature map, so it cannot be a site.")
        if self.tokens is None and not self.channels_last:
            return dropout(output)
        if self.tokens is not None and output.shape[-2] == math.prod(self.tokens) + 1:
            return torch.cat([output[..., :1, :], self.perturb(output[..., 1:, :], dropout)], dim=-2)
        grid = output if self.tokens is None else output.reshape(-1, *self.tokens, output.shape[-1])
        return dropout(grid.movedim(-1, 1)).movedim(1, -1).reshape(output.shape)


class RandomInput(nn.Identity):
    """A value that a network wants drawn anew for each sample, beside any dropout: a prompt's position, say."""

    def draw(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        raise NotImplementedError


def as_sites(sites: str | Sequence[str | Site]) -> tuple[Site, ...]:
    """Sites from module names, given as a list or separated by commas."""
    listed = sites.split(",") if isinstance(sites, str) else sites
    return tuple(site if isinstance(site, Site) else Site(str(site).strip()) for site in listed)
