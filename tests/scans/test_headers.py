"""Generated headers, read by us and by SimpleITK or nibabel."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from monai_unc import UncertaintyError
from monai_unc.io.formats import ENDINGS, with_data_file
from monai_unc.io.read import read_geometry, read_image
from monai_unc.io.write import write_volume
from tests.scans.forms import AFFINE, VOXELS, mgh, nifti, through_itk, write_outputs
from tests.support import assert_overlays

FLIP = np.diag([-1.0, -1, 1, 1])
SEEDS = st.integers(0, 2**32 - 1)
RAW = VOXELS.astype("<f4").tobytes("F")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("headers")


def random_affine(seed, tilt=0.0):
    """Any axis order, upright or oblique, with a scanner's origin."""
    rng = np.random.default_rng(seed)
    axes = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    turn = Rotation.from_rotvec(rng.normal(size=3) * rng.choice([0, 0.2])).as_matrix()
    tilted = Rotation.from_euler("x", tilt, degrees=True).as_matrix()[:, 2]
    linear = turn @ axes @ np.column_stack([np.eye(3)[:, :2], tilted])
    return nib.affines.from_matvec(linear * rng.uniform(0.3, 6, 3), rng.uniform(-1500, 1500, 3).round(2))


def itk_affine(image):
    direction = np.reshape(image.GetDirection(), (3, 3))
    return FLIP @ nib.affines.from_matvec(direction * image.GetSpacing(), image.GetOrigin())


def assert_as_in_itk(path, atol=1e-3):
    scan, theirs = read_image(path), sitk.ReadImage(path)
    assert np.array_equal(scan.data[0], sitk.GetArrayFromImage(theirs).T)
    np.testing.assert_allclose(scan.geometry.affine, itk_affine(theirs), atol=atol)
    np.testing.assert_allclose(scan.geometry.spacing, theirs.GetSpacing(), rtol=1e-6)
    assert_overlays(write_outputs(path.parent, scan), path)
    assert read_geometry(path.parent / "map.nii.gz").matches(scan.geometry)
    return scan


def nrrd(path, affine, *lines, space="LPS", sizes="9 8 7", before="", after="", content=RAW):
    *axes, origin = (f"({','.join(map(str, column))})" for column in affine[:3].T)
    header = [
        *("NRRD0005", "type: float", "endian: little", "encoding: raw", f"dimension: {len(sizes.split())}"),
        *(f"sizes: {sizes}", f"space: {space}", f"space origin: {origin}"),
        f"space directions: {before} {' '.join(axes)} {after}",
    ]
    path.write_bytes("\n".join([*header, *lines, "", ""]).encode() + content)
    return path


@given(SEEDS, st.sampled_from([(1, 0), (0, 1), (0, 2), (1, 1), (1, 2)]), st.sampled_from([0, 1, 2, 3]), st.booleans())
def test_nifti_has_itks_geometry(folder, seed, codes, unit, rounded):
    affine = np.diag([{1: 1e-3, 3: 1e3}.get(unit, 1)] * 3 + [1]) @ random_affine(seed)
    sform = affine.round(8 if unit == 1 else 5) if rounded else affine
    fields = {"qform_code": codes[0], "sform_code": codes[1], "xyzt_units": unit}
    assert not assert_as_in_itk(nifti(folder / "scan.nii", qform=affine, sform=sform, **fields), atol=5e-3).notes


@given(SEEDS, st.sampled_from([(0, 1), (0, 2), (1, 1), (1, 2)]))
def test_a_unit_sform_takes_its_voxel_size_from_pixdim(folder, seed, codes):
    affine = random_affine(seed)
    unit = affine / [*nib.affines.voxel_sizes(affine), 1]
    path = nifti(folder / "scan.nii", qform=affine, sform=unit, qform_code=codes[0], sform_code=codes[1])
    scan = assert_as_in_itk(path, atol=5e-3)
    assert scan.geometry.voxel_ml == pytest.approx(abs(np.linalg.det(affine)) / 1000, rel=1e-5)
    assert "pixdim" in scan.notes[0]


@pytest.mark.parametrize(("size", "qform_code"), [(1, 0), (1, 1), (0.7, 0), (0.7, 1)])
def test_a_pixdim_a_few_percent_off_yields_to_the_sform(tmp_path, size, qform_code):
    sform = np.diag([size, size, size, 1])
    path = nifti(tmp_path / "scan.nii", qform=sform * [1.03, 1.03, 1.03, 1], sform=sform, qform_code=qform_code)
    assert read_geometry(path).spacing == pytest.approx([size] * 3)


@given(SEEDS)
def test_a_rounded_quaternion_is_read_as_itk_reads_it(folder, seed):
    axis = np.random.default_rng(seed).uniform(0.1, 1, 3)
    rounded = dict(
        zip(("quatern_b", "quatern_c", "quatern_d"), np.ceil(axis / np.linalg.norm(axis) * 1e4) / 1e4, strict=True)
    )
    path = nifti(folder / "scan.nii", sform=None, **rounded)
    scan, theirs = read_image(path), sitk.ReadImage(path)
    output = write_outputs(folder, scan)
    sitk.Mask(theirs, sitk.ReadImage(output) != 0)
    for affine in (scan.geometry.affine, nib.load(output).affine):
        np.testing.assert_allclose(affine, itk_affine(theirs), atol=1e-4)


def test_an_empty_sform_yields_to_the_qform(tmp_path):
    scan = read_image(nifti(tmp_path / "scan.nii", sform=np.diag([0, 0, 0, 1])))
    np.testing.assert_allclose(nib.load(write_outputs(tmp_path, scan)).affine, AFFINE, atol=1e-4)
    np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-4)


@given(SEEDS, st.sampled_from([".nrrd", ".nhdr", ".mha", ".mhd"]), st.sampled_from([0, 15]), st.booleans())
def test_itks_formats_have_itks_geometry(folder, seed, ending, tilt, compress):
    affine, image = random_affine(seed, tilt), sitk.GetImageFromArray(VOXELS.T)
    spacing = nib.affines.voxel_sizes(affine)
    image.SetSpacing(spacing)
    image.SetOrigin(affine[:3, 3])
    image.SetDirection((affine[:3, :3] / spacing).ravel())
    sitk.WriteImage(image, folder / f"scan{ending}", compress)
    assert_as_in_itk(folder / f"scan{ending}", atol=1e-9)
    np.testing.assert_allclose(nib.load(folder / "map.nii.gz").affine, FLIP @ affine, atol=1e-3)


@given(SEEDS, st.sampled_from(["RAS", "LAS", "LPS", "scanner-xyz"]), st.integers(2, 7), st.booleans())
def test_rounded_nrrd_in_any_space_has_itks_geometry(folder, seed, space, digits, at_zero):
    affine = random_affine(seed).round(digits) * [1, 1, 1, not at_zero]
    assert_as_in_itk(nrrd(folder / "scan.nrrd", affine, space=space), atol=1e-9)


@given(SEEDS, st.sampled_from([".mgz", ".mgh"]), st.sampled_from([np.int16, np.float32]), st.sampled_from([1, 2]))
def test_mgh_has_nibabels_geometry(folder, seed, ending, dtype, frames):
    path, voxels = folder / f"scan{ending}", np.stack([VOXELS, -VOXELS][:frames])
    nib.save(nib.MGHImage(np.moveaxis(voxels, 0, -1).squeeze().astype(dtype), random_affine(seed)), path)
    scan = read_image(path)
    assert np.array_equal(scan.data, voxels)
    np.testing.assert_allclose(scan.geometry.affine, random_affine(seed), atol=1e-3)
    assert_overlays(write_outputs(folder, scan), path)


def test_only_a_grid_that_nifti_cannot_hold_gets_a_second_format(tmp_path):
    exact, far = (nib.affines.from_matvec(np.diag([0.7, 0.7, 2.5]), [origin] * 3) for origin in (120.5, 120.3))
    assert read_geometry(nrrd(tmp_path / "scan.nrrd", exact)).output_endings == (".nii.gz",)
    assert read_geometry(nifti(tmp_path / "scan.nii", qform=far, sform=far)).output_endings == (".nii.gz",)
    grid = read_geometry(nrrd(tmp_path / "scan.nrrd", far))
    assert grid.output_endings == (".nii.gz", ".nrrd")
    for dtype in (np.uint8, np.uint16, np.float32):
        voxels = np.stack([VOXELS, VOXELS / 2]).astype(dtype)
        write_volume(tmp_path / "map.nrrd", voxels, grid)
        written = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "map.nrrd"))
        np.testing.assert_array_equal(written.T, voxels, strict=True)


@pytest.mark.parametrize(("unit", "mm"), [("cm", 10), ("m", 1000), ("microns", 1e-3), ("µm", 1e-3), ("mm", 1), ("", 1)])
def test_nrrd_units_are_converted(tmp_path, unit, mm):
    path = nrrd(tmp_path / "scan.nrrd", AFFINE / mm, "space units:" + f' "{unit}"' * 3, space="RAS")
    scan = read_image(path)
    assert_overlays(write_outputs(tmp_path, scan), path)
    for each in (path, *tmp_path.glob("map.*")):
        np.testing.assert_allclose(read_geometry(each).affine, AFFINE, atol=1e-4)


def test_metaimage_units_are_converted(tmp_path):
    path = through_itk(tmp_path / "scan.mha")
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize"))
    assert read_geometry(path).spacing == pytest.approx([8, 10, 25])


@pytest.mark.parametrize("units", ['"mm" "mm" "cm"', '"ly" "ly" "ly"'])
def test_mixed_or_unknown_units_are_refused(tmp_path, units):
    with pytest.raises(UncertaintyError, match="not one known length"):
        read_image(nrrd(tmp_path / "scan.nrrd", AFFINE, f"space units: {units}"))


def test_an_nrrds_channels_may_be_any_axis(tmp_path):
    both, path = np.stack([VOXELS, -VOXELS]).astype("<f4"), tmp_path / "scan.nrrd"
    first = {"sizes": "2 9 8 7", "before": "none", "content": both.tobytes("F")}
    last = {"sizes": "9 8 7 2", "after": "none", "content": np.moveaxis(both, 0, -1).tobytes("F")}

    def check():
        assert np.array_equal(read_image(path).data, both)
        np.testing.assert_allclose(read_geometry(path).affine, AFFINE)

    nrrd(path, AFFINE, "kinds: list domain domain domain", space="RAS", **first)
    check()
    nrrd(path, AFFINE, "kinds: space space space list", space="RAS", **last)
    check()
    header = nrrd(path, AFFINE, space="RAST", **last | {"content": b""}).read_text()
    path.write_bytes(header.replace(")", ",0)").replace("none", "(0,0,0,1)").encode() + last["content"])
    check()
    with pytest.raises(UncertaintyError, match="the kind `list`"):
        read_image(nrrd(path, AFFINE, **last))


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
@pytest.mark.parametrize("listed", [True, False])
def test_a_header_may_name_a_file_for_each_slice(tmp_path, ending, listed):
    path, files = through_itk(tmp_path / f"scan{ending}"), [tmp_path / f"Slice{k:02}.raw" for k in range(7)]
    for k, file in enumerate(files):
        file.write_bytes(VOXELS[..., k].astype("<f4").tobytes("F"))
    names = "\n".join(["LIST", *(file.name for file in files)]) if listed else "Slice%02d.raw 0 6 1"
    path.write_text(path.read_text().partition("scan.raw")[0] + names + "\n")
    assert with_data_file(path) == [path, *files]
    assert np.array_equal(read_image(path).data[0], VOXELS)


@pytest.mark.parametrize(
    ("name", "data"), [("a.mhd", "a.zraw"), ("a.nhdr", "a.raw.gz"), ("a.hdr", "a.img"), ("a.nrrd", None)]
)
def test_a_scans_data_file_is_known(tmp_path, name, data):
    path = through_itk(tmp_path / name, compress=name != "a.hdr")
    assert [each.name for each in with_data_file(path)] == [name, *filter(None, [data])]


@given(SEEDS, st.sampled_from([".mhd", ".nhdr", ".hdr"]), st.sampled_from(ENDINGS))
def test_listing_the_files_of_a_damaged_header_never_raises(folder, seed, made_as, ending):
    rng = np.random.default_rng(seed)
    content = np.frombuffer(through_itk(folder / f"whole{made_as}").read_bytes(), np.uint8).copy()
    content[rng.integers(-20, 0, 5)] = rng.choice(list(b"\0%/\n\xff 1"), 5)
    path = folder / f"damaged{ending}"
    path.write_bytes(content[: rng.choice([0, 50, 9999])].tobytes() + b"x" * rng.choice([0, 999]))
    assert with_data_file(path)[0] == path
    assert with_data_file(folder / f"missing{ending}")[0].stem.startswith("missing")


@pytest.mark.parametrize("real", [".nii", ".nii.gz", ".nrrd", ".mha", ".nhdr", ".mhd", ".mgz", ".mgh"])
def test_the_content_counts_and_not_the_ending(tmp_path, real):
    path = (mgh if real.startswith(".mg") else through_itk)(tmp_path / f"scan{real}")
    for ending in ENDINGS:
        path = path.rename(tmp_path / f"scan{ending}")
        scan = read_image(path)
        assert np.array_equal(scan.data[0], VOXELS)
        np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize(("name", "data"), [("a.hdr", "a.img"), ("a.mhd", "a.raw")])
def test_a_data_file_may_have_been_gzipped(tmp_path, name, data):
    path = through_itk(tmp_path / name)
    (tmp_path / f"{data}.gz").write_bytes(gzip.compress((tmp_path / data).read_bytes()))
    (tmp_path / data).unlink()
    assert np.array_equal(read_image(path).data[0], VOXELS)


def test_colour_voxels_are_channels(tmp_path):
    colours = np.stack([VOXELS // 2, VOXELS // 3, VOXELS // 4]).astype(np.uint8)
    path = nifti(tmp_path / "scan.nii", np.rec.fromarrays(colours, names="R,G,B"))
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, colours)
    assert np.array_equal(read_image(path).data, colours)
