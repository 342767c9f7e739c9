"""Where the experiments' images come from: a folder of that name under ``--data``, or else ``data_manifests/``."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from monai_unc.io.downloads import download

Pair = tuple[Path, Path]

#: ISIC 2017 holds these pictures twice. The copy in the later part goes.
_ISIC_COPIES = {"test_0486", "test_0579", "test_0465", "test_0487", "test_0504", "val_0073"}
_ISIC_2018_PARTS = {"test": slice(519), "val": slice(519, 779), "train": slice(779, None)}
_DECATHLON = {"msd_prostate": "Task05_Prostate", "msd_liver": "Task03_Liver", "msd_hippocampus": "Task04_Hippocampus"}


def _files(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


@dataclass(frozen=True)
class Data:
    root: Path | None

    def own(self, name: str) -> Path | None:
        return self.root / name if self.root and (self.root / name).is_dir() else None

    def skin(self, part: str) -> list[Pair]:
        """``train``, ``val`` or ``test``. ISIC 2018's training archive is split at random, with 519 to test."""
        if folder := self.own("isic2017"):
            images = [path for path in _files(folder / "images", f"{part}_*") if path.stem not in _ISIC_COPIES]
            return [(path, folder / "labels" / f"{path.stem}.png") for path in images]
        folder = download("isic2018")
        images = _files(folder / "ISIC2018_Task1-2_Training_Input", "*.jpg")
        chosen = np.random.default_rng(0).permutation(len(images))[_ISIC_2018_PARTS[part]]
        labels = folder / "ISIC2018_Task1_Training_GroundTruth"
        return [(images[index], labels / f"{images[index].stem}_segmentation.png") for index in chosen]

    def nuclei(self) -> list[Path]:
        if folder := self.own("dsb2018_nuclei"):
            return _files(folder / "images")
        return _files(download("dsb2018_nuclei"), "*/images/*.png")[:140]

    def chest(self) -> list[Path]:
        if folder := self.own("montgomery"):
            return _files(folder / "images")
        return _files(download("montgomery") / "MontgomerySet" / "CXR_png", "*.png")

    def lung_labels(self, images: list[Path], folder: Path) -> Path:
        """One mask a picture, without the specks that would each become a box prompt."""
        folder.mkdir(parents=True, exist_ok=True)
        for image in images:
            if own := self.own("montgomery"):
                parts = [own / "labels" / image.name]
            else:
                parts = _files(image.parents[1] / "ManualMask", f"*/{image.name}")
            numbered, _ = ndimage.label(np.any([np.asarray(Image.open(each).convert("L")) > 127 for each in parts], 0))
            largest = np.argsort(np.bincount(numbered.ravel())[1:])[-2:] + 1
            Image.fromarray(np.uint8(255 * np.isin(numbered, largest))).save(folder / image.name)
        return folder

    def decathlon(self, name: str) -> list[Pair]:
        folder = self.own(name) or download(name) / _DECATHLON[name]
        return [(path, folder / "labelsTr" / path.name) for path in _files(folder / "imagesTr")]

    def liver_slices(self) -> list[Pair]:
        """Pictures named ``caseNNN_zNNN``, which no publisher offers for download."""
        folder = self.own("msd_liver_slices")
        if folder is None:
            raise SystemExit("The reduced liver task needs msd_liver_slices under --data; or pass --size full.")
        return [(path, folder / "labels" / path.name) for path in _files(folder / "images")]
