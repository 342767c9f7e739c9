"""What readers do to a run."""

import csv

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
