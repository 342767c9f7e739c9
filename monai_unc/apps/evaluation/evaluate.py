"""Figures of saved runs, each with its interval and beside its baselines. See ``docs/evaluation.md``."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from monai_unc.apps.evaluation.cohort import Cohort, decision_figures, flag_figures
from monai_unc.errors import UncertaintyError
from monai_unc.files import printable
from monai_unc.io.labels import Labels
from monai_unc.metrics.scores import SCORES
from monai_unc.quality.evaluation import metrics
from monai_unc.quality.evaluation.clinical import LESION_FIGURES, SURFACE_FIGURES, VOLUME_FIGURES
from monai_unc.quality.evaluation.metrics import MAPS
from monai_unc.quality.limits import AskedLimits
from monai_unc.quality.policy import Policy, limits_under
from monai_unc.records.migration import differences
from monai_unc.records.results import Curve, Estimate, Evaluation, Table, class_names
from monai_unc.review.audit import Audit
from monai_unc.review.outcomes import reviewed_cases
from monai_unc.runs.masks import labelled_records
from monai_unc.runs.reference_labels import ReferenceLabels

_ONE_PASS_SCORE, _VOLUME = "soft_dice", "volume"


def evaluate(
    run: Path,
    *,
    labels: Path | None = None,
    ood: Sequence[Path] = (),
    compare: Sequence[Path] = (),
    policy: Policy | None = None,
    pass_rate: float = 0.8,
    limits: AskedLimits | None = None,
    structures: str | None = None,
    patient_pattern: str | None = None,
) -> Evaluation:
    """Evaluate a finished run against labels, its reviewers' decisions, other runs, or runs on unfamiliar scans.

    Args:
        ood: runs of the same model and recipe on unfamiliar scans.
        compare: runs of other models or recipes on the same labelled cases.
        pass_rate: the share of ``run``'s cases that pass the threshold for accuracy and false positives.
        limits: what makes a mask bad. Where they say nothing, the policy's apply.
        structures: measure only these classes. By default those that the run judges.
        patient_pattern: the part of a case's name that names its patient, or ``each``. By default the DICOM
            headers and the list of cases tell.
    """
    if not 0 < pass_rate <= 1:
        raise UncertaintyError(f"The pass rate is {pass_rate}, but must be over 0 and at most 1.")
    cohort = Cohort.open(run, policy, patient_pattern, structures)
    chosen = cohort.run.structures
    applied = (limits or AskedLimits()).read(class_names(cohort.records, judged=True), limits_under(cohort.policy))
    reviews = cohort.folder.decisions().by_case(cohort.records)
    decided = {case: review.decision for case, review in reviews.items() if review.decision}
    disputed = [case for case, decision in decided.items() if decision == "disputed"]
    for case in disputed:
        del decided[case]
    audit = Audit.of(cohort.run, reviewed_cases(cohort.folder, cohort.records), applied)
    if disputed and not (decided or labels or ood):
        raise UncertaintyError("Every decision is disputed, so there is nothing to evaluate against; pass --labels.")
    if labels is None and (compare or not (ood or decided)):
        ways = " too." if compare else ", --ood or both, or keep a review with `monai-unc report --decisions`."
        raise UncertaintyError(f"There is nothing to evaluate against; pass --labels{ways}")
    counts = {printable(run): cohort.counts()}
    labelled = cohort
    figures: dict[str, np.ndarray] = {}
    tables: dict[str, Table] = {}
    curves: dict[str, dict[str, Curve]] = {}
    if labels is not None:
        truth = ReferenceLabels(labels)
        others = [Cohort.open(path, None, patient_pattern, chosen, guess=True) for path in compare]
        labelled = _labelled(cohort, others, truth, counts[printable(run)])
        figures, bins = labelled.figures(truth)
        counts[printable(run)] |= truth.remarks()
        rankings = _rankings(labelled)
        risk = 1 - figures["dice"]
        coverage = np.arange(1, len(risk) + 1) / len(risk)
        curves["reliability"] = {name: _reliability(map_bins) for name, map_bins in bins.items()}
        curves["risk_coverage"] = {
            name: _curve(coverage, metrics.risk_coverage(badness, risk)) for name, badness in rankings.items()
        }
        tables |= {
            "masks": _mask_table(figures, labelled.patients),
            "volumes": _class_table(figures, VOLUME_FIGURES, labelled.patients),
            "surfaces": _class_table(figures, SURFACE_FIGURES, labelled.patients),
            "lesions": _lesion_table(figures, labelled.patients),
            "maps": _map_table(figures, labelled.patients),
            "ranking": _ranking_table(rankings, figures["dice"], labelled.patients),
        }
        if labelled.has_flags:
            shares, by_case = flag_figures(labelled, figures, applied)
            means = {name: _mean(values, labelled.patients) for name, values in by_case.items()}
            tables["flag"] = {name: {"value": estimate} for name, estimate in (shares | means).items()}
        for path, whole in zip(compare, others, strict=True):
            counts[printable(path)] = whole.counts()
            other = whole.only({record.case for record in labelled.records})
            tables[f"against {printable(path)}"] = _comparison_table(labelled, figures, other, other.figures(truth)[0])
    if decided:
        counts[printable(run)]["with a decision"] = len(decided)
        tables |= _against_decisions(cohort.only(decided), decided)
    if audit and audit.most_bad is not None and audit.drawn:
        tables["audit"] = _audit_table(audit, audit.most_bad)
    if disputed:
        counts[printable(run)]["left out as disputed"] = len(disputed)
    for path in ood:
        other = Cohort.open(path, policy, patient_pattern, chosen, guess=True)
        counts[printable(path)] = other.counts()
        title = f"unfamiliar {printable(path)}"
        pairs = _detection_rankings(cohort, other)
        tables[title] = _detection_table(pairs, pass_rate, cohort.patients, other.patients)
        curves[title] = {name: _curve(*metrics.roc(*pair)) for name, pair in pairs.items()}
    cases = {
        record.case: {key: _number(values[index]) for key, values in figures.items()}
        for index, record in enumerate(labelled.records)
    }
    return Evaluation(
        counts=counts,
        pass_rate=pass_rate,
        tables=tables,
        cases=cases if figures else {},
        curves={title: lines for title, lines in curves.items() if lines},
        policy_sha256=cohort.records[0].policy_sha256,
        structures=chosen,
        labels=printable(labels.resolve()) if labels else None,
    )


def _labelled(cohort: Cohort, compared: Sequence[Cohort], labels: Labels, counts: dict[str, int]) -> Cohort:
    """Select the cases that have labels, and the model's own mask in every run. Their number is added to ``counts``."""
    records, corrected = labelled_records(cohort.folder, cohort.records, labels)
    changed = {record.case for other in compared for record in labelled_records(other.folder, records, labels)[1]}
    labelled = cohort.only({record.case for record in records} - changed)
    counts["with labels"] = len(labelled.records)
    if corrected or changed:
        counts["left out because their masks were changed"] = len(corrected) + len(changed)
    return labelled


def _audit_table(audit: Audit, most_bad: int) -> Table:
    """Give the audit's share of bad masks. Its interval runs from 0 to the bound for the unread cases."""
    bound = most_bad / audit.unread if audit.unread else 0.0
    share = Estimate(value=audit.bad / audit.drawn, low=0.0, high=bound, count=audit.bad, total=audit.drawn)
    return {"bad masks among the unread": {"value": share}}


def _curve(x: np.ndarray, y: np.ndarray) -> Curve:
    return Curve(x=x.round(5).tolist(), y=y.round(5).tolist())


def _reliability(bins: np.ndarray) -> Curve:
    counts = bins[0, bins[0] > 0].astype(int).tolist()
    return _curve(*metrics.reliability(bins)).model_copy(update={"counts": counts})


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _estimate(value: float, resampled: np.ndarray, **p_against: float) -> Estimate:
    """Give a value the 95% interval of its bootstrap resamples, and its p-values against baselines."""
    defined = resampled[np.isfinite(resampled)]
    low, high = np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else (None, None)
    return Estimate(
        value=_number(value), low=low, high=high, p_against={key: _number(p) for key, p in p_against.items()}
    )


def _mean(values: np.ndarray, patients: np.ndarray, **baselines: np.ndarray) -> Estimate:
    """Estimate a figure's mean over the cases, with a paired test against each baseline."""
    tests = {name: metrics.paired_p(values, baseline, patients) for name, baseline in baselines.items()}
    return _estimate(
        metrics.mean(values), metrics.bootstrap(lambda cases: metrics.mean(values[cases]), patients), **tests
    )


def _mask_table(figures: Mapping[str, np.ndarray], patients: np.ndarray) -> Table:
    """Tabulate the Dice, its drift and the calibration error of the samples' deviation, overall and by class."""
    table = {}
    for suffix in (key.removeprefix("dice") for key in figures if key.partition("/")[0] == "dice"):
        dice = figures["dice" + suffix]
        table[suffix[1:] or "all classes"] = {
            "dice": _mean(dice, patients),
            "drift": _mean(figures["drift" + suffix], patients, none=np.zeros(len(dice))),
            "uce_std": _mean(figures.get("uce_class_std" + suffix, dice * np.nan), patients),
        }
    return table


def _classes_with(figures: Mapping[str, np.ndarray], figure: str) -> list[str]:
    return [key.partition("/")[2] for key in figures if key.partition("/")[0] == figure]


def _class_table(figures: Mapping[str, np.ndarray], columns: Sequence[str], patients: np.ndarray) -> Table:
    """Tabulate each class's means of these figures. A figure that no case has is left out."""
    names = _classes_with(figures, columns[0])
    columns = [key for key in columns if any(np.isfinite(figures[f"{key}/{name}"]).any() for name in names)]
    return {name: {key: _mean(figures[f"{key}/{name}"], patients) for key in columns} for name in names if columns}


def _lesion_table(figures: Mapping[str, np.ndarray], patients: np.ndarray) -> Table:
    """Tabulate the share of true lesions that were found, and the false findings in a scan."""

    def sensitivity(found: np.ndarray, lesions: np.ndarray) -> Estimate:
        def among(cases: np.ndarray) -> float:
            return float(found[cases].sum() / lesions[cases].sum()) if lesions[cases].any() else np.nan

        estimate = _estimate(among(np.arange(len(found))), metrics.bootstrap(among, patients))
        return estimate.model_copy(update={"count": int(found.sum()), "total": int(lesions.sum())})

    table = {}
    for name in _classes_with(figures, "lesions"):
        lesions, in_mask, in_candidates, false, false_candidates = (figures[f"{key}/{name}"] for key in LESION_FIGURES)
        lesions, in_mask, in_candidates = np.nan_to_num([lesions, in_mask, in_candidates])
        table[name] = {
            "sensitivity": sensitivity(in_mask, lesions),
            "false_findings": _mean(false, patients),
            "sensitivity_with_candidates": sensitivity(in_mask + in_candidates, lesions),
            "false_candidates": _mean(false_candidates, patients),
        }
    return table


def _map_table(figures: Mapping[str, np.ndarray], patients: np.ndarray) -> Table:
    """Tabulate how well each map finds wrong voxels and is calibrated, tested against the one-pass map."""
    return {
        name: {
            metric: _mean(figures[f"{metric}/{name}"], patients, one_pass=figures[f"{metric}/one_pass"])
            for metric in ("average_precision_near", "uce_near", "uce")
        }
        for name in MAPS
        if f"uce/{name}" in figures
    }


def _against_baselines(statistics: Mapping[str, Callable[..., float]], *cohorts: np.ndarray) -> dict[str, Estimate]:
    """Estimate one metric for every score, each tested against the one-pass score and the volume."""
    resampled = {name: metrics.bootstrap(statistic, *cohorts) for name, statistic in statistics.items()}
    everyone = [np.arange(len(patients)) for patients in cohorts]
    baselines = [name for name in (_ONE_PASS_SCORE, _VOLUME) if name in statistics]
    return {
        name: _estimate(
            statistic(*everyone),
            resampled[name],
            **{baseline: metrics.bootstrap_p(resampled[name] - resampled[baseline]) for baseline in baselines},
        )
        for name, statistic in statistics.items()
    }


def _by_score(
    rankings: Mapping[str, object], columns: Mapping[str, Callable[..., float]], *cohorts: np.ndarray
) -> Table:
    """Tabulate metrics with a row for each score. A metric takes the score's ranking, and case indices per cohort."""
    estimates = {
        column: _against_baselines({name: partial(metric, badness) for name, badness in rankings.items()}, *cohorts)
        for column, metric in columns.items()
    }
    return {name: {column: estimates[column][name] for column in columns} for name in rankings}


def _rankings(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return each case's badness by every score, and by the volume baseline.

    Small structures tend to have a low Dice, so that baseline takes the smallest mask for the worst.
    """
    return {name: cohort.badness(name) for name in cohort.score_names()} | {_VOLUME: -cohort.log_volumes()}


def _ranking_table(rankings: Mapping[str, np.ndarray], dice: np.ndarray, patients: np.ndarray) -> Table:
    """Tabulate how well each score orders the cases by their Dice."""
    columns = {
        "aurc": lambda badness, cases: metrics.aurc(badness[cases], 1 - dice[cases]),
        "spearman": lambda badness, cases: metrics.spearman(-badness[cases], dice[cases]),
    }
    return _by_score(rankings, columns, patients)


def _against_decisions(cohort: Cohort, decided: Mapping[str, str]) -> dict[str, Table]:
    """Tabulate the flag and the scores against a review. A mask is bad if it was rejected or marked for editing."""
    choices = np.array([decided[record.case] for record in cohort.records])
    bad = choices != "accept"
    tables = {}
    if cohort.has_flags:
        flagged = np.array([bool(record.review) for record in cohort.records])
        shares = decision_figures(flagged, choices, cohort.patients)
        tables["flag against decisions"] = {name: {"value": estimate} for name, estimate in shares.items()}
    if 0 < bad.sum() < len(bad):
        pairs = {name: (badness[~bad], badness[bad]) for name, badness in _rankings(cohort).items()}
        patients = cohort.patients[~bad], cohort.patients[bad]
        tables["ranking against decisions"] = _by_score(pairs, {"auroc": _auroc}, *patients)
    return tables


def _auroc(pair: tuple[np.ndarray, np.ndarray], ours: np.ndarray, theirs: np.ndarray) -> float:
    return metrics.auroc(pair[0][ours], pair[1][theirs])


def _detection_rankings(cohort: Cohort, other: Cohort) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the badness of the familiar and of the unfamiliar cases, by every score that they can be compared by.

    The volume baseline ranks a mask by its distance from the familiar cases' median volume.
    """
    if changes := differences(cohort.run, other.run):
        raise UncertaintyError(f"{other.folder.path} has another model or recipe ({changes}).")
    both = [record for side in (cohort, other) for record in side.records]
    one_policy = len({record.policy_sha256 for record in both}) == 1
    names = [name for name in cohort.score_names() if one_policy or name in SCORES]
    rankings = {name: (cohort.badness(name), other.badness(name)) for name in names}
    volumes = cohort.log_volumes()
    usual = np.median(volumes[np.isfinite(volumes)]) if np.isfinite(volumes).any() else 0
    rankings[_VOLUME] = (np.abs(volumes - usual), np.abs(other.log_volumes() - usual))
    return rankings


def _detection_table(
    rankings: Mapping[str, tuple[np.ndarray, np.ndarray]], pass_rate: float, *patients: np.ndarray
) -> Table:
    """Tabulate how well each score tells unfamiliar scans from familiar ones."""

    def at_threshold(which: int, pair: tuple[np.ndarray, np.ndarray], ours: np.ndarray, theirs: np.ndarray) -> float:
        return metrics.at_pass_rate(pair[0][ours], pair[1][theirs], pass_rate)[which]

    columns: dict[str, Callable[..., float]] = {
        "auroc": _auroc,
        "accuracy": partial(at_threshold, 0),
        "false_positives": partial(at_threshold, 1),
    }
    return _by_score(rankings, columns, *patients)


def _comparison_table(
    cohort: Cohort, ours: Mapping[str, np.ndarray], other: Cohort, theirs: Mapping[str, np.ndarray]
) -> Table:
    """Tabulate the figures of two runs on the same cases, with their paired differences."""
    if [record.case for record in cohort.records] != [record.case for record in other.records]:
        raise UncertaintyError(
            f"{other.folder.path} holds other cases than {cohort.folder.path}, so they cannot be paired."
        )
    return {
        key: {
            "this run": _mean(ours[key], cohort.patients),
            "other run": _mean(theirs[key], cohort.patients),
            "difference": _mean(ours[key] - theirs[key], cohort.patients, none=np.zeros(len(ours[key]))),
        }
        for key in ours
        if key in theirs and not key.endswith(("/one_pass", "/all_zero"))
    }
