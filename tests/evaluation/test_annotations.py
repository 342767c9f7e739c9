"""Labels as annotation tools save them."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from PIL import Image

from monai_unc import UncertaintyError, load
from monai_unc.io.case import Case
from monai_unc.io.label_matching import LabelScheme, TrueMask
from monai_unc.io.labels import Labels
from monai_unc.io.scan import LPS_TO_RAS, Geometry
from monai_unc.quality.evaluation.metrics import case_figures
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import SavedClass, SavedMaps
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.masks import compare_with_labels
from tests.cohorts import write_cohort
from tests.models.nnunet_folders import v2_folder, write_case
from tests.support import oblique_affine, save, volume

CASE = Case("scan", ())
AFFINE = oblique_affine([0.8, 1.0, 2.0])
GRID = Geometry.from_affine((12, 10, 8), AFFINE)
ORGANS = LabelScheme({"left_kidney": [1], "tumour": [2]})
TRUE = np.zeros(GRID.shape, np.uint8)
TRUE[2:9, 1:8, 2:7], TRUE[4:6, 3:6, 3:5] = 1, 2
SWAPPED = np.uint8([0, 2, 1])[TRUE]
FLAT, PICTURE = TRUE[..., 3:4], Geometry.without_spacing((12, 10), (1, 1), is_picture=True)


def write_nrrd(path, layers, fields, affine=AFFINE):
    """Write ``(i, j, k)`` or a list of such layers, with the layer as the first axis as Slicer and MITK have it."""
    voxels = np.asarray(layers, np.uint8)
    *axes, origin = (f"({x},{y},{z})" for x, y, z in (LPS_TO_RAS @ affine)[:3].T)
    layered = voxels.ndim == 4
    header = {
        "type": "unsigned char",
        "dimension": voxels.ndim,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, voxels.shape)),
        "space directions": " ".join(["none", *axes] if layered else axes),
        "kinds": "list domain domain domain" if layered else "domain domain domain",
        "encoding": "raw",
        "space origin": origin,
    }
    lines = [f"{key}: {value}" for key, value in header.items()] + [f"{key}:={value}" for key, value in fields.items()]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("\n".join(["NRRD0004", *lines, "", ""]).encode() + voxels.tobytes("F"))


def slicer(folder, layers, *segments, affine=AFFINE, name="scan.seg.nrrd"):
    """Each segment is its name, and then its value and its layer where the file states them."""
    fields = {
        f"Segment{number}_{key}": value
        for number, segment in enumerate(segments)
        for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=False)
    }
    write_nrrd(folder / name, layers, fields, affine)


def moved(*start):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), start)


def mitk(folder):
    groups = [{"labels": [{"name": "tumour", "value": 1}]}, {"labels": [{"name": "left kidney", "value": 2}]}]
    fields = {"org.mitk.multilabel.segmentation.labelgroups": json.dumps(groups)}
    write_nrrd(folder / "scan.nrrd", [TRUE == 2, 2 * (TRUE > 0)], fields)


def older_mitk(folder):
    label = (
        r'<?xml version="1.0" ?>\n<Label><property key="name" type="StringProperty"><string value="{}" /></property>'
        r'<property key="value" type="UShortProperty"><unsigned value="{}" /></property></Label>\n'
    )
    names = enumerate(["Exterior", "tumour", "left_kidney"])
    write_nrrd(
        folder / "scan.nrrd", SWAPPED, {f"org.mitk.label_000_{n:05}": label.format(name, n) for n, name in names}
    )


def itk_snap(folder):
    save(folder / "site" / "scan.nii.gz", SWAPPED, AFFINE)
    rows = [
        f'    {n}   255    0    0   1  1  1    "{name}"'
        for n, name in enumerate(["Clear Label", "tumour", "left kidney"])
    ]
    (folder / "study.label").write_bytes("\r\n".join(["####", "# ITK-SnAP Label Description File", *rows]).encode())


def stated_names(folder):
    slicer(folder, SWAPPED, ("Läsion", 1, 0), ("Niere", 2, 0))
    (folder / "segment_names.json").write_text(json.dumps({"läsion": "tumour", "Niere": 1}))


def cropped_and_turned(folder):
    turned = nib.Nifti1Image(TRUE[1:, 1:8, 2:7], moved(1, 1, 2)).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(turned, folder / "scan-Segmentation-label.nii.gz")


def with_a_third_value():
    voxels = TRUE.copy()
    voxels[0] = 3
    return voxels


NAMED = [("Tumor", 1, 0), ("Kidney left", 2, 0)]
VOLUMES = {
    "other values": lambda folder: slicer(folder, SWAPPED, *NAMED),
    "layers": lambda folder: slicer(folder, [TRUE == 2, TRUE > 0], ("tumour", 1, 0), ("left_kidney", 1, 1)),
    "before Slicer 4.11": lambda folder: slicer(folder, [TRUE > 0, TRUE == 2], ["left_kidney"], ["tumour"]),
    "cropped": lambda folder: slicer(folder, SWAPPED[2:9, 1:8, 2:7], *NAMED, affine=moved(2, 1, 2)),
    "padded": lambda folder: slicer(folder, np.pad(SWAPPED, 1), *NAMED, affine=moved(-1, -1, -1)),
    "pieces": lambda folder: slicer(folder, SWAPPED, ("tumour_2", 1, 0), NAMED[1], name="scan_Segmentation.seg.nrrd"),
    "unnamed": lambda folder: slicer(folder, TRUE, ("Segment_1", 1, 0), ("Segment_2", 2, 0)),
    "one more": lambda folder: slicer(
        folder, with_a_third_value(), ("left kidney", 1, 0), ("tumour", 2, 0), ("rib", 3, 0)
    ),
    "channels": lambda folder: save(folder / "scan.nii.gz", np.uint8(np.stack([TRUE == 1, TRUE == 2], -1)), AFFINE),
    **{write.__name__: write for write in (mitk, older_mitk, itk_snap, stated_names, cropped_and_turned)},
}


@pytest.mark.parametrize("form", VOLUMES)
def test_each_tools_volume_gives_the_plain_labels(tmp_path, form):
    VOLUMES[form](tmp_path)
    assert np.array_equal(Labels(tmp_path).true_mask(CASE, GRID, ORGANS).voxels, TRUE)


REFUSED = {
    "has Tumeur, Rein, but the model's classes": lambda folder: slicer(
        folder, SWAPPED, ("Tumeur", 1, 0), ("Rein", 2, 0)
    ),
    "has cyst, but": lambda folder: slicer(folder, TRUE, ("left_kidney", 1, 0), ("cyst", 2, 0)),
    "has Segment_2, but": lambda folder: slicer(folder, SWAPPED, ("tumour", 1, 0), ("Segment_2", 2, 0)),
    "has Segment_1, Segment_2, but": lambda folder: slicer(
        folder, [TRUE == 1, TRUE == 2], ["Segment_1"], ["Segment_2"]
    ),
    "left_kidney lies where they have tumour": lambda folder: slicer(
        folder, SWAPPED, ("Segment_1", 1, 0), ("Segment_2", 2, 0)
    ),
    "position differs": lambda folder: slicer(folder, SWAPPED[2:9], *NAMED, affine=moved(2.5, 0, 0)),
    "beyond the scan's edge": lambda folder: slicer(folder, SWAPPED, *NAMED, affine=moved(6, 0, 0)),
    "its size, spacing": lambda folder: save(folder / "scan.nii.gz", TRUE[:11, :9], AFFINE),  # of another scan
    "Every voxel": lambda folder: slicer(folder, np.ones_like(TRUE), ("ignore", 1, 0)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_could_mean_several_things_is_refused(tmp_path, cause):
    REFUSED[cause](tmp_path)
    with pytest.raises(UncertaintyError, match=cause):
        compare_with_labels(CASE, TRUE, GRID, Labels(tmp_path), ORGANS)


def test_a_model_without_names_needs_each_name_to_keep_its_number(tmp_path):
    slicer(tmp_path, TRUE, ("kidney", 1, 0), ("tumour", 2, 0))
    slicer(tmp_path, TRUE == 2, ("tumour", 1, 0), name="other.seg.nrrd")
    labels, numbered = Labels(tmp_path), LabelScheme({"class_1": [1], "class_2": [2]})
    assert np.array_equal(labels.true_mask(CASE, GRID, numbered).voxels, TRUE)
    with pytest.raises(UncertaintyError, match=r"tumour is 2 in .* and 1 in"):
        labels.true_mask(Case("other", ()), GRID, numbered)


def test_a_class_without_a_segment_is_absent_and_the_user_is_told(tmp_path):
    slicer(tmp_path, TRUE == 2, ("tumour", 1, 0))
    labels = Labels(tmp_path)
    assert np.array_equal(labels.true_mask(CASE, GRID, ORGANS).voxels, 2 * (TRUE == 2))
    assert "do not name left_kidney" in labels.notes()[0]


@pytest.mark.parametrize(
    "scheme",
    [LabelScheme({"a": [1, 2], "b": [2, 3]}), LabelScheme({"a": [1], "b": [2]}, channelled=True)],
    ids=["regions", "channels"],
)
def test_segments_overlap_where_the_models_classes_can(tmp_path, scheme):
    layers = np.random.default_rng(0).random((2, *GRID.shape)) < 0.5
    slicer(tmp_path, layers[::-1], ("b", 1, 0), ("a", 1, 1))
    truth = compare_with_labels(
        CASE, TRUE[None].repeat(2, 0) if scheme.channelled else TRUE, GRID, Labels(tmp_path), scheme
    )
    for name, layer in zip("ab", layers, strict=True):
        assert np.array_equal(truth.true.voxels(name), np.flatnonzero(layer))


def test_other_names_for_the_same_voxels_are_other_labels(tmp_path):
    itk_snap(tmp_path)
    named = Labels(tmp_path).digest(CASE)
    (tmp_path / "study.label").unlink()
    assert Labels(tmp_path).digest(CASE) != named


def indexed(path, labels, palette):
    path.parent.mkdir(exist_ok=True)
    image = Image.fromarray(labels[..., 0].T)
    image.putpalette(np.ravel(palette).tolist())
    image.save(path)


VOC = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]


def labelme(folder):
    for name in ("SegmentationClass", "SegmentationObject"):
        indexed(folder / name / "scan.png", SWAPPED[..., 3:4], VOC)
    (folder / "class_names.txt").write_text("_background_\ntumour\nleft_kidney")


def labelme_one_picture(folder):
    indexed(folder / "scan_json" / "label.png", SWAPPED[..., 3:4], VOC)
    (folder / "scan_json" / "label_names.txt").write_text("_background_\ntumour\nleft_kidney\n")


def cvat(folder):
    (folder / "SegmentationClass").mkdir()
    colours = np.uint8([(0, 0, 0), (250, 50, 83), (51, 221, 255)])
    Image.fromarray(colours[FLAT[..., 0].T]).save(folder / "SegmentationClass" / "scan.png")
    rows = ["# label:color_rgb:parts:actions", "tumour:51,221,255::", "background:0,0,0::", "left kidney:250,50,83::"]
    (folder / "labelmap.txt").write_text("\n".join(rows))


PICTURES = {
    "coloured": lambda folder: indexed(folder / "scan.png", FLAT, VOC),
    "grey": lambda folder: indexed(folder / "scan.png", FLAT, [[0] * 3, [128] * 3, [255] * 3]),
    "all black": lambda folder: indexed(folder / "scan.png", FLAT, [[0] * 3] * 3),
    "shrunk": lambda folder: indexed(folder / "scan.png", 2 - FLAT, [[2] * 3, [1] * 3, [0] * 3]),
    **{write.__name__: write for write in (labelme, labelme_one_picture, cvat)},
}


@pytest.mark.parametrize("form", PICTURES)
def test_each_tools_picture_gives_the_plain_labels(tmp_path, form):
    PICTURES[form](tmp_path)
    assert np.array_equal(Labels(tmp_path).true_mask(CASE, PICTURE, ORGANS).voxels, FLAT)


def test_a_pictures_void_is_ignored_and_colours_need_their_names(tmp_path):
    indexed(tmp_path / "scan.png", np.where(FLAT == 2, 255, FLAT), VOC[:1] + VOC[1:2] * 254 + [(224, 224, 192)])
    assert np.array_equal(Labels(tmp_path).true_mask(CASE, PICTURE, ORGANS).ignored, FLAT == 2)
    Image.fromarray(np.uint8(VOC)[FLAT[..., 0].T]).save(tmp_path / "scan.png")
    with pytest.raises(UncertaintyError, match="has #008000, #800000, but"):
        Labels(tmp_path).true_mask(CASE, PICTURE, ORGANS)


def test_a_segmentation_of_a_picture_may_be_cropped_and_have_its_print_size(tmp_path):
    affine = LPS_TO_RAS @ np.diag([0.25, 0.25, 1, 1]) @ nib.affines.from_matvec(np.eye(3), [2, 1, 0])
    slicer(tmp_path, SWAPPED[2:9, 1:8, 3:4], *NAMED, affine=affine)
    assert np.array_equal(Labels(tmp_path).true_mask(CASE, PICTURE, ORGANS).voxels, FLAT)


def test_ignored_voxels_count_in_no_figure():
    """Ignoring the end of a scan gives the figures of a scan that ends there."""
    rng = np.random.default_rng(0)
    mask, labels, usual, sampled = rng.random((4, 60, 1, 1)) < 0.15
    values, ignored = rng.random((60, 1, 1)), np.arange(60).reshape(60, 1, 1) >= 40

    def figures(end, true):
        maps = dict.fromkeys(["error_probability", "uncertainty", "one_pass"], values[:end])
        organ = SavedClass(np.arange(end), *(part[:end].ravel() for part in (values, usual, sampled)))
        saved = SavedMaps(np.s_[0:end, 0:1, 0:1], maps, [organ])
        return case_figures(Truth.against(np.uint8(mask[:end]), true, {"organ": [1]}), saved, values[:end]).figures

    whole = figures(60, TrueMask(np.uint8(labels & ~ignored), ignored))
    assert whole == pytest.approx(figures(40, TrueMask(np.uint8(labels[:40]))))


@pytest.fixture(scope="module")
def finished(cli, tmp_path_factory):
    """A run of an nnU-Net with an ignore label, with its export for Slicer."""
    root = tmp_path_factory.mktemp("ignoring")
    model = v2_folder(root, dataset={"labels": {"background": 0, "outer": 1, "inner": 2, "ignore": 3}})
    run = ["run", model, *write_case(root / "scans"), "--samples", 2, "--export", "slicer"]
    cli(*run, "-o", root / "out")
    return run, root / "out"


def dice_of(out):
    figures = json.loads((out / "evaluation.json").read_text())["cases"]["scan"]
    return [figures["dice/outer"], figures["dice/inner"]]


def test_the_ignore_label_gives_nnunets_own_dice_also_for_an_older_run(cli, finished, tmp_path, few_resamples):
    out = shutil.copytree(finished[1], tmp_path / "out")
    mask = out / "scan" / "scan_seg.nii.gz"
    labels = np.roll(volume(out, "scan", "seg"), 1, axis=0)
    labels[:, :12] = 3
    path = save(tmp_path / "labels" / "scan.nii.gz", labels, nib.load(mask).affine)
    theirs = compute_metrics(str(path), str(mask), SimpleITKIO(), [1, 2], ignore_label=3)["metrics"]
    cli("evaluate", out, "--labels", path.parent)
    assert dice_of(out) == pytest.approx([theirs[1]["Dice"], theirs[2]["Dice"]])

    for file in (out / "run.json", out / "scan" / "scan.json"):
        stored = json.loads(file.read_text())
        del stored.get("provenance", stored)["ignore_label"]
        file.write_text(json.dumps(stored))
    assert "has label 3" in cli("evaluate", out, "--labels", path.parent, code=2)
    cli(*finished[0], "-o", out, "--resume")
    cli("evaluate", out, "--labels", path.parent)
    assert dice_of(out) == pytest.approx([theirs[1]["Dice"], theirs[2]["Dice"]])


def test_our_export_reads_back_once_it_was_saved_again(cli, finished, tmp_path, few_resamples):
    out = shutil.copytree(finished[1], tmp_path / "out")
    assert "a model's own masks" in cli("evaluate", out, "--labels", out, code=2)
    mask, export = volume(out, "scan", "seg"), out / "scan" / "scan.seg.nrrd"
    image = sitk.ReadImage(export)
    image[:5, :, :] = 0
    sitk.WriteImage(image, export)
    cli("evaluate", out, "--labels", out)
    sizes = [((mask[5:] == label).sum(), (mask == label).sum()) for label in (1, 2)]
    assert dice_of(out) == pytest.approx([2 * kept / (kept + whole) for kept, whole in sizes])


def test_calibrate_tune_and_the_page_take_named_labels_with_an_ignored_part(cli, cohort, tmp_path, few_resamples):
    out, labels = shutil.copytree(cohort / "out", tmp_path / "out"), tmp_path / "labels"
    expected = []
    for path in sorted((cohort / "labels").iterdir()):
        name, true = path.name.removesuffix(".nii.gz"), np.asanyarray(nib.load(path).dataobj) > 0
        ignored = np.indices(true.shape)[0] >= 10
        segments = ("ignore", 1, 0), ("class_1", 7, 1)
        slicer(labels, [ignored, 7 * (true & ~ignored)], *segments, affine=np.eye(4), name=f"{name}.seg.nrrd")
        mask = volume(out, name, "seg")[:10] > 0
        expected.append(2 * (mask & true[:10]).sum() / (mask.sum() + true[:10].sum()))
    cli("calibrate", out, "--labels", labels, "-o", tmp_path / "policy.json")
    outcomes = [case["outcomes"]["class_1"] for case in json.loads((tmp_path / "policy.json").read_text())["cases"]]
    assert [outcome["dice"] for outcome in outcomes] == pytest.approx(expected)
    assert max(abs(outcome["log_volume_ratio"]) for outcome in outcomes) < 0.3
    scan = write_cohort(tmp_path / "new", [100]) / "case100.nii.gz"
    result = load(cohort / "model", policy=tmp_path / "policy.json")(scan)
    assert result.maps["calibrated_error"][result.mask > 0].mean() < 0.15  # the ignored half taught it nothing

    for path in sorted(labels.iterdir())[1:]:
        path.unlink()
    fixed = ["--sites", "conv", "--dropout", "signal", "--rate", 0.01, "--tta", "none", "--max-drift", 1]
    cli("tune", cohort / "model", cohort / "images", "--labels", labels, "-o", tmp_path / "recipe.json", *fixed)
    (trial,) = json.loads((tmp_path / "recipe.trials.json").read_text())["trials"].values()
    assert trial["dice"] == pytest.approx(expected[0])
    cli("evaluate", out, "--labels", labels)
    cli("report", out)
    planes = json.loads(RunFolder(out).slices_file("case000").read_text())["planes"]
    assert any(shown["reference"][0] for plane in planes for shown in plane["slices"])
