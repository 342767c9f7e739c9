import json

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from PIL import Image

from monai_unc import UncertaintyError
from monai_unc.io.formats import with_data_file
from monai_unc.io.read import read_geometry, read_image, read_scan
from monai_unc.io.scan import InputRequirements
from tests.scans.forms import damaged, write_outputs
from tests.support import assert_overlays


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)


def stack(folder, voxels, spacing=None, name="cell_0000.tif", **options):
    tifffile.imwrite(folder / name, voxels, **options)
    if spacing:
        (folder / "cell.json").write_text(json.dumps({"spacing": spacing}))
    return folder / name


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (noise(6, 9), {}),
        (noise(6, 9, dtype=np.uint16), {"compression": "zlib", "resolution": (300, 150)}),
        (noise(6, 9, dtype=np.float32), {"byteorder": ">", "resolution": (7.5, 7.5), "resolutionunit": "centimeter"}),
        (noise(6, 9, 3), {"bigtiff": True}),
        (noise(6, 9, 4), {}),
        (noise(3, 6, 9), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_a_tiff_picture_is_read_as_nnunet_reads_it(tmp_path, pixels, options):
    path = stack(tmp_path, pixels, **options)
    theirs, _ = NaturalImage2DIO().read_images([str(path)])
    scan = read_scan([path], InputRequirements(len(theirs)))
    assert np.array_equal(scan.data.transpose(0, 3, 2, 1), theirs)
    assert scan.geometry.spacing == (1, 1, 1)
    assert_overlays(write_outputs(tmp_path, scan), path)
    with pytest.raises(UncertaintyError, match="2D picture"):
        read_scan([path], InputRequirements(1, 3))


@pytest.mark.parametrize(
    ("shape", "spacing", "options"),
    [
        ((5, 6, 9), [2.5, 0.7, 0.4], {}),
        ((5, 6, 9), None, {"resolution": (72, 72)}),
        ((5, 6, 9), None, {"imagej": True}),
        ((5, 6, 9), [3, 1, 1], {"imagej": True, "truncate": True}),
        ((5, 6, 9), None, {"metadata": None, "compression": "zlib"}),
        ((3, 6, 9), [3, 1, 1], {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_a_tiff_stack_is_read_as_nnunet_reads_it(tmp_path, shape, spacing, options):
    files = [stack(tmp_path, noise(*shape) // n, spacing, f"cell_{n - 1:04}.tif", **options) for n in (1, 2)]
    theirs, properties = Tiff3DIO().read_images(list(map(str, files)))
    scan = read_scan(files, InputRequirements(2, 3))
    assert np.array_equal(scan.data.transpose(0, 3, 2, 1), theirs)
    assert scan.geometry.spacing[::-1] == pytest.approx(properties["spacing"])
    assert scan.geometry.voxel_ml == (pytest.approx(np.prod(spacing) / 1000) if spacing else None)
    assert with_data_file(files[1])[1:] == ([tmp_path / "cell.json"] if spacing else [])
    output = write_outputs(tmp_path, scan)
    assert read_geometry(output).matches(scan.geometry)
    if sitk.ReadImage(files[0]).GetDimension() == 3:
        assert_overlays(output, files[0])


def test_a_stacks_channels_are_never_taken_for_slices_or_alpha(tmp_path):
    voxels = noise(5, 2, 6, 9)
    path = stack(tmp_path, voxels, imagej=True, metadata={"axes": "ZCYX"})
    assert np.array_equal(read_image(path).data, voxels.transpose(1, 3, 2, 0))
    with pytest.raises(UncertaintyError, match="4 channel"):
        read_scan([stack(tmp_path, noise(4, 6, 9), imagej=True, metadata={"axes": "CYX"})], InputRequirements(3))


@pytest.mark.parametrize("options", [{}, {"metadata": None, "compression": "zlib"}, {"imagej": True}])
def test_a_stack_cut_anywhere_is_refused_or_whole(tmp_path, options):
    path = stack(tmp_path, noise(5, 6, 9), **options)
    content = path.read_bytes()
    for size in range(0, len(content), 13):
        damaged(path, lambda _, size=size: content[:size])
        try:
            scan = read_image(path)
        except UncertaintyError:
            continue
        assert np.array_equal(scan.data[0].T, noise(5, 6, 9))


def test_an_ambiguous_tiff_is_refused(tmp_path):
    for _ in range(2):
        path = stack(tmp_path, noise(6, 9), append=True)
    with pytest.raises(UncertaintyError, match="2 separate images"):
        read_image(path)
    with pytest.raises(UncertaintyError, match="TZYX"):
        read_image(stack(tmp_path, noise(2, 5, 6, 9), imagej=True, metadata={"axes": "TZYX"}))
    stack(tmp_path, noise(5, 6, 9))
    for text in ('{"spacing": [1, 1]}', '{"spacing": [1, 0, 1]}', '{"spacing": [1,'):
        (tmp_path / "cell.json").write_text(text)
        with pytest.raises(UncertaintyError, match=r"cell\.json must give three sizes"):
            read_image(path)


@pytest.mark.parametrize("real", [".png", ".jpg", ".bmp", ".tif"])
def test_a_picture_overlays_in_itk_and_is_read_under_any_ending(tmp_path, real):
    path = tmp_path / f"scan{real}"
    Image.fromarray(noise(6, 9, 3)).save(path, dpi=(300, 300))
    shown = np.asarray(Image.open(path))
    scan = read_image(path)
    assert scan.geometry.spacing == (1, 1, 1)
    assert_overlays(write_outputs(tmp_path, scan), path)
    Image.fromarray(noise(6, 9)).save(tmp_path / "label.png")
    assert read_geometry(tmp_path / "label.png").matches(read_geometry(tmp_path / "map.nii.gz"))
    for ending in (".png", ".jpg", ".bmp", ".tif", ".nii.gz"):
        path = path.rename(path.with_name(f"scan{ending}"))
        assert np.array_equal(read_image(path).data[..., 0].T, shown)
