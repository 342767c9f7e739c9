"""The audit of unflagged cases, what a policy learns from a review, and the overview of several runs."""

import json
import math
import re
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from monai_unc.review.audit import Audit
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, write_cohort
from tests.review.readers import decide, flag_only
from tests.support import overwrite_mask, record, table, volume

FLAGGED = {"case000", "case001", "case002"}


def audited(out):
    return {case for case, row in table(out).items() if row["audit"] == "true"}


def chance_of_at_most(found, population, bad, drawn):
    ways = sum(math.comb(bad, count) * math.comb(population - bad, drawn - count) for count in range(found + 1))
    return ways / math.comb(population, drawn)


@pytest.mark.parametrize(("unflagged", "drawn", "bad"), [(1000, 59, 0), (200, 40, 3), (25, 20, 0), (9, 3, 3)])
def test_the_bound_is_the_most_bad_masks_under_which_the_finding_is_not_too_rare(unflagged, drawn, bad):
    plausible = [total for total in range(unflagged + 1) if chance_of_at_most(bad, unflagged, total, drawn) > 0.05]
    audit = Audit(unflagged, drawn, drawn, bad)
    assert audit.most_bad == max(plausible) - bad
    size = audit.cases_to_show(0.02)
    enough, fewer = (Audit(unflagged, count, count, bad) for count in (size, size - 1))
    assert enough.most_bad <= 0.02 * enough.unread and fewer.most_bad > 0.02 * fewer.unread


def test_the_bound_holds_as_often_as_it_claims_whatever_else_is_read():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        bad = rng.permutation(np.arange(120) < rng.integers(30))
        chosen = int(bad[30:].sum() // 2)  # the readers also pick out half of the other bad masks
        audit = Audit(120, 30, 30, int(bad[:30].sum()), chosen, chosen)
        held.append(bad[30:].sum() - chosen <= audit.most_bad)
    assert 0.95 <= np.mean(held) < 1


def test_an_audit_draws_unflagged_cases_only_grows_and_outlasts_resuming(cli, cohort, unlabelled_policy, out):
    flag_only(out, FLAGGED)
    assert "holds 5 of the 17 unflagged cases, and gives a bound once" in cli("report", out, "--audit", 5)
    first = audited(out)
    cli("report", out, "--audit", 8)
    second = audited(out)
    assert (len(first), len(second)) == (5, 8) and first < second and not second & FLAGGED
    assert second != set(sorted(table(out).keys() - FLAGGED)[:8])
    cli("report", out, "--audit", 2)
    cli("run", cohort / "model", cohort / "images", "-o", out, "--resume", "--policy", unlabelled_policy, *RECIPE)
    assert audited(out) == second
    assert "takes the number" in cli("report", out, "--audit", 0, code=2)


def test_report_and_evaluate_give_the_bound_once_the_audit_is_read(cli, out, few_resamples):
    flag_only(out, FLAGGED)
    cli("report", out, "--audit", 8)
    last, *others = sorted(audited(out))
    assert "95%" not in decide(cli, out, dict.fromkeys(others, "accept"))
    printed = decide(cli, out, {last: "edit"})
    most = max(total for total in range(18) if chance_of_at_most(1, 17, total, 8) > 0.05) - 1
    assert f"1 of them (12.5%) had a bad mask.\nWith 95% confidence, at most {most} of the 9 unread" in printed
    assert re.search(r"read \d+ more for \d+% \(--audit \d+\)", printed)
    assert f"at most {most} of the 9 unread" in (out / "report.html").read_text()
    assert f"at most {most} of the 9 unread" in cli("evaluate", out)
    figure = json.loads((out / "evaluation.json").read_text())["tables"]["audit"]["bad masks among the unread"]["value"]
    assert (figure["count"], figure["total"], figure["high"]) == (1, 8, pytest.approx(most / 9))


def calibrated(cli, out, *options, code=0):
    printed = cli("calibrate", out, "-o", out.parent, "--overwrite", *options, code=code)
    return printed, None if code else json.loads((out.parent / "policy.json").read_text())


def test_a_run_that_was_read_whole_bounds_the_misses_and_its_bad_masks_are_then_flagged(cli, out):
    mildest = min(table(out), key=lambda case: record(out, case)["scores"]["risk"])
    cases = sorted(table(out).keys() - {mildest})
    voxels = volume(out, cases[0], "seg")
    overwrite_mask(out, cases[0], voxels * (np.arange(20) < 9)[:, None, None].astype(np.uint8))
    decide(cli, out, dict.fromkeys(cases[1:], "accept") | {mildest: "reject"})
    printed, policy = calibrated(cli, out)
    assert "bad in 2 of the 20" in printed and "at most 5% of new scans" in printed
    assert policy["risk"]["miss_rate"] == 0.05 and datetime.fromisoformat(policy["time"]) <= datetime.now(UTC)
    cli("report", out, "--policy", out.parent / "policy.json")
    assert sum(row["review"] == "true" for row in table(out).values()) >= 17  # a bad mask looked the best of all


def test_only_a_fair_sample_of_a_review_counts(cli, out):
    flag_only(out, FLAGGED)
    decide(cli, out, dict.fromkeys(FLAGGED, "reject"))
    printed, policy = calibrated(cli, out)
    assert "no fair sample" in printed and policy["risk"]["miss_rate"] is None
    assert "no fair sample" in calibrated(cli, out, "--miss-rate", 0.2, code=2)[0]
    cli("report", out, "--audit", 12)
    assert "until these cases of its random sample are read" in calibrated(cli, out)[0]
    decide(cli, out, dict.fromkeys(audited(out), "accept"))
    policy, run = calibrated(cli, out, "--miss-rate", 0.1)[1], RunFolder(out).run_record()
    in_order = sorted(RunFolder(out).records(), key=run.lot)
    sample = [found for found in in_order if run.lot(found) < run.audit_limit]
    answers = {case["input_sha256"]: case["was_bad"] for case in policy["cases"] if case["was_bad"] is not None}
    assert answers == {found.input_sha256: found.case in FLAGGED for found in sample} and len(sample) >= 11
    assert policy["risk"]["miss_rate"] == 0.1


def test_the_overview_counts_several_runs_by_month_and_by_column(cli, cohort, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scans = sorted(write_cohort(tmp_path, range(30, 34)).iterdir())
    rows = [f"{path},<b>{number % 2},0{number + 1}.0{1 + number // 3}.2026" for number, path in enumerate(scans)]
    (tmp_path / "list.csv").write_text("\n".join(["image,site,date", *rows]))
    cli(
        "run",
        cohort / "model",
        tmp_path / "list.csv",
        "-o",
        second := tmp_path / "second",
        *RECIPE,
        "--columns",
        "site,date",
    )
    flag_only(out, FLAGGED)
    folder = RunFolder(out)
    for found in list(folder.records()):
        folder.save(folder.record_file(found.case), found.model_copy(update={"time": datetime(2025, 5, 9, tzinfo=UTC)}))
    decide(cli, out, {"case000": "reject", "case001": "accept"})
    decide(cli, second, {"case031": "reject"})
    assert "overview.html" in cli("report", out, second)
    page = (tmp_path / "overview.html").read_text()
    cells = {
        group: re.findall(r"<small>(.*?)</small>", row)
        for group, row in re.findall(r'"row"><bdi>(.*?)</bdi>(.*?)</tr>', page, re.S)
    }
    assert cells["2025-05"][::2] == ["3 of 20", "1 of 2"] and cells["&lt;b&gt;1"] == [
        "0 of 2",
        "not checked",
        "1 of 1",
    ]
    assert (cells["2026-01"][0], cells["2026-02"][0], cells[f"{datetime.now(UTC):%Y-%m}"][0]) == (
        "0 of 3",
        "0 of 1",
        "0 of 4",
    )
    assert "case0" not in page and str(tmp_path) not in page
    shutil.copy(tmp_path / "list.csv", tmp_path / "overview.html")
    assert "no overview of ours" in cli("report", out, second, code=2)
