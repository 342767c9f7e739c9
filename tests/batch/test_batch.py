import errno
import gzip
import hashlib
import importlib.metadata
import itertools
import json
import os
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_unc.files import BUNDLES
from monai_unc.runs.folder import RunFolder
from tests.models.hosts import QUICK, host
from tests.scans.forms import cut, damaged
from tests.support import (
    SHARED,
    Threshold,
    assert_overlays,
    needs_shared,
    oblique_affine,
    record,
    save,
    smooth_noise,
    table,
    volume,
)


def stamps(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("*/*.json")}


def test_a_failure_stays_with_its_case_and_resuming_retries_it(run, scans):
    out, good = scans / "out", (scans / "b.nii.gz").read_bytes()
    damaged(scans / "b.nii.gz", cut)
    save(scans / "d.nii.gz", smooth_noise((12, 10, 8)) - 9)
    assert "1 of 4 cases failed" in run(code=1)
    rows = table(out)
    assert [(row["status"], row["review"]) for row in rows.values()] == [
        ("ok", "true"),  # the built-in estimate doubts a mask of noise
        ("failed", "true"),
        ("ok", "true"),
        ("empty", "true"),
    ]
    assert rows["b"]["fiu_od"] == rows["d"]["fiu_od"] == ""
    assert record(out, "b")["reasons"] == [f"{scans / 'b.nii.gz'}: the file is truncated."]
    assert [path.name for path in (out / "b").glob("[!.]*")] == ["b.json"]

    before = stamps(out)
    (scans / "b.nii.gz").write_bytes(good)
    save(scans / "c.nii.gz", smooth_noise((12, 10, 8), 9))
    run("--resume")
    assert {name for name, stamp in stamps(out).items() if stamp != before[name]} == {"b", "c"}
    assert len(table(out)) == 4

    damaged(scans / "a.nii.gz", cut)
    run("--resume", code=1)
    assert [path.name for path in (out / "a").glob("[!.]*")] == ["a.json"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda _: torch.empty(2**60), "ran out of memory"), (lambda logits: logits * np.nan, "not finite")],
)
def test_trouble_in_the_network_fails_that_case_alone(run, scans, monkeypatch, fault, cause):
    save(scans / "b.nii.gz", smooth_noise((5, 5, 5)))
    monkeypatch.setattr(Threshold, "forward", lambda self, x: fault(self.conv(x)) if x.shape[-1] == 5 else self.conv(x))
    run(code=1)
    assert [row["status"] for row in table(scans / "out").values()] == ["ok", "failed", "ok"]
    assert cause in record(scans / "out", "b")["reasons"][0]


def test_a_scan_that_resampling_would_blow_up_is_refused(run, scans):
    save(scans / "b.nii.gz", smooth_noise((12, 10, 8)), np.diag([1e3, 1e3, 1e3, 1]))
    assert "at the model's spacing the scan has 12000 x 10000 x 8000 voxels" in run(code=1)


def test_a_full_disk_stops_the_batch_and_leaves_no_half_case(run, scans, monkeypatch):
    def fsync(_):
        if any((scans / "out" / "b").glob("*b_error_probability.nii.gz")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert run(code=2).endswith(": No space left on device.\n")
    assert sorted(path.name for path in (scans / "out").glob("[!.]*")) == ["a", "run.json"]


def test_results_are_never_silently_replaced_or_mixed(run, scans, tmp_path):
    out = scans / "out"
    run()
    before = stamps(out)
    assert "already holds results" in run(code=2)
    assert "rate was 0.08 and is 0.2" in run("--resume", "--rate", 0.2, code=2)
    with RunFolder(out).locked():
        assert "Another run is writing" in run("--resume", code=2)
    other = save(tmp_path / "elsewhere" / "a.nii.gz", smooth_noise((12, 10, 8), 7))
    assert "holds case a from another scan" in run("--resume", source=other, code=2)
    torch.save(Threshold(level=0.4).state_dict(), tmp_path / "host" / "model.pt")
    assert "the weights changed" in run("--resume", code=2)
    assert stamps(out) == before

    (out / "b" / "notes.txt").write_text("mine")
    run("--overwrite", source=other)
    assert list(table(out)) == ["a"]
    assert [path.name for path in (out / "b").iterdir()] == ["notes.txt"]


def test_other_peoples_files_and_unwritable_folders_stop_the_run(run, scans):
    (scans / "out").write_text("a file")
    assert "Cannot write to" in run(code=2)
    (scans / "out").unlink()
    save(scans / "out" / "a" / "a_seg.nii.gz", np.zeros((2, 2, 2), np.uint8))
    assert "belongs to no run of ours" in run("--overwrite", code=2)


def test_records_hold_their_provenance(run, scans):
    run()
    stored, case = json.loads((scans / "out" / "run.json").read_text()), record(scans / "out", "a")
    assert case["provenance"] == {key: stored[key] for key in case["provenance"]}
    assert {"recipe", "model", "versions", "device", "cpu_kernels"} <= set(case["provenance"])
    assert case["input_sha256"] == hashlib.sha256((scans / "a.nii.gz").read_bytes()).hexdigest()
    assert (stored["versions"]["torch"], stored["recipe"]["samples"]) == (importlib.metadata.version("torch"), 2)
    assert stored["seconds"] >= case["seconds"] > 0


def test_names_and_paths_stay_text(cli, tmp_path, scans, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "@cases#1.csv").write_text(
        "case,image\n=1+1,scans/a.nii.gz\n../../up,scans/b.nii.gz\n[red]x,scans/c.nii.gz\n"
    )
    for out in ("$out", "%out", "1e3"):
        assert "[red]x" in cli("run", host(tmp_path / f"{out}model").name, "@cases#1.csv", "-o", out, *QUICK)
        assert list(table(tmp_path / out)) == ["'=1+1", "[red]x", "_._.._up"]


def test_all_48_axis_orders_give_the_same_result_in_the_world(cli, tmp_path):
    rng, voxels = np.random.default_rng(0), smooth_noise((12, 10, 8))
    spacing, changes = rng.choice([0.7, 1.0, 1.3, 2.0], 3, replace=False), {}
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        change = np.column_stack([order, signs])
        image = nib.Nifti1Image(voxels, oblique_affine(spacing, rng.uniform(-20, 20, 3))).as_reoriented(change)
        name = "".join(nib.aff2axcodes(image.affine))
        changes[name] = change
        save(tmp_path / "scans" / f"{name}.nii.gz", np.asanyarray(image.dataobj), image.affine)
    assert len(changes) == 48
    bundle = shutil.copytree(BUNDLES / "hippocampus", tmp_path / "bundle")
    config = bundle / "configs" / "inference.json"
    config.write_text(config.read_text().replace("[40, 56, 40]", "[16, 16, 16]"))
    cli("run", bundle, tmp_path / "scans", "-o", tmp_path / "out", "--samples", 2)
    for (name, change), kind in itertools.product(changes.items(), ("seg", "uncertainty", "error_probability")):
        expected = nib.apply_orientation(volume(tmp_path / "out", "RAS", kind), change)
        np.testing.assert_allclose(volume(tmp_path / "out", name, kind), expected, atol=2e-3, err_msg=name)
        assert_overlays(tmp_path / "out" / name / f"{name}_{kind}.nii.gz", tmp_path / "scans" / f"{name}.nii.gz")
    assert volume(tmp_path / "out", "RAS", "uncertainty").max() > 0.02


@needs_shared
def test_the_46_input_forms_behave_as_expected_in_one_batch(cli, tmp_path):
    forms, out = SHARED / "input_forms", tmp_path / "out"
    expected = json.loads((forms / "expected.json").read_text())["files"]
    (tmp_path / "cases.csv").write_text("\n".join(["image", *(str(forms / name) for name in expected)]))
    cli("run", "hippocampus", tmp_path / "cases.csv", "--no-compile", "-o", out, "--samples", 2, code=1)
    records = {each.source: each for each in RunFolder(out).records()}
    assert len(records) == 46
    for name, wanted in expected.items():
        found = records[str(forms / name)]
        if wanted["expect"] in ("refuse", "either"):
            assert (found.status, found.review) == ("failed", True)
            assert name in found.reasons[0]
            words = set(re.findall(r"\w{4,}", wanted["cause"]))
            assert 2 * sum(word.rstrip("s") in found.reasons[0] for word in words) >= len(words), found.reasons
            continue
        assert found.status == "ok"
        for kind in ("seg", "uncertainty", "error_probability"):
            path = out / found.case / f"{found.case}_{kind}.nii.gz"
            assert_overlays(path, forms / name)
            assert b"FAKEPHI" not in gzip.decompress(path.read_bytes())
            if wanted["expect"] == "same":
                upright = nib.as_closest_canonical(nib.load(path)).get_fdata()
                np.testing.assert_allclose(upright, volume(out, "clean", kind), atol=1e-4, err_msg=name)
        if wanted["expect"] == "same":
            assert found.scores == pytest.approx(record(out, "clean")["scores"], abs=1e-5)
