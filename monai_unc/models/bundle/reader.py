"""Arranging a scan from our reader as the bundle's own ``LoadImaged`` would have given it.

`check_unmoved` catches a converter or a transform that flips or swaps axes without recording it.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from monai import transforms
from monai.data import ITKReader, NibabelReader, NrrdReader, PILReader
from monai.transforms.io.array import SUPPORTED_READERS
from monai.utils import get_equivalent_dtype
from PIL import Image

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.io.scan import LPS_TO_RAS, Scan
from monai_unc.metrics.boxes import opposite, reoriented

_NIBABEL_ENDINGS = (".nii", ".nii.gz", ".hdr", ".mgz")
_NRRD_ENDINGS = (".nrrd", ".nhdr")


def check_unmoved(name: str, before: np.ndarray, after: np.ndarray, dims: int) -> None:
    """Refuse a result that resembles a flipped or transposed input more than the input as it was."""
    shape = after.shape[-dims:]
    old = before.reshape(-1, *shape)[0]
    channels = after.reshape(-1, *shape)
    if any(np.array_equal(old, channel) for channel in channels):
        return
    new = channels[0]
    voxels = tuple(np.random.default_rng(0).integers(shape, size=(4096, dims)).T)
    correlations = []
    for order in itertools.permutations(range(dims)):
        for steps in itertools.product((1, -1), repeat=dims):
            moved = old.transpose(order)[tuple(slice(None, None, step) for step in steps)]
            if moved.shape == new.shape:
                with np.errstate(invalid="ignore", divide="ignore"):
                    correlations.append(abs(np.corrcoef(moved[voxels], new[voxels])[0, 1]))
    if max(correlations) > correlations[0] + 0.01:
        raise UncertaintyError(
            f"The bundle's {name} flips or swaps axes without recording it, so maps could not be "
            "laid over the scan; use Flipd, Orientationd or Transposed there."
        )


@dataclass(frozen=True, eq=False)
class ArrayLayout:
    """How the array that a bundle's reader gives lies in relation to the scan.

    Attributes:
        axes: for each spatial axis of the scan, its place in the reader's array and its direction, as in nibabel.
        affine: what the reader says of that array, which need not be true.
        from_scan: from the scan's voxel indices to the array's.
        lps: the affine is in ITK's world axes.
        reversed: the axes are reversed, and the affine does not show it.
    """

    axes: np.ndarray
    affine: np.ndarray
    from_scan: np.ndarray
    lps: bool
    reversed: bool

    def restore(self, voxels: np.ndarray) -> np.ndarray:
        """Bring an array whose last axes are the reader's back into the scan's axis order."""
        return reoriented(voxels, opposite(self.axes))


class Reader:
    """A stand-in for a ``LoadImaged`` that follows its options. Those that cannot be followed are refused."""

    def __init__(self, step: transforms.LoadImaged) -> None:
        loader = step._loader
        custom = [reader for reader in loader.readers if type(reader) not in SUPPORTED_READERS.values()]
        if custom or type(step).__call__ is not transforms.LoadImaged.__call__:
            raise UncertaintyError(
                f"The bundle reads scans with its own {type([*custom, step][0]).__name__}, which cannot be followed; "
                "use LoadImaged with one of MONAI's readers, and move the rest into a transform."
            )
        self._readers = loader.readers[::-1]
        self._named = not loader.auto_select
        self._dtype = loader.dtype
        self.converter: Callable[..., Any] | None = getattr(self._for_picture(), "converter", None)

    def _for_picture(self, name: str = "") -> Any:
        """Return the MONAI reader that would read a picture with this file name."""
        if self._named:
            return next(reader for reader in self._readers if isinstance(reader, PILReader | ITKReader))
        pil = next(reader for reader in self._readers if isinstance(reader, PILReader))
        if name.endswith((".tif", ".tiff")) and pil.converter is None:  # MONAI leaves these to ITK
            return next((reader for reader in self._readers if isinstance(reader, ITKReader)), pil)
        return pil

    def _for_volume(self, name: str) -> Any:
        """Return the MONAI reader that would read a volume with this file name.

        A reader that the bundle names decides for every format, since the network expects its layout.
        """
        volume_readers = (NibabelReader, ITKReader, NrrdReader)
        native = NrrdReader if name.endswith(_NRRD_ENDINGS) else ITKReader
        nibabel = next(reader for reader in self._readers if isinstance(reader, NibabelReader))
        if self._named:
            return next(reader for reader in self._readers if isinstance(reader, volume_readers))
        if name.endswith(_NIBABEL_ENDINGS) or not name or nibabel.as_closest_canonical:
            return nibabel
        return next((reader for reader in self._readers if isinstance(reader, native)), nibabel)

    def check(self, dims: int) -> None:
        """Refuse, before any scan is read, the options that would be refused for every scan."""
        _check_options(self._for_volume(""), dims)

    def differences(self, steps: Sequence[Any], *, pictures: bool) -> dict[str, Any]:
        """Return the options that change what the network sees, for the model's record."""
        turns = [step.ornt_transform for step in steps if isinstance(step, transforms.Orientationd)]
        volumes = self._for_volume("")
        options = {
            "reverses_volumes": _reverses(volumes),
            "canonical": getattr(volumes, "as_closest_canonical", False) and not turns,
            "lps": _is_lps(volumes) and any(turn.labels or turn.as_closest_canonical for turn in turns),
            "reverses_pictures": pictures and _reverses(self._for_picture()),
            "converter": pictures and self._converter_effect(),
        }
        return {name: value for name, value in options.items() if value}

    def _converter_effect(self) -> str | None:
        """Hash what the ``converter`` makes of a grey ramp. None if a grey picture keeps its values."""
        if self.converter is None:
            return None
        ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
        result = np.atleast_3d(np.asarray(self.converter(Image.fromarray(ramp))))[..., :3]
        same = result.shape[:2] == ramp.shape and (result == ramp[..., None]).all()
        return None if same else hash_json(result.tolist())

    def __call__(
        self, scan: Scan, files: Sequence[Path], affine: np.ndarray, dims: int
    ) -> tuple[np.ndarray, ArrayLayout]:
        """Return the voxels ``(C, *spatial)`` as the reader would give them, and how they relate to the scan.

        The scan lies at ``affine``, and the transforms expect ``dims`` spatial axes.
        """
        geometry = scan.geometry
        name = files[0].name.lower() if files else ""
        voxels = scan.data.reshape(-1, *geometry.shape[:dims])
        if geometry.is_picture:
            reader = self._for_picture(name)
            affine = LPS_TO_RAS if isinstance(reader, ITKReader) else np.eye(4)
            if self.converter:
                voxels = np.concatenate([_convert(self.converter, part) for part in np.split(voxels, len(files) or 1)])
        else:
            reader = self._for_volume(name)
        _check_options(reader, dims)
        axes = nib.io_orientation(np.eye(4))
        if _reverses(reader):
            axes[:dims] = axes[:dims][::-1].copy()
        elif getattr(reader, "as_closest_canonical", False):
            axes = nib.io_orientation(affine)
            if dims == 2 and axes[2, 0] != 2:
                raise UncertaintyError("the bundle's `as_closest_canonical` takes only axial 2D images.")
        to_scan = nib.orientations.inv_ornt_aff(axes, geometry.shape)
        if not _reverses(reader):
            affine = affine @ to_scan
        if _is_lps(reader):
            affine = LPS_TO_RAS @ affine
        layout = ArrayLayout(axes[:dims], affine, np.linalg.inv(to_scan), _is_lps(reader), _reverses(reader))
        for dtype in (getattr(reader, "dtype", None), self._dtype):
            voxels = _cast(voxels, dtype)
        return np.ascontiguousarray(reoriented(voxels, layout.axes)), layout


def _reverses(reader: Any) -> bool:
    """Whether the reader reverses a scan's axis order. ``reverse_indexing`` means the opposite to PIL and to ITK."""
    if isinstance(reader, PILReader):
        return not reader.reverse_indexing
    return isinstance(reader, ITKReader) and bool(reader.reverse_indexing)


def _is_lps(reader: Any) -> bool:
    return not getattr(reader, "affine_lps_to_ras", True)


def _check_options(reader: Any, dims: int) -> None:
    """Refuse a reader's option that cannot be followed on a scan's own grid."""
    channel_dim = getattr(reader, "channel_dim", None)
    channels_first = _reverses(reader) or isinstance(reader, NrrdReader)
    valid_channel_dims = (-1, dims, 0) if channels_first else (-1, dims)
    refused = {
        "channel_dim": isinstance(channel_dim, int) and channel_dim not in valid_channel_dims,
        "pixel_type": "pixel_type" in reader.kwargs,
        "index_order": getattr(reader, "index_order", "F") != "F",
        "affine_lps_to_ras": isinstance(reader, NrrdReader) and _is_lps(reader),
    }
    if option := next((name for name, given in refused.items() if given), None):
        raise UncertaintyError(
            f"The `{option}` of the bundle's {type(reader).__name__} cannot be followed on a scan's own grid; "
            "remove it, and state its effect as a transform such as Transposed, Orientationd or CastToTyped."
        )


def _convert(converter: Callable[..., Any], pixels: np.ndarray) -> np.ndarray:
    """Pass ``(C, columns, rows)`` through a function from one PIL image to another."""
    stored = pixels.T.astype(np.uint8 if pixels.max() < 256 else np.uint16)
    picture = converter(Image.fromarray(stored[..., 0] if len(pixels) == 1 else stored))
    result = np.atleast_3d(np.asarray(picture, dtype=np.float32)).T
    if result.shape[1:] != pixels.shape[1:]:
        raise UncertaintyError(
            "The bundle's `converter` changes the picture's size, so maps could not be laid over it; use Resized."
        )
    check_unmoved("`converter`", pixels[:3].mean(axis=0)[None], result[:3].mean(axis=0)[None], 2)
    return result


def _cast(voxels: np.ndarray, dtype: Any) -> np.ndarray:
    if dtype is None:
        return voxels
    wanted = np.dtype(get_equivalent_dtype(dtype, np.ndarray))
    # Through int64, values out of range wrap around as they do from a file of whole numbers.
    return (voxels.astype(np.int64) if wanted.kind in "iu" else voxels).astype(wanted, copy=False)
