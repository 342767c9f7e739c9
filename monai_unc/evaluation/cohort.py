"""A finished run, as arrays with one entry per case."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from monai_unc.cases.label_checks import LabelTally
from monai_unc.cases.labels import Labels
from monai_unc.cases.truth import Truth, patient_of
from monai_unc.evaluation.voxels import CaseFigures, case_figures
from monai_unc.measures.summary import higher_is_better
from monai_unc.policy.folders import applied_policy, check_policy_fits
from monai_unc.policy.min_dice import read_min_dice
from monai_unc.policy.saved_masks import flagged_from_disk, judged_from_disk
from monai_unc.policy.stored import MIN_DICE, Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord, RunRecord
from monai_unc.runs.saved import read_maps


@dataclass(frozen=True)
class Cohort:
    folder: RunFolder
    run: RunRecord
    records: list[CaseRecord]
    patients: np.ndarray
    policy: Policy | None

    @classmethod
    def open(cls, path: Path, policy: Policy | None, patient_pattern: str | None) -> "Cohort":
        """With a policy, the cases are flagged anew in memory."""
        folder = RunFolder(path)
        run, records = folder.finished()
        if policy is None and not all(each.is_judged_by(run.policy_sha256) for each in records):
            policy = applied_policy(folder, run.policy_sha256)
        if policy:
            check_policy_fits(policy, run)
        if policy or not run.policy_sha256:
            records = [flagged_from_disk(policy, folder, each) for each in records]
        patients = np.array([patient_of(each.case, patient_pattern) for each in records])
        return cls(folder, run, records, patients, policy or applied_policy(folder, run.policy_sha256))

    def only(self, names: Collection[str]) -> "Cohort":
        kept = [each.case in names for each in self.records]
        return replace(self, records=list(compress(self.records, kept)), patients=self.patients[kept])

    @property
    def has_flags(self) -> bool:
        """Whether a policy or the built-in estimate has judged the masks."""
        with_a_mask = (record for record in self.records if record.status == "ok")
        return bool(self.policy or self.run.policy_sha256) or any(
            each.scores["risk"] is not None for each in with_a_mask
        )

    def min_dice(self, given: str | float | None) -> dict[str, float]:
        """Give for each class the Dice under which its mask is bad: as in ``--min-dice``, or else in the policy."""
        classes = list(dict.fromkeys(name for record in self.records for name in record.classes))
        usual = {name: self.policy.min_dice_of(name) if self.policy else MIN_DICE for name in classes}
        return usual | read_min_dice(given, classes)

    def counts(self) -> dict[str, int]:
        statuses = Counter(each.status for each in self.records)
        counts = {"cases": len(self.records), **{status: statuses[status] for status in ("ok", "empty", "failed")}}
        flagged = {"flagged": sum(bool(each.review) for each in self.records)}
        return counts | flagged if self.has_flags else counts

    def score_names(self) -> list[str]:
        scores = (record.scores for record in self.records if record.status == "ok")
        return list(dict.fromkeys(name for found in scores for name, value in found.items() if value is not None))

    def badness(self, name: str) -> np.ndarray:
        """A score, turned so that higher is worse. Empty and failed cases are flagged, so they come last."""
        sign = -1 if higher_is_better(name) or name == "p_value" else 1
        values = (each.scores.get(name) if each.status == "ok" else None for each in self.records)
        return np.array([np.inf if value is None else sign * value for value in values])

    def log_volumes(self) -> np.ndarray:
        """Of the whole mask, in mL where the scan has a spacing; minus infinity without a mask."""
        volumes = [
            sum(each.voxels for each in record.classes.values()) * (record.voxel_ml or 1) for record in self.records
        ]
        with np.errstate(divide="ignore"):
            return np.log(volumes)

    def figures(self, labels: Labels) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Each figure of every case, and each map's bins over all of them.

        A failed case has Dice 0, and NaN for what needs a map.
        """
        cases, tally = [], LabelTally(labels.source)
        for each in self.records:
            if each.status == "failed":
                cases.append(CaseFigures({}, {}))
                continue
            truth = Truth.read(self.folder, each, labels)
            tally.add(truth)
            calibrated = judged_from_disk(self.policy, self.folder, each).calibrated_error if self.policy else None
            cases.append(case_figures(truth, read_maps(self.folder.saved_file(each.case)), calibrated))
        tally.refuse_copies()
        rows, bins = [each.figures for each in cases], [each.bins for each in cases if each.bins]
        keys = dict.fromkeys(["dice", "drift", *(key for row in rows for key in row)])
        is_dice = {key: key.partition("/")[0] == "dice" for key in keys}
        figures = {
            key: np.array([row.get(key, 0.0 if is_dice[key] and not row else np.nan) for row in rows]) for key in keys
        }
        return figures, {name: np.sum([each[name] for each in bins], axis=0) for name in next(iter(bins), {})}
