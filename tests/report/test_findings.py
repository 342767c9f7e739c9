"""The audit, the slices to fix and the lesions in the page, and a result in a notebook."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from monai_unc import load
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
    shown = model(cohort / "images" / "case001.nii.gz", name="scan")._repr_html_()
    assert "scan</bdi>: Not calibrated." in shown and "&lt;i&gt;ball" in shown and "<i>" not in shown
    picture = Image.open(io.BytesIO(base64.b64decode(re.search(r"base64,([^\"]+)", shown)[1])))
    assert picture.width > 900 and len(picture.convert("L").getcolors()) > 100
