"""Where the reading stands, and what no key may do by accident, in Chromium and Firefox."""

import re
import shutil
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from monai_unc.review.page.page import write_report
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, write_cohort
from tests.report.reading import as_reader, exported, press
from tests.support import table

pytestmark = pytest.mark.pictures

FLAGGED = ["case001", "case004"]


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


def rewrite(out, **changes):
    """Change every case's record by functions of it, and write the page from them."""
    folder = RunFolder(out)
    for case in list(folder.records()):
        update = {field: change(case) for field, change in changes.items()}
        folder.save(folder.record_file(case.case), case.model_copy(update=update))
    write_report(folder)


@pytest.fixture(scope="module")
def finished(cli, cohort, tmp_path_factory):
    """Six cases without a policy, of which two are flagged."""
    root = tmp_path_factory.mktemp("standing")
    cli("run", cohort / "model", write_cohort(root, range(6)), "-o", root / "out", *RECIPE)
    rewrite(
        root / "out",
        review=lambda case: case.case in FLAGGED,
        scores=lambda case: case.scores | {"risk": {"case001": 0.995, "case004": 0.62}.get(case.case, 0.004)},
    )
    return root / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def reading(opened):
    """Opens a report as Anna Berg, in which every case has been open for long enough to be decided."""

    def open_report(run, address=""):
        page = opened(run, address)
        page.evaluate("void (performance.now = () => -1000)")
        return as_reader(page, "Anna Berg")

    return open_report


def in_a_new_tab(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()


def names(page):
    return page.locator("#worklist tbody tr:not([hidden]) .name").all_text_contents()


def test_decisions_under_an_earlier_name_are_shown_until_the_run_has_them(reading, cli, out, tmp_path):
    page, questions = reading(out, "#case=case000"), []
    press(page, "r")
    in_a_new_tab(page)
    assert page.locator("#names button").all_inner_texts() == ["Anna Berg"]
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept("AB")))
    page.dispatch_event("tr[data-case=case001]", "click")
    press(page, "e")
    assert "Anna Berg" in questions[0]
    assert page.inner_text("#unsent").strip() == "Not yet exported: 1 case by AB, 1 case by Anna Berg."
    assert set(exported(page, tmp_path / "first.csv")) == {"case000", "case001"}
    page.dispatch_event("tr[data-case=case000]", "click")
    page.fill("#note", "later")
    page.reload()
    assert page.inner_text("#unsent").strip() == (
        "Not yet exported: 1 case by AB. Exported, but not yet in the run: 1 case by AB, 1 case by Anna Berg."
    )
    cli("report", out, "--decisions", tmp_path / "first.csv")
    assert (table(out)["case000"]["decision"], table(out)["case001"]["decision"]) == ("reject", "edit")
    in_a_new_tab(page)
    page.select_option("#only", label="Not yet in the run")
    assert (page.inner_text("#unsent").strip(), names(page)) == ("Not yet exported: 1 case by AB.", ["case000"])
    page.click("#names button:has-text('Anna Berg')")
    page.click("[data-decide=reject]")  # taking a decision back is news to the run too
    assert "1 case by Anna Berg" in page.inner_text("#unsent")


def test_space_enter_and_words_typed_outside_the_note_decide_nothing(reading, finished):
    page = reading(finished)
    page.click("[data-decide=accept]")
    press(page, "Enter", "Space")
    expect(page.locator("#case")).not_to_have_js_property("scrollTop", 0)
    assert (page.inner_text("#name"), page.inner_text("#decided")) == ("case004", "1 of 6 decided")
    page.focus("[data-decide=reject]")
    press(page, "ArrowDown", "Space", "Enter", "Shift+A")
    page.keyboard.type("the area")
    assert page.inner_text("#decided") == "1 of 6 decided"
    page.click("#undo")
    assert (page.inner_text("#name"), page.inner_text("#decided")) == ("case001", "0 of 6 decided")
    assert page.inner_text("#unsent") == ""


def test_typing_after_the_tab_key_adds_to_the_readers_note(reading, finished):
    page = reading(finished)
    page.fill("#note", "leaks")
    in_a_new_tab(page)
    page.once("dialog", lambda dialog: dialog.accept("anna berg"))
    for words in ("at apex", ", too"):
        page.focus("[data-decide=edit]")
        press(page, "Tab")
        page.keyboard.type(words)
    page.reload()
    assert page.input_value("#note") == "leaks at apex, too"


def test_the_keys_stop_where_the_reading_is_done_and_the_page_says_what_is_next(reading, finished):
    page = reading(finished, "#case=case004")
    assert page.inner_text("#reading") == "Still to read: 2 of 2 flagged."
    press(page, "e")
    assert page.inner_text("#name") == "case001"  # the one that was skipped
    press(page, "a", "a", "r")
    assert (page.inner_text("#paused"), page.inner_text("#decided")) == ("The reading is done.", "2 of 6 decided")
    steps = ["correct 1 mask", "export", "--decisions file", "4 unread masks.*--audit n", "release out -o final"]
    assert re.search(".*".join(steps), page.inner_text("#steps").lower(), re.S)
    press(page, "ArrowDown")
    assert re.search(".*".join(["the reading is done", *steps]), page.inner_text("#reading").lower())
    as_reader(page, "Ben")
    press(page, "a")
    assert page.inner_text("#decided") == "1 of 6 decided"
    assert page.inner_text("#reading").startswith("Disputed: 1 case") and "done" not in page.inner_text("#pause")


def test_an_audit_case_says_why_it_is_read_and_belongs_to_the_reading(reading, out):
    folder = RunFolder(out)
    folder.save(out / "run.json", folder.run_record().model_copy(update={"audit_limit": 1.0}))
    write_report(folder)
    page = reading(out)
    assert (page.inner_text("#reading"), page.is_visible("#why")) == (
        "Still to read: 6 of 6 flagged or audited.",
        False,
    )
    press(page, "a", "a")
    assert "drawn at random" in page.inner_text("#viewer")
    press(page, *"aaaa")
    assert "release" in page.inner_text("#steps") and "--audit" not in page.inner_text("#steps")
    # Playwright cannot make Firefox print, so the two kinds of style rule trade places.
    page.evaluate("""() => {
      for (const { media } of document.styleSheets[0].cssRules)
        if (media) media.mediaText = media.mediaText === "print" ? "all" : "print";
    }""")
    paper = page.locator("#worklist .audit").first.evaluate("(flag) => getComputedStyle(flag).backgroundColor")
    assert paper == "rgba(0, 0, 0, 0)"


def test_a_search_finds_what_a_case_is_and_a_risk_reads_alike_everywhere(opened, finished):
    page = opened(finished)
    unflagged = names(page)[2:]
    found = {"flagged": FLAGGED, "flagg": FLAGGED, "not flagged": unflagged, "Unflagged": unflagged, "bad mask": []}
    for words, cases in found.items():
        page.fill("#search", words)
        assert names(page) == cases, words
    column = page.locator("#worklist th").all_text_contents().index("Risk") + 1
    risks = page.locator(f"#worklist td:nth-child({column})").all_text_contents()
    assert risks == ["over 99%", "62%", *["under 1%"] * 4]


def test_the_overview_names_runs_and_counts_only_what_was_checked(opened, cli, out, tmp_path):
    (tmp_path / "list.csv").write_text("case,decision\ncase001,edit\ncase004,accept")
    cli("report", out, "--decisions", tmp_path / "list.csv")
    unchecked = shutil.copytree(out, tmp_path / "unchecked")
    folder = RunFolder(unchecked)
    run = folder.run_record().model_copy(update={"time": datetime(2025, 5, 9, 14, 5, tzinfo=UTC)})
    folder.save(unchecked / "run.json", run)
    rewrite(unchecked, review=lambda _: None, scores=lambda case: case.scores | {"risk": None})  # as 0.4.0 left it
    (tmp_path / "both").mkdir()
    cli("report", out, unchecked, "-o", tmp_path / "both" / "report.html")
    rows = opened(tmp_path / "both").locator("h2:has(bdi:text-is('run')) + table")
    first, second = (" ".join(row.split()) for row in rows.locator("tbody tr").all_inner_texts())
    assert first.endswith("33% 2 of 6 not checked 50% 1 of 2")
    model = f"{run.model.family} with weights {run.model.weights_sha256[:12]}"
    assert second == f"2. 2025-05-09 14:05 UTC, {model} 0% 0 of 6 not checked 50% 1 of 2"
