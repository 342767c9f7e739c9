"""The audit, the slices to fix and the lesions in the page, and a result in a notebook."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from monai_unc import load
from monai_unc.records.results import CaseRecord
from monai_unc.review.page.page import write_report
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, write_cohort
from tests.report.reading import press
from tests.support import overwrite_mask, record, save, table, volume

pytestmark = pytest.mark.pictures

NAMED = ["--classes", json.dumps({"background": 0, "<i>tumour": 1})]
SMALL = (slice(3, 6), slice(24, 27), slice(14, 17))


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


@pytest.fixture(scope="module")
def out(cli, cohort, tmp_path_factory):
    """Four balls, one of them corrected; and ``spots``, with two lesions and two doubtful slices."""
    root = tmp_path_factory.mktemp("findings")
    image = np.full((24, 32, 20), -1, np.float32)
    image[10:20, 6:16, 3:12] = image[SMALL] = 2
    image[10:20, 6:16, 5], image[10:15, 6:16, 9] = 0.5, 0.5
    save(write_cohort(root, range(4)) / "spots.nii.gz", image, np.diag([-1, 1, 1, 1]))
    cli("run", cohort / "model", root / "images", "-o", root / "out", *RECIPE, *NAMED)
    overwrite_mask(root / "out", "case000", volume(root / "out", "case000", "seg") * np.uint8(np.arange(16) < 8))
    cli("report", root / "out", "--audit", 2)
    return root / "out"


def test_a_key_steps_through_the_slices_to_fix_which_the_slider_marks(opened, out):
    page, numbers = opened(out, "#case=spots"), [found["index"] + 1 for found in record(out, "spots")["slices"]]
    assert numbers[:2] == [6, 10] and page.locator(".plane").first.locator(".track i").count() == len(numbers)
    shown = []
    for key in ("s", "s", "Shift+S"):
        press(page, key)
        shown.append(page.locator(".plane figcaption").first.inner_text())
    assert shown == ["Axial 6 of 20", "Axial 10 of 20", "Axial 6 of 20"]


def test_a_click_on_a_lesion_shows_it_in_a_box_in_every_plane(opened, out):
    page = opened(out, "#case=spots")
    page.click("#lesions button:has-text('<i>tumour, 0.03 mL')")
    assert page.locator(".plane figcaption").all_inner_texts() == [
        "Axial 16 of 20",
        "Coronal 26 of 32",
        "Sagittal 5 of 24",
    ]
    for plane in page.locator(".plane").all():
        box, outline = (plane.locator(part).last.bounding_box() for part in (".region", ".mask path"))
        for start, size in (("x", "width"), ("y", "height")):
            assert box[start] + box[size] / 2 == pytest.approx(outline[start] + outline[size] / 2, abs=2)


def test_the_audit_leads_the_unflagged_cases_and_a_correction_has_both_volumes(opened, out):
    page, rows = opened(out, "#only=audit"), table(out)
    drawn = {case for case, row in rows.items() if row["audit"] == "true"}
    listed = page.eval_on_selector_all(
        "#worklist tbody tr", "(rows) => rows.map((row) => [row.dataset.case, row.hidden])"
    )
    assert {case for case, _ in listed[:2]} == drawn == {case for case, hidden in listed if not hidden}
    assert page.is_visible("#drawn")
    volumes = (float(rows["case000"][f"{column}_<i>tumour"]) for column in ("model_volume_ml", "volume_ml"))
    assert "{:.2f} mL, corrected to {:.2f} mL".format(*volumes) in opened(out, "#case=case000").inner_text("#classes")


def test_a_notebook_shows_a_results_verdict_and_preview(cohort):
    model = load(cohort / "model", samples=2, classes={"background": 0, "<i>ball": 1})
    result = model(cohort / "images" / "case001.nii.gz", name="scan")
    shown, flag = result._repr_html_(), "Review" if result.review else "Not calibrated"
    assert f"scan</bdi>: {flag}." in shown and "&lt;i&gt;ball" in shown and "<i>" not in shown
    picture = Image.open(io.BytesIO(base64.b64decode(re.search(r"base64,([^\"]+)", shown)[1])))
    assert picture.width > 900 and len(picture.convert("L").getcolors()) > 100


def box_of(page, plane):
    """Return the width and height of the pink box in a plane, in mm."""
    return (
        page.locator(".plane").nth(plane).locator(".region").evaluate("(r) => [r.getBBox().width, r.getBBox().height]")
    )


def rewritten(out, case, tmp_path, change):
    """Copy a run, change the JSON of one case in place, and write the page from it."""
    folder = RunFolder(shutil.copytree(out, tmp_path / "out"))
    change(stored := record(out, case))
    folder.save(folder.record_file(case), CaseRecord.model_validate(stored))
    write_report(folder)
    return folder.path


@pytest.fixture(scope="module")
def thick(cli, cohort, tmp_path_factory):
    """An evaluated scan with slices of 6 mm: a slab in doubt at two far corners, and 35 specks."""
    root, affine = tmp_path_factory.mktemp("thick"), np.diag([-1, -1, 6, 1])
    image = np.full((96, 96, 40), -1, np.float32)
    image[10:80, 10:60, 3:6] = image[4:74:2, 90, 8] = 2
    image[10:30, 10:22, 3], image[70:80, 45:60, 5] = 0.5, 0.5
    reference = np.zeros(image.shape, np.uint8)
    reference[10:60, 10:60, 3:5] = 1
    save(root / "labels" / "slab.nii.gz", reference, affine)
    cli("run", cohort / "model", save(root / "slab.nii.gz", image, affine), "-o", root / "out", *RECIPE, *NAMED)
    cli("evaluate", root / "out", "--labels", root / "labels")
    return root / "out"


@pytest.mark.parametrize("has_boxes", [True, False], ids=["today", "0.4.0"])
def test_a_key_steps_through_the_lesions_each_in_its_own_box_and_named(opened, thick, tmp_path, has_boxes):
    def as_stored_earlier(stored):
        stored["lesions"] = [lesion | {"box": None} for lesion in stored["lesions"]]
        stored["classes"]["<i>tumour"]["lesion_count"] = None

    page = opened(thick if has_boxes else rewritten(thick, "slab", tmp_path, as_stored_earlier))
    press(page, "p")
    assert re.match(r"Lesion 1 of \d+ listed: <i>tumour, 6\d\.\d mL", page.inner_text("#lesion-step"))
    np.testing.assert_allclose(
        [box_of(page, 0), box_of(page, 1)], [(71, 51), (71, 24)], atol=0.1
    )  # half a voxel around
    page.click("[data-step-lesion='1']")
    assert page.inner_text("#lesion-step").startswith("Lesion 2 of") and box_of(page, 1) == [2, 12]


def test_the_lists_are_whole_and_give_the_true_count_and_the_references_volume(opened, thick, tmp_path):
    def with_more_pieces(stored):
        stored["classes"]["<i>tumour"]["lesion_count"] = 5000

    page = opened(rewritten(thick, "slab", tmp_path, with_more_pieces))
    page.set_viewport_size({"width": 1024, "height": 768})
    assert "The mask has 5,000 pieces of <i>tumour" in page.inner_text("#lesion-counts")
    assert page.locator("#lesions li").count() >= 30
    clipped = "(all) => all.filter((e) => e.scrollHeight > e.clientHeight + 2).map((e) => e.id)"
    assert page.locator("#classes, #lesions, #reasons").evaluate_all(clipped) == []
    assert "reference volume 30.0 mL" in page.inner_text("#classes")  # 50 x 50 x 12 mm


def test_the_slice_key_keeps_its_order_and_brings_the_doubt_into_a_zoomed_view(opened, thick, tmp_path):
    def flagged(stored):
        stored |= {"review": True, "slices": [{"index": 3, "risk": 0.3}, {"index": 5, "risk": 0.2}]}

    page = opened(rewritten(thick, "slab", tmp_path, flagged))
    press(page, "z")
    for position, (number, corners) in enumerate({4: [(10, 10), (30, 22)], 6: [(70, 45), (80, 60)]}.items(), 1):
        press(page, "s")
        assert page.inner_text("#slice-step") == f"Slices to fix: {position} of 2"
        assert page.inner_text(".plane figcaption") == f"Axial {number} of 40"
        start, lengths = np.reshape(page.get_attribute(".frame svg", "viewBox").split(), (2, 2)).astype(float)
        assert ((start <= corners) & (corners <= start + lengths)).all()
        press(page, "ArrowRight", "ArrowRight")


def test_an_unflagged_case_has_no_slices_to_fix_and_an_unchecked_one_says_so(opened, out, tmp_path):
    page = opened(rewritten(out, "spots", tmp_path / "a", lambda stored: stored.update(review=False)), "#case=spots")
    assert "Least certain slices" in page.inner_text("#case") and "to fix" not in page.inner_text("#case")

    def unchecked(stored):
        stored |= {"review": None, "findings": [{"kind": "not_checked"}], "scores": stored["scores"] | {"risk": None}}

    page = opened(rewritten(out, "spots", tmp_path / "b", unchecked), "#case=spots")
    assert page.inner_text("#verdict").startswith("Nothing was checked")
    assert page.inner_text("#case").count("Nothing was checked") == 1


def test_a_slice_that_the_page_lacks_gets_a_sign_and_a_double_click_moves_no_plane(opened, thick, browser_name):
    page = opened(thick)
    captions, sign, coronal = (
        page.locator(".plane figcaption"),
        page.locator(".sign").first,
        page.locator(".frame").nth(1),
    )
    before, size = captions.all_text_contents(), coronal.bounding_box()
    near_the_top = {"x": size["width"] / 2, "y": size["height"] / 5}
    coronal.dblclick(position=near_the_top)
    if browser_name == "firefox":  # Playwright sends it only the two clicks
        coronal.dispatch_event("dblclick")
    assert (captions.all_text_contents(), page.locator(".plane:visible").count()) == (before, 1)
    assert not page.is_checked("#show-crosshair")
    press(page, "f")
    coronal.click(position=near_the_top)
    wanted, away = map(
        int, re.fullmatch(r"This page lacks slice (\d+)\. This one is (\d+) mm away\.", sign.inner_text()).groups()
    )
    assert wanted > 30 and away == 6 * (wanted - int(captions.first.inner_text().split()[1]))
    press(page, "1", "ArrowRight")
    assert sign.inner_text() == "This page has no further slice."
    press(page, "p")
    assert not sign.is_visible()
    press(page, "2", *["ArrowRight"] * 3)
    page.locator(".plane input").nth(1).fill(page.locator(".plane input").nth(1).get_attribute("max"))
    assert page.locator(".sign").nth(1).inner_text().startswith("A jump of")
