"""Series that lack slices, hold stray files, or disagree about their values."""

import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest

from monai_unc import UncertaintyError, find_cases, load
from monai_unc.io.case import read_case
from monai_unc.io.scan import InputRequirements, SeriesExtent
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.quality.judge import series_findings, unexplained_by
from monai_unc.quality.policy import Policy
from monai_unc.records.results import Finding
from tests.cohorts import RECIPE
from tests.dicom_series import ball_frames, rewrite, write_series
from tests.scans.test_dicom import by_dcm2niix, read
from tests.support import SHARED, needs_shared, record, table

PHASE = ["ORIGINAL", "PRIMARY", "P", "ND"]
PICTURE = {"ImageType": ["DERIVED", "SECONDARY", "OTHER"], "InstanceNumber": 0}
SAGITTAL = [0, 1, 0, 0, 0, -1]
NOISE = np.random.default_rng(0).integers(0, 4000, (18, 20))


def write_part(folder, kept, **tags):
    """The slices ``kept`` of the series of twelve, whose ball lies in slices 1 to 9."""
    paths = write_series(folder, **tags)
    for path in set(paths) - set(paths[kept]):
        path.unlink()
    return paths[kept]


def signs(folder):
    return [tuple(sign) for sign in read(folder).extent.shortfalls]


def siemens(protocol):
    return [(0x00291020, "SIEMENS CSA HEADER", "OB", protocol)]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImagesInAcquisition": 12},
        {"Manufacturer": "GE MEDICAL SYSTEMS", "private": [(0x0021104F, "GEMS_RELA_01", "SS", 12)]},
        {"Manufacturer": "Philips", "private": [(0x20011018, "Philips Imaging DD 001", "SL", 12)]},
        {"Manufacturer": "SIEMENS", "private": siemens(b"sKSpace.lImagesPerSlab = 64\nsSliceArray.lSize   = 12")},
        {
            "Manufacturer": "SIEMENS",
            "MRAcquisitionType": "3D",
            "private": siemens(b"sKSpace.lImagesPerSlab\t = \t6\nsSliceArray.lSize\t = \t2"),
        },
    ],
)
def test_a_stated_count_shows_a_series_to_be_short_or_whole(tmp_path, tags):
    paths = [rewrite(path, **tags) for path in write_series(tmp_path)]
    assert (signs(tmp_path), read(tmp_path).extent.open_ends) == ([], [])
    paths[-1].unlink()
    assert signs(tmp_path) == [("slices", 11, 12)]


@pytest.mark.parametrize(
    ("kept", "numbers", "tags", "expected"),
    [
        (slice(9, None), range(10, 13), {}, [("first_number", 10, None)]),
        (slice(1, None), range(2, 13), {}, [("first_number", 2, None)]),
        (slice(0, None, 2), range(1, 13, 2), {}, [("number_step", 2, None)]),
        (slice(None), range(12), {}, []),
        (slice(None), range(2, 26, 2), {}, []),
        (slice(None), range(1001, 1013), {}, []),
        (slice(None), [7] * 12, {}, []),
        (slice(None), range(13, 25), {"ImagesInAcquisition": 12}, []),
        (slice(None), range(1, 13), {"ImagesInAcquisition": 4}, []),
    ],
)
def test_numbers_show_missing_slices_but_other_ways_of_counting_do_not(tmp_path, kept, numbers, tags, expected):
    for path, number in zip(write_part(tmp_path, kept, **tags), numbers, strict=True):
        rewrite(path, InstanceNumber=number)
    assert signs(tmp_path) == expected


@needs_shared
def test_no_public_series_is_short_by_its_headers():
    names = ["ct_totalseg", "ct_with_seg/ct", "mr_enhanced_philips", "mr_enhanced_siemens", "mr_j2k", "mr_jpeg"]
    names += [f"prostatex_0000/{name}" for name in ("adc", "high_b", "t2_tra")]
    assert [name for name in names if signs(SHARED / "dicom" / name)] == []


def test_half_a_series_is_flagged_with_and_without_a_policy(cli, cohort, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    write_series(scans / "whole")
    write_part(scans / "paused", slice(6))
    write_part(scans / "late", slice(1, None))
    write_part(scans / "counted", slice(11), ImagesInAcquisition=12)
    write_part(scans / "short_scan", slice(6), ImagesInAcquisition=6)
    reasons = {"paused": "last slice cuts through", "late": "numbered from 2", "counted": "11 slices, where its"}
    cli("run", cohort / "model", scans, "-o", out, *RECIPE)
    assert {name for name in table(out) if record(out, name)["series_findings"]} == set(reasons)
    assert all(
        record(out, name)["review"] and reason in record(out, name)["reasons"][0] for name, reason in reasons.items()
    )
    policy = tmp_path / "policy.json"
    cli("calibrate", cohort / "out", "-o", policy)
    cli("report", out, "--policy", policy)
    for name, reason in reasons.items():
        saved = record(out, name)
        assert saved["review"] and saved["policy_sha256"] and reason in saved["reasons"][0]
        assert reason in (out / "report.html").read_text()
    result = load(cohort / "model", policy=policy)(scans / "late")
    assert result.review and reasons["late"] in result.reasons[0]

    findings = [Finding(**finding) for finding in record(out, "paused")["series_findings"]]
    stored = json.loads(Policy.load(policy).model_dump_json())
    for case in stored["cases"]:
        case["evidence"]["masks"]["classes"][findings[0].class_name]["cut_off"] = 1.0
    assert unexplained_by(Policy.model_validate(stored), findings) == []


def test_the_few_structures_of_a_whole_body_mask_that_reach_its_ends_are_no_sign():
    mask = np.zeros((8, 4, 20), np.uint8)
    mask[0, 0], mask[1, :, 15:] = 1, 2  # an aorta and the base of a lung
    for label in range(3, 8):
        mask[label, :, 5:12] = label

    def cut(part):
        masks = ClassMasks(part, {f"organ {label}": [label] for label in range(1, 8)})
        return {finding.class_name for finding in series_findings(SeriesExtent(2, [], [0, part.shape[2] - 1]), masks)}

    assert cut(mask) == set()
    assert cut(mask[..., :9]) == {f"organ {label}" for label in (1, 3, 4, 5, 6, 7)}


def test_a_small_lesion_that_is_cut_counts_beside_a_large_one_but_a_speck_or_a_tip_does_not():
    mask = np.zeros((20, 20, 10), np.uint8)
    mask[:10, :10, 2:6] = 1

    def is_cut(box):
        with_more = mask.copy()
        with_more[box] = 1
        return bool(series_findings(SeriesExtent(2, [], [0, 9]), ClassMasks(with_more, {"lesion": [1]})))

    assert [is_cut(box) for box in (np.s_[14:17, 14:17, 7:], np.s_[15, 15, 9], np.s_[:2, :2, 6:])] == [
        True,
        False,
        False,
    ]


def test_the_end_of_a_shorter_second_channel_is_an_open_end(tmp_path):
    write_series(tmp_path / "a", study="one", SeriesDescription="t2", ImagesInAcquisition=12)
    write_part(tmp_path / "b", slice(8), study="one", SeriesDescription="adc")
    assert read(tmp_path, ["t2", "adc"]).extent.open_ends == [7]


def with_phase(paths, folder):
    for number, path in enumerate(paths):
        rewrite(path, InstanceNumber=13 + number, ImagesInAcquisition=24)
    return [
        rewrite(path, folder / f"0{number}", pixels=NOISE, ImageType=PHASE, InstanceNumber=1 + number)
        for number, path in enumerate(paths)
    ]


def with_picture_first(paths, folder):
    for number, path in enumerate(paths):
        rewrite(path, InstanceNumber=2 + number)
    return [rewrite(paths[0], folder / "0", ImageOrientationPatient=SAGITTAL, InstanceNumber=1)]


def with_broken_copy(length):
    def add(paths, folder):
        folder.mkdir(exist_ok=True)
        (folder / "0.dcm").write_bytes(paths[3].read_bytes()[:length])
        return [folder / "0.dcm"]

    return add


def one_image(**tags):
    return lambda paths, folder: [rewrite(paths[3], folder / "z", **tags)]


STRAYS = {
    "reference picture": one_image(ImageOrientationPatient=SAGITTAL, **PICTURE),
    "picture that is numbered first": with_picture_first,
    "another size": one_image(pixels=NOISE[:9], InstanceNumber=99),
    "no position": one_image(ImagePositionPatient=None, ImageOrientationPatient=None, **PICTURE),
    "projection": one_image(pixels=NOISE, **PICTURE),
    "distant projection": one_image(pixels=NOISE, ImagePositionPatient=[0, 0, 500], **PICTURE),
    "sent again under a new UID": one_image(),
    "phase": with_phase,
    "copy cut in its pixels": with_broken_copy(-100),
    "copy cut in its header": with_broken_copy(500),
}


@pytest.mark.parametrize("place", ["series", "series_2"])
@pytest.mark.parametrize("kind", STRAYS)
def test_a_stray_file_is_named_and_the_volume_is_read_without_it(tmp_path, kind, place):
    paths = write_series(tmp_path / "series")
    clean = read(tmp_path)
    strays = STRAYS[kind](paths, tmp_path / place)
    cases = find_cases(tmp_path)
    assert [(case.name, set(case.all_files)) for case in cases] == [("series", set(paths))]
    assert {entry.source for entry in cases.left_out} == set(map(str, strays))
    scan = read_case(cases[0], InputRequirements())
    assert np.array_equal(scan.data, clean.data) and scan.geometry.matches(clean.geometry)
    assert scan.extent.shortfalls == []


def test_strays_are_also_named_where_a_list_or_one_file_gives_the_series(tmp_path):
    paths = write_series(tmp_path / "series")
    (stray,) = STRAYS["reference picture"](paths, tmp_path / "series")
    (tmp_path / "cases.csv").write_text("image\nseries\n")
    for source in (tmp_path / "cases.csv", paths[0], stray):
        assert [entry.source for entry in find_cases(source).left_out] == [str(stray)]
        assert read(source).notes == [
            "Left out of the series: DICOM images in another plane or size than their series (1)."
        ]


def test_a_left_out_image_never_hides_a_lost_slice(tmp_path):
    rewrite(write_series(tmp_path / "last")[-1], PixelSpacing=[2, 2])
    assert signs(tmp_path / "last") == [("left_out", 1, None)]
    rewrite(write_series(tmp_path / "middle")[5], PixelSpacing=[2, 2])
    with pytest.raises(UncertaintyError, match=r"a slice is missing.*another plane or size"):
        read(tmp_path / "middle")
    paths = write_series(tmp_path / "phase")
    with_phase(paths, tmp_path / "phase")
    paths[-1].unlink()
    assert ("left_out", 1, None) in signs(tmp_path / "phase")
    rewrite(write_series(tmp_path / "rival")[5], tmp_path / "rival" / "z", pixels=NOISE)
    with pytest.raises(UncertaintyError, match="different images at the position of slice 6"):
        read(tmp_path / "rival")


def test_a_damaged_file_beside_a_series_that_is_stated_whole_is_only_left_out(tmp_path):
    write_series(tmp_path, ImagesInAcquisition=12)
    (tmp_path / "empty.dcm").touch()
    assert read(tmp_path).geometry.shape == (20, 18, 12)


def test_only_the_magnitude_frames_of_an_enhanced_file_are_read_and_referred_to(cohort, tmp_path):
    def item(**tags):
        dataset = pydicom.Dataset()
        dataset.update(tags)
        return [dataset]

    paths = write_series(tmp_path / "classic")
    groups = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=pydicom.dcmread(path).ImagePositionPatient),
            MRImageFrameTypeSequence=item(ComplexImageComponent=component),
        )[0]
        for path in paths
        for component in ("PHASE", "MAGNITUDE")
    ]
    pixels = np.stack([np.broadcast_to(NOISE, (12, 18, 20)), ball_frames()], axis=1).reshape(24, 18, 20)
    tags = {"SOPClassUID": pydicom.uid.EnhancedMRImageStorage, "ComplexImageComponent": "MIXED"}
    rewrite(paths[0], tmp_path / "enhanced" / "1", pixels=pixels, PerFrameFunctionalGroupsSequence=groups, **tags)
    scan = read(tmp_path / "enhanced")
    assert np.array_equal(scan.data, read(tmp_path / "classic").data) and "12 other frames" in scan.notes[0]
    saved = load(cohort / "model", samples=2)(tmp_path / "enhanced").save(tmp_path / "out", export="dicom")
    frames = pydicom.dcmread(saved / "dicom" / "seg.dcm").PerFrameFunctionalGroupsSequence
    sources = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    assert {source.ReferencedFrameNumber % 2 for source in sources} == {0}


@pytest.mark.parametrize("other", ["study/2", "study", "study/1/more"])
def test_one_file_stands_for_a_series_that_is_spread_over_folders(tmp_path, other):
    paths = write_series(tmp_path / "study" / "1", study="one")
    write_series(tmp_path / "study" / "3", study="one")
    whole = read(paths[0])
    (tmp_path / other).mkdir(exist_ok=True)
    moved = [path.rename(tmp_path / other / path.name) for path in paths[7:]]
    shutil.copy(paths[6], tmp_path / other)
    for path in (paths[0], moved[0]):
        assert np.array_equal(read(path).data, whole.data)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"RescaleSlope": None, "RescaleIntercept": None}, "slice 4 lacks the rescale slope"),
        ({"RescaleIntercept": ""}, "slice 4 lacks the rescale intercept"),
        ({"RescaleIntercept": 0}, "changes after slice 3, and the values jump"),
        ({"RescaleSlope": 0.002}, "changes after slice 3, and the values jump"),
        ({"RescaleType": "US"}, "different units"),
        ({"PhotometricInterpretation": "MONOCHROME1"}, "some are inverted"),
    ],
)
def test_a_slice_on_another_scale_fails_its_series(tmp_path, change, cause):
    rewrite(write_series(tmp_path, Modality="CT", RescaleType="HU")[3], **change)
    with pytest.raises(UncertaintyError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("changed", [[3], range(12)], ids=["one", "all"])
def test_slices_that_are_stored_with_slopes_of_their_own_give_the_same_values(tmp_path, changed):
    paths = write_series(tmp_path)
    before = read(tmp_path).data
    for number in changed:
        factor = number + 2
        stored = (ball_frames()[number] + 1000) * factor
        rewrite(paths[number], pixels=stored, RescaleSlope=f"{0.001 / factor:.9g}", RescaleIntercept=-2)
    np.testing.assert_allclose(read(tmp_path).data, before, atol=1e-5)


@pytest.mark.parametrize("maker", ["Philips Medical Systems", "SIEMENS"])
@pytest.mark.parametrize(
    ("slope", "intercept", "scale"), [(None, None, 0), (1, 0, 0), (2, -5, 0), (None, None, 0.25), (2, -5, 0.25)]
)
def test_a_real_world_mapping_gives_what_dcm2niix_gives(tmp_path, maker, slope, intercept, scale):
    mapping = pydicom.Dataset()
    mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = 3.5, -7.0
    tags = {"RescaleSlope": slope, "RescaleIntercept": intercept, "RealWorldValueMappingSequence": [mapping]}
    for path in write_series(tmp_path / "s", ball_frames()[:3], Manufacturer=maker, **tags):
        rewrite(path, private=[(0x2005100E, "Philips MR Imaging DD 001", "FL", scale)] if scale else [])
    theirs = nib.load(by_dcm2niix(tmp_path / "s", tmp_path)).get_fdata()
    np.testing.assert_allclose(read(tmp_path / "s").data[0], theirs, rtol=1e-6)
