import base64
import csv
import io
import re
import shutil
import time

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from monai_unc.io.scan import Geometry, Scan
from monai_unc.review.page.images import most_for_one_of
from monai_unc.review.page.slices import cut_slices
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, noisy, write_cohort
from tests.models.hosts import host
from tests.support import ROOT, record, save, smooth_noise, volume

pytestmark = pytest.mark.pictures

MARKUP = "</script><img src=x onerror=alert(1)>{{ 7*7 }}$\\bad$"


@pytest.fixture(scope="module")
def mixed(cli, cohort, tmp_path_factory):
    """A run ``out`` without a policy: ordinary scans, a noisy one, an empty mask and a broken file."""
    root = tmp_path_factory.mktemp("mixed")
    scans = write_cohort(root, range(100, 104))
    write_cohort(root, [104], lambda voxels: noisy(noisy(voxels)))
    write_cohort(root, [105], lambda voxels: voxels - 5)
    write_cohort(root, [106])
    (scans / "case106.nii.gz").write_bytes(b"broken")
    cli("run", cohort / "model", scans, "-o", root / "out", *RECIPE, code=1)
    cli("calibrate", cohort / "out", "-o", root / "policy.json", "--false-alarm", 0.1, "--labels", cohort / "labels")
    return root


@pytest.fixture
def flagged(cli, mixed, tmp_path):
    out = shutil.copytree(mixed / "out", tmp_path / "out")
    cli("report", out, "--policy", mixed / "policy.json")
    return out


def names(page):
    return page.locator("#worklist tbody tr:visible .name").all_inner_texts()


def test_the_worklist_puts_failed_and_empty_first_and_sorts_and_filters(opened, mixed):
    page = opened(mixed / "out")
    assert "Nothing is calibrated" in page.inner_text("#uncalibrated")
    assert "monai-unc calibrate" in page.inner_text("#uncalibrated")
    scores = {f"case{n}": record(mixed / "out", f"case{n}")["scores"] for n in range(100, 105)}
    assert names(page) == ["case106", "case105", *sorted(scores, key=lambda case: -scores[case]["risk"])]
    assert page.inner_text("#flag") == "Failed"
    assert "case106.nii.gz" in page.inner_text("#reasons")
    assert page.locator(".plane").count() == 0

    page.get_by_role("button", name="FIU-OD").click()
    assert names(page)[2:] == sorted(scores, key=lambda case: scores[case]["fiu_od"])
    for _ in range(2):
        page.locator("#worklist th").get_by_role("button", name="Case").click()
    assert names(page) == [f"case{n}" for n in range(106, 99, -1)]
    page.fill("#search", "CASE102")
    assert (names(page), page.inner_text("#name")) == (["case102"], "case102")
    page.fill("#search", "")
    page.select_option("#only", "empty")
    assert names(page) == ["case105"]


def test_a_case_opens_on_its_first_region_and_steps_through_the_others_and_every_slice(opened, mixed):
    page = opened(mixed / "out")
    page.get_by_role("button", name="case101").click()
    regions = record(mixed / "out", "case101")["regions"]
    assert page.locator("#regions button").count() == len(regions) > 1
    for region in [*regions, regions[0]]:
        i, j, k = (each + 1 for each in region["centre_voxel"])
        captions = [f"Axial {k} of 16", f"Coronal {j} of 20", f"Sagittal {i} of 20"]
        assert (page.locator(".plane figcaption").all_inner_texts(), page.locator(".region").count()) == (captions, 3)
        page.keyboard.press("g")
    seen = set()
    for key in ["ArrowLeft"] * 16 + ["ArrowRight"] * 16:
        page.keyboard.press(key)
        seen.add(int(page.inner_text(".plane figcaption").split()[1]) - 1)
    assert seen >= set(np.nonzero(volume(mixed / "out", "case101", "seg"))[2].tolist())
    assert "does not prove the mask right" in page.inner_text("#viewer")
    band = record(mixed / "out", "case101")["classes"]["class_1"]["membership"]
    assert len(page.get_attribute("#band polygon", "points").split()) == 2 * len(band["depth"])
    page.keyboard.press("ArrowUp")
    assert page.inner_text("#name") == names(page)[names(page).index("case101") - 1]


def test_on_screen_a_ball_is_round_and_its_outline_and_doubt_lie_on_it(cli, opened, cohort, tmp_path):
    spacing = np.array([1.0, 2.0, 4.0])
    distance = np.linalg.norm((np.indices((80, 50, 20)).T - (30, 30, 8)) * spacing, axis=-1).T
    scan = save(tmp_path / "ball.nii.gz", np.float32(np.clip((22 - distance) / 4, 0, 1)), np.diag([*spacing, 1]))
    cli("run", cohort / "model", scan, "-o", tmp_path / "out", *RECIPE)
    page = opened(tmp_path / "out")
    page.uncheck("#show-region")

    def shown(plane, mask, uncertainty):
        page.set_checked("#show-mask", mask)
        page.set_checked("#show-uncertainty", uncertainty)
        shot = page.locator(".frame svg").nth(plane).screenshot(style=".letter { display: none }")
        return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"), dtype=int)

    for plane in range(3):
        plain = shown(plane, False, False)
        assert np.ptp(plain, axis=-1).max() < 8
        ball = np.argwhere(plain[..., 0] > plain.max() / 2)
        assert np.ptp(ball[:, 0]) == pytest.approx(np.ptp(ball[:, 1]), rel=0.12)
        outline = np.argwhere(np.ptp(shown(plane, True, False), axis=-1) > 60)
        np.testing.assert_allclose([outline.min(0), outline.max(0)], [ball.min(0), ball.max(0)], atol=8)
        np.testing.assert_allclose(outline.min(0) + outline.max(0), ball.min(0) + ball.max(0), atol=3)
        assert np.ptp(shown(plane, False, True), axis=-1).max() > 20


def test_another_policy_flags_every_file_anew_without_the_model(opened, flagged, cli):
    with (flagged / "scores.csv").open() as stream:
        table = {row["case"]: row["review"] == "true" for row in csv.DictReader(stream)}
    assert table == {case: record(flagged, case)["review"] for case in table}
    assert table["case104"]
    assert not all(table.values())
    first = (flagged / "report.html").read_bytes()
    cli("report", flagged)
    assert (flagged / "report.html").read_bytes() == first

    page = opened(flagged)
    assert page.locator("#uncalibrated").count() == 0
    page.select_option("#only", label="All that need review")
    assert set(names(page)) == {case for case, review in table.items() if review}
    page.get_by_role("button", name="case104").click()
    assert "The image is unfamiliar" in page.inner_text("#reasons")
    assert "Higher than 20 of 20 calibration cases" in page.inner_text("#among")
    assert "expected Dice" in page.inner_text("#classes")
    assert "nine masks in ten" in page.inner_text("#details")
    assert "How much the mask wavers" in page.inner_text("#details")
    assert (
        page.locator("image.calibrated_error:visible").count() == 3 > page.locator("image.uncertainty:visible").count()
    )
    page.keyboard.press("u")
    assert page.locator("image.uncertainty:visible").count() == 3 > page.locator(".calibrated_error:visible").count()


def test_a_policy_of_another_recipe_changes_nothing(cli, flagged, mixed, tmp_path):
    other = tmp_path / "other.json"
    other.write_text((mixed / "policy.json").read_text().replace('"seed": 0', '"seed": 1'))
    before = {path: path.read_bytes() for path in flagged.rglob("*.*")}
    assert "seed was 1 and is 0" in cli("report", flagged, "--policy", other, code=2)
    assert {path: path.read_bytes() for path in flagged.rglob("*.*")} == before
    assert "not the output folder of a run" in cli("report", tmp_path / "nowhere", code=2)
    assert not (tmp_path / "nowhere").exists()


def test_evaluate_adds_its_curves_and_the_worst_unflagged_masks(cli, opened, flagged, mixed, cohort, few_resamples):
    cli("evaluate", flagged, "--labels", mixed / "labels", "--ood", cohort / "out")
    page = opened(flagged)
    page.get_by_role("button", name="Cohort").click()
    assert page.locator(".charts h3").all_inner_texts() == [
        "Can the colours be trusted?",
        "How much error is left after review?",
        "Are unfamiliar scans noticed?",
    ]
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    worst = [row.split() for row in page.locator("#worst tbody tr").all_inner_texts()]
    assert {row[0] for row in worst} == {each.case for each in RunFolder(flagged).records() if not each.review}
    assert [row[1] for row in worst] == sorted(row[1] for row in worst)
    page.locator("#worst button").first.click()
    assert page.locator("#name").is_visible()
    assert page.inner_text("#name") == worst[0][0]
    assert page.locator(".reference path").count() > 0
    for image in page.locator("#cohort img").all():
        assert str(cohort.parent) not in base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()
    assert str(cohort.parent) not in (flagged / "report.html").read_text()
    assert "Against the unfamiliar scans." in page.inner_text("#cohort")


def test_no_folders_name_reaches_the_page_or_the_table(cli, cohort, tmp_path, monkeypatch, few_resamples):
    monkeypatch.chdir(tmp_path)
    scans = write_cohort(tmp_path / "Doe, J. (Secret1)", [1, 2])
    (scans / "case002.nii.gz").write_bytes(b"broken")
    (scans / "Secret2 visit").mkdir()
    rows = [
        "case,image",
        "a,case001.nii.gz",
        "b,case002.nii.gz",
        "c,Secret2 visit",
        "d,Secret3 gone/x.nii",
        "e,Secret4",
    ]
    (scans / "cases.csv").write_text("\n".join(rows))
    out, model = tmp_path / "Secret5 out", shutil.copytree(cohort / "model", tmp_path / "Secret6")
    cli("run", model, scans / "cases.csv", "-o", out.name, *RECIPE, code=1)
    labels = shutil.copytree(scans.parent / "labels", tmp_path / "Secret7. labels")
    (labels / "case001.nii.gz").rename(labels / "a.nii.gz")
    cli("evaluate", out.name, "--labels", labels, "--ood", out)
    (labels / "a.nii.gz").write_bytes(b"broken")
    cli("report", out.name)
    page, table = (out / "report.html").read_text(), (out / "scores.csv").read_text()
    assert re.findall(rf".{{30}}(?:Secret\d|Doe, J|{tmp_path.name})", page + table) == []
    assert "case002.nii.gz: the file cannot be read" in table
    assert "The pictures cannot be shown: a.nii.gz" in page


def test_a_picture_is_one_plane_and_names_stay_text(cli, opened, tmp_path):
    case = "it's &lt;b&gt; {{ 1 }} $x"
    Image.fromarray(np.uint8(255 * (smooth_noise((40, 60)) > 0))).save(tmp_path / f"{case}.png")
    classes = '{"background": 0, "' + MARKUP.replace("\\", "\\\\") + '": 1}'
    model = host(tmp_path / "model", dims=2)
    cli("run", model, tmp_path / f"{case}.png", "-o", tmp_path / "out", *RECIPE, "--classes", classes)
    page = opened(tmp_path / "out")
    assert (page.inner_text("#name"), page.inner_text("#classes bdi")) == (case, MARKUP)
    assert page.locator("#worklist th").last.inner_text() == MARKUP
    assert (page.locator(".plane").count(), page.locator(".letter").count()) == (1, 0)
    assert page.get_attribute(".frame svg", "viewBox") == "0 0 60 40"
    assert Image.open(tmp_path / "out" / case / f"{case}_preview.png").width > 600


def test_a_mask_is_never_drawn_on_another_scan(cli, opened, cohort, tmp_path):
    scans, out = write_cohort(tmp_path, [1]), tmp_path / "out"
    cli("run", cohort / "model", scans, "-o", out, *RECIPE)
    first = (out / "report.html").read_bytes()
    write_cohort(tmp_path, [1], noisy)
    cli("report", out)
    assert (out / "report.html").read_bytes() == first

    cli("calibrate", cohort / "out", "-o", tmp_path)
    flagged = shutil.copytree(out, tmp_path / "flagged")
    cli("report", flagged, "--policy", tmp_path / "policy.json")
    scans_shown = [set(re.findall('"scan":"(.*?)"', (each / "report.html").read_text())) for each in (flagged, out)]
    assert set() < scans_shown[0] <= scans_shown[1]
    assert opened(flagged).locator("image.calibrated_error").count() == 3

    RunFolder(out).slices_file("case001").unlink()
    cli("report", out)
    page = opened(out)
    assert "moved or changed" in page.inner_text("#problem")
    assert (page.locator("image.scan").count(), page.locator("image.uncertainty").count()) == (0, 3)
    write_cohort(tmp_path, [1])
    cli("report", out)
    assert (out / "report.html").read_bytes() == first


def test_a_stored_run_without_pictures_gets_its_report(cli, opened, tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "stored" / "v0.1.0", tmp_path / "v1")
    cli("report", stored / "run")
    assert "holds no copy" in opened(stored / "run").inner_text("body")
    cli("report", stored / "run", "--policy", stored / "policy.json")
    assert "calibration cases" in opened(stored / "run").inner_text("#among")


def test_500_ct_sized_cases_stay_under_50_mb_and_open_in_seconds(cli, opened, flagged):
    geometry = Geometry.from_affine((512, 512, 40), np.diag([0.8, 0.8, 5, 1]))
    blob = 2 - np.linalg.norm(np.indices((32, 32, 40)).T - (14, 16, 20), axis=-1).T / 9
    organ = ndimage.zoom(blob + 0.1 * smooth_noise(blob.shape), (16, 16, 1), order=1)
    voxels = 60 * organ + np.random.default_rng(0).normal(0, 20, organ.shape)
    doubt = np.float32(0.5 * np.exp(-50 * (organ - 1) ** 2))
    scan, maps = Scan(np.float32(voxels[None]), geometry), {"uncertainty": doubt, "calibrated_error": doubt}
    views = cut_slices(geometry, scan, np.uint8(organ > 1), [[1]], maps, budget=most_for_one_of(500))
    folder = RunFolder(flagged)
    example = next(folder.records())
    (slices := flagged.parent / "views.json").write_text(views.model_dump_json())
    assert 500 * slices.stat().st_size > 400e6
    for name in (f"ct{number}" for number in range(493)):
        example.model_copy(update={"case": name}).save(folder.record_file(name))
        folder.slices_file(name).symlink_to(slices)
    cli("report", flagged)
    assert (flagged / "report.html").stat().st_size < 50e6
    assert "cannot be shown" not in (flagged / "report.html").read_text()
    start = time.perf_counter()
    page = opened(flagged)
    page.locator("#worklist .name button").last.click()
    page.wait_for_selector(".plane input:enabled >> nth=2")
    assert time.perf_counter() - start < 10
    assert len(names(page)) == 500
