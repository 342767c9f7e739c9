"""The dictionary forms of the TTA transforms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import InvertibleTransform, MapTransform, Randomizable
from monai.utils import ensure_tuple_rep

from monai_unc.sampling.tta import TTAFlip, TTAGamma, TTANoise, TTARotate, TTAScale, TTATransform


class TTATransformd(Randomizable, MapTransform, InvertibleTransform):
    """Applies one draw to every key.

    Args:
        keys: the images to transform.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        settings: the array form's arguments.
    """

    array_form: type[TTATransform]

    def __init__(
        self,
        keys: KeysCollection,
        *,
        mode: str | Sequence[str] = "bilinear",
        allow_missing_keys: bool = False,
        **settings: Any,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.mode = ensure_tuple_rep(mode, len(self.keys))
        self.transform = self.array_form(**settings)

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> "TTATransformd":
        self.transform.set_random_state(seed, state)
        return self

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        self.transform.randomize()
        for key, mode in self.key_iterator(result, self.mode):
            result[key] = self.transform(result[key], randomize=False, mode=mode)
        return result

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = self.transform.inverse(result[key])
        return result


class TTAFlipd(TTATransformd):
    array_form = TTAFlip


class TTARotated(TTATransformd):
    array_form = TTARotate


class TTAScaled(TTATransformd):
    array_form = TTAScale


class TTANoised(TTATransformd):
    array_form = TTANoise


class TTAGammad(TTATransformd):
    array_form = TTAGamma
