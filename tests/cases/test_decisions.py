"""Reviewers' decisions, the list's other columns and the true Dice, in the run and in ``scores.csv``."""

import datetime
import itertools
import json
import os
import random
import re
import shutil
import threading
from pathlib import Path

import nibabel as nib
import openpyxl
import pytest

from monai_unc import UncertaintyError
from monai_unc.apps.batch import remake
from monai_unc.records.migration import former_mask_id
from monai_unc.records.results import Record
from monai_unc.review.importing import with_lists
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, noisy, write_cohort
from tests.support import correct_mask, dice, table, volume

SAVED = datetime.datetime(2026, 6, 1, tzinfo=datetime.UTC).timestamp()


@pytest.fixture(scope="module")
def listed(cli, cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    write_cohort(root, range(3))
    book = openpyxl.Workbook()
    book.active.append(["Case", "Image", "Scan date", "status", "Offset", "@who"])
    for number, name in enumerate(["007", "7", "b"]):
        book.active.append([name, f"images/case00{number}.nii.gz", datetime.date(2026, 1, 5), "new", -5, "+cmd"])
    book.save(root / "cases.xlsx")
    cli(
        "run",
        cohort / "model",
        root / "cases.xlsx",
        "-o",
        root / "out",
        *RECIPE,
        "--columns",
        "Scan date,status,Offset,@who",
    )
    return root


@pytest.fixture
def out(listed, tmp_path):
    return shutil.copytree(listed / "out", tmp_path / "out")


@pytest.fixture
def decide(cli, out, typed):
    def run(text, *options, code=0):
        return cli("report", out, "--decisions", typed(text), *options, code=code)

    return run


@pytest.fixture
def typed(out, tmp_path):
    """Saves a list, each a minute after the one before. ``{id_b}`` stands for the id of case b's mask."""
    ids, numbers = {f"id_{each.case}": each.mask_id for each in RunFolder(out).records()}, itertools.count()

    def save(text):
        number = next(numbers)
        path = tmp_path / f"list{number}.csv"
        path.write_text(text.format(**ids))
        os.utime(path, (SAVED + 60 * number,) * 2)
        return path

    return save


def imported(out, *paths, reader=""):
    """Add the lists to the log without making the page, and give each case's decision and notes."""
    folder = RunFolder(out)
    folder.save_decisions(with_lists(folder, paths, reader)[0])
    reviews = RunFolder(out).decisions().by_case(folder.records())
    return {case: (review.decision, {note.note for note in review.notes}) for case, review in reviews.items()}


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
    assert [each.note for each in RunFolder(out).decisions().entries if each.note] == ["=too small"]
    assert "pass --reader unnamed" in decide("case,decision\nb,accept\n007,undecided\n")
    assert decisions(out) == {"b": ("disputed", "'=too small"), "007": ("edit", "")}
    decide("case,decision\nb,accept\n007,undecided\n", "--reader", "unnamed")
    assert decisions(out) == {"b": ("accept", "'=too small")}


def test_readers_who_disagree_are_both_kept_and_a_note_changes_no_decision(cli, out, typed):
    first = typed("Case,Decision,Reader,Date,Remarks,Confidence\nb,Reject,Anna,2026-01-05,leaks,3\n7,To edit,Anna,,,\n")
    second = typed("case,decision,note\nb,accept,fine\n7,,agreed\n")
    printed = cli("report", out, "--decisions", first, "--decisions", second, "--reader", "Ben")
    assert "were not read: Confidence." in printed
    assert "disputed, as their decisions disagree: b." in printed
    assert decisions(out) == {"b": ("disputed", "Anna: leaks; Ben: fine"), "7": ("edit", "Ben: agreed")}
    assert table(out)["b"]["readers"] == "Anna: reject (2026-01-05); Ben: accept"
    assert imported(out, typed("case,decision\nb,reject\n"), reader="ben")["b"] == ("reject", {"leaks", "fine"})


def test_a_list_without_times_never_brings_an_old_decision_back(out, typed):
    old = "case,decision\nb,accept\n"
    assert imported(out, typed(old), typed("case,decision\nb,reject\n"), reader="Anna")["b"][0] == "reject"
    assert imported(out, typed(old), reader="Anna")["b"][0] == "reject"  # a copy
    assert imported(out, typed(old + "7,edit\n"), reader="Anna")["b"][0] == "disputed"  # saved again with more rows


@pytest.mark.parametrize(
    ("accepted", "rejected", "result"),
    [
        ("2026-01-05T10:00:00+02:00", "2026-01-05T09:00:00.000Z", "reject"),
        ("2026-01-05 10:00 UTC+2", "2026-01-05 09:00 UTC", "reject"),
        ("2026-01-05T10:00:00.001Z", "2026-01-05T10:00:00.000Z", "accept"),
        ("2026-01-05T10:00:00.000Z", "2026-01-05T10:00:00.000Z", "disputed"),
        ("2026-01-05", "2026-01-05 14:00", "disputed"),
        ("2026-01-05 14:00:30", "2026-01-05 14:00", "disputed"),
        ("2026-01-05", "2026-01-06", "reject"),
        ("01.02.2026", "02.01.2026 9:30", "accept"),
        ("2/1/2026 1:00 PM", "1/13/2026 2:00 PM", "accept"),
        ("2/1/26", "13/1/26", "reject"),
        ("5 Feb 2026", "2026/01/06", "accept"),
    ],
)
def test_a_readers_entry_replaces_only_one_that_is_surely_earlier(out, typed, accepted, rejected, result):
    path = typed(f"case,decision,reader,time\nb,accept,Anna,{accepted}\nb,reject,anna,{rejected}\n")
    assert imported(out, path)["b"][0] == result


def test_a_date_and_a_time_of_day_may_stand_in_two_columns(out, typed):
    path = typed("case,decision,reviewer,date,time\nb,reject,A,2026-01-05,14:00\nb,accept,A,2026-01-05,9:00\n")
    assert imported(out, path)["b"][0] == "reject"


@pytest.mark.parametrize("time", ["01/02/2026", "46027.5", "14:00", "Jan 5", "2026-01-05 14:00 CST", "soon"])
def test_an_unclear_time_is_refused(out, typed, time):
    with pytest.raises(UncertaintyError, match=rf"line 2: .*{re.escape(time)}.*write it as 2026-01-31"):
        imported(out, typed(f"case,decision,time\nb,accept,{time}\n"))


@pytest.mark.parametrize("seed", range(3))
def test_any_lists_in_any_order_or_twice_give_the_same_log(out, typed, seed):
    rng, paths, said = random.Random(seed), [], {}
    minutes = rng.sample(range(60), 40)
    for _ in range(8):
        rows, timed, reader = [], rng.random() < 0.7, rng.choice(["Anna", "Ben", "Cem", ""])
        for case in rng.sample(["007", "7", "b"], 2):
            choice, note = rng.choice(["accept", "reject", "edit", "undecided"]), f"note {len(minutes)}"
            rows.append(f"{case},{choice},{note},{reader},{f'2026-01-05 10:{minutes[-1]:02}' if timed else ''}")
            said[case, reader, note] = choice
            minutes.pop()
        paths.append(typed("\n".join(["case,decision,note,reader,time", *rows])))
    logs = set()
    for _ in range(3):
        (out / "review_decisions.json").unlink(missing_ok=True)
        for path in rng.sample(paths + paths[:3], 11):
            imported(out, path)
        logs.add((out / "review_decisions.json").read_text())
    (log,) = logs
    entries = json.loads(log)["entries"]
    assert {(each["case"], each["reader"], each["note"]) for each in entries if each["note"]} == said.keys()
    assert sorted(each["decision"] for each in entries if each["decision"]) == sorted(said.values())


def test_the_file_and_the_exports_of_0_3_0_open_whole_and_that_version_refuses_ours(decide, out):
    folder = RunFolder(out)
    ids = {each.case: former_mask_id(each) for each in folder.records()}
    masks = {
        ids["b"]: {"case": "b", "decision": "reject", "note": "leaks"},
        ids["7"]: {"case": "7", "decision": None, "note": "ask"},
        "m0123": {"case": "b", "decision": "accept", "note": ""},
    }
    with folder.writing(out / "review_decisions.json") as staged:
        staged.write_text(json.dumps({"format_version": 1, "masks": masks}))
    decide('\ufeffcase,decision,note,mask_id\r\n"b","reject","leaks","{id_b}"\r\n"007","edit","","{id_007}"\r\n')
    assert decisions(out) == {"b": ("reject", "leaks"), "007": ("edit", "")}
    assert table(out)["7"]["note"] == "ask"
    assert "m0123" in (out / "review_decisions.json").read_text()
    with pytest.raises(UncertaintyError, match="has format_version 3; upgrade"):
        Record.load(out / "review_decisions.json")  # which takes format 1, as 0.3.0's reader did


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace('"reject"', '"Reject"'),
        lambda text: text.replace('"reject"', '"accept"'),
        lambda text: text[:60],
        lambda text: "",
        lambda text: '{"format_version": 1, "masks": {"m1": {"case": "b", "decision": "Reject", "note": ""}}}',
    ],
    ids=["misspelt", "edited", "cut", "empty", "0.3.0"],
)
def test_a_damaged_or_edited_log_is_refused_by_name_and_stays(cli, decide, out, typed, damage):
    imported(out, typed("case,decision\nb,reject\n"))
    path = out / "review_decisions.json"
    path.write_text(damage(path.read_text()))
    before = {file: file.read_bytes() for file in out.glob("*.*")}
    for printed in (cli("report", out, code=2), cli("evaluate", out, code=2), decide("case,decision\n7,edit", code=2)):
        assert str(path) in printed
    assert {file: file.read_bytes() for file in out.glob("*.*")} == before


def test_a_log_that_was_moved_out_can_be_imported(out, typed, tmp_path):
    imported(out, typed("case,decision\nb,reject\n"))
    moved = (out / "review_decisions.json").rename(tmp_path / "moved.json")
    assert imported(out, moved, typed("case,decision\n7,edit\n")) == {"b": ("reject", set()), "7": ("edit", set())}


def test_the_table_says_which_masks_were_rejected_or_corrected(cli, decide, out, typed):
    first = typed("case,decision\nb,edit\n7,reject\n")
    imported(out, first, reader="Anna")
    correct_mask(out, "b")
    cli("report", out)
    masks = {case: row["mask"] for case, row in table(out).items()}
    assert masks == {"007": "model", "7": "rejected", "b": "corrected after the decision"}
    assert "The flag and the scores are still those from before" in table(out)["b"]["reasons"]
    decide("case,decision\nb,accept\n", "--reader", "Ben")
    assert (table(out)["b"]["mask"], table(out)["b"]["decision"]) == ("corrected", "accept")
    assert imported(out, first, reader="Anna")["b"][0] == "edit"  # of the model's mask, which evaluate judges


def test_every_report_brings_the_exports_up_to_date_after_the_decisions(cli, decide, out, monkeypatch):
    cli("report", out, "--export", "slicer")
    seen = []

    def export_case(folder, record, kinds):
        review = RunFolder(out).decisions().by_case([record]).get(record.case)
        seen.append((record.case, kinds, review and review.decision))
        return record

    monkeypatch.setattr(remake, "export_case", export_case)
    decide("case,decision\nb,reject\n")
    cli("report", out)
    assert seen == [("007", ["slicer"], None), ("7", ["slicer"], None), ("b", ["slicer"], "reject")] * 2


def test_an_import_waits_for_the_folder_and_then_reads_it_anew(out, typed):
    waiting, path = threading.Event(), typed("case,decision\nb,reject\n")
    options = {"decisions": [path], "on_wait": lambda sentence: waiting.set()}
    importing = threading.Thread(target=remake.remake_report, args=[RunFolder(out)], kwargs=options)
    with RunFolder(out).locked():
        record = (out / "b" / "b.json").rename(out / "away")  # as while a watcher writes this case
        importing.start()
        assert waiting.wait(60)
        record.rename(out / "b" / "b.json")
    importing.join()
    assert decisions(out) == {"b": ("reject", "")}


def test_a_table_that_excel_holds_open_ends_no_command(cli, cohort, decide, listed, out, monkeypatch):
    def refusing(operation):
        def run(*paths, **options):
            if out / "scores.csv" in paths:
                raise PermissionError(13, "The process cannot access the file")
            return operation(*paths, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, refusing(getattr(Path, name)))
        assert "close it and run `monai-unc report" in decide("case,decision,note\nb,reject,leaks\n")
        assert "close it" in cli("run", cohort / "model", listed / "cases.xlsx", "-o", out, "--resume")
    assert ("leaks" in (out / "report.html").read_text(), decisions(out)) == (True, {})
    assert re.fullmatch("The report is in .*\n", cli("report", out))
    assert decisions(out) == {"b": ("reject", "leaks")}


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
    assert [each["case"] for each in stored["entries"]] == ["7", "b"]
    decide("case,decision\n7,accept\nb,accept\n")
    assert decisions(out) == {"7": ("accept", "")}


def test_evaluate_judges_the_flag_and_the_scores_by_the_decisions(cli, cohort, tmp_path, few_resamples):
    write_cohort(tmp_path, [100, 101, 102])
    cli("calibrate", cohort / "out", "-o", tmp_path)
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

    (tmp_path / "d.csv").write_text("case,decision,reader\ncase104,reject,Ben")
    cli("report", out, "--decisions", tmp_path / "d.csv")
    assert "4 with a decision, 1 left out as disputed" in cli("evaluate", out)
    tables = json.loads((out / "evaluation.json").read_text())["tables"]
    assert tables["flag against decisions"]["accepted masks flagged"]["value"]["value"] == 0
