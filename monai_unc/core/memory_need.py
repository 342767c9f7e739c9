"""Refusing at once a case that cannot fit into memory."""

import math
from collections.abc import Sequence

from monai_unc.measures.maps import CLASS_MAPS
from monai_unc.models.segmenter import Prepared
from monai_unc.sampling.memory import available_bytes, lacks_memory
from monai_unc.sampling.window_runner import WHOLE_OUTPUT_BYTES
from monai_unc.scans.scan import Geometry


def least_bytes(prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> int:
    """The outputs and maps that must be held at one time. The network's own features come on top."""
    predictor, shape = prepared.predictor, prepared.image.shape[1:]
    channels = predictor.channels or len(prepared.classes) or _last_width(prepared)
    output = 4 * channels * math.prod(shape)
    if patch := getattr(predictor.windows, "patch", None):
        rows = patch[0] if len(patch) == len(shape) else 1
        blending = 4 * channels * (rows * math.prod(shape[1:]) + math.prod(patch))
        sampling = blending + output * (output <= WHOLE_OUTPUT_BYTES)
    else:
        sampling = output
    volumes = sum(channels if name in CLASS_MAPS else 1 for name in maps)
    return max(sampling + 4 * math.prod(shape), 4 * (volumes + 1) * math.prod(geometry.shape))


def _last_width(prepared: Prepared) -> int:
    """The last convolution is nearly always the one that gives the classes."""
    widths = [getattr(each, "out_channels", None) for each in prepared.predictor.networks[0].modules()]
    return next((each for each in reversed(widths) if isinstance(each, int)), 1)


def check_memory(prepared: Prepared, geometry: Geometry, maps: Sequence[str]) -> None:
    if (needed := least_bytes(prepared, geometry, maps)) > (available := available_bytes()):
        raise lacks_memory("the scan needs at least", needed, available)
