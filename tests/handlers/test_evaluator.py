"""MONAI's handlers and metrics in our evaluator. Only public names are used."""

import csv

import nibabel as nib
import numpy as np
import pytest
from ignite.engine import Events
from monai.handlers import MeanDice, MetricsSaver, StatsHandler, from_engine
from monai.transforms import AsDiscreted

from monai_unc import UncertaintyError, UncertaintyEvaluator, find_cases, load
from monai_unc.handlers import CaseSaver, ScoreTableSaver
from tests.cohorts import write_cohort
from tests.support import dice, record, table, volume


def evaluator_for(cohort, cases, *handlers, **settings):
    return UncertaintyEvaluator(
        device="cpu",
        cases=cases,
        segmenter=load(cohort / "model", sites="conv").segmenter,
        recipe={"samples": 2, "tta": "none"},
        val_handlers=handlers,
        **settings,
    )


def test_each_iteration_holds_a_cases_image_mask_maps_and_scores(cohort, tmp_path):
    scans, out, seen = write_cohort(tmp_path, range(2)), tmp_path / "out", []
    evaluator = evaluator_for(cohort, find_cases(scans), CaseSaver(output_dir=out, maps="mean"), ScoreTableSaver())
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: seen.extend(engine.state.output))
    evaluator.run()
    assert [case["case"] for case in seen] == list(table(out)) and evaluator.state.output == seen[-1:]
    for case in seen:
        name = case["case"]
        assert np.array_equal(case["image"][0], nib.load(scans / f"{name}.nii.gz").dataobj)
        assert np.array_equal(case["pred"][0], volume(out, name, "seg")) and case["mean"].shape == (2, 20, 20, 16)
        assert np.array_equal(case["uncertainty"][0], volume(out, name, "uncertainty"))
        assert case["scores"] == record(out, name)["scores"]


@pytest.mark.parametrize("as_datalist", [True, False])
def test_a_metric_covers_every_case_with_a_mask_also_after_resuming(cohort, tmp_path, as_datalist):
    scans, out = sorted(write_cohort(tmp_path, range(3)).iterdir()), tmp_path / "out"
    scans[1].write_bytes(b"broken")
    datalist = [{"image": str(scan), "label": str(tmp_path / "labels" / scan.name)} for scan in scans]
    for cases in (datalist[:1], datalist):
        names = from_engine("image_meta_dict")
        saver = MetricsSaver(tmp_path / "metrics", metric_details="dice", batch_transform=names)
        stats = StatsHandler(name="stats", output_transform=lambda output: {"fiu_od": output[0]["scores"]["fiu_od"]})
        evaluator = evaluator_for(
            cohort,
            cases if as_datalist else [case["image"] for case in cases],
            *(CaseSaver(), saver, stats),
            output_dir=out,
            resume=True,
            labels=None if as_datalist else tmp_path / "labels",
            postprocessing=AsDiscreted(["pred", "label"], to_onehot=2),
            key_val_metric={
                "dice": MeanDice(include_background=False, output_transform=from_engine(["pred", "label"]))
            },
        )
        if len(cases) == 1:
            evaluator.run()
    with pytest.raises(UncertaintyError, match="1 of 3 cases failed"):
        evaluator.run()
    labels = {name: nib.load(tmp_path / "labels" / f"{name}.nii.gz").get_fdata() for name in ("case000", "case002")}
    expected = [dice(volume(out, name, "seg") > 0, true > 0) for name, true in labels.items()]
    assert evaluator.state.metrics["dice"] == pytest.approx(np.mean(expected))
    with (tmp_path / "metrics" / "dice_raw.csv").open() as stream:
        rows = {row["filename"]: float(row["mean"]) for row in csv.DictReader(stream)}
    assert rows == pytest.approx(dict(zip(map(str, scans[::2]), expected, strict=True)), abs=1e-4)
