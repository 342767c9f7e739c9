from pathlib import Path

import pytest

from monai_unc import UncertaintyError, find_cases


def test_a_datalist_gives_its_cases_in_order_with_their_channels_and_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datalist = [
        {"image": "b/scan.nii.gz", "label": Path("truth.nii.gz"), "fold": 0},
        tmp_path / "a" / "scan.nii.gz",
        {"image": ("t2.nii.gz", "adc.nii.gz"), "label": 1},
        "b/scan.nii.gz",
    ]
    cases = find_cases(datalist)
    assert [(case.name, case.files, case.label) for case in cases] == [
        ("b_scan", (tmp_path / "b" / "scan.nii.gz",), tmp_path / "truth.nii.gz"),
        ("a_scan", (tmp_path / "a" / "scan.nii.gz",), None),
        ("t2", (tmp_path / "t2.nii.gz", tmp_path / "adc.nii.gz"), None),
    ]


@pytest.mark.parametrize(
    ("datalist", "message"),
    [([], "no entries"), (["a.nii", {"img": "b.nii"}], "Entry 2 of the datalist names no image"), ([3], "Entry 1")],
)
def test_a_datalist_without_paths_is_refused(datalist, message):
    with pytest.raises(UncertaintyError, match=message):
        find_cases(datalist)
