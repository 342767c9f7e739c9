"""What readers do to a run."""

import csv
import gzip
import itertools
import re
from contextlib import suppress
from datetime import UTC, datetime

import nibabel as nib
import numpy as np

from monai_unc.runs.folder import RunFolder


def decide(cli, out, decisions, reader="Ann", time="2026-03-01T10:00:00Z"):
    rows = [f"{case},{decision},{reader},{time}" for case, decision in decisions.items()]
    (out.parent / "decisions.csv").write_text("\n".join(["case,decision,reader,time", *rows]))
    return cli("report", out, "--decisions", out.parent / "decisions.csv")


def flag_only(out, cases):
    """Store these cases as flagged, and all others as not."""
    folder = RunFolder(out)
    for found in list(folder.records()):
        folder.save(folder.record_file(found.case), found.model_copy(update={"review": found.case in cases}))


def released(final):
    with (final / "released.csv").open() as stream:
        return {row["case"]: row for row in csv.DictReader(stream)}


def outcomes(cli, out, *options):
    """Release the run into ``final`` beside it, and give each case's outcome."""
    cli("release", out, "-o", out.parent / "final", *options)
    return {case: row["outcome"] for case, row in released(out.parent / "final").items()}


def export(out, decisions, reader="Ann"):
    """Save what the page would export for these decisions, on the masks that it shows now."""
    ids = dict(re.findall(r'data-case="(.*?)" data-mask="(.*?)"', (out / "report.html").read_text()))
    time = datetime.now(UTC).isoformat()
    rows = [f"{case},{decision},{ids[case]},{reader},{time}" for case, decision in decisions.items()]
    return save_list(out, "case,decision,mask_id,reader,time", *rows)


def save_list(out, *lines):
    path = next(path for number in itertools.count() if not (path := out.parent / f"list{number}.csv").exists())
    path.write_text("\n".join(lines))
    return path


def save_again(path, dtype=np.int16):
    """The same voxels in other bytes, as an editor saves them."""
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.asanyarray(image.dataobj).astype(dtype), image.affine), path)


def repack(path):
    """The same file, unpacked and packed again."""
    content = path.read_bytes()
    path.write_bytes(gzip.compress(gzip.decompress(content), mtime=int.from_bytes(content[4:8], "little") + 1))


def volumes_in(folder):
    """The voxels of every whole mask under a folder that is not hidden."""
    found = set()
    for path in folder.rglob("[!.]*.nii.gz"):
        with suppress(Exception):
            found.add(np.asanyarray(nib.load(path).dataobj).astype(np.float32).tobytes())
    return found


def key(voxels):
    return voxels.astype(np.float32).tobytes()
