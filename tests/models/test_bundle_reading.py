"""The network gets what the bundle's own reader would have given it."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor, NibabelReader
from monai.transforms import Compose, Orientation, Spacing
from PIL import Image

from monai_unc import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.read import read_scan
from monai_unc.metrics.interpolation import regrid
from monai_unc.models.bundle.folder import open_bundle
from tests.models.hosts import ARGMAX, INVERT, convolution, host, own_prediction, random_host, step
from tests.support import oblique_affine, own_output, record, save, smooth_noise, volume

CPU = torch.device("cpu")
AFFINE = oblique_affine([-1.0, 1.5, 2.0])[:, [1, 2, 0, 3]]
FIRST = step("EnsureChannelFirstd")
CENTRE = step("NormalizeIntensityd")


def prepare(bundle, *files, **settings):
    model = open_bundle(bundle, device=CPU, **settings)
    return model.prepare(read_scan(files, model.needs), Case("scan", files))


def mask_of(bundle, *files, **settings):
    """Also checks that maps, which come back by geometry alone, would lie on that mask."""
    prepared = prepare(bundle, *files, **settings)
    with torch.no_grad():
        logits = own_output(prepared.predictor, prepared.image)
    mask = prepared.deliver(logits)
    back = regrid(torch.atleast_3d(logits[1] - logits[0]), prepared.from_scan, mask.shape, 0).numpy() > 0
    assert 0.02 < mask.mean() < 0.98
    assert (back == mask).mean() > 0.9
    return mask


def write_metadata(bundle, image=None, pred=None):
    formats = {"inputs": {"image": image or {}}, "outputs": {"pred": pred or {}}}
    (bundle / "configs" / "metadata.json").write_text(json.dumps({"network_data_format": formats}))


@pytest.fixture
def scans(tmp_path):
    voxels = [smooth_noise((16, 14, 12), seed) * 3 for seed in range(3)]
    save(tmp_path / "all.nii.gz", np.stack(voxels, axis=-1), AFFINE)
    return [save(tmp_path / "scans" / f"scan_000{n}.nii.gz", each, AFFINE) for n, each in enumerate(voxels)]


@pytest.fixture
def picture(tmp_path):
    pixels = np.stack([120 + 30 * smooth_noise((20, 26), seed) for seed in range(3)], axis=-1)
    Image.fromarray(np.uint8(pixels)).save(tmp_path / "scan.png")
    return tmp_path / "scan.png"


@pytest.mark.parametrize(
    ("options", "channels", "rows_first"),
    [
        ({"reverse_indexing": False}, 3, True),
        ({"reader": {"_target_": "PILReader", "reverse_indexing": False}}, 3, True),
        ({"reader": "PILReader", "converter": "$lambda image: image.convert('L')"}, 1, False),
        ({"converter": "$lambda image: image.convert('HSV')", "reverse_indexing": False}, 3, True),
    ],
)
def test_a_picture_readers_options(tmp_path, picture, options, channels, rows_first):
    read = [step("LoadImaged", **options), FIRST, CENTRE, step("SpatialPadd", spatial_size=[31, 27])]
    bundle = random_host(tmp_path / "host", convolution(2, channels), read=read)
    own = own_prediction(bundle, {"image": picture})[0].numpy()
    assert np.array_equal(mask_of(bundle, picture)[..., 0], own.T if rows_first else own)
    assert ("reader" in open_bundle(bundle, device=CPU).settings()) == rows_first


@pytest.mark.parametrize(
    "options", [{"as_closest_canonical": True}, {"dtype": "int16"}, {"dtype": None}, {"squeeze_non_spatial_dims": True}]
)
def test_a_nifti_readers_options(tmp_path, scans, options):
    read = [step("LoadImaged", **options), FIRST, step("Spacingd", pixdim=[1, 1, 1])]
    bundle = random_host(tmp_path / "host", convolution(), read=read)
    own = own_prediction(bundle, {"image": scans[0]})
    on_scan = Orientation("".join(nib.aff2axcodes(AFFINE)), labels=None)(own)
    assert np.array_equal(mask_of(bundle, scans[0]), on_scan[0])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("ras", [False, True])
def test_itk_readers_options_without_itk(tmp_path, scans, reverse, ras):
    image = sitk.ReadImage(scans[0])
    affine = nib.affines.from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    voxels = sitk.GetArrayFromImage(image)
    as_read = MetaTensor(
        (voxels if reverse else voxels.T)[None].copy(), affine=np.diag([-1, -1, 1, 1]) @ affine if ras else affine
    )
    labels = ["LR", "PA", "IS"]
    expected = Compose([Orientation("RAS", labels=labels), Spacing([0.93] * 3)])(as_read)

    load = step("LoadImaged", reader="ITKReader", reverse_indexing=reverse, affine_lps_to_ras=ras)
    before = [step("Orientationd", axcodes="RAS", labels=labels), step("Spacingd", pixdim=[0.93] * 3)]
    bundle = random_host(tmp_path / "host", convolution(), read=[load, FIRST], before=before)
    prepared = prepare(bundle, scans[0])
    np.testing.assert_allclose(prepared.image, expected, atol=1e-3)
    true_spacing = nib.affines.voxel_sizes(AFFINE @ np.linalg.inv(prepared.from_scan))
    np.testing.assert_allclose(
        np.linalg.norm(prepared.affine[:3, :3], axis=0)[: prepared.image.ndim - 1], true_spacing, rtol=1e-4
    )
    mask_of(bundle, scans[0])


@pytest.mark.parametrize("after_loading", [[], [FIRST], [step("EnsureChannelFirstd", channel_dim=0)]])
def test_channels_come_as_several_files_or_as_one(tmp_path, scans, after_loading):
    bundle = random_host(tmp_path / "host", convolution(3, 3), read=[step("LoadImaged"), *after_loading, CENTRE])
    own = own_prediction(bundle, {"image": scans})[0]
    assert np.array_equal(mask_of(bundle, *scans), own)
    assert np.array_equal(mask_of(bundle, tmp_path / "all.nii.gz"), own)


def stack_in_numpy(data):
    assert "artery_meta_dict" in data
    return {**data, "image": np.concatenate([data[key] for key in ("late", "artery", "vein")])}


@pytest.mark.parametrize(
    "merge",
    [
        step("ConcatItemsd", ["late", "artery", "vein"]) | {"name": "image"},
        "$__import__('importlib').import_module('tests.models.test_bundle_reading').stack_in_numpy",
    ],
    ids=["monai", "numpy"],
)
def test_each_image_key_takes_one_channel_and_a_label_is_not_needed(tmp_path, scans, merge):
    keys = ["artery", "vein", "late", "label"]
    read = [step("LoadImaged", keys, image_only=False), step("EnsureChannelFirstd", keys)]
    read += [step("Spacingd", keys, pixdim=[1, 1, 1]), merge, step("ScaleIntensityd", minv=-1)]
    after = [INVERT | {"orig_keys": "artery"}, ARGMAX]
    bundle = random_host(tmp_path / "host", convolution(3, 3), read=read, after=after)
    own = own_prediction(bundle, dict(zip(keys, [*scans, scans[0]], strict=True)))
    assert np.array_equal(mask_of(bundle, *scans), own[0])


def test_a_key_that_never_reaches_the_image_is_not_a_channel(tmp_path, scans):
    keys = ["image", "organ_mask"]
    bundle = host(tmp_path / "host", read=[step("LoadImaged", keys), step("EnsureChannelFirstd", keys)])
    assert np.array_equal(mask_of(bundle, scans[0]), nib.load(scans[0]).get_fdata() > 0.5)


class OwnReader(NibabelReader):
    pass


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ([step("LoadImaged", channel_dim=0)], "`channel_dim`"),
        ([step("LoadImaged", reader="NrrdReader", index_order="C")], "`index_order`"),
        ([step("LoadImaged", reader="tests.models.test_bundle_reading.OwnReader")], "its own OwnReader"),
        ([step("LoadImaged"), FIRST, step("CropForegroundd", source_key="label")], "needs `label`"),
    ],
)
def test_reading_that_cannot_be_followed_is_refused(tmp_path, scans, read, message):
    with pytest.raises(UncertaintyError, match=message):
        prepare(host(tmp_path / "host", read=read), scans[0])


def test_a_converter_that_mirrors_the_picture_is_refused(tmp_path, picture):
    read = [step("LoadImaged", converter="$lambda image: image.transpose(0)"), FIRST]
    with pytest.raises(UncertaintyError, match="flips or swaps axes"):
        prepare(random_host(tmp_path / "host", convolution(2, 3), read=read), picture)


@pytest.mark.parametrize(
    ("stated", "refused"),
    [
        ({"modality": "CT"}, True),
        ({"format": "hounsfield"}, True),
        ({"modality": "MRI", "format": "hounsfield"}, False),
        ({"modality": "OCT"}, False),
    ],
)
def test_a_ct_bundle_takes_only_hounsfield_units(tmp_path, stated, refused):
    write_metadata(bundle := host(tmp_path / "host"), stated)
    noise = smooth_noise((16, 14, 12))
    ct = np.where(noise > -0.5, 40 + 30 * noise, -1000 + 5 * noise)
    prepare(bundle, save(tmp_path / "ct.nii.gz", ct))
    for other in (ct + 1024, (ct + 1024) / 2048):
        if refused:
            with pytest.raises(UncertaintyError, match="Hounsfield"):
                prepare(bundle, save(tmp_path / "other.nii.gz", other))
        else:
            prepare(bundle, save(tmp_path / "other.nii.gz", other))


def test_the_merged_regions_of_brats_need_no_classes_stated(cli, tmp_path, scans):
    merge = "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, torch.where(x[[1]] > 0, 2, 0)))"
    after = [step("Activationsd", "pred", sigmoid=True), step("AsDiscreted", "pred", threshold=0.5)]
    after.append(step("Lambdad", "pred", func=merge))
    bundle = random_host(tmp_path / "host", convolution(3, 3, 3), read=[step("LoadImaged")], after=after)
    write_metadata(bundle, pred={"channel_def": {"0": "Tumor core", "1": "Whole tumor", "2": "Enhancing tumor"}})
    cli("run", bundle, scans[0].parent, "-o", tmp_path / "out", "--samples", 2, "--dropout", "none")
    assert np.array_equal(volume(tmp_path / "out", "scan", "seg"), own_prediction(bundle, {"image": scans})[0])
    assert [each["labels"] for each in record(tmp_path / "out", "scan")["classes"].values()] == [[1, 4], [1, 2, 4], [4]]


def test_a_bundle_that_needs_clicks_is_refused_before_any_scan(tmp_path):
    with pytest.raises(UncertaintyError, match="needs prompts"):
        open_bundle(host(tmp_path, [{"_target_": "AddClickSignalsd", "image": "image", "foreground": "x"}]), device=CPU)
