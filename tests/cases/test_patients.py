"""Promises count patients, and no case is named after one."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from scipy import stats

from monai_unc import UncertaintyError, load
from monai_unc.io.case import case_geometry
from monai_unc.io.labels import Labels
from monai_unc.io.naming import name_cases
from monai_unc.io.patients import find_patients
from monai_unc.models.medsam.boxes import ListedBoxes
from monai_unc.records.results import CaseRecord
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.search import find_cases, search_folder
from monai_unc.runs.sharing import for_sharing
from tests.cohorts import RECIPE
from tests.dicom_series import PRIVATE_WORDS, ball_frames, write_series
from tests.support import record, save, table


@pytest.fixture(scope="module")
def named(cohort):
    """Makes finished cases of different scans under any names."""
    run, (first, *_) = RunFolder(cohort / "out").finished()
    blank = {"status": "empty", "scan_sha256": None}
    return lambda names: [
        (run, first.model_copy(update=blank | {"case": name, "input_sha256": f"h{number}"}))
        for number, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    "forms",
    [
        *("lyon_p#_ED lyon_p#_ES", "sub-#_ses-01_T1w sub-#_ses-02_T1w", "x#_t0 x#_t1", "#_pre #_post", "pre_# post_#"),
        *("case#_z034 case#_z035", "a#_20240101 a#_2024-06-01", "20240101_a# 20240601_a#", "knee#L knee#R", "L_# R_#"),
        *("BraTS-GLI-#-000 BraTS-GLI-#-001", "OAS1_#_MR1 OAS1_#_MR2", "c# c#_followup", "scan1_p# scan2_p#", "n# n#"),
    ],
)
def test_names_that_suggest_several_scans_are_refused_with_a_pattern_that_works_as_typed(named, forms):
    cases = named([form.replace("#", f"{number:03}") for number in range(6) for form in forms.split()] + ["phantom"])
    with pytest.raises(UncertaintyError, match="several scans of one patient") as refusal:
        find_patients(cases, None)
    (pattern,) = shlex.split(re.search(r"--patients (.+), which finds 7 ", str(refusal.value))[1])
    assert find_patients(cases, pattern).numbers == [*np.arange(6).repeat(2), 6]
    assert find_patients(cases, "each").count == 13


@pytest.mark.parametrize(
    "forms",
    [
        *("case#", "hippocampus_#", "siteA_# siteB_#", "site1_# site2_# site3_# site4_#", "ISIC_0000#", "slice_#"),
        *("BraTS2021_# BraTS20_#", "TCGA-02-# TCGA-06-# TCGA-08-# TCGA-12-#", "train_# test_#", "case_12ab#f"),
    ],
)
def test_other_names_are_each_one_patient(named, forms):
    names = [form.replace("#", f"{number:03}") for number in range(6) for form in forms.split()]
    patients = find_patients(named(names), None)
    assert (patients.count, patients.sentence()[:34]) == (len(names), "Each scan was taken as one patient")


@pytest.mark.parametrize("heading", ["patient", "Patient ID", "PatientID", "subject_id", "Pat.-Nr.", "MRN"])
def test_a_lists_column_names_the_patients_however_a_spreadsheet_spells_them(tmp_path, heading):
    cells = ["007", "7", "7.0", "AB-1", " ab 1", "8", "", "n/a"]
    rows = [f"{number}.nii,{cell}" for number, cell in enumerate(cells)]
    (tmp_path / "list.csv").write_text("\n".join([f"image,{heading}", *rows]))
    found = [case.patient for case in find_cases(tmp_path / "list.csv")]
    assert [patient and found.index(patient) for patient in found] == [0, 0, 0, 3, 3, 5, None, None]


def test_ten_patients_with_two_scans_each_are_ten(cli, cohort, tmp_path, few_resamples):
    scans, labels, out = sorted((cohort / "images").iterdir()), ["--labels", cohort / "labels"], tmp_path / "out"
    rows = [f"{path},Kowalski{number // 2}" for number, path in enumerate(scans)]
    (tmp_path / "list.csv").write_text("\n".join(["image,Patient ID", *rows]))
    cli("run", cohort / "model", tmp_path / "list.csv", "-o", out, *RECIPE)
    calibrate = ["calibrate", out, *labels, "-o", tmp_path / "policy.json", "--overwrite"]
    assert "19 calibration patients, and the 20 scans are of 10" in cli(*calibrate, code=2)
    assert "rests on 20 labelled patients" in cli(*calibrate, "--patients", "each")
    assert "10 cases calibrate fiu_od" in cli(*calibrate, "--scores", "fiu_od", "--false-alarm", 0.1)
    assert "nothing bounds the misses" in cli(*calibrate, "--false-alarm", 0.1)
    assert "rests on 10 labelled patients" in cli(*calibrate, "--false-alarm", 0.1, "--miss-rate", 0.1)
    assert "10 patients" in cli("evaluate", out, *labels, "--policy", tmp_path / "policy.json")
    passing = json.loads((out / "evaluation.json").read_text())["tables"]["flag"]["scans that pass with a bad mask"]
    assert passing["value"]["high"] == pytest.approx(stats.binomtest(0, 10).proportion_ci().high)
    shared = [tmp_path / "policy.json", out / "report.html", out / "scores.csv", out / "evaluation.json"]
    text = "".join(path.read_text() for path in shared)
    assert "Kowalski" not in text and record(out, "case000")["patient_sha256"][:8] not in text


def test_a_repacked_copy_in_another_run_counts_once_also_without_a_hash_of_its_voxels(cli, cohort, tmp_path):
    copy = shutil.copytree(cohort / "out", tmp_path / "copy")
    for name in table(copy):
        older = record(copy, name) | {"input_sha256": name, "scan_sha256": None}
        (copy / name / f"{name}.json").write_text(json.dumps(older))
    printed = cli("calibrate", cohort / "out", copy, "--labels", cohort / "labels", "-o", tmp_path)
    assert "rests on 20 labelled" in printed and "Each scan was taken as one patient" in printed


def test_dicom_headers_name_the_patients_also_of_an_older_run(cli, cohort, tmp_path):
    anonymous = {"PatientID": "ANONYMOUS", "PatientName": "Anonymized", "PatientBirthDate": ""}
    people = [{}, {"PatientName": "Married^Zoe"}, {"PatientID": ""}, {"PatientID": None}, {"PatientID": "B7"}]
    people += [anonymous, anonymous | {"study": "s"}, anonymous | {"study": "s"}]
    for number, tags in enumerate(people):
        write_series(tmp_path / "scans" / f"s{number}", ball_frames(number), **tags)
    cli("run", cohort / "model", tmp_path / "scans", "-o", tmp_path / "out", *RECIPE)
    run, records = RunFolder(tmp_path / "out").finished()
    older = [each.model_copy(update={"patient_sha256": None}) for each in records]
    for listed in (records, older):
        assert find_patients([(run, each) for each in listed], None).numbers == [0, 0, 1, 1, 2, 3, 4, 4]
    shutil.rmtree(tmp_path / "scans")
    assert find_patients([(run, each) for each in records[:5]], None).numbers == [0, 0, 1, 1, 2]
    run = run.model_copy(update={"columns": {"s0": {"Subject": "x"}, "s4": {"Subject": "X"}}})
    assert find_patients([(run, each) for each in older[:5]], None).numbers == [0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    "folder",
    [
        *("Müller_Zoë", "MUELLER", "zoe", "ZoeM", "zmuller2", "MULLER^ZOE", "MRN4471993", "id_004471993"),
        *("19540317", "17.03.1954", "b3-17-54", "17Mar1954", "1954_03_17_t2"),
    ],
)
def test_a_folder_that_names_the_patient_in_any_spelling_names_no_case(tmp_path, folder):
    write_series(tmp_path / folder, ball_frames()[:2])
    write_series(tmp_path / "zoetrope_1954", ball_frames()[:2])
    names = sorted(case.name for case in find_cases(tmp_path))
    assert re.fullmatch(r"case_[\da-f]{8}", names[0]) and names[1] == "zoetrope_1954"


def test_no_way_to_a_case_names_it_after_its_patient_and_its_labels_are_still_found(cohort, tmp_path):
    pacs, roe = tmp_path / "PACS", {"PatientName": "Li^Wu", "PatientID": "P77", "PatientBirthDate": "19600101"}
    write_series(pacs / "Mueller_Zoe_19540317" / "study1" / "t2")
    write_series(pacs / "LiWu" / "study1" / "t2", **roe)
    own = write_series(pacs / "wuli", **roe)[0]
    (tmp_path / "list.csv").write_text("image,case\nPACS/wuli,\nPACS/LiWu/study1/t2,Wu Li\nPACS/LiWu,P77")
    cases = find_cases(pacs)
    names = [case.name for case in (*cases, *name_cases(search_folder(pacs, is_inbox=True)[0]))]
    names += [case.name for case in find_cases(tmp_path / "list.csv")]
    names += [find_cases(own)[0].name, load(cohort / "model", samples=2)(own.parent).case.name]
    assert {re.sub(r"_[\da-f]{8}$", "", name) for name in names} == {"study1_t2", "case", "P77"}
    files = [tmp_path / "labels" / name for name in ("LiWu/study1/t2.nii", "wuli_seg.nii")]
    for path in files:
        save(path, np.zeros((2, 2, 2), np.uint8))
    assert [Labels(tmp_path / "labels").find(case) for case in cases] == [files[0], None, files[1]]
    assert ListedBoxes("boxes", [("row", {"case": "WuLi", "x0": 1, "y0": 1, "x1": 5, "y1": 5})]).unused(cases) == []


def test_a_resumed_case_keeps_the_name_of_its_patient(cli, cohort, tmp_path, monkeypatch):
    write_series(tmp_path / "scans" / "Zoe")
    command = ["run", cohort / "model", tmp_path / "scans", "-o", tmp_path / "out", *RECIPE]
    with monkeypatch.context() as as_before:
        as_before.setattr("monai_unc.io.naming.people_in", lambda _: set())
        cli(*command)
    write_series(tmp_path / "scans" / "Zoe again", ball_frames(1))
    cli(*command, "--resume")
    assert sorted(name[:5] for name in table(tmp_path / "out")) == ["Zoe", "case_"]


def test_no_folder_of_masks_and_no_file_that_names_the_patient_is_in_a_page_or_table(
    cli, cohort, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("Müller Zoë", "MRN4471993", "other"):
        write_series(tmp_path / "scans" / name, ball_frames(len(name)))
    masks, grid = tmp_path / "Vendor Doe, J. (ltd)", case_geometry(find_cases("scans")[0])
    save(masks / "MRN4471993.nii.gz", np.ones(grid.shape, np.uint8), grid.affine)
    (masks / "Müller Zoë.nii.gz").write_text("damaged")
    cli("run", cohort / "model", "scans", "-o", "out", "--masks", masks.name, *RECIPE, code=1)
    assert sorted(row["status"] for row in table(tmp_path / "out").values()) == ["failed", "failed", "ok"]
    text = (tmp_path / "out" / "scores.csv").read_text() + (tmp_path / "out" / "report.html").read_text()
    assert not [word for word in (*PRIVATE_WORDS, "Vendor", "Doe,", "(ltd)") if word in text]

    run, records = (folder := RunFolder(tmp_path / "out")).finished()
    reasons = ["There is no mask for it in Vendor Doe; name each mask."]
    stored = CaseRecord.from_stored(records[0].model_dump(mode="json") | {"reasons": reasons})
    assert for_sharing(folder, run, stored).reasons == ["There is no mask for it in its folder; name each mask."]
