"""Reviewers' decisions, the list's other columns and the true Dice, in the run and in ``scores.csv``."""

import datetime
import json
import shutil

import nibabel as nib
import openpyxl
import pytest

from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, noisy, write_cohort
from tests.support import dice, table, volume


@pytest.fixture(scope="module")
def listed(cli, cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    write_cohort(root, range(3))
    book = openpyxl.Workbook()
    book.active.append(["Case", "Image", "Scan date", "status", "Offset", "@who"])
    for number, name in enumerate(["007", "7", "b"]):
        book.active.append([name, f"images/case00{number}.nii.gz", datetime.date(2026, 1, 5), "new", -5, "+cmd"])
    book.save(root / "cases.xlsx")
    cli("run", cohort / "model", root / "cases.xlsx", "-o", root / "out", *RECIPE)
    return root


@pytest.fixture
def out(listed, tmp_path):
    return shutil.copytree(listed / "out", tmp_path / "out")


@pytest.fixture
def decide(cli, out, tmp_path):
    def run(text, code=0):
        ids = {f"id_{each.case}": each.mask_id for each in RunFolder(out).records()}
        (tmp_path / "decisions.csv").write_text(text.format(**ids))
        return cli("report", out, "--decisions", tmp_path / "decisions.csv", code=code)

    return run


def decisions(out):
    return {name: (row["decision"], row["note"]) for name, row in table(out).items() if row.get("decision")}


def test_the_lists_other_columns_reach_the_table_as_text_and_outlast_a_resume(cli, cohort, listed, out):
    expected = {"Scan date": "2026-01-05", "list_status": "new", "Offset": "-5", "'@who": "'+cmd", "status": "ok"}
    assert table(out)["b"].items() >= expected.items()
    cli("run", cohort / "model", write_cohort(out.parent, [9]), "-o", out, "--resume")
    assert (table(out)["b"].items() >= expected.items(), table(out)["case009"]["Offset"]) == (True, "")


def test_evaluate_adds_the_true_dice(cli, listed, out, tmp_path, few_resamples):
    (tmp_path / "labels").mkdir()
    labels = shutil.copy(listed / "labels" / "case002.nii.gz", tmp_path / "labels" / "b.nii.gz")
    cli("evaluate", out, "--labels", tmp_path / "labels")
    expected, rows = dice(volume(out, "b", "seg") > 0, nib.load(labels).get_fdata() > 0), table(out)
    assert float(rows["b"]["true_dice"]) == float(rows["b"]["true_dice_class_1"]) == pytest.approx(expected)
    assert rows["7"]["true_dice"] == ""


def test_typed_lists_add_up_and_a_name_that_excel_changed_is_known_by_its_mask(decide, out):
    decide("Case;Decision;Comment\nb; Rejected ;'=too small\n7;;\n")
    decide("case,decision,mask_id\n7,edit,{id_007}\nb,,{id_b}\n")
    assert decisions(out) == {"b": ("reject", "'=too small"), "007": ("edit", "")}
    assert [each.note for each in RunFolder(out).decisions().masks.values()] == ["=too small", ""]
    decide("case,decision\nb,accept\n007,undecided\n")
    assert decisions(out) == {"b": ("accept", "'=too small")}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b,fine,", "line 3: 'fine' is no decision"),
        ("c,accept,", "line 3: the run has no case 'c'"),
        ("7,accept,", "line 3: case 7 has another decision"),
        ("b,accept,m0123", "another mask than the one that case b has"),
        ("b,accept,{id_007}", "another mask than the one that case b has"),
    ],
)
def test_an_unclear_list_changes_nothing(decide, out, rows, message):
    before = {path: path.read_bytes() for path in out.glob("*.*")}
    assert message in decide(f"case,decision,mask_id\n7,reject,\n{rows}\n", code=2)
    assert {path: path.read_bytes() for path in out.glob("*.*")} == before


def test_a_decision_outlasts_a_new_run_but_never_applies_to_another_mask(cli, cohort, decide, listed, out, tmp_path):
    decide("case,decision\n7,accept\nb,accept\n")
    copy = shutil.copytree(listed, tmp_path / "again")
    write_cohort(copy, [2], noisy)
    cli("run", cohort / "model", copy / "cases.xlsx", "-o", out, *RECIPE, "--overwrite")
    assert decisions(out) == {"7": ("accept", "")}
    stored = json.loads((out / "review_decisions.json").read_text())
    assert (stored["format_version"], [each["case"] for each in stored["masks"].values()]) == (1, ["7", "b"])


def test_evaluate_judges_the_flag_and_the_scores_by_the_decisions(cli, cohort, tmp_path, few_resamples):
    write_cohort(tmp_path, [100, 101, 102])
    cli("calibrate", cohort / "out", "--minutes", 0, "-o", tmp_path)
    out, scans = tmp_path / "out", write_cohort(tmp_path, [103, 104], noisy)
    cli("run", cohort / "model", scans, "-o", out, "--policy", tmp_path / "policy.json")
    assert [row["review"] for row in table(out).values()] == ["false"] * 3 + ["true"] * 2
    assert "report --decisions" in cli("evaluate", out, code=2)
    choices = zip(table(out), ["accept", "accept", "edit", "reject", "accept"], strict=True)
    (tmp_path / "d.csv").write_text("\n".join(["case,decision", *map(",".join, choices)]))
    cli("report", out, "--decisions", tmp_path / "d.csv")
    cli("evaluate", out)
    tables = json.loads((out / "evaluation.json").read_text())["tables"]
    figures = [row["value"]["value"] for row in tables["flag against decisions"].values()]
    assert figures == pytest.approx([1 / 2, 1, 1 / 3, 1 / 2, 1 / 3])
    scores = [float(row["fiu_od"]) for row in table(out).values()]
    above = [scores[bad] > scores[good] for bad in (2, 3) for good in (0, 1, 4)]
    assert tables["ranking against decisions"]["fiu_od"]["auroc"]["value"] == pytest.approx(sum(above) / 6)
