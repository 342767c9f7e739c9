"""Tiny trained-model folders, whose networks nnU-Net's own code builds."""

import json
import pickle

import numpy as np
import torch
from nnunet.training.model_restore import restore_model
from nnunet.training.network_training import nnUNetTrainerV2_CascadeFullRes
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from monai_unc import find_cases
from monai_unc.io.read import read_scan
from tests.support import oblique_affine, own_output, save, smooth_noise


def write_case(folder, channels=1, border=True):
    """An oblique LPS scan in ``_0000`` files, by default with a border of zeros to crop."""
    affine = oblique_affine([-1.0, -1.1, 2.5])
    margins = [(2, 0), (1, 3), (0, 1)] if border else 0
    volumes = [np.pad(smooth_noise((22, 26, 11), seed) * 20 + 100, margins) for seed in range(channels)]
    return [save(folder / f"scan_{channel:04}.nii.gz", voxels, affine) for channel, voxels in enumerate(volumes)]


def unperturbed(model, path):
    """A model's own output on the network's grid."""
    (case,) = find_cases(path)
    prepared = model.prepare(read_scan(case.files, model.needs), case)
    return own_output(prepared.predictor, prepared.image)


def configuration(patch, spacing, *, channels=1, residual=False, old=False):
    dims = len(patch)
    kernels, strides = [[3] * dims] * 3, [[1] * dims, [2] * dims, [2] * dims]
    result = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch,
        "spacing": spacing,
        "normalization_schemes": ["ZScoreNormalization", "CTNormalization", "RGBTo01Normalization"][:channels],
        "use_mask_for_norm": [True] * channels,
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        result[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        settings = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        result[f"resampling_fn_{kind}_kwargs"] = settings
    if old:
        return result | {
            "UNet_class_name": "PlainConvUNet",
            "UNet_base_num_features": 4,
            "unet_max_num_features": 8,
            "n_conv_per_stage_encoder": [1, 1, 1],
            "n_conv_per_stage_decoder": [1, 1],
            "num_pool_per_axis": [2] * dims,
            "pool_op_kernel_sizes": strides,
            "conv_kernel_sizes": kernels,
        }
    network = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    result["architecture"] = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
        "arch_kwargs": {
            "n_stages": 3,
            "features_per_stage": [4, 8, 8],
            "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
            "kernel_sizes": kernels,
            "strides": strides,
            "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 1, 1],
            "n_conv_per_stage_decoder": [1, 1],
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
    return result


def v2_folder(
    root,
    name="3d_fullres",
    *,
    configurations=None,
    channels=1,
    folds=(0,),
    mirror=(0,),
    trainer="nnUNetTrainer",
    plans=None,
    dataset=None,
):
    folder = root / f"{trainer}__nnUNetPlans__{name}"
    intensities = {"mean": 90.0, "std": 25.0, "percentile_00_5": 40.0, "percentile_99_5": 150.0}
    plans = {
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {str(channel): intensities for channel in range(channels)},
        "configurations": configurations or {name: configuration([8, 16, 12], [2.0, 1.2, 1.2], channels=channels)},
        **(plans or {}),
    }
    dataset = {
        "channel_names": {str(channel): "MR" for channel in range(channels)},
        "labels": {"background": 0, "outer": 1, "inner": 2},
        "file_ending": ".nii.gz",
        **(dataset or {}),
    }
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    manager = PlansManager(plans)
    chosen = manager.get_configuration(name)
    inputs = determine_num_input_channels(manager, chosen, dataset)
    outputs = manager.get_label_manager(dataset).num_segmentation_heads
    for seed, fold in enumerate(folds):
        torch.manual_seed(seed)
        network = recursive_find_trainer_class_by_name(trainer).build_network_architecture(
            manager, chosen, inputs, outputs, enable_deep_supervision=True
        )
        network(torch.randn(2, inputs, *chosen.patch_size))  # gives batch norm some statistics
        head = network.decoder.seg_layers[-1]  # without these offsets, no class wins everywhere
        head.weight.data -= head.weight.data.mean(dim=1, keepdim=True)
        head.bias.data.zero_()
        checkpoint = {
            "network_weights": network.state_dict(),
            "init_args": {"configuration": name},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror,
            "_best_ema": np.float64(0.5),
            "logging": {"train_losses": [np.float32(0.1), np.array(0.2, np.float32)]},
        }
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def v1_stage(patch, spacing, strides=None, kernels=None):
    strides = strides or [[2] * len(patch)] * 2
    return {
        "batch_size": 2,
        "patch_size": np.array(patch),
        "current_spacing": np.array(spacing),
        "num_pool_per_axis": (np.array(strides) == 2).sum(axis=0).tolist(),
        "pool_op_kernel_sizes": strides,
        "conv_kernel_sizes": kernels or [[3] * len(patch)] * (len(strides) + 1),
        "do_dummy_2D_data_aug": False,
    }


def v1_plans(stages, schemes=("CT",), masked=False, transpose=(0, 1, 2)):
    liver = {"percentile_00_5": np.float32(-17), "percentile_99_5": 201.0, "mean": np.float32(99.4), "sd": 39.39}
    return {
        "num_modalities": len(schemes),
        "num_classes": 2,
        "all_classes": [1, 2],
        "base_num_features": 4,
        "normalization_schemes": dict(enumerate(schemes)),
        "use_mask_for_norm": dict.fromkeys(range(len(schemes)), masked),
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "dataset_properties": {"intensityproperties": dict.fromkeys(range(len(schemes)), liver)},
        "plans_per_stage": dict(enumerate(stages)),
        "keep_only_largest_region": None,
        "min_region_size_per_class": None,
        "data_identifier": "nnUNetData_plans_v2.1",
    }


def v1_folder(root, plans, name="3d_fullres", *, stage=0, folds=(0,), postprocessing=None):
    """In the layout of the official archives."""
    trainer_name = "nnUNetTrainerV2CascadeFullRes" if "cascade" in name else "nnUNetTrainerV2"
    folder = root / name / "Task999_Test" / f"{trainer_name}__nnUNetPlansv2.1"
    arguments = (str(folder / "plans.pkl"), 0, str(folder), str(root), False, stage, False, False)
    nnUNetTrainerV2_CascadeFullRes.network_training_output_dir = str(root)  # else read from RESULTS_FOLDER
    for fold in folds:
        checkpoint = folder / f"fold_{fold}" / "model_final_checkpoint.model"
        checkpoint.parent.mkdir(parents=True)
        (folder / "plans.pkl").write_bytes(pickle.dumps(plans, 3))
        sidecar = checkpoint.with_suffix(".model.pkl")
        sidecar.write_bytes(pickle.dumps({"init": arguments, "name": trainer_name, "plans": plans}, 3))
        trainer = restore_model(str(sidecar))
        trainer.initialize(False)
        torch.manual_seed(fold)
        trainer.initialize_network()
        state = {f"module.{key}": tensor for key, tensor in trainer.network.state_dict().items()}
        torch.save({"state_dict": state, "epoch": 0, "plot_stuff": ([], [], [], [np.float32(1)])}, checkpoint)
    if postprocessing:
        (folder / "postprocessing.json").write_text(json.dumps(postprocessing))
    return folder
