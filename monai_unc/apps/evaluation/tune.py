"""Searching for a recipe on labelled scans by successive halving. Each trial is remembered, so a search can resume."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.recipe import Recipe, check_recipe
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.case import Case, hash_input, read_case
from monai_unc.io.label_matching import LabelScheme
from monai_unc.io.labels import Labels
from monai_unc.io.lists import Cases
from monai_unc.io.scan import Geometry
from monai_unc.machine import keep_freed_memory, without_spinning
from monai_unc.model import Model, failure_sentence
from monai_unc.models.on_scan import Measured, measure
from monai_unc.models.segmenter import Prepared
from monai_unc.quality.evaluation.metrics import case_figures, mean
from monai_unc.quality.truth import Truth
from monai_unc.records.results import FORMAT_VERSION, Record, describe_left_out
from monai_unc.runs.masks import compare_with_labels
from monai_unc.runs.reference_labels import ReferenceLabels
from monai_unc.runs.sealed import OutputFile

Figures = dict[str, float | None]

RATES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
_TRIAL_SAMPLES = 8
#: Each objective's figure, and its sign such that higher is better.
_OBJECTIVES = {
    "average_precision": ("average_precision_near/error_probability", 1),
    "uce_near": ("uce_near/error_probability", -1),
    "uce_std": ("uce_class_std", -1),
}
_SEARCHED = ("dropout", "placement", "rate", "tta")


class _Journal(Record):
    """The trials so far, keyed by a hash of the model, scan, labels and recipe, so a stale result is never found."""

    trials: dict[str, Figures]


class Trials:
    """Tries recipes on labelled cases, and keeps the figures of each trial in a journal."""

    def __init__(self, model: Model, labels: Labels, journal: Path) -> None:
        self._model, self._segmenter = model, model.segmenter
        self._labels = labels
        self._path = journal
        self._identity = model.provenance.model.model_dump()
        self._journal = _Journal.load(journal) if journal.exists() else _Journal(trials={})
        self._identities: dict[Case, list[str | None]] = {}

    def _key(self, case: Case, recipe: Recipe) -> str:
        if case not in self._identities:
            self._identities[case] = [hash_input(case), self._labels.digest(case), self._segmenter.hash_prompts(case)]
        return hash_json([self._identity, self._identities[case], recipe.model_dump(mode="json")])

    def result(self, case: Case, recipe: Recipe) -> Figures | None:
        """Return the figures of this trial, or None if it has not been run."""
        return self._journal.trials.get(self._key(case, recipe))

    def _truth(self, case: Case, measured: Measured, geometry: Geometry) -> Truth:
        classes = {name: record.labels for name, record in measured.classes.items()}
        mask = measured.volumes["seg"]
        scheme = LabelScheme(classes, self._segmenter.ignore_label, channelled=mask.ndim == 4)
        return compare_with_labels(case, mask, geometry, self._labels, scheme)

    def run(self, case: Case, recipes: Iterable[Recipe]) -> Iterator[Recipe]:
        """Try each recipe that has no result yet, and yield it. The scan is prepared and predicted once."""
        work, truth = None, None
        for recipe in recipes:
            if self.result(case, recipe) is not None:
                continue
            try:
                if work is None:
                    scan = read_case(case, self._segmenter.needs)
                    prepared = self._model.prepare(scan, case)
                    work = self._model.work_on(prepared, recipe, many_recipes=True)
                measured = work.run(partial(_measured, recipe, prepared, scan.geometry))
                truth = truth or self._truth(case, measured, scan.geometry)
                figures, _ = case_figures(truth, measured.saved)
            except Exception as error:
                raise UncertaintyError(failure_sentence(case, error)) from error
            kept: Figures = _nan_as_none(figures) | measured.scores
            self._journal.trials[self._key(case, recipe)] = kept | {"seconds_per_sample": measured.seconds_per_sample}
            self._journal.save(self._path)
            yield recipe


def _nan_as_none(row: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN, which JSON lacks, by None. It is the only value that differs from itself."""
    return {key: value if value == value else None for key, value in row.items()}


def _measured(recipe: Recipe, prepared: Prepared, geometry: Geometry, sampler: Sampler) -> Measured:
    return measure(sampler.sample(recipe), prepared, geometry, maps=())


@dataclass(frozen=True)
class Search:
    """What a search aims for, and its limits.

    Attributes:
        max_drift: the largest change in mean Dice, up or down, from the unperturbed mask to the samples' mean.
        minutes: no new trial starts after this long.
        fixed: searched settings that the user has given, which therefore stay.
    """

    objective: str = "average_precision"
    max_drift: float = 0.01
    minutes: float = 30.0
    fixed: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.objective not in _OBJECTIVES:
            raise UncertaintyError(f"objective is {self.objective!r}, but must be one of {', '.join(_OBJECTIVES)}.")
        if not (self.max_drift >= 0 and self.minutes > 0):
            raise UncertaintyError("The drift limit cannot be negative, and the time budget must be over 0.")


def _candidates(base: Recipe, predictor: Predictor, fixed: frozenset[str]) -> list[Recipe]:
    """List every recipe that this model can follow, with few samples, those nearest to ``base`` first."""
    choices: dict[str, Sequence[Any]] = {
        "dropout": ("frequency", "signal", "native", "none"),
        "placement": (base.placement,) if base.sites else ("decoder", "encoder", "global"),
        "rate": RATES,
        "tta": ("light", "full", "flip", "none"),
    }
    choices |= {name: [getattr(base, name)] for name in fixed & choices.keys()}
    recipes = []
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        if settings["dropout"] in ("native", "none"):
            settings |= {"placement": base.placement, "rate": base.rate}
        recipe = base.with_samples(_TRIAL_SAMPLES).model_copy(update=settings | {"adapt_rate": False})
        if (
            recipe not in recipes
            and (recipe.dropout, recipe.tta) != ("none", "none")
            and _can_follow(predictor, recipe)
        ):
            recipes.append(recipe)
    if not recipes:
        check_recipe(predictor, base)
        raise UncertaintyError("These settings perturb nothing, so there is nothing to tune.")
    return sorted(recipes, key=lambda recipe: sum(getattr(recipe, name) != getattr(base, name) for name in _SEARCHED))


def _can_follow(predictor: Predictor, recipe: Recipe) -> bool:
    try:
        check_recipe(predictor, recipe)
    except UncertaintyError:
        return False
    return True


class _Halving:
    """Successive halving: all recipes are tried on the first cases, and only the best go on to more."""

    def __init__(self, trials: Trials, cases: list[Case], search: Search, say: Callable[[str], None]) -> None:
        self.trials, self.cases, self.search, self.say = trials, cases, search, say
        self.deadline = monotonic() + search.minutes * 60
        self.out_of_time = False

    def row(self, recipe: Recipe, cases: Sequence[Case]) -> dict[str, Any]:
        """Return the recipe's settings, and its mean figures on those of the cases that it was tried on."""
        results = [result for case in cases if (result := self.trials.result(case, recipe))]

        def average(key: str) -> float:
            return mean(np.array([result[key] for result in results], dtype=float))

        return {
            **recipe.model_dump(include=set(_SEARCHED)),
            "cases": len(results),
            **{objective: average(key) for objective, (key, _) in _OBJECTIVES.items()},
            "drift": average("drift"),
            "seconds_per_sample": average("seconds_per_sample"),
        }

    def ranked(self, recipes: list[Recipe], cases: Sequence[Case]) -> list[Recipe]:
        """Rank the recipes that were tried on all these cases.

        Those within the drift limit come first, the best in front. The others follow by their drift.
        """

        def order(recipe: Recipe) -> tuple[float, float]:
            row = self.row(recipe, cases)
            merit = row[self.search.objective] * _OBJECTIVES[self.search.objective][1]
            return max(abs(row["drift"]) - self.search.max_drift, 0), -np.nan_to_num(merit, nan=-np.inf)

        return sorted((recipe for recipe in recipes if self.row(recipe, cases)["cases"] == len(cases)), key=order)

    def _worth_trying(self, recipes: list[Recipe], case: Case) -> Iterator[Recipe]:
        """Yield the recipes that are still to be tried on this case, until the time runs out.

        A rate is skipped where a lower one has already cost five times the drift limit on this case.
        """
        for recipe in recipes:
            lower = [recipe.model_copy(update={"rate": rate}) for rate in RATES if rate < recipe.rate]
            if self.trials.result(case, recipe) is None and not any(
                self.row(milder, [case])["drift"] < -5 * self.search.max_drift for milder in lower
            ):
                self.out_of_time = monotonic() > self.deadline
                if self.out_of_time:
                    return
                yield recipe

    def run(self, recipes: list[Recipe]) -> tuple[Recipe, list[Case]]:
        """Find the best recipe. Each round keeps a third of the recipes, at least three, and doubles the cases.

        Returns:
            The best recipe, and the cases on which it was compared with the last of its rivals.
        """
        done: list[Case] = []
        for count, case in enumerate(self.cases, 1):
            for recipe in self.trials.run(case, self._worth_trying(recipes, case)):
                self.say(f"case {count}: {_describe(self.row(recipe, [case]))}")
            if self.out_of_time and done:
                break
            done.append(case)
            recipes = self.ranked(recipes, done)
            if self.out_of_time:
                break
            if count > 1 and count.bit_count() == 1:
                recipes = recipes[: max(math.ceil(len(recipes) / 3), 3)]
        if not recipes:
            raise UncertaintyError("The time ran out before the first trial; raise --minutes.")
        return recipes[0], done


def _describe(row: dict[str, Any]) -> str:
    where = f" {row['placement']} {row['rate']}" if row["dropout"] in ("frequency", "signal") else ""
    figures = f"average precision {row['average_precision']:.3f}, drift {row['drift']:+.4f}"
    return f"dropout {row['dropout']}{where}, tta {row['tta']}: {figures}"


def journal_of(recipe: Path) -> Path:
    """Return the path of the trials' journal, beside the recipe file."""
    return recipe.with_suffix(".trials.json")


def tune(
    model: Model, cases: Cases, labels: Path, output: OutputFile, search: Search, say: Callable[[str], None]
) -> dict[str, Any]:
    """Write the best recipe to ``output`` with the table behind it, and return that file's content.

    Trials are kept beside it in ``NAME.trials.json``, and a second search starts from those.
    """
    truth, segmenter = ReferenceLabels(labels), model.segmenter
    labelled = truth.labelled(cases)
    for line in describe_left_out(cases.left_out):
        say(f"Left out {line}")
    say(f"{len(labelled)} of the {len(cases)} cases have labels.")
    segmenter.check_axis_orders(cases, {})
    segmenter.check_batch(cases)
    # Neighbouring names are often one patient, and the first rounds see few cases.
    shuffled = [labelled[index] for index in np.random.default_rng(0).permutation(len(labelled))]
    recipes = _candidates(model.recipe, segmenter.predictor, search.fixed)
    halving = _Halving(Trials(model, truth, journal_of(output.path)), shuffled, search, say)
    keep_freed_memory()
    with without_spinning():
        best, compared = halving.run(recipes)
    for line in truth.notes():
        say(line)
    chosen = halving.row(best, compared)
    if abs(chosen["drift"]) > search.max_drift:
        raise UncertaintyError(
            f"No setting that was tried keeps the Dice drift within {search.max_drift:g}; the nearest is "
            f"{_describe(chosen)}, so raise --max-drift or --minutes."
        )
    rows = [row for recipe in recipes if recipe != best and (row := halving.row(recipe, compared))["cases"]]
    rows.sort(key=lambda row: (-row["cases"], -row[search.objective] * _OBJECTIVES[search.objective][1]))
    content = {
        "format_version": FORMAT_VERSION,
        **model.recipe.model_dump(mode="json") | best.model_dump(include={*_SEARCHED, "adapt_rate"}),
        "tuning": {
            "objective": search.objective,
            "max_drift": search.max_drift,
            "samples": best.samples,
            "finished": not halving.out_of_time,
            "table": [_nan_as_none(row) for row in [chosen, *rows]],
        },
    }
    for line in output.write(json.dumps(content, indent=2)):
        say(line)
    return content
