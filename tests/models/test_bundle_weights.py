"""A bundle runs with all of its weights, however it loads them, or not at all."""

import os
import random
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import BasicUNet, DynUNet
from safetensors.torch import save_file

from monai_unc import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.read import read_scan
from monai_unc.models.bundle.folder import open_bundle
from monai_unc.models.segmenter import hash_weights
from tests.models.hosts import OVERLAY, QUICK, host, random_host, step
from tests.processes import bundle_run
from tests.support import Threshold, record, save, smooth_noise, volume

CPU = torch.device("cpu")
FILE = "@bundle_root + '/model.pt'"
UNET = {"spatial_dims": 2, "features": [2] * 6, "norm": "batch"}


def loader(**settings):
    return {"_target_": "CheckpointLoader", "load_path": f"${FILE}", "load_dict": {"model": "@network"}, **settings}


def tag_as_gpu(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            tagged = content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            assert (tagged != content) == name.endswith("data.pkl")
            archive.writestr(name, tagged)


@pytest.fixture
def scan(tmp_path):
    return save(tmp_path / "scan.nii.gz", smooth_noise((12, 10, 8)))


@pytest.mark.parametrize(
    "ids",
    [
        {},
        {"handlers": [loader(strict=False, map_location="cuda:0")]},
        {"handlers": [], "load": loader(), "initialize": ["$@load(@evaluator)"]},
        {"handlers": [], "initialize": [f"$@network.to('cuda').load_state_dict(torch.load({FILE}))"]},
        {
            "handlers": [],
            "state": f"$torch.load({FILE}, map_location=torch.device('cuda'))",
            "initialize": "$[each.data.copy_(@state[name]) for name, each in @network.named_parameters()]",
        },
    ],
    ids=["handler", "lenient", "initialize", "expression", "copied"],
)
def test_weights_saved_on_a_gpu_count_however_they_are_loaded(cli, tmp_path, scan, ids):
    bundle = host(tmp_path / "host", **ids)
    tag_as_gpu(bundle / "model.pt")
    cli("run", bundle, scan, "-o", tmp_path / "out", *QUICK)
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg"), nib.load(scan).get_fdata() > 0.5)
    model = open_bundle(bundle, device=CPU).record()
    assert model.model_dump(mode="json") == record(tmp_path / "out", "scan")["provenance"]["model"]
    assert torch.load is torch.serialization.load


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_safetensors_count(cli, tmp_path, scan):
    script = host(tmp_path / "script", network="$torch.jit.load(@bundle_root + '/model.ts')", handlers=[])
    torch.jit.script(Threshold(level=0.5)).save(script / "model.ts")
    cli("run", script, scan, "-o", tmp_path / "out", "--samples", 2, "--dropout", "none")
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg"), nib.load(scan).get_fdata() > 0.5)

    load = ["$from safetensors.torch import load_file", f"$@network.load_state_dict(load_file({FILE}))"]
    safe = host(tmp_path / "safe", handlers=[], initialize=load)
    save_file(state := Threshold(level=0.5).state_dict(), safe / "model.pt")
    assert open_bundle(safe, device=CPU).record().weights_sha256 == hash_weights([state])


@pytest.mark.parametrize(
    "ids",
    [
        {"handlers": [loader(strict=False)]},
        {"handlers": [], "initialize": [f"$monai.networks.copy_model_state(@network, torch.load({FILE}))"]},
    ],
    ids=["handler", "copied"],
)
@pytest.mark.parametrize(
    "lost", ["final_conv.bias", "down_2.convs.conv_0.adn.N.running_var", "conv_0.conv_1.adn.N.bias"]
)
def test_one_missing_tensor_is_refused(tmp_path, ids, lost):
    bundle = random_host(tmp_path, {"_target_": "BasicUNet", **UNET}, **ids)
    torch.save(
        {name: each for name, each in BasicUNet(**UNET).state_dict().items() if name != lost}, bundle / "model.pt"
    )
    with pytest.raises(UncertaintyError, match=f"leaves 1 of .* such as {lost};"):
        open_bundle(bundle, device=CPU)


def test_heads_that_do_not_reach_the_prediction_may_be_missing(tmp_path):
    shape = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2, "filters": [2, 2, 2]}
    shape |= {"kernel_size": [3, 3, 3], "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    network = {"_target_": "DynUNet", "deep_supervision": True, **shape}
    bundle = random_host(tmp_path, network, handlers=[loader(strict=False)])
    torch.save((trained := DynUNet(**shape).eval()).state_dict(), bundle / "model.pt")
    image = torch.rand(1, 1, 8, 8)
    assert torch.equal(open_bundle(bundle, device=CPU).predictor.networks[0](image), trained(image))


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("handlers", "message"), [([], "loads no weights"), ([loader(strict=False)], "2 of its network's 2")]
)
def test_an_untrained_network_is_refused_before_any_case(cli, tmp_path, scan, command, handlers, message):
    bundle = host(tmp_path / "host", handlers=handlers)
    torch.save(torch.nn.DataParallel(Threshold(gain=2)).state_dict(), bundle / "model.pt")
    assert message in cli(command, bundle, scan, *["-o", tmp_path / "out"] * (command == "run"), *QUICK, code=2)
    assert not (tmp_path / "out" / "scan").exists()


def test_the_overlay_watches_what_initialize_loads_before_the_evaluator_exists(tmp_path, scan):
    load = f"$@network.load_state_dict(torch.load({FILE}), strict=False)"
    bundle = host(tmp_path / "host", handlers=[], initialize=[load])
    torch.save({"conv.weight": Threshold(gain=2).conv.weight}, bundle / "model.pt")
    tag_as_gpu(bundle / "model.pt")
    configs = str([str(bundle / "configs" / "inference.json"), str(OVERLAY)])
    result = bundle_run(configs, dataset_dir=scan, output_dir=tmp_path / "out", **{"uncertainty#sites": "conv"})
    assert result.returncode == 2
    assert "leaves 1 of its network's 2 weight tensors untrained, such as conv.bias" in result.stderr.splitlines()[-1]


def test_arrays_load_but_code_does_not_even_if_the_config_allows_it(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    network = {"_target_": "tests.support.Threshold", "gain": "$float(@plan['gain'][0])"}
    bundle = host(tmp_path / "host", network=network, plan="$torch.load(@bundle_root + '/plan.pt', weights_only=False)")
    torch.save({"gain": np.ones(2)}, bundle / "plan.pt")
    open_bundle(bundle, device=CPU)
    torch.save({"gain": np.ones(2), "more": Code()}, bundle / "plan.pt")
    with pytest.raises(UncertaintyError, match="could run code"):
        open_bundle(bundle, device=CPU)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"_target_": "tests.support.Threshold", "img_size": 96}, "Threshold fails .*'img_size'"),
        ("$@inferer.absent", "expression .*inferer.absent.* fails"),
        ("@absent", "reference @absent fails"),
    ],
)
def test_a_config_that_cannot_be_built_is_one_sentence(cli, tmp_path, scan, network, message):
    with pytest.raises(UncertaintyError, match=message) as refusal:
        open_bundle(host(tmp_path / "host", network=network), device=CPU)
    assert cli("run", tmp_path / "host", scan, "-o", tmp_path / "out", code=2) == f"Error: {refusal.value}\n"


def test_a_script_that_misses_a_package_and_a_checkpoint_without_a_state_are_explained(tmp_path):
    bundle = host(tmp_path / "script", network={"_target_": "scripts.net.Net"})
    (bundle / "scripts").mkdir()
    (bundle / "scripts" / "net.py").write_text("import an_absent_package")
    with pytest.raises(UncertaintyError, match=r"needs a package .*an_absent_package"):
        open_bundle(bundle, device=CPU)
    torch.save([1, 2], host(tmp_path / "list") / "model.pt")
    with pytest.raises(UncertaintyError, match="does not suit its CheckpointLoader"):
        open_bundle(tmp_path / "list", device=CPU)


def test_opening_leaves_no_trace_and_keeps_two_bundles_scripts_apart(tmp_path, scan, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, factor in (("$x", 2), ("a#1 @b", 3)):
        ids = {"initialize": ["$monai.utils.set_determinism(seed=1)", "$print('hello')"]}
        ids["handlers"] = [loader(), {"_target_": "TensorBoardStatsHandler", "log_dir": "logs"}]
        bundle = host(
            tmp_path / name, [step("Lambdad", func="$scale")], imports=["$from scripts.a import scale"], **ids
        )
        (bundle / "scripts").mkdir()
        (bundle / "scripts" / "a.py").write_text(
            "def scale(x):\n    from scripts.b import FACTOR\n    return x * FACTOR"
        )
        (bundle / "scripts" / "b.py").write_text(f"FACTOR = {factor}")

    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch.backends.cudnn.deterministic, list(sys.path), set(tmp_path.rglob("*"))

    before = state()
    models = [open_bundle(tmp_path / name, device=CPU) for name in ("$x", "a#1 @b")]
    for model, factor in zip(models, (2, 3), strict=True):
        image = model.prepare(read := read_scan([scan], model.needs), Case("scan", (scan,))).image
        assert np.array_equal(image, read.data * factor)
    assert state() == before
    assert "scripts" not in sys.modules
    assert capfd.readouterr() == ("", "")


def test_reader_options_that_change_nothing_stay_out_of_the_record(tmp_path):
    read = [step("LoadImaged", reader="ITKReader", dtype="int16"), step("EnsureChannelFirstd")]
    model = open_bundle(host(tmp_path, read=read), device=CPU)
    assert "reader" not in model.settings()
