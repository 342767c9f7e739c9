"""Whether a scan has the units of the training scans, where nnU-Net normalises with their statistics.

Every other scheme takes its statistics from the scan itself, and so forgives an offset or a scale.
"""

from dataclasses import dataclass

import numpy as np

from monai_unc.models.hounsfield import Storage, not_hounsfield, other_storage, share, unpadded
from monai_unc.models.nnunet.channels import sequence_of


@dataclass(frozen=True)
class TrainedRange:
    """One channel's name, and the mean and outer percentiles of the training scans' foreground."""

    name: str
    low: float
    mean: float
    high: float

    def misfit(self, channel: np.ndarray, is_picture: bool) -> str | None:
        """The cause and its remedy, as the start of a sentence."""
        storage = other_storage(channel)
        if storage and self._is_ct and not self._may_be(storage, is_picture):
            return not_hounsfield(channel, storage)
        values, trained = (
            unpadded(channel),
            f"the model was trained on {self.name} values of {self.low:.4g} to {self.high:.4g}",
        )
        if not storage and share(values, -1100, -500) > 0.01 and (self._has_offset or self.high - self.low < 20):
            return f"the scan seems to be in Hounsfield units, but {trained}; convert it as the training scans were"
        if values.size and (values.max() <= self.low or values.min() >= self.high):
            return (
                f"the scan's values are {values.min():.4g} to {values.max():.4g}, but {trained} and sees no others; "
                "convert it as the training scans were"
            )
        return None

    @property
    def _is_ct(self) -> bool:
        """The scheme also serves MR and PET, whose values are never negative."""
        return self.low < 0 or not (sequence_of(self.name) or self.name.lower().startswith(("mr", "nonct")))

    @property
    def _has_offset(self) -> bool:
        """Bone in Hounsfield units may have such a mean too, but then reaches much higher."""
        return 600 <= self.mean <= 1300 and self.high <= 1500 and self.low > -200

    def _may_be(self, storage: Storage, is_picture: bool) -> bool:
        """Whether the training scans seem to have been stored in that way too."""
        if storage is Storage.OFFSET:
            return self._has_offset or self.low > 600
        if storage is Storage.NEGATIVE_OFFSET:
            return self.low < -1100
        if storage is Storage.BYTES:  # a soft-tissue window puts organs in the upper half
            return self.low >= 0 and self.high <= 255 and (is_picture or self.mean >= 100)
        return self.low > -12 and self.mean < 20  # PET that is called CT has a long tail, so `high` tells nothing
