"""Test-time augmentation as MONAI transforms, for 2D and 3D images ``(C, *spatial)``, in array and dictionary forms.

``inverse`` takes a prediction that carries the image's ``applied_operations`` back to where the anatomy was; it leaves
values alone.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform, Randomizable
from monai.utils import TraceKeys, convert_to_tensor, ensure_tuple_rep
from torch import Tensor

from monai_unc.transforms.views import Flip, Gamma, Grid, Noise, Rotate, Scale, View


def affine_of(image: Tensor) -> np.ndarray | None:
    """Return the affine of a `MetaTensor`, or None for a plain tensor."""
    return np.asarray(image.affine.cpu()) if isinstance(image, MetaTensor) else None


class TTATransform(Randomizable, InvertibleTransform):
    """Makes a MONAI transform of the `Augmentation` that a subclass also inherits from."""

    draw: Any

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        self.set_random_state(state=np.random.RandomState())

    def randomize(self, data: Any = None) -> None:
        self._seed = self.R.randint(2**31)

    def __call__(self, image: Tensor, randomize: bool = True, mode: str = "bilinear") -> MetaTensor:
        """Draw a view and return the image as it shows it.

        ``randomize=False`` repeats the last draw. ``mode`` is ``bilinear``, or ``nearest`` for labels.
        """
        if randomize:
            self.randomize()
        tracked = convert_to_tensor(image, track_meta=True)
        grid = Grid.of(tracked, affine_of(tracked), mirror_axes=tuple(range(tracked.ndim - 1)))
        view = self.draw(np.random.default_rng(self._seed), grid)
        result = MetaTensor(view.apply(tracked.as_tensor(), grid.spacing, mode)).copy_meta_from(tracked)
        self.push_transform(result, extra_info={"matrix": view.matrix, "mode": mode})
        return result

    def inverse(self, data: MetaTensor) -> MetaTensor:
        tracked = MetaTensor(data.as_tensor()).copy_meta_from(data)
        drawn = self.pop_transform(tracked)[TraceKeys.EXTRA_INFO]
        view = View(np.asarray(drawn["matrix"]))
        restored = view.undo(tracked.as_tensor(), Grid.of(tracked, affine_of(tracked)).spacing, drawn["mode"])
        return MetaTensor(restored).copy_meta_from(tracked)


class TTAFlip(TTATransform, Flip):
    __doc__ = Flip.__doc__


class TTARotate(TTATransform, Rotate):
    __doc__ = Rotate.__doc__


class TTAScale(TTATransform, Scale):
    __doc__ = Scale.__doc__


class TTANoise(TTATransform, Noise):
    __doc__ = Noise.__doc__


class TTAGamma(TTATransform, Gamma):
    __doc__ = Gamma.__doc__


class TTATransformd(Randomizable, MapTransform, InvertibleTransform):
    """The dictionary form of a `TTATransform`, which applies one draw to every key.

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
