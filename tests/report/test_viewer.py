"""Judging a border in the page, with a mouse and with fingers, in Chromium and Firefox."""

import base64
import io
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from monai_unc.quality.locate import region_text
from monai_unc.quality.policy import Policy
from monai_unc.records.names import CALIBRATED_MAP
from monai_unc.review.page.page import write_report
from monai_unc.review.page.worklist import most_doubtful_first, worst_class
from monai_unc.runs.folder import RunFolder
from tests.cohorts import write_cohort
from tests.report.reading import as_reader, look, press
from tests.support import ROOT, record, save, volume

pytestmark = pytest.mark.pictures

CT_SHAPE = (48, 40, 24)
#: The Hounsfield values of a phantom's six bars, from the patient's left to their right.
BARS = {"lung": -850, "nodule": -550, "liver": 50, "lesion": 80, "marrow": 500, "cortex": 1100}
LAPTOP, TABLET, UPRIGHT_TABLET, PHONE = (1366, 768), (1024, 768), (768, 1024), (390, 800)
LONG_NOTE = "Oversegmentation towards the diaphragmatic surface, uncharacteristically lobulated"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


@pytest.fixture(scope="module")
def fresh(cli, cohort, labelled_policy, tmp_path_factory):
    """A run under a policy: a CT phantom, a ball that has lost most of itself, and a corrected mask."""
    root = tmp_path_factory.mktemp("viewer")
    write_cohort(root, [1], lambda voxels: np.where(np.indices(voxels.shape)[0] < 9, voxels, voxels - (voxels > 0.5)))
    scans = write_cohort(root, [2])
    phantom = np.full(CT_SHAPE, -1000, np.float32)
    phantom[:, 4:] = np.repeat(list(BARS.values()), 8)[:, None, None]
    phantom[24:32, 20:] = 0.5  # the model is in doubt here
    save(scans / "ct.nii.gz", phantom, np.eye(4))
    out = root / "out"
    cli("run", cohort / "model", scans, "-o", out, "--policy", labelled_policy)
    image, voxels = nib.load(path := out / "case002" / "case002_seg.nii.gz"), np.zeros((20, 20, 16), np.uint8)
    voxels[9:12] = 1
    nib.save(nib.Nifti1Image(voxels, None, image.header), path)
    cli("report", out)
    return out


@pytest.fixture(scope="module")
def stored(cli, tmp_path_factory):
    """An evaluated run of two classes with the slices that 0.3.0 stored, and copies of a case to fill the list."""
    out = shutil.copytree(ROOT / "tests/stored/v0.3.0/nnunet_v2/run", tmp_path_factory.mktemp("stored") / "out")
    cli("report", out)
    folder = RunFolder(out)
    example = most_doubtful_first(folder.records())[0]
    for name in (f"copy{number}" for number in range(30)):
        example.model_copy(update={"case": name}).save(folder.record_file(name))
        folder.slices_file(name).symlink_to(folder.slices_file(example.case))
        folder.volume_file(name, CALIBRATED_MAP).symlink_to(folder.volume_file(example.case, CALIBRATED_MAP))
    write_report(folder)
    return out


@pytest.fixture(scope="module")
def show(browser):
    """Opens a report in the one page that these tests share, on a touch screen. It may raise no error."""
    context, trouble = browser.new_context(has_touch=True), []
    page = context.new_page()
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))

    def open_report(run, address="", screen=LAPTOP):
        page.goto("about:blank")
        page.set_viewport_size({"width": screen[0], "height": screen[1]})
        page.goto((run / "report.html").as_uri() + address)
        return page

    yield open_report
    context.close()
    assert trouble == []


def names(page):
    return page.locator("#worklist tbody tr:not([hidden]) .name").all_text_contents()


def slices(page):
    return [int(caption.split()[1]) for caption in page.locator(".plane figcaption").all_text_contents()]


def on_screen(page, plane, *points):
    """Return where points of a plane, in mm from its top left, lie on the screen."""
    script = """(svg, points) => points.map(([x, y]) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()))
      .map(({ x, y }) => [x, y])"""
    return np.array(page.locator(".frame svg").nth(plane).evaluate(script, points))


def colours(page, *points):
    """Return the colours that the screen shows at points of the axial plane."""
    places = on_screen(page, 0, *points).astype(int)
    (left, top), (width, height) = places.min(axis=0).tolist(), (np.ptp(places, axis=0) + 1).tolist()
    shot = page.screenshot(clip={"x": left, "y": top, "width": width, "height": height})
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"), int)[places[:, 1] - top, places[:, 0] - left]


def drag(page, start, by, button="left"):
    page.mouse.move(*start.tolist())
    page.mouse.down(button=button)
    page.mouse.move(*(start + by).tolist(), steps=2)
    page.mouse.up(button=button)


def touch(page, *fingers):
    """Move each finger from its first point to its second. Only Chromium lets a test move real fingers."""
    paths = np.array([np.linspace(start, end, 5) for start, end in fingers]).swapaxes(0, 1).tolist()
    if page.context.browser.browser_type.name == "chromium":
        device = page.context.new_cdp_session(page)
        for kind, points in zip(["touchStart", *["touchMove"] * 4, "touchEnd"], [*paths, []], strict=True):
            touches = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(points)]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
        return
    script = """(paths) => {
      const frame = document.elementFromPoint(...paths[0][0]).closest(".frame");
      frame.setPointerCapture = () => {};
      const send = (kind, points) => points.forEach(([clientX, clientY], n) => frame.dispatchEvent(
        new PointerEvent(kind, { clientX, clientY, pointerId: n + 9, isPrimary: n === 0, pointerType: "touch" })));
      paths.forEach((points, n) => send(n ? "pointermove" : "pointerdown", points));
      send("pointerup", paths.at(-1));
    }"""
    page.evaluate(script, paths)


def in_view(page, selector):
    """Tell whether an element's top and bottom are on the screen, and neither covered nor scrolled away."""
    script = """(node) => {
      const { left, right, top, bottom } = node.getBoundingClientRect();
      return [top + 3, bottom - 3].every((y) => node.contains(document.elementFromPoint((left + right) / 2, y)));
    }"""
    return page.locator(selector).first.evaluate(script)


def test_every_ct_window_shows_the_scans_own_hounsfield_values(show, fresh):
    page = show(fresh, "#case=ct")
    press(page, "c", "m", "b")
    points = [(44 - 8 * number, 28) for number in range(len(BARS))]

    def check_window():
        level, width = (float(page.inner_text(f"#{name}-value")) for name in ("level", "width"))
        expected = 255 * np.clip((np.array(list(BARS.values())) - level) / width + 0.5, 0, 1)
        np.testing.assert_allclose(colours(page, *points)[:, 0], expected, atol=9)
        return level, width

    for name, window in {"Lung": (-600, 1500), "Bone": (400, 1800), "Liver": (70, 160)}.items():
        page.get_by_role("button", name=name).click()
        assert check_window() == window
    drag(page, on_screen(page, 0, (10, 10))[0], (60, -40), button="right")
    level, width = check_window()
    assert (level < 70, width > 160) == (True, True)
    page.locator("#width").fill("800")
    chosen = check_window()
    assert chosen[1] > 1000
    page.evaluate("location.hash = '#case=case001'")
    page.wait_for_selector("#presets", state="hidden")
    page.get_by_role("button", name="ct", exact=True).click()
    assert check_window() == chosen


def test_the_maps_opacity_goes_down_to_the_bare_scan(show, fresh):
    page = show(fresh, "#case=case001")
    press(page, "m", "b")
    i, j, _ = record(fresh, "case001")["regions"][0]["centre_voxel"]
    tints = []
    for opacity in ("100", "40", "0"):
        page.locator("#opacity").fill(opacity)
        tints.append(np.ptp(colours(page, (19.5 - i, 19.5 - j))))
    assert tints[0] > 1.5 * tints[1] > 10 > 3 * tints[2]


def test_a_click_or_a_tap_takes_the_other_planes_to_that_voxel(show, fresh):
    page = show(fresh, "#case=ct")
    page.mouse.click(*on_screen(page, 0, (5.5, 10.5))[0].tolist())  # the patient's right and front are the high indices
    assert slices(page)[1:] == [30, 43]
    touch(page, on_screen(page, 2, (20.5, 3.5), (20.5, 3.5)))
    assert slices(page) == [21, 20, 43]
    press(page, "c", "m", "b")
    line = colours(page, *((5.5 + offset, 30) for offset in (-0.2, 0, 0.2)))
    assert (line[:, 1] - line[:, 2]).max() > 0
    press(page, "h")
    assert not page.locator(".crosshair").first.is_visible()


def test_the_slices_of_an_earlier_release_are_linked_and_windowed_too(show, stored):
    page = show(stored, "#case=scan10")
    views = json.loads((stored / "scan10" / "scan10_views.json").read_text())
    mark, spacing = views["planes"][0]["regions"][0], views["planes"][0]["spacing"]
    page.mouse.click(*on_screen(page, 0, ((np.array(mark["box"][:2]) + 0.5) * spacing).tolist())[0].tolist())
    for number, plane in zip(slices(page)[1:], views["planes"][1:], strict=True):
        assert number in (plane["regions"][0]["first"], plane["regions"][0]["last"])
    assert ("Stored in one window" in page.inner_text("#window"), page.is_visible("#presets")) == (True, False)
    press(page, "c", "h")
    page.locator("#level").fill("0")
    assert colours(page, (1, 1)).min() > 100


def test_a_zoomed_plane_pans_under_the_mouse_and_fingers_step_zoom_and_pan(show, fresh):
    page = show(fresh, "#case=ct", TABLET)
    press(page, *["ArrowLeft"] * 24)

    def corners():
        return on_screen(page, 0, (0, 0), (48, 40))

    whole = corners()
    middle = whole.mean(axis=0)
    touch(page, (middle, np.add(middle, (0, 60))))
    assert slices(page)[0] == 5
    touch(page, (middle - 20, middle - 60), (middle + 20, middle + 60))
    zoomed = corners()
    np.testing.assert_allclose(np.ptp(zoomed, axis=0), 3 * np.ptp(whole, axis=0), rtol=0.15)
    touch(page, (middle, middle + 30))
    np.testing.assert_allclose(corners() - zoomed, 30, atol=1.5)
    drag(page, middle, -50)
    np.testing.assert_allclose(corners() - zoomed, -20, atol=2.5)
    assert slices(page)[0] == 5


@pytest.mark.parametrize("screen", [LAPTOP, TABLET, UPRIGHT_TABLET, PHONE], ids=str)
def test_the_next_case_opens_with_its_name_verdict_main_reasons_and_pictures_in_view(show, stored, screen):
    page = show(stored, "#case=copy1", screen)
    as_reader(page, "Anna")
    first = page.inner_text("#name")
    page.evaluate("document.getElementById('reasons').scrollIntoView()")
    look(page)
    page.click("[data-decide=edit]")
    assert page.inner_text("#name") != first
    for part in ("#name", "#verdict", "#reasons li:last-child", ".frame", "#level", "[data-decide=accept]"):
        assert in_view(page, part), part
    page.evaluate("localStorage.clear()")


def test_one_plane_is_the_chosen_one_whatever_the_mouse_crossed(show, fresh):
    page = show(fresh, "#case=ct")
    small = np.ptp(on_screen(page, 1, (0, 0), (48, 0))[:, 0])
    page.locator(".frame").nth(2).hover()
    for name in ("Coronal", "Axial", "Coronal"):
        page.get_by_role("button", name=name).click()
        (caption,) = page.locator(".plane:visible figcaption").all_inner_texts()
        assert (caption.split()[0], in_view(page, "#layouts"), in_view(page, "#name")) == (name, True, True)
    assert np.ptp(on_screen(page, 1, (0, 0), (48, 0))[:, 0]) > 1.8 * small
    page.get_by_role("button", name="All planes").click()
    assert page.locator(".plane:visible").count() == 3


def test_a_large_missing_part_has_its_real_size(show, fresh):
    (halved,) = (case for case in RunFolder(fresh).records() if case.case == "case001")
    label = nib.load(fresh.parent / "labels" / "case001.nii.gz").get_fdata() > 0
    missed = np.count_nonzero(label & (volume(fresh, "case001", "seg") == 0))
    assert halved.regions[0].voxels == pytest.approx(missed, rel=0.4)
    assert region_text(halved.regions[0]) in show(fresh, "#case=case001").inner_text("#regions")


def test_the_main_reasons_come_once_each_and_the_first_place_is_in_the_verdicts_structure(show, fresh, stored):
    page = show(fresh, "#case=ct")
    reasons = record(fresh, "ct")["reasons"]
    assert page.locator("#reasons li").count() == 3 < len(reasons)
    page.get_by_role("button", name=f"{len(reasons) - 3} more").click()
    assert len(set(page.locator("#reasons li").all_inner_texts())) == len(reasons)
    page = show(stored)
    for case in (case for case in RunFolder(stored).records() if case.case.startswith("scan")):
        page.dispatch_event(f"tr[data-case={case.case}]", "click")
        assert f"Worst structure: {worst_class(case)}" in page.inner_text("#verdict")
        assert f" {worst_class(case)}: " in page.inner_text("#regions [aria-pressed=true]")
        kinds = [re.sub(r"inner|outer|[\d.]+", "", text) for text in page.locator("#reasons li").all_inner_texts()]
        assert len(set(kinds)) == len(kinds)


def test_a_structures_expected_dice_stands_beside_its_true_dice_and_the_legend_names_the_lines(show, stored):
    page = show(stored, "#case=scan10")
    figures = json.loads((stored / "evaluation.json").read_text())["cases"]["scan10"]
    headings = page.locator("#worklist th").all_text_contents()
    row = dict(zip(headings, page.locator("tr[aria-current] td").all_text_contents(), strict=True))
    assert row["True Dice"] == f"{figures['dice/' + row['Worst structure']]:.2f}" != f"{figures['dice']:.2f}"
    assert f"true Dice {figures['dice/outer']:.2f}" in page.inner_text("#classes li:has-text('outer')")
    assert (
        dashes(page, "label:has-text('Reference labels') path") == dashes(page, ".reference path:not(.halo)") != "none"
    )
    assert page.inner_text("#legend").split() == ["outer", "inner"]


def dashes(page, selector):
    return page.locator(selector).first.evaluate("(line) => getComputedStyle(line).strokeDasharray")


def test_a_corrected_mask_is_outlined_beside_the_models(show, fresh):
    page = show(fresh, "#case=case002")
    widths = [
        page.locator(kind).first.evaluate("(group) => group.getBBox().width / 2") for kind in (".mask", ".original")
    ]
    assert widths[0] == 3 < widths[1]
    assert dashes(page, "label:has-text('Corrected mask') path") == dashes(page, ".mask path:not(.halo)") == "none"
    assert dashes(page, 'label:has-text("Model\'s mask") path') == dashes(page, ".original path:not(.halo)") != "none"
    press(page, "o")
    assert (page.locator(".original").first.is_visible(), page.locator(".mask").first.is_visible()) == (False, True)
    page.dispatch_event("tr[data-case=ct]", "click")
    assert not re.search("Corrected|Model's", page.inner_text("#layers"))


def test_the_cohort_and_the_reasons_are_in_a_clinicians_words(show, fresh, stored):
    page = show(stored, "#tab=cohort")
    sources = page.locator("#cohort img").evaluate_all("(images) => images.map((image) => image.src)")
    drawn = " ".join(
        re.findall("<!-- (.*?) -->", b"".join(base64.b64decode(uri.split(",")[1]) for uri in sources).decode())
    )
    assert all(words in drawn for words in ("Indecision (APE)", "How undecided the model is", "calibration cases"))
    words = f"{drawn} {page.inner_text('#cohort')} {show(fresh, '#case=ct').text_content('#cases')}"
    assert re.findall(r"(?i)\b(?:pass|samples?|rehearsal)\b", words) == []


def test_a_link_opens_its_case_under_any_filter_and_the_search_finds_verdicts(show, fresh):
    page = show(fresh, "#case=case002&only=reject&search=nobody")
    assert (page.inner_text("#name"), names(page)) == ("case002", ["case002"])
    page = show(fresh)
    page.fill("#search", "probably bad")
    assert ("case001" in names(page), "case002" in names(page)) == (True, False)


def test_all_columns_show_many_rows_whose_names_stay_in_view(show, stored):
    page = show(stored, "#columns=all")
    page.evaluate("document.getElementById('scroller').scrollLeft = 5000")
    assert in_view(page, "#worklist tbody tr:nth-child(10) .name")
    assert in_view(page, "#worklist th:last-child")
    press(page, "r")  # the case is out of view, so this only shows it
    assert (in_view(page, ".frame"), page.locator("#review [aria-pressed=true]").count()) == (True, 0)


def test_print_repeats_the_headings_and_keeps_a_notes_words_whole(show, stored):
    page = as_reader(show(stored, "#case=copy1", (1030, 700)), "Anna")
    page.fill("#note", LONG_NOTE)
    page.evaluate("localStorage.clear()")
    # Playwright cannot make Firefox print, so the two kinds of style rule trade places.
    page.evaluate("""() => {
      for (const { media } of document.styleSheets[0].cssRules)
        if (media) media.mediaText = media.mediaText === "print" ? "all" : "print";
    }""")
    script = r"""(cell) => [...cell.textContent.matchAll(/\w+/g)].map(({ 0: word, index }) => {
      const range = new Range();
      range.setStart(cell.firstChild, index);
      range.setEnd(cell.firstChild, index + word.length);
      return range.getClientRects().length;
    })"""
    assert set(page.locator("tr[aria-current] .note").evaluate(script)) == {1}
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    # A browser repeats a table's head on each page if it is unbroken, but leaves out the boxes of buttons.
    assert page.locator("#worklist thead").evaluate("(head) => getComputedStyle(head).breakInside") == "avoid"
    assert page.locator("#worklist th button").first.evaluate("(button) => button.getClientRects().length") == 0


def test_a_tablet_has_undo_large_targets_and_a_way_back_from_any_zoom(show, fresh, browser_name):
    page = as_reader(show(fresh, "#case=ct", TABLET), "Anna")
    if browser_name == "chromium":  # Playwright's touch screen is no coarse pointer to Firefox
        targets = page.locator("button:visible, select:visible, label:visible, input:not([type=checkbox]):visible")
        small = "(all) => all.filter((e) => Math.min(e.offsetWidth, e.offsetHeight) < 32).map((e) => e.outerHTML)"
        assert targets.evaluate_all(small) == []
    press(page, *["ArrowLeft"] * 24)
    middle = on_screen(page, 0, (24, 20))[0]
    touch(page, (middle - 20, middle - 52), (middle + 20, middle + 52))
    touch(page, (middle - 50, middle - 20), (middle + 50, middle + 20))
    touch(page, (middle, np.add(middle, (0, 60))))
    assert slices(page)[0] == 5
    page.check("#zoom")
    page.click("#reset-window")
    assert page.get_attribute(".frame svg", "viewBox") == "0 0 48 40"
    page.click("[data-decide=reject]")
    page.click("#undo")
    assert (page.inner_text("#name"), page.inner_text("#decided")) == ("ct", "0 of 3 decided")
    page.evaluate("localStorage.clear()")


def test_every_flagged_structure_is_named_in_the_verdict_and_marked_in_the_list(show, cli, tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/v0.3.0/nnunet_v2/run", tmp_path / "out")
    policy = Policy.load(out / "applied_policy.json")
    strict = policy.risk.model_copy(update={"min_dice": {"outer": 0.99, "inner": 0.99}})
    policy.model_copy(update={"risk": strict}).save(tmp_path / "strict.json")
    cli("report", out, "--policy", tmp_path / "strict.json")
    page = show(out, "#case=scan10", TABLET)
    flagged = [name for name, part in record(out, "scan10")["classes"].items() if part["review"]]
    assert len(flagged) == 2 == page.locator("#classes .flag").count()
    assert all(name in page.inner_text("#verdict") for name in flagged)
