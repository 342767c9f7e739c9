import json

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.transform import resize
from transformers import SamProcessor

from monai_unc import TTAFlip, TTARotate, UncertaintyError, load_medsam
from monai_unc.inferers import sampler
from monai_unc.io.scan import Geometry, Scan
from monai_unc.models.medsam.checkpoint import load_sam
from monai_unc.models.medsam.network import boxes_of
from monai_unc.models.medsam.segmenter import check_window, to_bytes
from monai_unc.transforms.views import Grid
from tests.models.ct_phantom import NOT_HOUNSFIELD, trunk
from tests.models.nnunet_folders import unperturbed
from tests.models.tiny_sam import SIDE, in_hub_format, tiny_sam
from tests.support import oblique_affine, record, save, smooth_noise, volume

BOX = [10, 6, 38, 30]
PIXELS = (np.stack([smooth_noise((40, 56), seed) for seed in range(3)], -1) * 30 + 120).astype(np.uint8)


@pytest.fixture(scope="module")
def original():
    return tiny_sam()


@pytest.fixture(scope="module")
def pth(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("sam") / "sam.pth"
    torch.save(original.state_dict(), path)
    return path


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "skin.png")
    (tmp_path / "boxes.csv").write_text("case,x0,y0,x1,y1\nskin," + ",".join(map(str, BOX)))
    return tmp_path / "skin.png"


def test_an_original_checkpoint_gives_what_medsams_own_recipe_gives(original, pth, picture):
    square = resize(PIXELS, (SIDE, SIDE), order=3, preserve_range=True, anti_aliasing=True).astype(np.uint8)
    square = (square - square.min()) / (square.max() - square.min())
    with torch.no_grad():
        embedding = original.image_encoder(torch.tensor(square).float().permute(2, 0, 1)[None])
        sparse, dense = original.prompt_encoder(None, torch.tensor([BOX]) / torch.tensor([56, 40, 56, 40]) * SIDE, None)
        logits, _ = original.mask_decoder(embedding, original.prompt_encoder.get_dense_pe(), sparse, dense, False)
    expected = torch.nn.functional.interpolate(logits.sigmoid(), (40, 56), mode="bilinear").logit()
    assert expected.std() > 0.1
    model = load_medsam(pth, boxes=picture.with_name("boxes.csv"), preprocess="medsam")
    torch.testing.assert_close(unperturbed(model, picture), expected, atol=0.01, rtol=0)


def test_a_hub_format_folder_gives_what_transformers_own_processor_gives(pth, picture, tmp_path):
    sam, images = in_hub_format(pth, tmp_path / "facebook" / "sam-vit-base")
    inputs = SamProcessor(images)(Image.open(picture), input_boxes=[[BOX]], return_tensors="pt")
    with torch.no_grad():
        masks = sam(
            inputs["pixel_values"], input_boxes=inputs["input_boxes"].float(), multimask_output=False
        ).pred_masks
    (expected,) = images.post_process_masks(
        masks, inputs["original_sizes"], inputs["reshaped_input_sizes"], binarize=False
    )
    model = load_medsam(tmp_path / "facebook" / "sam-vit-base", boxes=picture.with_name("boxes.csv"))
    torch.testing.assert_close(unperturbed(model, picture), expected, atol=0.01, rtol=0)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": prefixed("module.", state), "optimizer": {"state": {0: {}}}, "epoch": 3},
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {name.replace("image_encoder.", "image_encoder._orig_mod."): state[name] for name in state},
        lambda state: {"state_dict": prefixed("model.sam.", state)},
    ],
    ids=["ddp", "compiled", "compiled_encoder", "lightning"],
)
def test_a_checkpoint_loads_however_training_wrapped_it(original, pth, tmp_path, wrap):
    torch.save(wrap(original.state_dict()), tmp_path / "wrapped.pth")
    torch.testing.assert_close(*(load_sam(path).state_dict() for path in (tmp_path / "wrapped.pth", pth)))


def test_a_state_dict_from_transformers_loads_and_two_models_are_refused(original, pth, tmp_path):
    state = load_sam(pth).state_dict()
    torch.save(prefixed("module.", state), tmp_path / "tuned.pth")
    torch.testing.assert_close(load_sam(tmp_path / "tuned.pth").state_dict(), state)
    torch.save({"student": original.state_dict(), "teacher": original.state_dict()}, tmp_path / "two.pth")
    with pytest.raises(UncertaintyError, match=r"several models \(student, teacher\)"):
        load_sam(tmp_path / "two.pth")


def test_an_unknown_checkpoints_preprocessing_is_never_guessed(pth):
    with pytest.raises(UncertaintyError, match="set `preprocess`"):
        load_medsam(pth)


def test_a_hub_copy_that_states_sams_preprocessing_is_not_believed(cli, pth, picture, tmp_path):
    in_hub_format(pth, tmp_path / "copy")
    check = ["check", tmp_path / "copy", picture, "--boxes", picture.with_name("boxes.csv")]
    assert "set `preprocess`" in cli(*check, code=2)


def test_sites_have_the_token_grid_and_leave_the_last_upscaling_alone(cli, pth, picture):
    options = ["--boxes", picture.with_name("boxes.csv"), "--preprocess", "sam", "--placement", "global"]
    printed = cli("check", pth, picture, *options)
    for site in (
        "vision_encoder.layers.1 (16 x 8 x 8)",
        "transformer.layers.1 (256 x 8 x 8)",
        "activation (64 x 16 x 16)",
    ):
        assert site in printed


@pytest.mark.parametrize(
    ("options", "passes"),
    [([], 1), (["--tta", "full", "--views", 2], 3), (["--box-jitter", 0.2, "--dropout", "none"], 1)],
)
def test_the_image_is_encoded_once_per_view(cli, pth, picture, options, passes, monkeypatch):
    monkeypatch.setattr(sampler, "DRAW_BUDGET", 1)  # as for a large volume, whose draws do not fit in one batch
    calls = []

    def count(module, _inputs):
        calls.append(type(module).__name__)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        settings = ["--boxes", picture.with_name("boxes.csv"), "--preprocess", "medsam", "--samples", 6, *options]
        cli("run", pth, picture, "-o", picture.parent / "out", *settings)
    assert calls.count("SamPatchEmbeddings") == passes + 1  # one more proves that its output can be reused
    assert volume(picture.parent / "out", "skin", "uncertainty").max() > 1e-4


def test_boxes_follow_the_view():
    mask = torch.zeros(1, 60, 80)
    mask[0, 10:30, 20:60] = 1
    assert boxes_of(mask).tolist() == [[20, 10, 60, 30]]
    grid, rng = Grid.of(mask), np.random.default_rng(2)
    view = TTAFlip([0, 1]).draw(rng, grid).then(TTARotate(30).draw(rng, grid))
    angles = np.linspace(0, 2 * np.pi, 1000)
    rows, columns = view.matrix @ [-10 + 10 * np.sin(angles), 20 * np.cos(angles)] + [[30], [40]]
    expected = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert boxes_of(view.apply(mask, (1, 1)))[0].tolist() == pytest.approx(expected, abs=0.1)


def test_a_volume_takes_several_boxes_and_classes_from_a_list_or_a_mask(cli, pth, tmp_path):
    affine = oblique_affine([1, 1, 3])
    scan = save(tmp_path / "ct.nii.gz", smooth_noise((30, 24, 6)) * 200, affine)
    boxes = [(1, 1, 2, 3, 12, 14), (1, 1, 16, 3, 28, 9), (4, 1, 15, 12, 25, 22), (4, 3, 5, 5, 20, 20)]
    rough = np.zeros((30, 24, 6), np.uint8)
    for label, k, x0, y0, x1, y1 in boxes:
        rough[x0:x1, y0:y1, k] = label
    save(tmp_path / "rough" / "ct.nii.gz", rough, affine)
    rows = [dict(zip(["case", "class", "slice", "x0", "y0", "x1", "y1"], ["ct", *box], strict=True)) for box in boxes]
    (tmp_path / "boxes.json").write_text(json.dumps(rows))

    def run(prompts, out, *options):
        settings = ["--preprocess", "medsam", "--samples", 2, "--boxes", tmp_path / prompts, *options]
        cli("run", pth, scan, "-o", tmp_path / out, *settings)
        return volume(tmp_path / out, "ct", "seg"), volume(tmp_path / out, "ct", "uncertainty")

    mask, uncertainty = run("boxes.json", "listed")
    assert np.unique(mask).tolist() == [0, 1, 4]
    assert (uncertainty.max(axis=(0, 1)) > 0).tolist() == [False, True, False, True, False, False]
    assert np.array_equal(run("rough", "drawn")[1], uncertainty)
    assert "taken for CT" in record(tmp_path / "listed", "ct")["notes"][0]

    (tmp_path / "boxes.json").write_text(json.dumps(rows[:1]))
    assert np.unique(run("boxes.json", "listed", "--resume")[0]).tolist() == [0, 1]


def test_windows():
    def shown(values, window):
        data = np.array(values, np.float32).reshape(1, -1, 1, 1)
        return (
            to_bytes(Scan(data, Geometry.from_affine(data.shape[1:], np.eye(4))), check_window(window)).ravel().tolist()
        )

    assert shown([-1000, -160, 40, 240, 900], None) == [0, 0, 127, 255, 255]
    assert shown([-1350, -600, 150], "lung") == shown([0, 50, 100], "50,100") == [0, 127, 255]
    assert shown([0, *range(1, 202), 1e6], None)[100:103] == [125, 126, 128]  # percentiles 2.005 and 200.995
    with pytest.raises(UncertaintyError, match="LEVEL,WIDTH"):
        check_window("liver")


def test_tuning_the_decoder_encodes_each_image_once(cli, pth, picture, tmp_path):
    calls = []
    Image.fromarray(np.uint8(255 * (PIXELS[..., 0] > 120))).save(tmp_path / "skin_mask.png")
    model = [pth, picture, "--boxes", picture.with_name("boxes.csv"), "--preprocess", "medsam", "--samples", 2]
    search = ["--placement", "decoder", "--tta", "none", "--max-drift", 1, "--labels", tmp_path]
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: calls.append(type(module).__name__)
    ):
        cli("tune", *model, *search, "-o", tmp_path / "all.json")
    assert calls.count("SamPatchEmbeddings") == 2  # one of them proves that its output can be reused
    cli("tune", *model, *search, "--dropout", "signal", "--rate", 0.32, "-o", tmp_path / "one.json")
    among_all, ((key, alone),) = (
        json.loads((tmp_path / f"{name}.trials.json").read_text())["trials"].items() for name in ("all", "one")
    )
    assert len(among_all) == 12
    assert dict(among_all)[key]["fiu_od"] == alone["fiu_od"]


def test_a_ct_without_its_units_is_not_taken_for_an_mr(cli, pth, tmp_path):
    scans = {name: store(trunk()) for name, (store, _) in NOT_HOUNSFIELD.items()}
    mr = np.abs((trunk() > -500) * (1000 + 200 * smooth_noise(trunk().shape)) + 20 * smooth_noise(trunk().shape, 1))
    scans |= {"mr": mr, "mr_unit": mr / mr.max()}
    for name, voxels in scans.items():
        save(tmp_path / "scans" / f"{name}.nii.gz", voxels)
    rows = "".join(f"{name},4,10,10,30,30\n" for name in scans)
    (tmp_path / "boxes.csv").write_text(f"case,slice,x0,y0,x1,y1\n{rows}")
    options = ["--boxes", tmp_path / "boxes.csv", "--preprocess", "medsam", "--samples", 2]
    cli("run", pth, tmp_path / "scans", "-o", tmp_path / "out", *options, code=1)
    for name, (_, cause) in NOT_HOUNSFIELD.items():
        case = record(tmp_path / "out", name)
        assert case["status"] == "failed" and cause in case["reasons"][0]
    for name in ("mr", "mr_unit"):
        assert "not taken for CT" in record(tmp_path / "out", name)["reasons"][-1]


def test_a_window_in_a_scans_own_values_shows_what_hounsfield_units_would():
    def shown(voxels, window):
        return to_bytes(Scan(voxels[None], Geometry.from_affine(voxels.shape, np.eye(4))), check_window(window))

    assert np.array_equal(shown(trunk() + 1024, "1064,400"), shown(trunk(), None))
    with pytest.raises(UncertaintyError, match="offset"):
        shown(trunk() + 1024, "abdomen")
