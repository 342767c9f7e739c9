"""A model's record changes with whatever changes its output, and with nothing else."""

import pytest
import torch
from monai import transforms as t
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import UNet

from monai_unc import load_bundle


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
