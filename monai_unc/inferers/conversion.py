"""Deciding when a model's networks are converted to OpenVINO on a CPU, and proving them against torch."""

import math
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from monai_unc.inferers.trials import Trials, generator_states
from monai_unc.machine import release_freed_memory
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.networks.fast.pieces import CutNetwork
from monai_unc.networks.fast.replay import another_window, fingerprint
from monai_unc.networks.fast.tracing import Trace, Unconvertible, thinned
from monai_unc.networks.private_copy import evaluation_copy
from monai_unc.networks.sites import RandomInput, Site, logits_of

#: Work is counted as passes times voxels times the network's first width, which predicts torch's time to within about a
#: factor of two. This much takes 0.7 s on two cores, as converting one small fold does.
WORTHWHILE_WORK = 12 * 10**6
#: With less work in a window, calling the pieces would take what they save.
LEAST_WORK = 10**5
#: Converting also takes about so many of torch's passes.
_TRIAL_PASSES = 2
#: A mask's and a sample's logits may differ from torch's by this share of their deviation, as a root mean square.
_FOR_MASKS, _FOR_SAMPLES = 3e-4, 0.03
#: So many conversions of one model are kept, for windows of other shapes or other sites.
_KEPT = 3


@dataclass
class _Conversions:
    """What is known of one model: the work that torch has done, and each conversion or why it failed."""

    work: Counter[Hashable] = field(default_factory=Counter)
    outcomes: dict[Hashable, tuple[CutNetwork, ...] | str] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


def convert(trials: Trials, passes: int, wrapper: DropoutWrapper | None, taps: Sequence[Site]) -> str | None:
    """Give the trials' runner converted networks, if so many passes over its image and all earlier ones repay that.

    Args:
        wrapper: has the sites of the samples, if there are any.
        taps: where the encoder's features are pooled.

    Returns:
        A note for the user if the networks cannot be converted.
    """
    runner, predictor = trials.runner, trials.runner.predictor
    runner.converted = ()
    modules = [module for network in predictor.networks for module in network.modules()]
    if not predictor.uses_cpu_kernels or any(isinstance(module, RandomInput) for module in modules):
        return None
    weights = (weight for weight in predictor.networks[0].parameters() if weight.ndim > 1)
    width, voxels = len(next(weights, [0])), math.prod(trials.window.shape[2:])
    if width * voxels < LEAST_WORK and not predictor.converts_at_once:
        return None
    known = trials.remembered("conversions", _Conversions)
    key = trials.window.shape[1:], wrapper and (wrapper.sites, wrapper.dropout == "native"), len(trials.window) > 1
    with known.lock:
        if key not in known.outcomes:
            known.work[key] += passes * max(math.prod(trials.image.shape[1:]), voxels) * width
            cost = WORTHWHILE_WORK * len(predictor.networks) + _TRIAL_PASSES * voxels * width
            if known.work[key] < cost and not predictor.converts_at_once:
                return None
            del known.work[key]
            known.outcomes = dict(list(known.outcomes.items())[1 - _KEPT :])
            try:
                known.outcomes[key] = _converted_and_proved(trials, wrapper, taps)
            except Exception as error:  # plain torch shows any real fault, and other texts may name the user's folders
                known.outcomes[key] = str(error) if isinstance(error, Unconvertible) else type(error).__name__
        outcome = known.outcomes[key]
    if isinstance(outcome, str):
        return f"The network ran in plain torch, which is slower, because it could not be converted: {outcome}."
    runner.converted = outcome
    return None


def _converted_and_proved(
    trials: Trials, wrapper: DropoutWrapper | None, taps: Sequence[Site]
) -> tuple[CutNetwork, ...]:
    """Convert every fold from a trace of the first, and raise unless that one gives torch's logits."""
    folds, windows = trials.runner.predictor.networks, trials.noisy_window()
    network, window = evaluation_copy(folds[0]), windows[:1]
    if torch.is_autocast_enabled("cpu"):
        raise Unconvertible("it runs under autocast")
    if any(module._forward_hooks or module._forward_pre_hooks for module in network.modules()):
        raise Unconvertible("its hooks would not be called")
    before = fingerprint(network), generator_states(window.device)
    trace = Trace(network, window, wrapper.intercepting if wrapper else lambda *_: nullcontext(), taps)
    release_freed_memory(above=0)  # OpenVINO's threads cannot reuse what torch's pass has freed
    first = CutNetwork(trace, len(trials.batch))
    plain_passes = [(window, trace.logits)]
    # State or chance shows only in a second pass, and a norm over the batch only with two windows.
    if len(windows) > 1 or before != (fingerprint(network), generator_states(window.device)):
        others = another_window(windows[:2]) * torch.tensor([1, 0.5])[: len(windows)].view(-1, *[1] * (window.ndim - 1))
        plain_passes.append((others, thinned(logits_of(network(others.clone())))))
    if not all(_agree(next(first.run(shown, [None])), expected, _FOR_MASKS) for shown, expected in plain_passes):
        raise Unconvertible("its output would change")
    if wrapper and not _agree(next(first.run(window, [lambda _, features: features])), trace.logits, _FOR_SAMPLES):
        first.sample_precision = first.exact_precision
    first.release()
    release_freed_memory(above=0)
    converted = [first]
    for fold in folds[1:]:
        trace.use_weights_of(fold)
        converted.append(CutNetwork(trace, len(trials.batch)))
        converted[-1].sample_precision = first.sample_precision
    return tuple(converted)


def _agree(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool(thinned(logits).sub_(expected).square_().mean().sqrt() <= tolerance * expected.std())
