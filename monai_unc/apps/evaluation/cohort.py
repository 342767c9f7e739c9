"""A finished run as arrays with one entry per case, and how well its flag tells bad masks from good ones."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_unc.io.labels import Labels
from monai_unc.io.patients import EACH, find_patients
from monai_unc.metrics.scores import higher_is_better
from monai_unc.quality.evaluation.clinical import clinical_figures
from monai_unc.quality.evaluation.metrics import CaseFigures, case_figures
from monai_unc.quality.fitting.reading_plan import share_interval
from monai_unc.quality.lesions import lesion_weights
from monai_unc.quality.limits import Limits, Outcome
from monai_unc.quality.policy import Policy, check_policy_fits
from monai_unc.quality.structures import check_same_structures, read_structures
from monai_unc.quality.truth import LabelTally
from monai_unc.records.results import CaseRecord, Estimate, Expected, RunRecord, class_names
from monai_unc.records.saved import read_maps
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import applied_policy, flagged_from_disk, judged_from_disk
from monai_unc.runs.masks import read_truth

#: The figures of a class by which it may be bad.
_COMPARED = ("dice", "true_voxels", "volume_bias", "hausdorff_95")


@dataclass(frozen=True)
class Cohort:
    """The cases of a finished run, with each one's patient and the policy that judged them.

    Attributes:
        assumed: how many scans were each taken as one patient, because nothing says whose they are.
    """

    folder: RunFolder
    run: RunRecord
    records: list[CaseRecord]
    patients: np.ndarray
    policy: Policy | None
    assumed: int = 0

    @classmethod
    def open(
        cls,
        path: Path,
        policy: Policy | None,
        patient_pattern: str | None,
        structures: str | Sequence[str] | None = None,
        *,
        guess: bool = False,
    ) -> "Cohort":
        """Read a finished run. With a policy or with ``structures``, the cases are flagged anew in memory.

        Args:
            guess: the run is only compared with, so its names need not fit the pattern, and are never refused.
        """
        folder = RunFolder(path)
        run, records = folder.finished()
        if guess and patient_pattern not in (None, EACH):
            fits = all(re.search(str(patient_pattern), record.case) for record in records)
            patient_pattern = patient_pattern if fits else None
        patients = find_patients([(run, record) for record in records], patient_pattern, guess=guess)
        if policy is None and not all(record.is_judged_as(run) for record in records):
            policy = applied_policy(folder, run.policy_sha256)
        if policy:
            check_policy_fits(policy, run)
        chosen = read_structures(structures, class_names(records))
        if policy or run.policy_sha256:
            check_same_structures(None if guess else chosen, (policy or run).structures)
        run = run.model_copy(update={"structures": policy.structures if policy else chosen or run.structures})
        records = [record.about(run.structures) for record in records]
        if policy or not run.policy_sha256:
            records = [flagged_from_disk(policy, folder, record) for record in records]
        policy = policy or applied_policy(folder, run.policy_sha256)
        return cls(folder, run, records, np.array(patients.numbers), policy, patients.assumed)

    def only(self, names: Collection[str]) -> "Cohort":
        """Keep only the cases of these names."""
        kept = [record.case in names for record in self.records]
        return replace(self, records=list(compress(self.records, kept)), patients=self.patients[kept])

    @property
    def has_flags(self) -> bool:
        """Whether a policy or the built-in estimate has judged the masks."""
        if self.policy or self.run.policy_sha256:
            return True
        return any(record.scores["risk"] is not None for record in self.records if record.status == "ok")

    def counts(self) -> dict[str, int]:
        """Count the cases: in all, by status, and the flagged ones if they were judged; and their patients."""
        statuses = Counter(record.status for record in self.records)
        counts = {"cases": len(self.records), **{status: statuses[status] for status in ("ok", "empty", "failed")}}
        if self.has_flags:
            counts["flagged"] = sum(bool(record.review) for record in self.records)
        counts["patients"] = len(set(self.patients))
        if self.assumed:
            counts["of them not known (each scan was taken as one patient)"] = self.assumed
        return counts

    def score_names(self) -> list[str]:
        """List the scores that are defined for some case with a mask."""
        by_case = (record.scores for record in self.records if record.status == "ok")
        return list(dict.fromkeys(name for scores in by_case for name, value in scores.items() if value is not None))

    def badness(self, name: str) -> np.ndarray:
        """Return each case's score, turned so that higher is worse.

        Empty and failed cases are flagged, so they get infinity.
        """
        sign = -1 if higher_is_better(name) or name == "p_value" else 1
        values = (record.scores.get(name) if record.status == "ok" else None for record in self.records)
        return np.array([np.inf if value is None else sign * value for value in values])

    def log_volumes(self) -> np.ndarray:
        """Return the log volume of each case's judged classes, in mL where possible; minus infinity without any."""
        volumes = [
            sum(class_record.voxels for class_record in record.judged.values()) * (record.voxel_ml or 1)
            for record in self.records
        ]
        with np.errstate(divide="ignore"):
            return np.log(volumes)

    def figures(self, labels: Labels) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Compute each figure of every case against its labels, and sum each map's bins over all cases.

        A failed case has Dice 0, and NaN for what needs a map.
        """
        cases, tally = [], LabelTally(labels.source)
        for record in self.records:
            if not record.judged:
                cases.append(CaseFigures({}, {}))
                continue
            truth = read_truth(self.folder, record, labels)
            tally.add(truth, record.judged)
            calibrated = judged_from_disk(self.policy, self.folder, record).calibrated_error if self.policy else None
            saved = read_maps(self.folder.saved_file(record.case))
            lesion_classes = lesion_weights(list(record.classes), self.policy.lesion_weights if self.policy else {})
            cases.append(case_figures(truth, saved, calibrated, record.judged))
            cases[-1].figures.update(clinical_figures(record, truth, saved, list(lesion_classes)))
        tally.refuse_copies()
        rows = [case.figures for case in cases]
        bins = [case.bins for case in cases if case.bins]
        keys = dict.fromkeys(["dice", "drift", *(key for row in rows for key in row)])
        is_dice = {key: key.partition("/")[0] == "dice" for key in keys}
        figures = {
            key: np.array([row.get(key, 0.0 if is_dice[key] and not row else np.nan) for row in rows]) for key in keys
        }
        maps = bins[0] if bins else {}
        return figures, {name: np.sum([case_bins[name] for case_bins in bins], axis=0) for name in maps}


def share(among: np.ndarray, counted: np.ndarray, patients: np.ndarray) -> Estimate:
    """Count some of the chosen cases, and give their share with a 95% interval that counts their patients."""
    count, total = int(np.sum(among & counted)), int(np.sum(among))
    if not total:
        return Estimate(value=None, low=None, high=None, count=0, total=0)
    low, high = share_interval(count / total, len(set(patients[among])))
    return Estimate(value=count / total, low=low, high=high, count=count, total=total)


class _ClassResult(NamedTuple):
    """One class of a labelled case: its true Dice, whether it is bad, and what the policy expected."""

    dice: float
    is_bad: bool
    expected: Expected | None


def flag_figures(
    cohort: Cohort, figures: Mapping[str, np.ndarray], limits: Limits
) -> tuple[dict[str, Estimate], dict[str, np.ndarray]]:
    """Measure the flag against labels. A mask is bad if a class breaks a limit, or if the case failed.

    Returns:
        The shares of cases; and for each further figure a value for each case, which is NaN where it does not count.
    """
    records, patients = cohort.records, cohort.patients

    def result(index: int, name: str) -> _ClassResult:
        dice, true, bias, distance = (figures[f"{key}/{name}"][index] for key in _COMPARED)
        outcome = Outcome.of(dice, true, np.nan_to_num(true * (1 + bias)), None if np.isnan(distance) else distance)
        return _ClassResult(dice, limits.is_bad(name, outcome), records[index].classes[name].expected)

    classes = [[result(index, name) for name in record.judged] for index, record in enumerate(records)]
    bad_classes = [[result for result in case if result.is_bad] for case in classes]
    worst = np.array([min((result.dice for result in case), default=0.0) for case in classes])
    flagged = np.array([bool(record.review) for record in records])
    bad = np.array([bool(wrong) or not case for case, wrong in zip(classes, bad_classes, strict=True)])
    everyone = np.ones(len(records), bool)
    shares = {
        "bad masks flagged": share(bad, flagged, patients),
        "good masks flagged": share(~bad, flagged, patients),
        "share to review": share(everyone, flagged, patients),
        "bad masks among the unflagged": share(~flagged, bad, patients),
        "scans that pass with a bad mask": share(everyone, bad & ~flagged, patients),
    }
    if any(len(case) > 1 for case in classes):
        named = [zip(case, record.judged.values(), strict=True) for case, record in zip(classes, records, strict=True)]
        pairs = [[(result.is_bad, bool(part.review)) for result, part in case] for case in named]
        for title, kind in {"bad structures flagged": True, "good structures flagged": False}.items():
            shares[title] = _share_of([[flag for is_bad, flag in case if is_bad == kind] for case in pairs], patients)
    if any(record.unfamiliar is not None for record in records):
        unfamiliar = np.array([bool(record.unfamiliar) for record in records])
        shares["scans called unfamiliar"] = share(everyone, unfamiliar, patients)
    by_case = {
        "worst Dice of flagged cases": np.where(flagged, worst, np.nan),
        "worst Dice of unflagged cases": np.where(flagged, np.nan, worst),
    }
    for suffix, cases in {"": classes, " on bad classes": bad_classes}.items():
        by_case[f"expected Dice: mean error{suffix}"] = np.array([_mean_error(case) for case in cases])
    for name, cases in {"interval covers": classes, "interval covers bad classes": bad_classes}.items():
        covered = [
            [known.dice_interval[0] <= dice <= known.dice_interval[1] for dice, _, known in case if known]
            for case in cases
        ]
        shares[name] = _share_of(covered, patients)
    has_expectation = [[bool(result.expected) for result in case] for case in bad_classes]
    shares["bad classes with an expected Dice"] = _share_of(has_expectation, patients)
    return shares, by_case


def _share_of(by_case: Sequence[Sequence[bool]], patients: np.ndarray) -> Estimate:
    """Give the share of true answers, of which each case has any number."""
    answers = np.array([answer for case in by_case for answer in case], bool)
    return share(np.ones(len(answers), bool), answers, patients.repeat(list(map(len, by_case))))


def _mean_error(classes: Sequence[_ClassResult]) -> float:
    """Return the mean absolute error of the expected Dice, over the classes that have one."""
    errors = [abs(expected.dice - dice) for dice, _, expected in classes if expected]
    return float(np.mean(errors)) if errors else np.nan


def decision_figures(flagged: np.ndarray, decisions: np.ndarray, patients: np.ndarray) -> dict[str, Estimate]:
    """Measure the flag against a reviewer's decision about each case."""
    bad = decisions != "accept"
    return {
        "bad masks flagged": share(bad, flagged, patients),
        "rejected masks flagged": share(decisions == "reject", flagged, patients),
        "accepted masks flagged": share(~bad, flagged, patients),
        "flagged masks that were bad": share(flagged, bad, patients),
        "unflagged masks that were bad": share(~flagged, bad, patients),
    }
