"""How soon a watched scan has its result, whether memory stays flat, and how long a DICOM tree takes to list.

python -m benchmarks.arriving DATA WORK [--scans 300]
"""

import argparse
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pydicom

from benchmarks.hippocampus_sets import held_out
from benchmarks.timing import BIN
from monai_unc import find_cases
from tests.dicom_series import ball_frames, uid, write_series

_SLICES = 100


def listing(work: Path) -> None:
    """All series lie in one folder, which is the hardest case."""
    image = pydicom.dcmread(write_series(work / "example", ball_frames()[:1])[0])
    for count in (2_000, 20_000):
        folder = work / f"tree_{count}"
        folder.mkdir(exist_ok=True)
        for number in range(len(list(folder.iterdir())), count):
            image.SeriesInstanceUID, image.SOPInstanceUID = uid(number // _SLICES), uid("image", number)
            image.ImagePositionPatient = [0, 0, number % _SLICES]
            image.save_as(folder / str(number))
        start = time.perf_counter()
        cases = find_cases(folder)
        print(f"{count} files in {len(cases)} series are listed in {time.perf_counter() - start:.1f} s")


def watching(data: Path, work: Path, count: int) -> None:
    """Every tenth scan is timed: it arrives at an idle watcher, up to a second after the last one's result."""
    inbox, out, scans, rng = work / "inbox", work / "watched", held_out(data), np.random.default_rng(0)
    for folder in (inbox, out):
        shutil.rmtree(folder, ignore_errors=True)
    inbox.mkdir(parents=True)
    delays, memory = [], []

    def seconds_of(number: int) -> float:
        while not (record := out / f"scan{number}" / f"scan{number}.json").exists():
            time.sleep(0.02)
        return json.loads(record.read_bytes())["seconds"]

    with subprocess.Popen(
        [BIN / "monai-unc", "run", "hippocampus", inbox, "-o", out, "--watch"], stderr=subprocess.DEVNULL
    ) as watcher:
        for number in range(count):
            if is_timed := number % 10 == 9:
                for earlier in range(number - 9, number):
                    seconds_of(earlier)
                time.sleep(rng.random())
            start = time.perf_counter()
            shutil.copyfile(scans[number % len(scans)], inbox / f"scan{number}.nii.gz")
            if is_timed:
                work_seconds = seconds_of(number)
                delays.append(time.perf_counter() - start - work_seconds)
                memory.append(psutil.Process(watcher.pid).memory_info().rss / 1e9)
        watcher.send_signal(signal.SIGTERM)
    print(f"Beyond its own work a scan waits {np.median(delays):.1f} s, and at most {max(delays):.1f} s")
    print(
        "Memory in GB after every 50 scans:",
        *(f"{each:.2f}" for each in memory[4::5]),
        f"; exit code {watcher.returncode}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scans", type=int, default=300)
    args = parser.parse_args()
    listing(args.work)
    watching(args.data, args.work, args.scans)


if __name__ == "__main__":
    main()
