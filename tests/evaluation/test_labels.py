"""Which files are a cohort's labels, and which labels cannot be right."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_unc import UncertaintyError
from monai_unc.io.label_matching import TrueMask
from monai_unc.quality.truth import LabelTally, Truth
from tests.review.readers import decide
from tests.support import as_written_by_0_2_0, correct_mask, save, table


@pytest.fixture
def project(cohort, tmp_path, monkeypatch, few_resamples):
    monkeypatch.chdir(shutil.copytree(cohort, tmp_path / "project"))
    return tmp_path / "project"


def dice_of(out):
    return {case: row["dice"] for case, row in json.loads((out / "evaluation.json").read_text())["cases"].items()}


@pytest.mark.parametrize("old", [False, True], ids=["now", "0.2.0"])
def test_a_runs_masks_are_never_labels(cli, project, old):
    if old:
        as_written_by_0_2_0(project / "out")
    assert "a model's own masks" in cli("calibrate", "out", "--labels", "out", code=2)
    (project / "copies").mkdir()
    for path in project.glob("out/*/*_seg.nii.gz"):
        shutil.copy(path, project / "copies")
    for command in ("calibrate", "evaluate"):
        assert "equals the model's own mask" in cli(command, "out", "--labels", "copies", code=2)
    shutil.rmtree(project / "copies")
    cli("evaluate", "out", "--labels", ".")  # which holds the images, the labels and the run
    assert 0.9 < min(dice_of(project / "out").values()) <= max(dice_of(project / "out").values()) < 0.99


def test_masks_that_people_corrected_in_another_run_are_labels(cli, project):
    reviewed = shutil.copytree(project / "out", project.parent / "reviewed")
    correct_mask(reviewed, "case004")
    cli("evaluate", "out", "--labels", reviewed)
    assert list(dice_of(project / "out")) == ["case004"]


def test_labels_may_be_few_and_behind_links(cli, project):
    for number in range(10, 20):
        (project / "labels" / f"case{number:03}.nii.gz").unlink()
    (project / "linked").mkdir()
    for name in ("site", "same_site"):
        (project / "linked" / name).symlink_to(project / "labels")
    printed = cli("evaluate", "out", "--labels", "linked", "--compare", shutil.copytree("out", "other"))
    assert "20 cases, 20 ok, 0 empty, 0 failed" in printed and ", 10 with labels" in printed
    assert list(dice_of(project / "out")) == [f"case{number:03}" for number in range(10)]
    assert "10 of the 20 cases have labels" in cli("calibrate", "out", "--labels", "linked")
    cases = json.loads((project / "policy.json").read_text())["cases"]
    assert [bool(each["outcomes"]) for each in cases] == [True] * 10 + [False] * 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda labels: 0 * labels, "all zero"), (lambda labels: 1 - labels.clip(0, 1), "hardly touch")],
)
def test_calibrate_refuses_labels_that_cannot_be_these_masks(cli, project, change, cause):
    for path in (project / "labels").iterdir():
        save(path, change(np.asanyarray(nib.load(path).dataobj)))
    assert cause in cli("calibrate", "out", "--labels", "labels", code=2)
    assert not (project / "policy.json").exists()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 2, 2, 2, 1, 1, 1, 0], "model's front lies where the labels in L have back"),
        ([0, 1, 1, 1, 0, 0, 0, 0], "No label image in L has back"),
        ([0, 1, 1, 1, 1, 1, 1, 0], "No label image in L has back"),
        ([0, 1, 1, 1, 0, 0, 0, 2], None),  # a class on which the model really fails
    ],
)
def test_swapped_and_missing_classes_are_named(labels, cause):
    tally = LabelTally("L")
    mask = np.array([0, 1, 1, 1, 2, 2, 2, 0])
    tally.add(Truth.against(mask, TrueMask(np.array(labels)), {"front": [1], "back": [2]}))
    if cause is None:
        assert tally.refuse_misfits() is None
    else:
        with pytest.raises(UncertaintyError, match=cause):
            tally.refuse_misfits()


def test_a_release_is_no_labels_at_any_depth_behind_links_or_as_a_copy(cli, project):
    decide(cli, project / "out", dict.fromkeys(table(project / "out"), "accept"))
    release = project / "delivered" / "2026" / "final"
    cli("release", "out", "-o", release)
    shutil.copytree(release, project / "copied" / "final", ignore=shutil.ignore_patterns(".*"))
    (project / "linked").mkdir()
    for path in release.glob("*.nii.gz"):
        (project / "linked" / path.name).symlink_to(path)
    for labels in ("delivered", "copied", "linked"):
        for command in (["evaluate", "out"], ["calibrate", "out"], ["tune", "model", "images"]):
            assert "final is a release" in cli(*command, "--labels", labels, code=2)
    cli("evaluate", "out", "--labels", ".")  # the true labels are there too
    assert max(dice_of(project / "out").values()) < 0.99
