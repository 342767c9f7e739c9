"""The places in a network where dropout goes, and finding the encoder and decoder steps of known architectures."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.networks.kinds import Placement

#: Gives the features that go on from a site, from the site's number and the features that reach it.
Change = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Site:
    """A place for dropout: the output of a module, and how its spatial axes are laid out.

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
        """Apply ``dropout`` to the module's output. It sees the features as ``(B, C, *spatial)``."""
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
    """A module whose output is drawn anew for each sample, beside any dropout, such as a prompt's position."""

    def draw(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the values as one sample sees them."""
        raise NotImplementedError


@contextmanager
def intercepting(
    network: nn.Module, sites: Sequence[Site], change: Change, *, whole: bool = False
) -> Iterator[set[int]]:
    """Pass the features at each site through ``change`` during one pass, and collect the numbers of those that fire.

    Args:
        whole: pass each module's output as it is, which need not be a feature map.
    """
    fired: set[int] = set()

    def hook(index: int, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if sites[index].first_call and index in fired:
            return output
        fired.add(index)
        if whole or isinstance(module, RandomInput):
            return change(index, output)
        return sites[index].perturb(output, partial(change, index))

    with ExitStack() as stack:
        for index, site in enumerate(sites):
            stack.enter_context(network.get_submodule(site.module).register_forward_hook(partial(hook, index)))
        yield fired


def logits_of(output: Any) -> Tensor:
    """Return the logits in a network's output. With deep supervision it returns several, the finest first."""
    if isinstance(output, list | tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise UncertaintyError(f"The network returns a {type(output).__name__}, not a tensor of class logits.")
    return output


def as_sites(sites: str | Sequence[str | Site]) -> tuple[Site, ...]:
    """Turn module names, given as a list or separated by commas, into sites."""
    listed = sites.split(",") if isinstance(sites, str) else sites
    return tuple(site if isinstance(site, Site) else Site(str(site).strip()) for site in listed)


@dataclass(frozen=True)
class Blocks:
    """The sites after every encoder step, bottleneck included, and every decoder step but the full-resolution one.

    A network of your own can hold one of these as its ``dropout_blocks`` attribute.
    """

    encoder: tuple[Site, ...]
    decoder: tuple[Site, ...]

    def at(self, placement: Placement) -> tuple[Site, ...]:
        """Return the sites of a placement."""
        return {"encoder": self.encoder, "decoder": self.decoder, "global": self.encoder + self.decoder}[placement]


def _children(network: nn.Module, name: str) -> list[str]:
    return [f"{name}.{child}" for child, _ in network.get_submodule(name).named_children()]


def _staged(network: Any) -> Blocks:
    """Return the blocks of nnU-Net's architectures, whose encoder and decoder are lists of stages."""
    return Blocks(as_sites(_children(network, "encoder.stages")), as_sites(_children(network, "decoder.stages")[:-1]))


def _unet(network: Any) -> Blocks:
    *levels, bottleneck = ("model" + ".1.submodule" * depth for depth in range(len(network.channels)))
    encoder = [f"{level}.0" for level in levels]
    return Blocks(as_sites([*encoder, bottleneck]), as_sites([f"{level}.2" for level in reversed(levels[1:])]))


def _dynunet(network: Any) -> Blocks:
    encoder = ["input_block", *_children(network, "downsamples"), "bottleneck"]
    return Blocks(as_sites(encoder), as_sites(_children(network, "upsamples")[:-1]))


def _segresnet(network: Any) -> Blocks:
    return Blocks(as_sites(_children(network, "down_layers")), as_sites(_children(network, "up_layers")[:-1]))


def _segresnet_ds(network: Any) -> Blocks:
    """Return the ``blocks`` within each level, since the levels are dictionaries that are never called themselves."""
    encoder = [f"{level}.blocks" for level in _children(network, "encoder.layers")]
    decoder = [f"{level}.blocks" for level in _children(network, "up_layers")]
    return Blocks(as_sites(encoder), as_sites(decoder[:-1]))


def _basic_unet(_network: Any) -> Blocks:
    return Blocks(as_sites("conv_0,down_1,down_2,down_3,down_4"), as_sites("upcat_4,upcat_3,upcat_2"))


def _attention_unet(network: Any) -> Blocks:
    levels = ["model.1" + ".submodule.1" * depth for depth in range(len(network.channels) - 1)]
    encoder = ["model.0", *(f"{level}.submodule.0" for level in levels[:-1]), f"{levels[-1]}.submodule"]
    return Blocks(as_sites(encoder), as_sites(levels[:0:-1]))


def _unetr(network: Any) -> Blocks:
    encoder = tuple(Site(name, tokens=tuple(network.feat_size)) for name in _children(network, "vit.blocks"))
    return Blocks(encoder, as_sites("decoder5,decoder4,decoder3"))


def _swin_unetr(_network: Any) -> Blocks:
    encoder = [*(f"swinViT.layers{stage}.0" for stage in range(1, 5)), "encoder10"]
    return Blocks(as_sites(encoder), as_sites("decoder5,decoder4,decoder3,decoder2"))


#: By each architecture's package and class name.
_FINDERS: dict[str, Callable[[Any], Blocks]] = {
    "dynamic_network_architectures.PlainConvUNet": _staged,
    "dynamic_network_architectures.ResidualEncoderUNet": _staged,
    "monai.UNet": _unet,
    "monai.DynUNet": _dynunet,
    "monai.SegResNet": _segresnet,
    "monai.SegResNetDS": _segresnet_ds,
    "monai.BasicUNet": _basic_unet,
    "monai.AttentionUnet": _attention_unet,
    "monai.UNETR": _unetr,
    "monai.SwinUNETR": _swin_unetr,
}


def _own_blocks(module: nn.Module) -> Blocks | None:
    """Return the blocks that the module states itself, or that are known for its class or a base class."""
    stated = getattr(module, "dropout_blocks", None)
    if isinstance(stated, Blocks):
        return stated
    for kind in type(module).__mro__:
        if finder := _FINDERS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}"):
            return finder(module)
    return None


def known_blocks(network: nn.Module) -> Blocks | None:
    """Return the blocks of a known architecture, also where it sits alone inside a wrapper module; else None."""
    if blocks := _own_blocks(network):
        return blocks
    inner = [(name, blocks) for name, module in network.named_modules() if (blocks := _own_blocks(module))]
    if len(inner) != 1:
        return None
    prefix, blocks = inner[0]
    encoder, decoder = (
        tuple(replace(site, module=f"{prefix}.{site.module}") for site in part)
        for part in (blocks.encoder, blocks.decoder)
    )
    return Blocks(encoder, decoder)


def candidate_modules(network: nn.Module, limit: int = 24) -> str:
    """List the outermost modules that hold weights and can be called, for an error message."""
    candidates = [
        name
        for name, module in network.named_modules()
        if name
        and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        and any(weight.ndim > 1 for weight in module.parameters())
    ]
    outermost = set(sorted(candidates, key=lambda name: name.count("."))[:limit])
    return ", ".join(name for name in candidates if name in outermost) or "none"
