"""A `Scan` from an image that the caller has already loaded."""

from typing import TYPE_CHECKING, Any, cast

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io import itk, mgh, nifti
from monai_unc.io.binary import channels_first, check_shape
from monai_unc.io.scan import LPS_TO_RAS, Geometry, Scan

if TYPE_CHECKING:  # MONAI takes seconds to import
    from monai.data import MetaTensor

_MOST_COLOURS = 4


def scan_from_image(image: object) -> Scan:
    """Convert a nibabel, SimpleITK or MONAI image to the scan that reading its file would give.

    The voxels are copied. `fit_scan` checks the result against a model.
    """
    if isinstance(image, nib.Nifti1Pair | nib.MGHImage):
        return _from_nibabel(image)
    if isinstance(image, sitk.Image):
        grid = itk.image_geometry(image)
        return Scan(itk.image_voxels(image, grid), grid)
    if isinstance(image, torch.Tensor) and hasattr(image, "affine"):
        return _from_monai(cast("MetaTensor", image))
    raise UncertaintyError(
        f"The image is of type {type(image).__name__}, which has no known orientation; "
        "pass a nibabel NIfTI or MGH image, a SimpleITK image or a MONAI MetaTensor."
    )


def _from_nibabel(image: Any) -> Scan:
    check_shape(image.shape)
    header = type(image)(image.dataobj, image.affine, image.header).header  # with the affine, as saving would set it
    is_mgh = isinstance(image, nib.MGHImage)
    grid, notes = (mgh.header_geometry(header), []) if is_mgh else nifti.header_geometry(header)
    return Scan(channels_first(image.dataobj).copy("K"), grid, notes)


def _from_monai(image: "MetaTensor") -> Scan:
    if image.pending_operations:
        raise UncertaintyError("The MetaTensor has lazy transforms pending; apply them first, with ApplyPending.")
    if image.is_complex():
        raise UncertaintyError("The MetaTensor's voxels are not real numbers; pass their magnitude.")
    voxels = _with_channel_axis(image).detach().to("cpu", torch.float32, copy=True).numpy()
    shape = voxels.shape[1:]
    stated_affine = image.affine.cpu().numpy()
    if len(shape) not in (2, 3) or stated_affine.ndim != 2:
        raise UncertaintyError(f"The MetaTensor is {dimensions(image.shape)}; pass one 2D or 3D image, not a batch.")
    voxels = voxels.reshape(-1, *(*shape, 1)[:3])
    if len(shape) == 2 and "mode" in image.meta:  # from MONAI's PILReader
        return Scan(voxels, Geometry.without_spacing(shape, (1, 1), is_picture=True))
    affine = np.eye(4)
    size = len(stated_affine) - 1
    affine[:size, [*range(size), 3]] = stated_affine[:size]
    affine[:3] *= nifti.MM_PER_UNIT.get(int(image.meta.get("xyzt_units", 0)) % 8, 1.0)  # MONAI ignores the unit
    if image.meta.get("space") == "LPS":
        affine = LPS_TO_RAS @ affine
    return Scan(voxels, Geometry.from_affine(shape, affine))


def _with_channel_axis(image: "MetaTensor") -> torch.Tensor:
    """Return the voxels with a channel axis first.

    A MetaTensor does not say whether `EnsureChannelFirst` has run, so this goes by the shape that it was loaded with.
    """
    voxels = image.as_tensor()
    loaded_shape = tuple(int(size) for size in np.ravel(image.meta.get("spatial_shape", ())))
    if image.meta.get("original_channel_dim") == -1 and voxels.shape[:-1] == loaded_shape != voxels.shape[1:]:
        return voxels.movedim(-1, 0)
    if voxels.ndim == 3 and voxels.shape != loaded_shape:
        is_2d = len(loaded_shape) == 2 or image.affine.shape[-1] == 3 or len(voxels) <= _MOST_COLOURS
        return voxels if is_2d else voxels[None]
    return voxels[None] if voxels.ndim <= 3 else voxels
