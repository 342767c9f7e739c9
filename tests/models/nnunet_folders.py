"""Tiny trained-model folders, whose networks nnU-Net's own code builds."""

import json

import numpy as np
import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager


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
