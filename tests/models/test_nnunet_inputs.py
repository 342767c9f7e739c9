"""The network gets the channels and the units that it was trained on."""

import json

import nibabel as nib
import numpy as np
import pytest

from monai_unc import UncertaintyError, load, load_decathlon, load_nnunet
from monai_unc.models.nnunet.inputs import TrainedRange, channel_order
from tests.models.ct_phantom import HOUNSFIELD, NOT_HOUNSFIELD, trunk
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder, write_case
from tests.models.test_nnunet_v2 import upstream
from tests.support import record, save, smooth_noise, volume

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")

PROSTATE = {"weights": "msd_prostate_weights", "channels": ["T2", "ADC"], "class_names": ["outer", "inner"]}
LIVER = TrainedRange("CT", -17, 99, 201)


def prostate_model(root, *names):
    return v2_folder(root, channels=2, dataset={"channel_names": dict(enumerate(names))})


def test_msd_prostate_gives_each_channel_to_the_input_of_its_name(cli, tmp_path):
    folder, (t2, adc) = prostate_model(tmp_path, "ADC", "T2"), write_case(tmp_path / "scans", 2)
    upstream(folder, [adc, t2], tmp_path / "theirs")
    options = ["--model-dir", folder, "--orientation", "stored", "--samples", 2]
    cli("run", "msd_prostate", t2, "-o", tmp_path / "out", *options)
    assert (volume(tmp_path / "out", "scan", "seg") == nib.load(tmp_path / "theirs.nii.gz").get_fdata()).mean() > 0.9995
    assert record(tmp_path / "out", "scan")["provenance"]["model"]["settings"]["channel_order"] == [1, 0]


@pytest.mark.parametrize(("names", "order"), [(["T2", "ADC"], None), (["ADC", "T2"], [1, 0])])
def test_v1_names_its_channels_too_and_only_a_new_order_is_recorded(tmp_path, names, order):
    plans = v1_plans([v1_stage([8, 16, 12], [2.0] * 3)], ["nonCT"] * 2) | {"modalities": dict(enumerate(names))}
    folder = v1_folder(tmp_path, plans)
    settings = load_decathlon(**PROSTATE, model_dir=folder).settings()
    assert settings.pop("channel_order", None) == order
    assert settings == load_nnunet(folder).settings() | {"classes": settings["classes"]}


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["t2w", "adc_map"], (0, 1)),
        (["MR", "zscore"], (0, 1)),
        (["MRI_ADC", "T2-weighted"], (1, 0)),
        (["CT", "T2W"], (1, 0)),
        (["T2", "DWI"], None),
        (["T2_tra", "T2_sag"], None),
    ],
)
def test_channels_are_matched_under_their_usual_names(names, order):
    assert channel_order(names, ["T2", "ADC"]) == order


def test_scans_that_state_another_order_are_refused(cli, tmp_path):
    folder, files = prostate_model(tmp_path, "T2", "ADC"), write_case(tmp_path / "raw" / "imagesTs", 2)
    (tmp_path / "raw" / "dataset.json").write_text(json.dumps({"channel_names": {"1": "T2", "0": "ADC"}}))
    run = ["run", folder, "-o", tmp_path / "out", "--samples", 2]
    assert "are ADC, T2, but they must come as T2, ADC" in cli(*run, files[0].parent, code=2)
    (tmp_path / "cases.csv").write_text(f"case,image_0,image_1\nscan,{files[1]},{files[0]}\n")
    cli(*run, tmp_path / "cases.csv")


@pytest.mark.parametrize("version", [1, 2])
def test_a_ct_that_is_not_in_hounsfield_units_fails_with_the_cause(cli, tmp_path, version):
    if version == 1:
        folder = v1_folder(tmp_path, v1_plans([v1_stage([8, 16, 16], [3.0] * 3)]))
    else:
        stage = configuration([8, 16, 16], [3.0] * 3) | {"normalization_schemes": ["CTNormalization"]}
        folder = v2_folder(tmp_path, configurations={"3d_fullres": stage}, dataset={"channel_names": {"0": "CT"}})
    save(tmp_path / "scans" / "hu.nii.gz", trunk())
    for name, (store, _) in NOT_HOUNSFIELD.items():
        save(tmp_path / "scans" / f"{name}.nii.gz", store(trunk()))
    cli("run", folder, tmp_path / "scans", "-o", tmp_path / "out", "--samples", 2, code=1)
    assert record(tmp_path / "out", "hu")["status"] != "failed"
    for name, (_, cause) in NOT_HOUNSFIELD.items():
        case = record(tmp_path / "out", name)
        assert case["status"] == "failed" and cause in case["reasons"][0]
    trusted = ["-o", tmp_path / "trusted", "--samples", 2, "--trust-intensities"]
    cli("run", folder, tmp_path / "scans" / "plus_1024.nii.gz", *trusted)
    assert "ran on trust" in record(tmp_path / "trusted", "plus_1024")["reasons"][-1]


@pytest.mark.parametrize("form", HOUNSFIELD)
def test_real_hounsfield_units_fit(form):
    assert LIVER.misfit(HOUNSFIELD[form](trunk()), False) is None


@pytest.mark.parametrize(
    ("trained", "form"),
    [
        (TrainedRange("CT", 1007, 1123, 1225), "plus_1024"),
        (TrainedRange("CT", 0.36, 0.65, 0.9), "windowed"),
        (TrainedRange("CT", -0.2, 0.8, 1.4), "z_scored"),
    ],
)
def test_a_model_that_was_trained_on_other_units_wants_those(trained, form):
    assert trained.misfit(NOT_HOUNSFIELD[form][0](trunk()), False) is None
    assert "seems to be in Hounsfield units" in trained.misfit(trunk(), False)


def test_mr_and_pet_may_be_normalised_like_ct():
    noise = smooth_noise((30, 30, 10))
    assert TrainedRange("CT", 1.1, 6.5, 48).misfit(np.exp(noise / 2), False) is None
    assert TrainedRange("ADC", 300, 1000, 2200).misfit(1000 + 60 * noise, False) is None
    assert "sees no others" in TrainedRange("ADC", 300, 1000, 2200).misfit((1000 + 60 * noise) / 1e6, False)


def pet_ct_model(root, version, name, scheme="CTNormalization", factor=1):
    """A CT in Hounsfield units, and a PET whose lesions have an SUV of 1 to 40, times ``factor``."""
    ranges = {0: (-800, 90, 1000, 250), 1: tuple(factor * value for value in (1, 6, 40, 7))}
    keys = ("percentile_00_5", "mean", "percentile_99_5", "sd" if version == 1 else "std")
    stats = {channel: dict(zip(keys, values, strict=True)) for channel, values in ranges.items()}
    names = {0: "CT", 1: name}
    if version == 1:
        plans = v1_plans([v1_stage([8, 16, 16], [3.0] * 3)], ["CT"] * 2)
        return v1_folder(root, plans | {"modalities": names, "dataset_properties": {"intensityproperties": stats}})
    stage = configuration([8, 16, 16], [3.0] * 3, channels=2) | {"normalization_schemes": ["CTNormalization", scheme]}
    plans = {"foreground_intensity_properties_per_channel": stats}
    return v2_folder(
        root, configurations={"3d_fullres": stage}, channels=2, plans=plans, dataset={"channel_names": names}
    )


@pytest.mark.parametrize(
    "trained", [(1, "CT"), (2, "CT"), (2, "SUV"), (2, "PET", "NoNormalization"), (2, "CT", "CTNormalization", 3000)]
)
@pytest.mark.parametrize("outside", [0, 1e-4], ids=["sharp_edge", "faint_air"])
def test_a_pet_in_another_unit_fails_with_its_channel_its_range_and_its_file(tmp_path, trained, outside):
    model, ct = load(pet_ct_model(tmp_path, *trained), samples=2), trunk()
    suv = np.where(ct > -900, 1, outside) * np.exp(smooth_noise(ct.shape) / 4) * np.where(ct > 600, 20, 1)
    right, wrong = (3000, 1) if 3000 in trained else (1, 3000)
    files = [save(tmp_path / "first.nii.gz", ct), save(tmp_path / "second.nii.gz", np.float32(suv * right))]
    assert not any("trust" in reason for reason in model(files).reasons)
    save(files[1], np.float32(suv * wrong))
    with pytest.raises(UncertaintyError) as refusal:
        model(files)
    assert str(refusal.value).startswith(f"{files[1]}: in channel 1 ({trained[1]}), the scan's values are")
    assert f"to {(suv * wrong).max():.4g}, but" in str(refusal.value)
    assert f"values of {right} to {40 * right:.4g}" in str(refusal.value)


@pytest.mark.parametrize("trained", [TrainedRange("CT", 25, 55, 90), TrainedRange("CT", -5, 10, 30)])
def test_bone_far_above_a_narrow_range_is_no_other_unit(trained):
    assert trained.misfit(trunk()[12:28, 16:32], False) is None
