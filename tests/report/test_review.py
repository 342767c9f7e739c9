"""Working through the list and deciding, in Chromium and Firefox."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from monai_unc.quality.wording import percent
from monai_unc.records.results import Curve
from monai_unc.review.page import charts
from tests.cohorts import RECIPE, write_cohort
from tests.report.reading import as_reader, exported, look, press
from tests.support import record, table

pytestmark = pytest.mark.pictures

LONG = "university_hospital_prostate_study_2026_site_north_patient_{}_t2"
NAMES = ["broken", "halved", "Müller", "=1+1", "007", LONG.format(1), LONG.format(2), *(f"c{n}" for n in range(33))]
NOTE = "=HYPERLINK(\"x\"), <img src=x onerror=alert(1)>; 'Größe'"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


@pytest.fixture(scope="module")
def out(cli, cohort, labelled_policy, tmp_path_factory):
    """40 cases under a rehearsed policy, from a list with more columns."""
    root = tmp_path_factory.mktemp("Jane Doe")
    write_cohort(root, range(102, 140))
    write_cohort(root, [101], lambda voxels: np.where(np.indices(voxels.shape)[0] < 9, voxels, voxels - (voxels > 0.5)))
    (root / "images" / "case100.nii.gz").write_bytes(b"broken")
    lines = [f"{name},images/case{100 + n}.nii.gz,<b>{'AB'[n % 2]},Person {n}" for n, name in enumerate(NAMES)]
    (root / "cases.csv").write_text("\n".join(["case,image,Scanner,Patient", *lines]))
    shutil.copy(labelled_policy, root)
    cli(
        "run",
        cohort / "model",
        root / "cases.csv",
        "-o",
        root / "out",
        "--policy",
        root / "policy.json",
        "--columns",
        "Scanner",
        code=1,
    )
    return root / "out"


def names(page):
    return page.locator("#worklist tbody tr:not([hidden]) .name").all_inner_texts()


def slices(page):
    return [int(each.split()[1]) for each in page.locator(".plane figcaption").all_text_contents()]


def test_a_review_survives_a_reload_and_goes_into_the_run_and_its_evaluation(opened, out, cli, tmp_path, few_resamples):
    out = shutil.copytree(out, tmp_path / "out")
    page = as_reader(opened(out), "Anna")
    press(page, "a")  # a failed case has nothing to accept
    assert (page.inner_text("#name"), page.inner_text("#decided")) == ("broken", "0 of 40 decided")
    press(page, "r")
    assert page.inner_text("#name") == names(page)[1]
    page.get_by_role("button", name="halved").click()
    press(page, "n")
    page.keyboard.type(NOTE)
    look(page)
    press(page, "Enter", "e")
    page.goto(page.url.partition("#")[0] + "#case=%3D1%2B1")
    for _ in range(3):  # a held key
        look(page)
        page.keyboard.down("a")
    page.keyboard.up("a")
    page.reload()
    assert page.inner_text("#decided") == "3 of 40 decided"
    rows = exported(page, tmp_path / "decisions.csv")
    decided = {"broken": "reject", "halved": "edit", "'=1+1": "accept"}
    assert {name: row["decision"] for name, row in rows.items() if row["decision"]} == decided
    assert rows["halved"]["note"] == f"'{NOTE}"

    page.get_by_role("button", name="broken").click()
    press(page, "e")  # after the export
    assert "3 of 40 cases now have a decision" in cli("report", out, "--decisions", tmp_path / "decisions.csv")
    assert {name: row["decision"] for name, row in table(out).items() if row["decision"]} == decided
    assert table(out)["halved"]["note"] == f"'{NOTE}"
    page = opened(out, "#case=broken")
    assert page.inner_text("#review [aria-pressed=true]") == "Edit"
    page.evaluate("localStorage.clear()")  # as in someone else's browser
    page = opened(out, "#case=halved&only=edit")
    assert (names(page), page.input_value("#note"), page.inner_text("#decided")) == (
        ["halved"],
        NOTE,
        "3 of 40 decided",
    )

    assert re.search(r"bad masks flagged +(\d) of \1: 1\.000", cli("evaluate", out))
    page = opened(out, "#case=halved")
    page.click("[data-decide=edit]")  # a click on the pressed button takes its decision back
    exported(page, tmp_path / "decisions.csv")
    cli("report", out, "--decisions", tmp_path / "decisions.csv")
    assert table(out)["halved"]["decision"] == ""


def test_the_undecided_filter_empties_as_the_review_goes_on(opened, out):
    page = as_reader(opened(out, "#only=undecided&search=university"), "Anna")
    first, second = names(page)
    press(page, "a")
    assert (names(page), page.inner_text("#name")) == ([second], second)
    look(page)
    page.click("[data-decide=reject]")
    assert (names(page), page.is_visible("#case")) == ([], False)
    page.select_option("#only", "accept")
    assert names(page) == [first]


def test_the_page_leads_with_the_verdict_and_sorts_by_the_worst_expected_dice(opened, out):
    page = opened(out, "#case=halved")
    risk = record(out, "halved")["scores"]["risk"]
    lead = f"The mask is probably bad. Worst structure: class_1, risk {percent(risk)}, expected Dice not known."
    assert page.inner_text("#verdict") == lead
    risks = [record(out, name)["scores"]["risk"] for name in names(page)]
    assert risks == sorted(risks, reverse=True)
    assert "class_1: doubt outside the mask" in page.inner_text("#regions [aria-pressed=true]")
    for _ in range(2):
        page.evaluate("document.getElementById('scroller').scrollTop = 300")
        page.click("[data-column=expected]")
    values = [record(out, name)["classes"]["class_1"]["expected"]["dice"] for name in names(page)[1:-1]]
    assert (values, names(page)[-1]) == (sorted(values, reverse=True), "halved")
    assert page.evaluate("document.getElementById('scroller').scrollTop") == 0
    text = (out / "report.html").read_text()
    assert "case100.nii.gz: the file cannot be read" in text
    assert not re.search("Jane.Doe|Person", text)


def test_a_policys_volume_is_called_expected(opened, out):
    line = opened(out, "#case=c1").inner_text("#classes")
    assert f"expected volume {record(out, 'c1')['classes']['class_1']['expected']['volume_ml']:.2f} mL" in line


def test_day_first_dates_are_grouped_by_month(opened, cli, cohort, tmp_path):
    days = ["03/01/2026", "25/01/2026", "04/02/2026"]
    scans = sorted((cohort / "images").iterdir())
    (tmp_path / "list.csv").write_text("\n".join(["image,date", *map("{},{}".format, scans, days)]))
    cli("run", cohort / "model", tmp_path / "list.csv", "-o", tmp_path / "out", *RECIPE, "--columns", "date")
    rows = opened(tmp_path / "out", "#tab=cohort&group=1").locator("#group-counts tr").all_inner_texts()
    assert [row.split()[:2] for row in rows] == [["2026-01", "2"], ["2026-02", "1"]]


def test_the_address_and_the_controls_follow_the_view_through_reload_back_and_forward(opened, out):
    page = opened(out, "#case=M%C3%BCller")

    def view():
        return page.input_value("#only"), page.input_value("#search"), page.inner_text("#name"), names(page)

    views = [view()]
    for step in (
        lambda: page.select_option("#only", "unflagged"),
        lambda: page.locator("#search").press_sequentially("c1"),
        lambda: press(page, "ArrowDown"),
    ):
        step()
        views.append(view())
    assert (views[0][2], len(set(map(str, views)))) == ("Müller", 4)
    page.reload()
    assert view() == views[3]
    for by, expected in [*((-1, each) for each in views[2::-1]), *((1, each) for each in views[1:])]:
        page.evaluate("(by) => new Promise((done) => { onpopstate = () => done(); history.go(by); })", by)
        assert view() == expected


def test_search_knows_accents_and_verdicts_and_shows_no_other_patient(opened, out):
    page = opened(out)
    for words, found in {"Muller": ["Müller"], "failed": ["broken"], "nobody": []}.items():
        page.fill("#search", words)
        assert names(page) == found
    assert (page.is_visible("#case"), page.inner_text("#no-case")) == (False, "No such case")
    press(page, "Escape", "r")
    assert page.inner_text("#decided") == "0 of 40 decided"
    page = opened(out, "#case=nobody")
    assert (page.is_visible("#case"), page.is_visible("#no-case")) == (False, True)


def test_arrows_go_to_the_next_case_and_the_plane_under_the_pointer_wherever_the_focus_is(opened, out):
    page = opened(out)
    page.select_option("#only", "failed empty review")
    page.focus("#only")
    press(page, "ArrowDown")
    assert (page.input_value("#only"), page.inner_text("#name")) == ("failed empty review", names(page)[1])
    page = opened(out, "#case=c1")
    page.locator(".plane input").first.click()
    page.locator(".plane input").nth(2).click()
    page.locator(".plane input").first.click()
    before = slices(page)
    page.locator(".frame").nth(2).hover()
    press(page, "ArrowRight")
    assert np.subtract(slices(page), before).tolist() == [0, 0, 1]


def test_each_plane_has_a_key_and_the_focus_follows_to_the_next_case(opened, out):
    page = opened(out, "#case=halved")
    press(page, "ArrowDown")
    assert page.evaluate("document.activeElement.textContent") == page.inner_text("#name")
    press(page, "Tab", "Tab", "Tab")
    assert page.evaluate("document.activeElement.closest('#case') !== null")
    press(page, "2", "ArrowDown", *["ArrowLeft"] * 20)
    assert page.evaluate("document.activeElement.querySelector('figcaption').textContent").startswith("Coronal")
    before = slices(page)
    press(page, "ArrowRight")
    assert np.sign(np.subtract(slices(page), before)).tolist() == [0, 1, 0]


def test_a_plane_can_be_enlarged_even_where_the_mask_fills_it(opened, out):
    page = opened(out, "#case=c1")

    def scale():
        return page.evaluate("document.querySelector('.plane.active svg').getScreenCTM().a")

    whole = scale()
    press(page, "z")
    zoomed = scale()
    press(page, "f")
    assert 1.4 * whole < zoomed < scale() / 1.4
    assert page.locator(".plane:visible").count() == 1


def test_the_wheel_moves_in_proportion(opened, out):
    page = opened(out, "#case=c1")
    press(page, *["ArrowLeft"] * 16, *["ArrowRight"] * 3)
    places = [page.input_value(".plane input")]
    for deltas in ([4] * 24, [4] * 2, [120], [-300]):
        for delta in deltas:
            page.dispatch_event(".frame", "wheel", {"deltaY": delta})
        places.append(page.input_value(".plane input"))
    assert np.diff(np.int64(places)).tolist() == [0, 1, 1, -3]


def test_a_small_screen_shows_a_long_list_whole_names_the_planes_and_the_buttons(opened, out):
    page = opened(out, "#case=halved")
    scroller = page.locator("#scroller").bounding_box()
    tops = page.evaluate(
        "[...document.querySelectorAll('#worklist tbody tr')].map((e) => e.getBoundingClientRect().bottom)"
    )
    assert sum(top <= min(scroller["y"] + scroller["height"], 768) for top in tops) >= 15
    boxes = page.locator(".name, .name button, #scroller")  # not the inline text, which has no clientWidth
    assert not boxes.evaluate_all("(all) => all.some((e) => e.scrollWidth > e.clientWidth + 1)")
    buttons = page.locator("#review").bounding_box()
    assert buttons["y"] + buttons["height"] < 740


def test_print_has_the_whole_list_with_volumes_and_dark_ink_on_the_charts(opened, out):
    page = opened(out)
    # Playwright cannot make Firefox print, so the two kinds of style rule trade places.
    page.evaluate("""() => {
      for (const { media } of document.styleSheets[0].cssRules)
        if (media) media.mediaText = media.mediaText === "print" ? "all" : "print";
    }""")
    last = page.locator("#worklist tbody tr").last
    assert re.search(r"\d mL$", last.inner_text().strip())
    assert last.bounding_box()["y"] < page.locator("#case").bounding_box()["y"]
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(0, 0, 0)"
    chart = np.asarray(Image.open(io.BytesIO(page.locator("#distributions").screenshot())).convert("L"))
    assert (np.median(chart), chart[:, :40].min() < 90) == (255, True)  # the first label


def test_charts_have_titles_and_bad_ends_and_can_be_grouped_by_the_lists_columns(opened, out):
    page = opened(out, "#tab=cohort")
    drawn = base64.b64decode(page.get_attribute("#distributions", "src").partition(",")[2]).decode()
    assert all(words in drawn for words in ("FIU-OD", "higher is worse", "Pairwise Dice", "lower is worse"))
    assert page.locator("#group option").all_text_contents() == ["nothing", "Scanner"]
    page.select_option("#group", label="Scanner")
    page.reload()
    rows = table(out).values()
    expected = [
        [each, "20", str(sum(row["review"] == "true" for row in rows if row["Scanner"] == each)), "0"]
        for each in ("<b>A", "<b>B")
    ]
    assert [row.split() for row in page.locator("#group-counts tr").all_inner_texts()] == expected
    median = np.median([float(row["fiu_od"]) for row in rows if row["Scanner"] == "<b>B"])
    strips = page.locator("#group-charts figure", has_text="FIU-OD").locator("svg")
    assert strips.nth(1).get_attribute("aria-label") == f"median {median:.3f}"


def test_the_reliability_diagram_shows_how_few_voxels_a_bin_has():
    image = charts.reliability({"Map": Curve(x=[0.1, 0.5, 0.9], y=[0.1, 0.5, 0.3], counts=[90_000, 4_321, 18])})
    texts = re.findall("<!-- (.*?) -->", base64.b64decode(image.partition(",")[2]).decode())
    assert ("18" in texts, "4321" in texts, "voxels" in texts) == (True, False, True)
