"""Whole processes, report included, beside the model's own tool. On CUDA where there is one.

python -m benchmarks.whole_runs DATA WORK [ROW ...]
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks import full_width
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.phantom import organs_model, organs_scan, phantom_model
from benchmarks.timing import BIN, Cost, Measure, alternate, call, command, print_rows, versus
from monai_unc import load
from monai_unc.devices import choose_device
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.models.nnunet_folders import v2_folder
from tests.simulated_gpu import simulated_gpu

ROWS = (
    "hippocampus",
    "prostate",
    "thin_liver",
    "thin_liver_one_pass",
    "simulated",
    "meshnet",
    "classes",
    "large",
    "large_unsure",
    "busy",
    "bfloat16",
    "release",
)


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


def differing(first: Path, second: Path) -> str:
    one, other = (np.asanyarray(nib.load(each).dataobj) for each in (first, second))
    return f"{np.count_nonzero(one != other)} of {np.count_nonzero(other)} mask voxels differ"


class Rows:
    def __init__(self, data: Path, work: Path, repeats: int) -> None:
        self.data, self.work, self.repeats, self.device = data, work, repeats, choose_device()

    def run(
        self, name: str, model: Path, scans: Path, *options: object, program: tuple = (BIN / "monai-unc",)
    ) -> Measure:
        return command(*program, "run", model, scans, "-o", self.work / name, "--overwrite", *options)

    def upstream(self, model: Path, scans: Path, *folds: object) -> Measure:
        options = ["-i", scans, "-o", self.work / "upstream", "-m", model, "-f", *folds, "-device", self.device.type]
        workers = ["-npp", 1, "-nps", 1] if self.device.type == "cpu" else []  # more would compete with the network
        return command(BIN / "nnUNetv2_predict_from_modelfolder", *options, *workers)

    def hippocampi(self, count: int) -> Path:
        scans = self.work / f"hippocampi_{count}"
        scans.mkdir(exist_ok=True)
        for path in held_out(self.data)[:count]:
            shutil.copyfile(path, scans / path.name.replace(".nii", "_0000.nii"))
        return scans

    def hippocampus(self) -> str:
        model, scans = self.data / NNUNET, self.hippocampi(40)
        sides = [self.upstream(model, scans, "all"), self.run("hippocampus", model, scans)]
        theirs, ours = alternate(sides, self.repeats)
        return versus("nnU-Net", theirs, "ours", ours)

    def thin_ct(self, mirror: tuple[int, ...] | None = None) -> tuple[Path, Path]:
        """A thin network that tells tissues apart by their intensity, and a real CT at the size of a liver scan."""
        root = self.work / ("thin_ct_mirrored" if mirror else "thin_ct")
        return phantom_model(root, 128, (2, 4, 4), 1, mirror=mirror), full_width.liver(self.data, self.work).scans

    def thin_liver(self) -> str:
        """With eight mirrors, as nnU-Net plans for the liver."""
        return self.beside_upstream(*self.thin_ct(mirror=(0, 1, 2)))

    def thin_liver_one_pass(self) -> str:
        return self.beside_upstream(*self.thin_ct())

    def beside_upstream(self, model: Path, scans: Path) -> str:
        theirs, ours = alternate([self.upstream(model, scans, 0), self.run("thin_liver", model, scans)], 1)
        masks = self.work / "thin_liver" / "ct" / "ct_seg.nii.gz", self.work / "upstream" / "ct.nii.gz"
        stored = sum(path.stat().st_size for path in masks[0].parent.iterdir())
        return f"{versus('nnU-Net', theirs, 'ours', ours)}; {differing(*masks)}; {stored / 1e6:.0f} MB of results"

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
        theirs, ours = alternate([self.upstream(model, scans, *range(5)), self.run("prostate", model, scans)], 1)
        case = names[0].partition(".")[0]
        masks = self.work / "prostate" / case / f"{case}_seg.nii.gz", self.work / "upstream" / names[0]
        return f"{versus('nnU-Net', theirs, 'ours', ours)}; {differing(*masks)}"

    def meshnet(self) -> str:
        bundle, scans = self.data / "meshnet_104" / "bundle", self.data / "meshnet_104" / "scans"
        places = ["--bundle_root", bundle, "--dataset_dir", scans, "--output_dir", self.work / "meshnet_own"]
        config = bundle / "configs" / "inference.json"
        own = command(sys.executable, "-m", "monai.bundle", "run", "--config_file", config, *places)
        theirs, ours = alternate([own, self.run("meshnet", bundle, scans)], 1)
        masks = next(self.work.glob("meshnet/*/*_seg.nii.gz")), next(self.work.glob("meshnet_own/*/*.nii.gz"))
        return f"{versus('its own run', theirs, 'ours', ours)}; {differing(*masks)}"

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

    def bfloat16(self) -> str:
        names, scans = ("float32", "bfloat16"), self.hippocampi(12)
        full, half = alternate([self.run(n, self.data / NNUNET, scans, "--precision", n) for n in names], self.repeats)
        maps = [[nib.load(each).get_fdata() for each in sorted(self.work.glob(f"{n}/*/*_uncertainty*"))] for n in names]
        gap = max(np.abs(one - other).max() for one, other in zip(*maps, strict=True))
        return f"{versus('float32', full, 'bfloat16', half)}; uncertainty within {gap:.2g}"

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
