"""The segmentation tasks: each a model, the patients on whom settings are chosen, and others to report on."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.hippocampus_sets import NNUNET
from benchmarks.papers.command import Bench
from benchmarks.papers.data import Pair
from benchmarks.papers.skin_unet import UNetTraining, train_unet
from benchmarks.papers.small_nnunet import SmallPlan, train_nnunet
from monai_unc.files import MANIFESTS

_PROSTATE = SmallPlan(
    spacing=(4.0, 1.28, 1.28),
    patch=(20, 80, 80),
    features=(8, 16, 32, 64),
    strides=((1, 1, 1), (1, 2, 2), (2, 2, 2), (2, 2, 2)),
    kernels=((1, 3, 3), *[(3, 3, 3)] * 3),
    batch=2,
    epochs=44,
)
_LIVER = SmallPlan(
    spacing=(2.0, 2.0),
    patch=(128, 128),
    features=(8, 16, 32, 64, 128),
    strides=((1, 1), *[(2, 2)] * 4),
    kernels=((3, 3),) * 5,
    batch=8,
    epochs=20,
)
_SKIN = {
    "full": UNetTraining(side=256, width=32, learning_rate=1e-4, epochs=200, patience=10, anneal=False),
    "reduced": UNetTraining(side=128, width=8, learning_rate=2e-3, epochs=16, patience=5, anneal=True),
    "toy": UNetTraining(side=32, width=4, learning_rate=1e-2, epochs=4, patience=5, anneal=True),
}


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        model, settings: as ``monai-unc run`` takes them.
        choose, report: one scan a patient, and no patient in both or in the training set.
        costly_encoder: a pass of the encoder takes as long as a hundred of the decoder.
    """

    name: str
    model: str
    labels: Path
    choose: list[Path]
    report: list[Path]
    settings: dict[str, Any] = field(default_factory=dict)
    costly_encoder: bool = False


def _task(bench: Bench, name: str, model: str | Path, choose: list[Pair], report: list[Pair], **settings: Any) -> Task:
    most = 2 if bench.size == "toy" else None
    images = [[image for image, _ in pairs[:most]] for pairs in (choose, report)]
    return Task(name, str(model), choose[0][1].parent, *images, settings)


def _train(bench: Bench, name: str, pairs: list[Pair], channels: list[str], labels: list[str], plan: SmallPlan) -> Path:
    if bench.size == "toy":
        pairs, plan = pairs[:2], replace(plan, features=(2,) * len(plan.features), epochs=1, steps_per_epoch=2)
    return train_nnunet(pairs, channels, labels, plan, bench.work / name / "model")


def prostate(bench: Bench) -> Task:
    """The official networks were trained on these scans, as their published form allows no held-out set."""
    pairs = bench.data.decathlon("msd_prostate")
    if bench.size == "full":
        return _task(bench, "prostate", "msd_prostate", pairs[:12], pairs[12:])
    model = _train(bench, "prostate", pairs[:11], ["T2", "ADC"], ["PZ", "TZ"], _PROSTATE)
    return _task(bench, "prostate", "msd_prostate", pairs[11:16], pairs[16:], model_dir=model)


def liver(bench: Bench) -> Task:
    if bench.size == "full":
        pairs = bench.data.decathlon("msd_liver")
        return _task(bench, "liver", "msd_liver", pairs[:12], pairs[12:49])
    by_patient: dict[str, list[Pair]] = {}
    for pair in bench.data.liver_slices():
        by_patient.setdefault(pair[0].name.partition("_")[0], []).append(pair)
    patients = list(by_patient.values())
    model = _train(bench, "liver", [pair for each in patients[:66] for pair in each], ["CT"], ["liver"], _LIVER)
    middles = [each[len(each) // 2] for each in patients[66:]]
    return _task(bench, "liver", model, middles[:16], middles[16:])


def hippocampus(bench: Bench) -> Task:
    """Neighbouring scans may be one person's two sides, so every other one is left out."""
    held_out = json.loads((MANIFESTS / "msd_hippocampus.json").read_text())["split"]["held_out"]
    pairs = [pair for pair in bench.data.decathlon("msd_hippocampus") if pair[0].name.split(".")[0] in held_out][::2]
    own = bench.data.own(NNUNET)
    choose, report = (pairs[:10], pairs[10:]) if bench.size == "full" else (pairs[:6], pairs[10:26])
    return _task(bench, "hippocampus", own or "hippocampus", choose, report)


def lungs(bench: Bench) -> Task:
    """The prompts are tight boxes around the labels."""
    choose, report = {"full": (20, 40), "reduced": (4, 10), "toy": (2, 2)}[bench.size]
    images = bench.data.chest()[: choose + report]
    labels = bench.data.lung_labels(images, bench.work / "lungs" / "labels")
    settings = {"checkpoint": bench.sam, "boxes": labels}
    return Task("lungs", "medsam", labels, images[:choose], images[choose:], settings, bench.size != "full")


def skin(bench: Bench) -> Task:
    """Settings are chosen on validation pictures."""
    train, validation, test = (bench.data.skin(part) for part in ("train", "val", "test"))
    if bench.size == "toy":
        train, validation = train[:96], validation[:20]
    model = train_unet(train, validation, _SKIN[bench.size], bench.work / "skin" / "model")
    return _task(bench, "skin", model, validation[:24], test[300:360], mirror_axes=[0, 1])


def _build(bench: Bench, name: str) -> Task:
    return {each.__name__: each for each in (prostate, liver, hippocampus, lungs, skin)}[name](bench)


def build(bench: Bench, names: list[str]) -> list[Task]:
    """Trains the models that are still missing."""
    return bench.each(_build, [(bench, name) for name in names])
