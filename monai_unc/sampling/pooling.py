"""Features of the encoder, pooled from a pass that the mask needs anyway."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.sampling.blocks import known_blocks
from monai_unc.sampling.sites import Site

_STAGES = 4
#: Wide stages give only their first channels, which keeps a policy small.
_CHANNELS = 96


class EncoderPool:
    """Each channel's mean and deviation over space at up to four encoder stages, averaged over windows."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        blocks = known_blocks(network)
        stages = blocks.encoder if blocks else ()  # an unknown network is judged by its images alone
        chosen = sorted({round(each) for each in np.linspace(0, len(stages) - 1, min(len(stages), _STAGES))})
        self._pooled: dict[Site, list[Tensor]] = {stages[index]: [] for index in chosen}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._pooled:
                stack.enter_context(
                    self._network.get_submodule(site.module).register_forward_hook(partial(self._hook, site))
                )
            yield

    def _hook(self, site: Site, _module: nn.Module, _inputs: Any, output: Any) -> None:
        def pool(features: Tensor) -> Tensor:
            kept, space = features[:1, :_CHANNELS].float(), tuple(range(2, features.ndim))
            mean = kept.mean(space)
            self._pooled[site].append(torch.cat([mean, (kept.square().mean(space) - mean**2).clamp_min(0).sqrt()]))
            return features

        site.perturb(output, pool)

    def features(self) -> dict[str, np.ndarray]:
        stages = [torch.stack(windows).mean(dim=0).flatten() for windows in self._pooled.values() if windows]
        return {"encoder": torch.cat(stages).cpu().numpy()} if stages else {}
