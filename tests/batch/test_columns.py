"""Nothing about a patient leaves a list unless the user asks."""

import shutil

import pytest

from tests.processes import bundle_run
from tests.support import ROOT, table

LIST = """Name,ID,case_id,Birth date,Scanner site,image
Zoe Miller,MRN4471993,F77120,17.03.1954,Northgate,scans/a.nii.gz
Zoe Miller,MRN4471993,F77120,17.03.1954,Southgate,scans/b.nii.gz
Ian Novak,MRN5580021,F90455,02.11.1961,Northgate,scans/c.nii.gz
"""
PRIVATE = ("Miller", "MRN4471993", "F77120", "17.03.1954")


@pytest.fixture
def listing(tmp_path):
    (tmp_path / "list.csv").write_text(LIST)
    return tmp_path / "list.csv"


def found_in(out, *words):
    text = b"".join(bytes(path) + path.read_bytes() for path in out.rglob("*") if path.is_file())
    return [word for word in words if word.encode() in text]


def test_no_column_names_a_case_or_is_carried_unasked(run, listing, out):
    printed = run(source=listing)
    assert list(table(out)) == ["a", "b", "c"]
    assert not found_in(out, *PRIVATE, "Northgate")
    assert not any(word in printed for word in PRIVATE)


def test_the_columns_that_are_asked_for_are_carried_until_they_leave_the_list(run, listing, out):
    assert "its other columns are Name, ID" in run("--columns", "scanner", source=listing, code=2)
    run("--columns", "scanner_site, name", source=listing)
    assert found_in(out, *PRIVATE) == ["Miller"]
    listing.write_text("\n".join(line.partition(",")[2] for line in LIST.splitlines()))
    run("--resume", source=listing)
    assert not found_in(out, *PRIVATE)
    assert [row["Scanner site"] for row in table(out).values()] == ["Northgate", "Southgate", "Northgate"]
    assert "Northgate" in (out / "report.html").read_text()
    run("--resume", "--columns", "", source=listing)
    assert not found_in(out, "Northgate")


def test_a_bundle_takes_the_columns_too(listing, scans, tmp_path):
    config = ROOT / "bundles" / "hippocampus" / "configs" / "inference.json"
    settings = {"dataset_dir": listing, "output_dir": tmp_path / "out", "samples": 2, "columns": "ID,scanner_site"}
    listing.write_text("\n".join(LIST.splitlines()[:2]))
    assert bundle_run(config, **settings).returncode == 0
    assert found_in(tmp_path / "out", *PRIVATE, "Northgate") == ["MRN4471993", "Northgate"]


def test_the_columns_that_0_3_0_stored_unasked_are_shown_only_on_request(cli, tmp_path):
    out = shutil.copytree(ROOT / "tests" / "stored" / "v0.3.0" / "bundle" / "run", tmp_path / "out")
    cli("report", out)
    assert "site" not in table(out)["scan9"]
    assert "north" not in (out / "report.html").read_text()
    cli("report", out, "--columns", "site")
    cli("report", out)
    assert table(out)["scan9"]["site"] == "north"
