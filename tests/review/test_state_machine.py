"""Any sequence of what people do to a run: no rejected voxels are released, and no good correction is lost.

`Site` keeps its own account of the masks and the decisions, from the scans and the files that it writes.
"""

import os
import random
from datetime import datetime

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from monai_unc.cli import app
from tests.cohorts import RECIPE, write_cohort
from tests.review.readers import export, key, released, repack, save_again, save_list, volumes_in
from tests.support import save

SEEDS = int(os.environ.get("REVIEW_SEEDS", 3))
CASES = ["case000", "case001", "case002"]


class Site:
    def __init__(self, model, root, seed):
        self.model, self.rng = model, random.Random(seed)
        self.scans, self.out, self.final = write_cohort(root, range(3)), root / "out", root / "final"
        self.first = {case: self.read(self.scans / f"{case}.nii.gz") for case in CASES}
        self.models, self.corrections, self.damaged, self.outdated = {}, {}, set(), set()
        #: The corrections that a command has seen, the lists not yet imported, and what the imported ones say.
        self.seen, self.lists, self.said, self.typed = set(), [], {}, set()
        self.last_good, self.steps = {}, 0
        self.run()

    @staticmethod
    def read(path):
        return np.asanyarray(nib.load(path).dataobj).copy()

    def mask_file(self, case):
        return self.out / case / f"{case}_seg.nii.gz"

    def shown(self, case):
        return self.corrections.get(case, self.models[case])

    def command(self, *words):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.last_good |= {case: self.corrections.get(case) for case in CASES if case not in self.damaged}
        self.seen |= {key(voxels) for voxels in self.last_good.values() if voxels is not None}

    def run(self, *options):
        for case in self.damaged:
            self.corrections.pop(case, None)
            if self.last_good[case] is not None:
                self.corrections[case] = self.last_good[case]
        self.damaged, self.outdated = set(), set()
        self.models = {case: np.uint8(self.read(self.scans / f"{case}.nii.gz") > 0.5) for case in CASES}
        self.command("run", self.model, self.scans, "-o", self.out, *RECIPE, *options)

    def resume(self, _case):
        self.run("--resume")

    def overwrite(self, _case):
        self.run("--overwrite", "--seed", 0)

    def correct(self, case):
        """There are few ways to correct a mask, so the same voxels come back. The first is the model's own."""
        voxels, removed = self.models[case].copy(), self.rng.randrange(3)
        voxels[tuple(np.argwhere(voxels)[:removed].T)] = 0
        save(self.mask_file(case), voxels.astype(self.rng.choice([np.uint8, np.int16])))
        self.corrections[case] = voxels
        if not removed:
            del self.corrections[case]
        self.damaged.discard(case)

    def save_again(self, case):
        if case not in self.damaged:
            save_again(self.mask_file(case), self.rng.choice([np.int16, np.float32]))

    def truncate(self, case):
        self.mask_file(case).write_bytes(self.mask_file(case).read_bytes()[: self.rng.choice([0, 40])])
        self.damaged.add(case)

    def repack(self, case):
        repack(self.scans / f"{case}.nii.gz")
        self.outdated.add(case)

    def replace_scan(self, case):
        """A changed mask's file would rightly fail the case, so the reader moves it away first."""
        if case not in self.damaged:
            other = np.roll(self.first[case], 1, axis=0)
            is_first = np.array_equal(self.models[case], self.first[case] > 0.5)
            save(self.scans / f"{case}.nii.gz", other if is_first else self.first[case])
            self.mask_file(case).unlink()
            self.corrections.pop(case, None)
            self.run("--resume")

    def decide_in_the_page(self, case):
        if case not in self.damaged:
            self.command("report", self.out)
            reader, choice = self.rng.choice(["Anna", "Ben"]), self.rng.choice(["accept", "reject", "undecided"])
            path = export(self.out, {case: choice}, reader)
            self.lists.append((path, (case, key(self.shown(case)), reader), (self.steps, choice)))
            self.maybe_import()

    def type_a_decision(self, case):
        if case not in self.damaged:
            self.command("report", self.out)
            reader, choice = f"typist {self.steps}", self.rng.choice(["accept", "reject"])
            time = datetime.now().strftime(self.rng.choice(["", "%Y-%m-%d", "%Y-%m-%d %H:%M"]))
            path = save_list(self.out, "case,decision,reader,time", f"{case},{choice},{reader},{time}")
            os.utime(path, (self.rng.uniform(1e9, 3e9),) * 2)
            self.lists.append((path, (case, key(self.shown(case)), reader), (self.steps, choice)))
            self.typed.add(case)
            self.maybe_import()

    def maybe_import(self):
        if self.rng.random() < 0.6:
            self.import_a_list(None)

    def import_a_list(self, _case):
        if self.lists:
            path, about, decision = self.lists.pop(self.rng.randrange(len(self.lists)))
            self.command("report", self.out, "--decisions", path)
            self.said[about] = max(decision, self.said.get(about, decision))

    def audit(self, _case):
        self.command("report", self.out, "--audit", 1)

    def release(self, _case):
        anyway = ["--include-unchecked"] * self.rng.randrange(2)
        self.command("release", self.out, "-o", self.final, *anyway)
        rejected = {voxels for (_, voxels, _), (_, choice) in self.said.items() if choice == "reject"}
        assert not rejected & volumes_in(self.final)
        for case, row in released(self.final).items():
            shown = key(self.shown(case))
            about = {who: choice for (*mask, who), (_, choice) in self.said.items() if mask == [case, shown]}
            accepting = {who for who, choice in about.items() if choice == "accept"}
            is_usable = case not in self.damaged | self.outdated and "reject" not in about.values()
            if row["file"]:
                assert is_usable and key(self.read(self.final / row["file"])) == shown
                assert set(filter(None, row["reader"].split("; "))) <= accepting
                assert accepting or case in self.corrections or row["bound"] in ("audit", *["unchecked"] * len(anyway))
            elif case not in self.typed:  # only a typed row can be unclear
                assert not (is_usable and (accepting or case in self.corrections)), row


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_rejected_voxels_are_released_and_no_good_correction_is_lost(cohort, tmp_path, seed):
    site = Site(cohort / "model", tmp_path, seed)
    steps = [site.resume, site.overwrite, site.save_again, site.truncate, site.repack, site.replace_scan, site.audit]
    steps += [site.type_a_decision, site.import_a_list, *[site.correct, site.decide_in_the_page, site.release] * 3]
    for site.steps in range(50):
        site.rng.choice(steps)(site.rng.choice(CASES))
        assert site.seen <= volumes_in(site.out)
    site.release(None)
    assert site.seen and site.said
