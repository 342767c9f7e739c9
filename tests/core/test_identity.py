"""A model's record changes with whatever changes its output, and with nothing else."""

import ast

import pytest
import torch
from monai import transforms as t
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import UNet

from monai_unc import load, load_bundle
from monai_unc.files import hash_json
from monai_unc.models.bundle.sources import syntax
from monai_unc.records.migration import differences
from monai_unc.records.results import RunRecord
from tests.models.hosts import host, step


def unet(**settings):
    torch.manual_seed(0)
    return UNet(3, 1, 2, (2, 4), (2,), **{"act": "relu", **settings})


def identity(*before, network=None, after=(), **windows):
    inferer = SlidingWindowInferer(**{"roi_size": 8, **windows})
    steps = [t.LoadImaged("image", ensure_channel_first=True), *before]
    return load_bundle(network or unet(), steps, inferer, [t.AsDiscreted("pred", argmax=True), *after]).record()


def scaled(factor):
    return lambda x: x * factor


class Shift(t.MapTransform):
    def __init__(self, amount):
        super().__init__("image")
        self.by = amount

    def __call__(self, data):
        return data | {"image": data["image"] + self.by}


#: Each transform with its usual arguments, and another value for every argument that matters.
TRANSFORMS = [
    (t.Lambdad, {"func": lambda x: x / 255}, {"func": lambda x: x * 255}),
    (t.Lambdad, {"func": lambda x: x / 255}, {"func": lambda x: x / 1000}),
    (t.Lambdad, {"func": lambda x: x.abs()}, {"func": lambda x: x.exp()}),
    (t.Lambdad, {"func": scaled(2)}, {"func": scaled(3)}),
    (t.Lambdad, {"func": torch.abs}, {"func": torch.exp}),
    (
        t.Spacingd,
        {"pixdim": (1, 1, 2)},
        {"pixdim": (1, 2, 1), "mode": "nearest", "align_corners": True, "diagonal": True},
    ),
    (t.Orientationd, {"axcodes": "RAS", "labels": None}, {"axcodes": "LPS"}),
    (t.ScaleIntensityRanged, {"a_min": 0, "a_max": 9}, {"a_min": 1, "a_max": 8, "b_min": 0, "b_max": 2, "clip": True}),
    (
        t.ScaleIntensityRangePercentilesd,
        {"lower": 1, "upper": 99, "b_min": 0, "b_max": 1},
        {"lower": 2, "relative": True},
    ),
    (t.ScaleIntensityd, {}, {"minv": -1, "channel_wise": True}),
    (t.NormalizeIntensityd, {}, {"nonzero": True, "subtrahend": 3, "divisor": 2, "channel_wise": True}),
    (t.ShiftIntensityd, {"offset": 1}, {"offset": 2}),
    (t.ThresholdIntensityd, {"threshold": 1}, {"threshold": 2, "above": False, "cval": 1}),
    (t.GaussianSmoothd, {"sigma": 1}, {"sigma": 2}),
    (t.AdjustContrastd, {"gamma": 1}, {"gamma": 2}),
    (t.HistogramNormalized, {}, {"num_bins": 8, "max": 1}),
    (t.CropForegroundd, {"source_key": "image"}, {"margin": 2, "select_fn": lambda x: x > 5, "k_divisible": 4}),
    (t.SpatialCropd, {"roi_start": (0, 0, 0), "roi_end": (4, 4, 4)}, {"roi_start": (1, 0, 0)}),
    (t.CenterSpatialCropd, {"roi_size": 8}, {"roi_size": 9}),
    (t.SpatialPadd, {"spatial_size": 8}, {"spatial_size": 9, "mode": "edge", "method": "end", "value": 3}),
    (t.DivisiblePadd, {"k": 8}, {"k": 16}),
    (t.Resized, {"spatial_size": 8}, {"spatial_size": 9, "mode": "nearest", "anti_aliasing": True}),
    (t.ResizeWithPadOrCropd, {"spatial_size": 8}, {"spatial_size": 9, "mode": "edge"}),
    (t.Zoomd, {"zoom": 2}, {"zoom": 3, "keep_size": False}),
    (t.Affined, {"rotate_params": 0.1}, {"rotate_params": 0.2, "scale_params": 2}),
    (t.Flipd, {"spatial_axis": 0}, {"spatial_axis": 1}),
    (t.Rotate90d, {}, {"k": 2, "spatial_axes": (1, 2)}),
    (t.CastToTyped, {}, {"dtype": torch.int16}),
    (t.KeepLargestConnectedComponentd, {}, {"applied_labels": [1], "num_components": 2, "connectivity": 1}),
    (t.RemoveSmallObjectsd, {}, {"min_size": 3}),
    (t.FillHolesd, {}, {"connectivity": 1}),
    (t.AsDiscreted, {"threshold": 0.5}, {"threshold": 0.4}),
]


@pytest.mark.parametrize(("kind", "usual", "others"), TRANSFORMS, ids=lambda each: getattr(each, "__name__", ""))
def test_every_argument_of_a_transform_counts(kind, usual, others):
    known = identity(kind("image", **usual))
    assert identity(kind("image", **usual)) == known != identity()
    for name, value in others.items():
        assert identity(kind("image", **usual | {name: value})) != known, name


def test_layers_windows_and_own_code_count():
    class Wrapped(torch.nn.Module):
        def __init__(self, finish):
            super().__init__()
            self.inner, self.finish = unet(), finish

        def forward(self, image):
            return self.finish(self.inner(image))

    networks = [unet(act="gelu"), unet(act="leakyrelu"), unet(act=("leakyrelu", {"negative_slope": 0.2}))]
    networks += [
        unet(adn_ordering="AND"),
        unet(norm=("instance", {"eps": 0.1})),
        Wrapped(torch.relu),
        Wrapped(torch.tanh),
    ]
    records = [identity(), identity(Shift(1)), identity(Shift(2)), *(identity(network=each) for each in networks)]
    records += [identity(overlap=0.5), identity(roi_size=16), identity(mode="gaussian")]
    records += [identity(after=[t.KeepLargestConnectedComponentd("pred")])]
    assert len({each.model_dump_json() for each in records}) == len(records)
    assert len({each.weights_sha256 for each in records}) == 2


def test_speed_settings_and_another_monai_do_not_count(monkeypatch):
    def current(**settings):
        return identity(t.Spacingd("image", (1, 1, 2)), t.NormalizeIntensityd("image"), **settings)

    known, used = current(), unet().train()
    used(torch.zeros(1, 1, 8, 8, 8))
    assert current(sw_batch_size=4, progress=True, device="cpu", roi_size=[8, 8, 8], network=used) == known
    constructor = t.NormalizeIntensity.__init__

    def newer(self, subtrahend=None, divisor=None, nonzero=False, channel_wise=False, dtype="float32", robust=False):
        constructor(self, subtrahend, divisor, nonzero, channel_wise, dtype)
        self.robust, self.cache = robust, {"size": 4}

    newer.__defaults__ = (*constructor.__defaults__, False)
    monkeypatch.setattr(t.NormalizeIntensity, "__init__", newer)
    assert current() == known


SCRIPT = """
import functools
import torch
from monai.transforms import MapTransform
from scripts import helpers
from tests.support import Threshold

LEVELS = {"low": 11}
SEEN = []

@functools.lru_cache
def cached():
    return 12

def scaled(factor):
    return lambda x: x * factor

halve, twice = (lambda x: x / 2), scaled(13)

class Centre(MapTransform):
    GAIN = 14

    def __init__(self, offset, power=15):
        super().__init__("image")
        self._kept, self.power, self._last = offset, power, None

    @staticmethod
    def clip(x):
        return x.clamp(min=-16)

    @torch.no_grad()
    def __call__(self, data):
        from scripts.late import finish

        x, m = data["image"], data["image"].mean()  # the mean
        SEEN.append(m)
        self._last = m
        x = helpers.shift(x - m) * self.GAIN + LEVELS["low"] + cached() + self._kept
        if self.power > 1 and m is not None:
            x = twice(halve(x[:, ::1]))
        return data | {"image": finish(self.clip(x))}

class Net(Threshold):
    def __init__(self, mean):
        super().__init__()
        self.register_buffer("centre", torch.tensor(mean), persistent=False)

    def forward(self, image):
        return super().forward(image - self.centre)
"""
FILES = {
    "scripts/own.py": SCRIPT,
    "scripts/helpers.py": "def shift(x, by=17):\n    return x + by\n\ndef unused():\n    return 'a'",
    "scripts/late.py": "def finish(x):\n    return x.abs()",
}


def edited_bundle(root, old="", new=""):
    """The provenance of a bundle with code of every kind, after one edit of any of its files."""
    before = [{"_target_": "scripts.own.Centre", "offset": 18}, step("Lambdad", func="$lambda y: y - @level * 21")]
    host(root, before, network={"_target_": "scripts.own.Net", "mean": 20.5}, level=19)
    texts = FILES | {"configs/inference.json": (root / "configs" / "inference.json").read_text()}
    assert not old or sum(text.count(old) for text in texts.values()) == 1
    (root / "scripts").mkdir()
    for name, text in texts.items():
        (root / name).write_text(text.replace(old, new))
    return load(root, sites="conv", device="cpu").provenance


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return edited_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x - m)", "(m - x)"),
        ("1 and m", "1 or m"),
        ("is not None", "is None"),
        ("[:, ::1]", "[:, 1:]"),
        ("twice(halve(", "halve(twice("),
        ("x / 2", "2 / x"),
        ("x + by", "by - x"),
        ("x.abs()", "x.exp()"),
        ("y - @level * 21", "@level * 21 - y"),
        *((str(number), "99") for number in (11, 12, 13, 14, 15, 16, 17, 18, 19, 21)),
    ],
)
def test_any_edit_of_a_transforms_code_counts(unedited, tmp_path, old, new):
    assert differences(unedited, edited_bundle(tmp_path, old, new)) == "the transforms changed"


@pytest.mark.parametrize(("old", "new"), [("image - self.centre", "self.centre - image"), ("20.5", "20.75")])
def test_any_edit_of_a_networks_code_counts(unedited, tmp_path, old, new):
    assert differences(unedited, edited_bundle(tmp_path, old, new)) == "the network changed"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  # the mean", "\n"),
        ("def clip(x):", 'def clip(x: torch.Tensor):\n        """Clip."""'),
        ("return 'a'", "return 'b'"),
        ("SEEN = []", "SEEN = [1]"),
        ("y: y - @level", "y:  (y) -  @level"),
    ],
)
def test_layout_comments_state_and_unused_code_do_not_count(unedited, tmp_path, old, new):
    assert differences(unedited, edited_bundle(tmp_path, old, new)) == ""


@pytest.mark.parametrize(
    ("release", "keys", "notices"),
    [
        ("0.2.0", {"pipeline_sha256": None}, False),
        ("0.3.0", {"network_sha256": None, "transforms_sha256": None}, False),
        ("0.4.0", {"transforms_sha256": None, "transforms_source_sha256": "transforms_sha256"}, True),
    ],
)
def test_a_stored_record_matches_by_its_weights_and_by_any_hash_of_the_source(
    unedited, tmp_path, release, keys, notices
):
    stored = unedited.model_dump(mode="json") | {"maps": [], "versions": {"monai-unc": release}}
    today = stored["model"]["settings"]
    earlier = {key: today.get(same_as, "an earlier kind of hash") for key, same_as in keys.items()}
    stored["model"]["settings"] = {key: today[key] for key in today if notices or "sha256" not in key} | earlier
    opened = RunRecord.from_stored(stored)
    assert differences(opened, unedited) == ""
    assert differences(opened, edited_bundle(tmp_path, "x + by", "by - x")) == "the transforms changed" * notices
    stored["model"]["weights_sha256"] = "other"
    assert differences(RunRecord.from_stored(stored), unedited) == "the weights changed"


def test_the_source_is_described_as_under_other_pythons():
    """The expected value is what Python 3.11 and 3.13 both gave."""
    text = "def f(x, /, *a, k=1):\n    return [f'{y:{k}}{x!r}' for y in x[1:, ...] if not y], lambda: -1.5"
    assert hash_json(syntax(ast.parse(text).body[0]))[:16] == "5ab1d11007f6085b"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_without_source_counts_too():
    def typed(text):
        return identity(t.Lambdad("image", eval(text, {"m": 3})))

    def traced(function):
        class Wrapped(torch.nn.Module):
            def forward(self, image):
                return function(image)

        return identity(network=torch.jit.trace(Wrapped(), torch.zeros(1, 1, 8, 8, 8)))

    assert typed("lambda x: x - m") == typed("lambda x: x - m") != typed("lambda x: m - x")
    records = [traced(lambda x: x - x.mean()), traced(lambda x: x.mean() - x), traced(scaled(2)), traced(scaled(3))]
    assert len({record.model_dump_json() for record in records}) == 4
    assert traced(scaled(2)) == records[2]
