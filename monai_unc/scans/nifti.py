"""Reading NIfTI-1, NIfTI-2 and their ``.hdr``/``.img`` pairs."""

from pathlib import Path

import nibabel as nib

from monai_unc.errors import UncertaintyError
from monai_unc.scans.compressed import first_bytes, is_gzip, open_unpacked
from monai_unc.scans.nifti_geometry import header_geometry
from monai_unc.scans.scan import Geometry, Scan
from monai_unc.scans.voxel_block import VoxelBlock


def recognises(start: bytes) -> bool:
    return _magic(start) is not None


def data_files(path: Path) -> list[Path]:
    if path.suffix.lower() != ".hdr":
        return []
    names = [path.with_suffix(each.upper() if path.suffix.isupper() else each) for each in (".img", ".img.gz")]
    if found := list(filter(Path.is_file, names)):
        return found[:1]
    return [] if _magic(first_bytes(path)) in (b"n+1", b"n+2") else names[:1]


def geometry(path: Path) -> Geometry:
    return header_geometry(_open(path).header)[0]


def read(path: Path) -> Scan:
    block = _open(path)
    grid, notes = header_geometry(block.header)
    return Scan(block.read(), grid, notes)


def _magic(start: bytes) -> bytes | None:
    found = (start[344:348], start[4:8])
    return next((magic for magic in (b"n+1", b"ni1", b"n+2", b"ni2") if magic + b"\0" in found), None)


def _open(path: Path) -> VoxelBlock:
    """Not ``nibabel.load``, which goes by the ending and fails on a rounded quaternion."""
    with open_unpacked(path, is_gzip(path)) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    magic = _magic(start)
    if magic is None:
        if nib.AnalyzeHeader.may_contain_header(start):
            raise UncertaintyError("the file is in the old Analyze format, which records no orientation.")
        raise UncertaintyError("the file cannot be read, as it is damaged or not an image; export the scan again.")
    kind = nib.Nifti2Header if magic.endswith(b"2") else nib.Nifti1Header
    header = kind(start[: kind.sizeof_hdr])
    signed = kind(start[: kind.sizeof_hdr], check=False)["pixdim"][1:4]
    header["pixdim"][1:4][signed < 0] *= -1  # nibabel drops the sign, but ITK mirrors by it, so outputs need it
    if pair := data_files(path):
        return VoxelBlock(header, pair[0], pair[0].suffix.lower() == ".gz")
    header.set_data_offset(header.get_data_offset() or kind.single_vox_offset)
    return VoxelBlock(header, path, is_gzip(path))
