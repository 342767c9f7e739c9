"""Does memory stay flat over a long batch? Needs Linux, and no data.

python -m benchmarks.batch_memory WORK
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from monai_unc.files import DEMO_SCANS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", type=int, default=500)
    args = parser.parse_args()
    (args.work / "scans").mkdir(parents=True, exist_ok=True)
    sources = sorted(DEMO_SCANS.glob("*.nii.gz"))
    for number in range(args.cases):
        shutil.copy(sources[number % len(sources)], args.work / "scans" / f"scan{number}.nii.gz")
    command = [sys.executable, "-m", "monai_unc", "run", "hippocampus", args.work / "scans", "-o", args.work / "out"]
    resident = []
    with subprocess.Popen([*command, "--overwrite", "--samples", "2"], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("["):
                status = Path(f"/proc/{process.pid}/status").read_text()
                resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000)
    medians = [f"{np.median(fifth):.0f}" for fifth in np.array_split(resident, 5)]
    print(f"Resident MB in each fifth of {len(resident)} cases: {', '.join(medians)}")


if __name__ == "__main__":
    main()
