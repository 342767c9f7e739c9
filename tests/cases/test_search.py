"""Everything under a folder of scans is a case, or left out with a reason."""

import numpy as np
import pytest
from PIL import Image

from monai_unc import UncertaintyError, find_cases
from monai_unc.io.read import is_mask
from tests.models.hosts import QUICK, host
from tests.support import SHARED, as_written_by_0_2_0, needs_shared, save, smooth_noise

SCAN = smooth_noise((24, 24, 16))
MASK = np.uint8(SCAN > 0.5) + (SCAN > 1)


def account(root):
    cases = find_cases(root)
    return [case.name for case in cases], {each.source.removeprefix(f"{root}/"): each.reason for each in cases.left_out}


def test_masks_and_derivatives_are_no_cases_whatever_their_names(tmp_path):
    save(tmp_path / "sub-01" / "anat" / "sub-01_T1w.nii.gz", SCAN)
    save(tmp_path / "derivatives" / "manual" / "sub-01_T1w.nii.gz", SCAN)
    save(tmp_path / "with_face_mask.nii.gz", np.int16(500 + 100 * SCAN))
    masks = {"a_seg.nii.gz": MASK, "liver.nii": np.float64(MASK), "b-label.nii.gz": 0 * MASK}
    masks |= {"atlas.nii.gz": np.uint8(np.indices((80, 8, 8)).T @ [0.1, 10, 0]).T, "c_probseg.nii.gz": SCAN.clip(0, 1)}
    for name, voxels in masks.items():
        save(tmp_path / name, voxels)
    Image.fromarray(MASK[..., 0] * 100).convert("RGB").save(tmp_path / "outline.png")
    assert account(tmp_path) == (
        ["with_face_mask", "sub-01_T1w"],
        {"derivatives": "BIDS derivatives", **dict.fromkeys([*masks, "outline.png"], "masks")},
    )
    assert [case.name for case in find_cases(tmp_path / "a_seg.nii.gz")] == ["a_seg"]


def test_what_is_no_image_is_named(tmp_path):
    save(tmp_path / "a.hdr", SCAN)
    for name in ("notes.txt", "1.dcm", ".DS_Store", "orphan.img"):
        (tmp_path / name).write_text("x")
    (tmp_path / "more").symlink_to(tmp_path / "unmounted")
    (tmp_path / "b.nii.gz").symlink_to(tmp_path / "unmounted.nii.gz")
    names, left_out = account(tmp_path)
    assert names == ["a", "b"]  # b then fails by name
    assert set(left_out) == {"notes.txt", "1.dcm", ".DS_Store", "orphan.img", "more"}
    assert ("DICOM" in left_out["1.dcm"], left_out["more"]) == (True, "links that lead nowhere")
    for path in tmp_path.glob("[ab].*"):
        path.unlink()
    with pytest.raises(UncertaintyError, match=r"no scans in .*; left out were .*DICOM"):
        find_cases(tmp_path)


@pytest.mark.parametrize("old", [False, True], ids=["now", "0.2.0"])
def test_only_our_own_files_are_skipped_in_the_folder_of_a_run(cli, tmp_path, old):
    site = tmp_path / "j" / "site"
    scans = [save(site / name, SCAN) for name in ("a.nii.gz", "b.nii.gz", "a/later.nii.gz")]
    cli("run", host(tmp_path / "host"), scans[0], "-o", site, *QUICK, "--maps", "entropy")
    if old:
        as_written_by_0_2_0(site)
    assert account(site.parent) == (["a", "b", "later"], {"site": "results of monai-unc"})
    assert [case.name for case in find_cases(site.parent, site)] == ["a", "b", "later"]
    assert [case.name for case in find_cases(site / "a")] == ["later"]


@needs_shared
def test_no_real_scan_is_taken_for_a_mask_and_every_real_mask_is(tmp_path):
    for folder in ("msd_hippocampus", "msd_prostate", "msd_liver_slices", "isic2017", "totalseg_examples"):
        paths = sorted(path for path in (SHARED / folder).rglob("*") if path.suffix in (".gz", ".png", ".jpg"))
        for path in paths[:: max(len(paths) // 40, 1)]:
            labels = any(word in str(path.relative_to(SHARED / folder)) for word in ("label", "mask"))
            plain = tmp_path / f"{folder}_{paths.index(path)}{''.join(path.suffixes)}"
            plain.symlink_to(path)
            assert is_mask(plain) == labels, path
