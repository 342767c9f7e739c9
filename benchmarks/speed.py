"""Speed and memory beside the alternatives, on CUDA where there is one. Finished rows are kept in WORK.

python -m benchmarks.speed DATA WORK [ROW ...]
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from benchmarks import baselines
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.phantom import phantom_model, phantom_scan
from benchmarks.timing import BIN, Measure, alternate, call, command, print_rows, versus
from monai_unc import DropoutWrapper, FrequencyDropout, Recipe, find_cases, load, load_medsam, load_nnunet
from monai_unc.core.scan_work import choose_device
from monai_unc.models.segmenter import Prepared, Segmenter
from monai_unc.records.settings import PAPERS
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.sampler import Sampler
from monai_unc.scans.read import read_scan

ROWS = ("layer", "decoder", "tta", "call", "sam", "probe", "samples", "voxels", "help", "ct")


def prepare(model: Segmenter, path: Path) -> Prepared:
    (case,) = find_cases(path)
    return model.prepare(read_scan(case.files, model.needs), case)


def sample(prepared: Prepared, recipe: Recipe) -> Prediction:
    image = prepared.image.to(prepared.predictor.device)
    return Sampler(image, prepared.predictor, prepared.affine).sample(recipe)


class Rows:
    def __init__(self, data: Path, work: Path, repeats: int) -> None:
        self.data, self.work, self.repeats, self.device = data, work, repeats, choose_device()

    def run(self, model: Path, scans: Path, *options: object) -> Measure:
        return command(BIN / "monai-unc", "run", model, scans, "-o", self.work / "out", "--overwrite", *options)

    @cached_property
    def hippocampus(self) -> tuple[torch.Tensor, Predictor]:
        """The baselines make no mask from eight mirrors, so here ours is one pass too."""
        prepared = prepare(load_nnunet(self.data / NNUNET, device=self.device), held_out(self.data)[0])
        return prepared.image.to(self.device), replace(prepared.predictor, averages_mirrors=False)

    def against(self, name: str, recipe: Recipe, baseline: Callable[..., torch.Tensor]) -> str:
        image, predictor = self.hippocampus
        sides = [
            call(lambda: Sampler(image, predictor).sample(recipe)),
            call(lambda: baseline(image, predictor.networks[0], 30)),
        ]
        ours, theirs = alternate(sides, 2 * self.repeats + 1)
        return versus("ours", ours, name, theirs)

    def layer(self) -> str:
        features, fast = torch.randn(1, 32, 20, 160, 128, device=self.device), FrequencyDropout(0.08)
        ours, plain = alternate([call(lambda: fast(features)), call(lambda: baselines.plain_layer(features))], 15)
        return versus("ours", ours, "plain", plain)

    def decoder(self) -> str:
        return self.against("plain loop", Recipe(samples=30, tta="none"), baselines.plain_loop)

    def tta(self) -> str:
        return self.against("TestTimeAugmentation", Recipe(samples=30, tta="full", dropout="none"), baselines.monai_tta)

    def call(self) -> str:
        path, model = held_out(self.data)[0], load(self.data / NNUNET)
        prepared = prepare(model.segmenter, path)
        sides = [call(lambda: sample(prepared, model.recipe).scores()), call(lambda: model(path))]
        passes, whole = alternate(sides, 2 * self.repeats + 1)
        return versus("passes and statistics", passes, "a whole call", whole)

    def sam(self) -> str:
        slices = self.data / "msd_liver_slices"
        model = load_medsam("facebook/sam-vit-base", boxes=slices / "labels", device=self.device)
        prepared = prepare(model, min((slices / "images").iterdir()))
        wrapper, window = DropoutWrapper(prepared.predictor.networks[0]), prepared.image[None, :, 0]
        sides = [
            lambda: sample(prepared, Recipe(samples=30, tta="none")),
            lambda: wrapper(window.to(self.device)),
        ]
        with torch.no_grad():
            ours, one = alternate([call(side) for side in sides], self.repeats)
        return versus("ours", ours, "30 times one whole pass", one._replace(seconds=30 * one.seconds))

    def probe(self) -> str:
        model = load_nnunet(phantom_model(self.work / "wide", 32, (12, 24, 48), 3), device=self.device)
        prepared = prepare(model, phantom_scan(self.work / "sparse.nii.gz", (130, 130, 96), radius=0.14, centre=0.38))
        results = {}

        def side(probe: int) -> Measure:
            return call(lambda: results.update({probe: sample(prepared, Recipe(**PAPERS, probe=probe))}))

        probing, every = alternate([side(2), side(0)], 1)
        touched = []
        prepared.predictor.windows(
            (results[0].mask > 0)[None, None].float(), lambda box: touched.append(box.any()) or box
        )
        gap = max(
            abs(results[2].map(name) - results[0].map(name)).max() for name in ("uncertainty", "error_probability")
        )
        scores = [results[each].scores().case["fiu_od"] for each in (2, 0)]
        return (
            f"{versus('probe 2', probing, 'every window', every)}; {sum(touched) / len(touched):.0%} of windows "
            f"touched; maps within {gap:.2g}, FIU-OD within {abs(scores[0] / scores[1] - 1):.2%}"
        )

    def thin(self, shape: tuple[int, int, int], *options: object) -> Measure:
        scan = phantom_scan(self.work / f"ct_{shape[0]}_{shape[2]}.nii.gz", shape)
        return self.run(phantom_model(self.work / "thin", 64, (2, 4, 4), 1), scan, *options)

    def samples(self) -> str:
        few, many = alternate([self.thin((160, 160, 128), "--samples", count) for count in (5, 50)], 1)
        return f"{versus('5 samples', few, '50', many)}; memory ratio {many.gigabytes / few.gigabytes:.2f}"

    def voxels(self) -> str:
        small, large = alternate([self.thin((160, 160, depth), "--samples", 10) for depth in (96, 960)], 1)
        return versus("160 x 160 x 96", small, "x 960", large)

    def help(self) -> str:
        sides = [command(BIN / "monai-unc", "--help"), command(BIN / "monai-unc", "run", "--sampels", code=2)]
        usage, mistake = alternate(sides, 5)
        return f"--help {usage.seconds:.2f} s; mistyped option {mistake.seconds:.2f} s"

    def ct(self) -> str:
        return "{:.0f} s, {:.2f} GB".format(*self.thin((512, 512, 480))())


if __name__ == "__main__":
    print_rows(Rows, ROWS, __doc__)
