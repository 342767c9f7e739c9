"""`UncertaintyInferer` where MONAI expects an inferer."""

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from monai import transforms as t
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanDice, from_engine
from monai.inferers import SimpleInferer

from monai_unc import UncertaintyError, UncertaintyInferer
from tests.support import Threshold, save, smooth_noise

INFERER = UncertaintyInferer(samples=3, sites=["conv"])
BATCH = torch.randn(2, 1, 6, 7, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_evaluator_inverts_scores_and_saves_each_case(tmp_path, batch_size):
    affines = [np.diag([-1.0, 1, 1, 1]), np.diag([1.0, -1, 4, 1])]
    scans = [smooth_noise((10, 12, 8), seed) for seed in range(2)]
    cases = [
        {
            "image": save(tmp_path / f"scan{n}.nii.gz", scans[n], affines[n]),
            "label": save(tmp_path / f"label{n}.nii.gz", np.uint8(scans[n] > 0.2), affines[n]),
        }
        for n in range(2)
    ]
    before = t.Compose(
        [t.LoadImaged(["image", "label"], ensure_channel_first=True), t.Orientationd("image", "RAS", labels=None)]
    )
    scores = []

    def add_maps(case):
        scores.append(case["pred"].scores().case)
        return case | case["pred"].images("mask", "uncertainty")

    def evaluate(inferer, keys, *first):
        after = [
            t.Activationsd("pred", softmax=True),
            t.Invertd(keys, before, orig_keys="image", nearest_interp=False),
            t.AsDiscreted("pred", argmax=True),
            *(t.SaveImaged(k, output_dir=tmp_path, output_postfix=k, separate_folder=False) for k in keys),
        ]
        evaluator = SupervisedEvaluator(
            torch.device("cpu"),
            DataLoader(Dataset(cases, before), batch_size=batch_size),
            Threshold(),
            inferer=inferer,
            postprocessing=t.Compose([*first, *after]),
            key_val_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        )
        evaluator.run()
        return evaluator.state.metrics["dice"]

    assert 0.5 < evaluate(SimpleInferer(), ["pred"]) == evaluate(INFERER, ["pred", "mask", "uncertainty"], add_maps)
    for n, case in enumerate(cases):
        alone = INFERER(before(case)["image"][None], Threshold())
        spread = alone.map("uncertainty").flip(n)
        for name, expected in {"pred": scans[n] > 0, "mask": scans[n] > 0, "uncertainty": spread}.items():
            saved = nibabel.load(tmp_path / f"scan{n}_{name}.nii.gz")
            np.testing.assert_array_equal(saved.get_fdata(), expected)
            np.testing.assert_array_equal(saved.affine, affines[n])
        assert scores[n] == alone.scores().case


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_the_mask_and_maps_of_one_image_can_be_inverted(activation):
    before = t.Compose([t.Spacing(2.0), t.Flip(0)])
    image = before(MetaTensor(torch.from_numpy(smooth_noise((11, 13, 9)))[None]))
    result = UncertaintyInferer(activation=activation, samples=2, sites=["conv"])(image[None], Threshold())
    for each in (result.output, result.map("std"), result.map("range")[None], *result.images("mask").values()):
        assert torch.equal(each.affine, image.affine)
        assert before.inverse(each).shape[1:] == (11, 13, 9)
    assert torch.equal(result.mask.affine, image.affine)
    assert len(image.applied_operations) == 2


@pytest.mark.parametrize("convert", [torch.clone, MetaTensor, lambda batch: batch.double().numpy()])
def test_each_case_of_a_batch_is_as_if_it_were_alone(convert):
    result = INFERER(convert(BATCH), Threshold())
    assert torch.equal(result, Threshold()(BATCH))
    for n, item in enumerate(decollate_batch(result)):
        expected = INFERER(BATCH[n : n + 1], Threshold()).map("std")
        for case in (item, result[n], result[n : n + 1]):
            assert torch.equal(case.map("std"), expected)
    with pytest.raises(UncertaintyError, match="holds 2 cases"):
        result.scores()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (SimpleITK.Image(4, 4, 4, SimpleITK.sitkFloat32), r"use monai_unc\.load"),
        (nibabel.Nifti1Image(np.zeros((4, 4, 4)), np.eye(4)), r"use monai_unc\.load"),
        (np.zeros((4, 4, 4)), "batch, channels"),
    ],
)
def test_other_inputs_are_refused(inputs, message):
    with pytest.raises(UncertaintyError, match=message):
        INFERER(inputs, Threshold())
