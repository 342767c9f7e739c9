"""Is the mask wrong in the voxels of a region? Counts the regions of each kind in which it mostly is.

python -m benchmarks.regions RUN LABELS [--policy POLICY]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from monai_unc.io.labels import Labels
from monai_unc.quality.policy import Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import judged_from_disk
from monai_unc.runs.masks import read_truth


def wrong_shares(folder: RunFolder, labels: Labels, policy: Policy | None) -> dict[str, list[float]]:
    """List by kind each region's share of voxels in which the mask is wrong about the region's class."""
    shares = defaultdict(list)
    for record in (record for record in folder.records() if record.status == "ok"):
        truth = read_truth(folder, record, labels)
        for region in judged_from_disk(policy, folder, record).regions:
            predicted, true = (masks.at(region.class_name, region.voxels) for masks in (truth.predicted, truth.true))
            shares[region.kind].append(float(np.mean(predicted != true)))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--policy", type=Path)
    given = parser.parse_args()
    policy = Policy.load(given.policy) if given.policy else None
    for kind, shares in sorted(wrong_shares(RunFolder(given.run), Labels(given.labels), policy).items()):
        print(f"{kind}: {sum(share > 0.5 for share in shares)} of {len(shares)} are mostly wrong")


if __name__ == "__main__":
    main()
