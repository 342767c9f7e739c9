"""Our handlers in MONAI's own ``SupervisedEvaluator``. Only public names are used."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as t
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedEvaluator
from PIL import Image

from monai_unc import DropoutWrapper, UncertaintyError, load
from monai_unc.handlers import CaseSaver, ReportSaver, SamplingProgress, ScoreTableSaver
from monai_unc.inferers import UncertaintyInferer
from tests.cohorts import write_cohort
from tests.dicom_series import ball_frames, write_series
from tests.models.hosts import host
from tests.processes import bundle_run, python_m
from tests.review.readers import outcomes
from tests.support import Threshold, assert_overlays, dice, oblique_affine, record, save, smooth_noise, table, volume

RECIPE = {"samples": 4, "sites": "conv", "tta": "none"}
LOAD = t.LoadImaged("image", ensure_channel_first=True)
ARGMAX = t.AsDiscreted("pred", argmax=True)
SHAPE = (24, 20, 16)


def evaluate(files, out, before=(), after=(ARGMAX,), *, invert=False, network=None, handlers=None, **options):
    """Run a plain workflow, and return its evaluator."""
    preprocessing = t.Compose([options.pop("load", LOAD), *before])
    inversion = [t.Invertd("pred", preprocessing, orig_keys="image", nearest_interp=False)] * invert
    evaluator = SupervisedEvaluator(
        torch.device("cpu"),
        DataLoader(Dataset([{"image": file} for file in files], preprocessing), batch_size=options.pop("batch", 1)),
        network or Threshold(level=0.5),
        inferer=options.pop("inferer", UncertaintyInferer(**RECIPE)),
        postprocessing=t.Compose([*inversion, *after]) if after else None,
        decollate=bool(after),
        val_handlers=handlers or [ReportSaver(), ScoreTableSaver(), CaseSaver(output_dir=out, **options)],
    )
    evaluator.run()
    return evaluator


def blobs(path, seed=0, affine=None):
    """A scan without any symmetry."""
    affine = oblique_affine((-1.0, 1.2, 2.0)) if affine is None else affine
    return save(path, smooth_noise(SHAPE, seed), affine)


STEPS = {
    "nothing": [],
    "flip": [t.Flipd("image", 1)],
    "spacing": [t.Orientationd("image", "SPL"), t.Spacingd("image", 1.1)],
    "resize": [t.Resized("image", (32, 32, 20), mode="trilinear")],
    "crop": [t.CenterSpatialCropd("image", (30, 16, 30)), t.BorderPadd("image", (3, 0, 1, 2, 0, 0))],
}


@pytest.mark.parametrize("invert", [True, False], ids=["inverted", "not inverted"])
@pytest.mark.parametrize("steps", STEPS)
def test_the_mask_is_the_users_own_and_the_maps_lie_on_the_scan(tmp_path, steps, invert):
    scans = [blobs(tmp_path / f"s{number}.nii.gz", number) for number in range(3)]
    evaluator = evaluate(scans, out := tmp_path / "out", STEPS[steps], invert=invert, batch=2)
    assert list(table(out)) == ["s0", "s1", "s2"] and (out / "report.html").is_file()
    last, ours = evaluator.state.output[0], volume(out, "s2", "seg")
    if invert:
        assert np.array_equal(ours, last["pred"][0])
    else:  # MONAI's own inversion is the reference, but after a resize it is half a voxel off
        monais = t.Invertd("pred", evaluator.data_loader.dataset.transform, orig_keys="image")(last)["pred"][0].numpy()
        truth = nib.load(scans[2]).get_fdata() > 0.5
        assert np.array_equal(ours, monais) or (steps == "resize" and dice(ours > 0, truth) > dice(monais > 0, truth))
    for scan in scans:
        case, seen = scan.name[:2], np.s_[:, 2:18] if steps == "crop" else np.s_[:]
        voxels = nib.load(scan).get_fdata()[seen]
        doubt = 1 / (1 + np.exp(4 * np.abs(voxels - 0.5)))  # of this network, from its formula
        assert np.corrcoef(volume(out, case, "error_probability")[seen].ravel(), doubt.ravel())[0, 1] > 0.8
        assert_overlays(out / case / f"{case}_uncertainty.nii.gz", scan)
        assert 0 < record(out, case)["scores"]["fiu_od"] < 1 and record(out, case)["scores"]["risk"] is not None


def test_the_results_are_those_of_load_and_follow_the_postprocessing(tmp_path):
    scan, before = blobs(tmp_path / "a.nii.gz"), [t.Spacingd("image", 1.5)]
    after = [ARGMAX, t.KeepLargestConnectedComponentd("pred"), t.AsDiscreted("pred", to_onehot=2)]
    evaluate([scan], out := tmp_path / "out", before, after, invert=True, classes={"rest": 0, "blob": 1})
    inversion = t.Invertd("pred", t.Compose(before), nearest_interp=False)
    result = load(Threshold(level=0.5), preprocessing=before, postprocessing=[inversion, *after], **RECIPE)(scan)
    assert np.array_equal(volume(out, "a", "seg"), result.mask) and list(record(out, "a")["classes"]) == ["blob"]
    np.testing.assert_allclose(volume(out, "a", "uncertainty"), result.maps["uncertainty"], atol=1e-5)
    assert record(out, "a")["scores"] == pytest.approx(result.scores)


def test_an_evaluator_without_postprocessing_and_a_sigmoid_picture_get_their_masks(tmp_path):
    evaluate([scan := blobs(tmp_path / "a.nii.gz")], tmp_path / "out", after=())
    assert np.array_equal(volume(tmp_path / "out", "a", "seg"), nib.load(scan).get_fdata() > 0.5)
    pixels = np.uint8(128 + 40 * smooth_noise((20, 28)).clip(-3, 3))
    Image.fromarray(pixels).save(tmp_path / "b.png")
    settings = {
        "network": Threshold(2, level=140.5, gain=0.1),
        "inferer": UncertaintyInferer(activation="sigmoid", **RECIPE),
    }
    for number, reverse in enumerate((True, False)):
        reader = t.LoadImaged("image", ensure_channel_first=True, reverse_indexing=reverse)
        after = [t.Activationsd("pred", sigmoid=True)]
        evaluate([tmp_path / "b.png"], out := tmp_path / f"out{number}", after=after, load=reader, **settings)
        assert np.array_equal(volume(out, "b", "seg")[:, :, 0, 1], pixels.T > 140.5)


def test_a_wrapper_gives_the_samples_its_dropout_and_leaves_the_mask_alone(tmp_path):
    scan, dropout = blobs(tmp_path / "a.nii.gz"), {"dropout": "signal", "rate": 0.4, "sites": "conv"}
    wrapper, plain = DropoutWrapper(Threshold(level=0.5), **dropout), {"samples": 4, "tta": t.RandGaussianNoise(1)}
    evaluate([scan], tmp_path / "one", network=wrapper, inferer=UncertaintyInferer(**plain))
    evaluate([scan], tmp_path / "two", inferer=UncertaintyInferer(**plain, **dropout))
    assert np.array_equal(volume(tmp_path / "one", "a", "seg"), nib.load(scan).get_fdata() > 0.5)
    assert table(tmp_path / "one") == table(tmp_path / "two")
    with pytest.raises(UncertaintyError, match="differ in rate"):
        UncertaintyInferer(rate=0.1)(torch.ones(1, 1, *SHAPE), wrapper)
    with pytest.raises(UncertaintyError, match="would change the mask"):
        load(wrapper, postprocessing=ARGMAX)


def test_a_dicom_series_gets_its_results_on_the_grid_that_the_command_gives_it(tmp_path):
    write_series(tmp_path / "series", ball_frames())
    evaluate(
        [tmp_path / "series"],
        out := tmp_path / "out",
        load=t.LoadImaged("image", "PydicomReader", ensure_channel_first=True),
    )
    own = load(Threshold(level=0.5), postprocessing=ARGMAX, **RECIPE)(tmp_path / "series")
    assert np.array_equal(volume(out, "series", "seg"), own.mask)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([t.Lambdad("image", lambda image: image.flip(2))], [ARGMAX], "does not lie where its affine says"),
        ([t.Lambdad("image", lambda image: image[:, 2:])], [ARGMAX], "does not lie where its affine says"),
        ([t.Transposed("image", (0, 2, 1, 3))], [ARGMAX], "does not lie where its affine says"),
        ([t.ToTensord("image", track_meta=False)], [ARGMAX], "back to its scan is not known"),
        ([], [ARGMAX, t.CenterSpatialCropd("pred", 8)], "grid of neither"),
        ([], [ARGMAX, t.MapLabelValued("pred", [1], [5])], "label 5"),
        ([t.RandSpatialCropSamplesd("image", 12, 2)], [ARGMAX], "several parts"),
    ],
)
def test_where_the_way_back_is_not_known_one_sentence_says_so(tmp_path, before, after, words):
    with pytest.raises(UncertaintyError, match=words):
        evaluate([blobs(tmp_path / "a.nii.gz")], tmp_path / "out", before, after)


def test_handlers_that_lack_something_say_what(tmp_path):
    scans = [blobs(tmp_path / "a.nii.gz")]
    with pytest.raises(UncertaintyError, match="give the evaluator an UncertaintyInferer"):
        evaluate(scans, tmp_path / "out", inferer=None)
    with pytest.raises(UncertaintyError, match="give it an output_dir"):
        evaluate(scans, None)
    with pytest.raises(UncertaintyError, match="ReportSaver needs a CaseSaver"):
        evaluate(scans, None, handlers=[ReportSaver()])


def test_an_image_from_memory_stands_for_its_scan_unless_it_was_resampled(tmp_path):
    image = MetaTensor(torch.from_numpy(smooth_noise(SHAPE))[None])
    evaluate([image], tmp_path / "out", load=t.Identityd("image"))
    assert np.array_equal(volume(tmp_path / "out", *table(tmp_path / "out"), "seg"), image[0] > 0.5)
    with pytest.raises(UncertaintyError, match="back to its scan is not known"):
        evaluate([image], tmp_path / "out", load=t.Spacingd("image", 2))


def test_scans_of_one_name_keep_apart_and_other_weights_need_overwrite(tmp_path, capsys):
    scans, out = [blobs(tmp_path / site / "t2.nii.gz", number) for number, site in enumerate("abc")], tmp_path / "out"
    evaluate(scans[:2], out, handlers=[CaseSaver(out), SamplingProgress()])
    assert "[2] b_t2:" in capsys.readouterr().err and not (out / "scores.csv").exists()
    for scan in (scans[2], scans[0], scans[0]):
        evaluate([scan], out)
    assert len(table(out)) == 4 and {"a_t2", "b_t2", "t2"} < set(table(out))
    with pytest.raises(UncertaintyError, match="another model"):
        evaluate(scans[:1], out, network=Threshold(level=0.6))
    evaluator = evaluate(scans[:2], out, network=Threshold(level=0.6), overwrite=True)
    evaluator.network.conv.bias.data += 0.1
    evaluator.run()
    assert list(table(out)) == ["a_t2", "b_t2"]


def test_a_scan_that_changed_at_its_path_has_its_earlier_result_set_aside(tmp_path):
    evaluate([blobs(tmp_path / "a.nii.gz", 0)], out := tmp_path / "out")
    earlier = volume(out, "a", "seg")
    evaluate([blobs(tmp_path / "a.nii.gz", 1)], out)
    (kept,) = (out / "set_aside").rglob("a_seg.nii.gz")
    assert np.array_equal(nib.load(kept).dataobj, earlier) and not np.array_equal(volume(out, "a", "seg"), earlier)


def test_the_folder_is_an_ordinary_run_that_calibrates_and_releases(cli, cohort, tmp_path):
    evaluate(sorted((cohort / "images").iterdir()), tmp_path / "calibration", batch=4)
    assert "at most 5%" in cli("calibrate", tmp_path / "calibration", "--labels", cohort / "labels", "-o", tmp_path)
    scans = sorted(write_cohort(tmp_path, [100, 101]).iterdir())
    with pytest.raises(UncertaintyError, match="transforms"):
        evaluate(scans, tmp_path / "other", [t.Spacingd("image", 3)], policy=tmp_path / "policy.json")
    evaluate(scans, out := tmp_path / "out", policy=tmp_path / "policy.json")
    assert (out / "case100" / "case100_calibrated_error.nii.gz").is_file()
    assert outcomes(cli, out) == {"case100": "unread", "case101": "unread"}


def test_a_workflow_that_also_loads_labels_is_the_same_model(tmp_path):
    first, second, out = blobs(tmp_path / "a.nii.gz"), blobs(tmp_path / "b.nii.gz", 1), tmp_path / "out"
    evaluate([first], out, [t.Spacingd("image", 2), t.NormalizeIntensityd("image")])
    keys = {"keys": ["label", "image"], "allow_missing_keys": True}
    steps = [t.Spacingd(pixdim=2, mode=["nearest", "bilinear"], **keys), t.NormalizeIntensityd("image")]
    evaluate([second], out, [*steps, t.AsDiscreted("label", threshold=1, allow_missing_keys=True)])
    assert list(table(out)) == ["a", "b"]
    with pytest.raises(UncertaintyError, match="another model"):
        evaluate([second], out, steps[:1])


WORKFLOW = {
    "inferer": {"_target_": "monai_unc.inferers.UncertaintyInferer", **RECIPE},
    "dataset": {"_target_": "Dataset", "data": "@datalist", "transform": "@preprocessing"},
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "$torch.device('cpu')",
        "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": "$@handlers + @ours",
    },
    "ours": [
        {"_target_": "monai_unc.handlers.CaseSaver", "output_dir": "@output_dir", "overwrite": True},
        {"_target_": "monai_unc.handlers.ScoreTableSaver"},
    ],
    "run": ["$@evaluator.run()"],
}


def test_a_zoo_style_bundle_needs_only_our_inferer_and_handlers_also_under_torchrun(tmp_path):
    scans = [{"image": str(blobs(tmp_path / f"s{number}.nii.gz", number))} for number in range(3)]
    share = "$@scans[int(os.environ.get('RANK', 0))::int(os.environ.get('WORLD_SIZE', 1))]"
    root = host(tmp_path / "bundle", imports=["$import os"], scans=scans, datalist=share, **WORKFLOW)
    config = root / "configs" / "inference.json"
    done = bundle_run(config, bundle_root=root, output_dir=tmp_path / "one")
    assert done.returncode == 0, done.stderr
    assert np.array_equal(volume(tmp_path / "one", "s1", "seg"), nib.load(scans[1]["image"]).get_fdata() > 0.5)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    options = ["--config_file", config, "--bundle_root", root, "--output_dir", tmp_path / "two"]
    done = python_m(
        "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "monai.bundle", "run", *options
    )
    assert done.returncode == 0, done.stderr
    assert table(tmp_path / "two") == table(tmp_path / "one") and len(table(tmp_path / "two")) == 3
    assert len(json.loads((tmp_path / "two" / "run.json").read_text())["cases"]) == 3
