import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path

from monai_unc.io.scan import LPS_TO_RAS, Geometry, Scan
from monai_unc.records.results import RegionRecord
from monai_unc.review.page import images
from monai_unc.review.page.greys import choose_window, greys_for
from monai_unc.review.page.groups import groupings
from monai_unc.review.page.images import decode, fitted, outlines
from monai_unc.review.page.slices import FIRST_SLICES, cut_slices, slices_that_matter
from monai_unc.runs.sharing import without_folders
from tests.support import oblique_affine

pytestmark = pytest.mark.pictures

SHAPE, SPACING = (20, 30, 10), (1.0, 0.5, 3.0)


def views(voxels, affine, mask=None, uncertainty=None, is_picture=False, **keywords):
    geometry = Geometry.from_affine(voxels.shape, affine, is_picture=is_picture)
    voxels = voxels.reshape(geometry.shape).astype(np.float32)
    mask = (voxels > 0).astype(np.uint8) if mask is None else mask
    uncertainty = 0.4 * (voxels > 0) if uncertainty is None else uncertainty
    return cut_slices(
        geometry, Scan(voxels[None], geometry), mask, [[1]], {"uncertainty": np.float32(uncertainty)}, **keywords
    )


def filled(loops, width, height):
    """The voxels whose centres the loops enclose an odd number of times."""
    centres = 2 * np.indices((width, height)).T.reshape(-1, 2) + 1
    inside = [Path(np.reshape(loop, (-1, 2)).cumsum(axis=0)).contains_points(centres) for loop in loops]
    return (np.sum([np.zeros(len(centres)), *inside], axis=0) % 2 == 1).reshape(height, width)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_axis_order_shows_the_patients_right_front_and_top_where_the_letters_say(order):
    marker = np.zeros(SHAPE)
    marker[16:19, 24:28, 8] = 1  # to the right, in front and on top
    for signs in itertools.product((1, -1), repeat=3):
        image = nib.Nifti1Image(marker, oblique_affine(SPACING)).as_reoriented(np.array([order, signs]).T)
        voxels = np.argwhere(image.get_fdata())
        box = np.c_[voxels.min(axis=0), voxels.max(axis=0) + 1].tolist()
        sizes = {"voxels": 1, "volume_ml": None, "centre_mm": None}
        region = RegionRecord(kind="border", class_name="a", centre_voxel=voxels[0].tolist(), box=box, **sizes)
        planes = views(image.get_fdata(), image.affine, regions=[region]).planes
        assert [each.regions[0].box for each in planes] == [each.box for each in planes]
        assert [(each.name, each.letters) for each in planes] == [
            ("Axial", "RLAP"),
            ("Coronal", "RLSI"),
            ("Sagittal", "APSI"),
        ]
        assert [each.box for each in planes] == [(1, 2, 4, 6), (1, 1, 4, 2), (2, 1, 6, 2)]
        np.testing.assert_allclose([each.spacing for each in planes], [(1, 0.5), (1, 3), (0.5, 3)], rtol=1e-5)
        assert planes[0].slices[0].number == (9 if signs[2] == 1 else 2)
        for plane in planes:
            shown, (left, top, right, bottom) = plane.slices[0], plane.box
            expected = np.zeros(plane.size[::-1], bool)
            expected[top:bottom, left:right] = True
            assert np.array_equal(np.asarray(decode(shown.layers.scan).convert("L")) > 100, expected)
            assert np.array_equal(np.asarray(decode(shown.layers.uncertainty))[..., 3] > 0, expected)
            assert np.array_equal(filled(shown.outlines[0], *plane.size), expected)


@given(arrays(bool, (7, 9)))
def test_outlines_enclose_exactly_the_mask(mask):
    assert np.array_equal(filled(outlines(mask), 9, 7), mask)


def test_a_large_picture_is_upright_without_letters_and_keeps_one_doubtful_pixel():
    pixels, uncertainty = np.zeros((2100, 1500)), np.zeros((2100, 1500, 1))
    pixels[:300, :100], uncertainty[2000, 1400] = 255, 0.5
    (plane,) = views(pixels, LPS_TO_RAS, uncertainty=uncertainty, is_picture=True).planes
    assert (plane.letters, plane.size, plane.box) == ("", (2100, 1500), (0, 0, 300, 100))
    shown = np.asarray(decode(plane.slices[0].layers.uncertainty))
    assert max(shown.shape) == 512
    row, column = np.argwhere((shown == images.scale()[-1]).all(axis=-1))[0]
    assert (column / shown.shape[1], row / shown.shape[0]) == pytest.approx((2000 / 2100, 1400 / 1500), abs=0.01)


def test_overlapping_channels_each_get_their_outline():
    mask = np.zeros((2, *SHAPE), np.uint8)
    mask[0, 2:12, 2:12], mask[1, 4:8, 4:8] = 1, 1
    shown = views(mask[0], np.eye(4), mask).planes[0]
    assert [filled(loops, *shown.size).sum() for loops in shown.slices[0].outlines] == [100, 16]


def test_the_slices_start_with_the_most_doubtful_and_reach_a_lone_spot():
    doubt = np.zeros(300)
    doubt[20:120], doubt[70], doubt[280] = 5, 9, 1
    chosen = slices_that_matter(doubt, doubt >= 5)
    assert (chosen[0], len(set(chosen))) == (70, 101)
    assert 280 in chosen
    assert doubt[chosen].all()
    everywhere = slices_that_matter(0 * doubt, doubt < 0)
    assert np.diff(sorted([0, *everywhere, 299])).max() < 40


def test_a_case_beyond_its_budget_keeps_slices_from_all_over_the_mask():
    whole = np.ones((40, 6, 6))
    assert [len(each.slices) for each in views(whole, np.eye(4)).planes] == [6, 6, 40]
    numbers = sorted(each.number for each in views(whole, np.eye(4), budget=0).planes[2].slices)
    assert (len(numbers), np.diff(numbers).max() <= 5) == (FIRST_SLICES, True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/data/Jane Doe, 1970/t2.nii: it is damaged.", "t2.nii: it is damaged."),
        ("Cannot read /data/Jane Doe, 1970/adc/b.nii.", "Cannot read b.nii."),
        ("No box in /data/Jane Doe, 1970; add one.", "No box in its folder; add one."),
        ("a.nii: failed (OSError: '/home/jo smith/models/w.pt').", "a.nii: failed (OSError: 'w.pt')."),
        (r"C:\Users\Jo Smith\a.nii and \\pacs\export\b.nii differ.", "a.nii and b.nii differ."),
        ("/x/y/a.nii: not on the grid of /z/b.nii.", "a.nii: not on the grid of b.nii."),
        ("/data/Jane Doe, 1970/second visit/1.dcm is left out.", "1.dcm is left out."),
        ("../Jane Doe, 1970/boxes.csv, line 2: see data/info.", "boxes.csv, line 2: see data/info."),
        ("rough/Doe/a.nii.gz is empty.", "a.nii.gz is empty."),
        ("left/right/both is 1 / 2 mL, and T1/T2 too.", "left/right/both is 1 / 2 mL, and T1/T2 too."),
    ],
)
def test_only_a_files_name_is_left_of_a_path(text, shown):
    assert without_folders(text, ["/data/Jane Doe, 1970/t2.nii"]) == shown


def test_dates_are_grouped_as_finely_as_fits_and_names_not_at_all():
    def grouped(values):
        cases = [str(n) for n in range(len(values))]
        return groupings(cases, {case: {"x": value} for case, value in zip(cases, values, strict=True)}).get("x")

    assert grouped(["A", "B", "A", ""]) == ["A", "B", "A", "not given"]
    assert grouped(["Doe", "Roe", "Poe"]) is None
    assert grouped(["Doe", "Roe", "", ""]) is None
    assert grouped(["2026-01-05", "20260109", "3.2.2026"]) == ["2026-01", "2026-01", "2026-02"]
    assert grouped(["01/02/2025", "02/01/2025", "12/11/2026"]) == ["2025", "2025", "2026"]
    assert grouped(["01/02/2025", "28/02/2025 09:30", "02/03/25"]) == ["2025-02", "2025-02", "2025-03"]
    assert grouped(["01/02/2025", "01/28/2025", "02/03/2025"]) == ["2025-01", "2025-01", "2025-02"]
    assert grouped(["1 Feb 2025", "28-Feb-25", "March 2, 2025"]) == ["2025-02", "2025-02", "2025-03"]
    assert len(set(grouped([f"scanner {n % 14}" for n in range(100)]))) == 12


def test_the_colour_scale_rises_in_lightness_so_that_it_needs_no_hue():
    rgba = images.scale() / 255
    assert (np.diff(rgba[:, :3] @ [0.2126, 0.7152, 0.0722] * rgba[:, 3]) > 0).all()


@pytest.mark.parametrize(("inside", "low", "high"), [(60, -160, 240), (-800, -1350, 150), (700, -500, 1300)])
def test_a_ct_is_windowed_for_what_the_mask_holds(inside, low, high):
    voxels = np.full((1, *SHAPE), -1000, np.float32)
    voxels[0, 5:10] = inside
    assert choose_window(Scan(voxels, Geometry.from_affine(SHAPE, np.eye(4))), voxels[0] == inside)[:2] == (low, high)


def test_a_ct_whose_mask_holds_lungs_and_other_organs_opens_on_soft_tissue():
    voxels = np.full((1, *SHAPE), -1000, np.float32)
    voxels[0, 5:11], voxels[0, 11:15] = -800, 60
    window = choose_window(Scan(voxels, Geometry.from_affine(SHAPE, np.eye(4))), voxels[0] > -900)
    assert window[:2] == (-160, 240)
    greys, values = greys_for(window), np.linspace(-300, 400, 50)
    shown = np.take(greys.shades(), greys.encode(values))
    np.testing.assert_allclose(shown, np.interp(values, window[:2], (0, 255)), atol=2)


def test_a_case_gives_up_its_later_slices_first():
    whole = views(np.random.default_rng(0).normal(size=SHAPE), np.eye(4))
    _, needed = fitted(whole, np.inf, 10**9)
    half, used = fitted(whole, needed / 2, 10**9)
    assert 0.4 * needed < used <= needed / 2
    for kept, plane in zip(half.planes, whole.planes, strict=True):
        assert kept.slices == plane.slices[: len(kept.slices)]
    assert [len(each.slices) for each in fitted(whole, 0, 10**9)[0].planes] == [1, 1, 1]
    assert fitted(whole, 0, 10)[0].planes == []
