"""From finished runs on ordinary scans to a policy."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from monai_unc.calibration import cohort, defaults
from monai_unc.calibration.cohort import SavedCase
from monai_unc.calibration.learning import NoRehearsal, Rehearsal, learn_forecast
from monai_unc.cases.labels import Labels
from monai_unc.errors import UncertaintyError
from monai_unc.measures.summary import SCORES
from monai_unc.policy import quality
from monai_unc.policy.stored import FEATURES, Policy, Reference

#: Below this leave-one-out R², the expected Dice is little more than the cohort's mean.
PREDICTIVE = 0.1


def calibrate(
    *paths: Path,
    false_alarm: float = defaults.FALSE_ALARM,
    scores: Sequence[str] | None = None,
    labels: Path | None = None,
    min_dice: float | None = None,
    rehearsal: Rehearsal | None = None,
) -> tuple[Policy, list[str]]:
    """The policy, and sentences about it for the user.

    Args:
        paths: runs of one model and recipe.
        scores: ask for the plain rule on these scores of the whole case, in the place of the checks of each class.
        min_dice: flag the masks that may have a lower Dice, whatever the false-alarm rate then is.
    """
    if min_dice is not None and (scores is not None or not 0 < min_dice < 1):
        raise UncertaintyError("--min-dice must lie between 0 and 1, such as 0.7, and does not go with --scores.")
    runs, cases, left_out = cohort.read_cohort(paths)
    compared = list(dict.fromkeys(defaults.CLASS_SCORES if scores is None else scores))
    _check_cases(cases, false_alarm, compared, each_must_vary=scores is not None)
    truth = None if labels is None else Labels(labels)
    notes = [*left_out, *(cohort.add_outcomes(cases, truth) if truth else [])]
    forecast, error_model = None, None
    shape_side = cohort.shape_side_for(cases) if scores is None else None
    if shape_side is None:
        references = cohort.plain_references(cases, with_features=FEATURES in compared)
    else:
        references = cohort.references_with_evidence(cases, compared, shape_side)
        try:
            forecast, error_model, about = learn_forecast(
                rehearsal or Rehearsal(), runs, cases, references, truth, shape_side=shape_side, min_dice=min_dice
            )
        except NoRehearsal as cause:
            if min_dice is not None:
                raise UncertaintyError(f"--min-dice needs a rehearsal, and there is none, because {cause}.") from None
            about = [f"There is no rehearsal, because {cause}. Every unfamiliar image will therefore be flagged."]
        notes += about
    policy = Policy(
        format_version=1 if shape_side is None else 2,
        false_alarm=false_alarm,
        scores=compared,
        model=runs[0].model,
        recipe=runs[0].recipe,
        pipeline_sha256=runs[0].pipeline_sha256,
        orientations=sorted(
            {order for each in cases if (order := each.record.reoriented_to or each.record.orientation)}
        ),
        shape_side=shape_side,
        min_dice=min_dice,
        cases=references,
        forecast=forecast,
        error_model=error_model,
    )
    what = "checks of each class and of the image" if scores is None else ", ".join(compared)
    goal = f"a false-alarm rate of {false_alarm:g}" if min_dice is None else f"a Dice of {min_dice:g}"
    return policy, [
        f"{len(cases)} cases calibrate {what} to {goal}.",
        *notes,
        *([] if forecast else _about_dice(references)),
    ]


def _check_cases(
    cases: Sequence[SavedCase], false_alarm: float, scores: Sequence[str], *, each_must_vary: bool
) -> None:
    if not 0 < false_alarm < 1:
        raise UncertaintyError(f"The false-alarm rate is {false_alarm}, but must lie between 0 and 1, such as 0.05.")
    for name in scores or [""]:
        if name not in (*SCORES, FEATURES):
            raise UncertaintyError(f"There is no score {name!r}; choose from {', '.join(SCORES)}, {FEATURES}.")
    scored = [each.record.scores for each in cases if each.record.status != "empty"]
    empty = len(cases) - len(scored)
    needed = math.ceil((1 + empty) / Fraction(str(false_alarm))) - 1
    if len(cases) < needed:
        because = f", as {empty} have an empty mask and are always flagged" if empty else ""
        raise UncertaintyError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} calibration cases{because}; "
            f"the run has {len(cases)}, so add scans to it with --resume, or raise --false-alarm."
        )
    for name in set(scores) - {FEATURES}:
        if any(name not in each for each in scored):
            raise UncertaintyError(f"The run is older than the score {name}; run it again, or choose other scores.")
        if each_must_vary and len({each[name] for each in scored}) == 1 < len(scored):
            raise UncertaintyError(
                f"{name} is the same for every case, so it cannot flag any; use a recipe that perturbs."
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
                f"is expected near the mean of {dice.mean():.2f}. Unusual masks get no expected Dice."
            )
    return notes
