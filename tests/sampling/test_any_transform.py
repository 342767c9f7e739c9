"""Any MONAI transform as TTA, against a plain loop of transform, network and inverse."""

import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import SimpleInferer, SliceInferer
from monai.utils import set_determinism

from monai_unc import Recipe, TTAFlip, TTALight, TTANoise, TTARotate, TTARotated, TTAScale, UncertaintyError
from monai_unc.inferers import UncertaintyInferer, statistics
from monai_unc.inferers.inferer import monai_predictor
from monai_unc.inferers.recipe import schedule
from tests.support import ROOT, smooth_noise

IMAGE = torch.from_numpy(smooth_noise((30, 22))).float()[None, None]
VOLUME = torch.from_numpy(smooth_noise((14, 12, 10))).float()[None, None]


class Lopsided(torch.nn.Module):
    """Its output depends on where a voxel lies, so a wrong way back shows."""

    def __init__(self, lean=1.0):
        super().__init__()
        self.lean = lean

    def forward(self, image):
        logit = 3 * image[:, :1] + self.lean * torch.linspace(-1, 1, image.shape[-1])
        return torch.cat([-logit, logit], dim=1)


class Shift(mt.RandomizableTransform, mt.InvertibleTransform):
    """A user's own: rolls the image, which no linear map does, by a draw from torch's global generator."""

    def __init__(self, most=5):
        super().__init__()
        self.most = most

    def __call__(self, image):
        self.by = int(torch.randint(1, self.most, ()))
        return image.roll(self.by, 2)

    def inverse(self, image):
        return image.roll(-self.by, 2)


def sampled(tta, image=IMAGE, network=None, **settings):
    return UncertaintyInferer(tta=tta, **{"dropout": "none", "samples": 4} | settings)(image, network or Lopsided())


def plain_loop(transform, image, samples=4):
    """Sample n seeds the transform with the first number of the recipe's stream n."""
    outputs = []
    for number in range(samples):
        seed = int(np.random.default_rng(np.random.SeedSequence(0, spawn_key=(number,))).integers(2**31))
        torch.manual_seed(seed)
        transform.set_random_state(seed)
        shown = transform(MetaTensor(image[0].clone()))
        output = MetaTensor(Lopsided()(shown.as_tensor()[None])[0].softmax(0)).copy_meta_from(shown)
        outputs.append((transform.inverse(output) if hasattr(transform, "inverse") else output).as_tensor())
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("transform", "image", "margin"),
    [
        (mt.RandFlip(0.5, 1), IMAGE, 0),
        (mt.RandAxisFlip(0.9), VOLUME, 0),
        (mt.RandRotate90(0.9), IMAGE, 0),
        (mt.RandRotate(0.2, prob=1), IMAGE, 5),
        (mt.RandZoom(1, 0.8, 1.2, mode="bilinear"), IMAGE, 5),
        (mt.RandAffine(1, rotate_range=0.1, translate_range=2), IMAGE, 6),
        (mt.RandGaussianNoise(1.0), VOLUME, 0),
        (mt.RandGaussianSmooth(prob=1), IMAGE, 0),
        (mt.RandGibbsNoise(1.0), VOLUME, 0),
        (Shift(), IMAGE, 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_samples_are_those_of_a_plain_loop(transform, image, margin):
    result, expected = sampled(transform, image), plain_loop(transform, image)[:, 1]
    inner = tuple(slice(margin, side - margin) for side in image.shape[2:])
    assert expected.std(0).max() > 0.01
    torch.testing.assert_close(
        result.map("mean")[-1].as_subclass(torch.Tensor)[inner], expected.mean(0)[inner], atol=1e-4, rtol=0
    )


def test_forms_and_containers_give_the_same_samples():
    listed = sampled([mt.RandFlip(0.5, 1), TTARotate(), mt.RandGaussianNoise(1.0)]).map("std")
    composed = mt.Compose([mt.RandFlipd(["label", "image"], 0.5, 1), TTARotated("x"), mt.RandGaussianNoised("x", 1.0)])
    torch.testing.assert_close(sampled(composed).map("std"), listed)
    either = sampled(
        mt.OneOf([mt.Flip(1), mt.Compose([mt.Rotate90(), mt.Flip(0), TTAFlip([1])])]), network=Lopsided(0), samples=6
    )
    assert either.map("std").max() < 1e-5


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_voxels_out_of_view_show_no_doubt(padding):
    shifts = mt.RandAffine(1, translate_range=8, mode="nearest", padding_mode=padding)
    assert sampled([shifts, mt.RandRotate90(0.5)], network=Lopsided(0)).map("std").max() < 1e-5


def test_sparse_statistics_agree_with_dense_ones(monkeypatch):
    tta = [mt.RandRotate90(0.7), mt.RandAffine(1, rotate_range=0.3, translate_range=3)]
    dense = sampled(tta, IMAGE * 2 - 2).map("mean")
    monkeypatch.setattr(statistics, "SMALL_VOXELS", 10)
    monkeypatch.setattr(statistics, "values_at_once", lambda _: 200)
    sparse = sampled(tta, IMAGE * 2 - 2)
    assert sparse.cases[0].prediction.is_sparse
    torch.testing.assert_close(sparse.map("mean"), dense, atol=1e-3, rtol=0)


def test_prompts_only_move():
    predictor = replace(monai_predictor(Lopsided(), SimpleInferer(), "softmax", None), image_channels=1)
    image = IMAGE[0].repeat(2, 1, 1)
    grid = predictor.grid(image)
    view, _ = next(schedule(predictor, Recipe(tta=[mt.Flip(0), mt.RandShiftIntensity((1, 2), prob=1)]), grid))
    (intensities, prompt), _ = view.show(image, grid)
    assert torch.equal(prompt, image[1].flip(0))
    assert (intensities - prompt).min() > 0.99


@pytest.mark.parametrize(
    ("transform", "image"),
    [
        (mt.Rand3DElastic((5, 7), (50, 150)), VOLUME),
        (mt.Rand2DElastic(20, (1, 2)), IMAGE),
        (mt.RandGridDistortion(), IMAGE),
        (mt.Lambda(lambda image: image.flip(1)), IMAGE),
        (mt.OneOf([mt.Flip(0), mt.Lambdad("image", lambda image: image.roll(1, 2))], [0.99, 0.01]), IMAGE),
        (mt.CenterSpatialCrop(8), VOLUME),
        (mt.CenterSpatialCrop((200, 20)), IMAGE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_undone_is_refused(transform, image):
    with pytest.raises(UncertaintyError, match="cannot be undone"):
        sampled(transform, image)


def test_forbidden_mirrors_and_tilted_slices_are_refused():
    with pytest.raises(UncertaintyError, match=r"mirrors axes \[0\], but the model allows only \[1\]"):
        sampled(mt.RandFlip(0.01, 0), mirror_axes=[1])
    slices = SliceInferer(spatial_dim=0, roi_size=(12, 10))
    with pytest.raises(UncertaintyError, match="tilts slices"):
        sampled(mt.RandRotate(range_y=0.3), VOLUME, inferer=slices)
    assert sampled(mt.RandRotate(range_x=0.3, prob=1), VOLUME, inferer=slices).map("std").max() > 0.01


def test_subclasses_of_ours_really_run():
    class Plain(TTARotate):
        pass

    class Still(TTARotate):
        def draw(self, rng, grid):
            return TTANoise(0.3).draw(rng, grid)

    class Brighter(TTARotate):
        def __call__(self, image, **settings):
            return super().__call__(image, **settings) + 10

    assert torch.equal(sampled(Plain()).map("std"), sampled(TTARotate()).map("std"))
    assert torch.equal(sampled(Still()).map("std"), sampled(TTANoise(0.3)).map("std"))
    assert sampled(Brighter()).map("mean")[-1, 5:-5, 5:-5].min() > 0.99


def test_draws_follow_the_seed_alone_and_change_no_state():
    tta = [
        Shift(),
        mt.RandGaussianNoise(1.0).set_random_state(1),
        lambda image: image + np.random.rand() + random.random(),
    ]

    def states():
        return pickle.dumps([tta[:2], np.random.get_state(), random.getstate(), torch.get_rng_state().numpy()])

    before, first = states(), sampled(tta).map("std")
    assert states() == before
    torch.manual_seed(5)
    tta[1](tta[0](IMAGE[0]))
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(result.map("std"), first) for result in pool.map(sampled, [tta, tta]))
    assert not torch.equal(sampled(tta, seed=1).map("std"), first)


def test_monais_transforms_are_rebuilt_from_their_description():
    used = mt.RandRotate(0.2, prob=1)
    used(IMAGE[0])
    recipe = Recipe(
        tta=[mt.RandFlip(0.5, 0), used, mt.OneOf([mt.RandAffined("image", prob=1, shear_range=0.1), TTAScale()])]
    )
    stored = json.loads(recipe.model_dump_json())
    assert stored["tta"][0] == {"_target_": "RandFlip", "prob": 0.5, "spatial_axis": 0}
    assert Recipe(**stored) == recipe
    assert torch.equal(sampled(stored["tta"]).map("std"), sampled(recipe.tta).map("std"))


def test_a_users_transform_is_recognised_but_not_rebuilt():
    used = Shift()
    used(IMAGE[0])
    recipe = Recipe(tta=used)
    assert Recipe(tta=Shift()) == recipe != Recipe(tta=Shift(6))
    assert Recipe(tta=mt.Lambda(lambda x: x + 1)) != Recipe(tta=mt.Lambda(lambda x: x + 2))
    assert torch.equal(sampled(Recipe(**dict(recipe)).tta).map("std"), sampled(used).map("std"))
    with pytest.raises(UncertaintyError, match="Shift cannot be built from a file, so give it again"):
        Recipe(**recipe.model_dump(mode="json"))


def test_a_description_is_the_same_in_another_process_and_ours_need_no_monai():
    code = """
import sys
from monai_unc.inferers import Recipe, sampler
Recipe(), Recipe(tta=[{"_target_": "monai_unc.TTANoise"}]).transforms()
assert "monai" not in sys.modules
print(Recipe(tta=eval(sys.argv[1])).tta)
"""
    function = "lambda image: image * len({'a', 'b'}) + ('a' in {'a', 'b', 'c'})"
    printed = subprocess.run([sys.executable, "-c", code, function], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == str(Recipe(tta=eval(function)).tta)


@pytest.mark.parametrize(
    "config",
    [
        {"_target_": "SaveImage"},
        {"_target_": "monai.transforms.Lambda", "func": "print"},
        {"_target_": "RandFlip", "prob": "$1 / 2"},
        {"_target_": "OneOf", "transforms": [{"_target_": "builtins.print"}]},
        {"_target_": "RandFlip", "chance": 1},
    ],
)
def test_a_file_builds_nothing_but_transforms(config):
    with pytest.raises(UncertaintyError, match=r"takes only|evaluates nothing|cannot be built"):
        Recipe(tta=[config])


def test_a_recipe_file_gives_monais_transforms_to_the_command(cli, tmp_path):
    tta = [
        {"_target_": "RandGaussianNoise", "prob": 1.0},
        {"_target_": "RandRotate", "range_x": [-0.1, 0.1], "prob": 1},
    ]
    (tmp_path / "recipe.json").write_text(json.dumps({"samples": 2, "tta": tta}))
    run = [
        "run",
        ROOT / "bundles/hippocampus",
        ROOT / "monai_unc/demo_scans/left_hippocampus.nii.gz",
        "-o",
        tmp_path / "out",
    ]
    cli(*run, "--recipe", tmp_path / "recipe.json")
    cli(*run, "--resume")
    assert json.loads((tmp_path / "out/run.json").read_text())["recipe"]["tta"] == tta


def test_the_light_schedule_takes_any_transforms():
    assert Recipe(tta=TTALight([TTARotate(10), TTAScale(0.1)])) == Recipe() != Recipe(tta=[TTARotate(), TTAScale()])
    recipe = Recipe(tta=TTALight([TTARotate(5), mt.RandGaussianNoise(1.0)]))
    assert Recipe(**recipe.model_dump(mode="json")) == recipe
    assert sampled(recipe.tta).map("std").max() > 0.01


def test_ours_are_seeded_and_repeated_as_monais_are():
    assert torch.equal(TTARotate()(IMAGE[0], randomize=False), IMAGE[0])
    shown = []
    for seed in (1, 1, 2):
        set_determinism(seed)
        shown.append(mt.Compose([TTARotated("image", 30)])({"image": IMAGE[0]})["image"])
    set_determinism(None)
    assert torch.equal(shown[0], shown[1])
    assert not torch.equal(shown[0], shown[2])
