"""``run --masks`` and ``mask=``: the model as the second reader of masks from elsewhere."""

import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from monai_unc import UncertaintyError, load
from monai_unc.files import DEMO_SCANS
from monai_unc.quality import judge
from monai_unc.records.results import CaseRecord
from tests.cohorts import RECIPE, write_cohort
from tests.dicom_series import write_series
from tests.models.nnunet_folders import v2_folder, write_case
from tests.review.readers import released
from tests.support import record, save, table, volume

SPOILT = {"case000": lambda mask: np.roll(mask, 5, axis=0), "case001": lambda mask: mask * (np.arange(16) < 7)}


def labels_of(cohort, case):
    return np.asanyarray(nib.load(cohort / "labels" / f"{case}.nii.gz").dataobj)


@pytest.fixture(scope="module")
def checked(cli, cohort, tmp_path_factory):
    """The cohort's labels as the given ``masks``, two of them spoilt, and the run ``out`` that checks them."""
    root = tmp_path_factory.mktemp("given")
    shutil.copytree(cohort / "labels", root / "masks")
    for case, spoil in SPOILT.items():
        save(root / "masks" / f"{case}.nii.gz", np.uint8(spoil(labels_of(cohort, case))))
    cli("run", cohort / "model", cohort / "images", "-o", root / "out", "--masks", root / "masks", *RECIPE)
    return root


def test_the_given_mask_is_the_cases_and_a_spoilt_one_is_flagged_where_it_is_wrong(cohort, checked):
    out, rows = checked / "out", table(checked / "out")
    assert {case for case, row in rows.items() if row["review"] == "true"} == set(SPOILT)
    assert {row["mask"] for row in rows.values()} == {"given"} and "disagree" in rows["case000"]["reasons"]
    whole, found = labels_of(cohort, "case001"), record(out, "case001")
    assert np.array_equal(volume(out, "case001", "seg"), given := SPOILT["case001"](whole))
    assert (found["given_mask"], found["regions"][0]["kind"]) == (str(checked / "masks" / "case001.nii.gz"), "missing")
    assert found["slices"][0]["index"] >= 7 and next(iter(found["classes"].values()))["voxels"] == given.sum()
    error = volume(out, "case001", "error_probability")
    assert error[whole > given].mean() > 0.8 and error[given > 0].mean() < 0.2
    assert np.array_equal(volume(out, "case001", "uncertainty"), volume(cohort / "out", "case001", "uncertainty"))
    assert "came from elsewhere" in (out / "report.html").read_text()


def test_the_soft_dice_is_that_of_the_given_mask_in_every_form_that_it_can_take(cohort):
    model, scan = load(cohort / "model", samples=2, dropout="none", tta="flip", mirror_axes=[0]), "case001.nii.gz"
    given = np.uint8(SPOILT["case001"](labels_of(cohort, "case001")))
    mirrored = nib.Nifti1Image(given[::-1], nib.affines.from_matvec(np.diag([-1, 1, 1]), [19, 0, 0]))
    in_itk = sitk.GetImageFromArray(given.T)
    in_itk.SetDirection([-1, 0, 0, 0, -1, 0, 0, 0, 1])
    results = [model(cohort / "images" / scan, mask=mask) for mask in (given, given > 0, mirrored, in_itk)]
    assert all(np.array_equal(result.mask, given) for result in results)
    probability = np.abs(given - results[0].maps["error_probability"])  # the samples are the mask's own passes
    of_given, of_own = (
        2 * probability[mask].sum() / (probability.sum() + mask.sum()) for mask in (given > 0, probability > 0.5)
    )
    by_formula = of_given / of_own
    assert [result.scores["soft_dice"] for result in results] == [pytest.approx(by_formula, abs=1e-3)] * 4
    assert model(cohort / "images" / scan).record.given_mask is None
    for mask, words in [(given[1:], "19 x 20 x 16"), (7 * given, "label 7"), (given / 2, "whole numbers")]:
        with pytest.raises(UncertaintyError, match=words):
            model(cohort / "images" / scan, mask=mask)


def test_a_class_that_the_given_mask_lacks_is_flagged(tmp_path):
    model, (scan,) = load(v2_folder(tmp_path), samples=2), write_case(tmp_path / "scans")
    own = model(scan)
    name, found = max(own.classes.items(), key=lambda pair: pair[1]["voxels"])
    result = model(scan, mask=own.mask * ~np.isin(own.mask, found["labels"]))
    assert result.review and result.classes[name]["risk"] > 0.9


@pytest.mark.parametrize(("agreement", "review"), [(0.62, True), (0.75, None)])
def test_an_unstable_model_lowers_the_risk_but_clears_no_mask_that_it_contradicts(checked, agreement, review):
    stored = record(checked / "out", "case005")
    for scores in stored["classes"].values():
        scores |= {"soft_dice": agreement, "pairwise_dice": 0.4}
    judged = judge.flagged(None, CaseRecord.model_validate(stored), {})
    assert judged.scores["risk"] < 0.25 and judged.review is review


def test_a_contradicted_class_flags_its_case_behind_any_number_of_riskier_classes(checked):
    stored = record(checked / "out", "case005")
    template = next(iter(stored["classes"].values()))
    stored["classes"] = {f"stable_{n}": template | {"soft_dice": 0.92, "pairwise_dice": 1.0} for n in range(10)}
    stored["classes"]["contradicted"] = template | {"soft_dice": 0.69, "pairwise_dice": 0.1}
    judged = judge.flagged(None, CaseRecord.model_validate(stored), {})
    stable, contradicted = judged.classes["stable_0"], judged.classes["contradicted"]
    assert stable.review is None and stable.risk > contradicted.risk
    assert judged.review and "contradicted" in judged.reasons[0]


def test_resuming_follows_the_masks_and_mixes_them_with_no_others(cli, cohort, checked, tmp_path):
    out, masks = (shutil.copytree(checked / name, tmp_path / name) for name in ("out", "masks"))
    run = ["run", cohort / "model", cohort / "images", "-o", out, *RECIPE, "--resume"]
    assert "given_masks was true and is false" in cli(*run, code=2)
    shutil.copy(cohort / "labels" / "case000.nii.gz", masks)
    (masks / "case005.nii.gz").unlink()
    cli(*run, "--masks", masks, code=1)
    assert table(out)["case000"]["review"] == "" and "no mask for it" in table(out)["case005"]["reasons"]
    assert {path.name for path in out.glob("set_aside/*/case*")} == {"case000", "case005"}
    assert "within the folder of the masks" in cli(*run, "--masks", tmp_path, code=2)
    assert "--watch cannot know" in cli(*run, "--masks", masks, "--watch", code=2)


def test_a_policy_promises_only_for_masks_like_those_that_it_saw(cli, cohort, checked, labelled_policy, tmp_path):
    out = shutil.copytree(checked / "out", tmp_path / "out")
    cli("report", out, "--policy", labelled_policy)
    rows = table(out)
    assert all("promises nothing for this mask" in row["reasons"] and row["unfamiliar"] for row in rows.values())
    assert [row["review"] for row in rows.values()] == ["true"] * 2 + [""] * 18
    assert "have a bad mask and no flag" not in (out / "report.html").read_text()
    assert "at most 5% of new scans" in cli("calibrate", out, "--labels", cohort / "labels", "-o", tmp_path)
    cli("report", out, "--policy", tmp_path / "policy.json")
    rows = table(out)
    assert [rows[case]["review"] for case in SPOILT] == ["true"] * 2
    assert sum(row["review"] == "false" for row in rows.values()) >= 15
    assert "given_masks" in cli("calibrate", out, cohort / "out", "-o", tmp_path / "mixed.json", code=2)
    assert json.loads((tmp_path / "policy.json").read_text())["given_masks"]


def test_a_release_and_its_dicom_say_that_the_mask_came_from_elsewhere(cli, cohort, tmp_path):
    write_series(tmp_path / "a")
    load(cohort / "model", samples=2)(tmp_path / "a").save(tmp_path / "own")
    run = ["run", cohort / "model", tmp_path / "a", "-o", tmp_path / "out", *RECIPE, "--export", "dicom"]
    cli(*run, "--masks", tmp_path / "own")
    cli("release", tmp_path / "out", "-o", tmp_path / "final", "--export", "dicom", "--include-unchecked")
    assert released(tmp_path / "final")["a"]["maker"] == "given"
    objects = [pydicom.dcmread(path) for path in (tmp_path / "final" / "a.dcm", *tmp_path.glob("out/a/dicom/*.dcm"))]
    assert ["from elsewhere" in found.SeriesDescription for found in objects] == [True] * 5
    assert objects[0].SegmentSequence[0].SegmentAlgorithmName == "unknown"


def test_the_models_own_masks_are_said_to_be_unchecked_and_no_policy_passes_them(cli, cohort, checked, tmp_path):
    scans, out = write_cohort(tmp_path, [100, 101]), tmp_path / "out"
    cli("run", cohort / "model", scans, "-o", tmp_path / "own", *RECIPE)
    printed = cli("run", cohort / "model", scans, "-o", out, "--masks", tmp_path / "own", *RECIPE)
    assert "Nothing was checked" in printed and "under 1%" not in printed
    cli("calibrate", checked / "out", "--labels", cohort / "labels", "-o", tmp_path / "policy.json")
    for _ in range(2):
        for case, row in table(out).items():
            assert (row["review"], row["risk"], row["reasons"].count("Nothing was checked")) == ("", "", 1)
            assert record(out, case)["findings"][0]["kind"] == "not_checked"
        assert "Nothing was checked" in (out / "report.html").read_text()
        cli("report", out, "--policy", tmp_path / "policy.json")


def test_the_models_mask_is_known_despite_rounding_and_keeps_its_own_flag():
    model = load("hippocampus", samples=4)
    for name, review in (("left_hippocampus", None), ("cerebellum", True)):
        own = model(scan := DEMO_SCANS / f"{name}.nii.gz")
        given = own.mask.astype(np.float32)
        given[*np.argwhere(given)[:3].T] = 0
        result = model(scan, mask=given)
        assert (result.findings[0]["kind"], result.review, own.review) == ("not_checked", review, review)
        assert result.scores["risk"] == (pytest.approx(own.scores["risk"], abs=0.005) if review else None)
    other = model(scan, mask=np.roll(given, 1, axis=0))
    assert other.scores["risk"] is not None and "Nothing was checked" not in str(other.reasons)
