"""From a finished run on ordinary scans to a policy."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from monai_unc.calibration import defaults
from monai_unc.cases.label_checks import LabelTally
from monai_unc.cases.labels import Labels
from monai_unc.cases.truth import Truth, labelled_records
from monai_unc.decision import quality
from monai_unc.decision.policy import FEATURES, Outcome, Policy, Reference
from monai_unc.errors import UncertaintyError
from monai_unc.measures.summary import SCORES
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord, RunRecord
from monai_unc.runs.saved import read_features

#: Below this leave-one-out R², the expected Dice is little more than the cohort's mean.
PREDICTIVE = 0.1


def calibrate(
    run: Path,
    *,
    false_alarm: float = defaults.FALSE_ALARM,
    scores: Sequence[str] = defaults.SCORES,
    labels: Path | None = None,
) -> tuple[Policy, list[str]]:
    """The policy, and sentences about it for the user."""
    folder = RunFolder(run)
    stored, records = folder.finished()
    usable = [each for each in records if each.status != "failed"]
    distinct = list({each.input_sha256: each for each in usable}.values())
    outcomes, about_labels = ({}, []) if labels is None or not distinct else _outcomes(folder, distinct, Labels(labels))
    references = [_reference(folder, each, scores, outcomes.get(each.case, {})) for each in distinct]
    policy = make_policy(stored, references, distinct, false_alarm, scores)
    notes = [f"{len(distinct)} cases calibrate {', '.join(scores)} to a false-alarm rate of {false_alarm:g}."]
    if failed := len(records) - len(usable):
        notes.append(f"{failed} failed case(s) have no scores and were left out; failed cases are always flagged.")
    if copies := len(usable) - len(distinct):
        notes.append(f"{copies} case(s) were copies of another, and count once.")
    return policy, notes + about_labels + _about_dice(references)


def make_policy(
    run: RunRecord, references: list[Reference], records: list[CaseRecord], false_alarm: float, scores: Sequence[str]
) -> Policy:
    if not 0 < false_alarm < 1:
        raise UncertaintyError(f"The false-alarm rate is {false_alarm}, but must lie between 0 and 1, such as 0.05.")
    for name in scores or [""]:
        if name not in (*SCORES, FEATURES):
            raise UncertaintyError(f"There is no score {name!r}; choose from {', '.join(SCORES)}, {FEATURES}.")
    empty = sum(each.empty for each in references)
    needed = math.ceil((1 + empty) / Fraction(str(false_alarm))) - 1
    if len(references) < needed:
        because = f", as {empty} have an empty mask and are always flagged" if empty else ""
        raise UncertaintyError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} calibration cases{because}; "
            f"the run has {len(references)}, so add scans to it with --resume, or raise --false-alarm."
        )
    for name in set(scores) - {FEATURES}:
        if any(name not in each.scores for each in records):
            raise UncertaintyError(f"The run is older than the score {name}; run it again, or choose other scores.")
        if len({each.scores.get(name) for each in references if not each.empty}) == 1 < len(references) - empty:
            raise UncertaintyError(
                f"{name} is the same for every case, so it cannot flag any; use a recipe that perturbs."
            )
    return Policy(
        false_alarm=false_alarm,
        scores=list(dict.fromkeys(scores)),
        model=run.model,
        recipe=run.recipe,
        pipeline_sha256=run.pipeline_sha256,
        orientations=sorted({each.orientation for each in records if each.orientation}),
        cases=references,
    )


def _outcomes(
    folder: RunFolder, records: list[CaseRecord], labels: Labels
) -> tuple[dict[str, dict[str, Outcome]], list[str]]:
    """Each labelled case's outcome for each class, and sentences on how many cases have one."""
    labelled, corrected = labelled_records(folder, records, labels)
    outcomes: dict[str, dict[str, Outcome]] = {}
    tally = LabelTally(labels.source)
    for record in labelled:
        truth = Truth.read(folder, record, labels)
        tally.add(truth)
        outcomes[record.case] = {
            name: Outcome(
                predictors=quality.predictors(found),
                dice=truth.dice(name),
                log_volume_ratio=quality.log_ratio(int(np.count_nonzero(truth.true[name])), found.voxels),
            )
            for name, found in record.classes.items()
        }
    tally.refuse_copies()
    tally.refuse_misfits()
    notes = [f"{len(labelled)} of the {len(records)} cases have labels."]
    if corrected:
        notes.append(f"{len(corrected)} more have labels, which are not used because their masks were changed.")
    return outcomes, notes


def _reference(folder: RunFolder, record: CaseRecord, scores: Sequence[str], outcomes: dict[str, Outcome]) -> Reference:
    features = read_features(folder.saved_file(record.case)) if FEATURES in scores else {}
    return Reference(
        input_sha256=record.input_sha256,
        empty=record.status == "empty",
        scores={name: record.scores.get(name) for name in SCORES},
        # The shortest text that gives the same float32 again.
        features={name: [float(str(each)) for each in values.astype(np.float32)] for name, values in features.items()},
        outcomes=outcomes,
    )


def _about_dice(references: list[Reference]) -> list[str]:
    notes = []
    for name in dict.fromkeys(name for each in references for name in each.outcomes):
        known = [each.outcomes[name] for each in references if name in each.outcomes]
        if len(known) < quality.FEWEST_LABELLED:
            notes.append(
                f"{name}: intervals need {quality.FEWEST_LABELLED} labelled cases, and there are {len(known)}."
            )
            continue
        dice = np.array([each.dice for each in known])
        share = quality.explained(np.array([each.predictors for each in known], dtype=float), dice)
        if share >= PREDICTIVE:
            notes.append(f"{name}: the scores predict Dice (leave-one-out R² {share:.2f}).")
        else:
            notes.append(
                f"{name}: the scores do not predict Dice on these cases (leave-one-out R² {share:.2f}), so every case "
                f"is expected near the mean of {dice.mean():.2f}. The intervals are valid all the same."
            )
    return notes
