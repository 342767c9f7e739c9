"""Trained models on labelled scans, run once and measured, for the benchmarks of the risk and for its built-in fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

from benchmarks import liver_model, taps_prostate, unseen_damage
from benchmarks.common import listing, run
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.papers.data import Data
from monai_unc.apps.calibration import cohort
from monai_unc.apps.calibration.calibrate import Goals, risk_policy
from monai_unc.apps.calibration.cohort import SavedCase
from monai_unc.io.labels import Labels
from monai_unc.io.patients import names_by
from monai_unc.quality.built_in import Weights
from monai_unc.quality.evidence import Reference
from monai_unc.quality.fitting import defaults
from monai_unc.quality.fitting.reading_plan import ReadingPlan
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord

CALIBRATION_PATIENTS = 20
#: A mask is bad if a class has a lower Dice.
BAD = 0.7
SKIN = "trained/skin"
HEART = "trained/heart/nnUNetTrainer__nnUNetPlans__2d"
GLIOMA = "trained/glioma/nnUNetTrainer__nnUNetPlans__3d_fullres"
_KINDS_PER_SCAN = 7


class Measured(NamedTuple):
    """A labelled case, with all that a policy sees of it, and its folder of labels."""

    saved: SavedCase
    reference: Reference
    patient: str
    labels: Path

    @property
    def worst_dice(self) -> float:
        return min(outcome.dice for outcome in self.reference.outcomes.values())

    def about(self, structures: list[str]) -> "Measured":
        """The case as ``--structures`` has it."""

        def chosen(by_class: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_class.items() if name in structures}

        evidence = self.reference.evidence
        masks = evidence.masks.model_copy(update={"classes": chosen(evidence.masks.classes)})
        evidence = evidence.model_copy(
            update={"masks": masks, "class_scores": chosen(evidence.class_scores), "broken": chosen(evidence.broken)}
        )
        reference = self.reference.model_copy(
            update={"evidence": evidence, "outcomes": chosen(self.reference.outcomes)}
        )
        return self._replace(saved=replace(self.saved, record=self.saved.record.about(structures)), reference=reference)

    def judged(self, policy: Policy) -> CaseRecord:
        evidence = self.reference.evidence
        features = {name: np.float32(values) for name, values in evidence.features.items()}
        return flagged(policy, self.saved.record, features, evidence.masks)


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        cases: ordinary scans.
        changed: scans from another site, or damaged ones, which are judged by policies made from ``cases``.
        good: the Dice that every class of a clearly good mask has.
        is_natural: whether its masks fail by themselves.
    """

    name: str
    cases: list[Measured]
    changed: list[Measured] = field(default_factory=list)
    good: float = 0.8
    is_natural: bool = True

    def split(self, seed: int) -> list[Measured]:
        """Draw the scans of the calibration patients."""
        patients = np.random.default_rng(seed).permutation(sorted({case.patient for case in self.cases}))
        return [case for case in self.cases if case.patient in patients[:CALIBRATION_PATIENTS]]

    def about(self, *structures: str) -> "Task":
        cases = [case.about(list(structures)) for case in self.cases]
        return replace(self, name=f"{self.name}: {', '.join(structures)}", cases=cases)

    def part(self, *, for_choosing: bool) -> "Task":
        """The method was chosen on every third patient, and is reported on the others."""

        def chosen(cases: list[Measured]) -> list[Measured]:
            choosing = sorted({case.patient for case in cases}, key=lambda name: (name[:3] != "val", name))[::3]
            return [case for case in cases if (case.patient in choosing) == for_choosing]

        return replace(self, cases=chosen(self.cases), changed=chosen(self.changed))


def calibrated(cases: Sequence[Measured], weights: Weights, *, labelled: bool = True) -> tuple[Policy, ReadingPlan]:
    """Make the policy of ``calibrate --patients --min-dice 0.7``, with these built-in weights."""
    patients = sorted({case.patient for case in cases})
    references = [case.reference if labelled else case.reference.model_copy(update={"outcomes": {}}) for case in cases]
    references = cohort.as_a_cohort(references, [patients.index(case.patient) for case in cases])
    saved = [case.saved for case in cases]
    return risk_policy(saved[0].folder.run_record(), saved, references, Goals(min_dice=BAD), weights)[:2]


def measured(
    model: Path, scans: Sequence[Path], labels: Path, output: Path, patients: str | None = None, **settings: Any
) -> list[Measured]:
    """Run the model with the default recipe, or resume, and measure its masks."""
    folder = run(model, listing(list(scans), output.with_suffix(".csv")), output, **settings)
    cases = cohort.read_cohort([folder.path])[1]
    cohort.add_outcomes(cases, Labels(labels))
    references = cohort.references_with_evidence(cases, defaults.CLASS_SCORES, cohort.shape_side_for(cases[:40]))
    found = zip(cases, references, names_by(patients or ".+", [case.record.case for case in cases]), strict=True)
    return [Measured(*each, labels) for each in found]


def _in_folder(model: Path, folder: Path, output: Path, patients: str | None = None) -> list[Measured]:
    return measured(model, sorted((folder / "images").iterdir()), folder / "labels", output, patients)


def heart(data: Path, work: Path) -> Task:
    cine = _in_folder(data / HEART, data / "acdc", work / "heart" / "run", r"p\d+")
    late_enhancement = _in_folder(data / HEART, data / "heart_lge", work / "heart_lge" / "run")
    return Task("heart", cine, late_enhancement)


def glioma(data: Path, work: Path) -> Task:
    return Task("glioma", _in_folder(data / GLIOMA, data / "glioma", work / "glioma" / "run"))


def skin(data: Path, work: Path) -> Task:
    """The validation pictures and the first 300 test pictures."""
    pictures = [image for image, _ in [*Data(data).skin("val"), *Data(data).skin("test")[:300]]]
    labels, output = data / "isic2017" / "labels", work / "skin" / "run"
    return Task("skin", measured(data / SKIN, pictures, labels, output, mirror_axes=[0, 1]))


def abdomen(data: Path, work: Path) -> Task:
    return Task("abdomen", _in_folder(data / "trained" / "abdomen", data / "abdomen", work / "abdomen" / "run"))


def halved(source: Path, folder: Path) -> Path:
    """Copy the ``images`` and ``labels`` with every second row and column."""
    for path in source.glob("*/*.nii.gz"):
        if not (copy := folder / path.relative_to(source)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            image, partial = nib.load(path), folder / "partial.nii.gz"
            nib.save(nib.Nifti1Image(np.asanyarray(image.dataobj), image.affine).slicer[::2, ::2], partial)
            partial.replace(copy)
    return folder


def liver(data: Path, work: Path) -> Task:
    """Each scan has the fold that never saw it. Their encoders cannot be compared, so no policy gets their features.

    To save time, the scans keep every second row and column, which is still finer than the network's grid, and the
    model runs without mirrors and with the fewest windows that cover a scan.
    """
    model, cases = liver_model.trained_liver(data, work), []
    folder = halved(data / "liver_ct", work / "liver" / "scans")
    for fold in range(liver_model.FOLDS):
        scans = [folder / "images" / scan.name for scan in liver_model.held_out(data, fold)]
        settings = {"folds": fold, "mirroring": False, "window_step": 1.0}
        for case in measured(model, scans, folder / "labels", work / "liver" / str(fold), **settings):
            del case.reference.evidence.features["encoder"]
            cases.append(case._replace(patient=liver_model.patient_of(case.patient)))
    return Task("liver", cases)


def prostate(data: Path, work: Path) -> Task:
    """The whole gland, by TAPS."""
    work = work / "taps"
    model, glands = taps_prostate.bundle(data, work / "bundle"), taps_prostate.glands(data, work / "glands")
    return Task("prostate", _in_folder(model, glands, work / "run"))


def hippocampus(data: Path, work: Path, *, for_choosing: bool = True) -> Task:
    """The first 20 held-out scans calibrate. The next ten, for choosing, or the last 30 are also damaged."""
    scans, labels, work = held_out(data), data / "msd_hippocampus" / "labelsTr", work / "hippocampus"
    tested, names = (scans[20:30], ("dev", "dev_changed")) if for_choosing else (scans[30:], ("unchanged", "changed"))
    if not (work / names[1]).is_dir():
        _damage(tested, labels, work / names[1])
    patients = r"hippocampus_\d+"
    calibration = measured(data / NNUNET, scans[:20], labels, work / "runs" / "calibration", patients)
    unchanged = measured(data / NNUNET, tested, labels, work / "runs" / names[0], patients)
    damaged = _in_folder(data / NNUNET, work / names[1], work / "runs" / names[1], patients)
    return Task("hippocampus", calibration, [*unchanged, *damaged], good=0.78, is_natural=False)


def _damage(scans: Sequence[Path], labels: Path, folder: Path) -> None:
    """Write copies with several kinds of damage. The folder appears once it is whole."""
    partial = folder.with_suffix(".partial")
    for number, path in enumerate(scans):
        rng, image = np.random.default_rng(number), nib.load(path)
        truth = np.asanyarray(nib.load(labels / path.name).dataobj).astype(np.uint8)
        for place in range(number * _KINDS_PER_SCAN, (number + 1) * _KINDS_PER_SCAN):
            kind = unseen_damage.KINDS[place % len(unseen_damage.KINDS)]
            voxels, moved = kind(image.get_fdata(), truth, rng.uniform(0.05, 1), rng)
            for part, values in (("images", voxels.astype(np.float32)), ("labels", moved)):
                (partial / part).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(values, image.affine), partial / part / f"{kind.__name__}_{path.name}")
    partial.rename(folder)


def all_tasks(data: Path, work: Path) -> list[Task]:
    """The tasks that the built-in estimate is fitted to."""
    return [make(data, work) for make in (heart, glioma, skin, hippocampus)]
