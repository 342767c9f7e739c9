"""The speed of parts beside the alternatives, on CUDA where there is one. Finished rows are kept in WORK.

python -m benchmarks.speed DATA WORK [ROW ...]
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from benchmarks import baselines
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.timing import BIN, alternate, call, command, print_rows, versus
from monai_unc import Recipe, find_cases, load, load_nnunet
from monai_unc.devices import choose_device
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.read import read_scan
from monai_unc.models.segmenter import Prepared, Segmenter

ROWS = ("decoder", "tta", "call", "help")


def prepare(model: Segmenter, path: Path) -> Prepared:
    (case,) = find_cases(path)
    return model.prepare(read_scan(case.files, model.needs), case)


def sample(prepared: Prepared, recipe: Recipe) -> Prediction:
    image = prepared.image.to(prepared.predictor.device)
    return Sampler(image, prepared.predictor, prepared.affine).sample(recipe)


class Rows:
    def __init__(self, data: Path, work: Path, repeats: int) -> None:
        self.data, self.work, self.repeats, self.device = data, work, repeats, choose_device()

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

    def help(self) -> str:
        sides = [command(BIN / "monai-unc", "--help"), command(BIN / "monai-unc", "run", "--sampels", code=2)]
        usage, mistake = alternate(sides, 5)
        return f"--help {usage.seconds:.2f} s; mistyped option {mistake.seconds:.2f} s"


if __name__ == "__main__":
    print_rows(Rows, ROWS, __doc__)
