"""nnU-Net v2. Preprocessing, networks and resampling are nnU-Net's own; reading and the windows are ours."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import (
    determine_do_sep_z_and_axis,
    resample_data_or_seg_to_shape,
)
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.models.nnunet.axes import Axes
from monai_unc.models.nnunet.base import NnUNet, target_spacing, uncropped
from monai_unc.models.nnunet.choices import Choices
from monai_unc.models.nnunet.folds import V2_CHECKPOINTS, check_alike, find_checkpoints, first_stage
from monai_unc.models.nnunet.labelling import labels_by_channel, resized_labels
from monai_unc.models.nnunet.trainers import V2_TRAINERS
from monai_unc.models.nnunet.v2_plans import Plans
from monai_unc.models.nnunet.windows import EvenWindowInferer
from monai_unc.models.segmenter import OutputClass, Prepared, numbered_classes
from monai_unc.models.weights import load_checkpoint, load_weights
from monai_unc.runs.names import Case
from monai_unc.runs.records import hash_json
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.sweep import whole
from monai_unc.scans.scan import InputRequirements, Scan


@dataclass(eq=False, kw_only=True)
class NnUNetV2(NnUNet):
    plans: Plans

    def preprocess(self, scan: Scan, case: Case) -> Prepared:
        manager, configuration, labels = self.plans.manager, self.plans.configuration, self.plans.labels
        axes = Axes.of(scan.geometry, self.orientation)  # nnU-Net transposes by itself
        transposed = Axes.of(scan.geometry, self.orientation, manager.transpose_forward)
        target = target_spacing(transposed, configuration.spacing)
        coarse = self.previous_mask(scan, case)
        data, coarse, properties = DefaultPreprocessor(verbose=False).run_case_npy(
            axes.forward(scan.data),
            None if coarse is None else axes.forward(coarse).astype(np.int16),
            {"spacing": axes.spacing},
            manager,
            configuration,
            self.plans.dataset,
        )
        if not labels.has_regions:
            scan.notes += [
                f"{each.name} is {each.labels[0]} in the mask, as in nnU-Net's own, though dataset.json says {value}."
                for each, value in zip(self.classes, labels.all_labels, strict=True)
                if each.labels != (value,)
            ]
        if self.previous:
            data = np.concatenate([data, *(coarse == label for label in labels.foreground_labels)])

        box, shape = properties["bbox_used_for_cropping"], properties["shape_after_cropping_and_before_resampling"]

        image, from_scan = transposed.place(np.asarray(data, np.float32), box)
        regions = labels.regions_class_order if labels.has_regions else None

        def deliver(slabs: Iterable[Tensor]) -> np.ndarray:
            resize = configuration.resampling_fn_probabilities
            settings = {"order": 3, "order_z": 0, "force_separate_z": False} | resize.keywords
            if resize.func is resample_data_or_seg_to_shape and (settings["order"], settings["order_z"]) == (1, 0):
                threshold = settings.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD)
                _, thick = determine_do_sep_z_and_axis(
                    settings["force_separate_z"], target, transposed.spacing, threshold
                )
                cropped = resized_labels(slabs, image.shape[1:], shape, thick, regions)
            else:
                logits = whole(slabs, image.shape[1]).cpu()
                channels = (np.asarray(resize(each[None], shape, target, transposed.spacing))[0] for each in logits)
                cropped = labels_by_channel(channels, regions)
            return transposed.back(uncropped(cropped, transposed, box))

        return Prepared(image, from_scan, self.predictor, self.classes, deliver, takes_slabs=True)


def _classes(plans: Plans) -> tuple[OutputClass, ...]:
    named = [
        OutputClass(name, tuple(int(label) for label in np.atleast_1d(value)))
        for name, value in plans.dataset["labels"].items()
        if name != "ignore"
    ]
    if plans.labels.has_regions:
        return tuple(each for each in named if any(each.labels))
    # nnU-Net has a channel for each distinct value, and writes the channel's number even where the values have gaps.
    return numbered_classes(
        "_or_".join(each.name for each in named if each.labels == (value,)) for value in plans.labels.all_labels
    )


def load_v2(folder: Path, choices: Choices) -> NnUNet:
    checkpoints = find_checkpoints(folder, V2_CHECKPOINTS, choices.checkpoint, choices.folds)
    networks, trained, trusted = [], {}, set()
    for fold, path in checkpoints.items():
        checkpoint = load_checkpoint(path)
        if not isinstance(checkpoint, dict) or not {"init_args", "trainer_name", "network_weights"} <= set(checkpoint):
            raise UncertaintyError(f"{path} is not an nnU-Net v2 checkpoint.")
        trusted |= V2_TRAINERS.vouched_for(str(checkpoint["trainer_name"]), choices.trusted_trainers, path)
        mirror_axes = tuple(checkpoint.get("inference_allowed_mirroring_axes") or ())
        plans = Plans.read(folder, checkpoint["init_args"]["configuration"])
        trained[fold] = plans.configuration.configuration, mirror_axes
        check_alike(folder, trained)
        network = plans.build_network(checkpoint["trainer_name"])
        networks.append(load_weights(network, checkpoint["network_weights"], path).to(choices.device))
    previous = None
    if stage := plans.configuration.previous_stage_name:
        own = folder.resolve()
        beside = own.parent / f"{own.name.rpartition('__')[0]}__{Path(stage).name}"
        previous = load_v2(first_stage(own, beside), choices)
    dims = len(plans.configuration.patch_size)
    predictor = Predictor(
        tuple(networks),
        "sigmoid" if plans.labels.has_regions else "softmax",
        windows=EvenWindowInferer(plans.configuration.patch_size, rounded=True, step=choices.window_step),
        channels=plans.labels.num_segmentation_heads,
        mirror_axes=tuple(int(axis) + 3 - dims for axis in mirror_axes) if choices.mirroring else (),
        averages_mirrors=True,
        slice_axis=0 if dims == 2 else None,
        image_channels=len(plans.channel_names),
        autocast=True,
    )
    decisive = [plans.configuration.configuration, plans.manager.foreground_intensity_properties_per_channel]
    return NnUNetV2(
        family="nnunet_v2",
        needs=InputRequirements(len(plans.channel_names), dims),
        predictor=predictor,
        classes=_classes(plans),
        channel_names=plans.channel_names,
        folds=list(checkpoints),
        checkpoint=path.name,
        trusted_trainers=sorted(trusted),
        trained_ranges=plans.trained_ranges,
        trust_intensities=choices.trust_intensities,
        orientation=plans.reader_orientation or choices.orientation,
        window_step=choices.window_step,
        trained_spacing=plans.trained_spacing,
        ignore_label=plans.labels.ignore_label,
        plans_sha256=hash_json([*decisive, plans.manager.transpose_forward, plans.labels.regions_class_order]),
        previous=previous,
        plans=plans,
    )
