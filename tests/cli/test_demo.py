import csv

import pytest

from monai_unc.files import DEMO_SCANS
from tests.support import record

pytestmark = pytest.mark.pictures


def test_the_demo_ranks_its_scans_and_replaces_only_its_own_results(cli, tmp_path):
    cli("run", "hippocampus", DEMO_SCANS / "cerebellum.nii.gz", "-o", tmp_path, "--samples", 2)
    printed = cli("demo", "-o", tmp_path)
    with (tmp_path / "scores.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    scores = {row["case"]: float(row["fiu_od"]) for row in rows}
    assert {row["case"] for row in rows if row["review"] == "true"} == {"cerebellum", "left_degraded"}
    assert max(scores["left_hippocampus"], scores["right_hippocampus"]) < scores["left_degraded"] < scores["cerebellum"]
    assert f"{scores['cerebellum']:.3f}" in printed
    assert str(tmp_path) in printed
    assert "cerebellum: REVIEW" in printed
    assert "2 of 4 cases need review." in printed
    assert all("is usual" in row["reasons"] for row in rows if row["review"] == "true")
    assert 2 < sum(each["volume_ml"] for each in record(tmp_path, "left_hippocampus")["classes"].values()) < 6

    (tmp_path / "cerebellum").rename(tmp_path / "patient")
    stored = tmp_path / "patient" / "cerebellum.json"
    stored.with_name("patient.json").write_text(stored.read_text().replace('"cerebellum"', '"patient"'))
    assert "not the demo's" in cli("demo", "-o", tmp_path, code=2)
