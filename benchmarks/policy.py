"""Does the plain rule keep its false-alarm rate, and what does it catch? Resumes where it stopped.

python -m benchmarks.policy DATA WORK

Each of 200 splits calibrates on 30 of the 60 held-out scans and tests on the other 30, and on the degraded copies
that were made from those.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import listing, run
from benchmarks.hippocampus_sets import ARTEFACTS, NNUNET, degraded, held_out, other_anatomy
from monai_unc.apps.calibration.calibrate import calibrate
from monai_unc.apps.evaluation.evaluate import evaluate
from monai_unc.cli.output import print_evaluation
from monai_unc.quality.evaluation.metrics import auroc
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord
from monai_unc.records.saved import read_features
from monai_unc.runs.folder import RunFolder

SPLITS = 200
PLAIN_RULE = ("fiu_od", "feature_distance")
DEGRADED = ("noise", "blur", "ghosting", "thick_slices")
SCORES = ("extremity", "p_value", "feature_distance", "fiu_od", "soft_dice")


def doubts(records: list[CaseRecord], name: str) -> np.ndarray:
    sign = -1 if name in ("p_value", "soft_dice") else 1
    return np.array([sign * each.scores[name] if each.status == "ok" else np.inf for each in records])


def one_split(whole: Policy, chosen: set[int], cases: dict[str, list], figures: dict[str, list[float]]) -> None:
    policy = Policy(**dict(whole) | {"cases": [whole.cases[index] for index in chosen]})
    unlabelled = Policy(**dict(policy) | {"cases": [each.model_copy(update={"outcomes": {}}) for each in policy.cases]})
    calibration = {cases["clean"][index][0].case for index in chosen}
    judged = {
        name: [
            flagged(policy if name == "clean" else unlabelled, *each)
            for each in listed
            if each[0].case not in calibration
        ]
        for name, listed in cases.items()
    }
    clean = judged.pop("clean")
    for rate in (0.05, 0.2):
        figures[f"false alarms at {rate}"].append(np.mean(doubts(clean, "p_value") >= -rate))
    truths = {each.input_sha256: each.outcomes for each in whole.cases}
    covered = defaultdict(list)
    for record in clean:
        for name, found in (each for each in record.classes.items() if each[1].expected):
            truth, (low, high) = truths[record.input_sha256][name], found.expected.dice_interval
            covered["Dice covered"].append(low <= truth.dice <= high)
            covered["Dice interval width"].append(high - low)
            low, high = found.expected.voxels_interval
            covered["volume covered"].append(low <= (found.voxels + 1) * np.exp(truth.log_volume_ratio) - 1 <= high)
    for key, values in covered.items():
        figures[key].append(np.mean(values))
    for name, records in judged.items():
        figures[f"{name} flagged"].append(np.mean([each.review for each in records]))
        for score in SCORES:
            figures[f"{name} {score}"].append(auroc(doubts(clean, score), doubts(records, score)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    scans, labels = held_out(args.data), args.data / "msd_hippocampus" / "labelsTr"
    sources = {
        "clean": listing(scans, args.work / "held_out.csv"),
        "other": other_anatomy(args.data, args.work / "other", 30),
    }
    sources |= {name: degraded(scans[n % 4 :: 4], name, args.work / name) for n, name in enumerate(ARTEFACTS)}
    folders: dict[str, RunFolder] = {
        name: run(args.data / NNUNET, source, args.work / "nnunet" / name, recipe="papers")
        for name, source in sources.items()
    }
    print_evaluation(evaluate(folders["clean"].path, labels=labels))
    whole, notes = calibrate(folders["clean"].path, labels=labels, scores=PLAIN_RULE)
    print(*notes, sep="\n")

    cases = {
        name: [(each, read_features(folder.saved_file(each.case))) for each in folder.records()]
        for name, folder in folders.items()
    }
    figures, rng = defaultdict(list), np.random.default_rng(0)
    for _ in range(SPLITS):
        one_split(whole, set(rng.permutation(len(scans))[:30].tolist()), cases, figures)
    means = {key: np.mean(values) for key, values in figures.items()}
    for key in list(figures)[:5]:
        print(f"{key}: {means[key]:.4f} +- {np.std(figures[key]) / SPLITS**0.5:.4f}")
    print(f"{'AUROC':14}", *(f"{name:>16}" for name in (*SCORES, "flagged")))
    for name in list(folders)[1:]:
        print(f"{name:14}", *(f"{means[f'{name} {score}']:16.3f}" for score in (*SCORES, "flagged")))
    print(f"Mean over {', '.join(DEGRADED)}: {np.mean([means[f'{name} extremity'] for name in DEGRADED]):.3f}")


if __name__ == "__main__":
    main()
