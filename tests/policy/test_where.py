"""The calibrated error map and the regions show where a mask is wrong."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_unc import load
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.metrics.interpolation import regrid
from monai_unc.metrics.shapes import measure_mask
from monai_unc.quality.error_map import ClassErrors, ClassInputs, MaskOnScan, with_policy
from monai_unc.quality.evaluation.metrics import average_precision
from monai_unc.quality.evidence import VOXEL_INPUTS, ErrorModel
from monai_unc.quality.locate import MOST_REGIONS, find_regions
from monai_unc.quality.prior import shape_prior
from tests.cohorts import RECIPE, write_cohort
from tests.support import assert_overlays, dice, oblique_affine, record, smooth_noise, volume

pytestmark = pytest.mark.pictures

SHAPE = (40, 36, 30)


def ball(centre, radius, shape=SHAPE):
    return radius > np.linalg.norm(np.indices(shape).T - centre, axis=-1).T


def without_an_end(voxels):
    return np.where(np.indices(voxels.shape)[0] < 10, voxels, voxels - (voxels > 0.5))


def on_scan(mask, affine=None, classes=None):
    masks = ClassMasks(np.uint8(mask), classes or {"organ": [1]})
    return MaskOnScan(masks, np.eye(4) if affine is None else affine, (slice(0, 1),) * 3, np.zeros((1, 1, 1)))


def regions_of(mask, chance):
    errors = ClassErrors("organ", np.flatnonzero(chance), np.float32(chance[chance > 0]), mask.sum())
    return find_regions(on_scan(mask), [errors], [])


@pytest.fixture(scope="module")
def policies(cli, cohort, labelled_policy, unlabelled_policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    shutil.copy(labelled_policy, folder / "labels.json")
    shutil.copy(unlabelled_policy, folder / "no_labels.json")
    cli("calibrate", cohort / "out", "--scores", "fiu_od", "-o", folder / "plain.json")
    return folder


@pytest.mark.parametrize("kind", ["labels", "no_labels"])
def test_a_missed_part_lights_up_where_the_samples_stay_dark(cohort, policies, tmp_path, kind):
    model = load(cohort / "model", policy=policies / f"{kind}.json")
    result = model(write_cohort(tmp_path, [103], without_an_end) / "case103.nii.gz")
    true = nib.load(tmp_path / "labels" / "case103.nii.gz").get_fdata() > 0
    wrong, missed = true != result.mask, true & (result.mask == 0) & ball((10, 10, 8), 4, true.shape)
    calibrated, sampled = (result.maps[name] for name in ("calibrated_error", "error_probability"))
    assert calibrated[missed].mean() > 2 * sampled[missed].mean()
    ours, theirs = (average_precision(each.ravel(), wrong.ravel()) for each in (calibrated, sampled))
    assert ours > 2 * theirs
    first = result.regions[0]
    assert (first["kind"], first["class"], first["centre_voxel"][0] >= 10) == ("missing", "class_1", True)
    assert ball((10, 10, 8), 4.6, true.shape)[*first["centre_voxel"]]
    ordinary = model(write_cohort(tmp_path, [103]) / "case103.nii.gz")
    assert (ordinary.maps["calibrated_error"] - ordinary.maps["error_probability"])[missed].mean() < 0.02
    assert ordinary.maps["calibrated_error"].min() >= 0 and calibrated.max() <= 1


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_a_later_policy_gives_the_same_map_and_regions_and_leaves_the_other_files(
    cli, cohort, policies, tmp_path, ending
):
    scan = write_cohort(tmp_path, [100], without_an_end, oblique_affine([1, 1, 1])) / "case100.nii.gz"
    if ending == ".nrrd":
        image, scan = sitk.ReadImage(scan), tmp_path / "case100.nrrd"
        image.SetOrigin((100.123456789, -200.987654321, 333.3333333))
        sitk.WriteImage(image, scan)
    first, later, policy = tmp_path / "first", tmp_path / "later", policies / "labels.json"
    cli("run", cohort / "model", scan, "-o", first, "--policy", policy)
    cli("run", cohort / "model", scan, "-o", later, *RECIPE)
    papers = {path: path.read_bytes() for path in later.glob("*/*.nii.gz")}
    assert len(papers) == 3
    cli("report", later, "--policy", policy)
    assert {path: path.read_bytes() for path in papers} == papers
    assert {path.name for path in first.glob("*/*")} == {path.name for path in later.glob("*/*")}
    np.testing.assert_allclose(*(volume(out, "case100", "calibrated_error") for out in (first, later)), atol=1e-3)
    written = later / "case100" / "case100_calibrated_error.nii.gz"
    assert_overlays(written, scan)
    regions = record(later, "case100")["regions"]
    assert [each["centre_voxel"] for each in regions] == [
        each["centre_voxel"] for each in record(first, "case100")["regions"]
    ]
    in_itk = sitk.ReadImage(scan).TransformIndexToPhysicalPoint(regions[0]["centre_voxel"])
    np.testing.assert_allclose(np.multiply(regions[0]["centre_mm"], [-1, -1, 1]), in_itk, atol=0.01)
    assert regions[0]["volume_ml"] == pytest.approx(regions[0]["voxels"] / 1000, rel=1e-3)
    previews = [np.asarray(Image.open(out / "case100" / "case100_preview.png")) for out in (first, later)]
    assert previews[0].shape == previews[1].shape and np.mean(previews[0] != previews[1]) < 0.01
    assert (previews[0] == (0xFF, 0x7A, 0xD9)).all(axis=-1).sum() > 500  # the region's box

    whole = written.read_bytes()
    written.unlink()
    cli("run", cohort / "model", scan, "-o", later, "--resume", "--policy", policy)
    assert written.read_bytes() == whole
    cli("report", later, "--policy", policies / "plain.json")
    np.testing.assert_allclose(
        *(volume(later, "case100", name) for name in ("calibrated_error", "error_probability")), atol=1e-3
    )


def test_a_users_file_in_the_maps_place_stays(cli, cohort, policies, tmp_path):
    out = shutil.copytree(cohort / "out", tmp_path / "out")
    (mine := out / "case019" / "case019_calibrated_error.nii.gz").write_text("mine")
    assert "belongs to no run of ours" in cli("report", out, "--policy", policies / "labels.json", code=2)
    assert (mine.read_text(), record(out, "case000")["review"]) == ("mine", None)


def two_organs(seed, first=True):
    rng = np.random.default_rng(seed)
    body, bump, neighbour = rng.uniform(-5, 5, 3) + np.array([(13, 18, 15), (13, 24, 19), (27, 18, 15)])
    return np.uint8((ball(body, rng.uniform(6, 7)) | ball(bump, 3.5)) * first + 2 * ball(neighbour, 5))


def measured(mask, affine=None):
    return measure_mask(mask, {"a": [1], "b": [2]}, np.eye(4) if affine is None else affine, 0.001, 24)


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_the_prior_finds_an_absent_class_beside_its_neighbour_in_any_axis_order(order, signs):
    others = [measured(two_organs(seed)) for seed in range(8)]
    turned = [
        nib.Nifti1Image(two_organs(50, first), np.eye(4)).as_reoriented(np.c_[order, signs]) for first in (True, False)
    ]
    true, mask = (np.asarray(each.dataobj) for each in turned)
    upright = nib.affines.from_matvec(turned[0].affine[:3, :3])
    prior = shape_prior("a", measured(mask, upright), others)
    to_prior = np.linalg.inv(prior.to_mm) @ on_scan(mask, upright).to_mm
    chance = regrid(torch.tensor(prior.on_mask).float(), to_prior, mask.shape).numpy()
    assert dice(chance > 0.5, true == 1) > 0.85


@pytest.mark.parametrize(
    ("unusual", "expected"),
    [({}, 0.4 * 0.9 + 0.6 * 0.2), ({"misfit": 9}, 1 / (1 + 9**-0.8)), ({"class_doubt": 9}, 1 / (1 + 9**-0.8))],
)
def test_the_samples_count_in_an_ordinary_mask_and_an_unusual_one_is_judged_with_caution(unusual, expected):
    always_nine_in_ten = ErrorModel(hidden=[[0]] * (len(VOXEL_INPUTS) + 1), output=[0, np.log(9)])
    inputs = ClassInputs((slice(0, 1),) * 3, np.array([0]), dict.fromkeys(VOXEL_INPUTS, 0.0) | unusual, 1)
    sampled = ClassErrors("organ", np.array([0, 5]), np.float32([0.2, 0.3]), 1)
    assert with_policy(sampled, inputs, always_nine_in_ten, (2, 2, 2)).chance == pytest.approx(
        [expected, 0.3], abs=1e-5
    )


def test_labels_bring_a_typical_map_to_the_true_rate_of_errors(cli, cohort, policies, tmp_path):
    out = shutil.copytree(cohort / "out", tmp_path / "out")
    cli("report", out, "--policy", policies / "labels.json")
    cases = [f"case{number:03}" for number in range(20)]
    true = np.array([nib.load(cohort / "labels" / f"{case}.nii.gz").get_fdata() > 0 for case in cases])
    wrong = np.median(np.sum(true != [volume(out, case, "seg") > 0 for case in cases], axis=(1, 2, 3)))
    maps = ("calibrated_error", "error_probability")
    ours, theirs = (np.median([volume(out, case, name).sum() for case in cases]) for name in maps)
    assert ours == pytest.approx(wrong, rel=0.2) and theirs > 2 * wrong


def test_lesions_and_vessels_have_no_prior():
    lesions = [np.uint8(ball((20, 18, 15), radius)) for radius in np.geomspace(2, 14, 9)]
    vessels = [np.uint8(np.abs(smooth_noise(SHAPE, seed)) < 0.15) for seed in range(9)]
    round_lesions = [np.uint8(ball((20, 18, 15), radius)) for radius in (8, 4, 5, 7.5, 8, 8, 8, 8.5, 12, 13)]
    for first, *others in (lesions, round_lesions, vessels):
        assert shape_prior("a", measured(first), list(map(measured, others))) is None


def test_regions_tell_a_missing_part_a_spurious_piece_and_a_border_apart():
    organ, piece = ball((20, 18, 15), 10), ball((4, 4, 4), 2.5)
    part, rim = ball((31, 18, 15), 5) & ~organ, organ & ~ball((20, 18, 15), 9) & ball((10, 18, 15), 4)
    found = regions_of(organ | piece, 0.8 * part + 0.5 * piece + 0.4 * rim + 0.02 * organ)
    assert [each.kind for each in found[:3]] == ["missing", "spurious", "border"]
    for region, expected in zip(found, (part, piece, rim), strict=False):
        assert dice(np.isin(np.arange(organ.size), region.voxels), expected.ravel()) > 0.9
    assert regions_of(organ, 0.02 * organ) == []


@given(st.integers(0, 999), st.sampled_from([(20, 18, 12), (40, 30, 1)]), st.floats(-1, 2))
def test_regions_are_few_apart_in_doubt_and_together_smaller_than_the_structure(seed, shape, level):
    mask, chance = smooth_noise(shape, seed) > level, (smooth_noise(shape, seed + 1) / 2).clip(0, 1)
    found = regions_of(mask, chance)
    assert 0 < len(found) <= MOST_REGIONS
    assert all(each.centre in each.voxels and chance.ravel()[each.voxels].min() >= 0.1 for each in found)
    assert [each.importance for each in found] == sorted((each.importance for each in found), reverse=True)
    assert sum(len(each.voxels) for each in found[:3]) <= max(mask.sum(), 3) or not mask.any()
    for each in found:
        assert each.kind == "border" or set(mask.ravel()[each.voxels]) == {each.kind == "spurious"}
