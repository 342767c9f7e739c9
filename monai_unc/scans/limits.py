"""Size limits, checked before anything of that size is allocated."""

import math
from collections.abc import Sequence

from monai_unc.errors import UncertaintyError, dimensions

#: Voxels times channels, in a file and on the network's grid: four times a 512 x 512 x 2000 CT.
MAX_VOXELS = 2**31


def check_voxels(shape: Sequence[float], subject: str) -> None:
    """``subject`` completes "... 30000 x 30000 x 30000 voxels"."""
    if math.prod(float(size) for size in shape) > MAX_VOXELS:
        raise UncertaintyError(f"{subject} {dimensions(shape)} voxels, more than the limit of {MAX_VOXELS:,}.")
