"""Several readers at the page: nobody's entry is lost, and no case is decided unseen."""

import json
import random
import re
import shutil
from datetime import date

import nibabel as nib
import numpy as np
import pytest

from monai_unc.records.migration import former_mask_id
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, write_cohort
from tests.report.reading import as_reader, exported, look, press, rows_of
from tests.review.readers import decide, outcomes
from tests.support import correct_mask, table

pytestmark = pytest.mark.pictures

CASES = [f"case00{number}" for number in range(4)]
KEYS = {"accept": "a", "reject": "r", "edit": "e"}
TITLES = {"accept": "Accepted", "reject": "Rejected", "edit": "To edit", "disputed": "Disputed", "": ""}


@pytest.fixture(scope="module")
def finished(cli, cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("readers")
    cli("run", cohort / "model", write_cohort(root, range(4)), "-o", root / "out", *RECIPE)
    return root / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def shown(page):
    rows = page.locator("#worklist tbody tr")
    return dict(
        rows.evaluate_all("(all) => all.map((e) => [e.dataset.case, e.querySelector('.decision').textContent])")
    )


def decided(page):
    return {case: text for case, text in shown(page).items() if text}


def open_case(page, case):
    page.dispatch_event(f"tr[data-case={case}]", "click")


def test_no_entry_of_three_readers_is_lost(browser, cli, out, tmp_path):
    rng, pages, files = random.Random(1), {}, []
    for name in ("Anna", "Ben", "Cem"):
        page = browser.new_context(viewport={"width": 1366, "height": 768}).new_page()
        page.add_init_script("performance.now = () => -1000")  # every case has been open for a second
        page.goto((out / "report.html").as_uri())
        pages[name] = as_reader(page, name)
    choices, notes, history, sent = {}, {}, {name: [] for name in pages}, set()

    def export(name):
        if rows := exported(pages[name], path := tmp_path / f"{len(files)}.csv"):
            assert {row["reader"] for row in rows.values()} == {name}
            files.append(path)
            sent.update((case, name, row[kind]) for case, row in rows.items() for kind in ("decision", "note"))

    def import_files(paths):
        cli("report", out, *(word for path in paths for word in ("--decisions", path)))

    for step in range(70):
        (name, page), case = rng.choice(list(pages.items())), rng.choice(CASES)
        action = rng.choice(["decide"] * 4 + ["note"] * 2 + ["undo", "export", "export", "import"])
        open_case(page, case)
        if action == "decide":
            history[name].append((case, choices.get((case, name))))
            choices[case, name] = rng.choice(list(KEYS))
            press(page, KEYS[choices[case, name]])
        elif action == "note":
            notes[case, name] = rng.choice([f"note {step}.", f"note {step}.", ""])
            page.fill("#note", notes[case, name])
            press(page, "Enter")
        elif action == "undo" and history[name]:
            case, before = history[name].pop()
            choices[case, name] = before
            press(page, "x")
        elif action == "export":
            export(name)
        elif action == "import" and files:
            import_files(rng.choices(files, k=2))
            page.reload()
    for name in pages:
        export(name)
    import_files(rng.sample(files, len(files)))

    expected = {}
    for case in CASES:
        said = {choices.get((case, name)) for name in pages} - {None}
        expected[case] = "disputed" if len(said) > 1 else "".join(said)
        written = [notes[case, name] for name in pages if notes.get((case, name))]
        assert [part.rpartition(": ")[2] for part in table(out)[case]["note"].split("; ") if part] == written
    assert {case: row["decision"] for case, row in table(out).items()} == expected
    assert len(set(expected.values())) > 1
    log = json.loads((out / "review_decisions.json").read_text())["entries"]
    assert {(each["case"], each["reader"], each["decision"] or each["note"]) for each in log} >= {
        entry for entry in sent if entry[2]
    }
    for page in pages.values():
        page.reload()
        assert shown(page) == {case: TITLES[decision] for case, decision in expected.items()}
        page.context.close()


def test_two_people_at_one_browser_each_give_their_name_and_one_export_holds_both(opened, out, tmp_path):
    page = opened(out, "#case=case000")
    press(page, "r")  # the question for the name is dismissed
    assert decided(page) == {}
    page.once("dialog", lambda dialog: dialog.accept(" Anna "))
    press(page, "r")
    open_case(as_reader(page, "Ben"), "case000")
    page.fill("#note", "really?")
    assert decided(page) == {"case000": "Rejected"}
    assert "This mask was rejected" in page.inner_text("#changed")
    exported(page, tmp_path / "both.csv")
    rows = [(row["reader"], row["decision"], row["note"]) for row in rows_of(tmp_path / "both.csv")]
    assert rows == [("Anna", "reject", ""), ("Ben", "", "really?")]
    press(page, "x", "a")
    assert decided(page) == {"case000": "Disputed"}
    exported(as_reader(page, "anna"), tmp_path / "both.csv")
    assert [row["decision"] for row in rows_of(tmp_path / "both.csv")] == ["reject", "accept"]


def test_undo_takes_back_the_last_decision_and_returns_to_its_case(opened, out):
    page = as_reader(opened(out), "Anna")
    first, second, *_ = shown(page)
    open_case(page, second)
    press(page, "e")
    open_case(page, first)
    press(page, "a", "x")
    assert (decided(page), page.inner_text("#name")) == ({second: "To edit"}, first)
    open_case(page, second)
    press(page, "r")
    page.reload()
    page.select_option("#only", "reject")
    press(page, "x")
    assert (decided(page), page.inner_text("#name")) == ({second: "To edit"}, second)
    press(page, "x", "x")
    assert (decided(page), page.inner_text("#last")) == ({}, "Nothing to undo")


def test_no_key_or_click_decides_a_case_that_was_not_seen(opened, out):
    page = as_reader(opened(out), "Anna")
    page.focus("#only")
    press(page, "r", "e", "a")
    assert decided(page) == {}
    page.select_option("#only", "")
    page.hover("[data-decide=accept]")
    for count in (1, 2):  # a slow double click
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        look(page)
    assert len(decided(page)) == 1
    page.focus("[data-decide=accept]")
    for _ in range(2):
        page.keyboard.down("Enter")
        look(page)
    page.keyboard.up("Enter")
    assert len(decided(page)) == 2
    page.evaluate("""() => {
      const bounces = [1, 2].map(() => new KeyboardEvent("keydown", { key: "a", bubbles: true }));
      for (const event of bounces) document.body.dispatchEvent(event);
    }""")
    assert len(decided(page)) == 3
    look(page)
    page.set_viewport_size({"width": 700, "height": 300})
    page.evaluate("scrollTo(0, 0)")
    press(page, "a")
    assert (len(decided(page)), page.locator("#planes").bounding_box()["y"] < 200) == (3, True)


def test_what_0_3_0_left_in_the_browser_is_shown_and_exported_once_it_is_claimed(opened, out, tmp_path):
    page, mask = opened(out), former_mask_id(next(RunFolder(out).records()))
    left = {"decision": "reject", "note": "leaks", "follows": ['[null,""]']}
    page.evaluate("([key, text]) => localStorage.setItem(key, text)", [f"monai-unc {mask}", json.dumps(left)])
    page = as_reader(opened(out), "Anna")
    assert (decided(page), exported(page, tmp_path / "a.csv")) == ({"case000": "Rejected"}, {})
    page.click("#claim")
    row = exported(page, tmp_path / "a.csv")["case000"]
    assert (row["reader"], row["decision"], row["note"]) == ("Anna", "reject", "leaks")
    assert not page.is_visible("#leftovers")


def test_what_0_4_0_left_in_the_browser_is_shown_and_exported_under_todays_id(opened, cli, out, tmp_path):
    page, mask = opened(out), former_mask_id(next(RunFolder(out).records()))
    left = [{"mask": mask, "reader": "Anna", "kind": "decision", "value": "reject", "time": 1_790_000_000_000}]
    page.evaluate("([key, text]) => localStorage.setItem(key, text)", [f"monai-unc entries {mask}", json.dumps(left)])
    page = opened(out)
    assert decided(page) == {"case000": "Rejected"} and "1 case by Anna" in page.inner_text("#unsent")
    assert exported(page, tmp_path / "a.csv")["case000"]["mask_id"] == next(RunFolder(out).records()).mask_id


def test_a_typed_objection_that_is_unclear_says_so_and_its_reader_can_settle_it(opened, cli, out, tmp_path):
    correct_mask(out, "case001")
    decide(cli, out, {"case001": "reject"}, reader="Anna", time=f"{date.today()}")
    page = as_reader(opened(out, "#case=case001"), "Anna")
    assert "unclear which mask" in page.inner_text("#entries") and "decide again" in page.inner_text("#changed")
    press(page, "a")
    exported(page, tmp_path / "anna.csv")
    cli("report", out, "--decisions", tmp_path / "anna.csv")
    assert outcomes(cli, out)["case001"] == "corrected"


def test_a_corrected_mask_is_drawn_and_named_and_gets_a_decision_of_its_own(opened, cli, out, tmp_path):
    def outline_width():
        return page.locator(".mask").first.evaluate("(group) => group.getBBox().width") / 2

    page = as_reader(opened(out, "#case=case001"), "Anna")
    assert outline_width() > 6
    press(page, "e")
    path = out / "case001" / "case001_seg.nii.gz"
    image, voxels = nib.load(path), np.zeros((20, 20, 16), np.uint8)
    voxels[8:11] = 1
    nib.save(nib.Nifti1Image(voxels, None, image.header), path)
    cli("report", out)
    page = opened(out, "#case=case001")
    assert outline_width() == 3
    assert "scores are those from before. The decision was made before" in page.inner_text("#changed")
    assert decided(page) == {"case001": "To edit before correction"}
    press(page, "a")
    exported(page, tmp_path / "anna.csv")
    cli("report", out, "--decisions", tmp_path / "anna.csv")
    assert (table(out)["case001"]["mask"], table(out)["case001"]["decision"]) == ("corrected", "accept")
    folder = RunFolder(out)
    assert folder.decisions().by_case(folder.records())["case001"].decision == "edit"

    nib.save(nib.Nifti1Image(voxels, np.diag([2, 1, 1, 1])), path)
    cli("report", out)
    page = opened(out, "#case=case001")
    assert ("does not lie on the grid" in page.inner_text("#problem"), page.locator(".plane").count()) == (True, 0)
    assert decided(page) == {"case001": "Accepted before correction"}
    assert "Unusable file" in page.inner_text("tr[aria-current]") and page.is_disabled("[data-decide=accept]")
    assert not re.search("Corrected|was corrected|Before the correction", page.inner_text("body"))
