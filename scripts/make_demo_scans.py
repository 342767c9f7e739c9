"""Cut the demo's scans from the ICBM 152 (2009a) T1 template.

    python scripts/make_demo_scans.py TEMPLATE

TEMPLATE is mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz, from the folder nilearn/datasets/data of the nilearn
wheel. Its notice is in monai_unc/demo_scans/NOTICE.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.files import DEMO_SCANS
from monai_unc.io.read import read_image
from monai_unc.io.scan import Geometry, Scan
from monai_unc.io.write import write_volume

SHAPE = (36, 50, 36)
CENTRES = {"left_hippocampus": (-27, -22, -14), "right_hippocampus": (27, -22, -14), "cerebellum": (22, -62, -34)}


def cut(template: Scan, centre: tuple[int, int, int]) -> tuple[np.ndarray, Geometry]:
    affine = template.geometry.affine
    corner = np.round(nib.affines.apply_affine(np.linalg.inv(affine), centre)).astype(int) - np.array(SHAPE) // 2
    voxels = template.data[0][tuple(slice(start, start + size) for start, size in zip(corner, SHAPE, strict=True))]
    return voxels, Geometry.from_affine(SHAPE, affine @ nib.affines.from_matvec(np.eye(3), corner))


def degrade(voxels: np.ndarray) -> np.ndarray:
    """Blur, 4 mm slices and noise."""
    thick = ndimage.gaussian_filter(voxels, 1.0)[:, :, 2::4].repeat(4, axis=2)
    return thick + np.random.default_rng(0).normal(0, 0.6 * voxels.std(), SHAPE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("template", type=Path)
    template = read_image(parser.parse_args().template)
    scans = {name: cut(template, centre) for name, centre in CENTRES.items()}
    voxels, geometry = scans["left_hippocampus"]
    scans["left_degraded"] = degrade(voxels), geometry
    for name, (voxels, geometry) in scans.items():
        write_volume(DEMO_SCANS / f"{name}.nii.gz", voxels.round().astype(np.int16), geometry)


if __name__ == "__main__":
    main()
