"""Making a policy from finished runs, with the sentences that tell the user what it will do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from monai_unc.apps.calibration import cohort
from monai_unc.apps.calibration.cohort import SavedCase
from monai_unc.errors import UncertaintyError, first_few
from monai_unc.io.patients import Patients
from monai_unc.metrics.scores import SCORES
from monai_unc.quality.built_in import BUILT_IN, FOR_GIVEN_MASKS, Weights, holds_for
from monai_unc.quality.evidence import FEATURES, Reference, count_patients, fails_mostly, mostly
from monai_unc.quality.fitting import defaults
from monai_unc.quality.fitting.lesions import fit_lesion_weights
from monai_unc.quality.fitting.reading_plan import ReadingPlan, fit_risk, patients_needed
from monai_unc.quality.limits import MIN_DICE, AskedLimits, Limits
from monai_unc.quality.policy import Policy
from monai_unc.quality.risk import lowered_min_dice
from monai_unc.quality.rule import FEWEST_LABELLED
from monai_unc.quality.structures import about_structures, by_structure, read_structures
from monai_unc.quality.wording import being_bad
from monai_unc.records.results import RunRecord, class_names, now
from monai_unc.runs.reference_labels import ReferenceLabels


@dataclass(frozen=True)
class Goals(AskedLimits):
    """What the user asks of a policy, beside the limits by which a mask is bad.

    Attributes:
        miss_rate: None stands for the default, which is given up where too few patients have labels.
        false_alarm: the share of ordinary scans that may be called unfamiliar.
    """

    miss_rate: float | None = None
    false_alarm: float = defaults.FALSE_ALARM


def calibrate(
    *paths: Path,
    goals: Goals | None = None,
    labels: Path | None = None,
    patients: str | None = None,
    scores: Sequence[str] | None = None,
    structures: str | Sequence[str] | None = None,
) -> tuple[Policy, list[str]]:
    """Make a policy, and the sentences that tell the user what it will do.

    Args:
        paths: runs of one model and recipe.
        patients: a regular expression for the part of a case's name that names its patient, or ``each``. By default
            the DICOM headers and the list of cases tell.
        scores: ask for the plain rule on these scores of the whole case, in the place of the risk.
        structures: the classes that alone the policy judges. By default those of the runs.
    """
    goals = goals or Goals()
    if scores is not None and goals != Goals(false_alarm=goals.false_alarm):
        raise UncertaintyError(
            "--scores asks for the plain rule, which takes no --min-dice, other limit or --miss-rate."
        )
    runs, cases, notes = cohort.read_cohort(paths)
    if structures is None and any(run.structures != runs[0].structures for run in runs):
        raise UncertaintyError("The runs are about different structures; name the policy's with --structures.")
    chosen = read_structures(structures, class_names(case.record for case in cases)) or runs[0].structures
    cases = [replace(case, record=judged) for case in cases if (judged := case.record.about(chosen)).judged]
    notes += about_structures(chosen)
    asked = goals.read(_class_names(cases))
    compared = list(dict.fromkeys(defaults.CLASS_SCORES if scores is None else scores))
    people = cohort.patients_in(cases, patients)
    notes.append(people.sentence())
    if scores is not None and people.count < len(cases):
        cases = cohort.one_of_each(cases, people)
        notes.append("The plain rule keeps one scan of each patient.")
    _check_cases(cases, goals.false_alarm, compared, people, is_plain_rule=scores is not None)
    truth = None if labels is None else ReferenceLabels(labels)
    about_review: list[str] = []
    if truth:
        notes += cohort.add_outcomes(cases, truth, asked.max_distance)
    elif scores is None:
        about_review = cohort.add_review(cases, asked)
        notes += about_review
    if scores is not None:
        references = cohort.plain_references(cases, with_features=FEATURES in compared)
        policy = Policy(false_alarm=goals.false_alarm, scores=compared, cases=references, **_identity(runs[0], cases))
        lead = f"{len(cases)} cases calibrate {', '.join(compared)} to a false-alarm rate of {goals.false_alarm:g}."
        if policy.model_fails:
            notes.append("The model fails on most of the labelled scans, so this policy passes no mask.")
        elif truth:
            notes.append("The plain rule takes from labels only that the model does not fail on most scans.")
        return policy, [lead, *notes]

    shape_side = cohort.shape_side_for(cases)
    numbers: Sequence[int | None] = people.numbers if people.count < len(cases) else [None] * len(cases)
    references = cohort.as_a_cohort(cohort.references_with_evidence(cases, compared, shape_side), numbers)
    try:
        policy, plan, about = risk_policy(runs[0], cases, references, goals)
    except UncertaintyError as error:  # the review may be why too few cases count as labelled
        raise UncertaintyError(" ".join([str(error), *about_review])) from None
    if truth and not policy.given_masks and any(case.outcomes for case in policy.cases):
        policy = policy.model_copy(update={"error_model": cohort.learn_error_scale(cases, truth)})
    lead = f"{len(cases)} cases calibrate the risk of each class and the checks of the image."
    return policy, [lead, *notes, "", *about, *plan.sentences()]


def risk_policy(
    run: RunRecord,
    cases: Sequence[SavedCase],
    references: Sequence[Reference],
    goals: Goals,
    weights: Weights | None = None,
) -> tuple[Policy, ReadingPlan, list[str]]:
    """Make a policy from measured cases, with its reading plan and sentences on what it takes for a bad mask."""
    classes, is_on_scale = _class_names(cases), run.given_masks or holds_for(run.recipe)
    weights = weights or (FOR_GIVEN_MASKS if run.given_masks else BUILT_IN)
    labelled = count_patients([case for case in references if case.is_labelled])
    miss_rate, notes = _miss_rate(goals.miss_rate, labelled)
    if any(case.was_bad is not None for case in references):
        notes.insert(0, "So is one that its readers rejected or marked for editing.")
    asked = goals.read(classes)
    by_class = _dice_by_class(references)
    lowered = lowered_min_dice(by_class) if labelled >= FEWEST_LABELLED else {}
    lowered = {name: dice for name, dice in lowered.items() if name not in asked.min_dice}
    limits = asked.model_copy(update={"min_dice": dict.fromkeys(classes, MIN_DICE) | lowered | asked.min_dice})
    bad = Counter(dict.fromkeys(by_class, 0))
    bad.update(name for case in references for name, outcome in case.outcomes.items() if limits.is_bad(name, outcome))
    about_classes = by_structure(
        "The labelled masks were bad for", bad, sum(bool(case.outcomes) for case in references)
    )
    if labelled < FEWEST_LABELLED:  # too few to fit a Dice to, but each still says whether its mask was bad
        references = [case.without_outcomes(limits) for case in references]
    if fails := fails_mostly(references, limits):
        miss_rate = None
        poor = [name for name, dice in by_class.items() if mostly(bad[name], len(dice))]
        notes = [f"These classes are mostly under their limit: {first_few(poor)}."] if poor else []
    scores = list(defaults.CLASS_SCORES)
    risk, plan = fit_risk(
        references, scores, weights, scores_are_on_scale=is_on_scale, limits=limits, miss_rate=miss_rate
    )
    plan = replace(plan, flagged=plan.flagged | fails, model_fails=fails)
    policy = Policy(
        false_alarm=goals.false_alarm,
        scores=scores,
        shape_side=cohort.shape_side_for(cases),
        cases=list(references),
        risk=risk,
        lesion_weights=fit_lesion_weights([case.pieces for case in cases] if risk.volume_errors else []),
        **_identity(run, cases),
    )
    if with_lesions := list(policy.lesion_weights):
        notes.append(f"These classes get a list of lesions with a calibrated confidence: {first_few(with_lesions)}.")
    return (
        policy,
        plan,
        [*_about_limits(limits, lowered, flat=cases[0].record.voxel_ml is None), *about_classes, *notes],
    )


def _class_names(cases: Sequence[SavedCase]) -> list[str]:
    return class_names((case.record for case in cases), judged=True)


def _identity(run: RunRecord, cases: Sequence[SavedCase]) -> dict[str, Any]:
    """Return the fields by which a policy knows the runs and scans that it fits, and its time."""
    orders = {order for case in cases if (order := case.record.reoriented_to or case.record.orientation)}
    return {
        "model": run.model,
        "recipe": run.recipe,
        "orientations": sorted(orders),
        "given_masks": run.given_masks,
        "structures": cases[0].record.provenance.structures,
        "time": now(),
    }


def _miss_rate(asked: float | None, labelled: int) -> tuple[float | None, list[str]]:
    """Give the rate that so many labelled patients can promise, or else None and a sentence."""
    rate = defaults.MISS_RATE if asked is None else asked
    if not 0 < rate < 1:
        raise UncertaintyError(f"The miss rate is {rate:g}, but must lie between 0 and 1, such as 0.05.")
    needed = max(patients_needed(rate), FEWEST_LABELLED)
    if labelled >= needed:
        return rate, []
    lack = (
        f"A miss rate of {rate:g} needs --labels or a review for at least {needed} patients, and {labelled} have them"
    )
    if asked is not None:
        raise UncertaintyError(f"{lack}; add labels, or raise --miss-rate.")
    guide = "Until then, nothing bounds the misses"
    if labelled < FEWEST_LABELLED:
        guide += f", and with fewer than {FEWEST_LABELLED} the risk rests on the built-in estimate"
    return None, [f"{lack}. {guide}."]


def _dice_by_class(references: Sequence[Reference]) -> dict[str, list[float]]:
    """Collect each class's Dice, except where the mask rightly lacks it."""
    dice: dict[str, list[float]] = {}
    for case in references:
        for name, outcome in case.outcomes.items():
            dice.setdefault(name, [])
            if outcome.dice < 1 or (case.evidence and case.evidence.masks.classes.get(name)):
                dice[name].append(outcome.dice)
    return dice


def _about_limits(limits: Limits, lowered: dict[str, float], *, flat: bool) -> list[str]:
    """Say what counts as a bad mask."""
    names: dict[str, list[str]] = {}
    for name, dice in sorted(limits.min_dice.items(), key=lambda pair: -pair[1]):
        names.setdefault(being_bad(dice, limits.in_units(name, flat=flat)), []).append(name)
    if len(names) == 1:
        lines = [f"A mask is bad if a class has {next(iter(names))}."]
    else:
        lines = ["A mask is bad if a class has:"]
        lines += [f"  {faults} for {', '.join(listed)}" for faults, listed in names.items()]
    if lowered:
        lines.append(
            f"The model does not dependably reach {MIN_DICE:.2f} for {first_few(list(lowered))}, so only a clear fall "
            "from its usual Dice counts there. --min-dice sets your own limits."
        )
    return lines


def _check_cases(
    cases: Sequence[SavedCase],
    false_alarm: float,
    scores: Sequence[str],
    patients: Patients,
    *,
    is_plain_rule: bool,
) -> None:
    """Refuse a false-alarm rate or scores that are not valid, or that these cases cannot calibrate."""
    if not 0 < false_alarm < 1:
        raise UncertaintyError(f"The false-alarm rate is {false_alarm}, but must lie between 0 and 1, such as 0.05.")
    for name in scores or [""]:
        if name not in (*SCORES, FEATURES):
            raise UncertaintyError(f"There is no score {name!r}; choose from {', '.join(SCORES)}, {FEATURES}.")
    scored = [case.record.scores for case in cases if case.record.status != "empty"]
    empty = len(cases) - len(scored) if is_plain_rule else 0
    needed = patients_needed(false_alarm, empty)
    if patients.count < min(needed, len(patients.numbers)):
        one_id = " If an anonymiser gave them all one ID, pass --patients." if patients.count == 1 else ""
        raise UncertaintyError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} calibration patients, and the "
            f"{len(patients.numbers)} scans are of {patients.count} by {patients.source}; add scans of others with "
            f"--resume, or raise --false-alarm.{one_id}"
        )
    if len(cases) < needed:
        because = f", as {empty} have an empty mask and are always flagged" if empty else ""
        raise UncertaintyError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} calibration cases{because}; "
            f"the run has {len(cases)}, so add scans to it with --resume, or raise --false-alarm."
        )
    for name in set(scores) - {FEATURES}:
        if any(name not in case_scores for case_scores in scored):
            raise UncertaintyError(f"The run is older than the score {name}; run it again, or choose other scores.")
        if is_plain_rule and len({case_scores[name] for case_scores in scored}) == 1 < len(scored):
            raise UncertaintyError(
                f"{name} is the same for every case, so it cannot flag any; use a recipe that perturbs."
            )
