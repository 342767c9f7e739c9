"""We replace or delete only what we wrote and nobody has changed since."""

import json
import random
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from monai_unc.cli import app
from tests.cohorts import RECIPE, write_cohort
from tests.support import as_written_by_0_2_0, correct_mask, record, save, smooth_noise, table

either_version = pytest.mark.parametrize("age", [lambda out: None, as_written_by_0_2_0], ids=["now", "0.2.0"])


def everything(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flag", ["--resume", "--overwrite", None])
@pytest.mark.parametrize("name", ["p2_seg.nii.gz", "p2.json", "p2_preview.png"])
def test_a_users_file_where_a_result_would_go_stops_the_run(run, tmp_path, flag, name):
    data = tmp_path / "data"
    first, second = (
        save(data / case / f"{case}.nii.gz", smooth_noise((8, 8, 8)) * (flag is not None or case == "p2"))
        for case in ("p1", "p2")
    )
    (data / "p2" / name).write_text("mine")
    run(source=first, out=data, code=int(flag is None))  # without a flag, only a run that failed is replaced
    before = everything(data)
    assert "belongs to no run of ours" in run(*[flag] * bool(flag), source=second, out=data, code=2)
    assert everything(data) == before


@either_version
@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_a_corrected_mask_stays_when_its_case_is_redone(run, out, age, flag):
    run()
    age(out)
    mine, scores = correct_mask(out, "b"), table(out)
    (out / "b" / "b.npz").unlink(missing_ok=flag == "--resume")
    assert "Kept masks that someone has changed" in run(flag)
    assert (out / "b" / "b_seg.nii.gz").read_bytes() == mine
    assert (out / "b" / "b.npz").is_file()
    scores["b"] |= {"mask": "corrected", "reasons": table(out)["b"]["reasons"]}
    assert "The mask was corrected" in scores["b"]["reasons"]
    assert {case: {column: row[column] for column in scores[case]} for case, row in table(out).items()} == scores


@either_version
def test_a_corrected_mask_never_passes_for_that_of_another_scan(run, scans, out, age):
    run()
    age(out)
    mine = correct_mask(out, "b")
    for seed, name in enumerate("bc", 7):
        save(scans / f"{name}.nii.gz", smooth_noise((12, 10, 8), seed))
    assert "holds someone's changes to the mask of another scan" in run("--resume", code=1)
    assert [row["status"] for row in table(out).values()] == ["ok", "failed", "ok"]
    assert (out / "b" / "b_seg.nii.gz").rename(scans.parent / "mine.nii.gz").read_bytes() == mine
    run("--resume")


def test_an_unchanged_mask_of_0_2_0_is_redone_even_without_its_statistics(run, out):
    run()
    as_written_by_0_2_0(out)
    (out / "b" / "b.npz").unlink()
    run("--resume")
    assert "Kept masks" not in run("--resume")


@either_version
def test_other_changed_results_are_set_aside_and_named(run, cli, out, age):
    run()
    age(out)
    edits = {"scores.csv": b"a,checked by me\n", "report.html": b"<!-- seen -->", "a/a.json": b"\n\n"}
    for name, added in edits.items():
        edits[name] = (out / name).read_bytes() + added
        (out / name).write_bytes(edits[name])
    assert "set_aside" in cli("report", out)
    assert (out / "scores.csv").read_bytes() == edits["scores.csv"]
    assert "set_aside" in run("--overwrite")
    assert {name: (out / "set_aside" / "1" / name).read_bytes() for name in edits} == edits
    assert "set_aside" not in run("--overwrite")


def test_an_edited_table_makes_way_once_it_is_out_of_date(run, cli, out):
    run()
    mine = (out / "scores.csv").read_bytes() + b"a,checked by me\n"
    (out / "scores.csv").write_bytes(mine)
    correct_mask(out, "b")
    assert "set_aside" in cli("report", out)
    assert (table(out)["b"]["mask"], (out / "set_aside" / "1" / "scores.csv").read_bytes()) == ("corrected", mine)


@either_version
def test_a_copy_of_a_cases_folder_is_the_users(run, out, age):
    run()
    age(out)
    before = everything(shutil.copytree(out / "a", out / "a_backup"))
    run("--overwrite")
    assert everything(out / "a_backup") == before
    assert list(table(out)) == ["a", "b", "c"]


@either_version
def test_policies_saved_in_the_run_folder_are_no_part_of_the_run(run, cli, out, age):
    run()
    age(out)
    calibrate = ["calibrate", out, "--false-alarm", 0.5, "-o"]
    cli(*calibrate, out / "policy" / "policy.json")
    for name in ("applied_policy.json", "run.json", "a/a.json"):
        assert "a name that the run in that folder needs" in cli(*calibrate, out / name, "--overwrite", code=2)
    mine = shutil.copy(out / "policy" / "policy.json", out / "applied_policy.json").read_bytes()
    for options in (["--resume"], ["--resume", "--policy", out / "applied_policy.json"], ["--overwrite"]):
        run(*options)
        assert (out / "applied_policy.json").read_bytes() == (out / "policy" / "policy.json").read_bytes() == mine
    cli("calibrate", out, "--false-alarm", 0.4, "-o", out.parent / "other.json")
    assert "belongs to no run" in cli("report", out, "--policy", out.parent / "other.json", code=2)
    assert list(table(out)) == ["a", "b", "c"]


def test_overwrite_replaces_only_a_policy_and_keeps_an_edited_one(cli, cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calibrate, policy = ["calibrate", cohort / "out", "--overwrite", "-o"], tmp_path / "policy.json"
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    assert "is not a policy" in cli(*calibrate, "notes.json", code=2)
    for _ in range(2):
        assert "kept" not in cli(*calibrate, ".")
    edited = policy.read_text().replace('"false_alarm": 0.05', '"false_alarm": 0.1')
    policy.write_text(edited)
    assert "is kept as policy.kept1.json" in cli(*calibrate, ".")
    assert (tmp_path / "policy.kept1.json").read_text() == edited != policy.read_text()


def test_tune_goes_on_only_with_its_own_recipe(cli, cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fixed = ["--sites", "conv", "--tta", "none", "--dropout", "signal", "--rate", 0.01, "--max-drift", 0.5]
    tune = ["tune", cohort / "model", write_cohort(tmp_path, range(2)), "--labels", "labels", *fixed, "-o"]
    (tmp_path / "labels" / "case001.nii.gz").unlink()
    assert "1 of the 2 cases have labels" in cli(*tune, ".")
    cli(*tune, "recipe.json")
    (tmp_path / "recipe.py").write_text("print('mine')")
    assert "is not a recipe" in cli(*tune, "recipe.py", code=2)
    recipe = tmp_path / "recipe.json"
    recipe.write_text(recipe.read_text().replace('"seed": 0', '"seed": 5'))
    assert "pass --overwrite" in cli(*tune, "recipe.json", code=2)
    assert json.loads(recipe.read_text())["seed"] == 5


def test_a_corrected_mask_is_not_measured_as_the_models(cli, cohort, tmp_path):
    out = shutil.copytree(cohort / "out", tmp_path / "out")
    correct_mask(out, "case003")
    calibrate = ["calibrate", out, "--labels", cohort / "labels", "-o", tmp_path, "--overwrite"]
    assert "20 of the 20 cases have labels" in cli(*calibrate)
    with np.load(path := out / "case003" / "case003.npz") as stored:  # version 0.3.0 kept no copy of the mask
        arrays = {name: stored[name] for name in stored if name != "mask"}
    np.savez(path, **arrays)
    printed = cli(*calibrate)
    assert "19 of the 20 cases have labels.\n1 more have labels, which are not used" in printed


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_commands_and_edits_loses_a_byte_of_the_users(cohort, tmp_path, seed):
    rng, out, scans = random.Random(seed), tmp_path / "out", write_cohort(tmp_path, range(3))
    policies = [tmp_path / "policy.json", out / "policy" / "policy.json", out / "applied_policy.json"]
    names = [f"case00{number}" for number in range(3)]
    mine = {}

    def command(*words):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code in (0, 1, 2)

    def with_policy():
        return rng.choice([[], ["--policy", rng.choice(policies)]])

    def run():
        source = rng.choice([scans, scans, scans / f"{rng.choice(names)}.nii.gz"])
        flag = rng.choice([[], ["--resume"], ["--resume"], ["--overwrite"]])
        command("run", cohort / "model", source, "-o", out, *RECIPE, *flag, *with_policy())

    def visible():
        return [path for path in sorted(out.rglob("[!.]*")) if path.is_file()]

    def write(path, content):
        if path.exists():
            mine.pop(path.read_bytes(), None)  # people may overwrite their own work
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        mine[content] = path

    def edit():
        path = rng.choice(visible() + [each for each in policies if each.exists()])
        write(path, path.read_bytes() + rng.choice([b" " * rng.randint(1, 99), rng.randbytes(8)]))

    def correct():
        case = rng.choice(names)
        path = out / case / f"{case}_seg.nii.gz"
        if path.exists() and mine.get(path.read_bytes()) is None:
            mine[correct_mask(out, case, rng.randrange(50))] = path

    def add():
        case = rng.choice(names)
        name = rng.choice(["notes.txt", "evaluation.json", f"{case}/{case}_mean.nii.gz", f"{case}/{case}_seg.nii.gz"])
        if not (out / name).exists():
            write(out / name, rng.randbytes(16))

    def delete():
        path = rng.choice(visible())
        mine.pop(path.read_bytes(), None)
        path.unlink()

    steps = [
        *[run] * 5,
        *[edit, correct] * 2,
        add,
        delete,
        lambda: command("report", out, *with_policy()),
        lambda: command("calibrate", out, "--false-alarm", 0.5, "--overwrite", "-o", rng.choice(policies)),
        lambda: as_written_by_0_2_0(out),
        lambda: save(
            scans / f"{rng.choice(names)}.nii.gz", np.float32(0.5 + smooth_noise((20, 20, 16), rng.randrange(9)))
        ),
    ]
    command("run", cohort / "model", scans, "-o", out, *RECIPE)
    for _ in range(25):
        rng.choice(steps)()
        lost = mine.keys() - everything(tmp_path)
        assert not lost, [mine[each] for each in lost]
    assert mine


def test_a_record_of_a_newer_version_is_not_taken_for_damage(run, out):
    run()
    (out / "a" / "a.json").write_text(json.dumps(record(out, "a") | {"format_version": 99}))
    assert "upgrade monai-unc" in run("--resume", code=2)


def test_a_scan_that_nifti_cannot_place_gets_nrrd_outputs_too_under_the_same_care(run, scans, out):
    scan = sitk.GetImageFromArray(smooth_noise((8, 10, 12)))
    scan.SetOrigin((-187.123456789, 201.987654321, -1043.3))
    sitk.WriteImage(scan, scans / "d.mhd")
    path = out / "d" / "d_seg.nrrd"
    run()
    assert sitk.GetArrayFromImage(sitk.Mask(scan, sitk.ReadImage(path))).any()
    sitk.WriteImage(1 - sitk.ReadImage(path), path)
    mine = path.read_bytes()
    assert "Kept masks" in run("--overwrite")
    assert (path.read_bytes(), list(table(out))) == (mine, ["a", "b", "c", "d"])
