"""The model's own prediction: the mean of its unperturbed passes, from which the mask comes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.inferers.predictor import Member, not_finite
from monai_unc.inferers.statistics import Probabilities
from monai_unc.inferers.window_runner import PLAIN, Pass, WindowRunner, zeros_like
from monai_unc.networks.fast.replay import Replays
from monai_unc.networks.sites import Site, known_blocks

#: The most encoder stages whose features are pooled.
_STAGES = 4
#: Wide stages give only their first channels, which keeps a policy small.
_CHANNELS = 96

#: Makes something of the unperturbed output, which it gets as slabs ``(C, rows, *rest)``. It may change them.
Deliver = Callable[[Iterator[Tensor]], Any]


def pooled_stages(network: nn.Module) -> list[Site]:
    """Choose up to four encoder stages whose features are pooled. An unknown network is judged by its images alone."""
    stages = blocks.encoder if (blocks := known_blocks(network)) else ()
    chosen = {round(position) for position in np.linspace(0, len(stages) - 1, min(len(stages), _STAGES))}
    return [stages[index] for index in sorted(chosen)]


class _EncoderPool:
    """Pools each channel's mean and deviation over space at some encoder stages, averaged over windows."""

    def __init__(self) -> None:
        self._pooled: dict[int, list[Tensor]] = defaultdict(list)

    def add(self, stage: int, features: Tensor) -> Tensor:
        kept, space = features[:, :_CHANNELS].float(), tuple(range(2, features.ndim))
        mean = kept.mean(space)
        deviation = (kept.square().mean(space) - mean**2).clamp_min(0).sqrt()
        self._pooled[stage].extend(torch.stack([mean, deviation], dim=1))
        return features

    def features(self) -> dict[str, np.ndarray]:
        """Return all pooled features as one vector named ``encoder``, or nothing if no stage was seen."""
        stages = [torch.stack(windows).mean(dim=0).flatten() for _, windows in sorted(self._pooled.items())]
        return {"encoder": torch.cat(stages).cpu().numpy()} if stages else {}


@dataclass(frozen=True)
class EarlySamples:
    """Samples of the untransformed image that are drawn beside one member's unperturbed pass, to reuse its work.

    Attributes:
        passes: one for each sample. None stands for the unperturbed pass itself.
        replays: lets them skip the layers upstream of the first dropout site.
    """

    passes: Sequence[Pass] | None
    replays: Replays | None = None


@dataclass(frozen=True)
class Baseline:
    """The unperturbed prediction of one image, and what was gathered beside it.

    Attributes:
        output: what ``deliver`` made of the output.
        features: pooled from the encoder, if its stages are known.
        early_samples: the probabilities of each member's `EarlySamples`.
    """

    output: Any
    probabilities: Probabilities
    features: dict[str, np.ndarray]
    early_samples: dict[Member, list[Probabilities]]


def predict(
    runner: WindowRunner, image: Tensor, deliver: Deliver, early: Mapping[Member, EarlySamples] | None = None
) -> Baseline:
    """Predict ``(C, *spatial)`` without perturbation, as the mean over the model's folds and mirrors.

    Args:
        early: samples to draw alongside, if the output may be held whole. They change nothing of the baseline.
    """
    predictor, early = runner.predictor, early or {}
    new_probabilities = partial(Probabilities, predictor, image.shape[1:])
    pool = _EncoderPool()
    probabilities = new_probabilities()
    members = predictor.members()
    plain = dict.fromkeys(members, PLAIN) | {
        members[0]: Pass(taps=pooled_stages(predictor.networks[0]), listen=pool.add)
    }
    samples: dict[Member, list[Probabilities]] = {}

    def of_member(member: Member) -> Iterator[Tensor]:
        """Yield a member's unperturbed slabs, and collect its early samples meanwhile."""
        extra = early.get(member, EarlySamples(()))
        passes = [plain[member], *(extra.passes or ())]
        samples[member] = [new_probabilities() for _ in (passes if extra.passes is None else extra.passes)]
        outputs = runner.passes(member, passes, extra.replays)
        for slab in runner.slabs(image, outputs, len(passes)):
            for sample, output in zip(samples[member], slab if extra.passes is None else slab[1:], strict=True):
                sample.append(output)
            yield slab[0]

    def recorded(slabs: Iterator[Tensor]) -> Iterator[Tensor]:
        """Pass the slabs on, after checking each and adding it to the probabilities."""
        for slab in slabs:
            if not slab.sum().isfinite():
                raise not_finite()
            probabilities.append(slab)
            yield slab

    slabs: Iterator[Tensor]
    if runner.is_large(image):  # all members take each window in turn, so that no output is held whole
        slabs = (slab[0] for slab in runner.slabs(image, runner.mean_of(plain), 1))
    elif len(members) == 1:
        slabs = of_member(members[0])
    else:
        slabs = _mean([of_member(member) for member in members], image.shape[1:])
    output = deliver(recorded(slabs))
    return Baseline(output, probabilities, pool.features(), samples)


def _mean(outputs: Sequence[Iterator[Tensor]], shape: Sequence[int]) -> Iterator[Tensor]:
    """Yield the mean of several outputs as a single slab. They are worked out one after the other."""
    total = None
    for slabs in outputs:
        start = 0
        for slab in slabs:
            total = zeros_like(slab, shape) if total is None else total
            total[:, start : start + slab.shape[1]] += slab
            start += slab.shape[1]
    assert total is not None
    yield total.div_(len(outputs))
