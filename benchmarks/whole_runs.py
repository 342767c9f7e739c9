"""Whole processes, report included, beside the model's own tool. On CUDA where there is one.

python -m benchmarks.whole_runs DATA WORK [ROW ...]
"""

import json
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks import full_width, liver_model, tasks
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.phantom import organs_model, organs_scan, phantom_model
from benchmarks.timing import BIN, Cost, Measure, alternate, call, command, print_rows, versus
from monai_unc import load
from monai_unc.devices import choose_device
from monai_unc.files import BUNDLES
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.models.nnunet_folders import v2_folder
from tests.simulated_gpu import simulated_gpu

ROWS = (
    "hippocampus",
    "hearts",
    "gliomas",
    "liver",
    "prostate",
    "thin_liver",
    "thin_liver_one_pass",
    "simulated",
    "abdomens",
    "meshnet",
    "other_ways",
    "classes",
    "large",
    "large_unsure",
    "busy",
    "release",
)
OVERLAY = BUNDLES / "overlay" / "uncertainty.json"
_LOADING = """
import pathlib, sys, monai_unc
model = monai_unc.load(sys.argv[1])
for scan in pathlib.Path(sys.argv[2]).iterdir():
    model(scan)
"""


def full_width_prostate(root: Path) -> Path:
    """The widths and kernels that nnU-Net plans for the prostate, with a window for the cropped scans."""
    if existing := list(root.glob("*/plans.json")):
        return existing[0].parent
    stages = {
        "kernel_sizes": [[1, 3, 3]] * 2 + [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2], [2, 2, 2], [1, 2, 2]],
    }
    stage = full_width.full_width_stage([20, 160, 160], [3.6, 0.625, 0.625], ["ZScoreNormalization"] * 2, stages)
    return v2_folder(root, configurations={"3d_fullres": stage}, channels=2, folds=range(5), mirror=(0, 1, 2))


def agreement(ours: Path, theirs: Path) -> str:
    """Compare each mask of a run with the one in the folder of the model's own tool."""
    dices, masks = [], sorted(ours.glob("*/*_seg.nii.gz"))
    for mask, their_mask in zip(masks, sorted(theirs.rglob("*.nii.gz")), strict=True):
        one, other = (np.asanyarray(nib.load(each).dataobj).squeeze() for each in (mask, their_mask))
        dices.append((2 * np.sum((one == other) & (one > 0)) + 1) / (np.sum(one > 0) + np.sum(other > 0) + 1))
    stored = sum(path.stat().st_size for mask in masks for path in mask.parent.iterdir())
    return f"the masks' lowest Dice {min(dices):.5f}; {stored / len(masks) / 1e6:.2g} MB of results for each scan"


class Rows:
    def __init__(self, data: Path, work: Path, repeats: int) -> None:
        self.data, self.work, self.repeats, self.device = data, work, repeats, choose_device()

    def run(
        self, name: str, model: Path, scans: Path, *options: object, program: tuple = (BIN / "monai-unc",)
    ) -> Measure:
        return command(*program, "run", model, scans, "-o", self.work / name, "--overwrite", *options)

    def copies(self, name: str, files: Sequence[Path]) -> Path:
        """A folder of these scans, named as nnU-Net needs them."""
        scans = self.work / f"{name}_scans"
        scans.mkdir(exist_ok=True)
        for path in files:
            shutil.copyfile(path, scans / path.name.replace(".nii", "_0000.nii"))
        return scans

    def first(self, count: int, task: str) -> Path:
        return self.copies(task, sorted((self.data / task / "images").iterdir())[:count])

    def beside(self, name: str, theirs: Measure, ours: Measure, repeats: int = 1) -> str:
        shutil.rmtree(self.work / "theirs", ignore_errors=True)
        costs = alternate([theirs, ours], repeats)
        return (
            f"{versus('its own tool', costs[0], 'ours', costs[1])}; {agreement(self.work / name, self.work / 'theirs')}"
        )

    def beside_nnunet(self, name: str, model: Path, scans: Path, folds: str = "0", repeats: int = 1) -> str:
        options = ["-i", scans, "-o", self.work / "theirs", "-m", model, "-device", self.device.type]
        workers = ["-npp", 1, "-nps", 1] if self.device.type == "cpu" else []  # more would compete with the network
        theirs = command(BIN / "nnUNetv2_predict_from_modelfolder", *options, *workers, "-f", *folds.split(","))
        return self.beside(name, theirs, self.run(name, model, scans, "--folds", folds), repeats)

    def bundle_run(self, name: str, bundle: Path, scans: Path, *overlays: Path) -> Measure:
        shutil.rmtree(self.work / name, ignore_errors=True)
        configs = [str(path) for path in (bundle / "configs" / "inference.json", *overlays)]
        places = ["--bundle_root", bundle, "--dataset_dir", scans, "--output_dir", self.work / name]
        return command(sys.executable, "-m", "monai.bundle", "run", "--config_file", configs, *places)

    def hippocampi(self, count: int) -> Path:
        return self.copies(f"hippocampi_{count}", held_out(self.data)[:count])

    def hippocampus(self) -> str:
        return self.beside_nnunet("hippocampus", self.data / NNUNET, self.hippocampi(40), "all", self.repeats)

    def hearts(self) -> str:
        return self.beside_nnunet("hearts", self.data / tasks.HEART, self.first(20, "acdc"), repeats=self.repeats)

    def gliomas(self) -> str:
        return self.beside_nnunet("gliomas", self.data / tasks.GLIOMA, self.first(4, "glioma"))

    def liver(self) -> str:
        scans = self.copies("whole_cts", liver_model.held_out(self.data, 0)[:1])
        return self.beside_nnunet("liver", liver_model.trained_liver(self.data, self.work), scans)

    def thin_ct(self, mirror: tuple[int, ...] | None = None) -> tuple[Path, Path]:
        """A thin network that tells tissues apart by their intensity, and a real CT at the size of a liver scan."""
        root = self.work / ("thin_ct_mirrored" if mirror else "thin_ct")
        return phantom_model(root, 128, (2, 4, 4), 1, mirror=mirror), full_width.liver(self.data, self.work).scans

    def thin_liver(self) -> str:
        """With eight mirrors, as nnU-Net plans for the liver."""
        return self.beside_nnunet("thin_liver", *self.thin_ct(mirror=(0, 1, 2)))

    def thin_liver_one_pass(self) -> str:
        return self.beside_nnunet("thin_liver", *self.thin_ct())

    def simulated(self) -> str:
        """What the host would still do beside a GPU, with the results saved."""
        folder, scans = self.thin_ct()
        voxels = nib.load(scans / "ct_0000.nii.gz").get_fdata()
        cubic = call(lambda: ndimage.zoom(voxels, np.divide((500, 500, 192), voxels.shape), mode="nearest"))()
        shutil.rmtree(self.work / "simulated", ignore_errors=True)
        with simulated_gpu() as gpu:
            model = load(folder, device="cuda")
            whole = call(lambda: model(scans / "ct_0000.nii.gz").save(self.work / "simulated"))()
        return (
            f"the host takes {whole.seconds - gpu.device_seconds:.1f} s, and SciPy's cubic resampling "
            f"{cubic.seconds:.1f} s; {gpu.bytes_to_host / voxels.size:.1f} bytes to the host for each voxel"
        )

    def prostate(self) -> str:
        """The first two scans that fit into one window."""
        model, scans = full_width_prostate(self.work / "prostate_model"), self.work / "prostates"
        scans.mkdir(exist_ok=True)
        images = {path.name: nib.load(path) for path in sorted((self.data / "msd_prostate" / "imagesTr").glob("p*"))}
        extents = {name: np.multiply(each.shape, each.header.get_zooms())[:3] for name, each in images.items()}
        names = [name for name, extent in extents.items() if (extent < [100.3, 100.3, 73]).all()][:2]
        for name in names:
            for channel, image in enumerate(nib.four_to_three(images[name])):
                nib.save(image, scans / name.replace(".nii", f"_{channel:04}.nii"))
        return self.beside_nnunet("prostate", model, scans, "0,1,2,3,4")

    def beside_bundle(self, name: str, bundle: Path, scans: Path) -> str:
        return self.beside(name, self.bundle_run("theirs", bundle, scans), self.run(name, bundle, scans))

    def abdomens(self) -> str:
        return self.beside_bundle("abdomens", self.data / "trained" / "abdomen", self.first(4, "abdomen"))

    def meshnet(self) -> str:
        return self.beside_bundle("meshnet", self.data / "meshnet_104" / "bundle", self.data / "meshnet_104" / "scans")

    def other_ways(self) -> str:
        """The hearts and the abdomens again, without the command."""
        heart, hearts = self.data / tasks.HEART, self.first(20, "acdc")
        abdomen, abdomens = self.data / "trained" / "abdomen", self.first(4, "abdomen")
        (nnunet := self.work / "heart.json").write_text(json.dumps({"model_dir": str(heart)}))
        savers = [{"_target_": f"monai_unc.{name}Saver"} for name in ("ScoreTable", "Report")]
        savers.append({"_target_": "monai_unc.CaseSaver", "output_dir": "@output_dir"})
        plain = {"inferer": {"_target_": "monai_unc.UncertaintyInferer"}, "+handlers": savers}
        (handlers := self.work / "handlers.json").write_text(
            json.dumps(plain | {"postprocessing#transforms#3#_disabled_": True})
        )
        ways = {
            "hearts through load": command(sys.executable, "-c", _LOADING, heart, hearts),
            "hearts through the nnunet bundle": self.bundle_run("by_bundle", BUNDLES / "nnunet", hearts, nnunet),
            "abdomens through load": command(sys.executable, "-c", _LOADING, abdomen, abdomens),
            "abdomens through the overlay": self.bundle_run("by_overlay", abdomen, abdomens, OVERLAY),
            "abdomens through the handlers": self.bundle_run("by_handlers", abdomen, abdomens, handlers),
        }
        return "; ".join("{} {:.0f} s, {:.1f} GB".format(name, *way()) for name, way in ways.items())

    def organs(self, shape: tuple[int, int, int], classes: int, gap: int = 2) -> Measure:
        scan = organs_scan(self.work / f"organs_{classes}_{shape[0]}.nii.gz", shape, classes)
        model = organs_model(self.work / f"thin_{classes}_{gap}", classes, gap=gap)
        return self.run(f"organs_{classes}_{shape[0]}_{gap}", model, scan)

    def classes(self) -> str:
        few, many = alternate([self.organs((100, 100, 100), classes) for classes in (3, 100)], 1)
        return versus("3 classes", few, "100", many)

    def large(self) -> str:
        """A network that is sure of one or two classes in each voxel."""
        return "{:.0f} s, {:.2f} GB".format(*self.organs((256, 256, 300), 100, gap=20)())

    def large_unsure(self) -> str:
        return "{:.0f} s, {:.2f} GB".format(*self.organs((256, 256, 300), 100)())

    def busy(self) -> str:
        jobs = [self.run(name, self.data / NNUNET, self.hippocampi(12)) for name in ("first", "second")]

        def both() -> Cost:
            with ThreadPoolExecutor() as pool:
                return max(pool.map(lambda job: job(), jobs))

        one, two = alternate([jobs[0], both], self.repeats)
        return versus("one job", one, "two at once", two)

    def release(self) -> str:
        """The first release of a finished run of tiny scans, which also remakes its page."""
        model, costs = host(self.work / "threshold"), []
        for count in (250, 1000):
            scans, out = write_cohort(self.work / "ball_scans", range(count)), self.work / "balls"
            command(BIN / "monai-unc", "run", model, scans, "-o", out, "--resume", *RECIPE)()
            costs.append(command(BIN / "monai-unc", "release", out, "-o", self.work / f"released_{count}")())
        return versus("250 cases", costs[0], "1000", costs[1])


if __name__ == "__main__":
    print_rows(Rows, ROWS, __doc__)
