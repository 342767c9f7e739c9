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

Modes = str | Sequence[str]


def affine_of(image: Tensor) -> np.ndarray | None:
    """Return the affine of a `MetaTensor`, or None for a plain tensor."""
    return np.asarray(image.affine.cpu()) if isinstance(image, MetaTensor) else None


class TTATransform(Randomizable, InvertibleTransform):
    """Makes a MONAI transform of the `Augmentation` that a subclass also inherits from."""

    draw: Any
    #: The image's grid as the model sees it, which the sampler sets. Otherwise the image's affine describes it.
    grid: Grid | None = None
    _seed: int | None = None

    def randomize(self, data: Any = None) -> None:
        """Make the next draw."""
        self._seed = self.R.randint(2**31)

    def __call__(self, image: Tensor, randomize: bool = True, mode: str = "bilinear") -> MetaTensor:
        """Draw a view and return the image as it shows it.

        Args:
            image: ``(C, *spatial)``. The affine of a `MetaTensor` gives the spacing.
            randomize: False repeats the last draw, and before the first leaves the image as it is.
            mode: ``bilinear``, or ``nearest`` for labels.
        """
        if randomize:
            self.randomize()
        tracked = convert_to_tensor(image, track_meta=True)
        grid = self.grid or Grid.of(tracked, affine_of(tracked), mirror_axes=tuple(range(tracked.ndim - 1)))
        view = View(np.eye(tracked.ndim - 1))
        if self._seed is not None:
            view = self.draw(np.random.default_rng(self._seed), grid)
        result = MetaTensor(view.apply(tracked.as_tensor(), grid.spacing, mode)).copy_meta_from(tracked)
        self.push_transform(result, extra_info={"matrix": view.matrix, "mode": mode})
        return result

    def inverse(self, data: MetaTensor) -> MetaTensor:
        """Move ``data`` back by the last entry of its ``applied_operations``."""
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
        transform: the array form.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(self, keys: KeysCollection, transform: TTATransform, mode: Modes, allow_missing_keys: bool) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.mode = ensure_tuple_rep(mode, len(self.keys))
        self.transform = transform

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> "TTATransformd":
        super().set_random_state(seed, state)
        self.transform.set_random_state(seed, state)
        return self

    def randomize(self, data: Any = None) -> None:
        """Make the next draw."""
        self.transform.randomize()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        self.randomize()
        for key, mode in self.key_iterator(result, self.mode):
            result[key] = self.transform(result[key], randomize=False, mode=mode)
        return result

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = self.transform.inverse(result[key])
        return result


class TTAFlipd(TTATransformd):
    """The dictionary form of `TTAFlip`, which applies one draw to every key.

    Args:
        keys: the images to transform.
        axes: the spatial axes that may be mirrored; by default all.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(
        self,
        keys: KeysCollection,
        axes: Sequence[int] | None = None,
        *,
        mode: Modes = "bilinear",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, TTAFlip(axes), mode, allow_missing_keys)


class TTARotated(TTATransformd):
    """The dictionary form of `TTARotate`, which applies one draw to every key.

    Args:
        keys: the images to transform.
        degrees: the largest angle.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(
        self, keys: KeysCollection, degrees: float = 10.0, *, mode: Modes = "bilinear", allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, TTARotate(degrees), mode, allow_missing_keys)


class TTAScaled(TTATransformd):
    """The dictionary form of `TTAScale`, which applies one draw to every key.

    Args:
        keys: the images to transform.
        fraction: the largest change of size.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(
        self, keys: KeysCollection, fraction: float = 0.1, *, mode: Modes = "bilinear", allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, TTAScale(fraction), mode, allow_missing_keys)


class TTANoised(TTATransformd):
    """The dictionary form of `TTANoise`, which applies one draw to every key.

    Args:
        keys: the images to transform.
        std: the noise's standard deviation, as a share of each channel's own.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(
        self, keys: KeysCollection, std: float = 0.05, *, mode: Modes = "bilinear", allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, TTANoise(std), mode, allow_missing_keys)


class TTAGammad(TTATransformd):
    """The dictionary form of `TTAGamma`, which applies one draw to every key.

    Args:
        keys: the images to transform.
        strength: the power lies between ``1 / (1 + strength)`` and ``1 + strength``.
        mode: ``bilinear`` or ``nearest``, for all keys or for each.
        allow_missing_keys: skip keys that the data lacks.
    """

    def __init__(
        self,
        keys: KeysCollection,
        strength: float = 0.25,
        *,
        mode: Modes = "bilinear",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, TTAGamma(strength), mode, allow_missing_keys)
