"""Trying recipes on labelled cases, and remembering each result so that a search can resume."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from monai_unc.cases.label_matching import LabelScheme
from monai_unc.cases.labels import Labels
from monai_unc.cases.reading import read_case
from monai_unc.cases.truth import Truth
from monai_unc.core.measuring import Measured, measure
from monai_unc.core.model import Model, failure_sentence
from monai_unc.errors import UncertaintyError
from monai_unc.evaluation.voxels import case_figures
from monai_unc.models.segmenter import Prepared
from monai_unc.runs.folder import hash_input
from monai_unc.runs.names import Case
from monai_unc.runs.records import Record, hash_json
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.sampler import Sampler
from monai_unc.scans.scan import Geometry

Figures = dict[str, float | None]


class _Journal(Record):
    """Keyed by a hash of the model, the scan, its labels and the recipe, so a stale result is never found."""

    trials: dict[str, Figures]


class Trials:
    def __init__(self, model: Model, labels: Labels, journal: Path) -> None:
        self._model, self._segmenter, self._labels, self._path = model, model.segmenter, labels, journal
        self._identity = model.provenance.model.model_dump()
        self._journal = _Journal.load(journal) if journal.exists() else _Journal(trials={})
        self._identities: dict[Case, list[str | None]] = {}

    def _key(self, case: Case, recipe: Recipe) -> str:
        if case not in self._identities:
            self._identities[case] = [hash_input(case), self._labels.digest(case), self._segmenter.hash_prompts(case)]
        return hash_json([self._identity, self._identities[case], recipe.model_dump(mode="json")])

    def result(self, case: Case, recipe: Recipe) -> Figures | None:
        return self._journal.trials.get(self._key(case, recipe))

    def _truth(self, case: Case, found: Measured, geometry: Geometry) -> Truth:
        classes, mask = {name: record.labels for name, record in found.classes.items()}, found.volumes["seg"]
        scheme = LabelScheme(classes, self._segmenter.ignore_label, channelled=mask.ndim == 4)
        return Truth.of_case(case, mask, geometry, self._labels, scheme)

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
                found = work.run(partial(_measured, recipe, prepared, scan.geometry))
                truth = truth or self._truth(case, found, scan.geometry)
                figures, _ = case_figures(truth, found.saved)
            except Exception as error:
                raise UncertaintyError(failure_sentence(case, error)) from error
            kept: Figures = {key: value if value == value else None for key, value in figures.items()} | found.scores
            self._journal.trials[self._key(case, recipe)] = kept | {"seconds_per_sample": found.seconds_per_sample}
            self._journal.save(self._path)
            yield recipe


def _measured(recipe: Recipe, prepared: Prepared, geometry: Geometry, sampler: Sampler) -> Measured:
    return measure(sampler.sample(recipe), prepared, geometry, maps=())
