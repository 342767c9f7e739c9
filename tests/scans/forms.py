"""One scan, saved in the ways that scanners and tools really save it."""

import gzip
import zlib

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from monai_unc.io.write import write_volume
from tests.support import oblique_affine, smooth_noise

VOXELS = np.round(smooth_noise((9, 8, 7)) * 50 + 300)
AFFINE = oblique_affine([0.8, 1.0, 2.5])


def write_outputs(folder, scan):
    """The scan's first channel as ``map.nii.gz``, and in whichever other format its outputs take."""
    (folder / "map.nrrd").unlink(missing_ok=True)
    for ending in scan.geometry.output_endings:
        write_volume(folder / f"map{ending}", scan.data[0], scan.geometry)
    return folder / "map.nii.gz"


def nifti(path, voxels=VOXELS, qform=AFFINE, sform=AFFINE, kind=nib.Nifti1Image, endian="<", dtype=None, **fields):
    image = kind(voxels, None, kind.header_class(endianness=endian), dtype=dtype or voxels.dtype)
    image.header.set_qform(qform, code=int(qform is not None))
    image.header.set_sform(sform, code=2 * (sform is not None))
    for name, value in fields.items():
        image.header[name] = value
    nib.save(image, path)
    return path


def in_unit(path, mm, code):
    affine = np.diag([1 / mm] * 3 + [1]) @ AFFINE
    return nifti(path, qform=affine, sform=affine, xyzt_units=code)


def through_itk(path, compress=False):
    sitk.WriteImage(sitk.ReadImage(nifti(path.with_name("source.nii"))), path, compress)
    return path


def damaged(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


def data_damaged(path, change, compress=False):
    through_itk(path, compress)
    (data_file,) = (each for each in path.parent.glob(f"{path.stem}.*") if each != path)
    damaged(data_file, change) if change else data_file.unlink()
    return path


def mgh(path):
    nib.save(nib.MGHImage(VOXELS, AFFINE), path)
    return path


def negative_pixdim(path):
    return damaged(path, lambda old: old[:80] + np.float32(-0.8).tobytes() + old[84:])


def flip_bit(content):
    return content[:-60] + bytes([content[-60] ^ 1]) + content[-59:]


def claiming(path, side):
    header = nib.load(nifti(path)).header
    header["dim"][1:4], header["vox_offset"] = side, 352
    path.write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    return path


def cut(content):
    return content[: len(content) * 3 // 4]


#: File names, and how to save the scan under each so that it must be read as the clean one.
SAME = {
    "plain.nii": nifti,
    "UPPER.NII.GZ": nifti,
    "sub.01 v1.2 é.nii.gz": nifti,
    "pair.hdr": lambda path: nifti(path, kind=nib.Nifti1Pair),
    "two.nii.gz": lambda path: nifti(path, kind=nib.Nifti2Image),
    "qform.nii.gz": lambda path: nifti(path, sform=None),
    "stale_pixdim.nii.gz": lambda path: nifti(path, qform=None),
    "unset_thickness.nii": lambda path: nifti(path, qform=None, pixdim=[1, 0.8, 1, 0, 1, 1, 1, 1]),
    "negative_pixdim.nii": lambda path: negative_pixdim(nifti(path)),
    "zero_offset.nii": lambda path: damaged(nifti(path), lambda old: old[:108] + bytes(4) + old[112:]),
    "registered.nii.gz": lambda path: nifti(path, qform=oblique_affine([0.8, 1.0, 2.5], (0, 0, 0))),
    "scaled.nii.gz": lambda path: nifti(path, VOXELS.astype(float), dtype=np.int16),
    "big_endian.nii.gz": lambda path: nifti(path, endian=">"),
    "singleton.nii.gz": lambda path: nifti(path, VOXELS[..., None]),
    "metres.nii.gz": lambda path: in_unit(path, 1000, 1),
    "microns.nii.gz": lambda path: in_unit(path, 0.001, 3),
    "text.nii.gz": lambda path: nifti(path, descrip=b"SECRET", aux_file=b"SECRET", db_name=b"SECRET"),
    "itk.nrrd": lambda path: through_itk(path, True),
    "itk.mha": through_itk,
    "detached.mhd": through_itk,
    "detached_packed.mhd": lambda path: through_itk(path, True),
    "detached.nhdr": through_itk,
    "detached_packed.nhdr": lambda path: through_itk(path, True),
    "freesurfer.mgz": mgh,
    "freesurfer.mgh": mgh,
}

#: File names, how to save each, and the cause that its refusal must name.
REFUSED = {
    "no_codes.nii.gz": (lambda path: nifti(path, qform=None, sform=None), "no orientation"),
    "flip.nii.gz": (lambda path: nifti(path, qform=AFFINE @ np.diag([-1, 1, 1, 1])), "left and right"),
    "lps.nii.gz": (lambda path: nifti(path, qform=np.diag([-1, -1, 1, 1]) @ AFFINE), "left and right"),
    "scale.nii.gz": (lambda path: nifti(path, qform=AFFINE @ np.diag([2, 2, 2, 1])), "voxel size"),
    "flat_sform.nii.gz": (lambda path: nifti(path, qform=None, sform=np.diag([1, 1, 0, 1])), "zero or not a number"),
    "two_channels.nii.gz": (lambda path: nifti(path, np.stack([VOXELS] * 2, -1)), "2 channel"),
    "one_slice.nii.gz": (lambda path: nifti(path, VOXELS[..., :1]), "only one slice"),
    "zeros.nii.gz": (lambda path: nifti(path, VOXELS * 0), "constant"),
    "nan.nii.gz": (lambda path: nifti(path, VOXELS * np.nan), "only NaN"),
    "complex.nii.gz": (lambda path: nifti(path, VOXELS.astype(np.complex64)), "not real numbers"),
    "cut.nii.gz": (lambda path: damaged(nifti(path), cut), "truncated"),
    "cut.nii": (lambda path: damaged(nifti(path), cut), "truncated"),
    "cut.mha": (lambda path: damaged(through_itk(path), cut), "truncated"),
    "cut_packed.mha": (lambda path: damaged(through_itk(path, True), cut), "truncated"),
    "flipped.mha": (lambda path: damaged(through_itk(path, True), flip_bit), "corrupt"),
    "cut.nrrd": (lambda path: damaged(through_itk(path), cut), "truncated"),
    "cut_packed.nrrd": (lambda path: damaged(through_itk(path, True), cut), "truncated"),
    "flipped.nrrd": (lambda path: damaged(through_itk(path, True), flip_bit), "corrupt"),
    "flipped.nii.gz": (lambda path: damaged(nifti(path), lambda old: old[:-8] + bytes(4) + old[-4:]), "corrupt"),
    "empty.nii.gz": (lambda path: damaged(nifti(path), lambda _: b""), "cannot be read"),
    "huge.nii.gz": (lambda path: claiming(path, 30000), "claims 30000 x 30000 x 30000 voxels"),
    "huge.mha": (
        lambda path: damaged(through_itk(path), lambda old: old.replace(b"= 9 8 7", b"= 30000 30000 30000")),
        "limit",
    ),
    "cut.mhd": (lambda path: data_damaged(path, cut), "truncated"),
    "cut.nhdr": (lambda path: data_damaged(path, cut), "truncated"),
    "cut_packed.mhd": (lambda path: data_damaged(path, cut, True), "truncated"),
    "flipped.nhdr": (lambda path: data_damaged(path, flip_bit, True), "corrupt"),
    "short.mhd": (lambda path: data_damaged(path, lambda _: zlib.compress(bytes(99)), True), "truncated"),
    "alone.mhd": (lambda path: data_damaged(path, None), "alone.raw does not exist"),
    "cut.mgz": (lambda path: damaged(mgh(path), cut), "truncated"),
    "cut.mgh": (lambda path: damaged(mgh(path), cut), "truncated"),
    "no_ras.mgh": (lambda path: damaged(mgh(path), lambda old: old[:28] + bytes(2) + old[30:]), "no orientation"),
    "mirrored.nii": (lambda path: negative_pixdim(nifti(path, sform=None)), "negative"),
    "pixdim.nii": (lambda path: nifti(path, qform=None, pixdim=[1, 2, 2, 2, 1, 1, 1, 1]), "voxel size"),
    "._companion.nii.gz": (nifti, "macOS companion"),
}
