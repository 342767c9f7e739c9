"""nnU-Net v2. Its plans, networks and normalisation are nnU-Net's own; reading, resampling and the windows are ours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from nnunetv2.preprocessing.resampling.default_resampling import (
    compute_new_shape,
    determine_do_sep_z_and_axis,
    resample_data_or_seg_to_shape,
)
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.files import hash_json
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.window_runner import join_slabs
from monai_unc.io.case import Case
from monai_unc.io.scan import InputRequirements, Scan
from monai_unc.metrics.boxes import box_shape
from monai_unc.models.nnunet.base import Axes, NnUNet, nonzero_box, target_spacing, uncropped, within_the_body
from monai_unc.models.nnunet.folds import (
    V2_CHECKPOINTS,
    V2_TRAINERS,
    Choices,
    check_alike,
    find_checkpoints,
    first_stage,
)
from monai_unc.models.nnunet.resampling import labels_by_channel, resample, resized_labels
from monai_unc.models.nnunet.v2_plans import PlansV2
from monai_unc.models.nnunet.windows import EvenWindowInferer
from monai_unc.models.segmenter import OutputClass, Prepared, numbered_classes
from monai_unc.models.weights import build_with_weights, load_checkpoint


@dataclass(eq=False, kw_only=True)
class NnUNetV2(NnUNet):
    """An nnU-Net v2, in one configuration of its plans."""

    plans: PlansV2

    def preprocess(self, scan: Scan, case: Case) -> Prepared:
        configuration, labels = self.plans.configuration, self.plans.labels
        device = self.image_device
        axes = Axes.of(scan.geometry, self.orientation, self.plans.manager.transpose_forward)
        spacing = axes.spacing
        target = target_spacing(axes, configuration.spacing)
        data = axes.forward(scan.data)
        box = nonzero_box(data)
        data = data[:, *box].astype(np.float32)
        cropped_shape = box_shape(box)
        shape = compute_new_shape(cropped_shape, spacing, target).tolist()
        body = within_the_body(data) if self.previous or any(configuration.use_mask_for_norm) else None
        if (coarse := self.previous_mask(scan, case)) is not None:
            coarse = axes.forward(coarse)[:, *box].astype(np.int16)
            body = np.where(coarse > 0, coarse, np.asarray(body))
        self._normalise(data, None if body is None else body[0])
        if usual := _usual_resampling(configuration.resampling_fn_data, spacing, target):
            image = resample(torch.from_numpy(data).to(device), shape, **usual)
        else:
            image = torch.as_tensor(configuration.resampling_fn_data(data, shape, spacing, target)).to(device).float()
        if self.previous:
            coarse = np.asarray(configuration.resampling_fn_seg(body, shape, spacing, target))
            prompts = np.concatenate([coarse == label for label in labels.foreground_labels])
            image = torch.cat([image, torch.from_numpy(prompts).to(image)])
        scan.notes += self._notes_on_renumbering()
        regions = labels.regions_class_order if labels.has_regions else None

        def deliver(slabs: Iterable[Tensor]) -> np.ndarray:
            resize = configuration.resampling_fn_probabilities
            back = _usual_resampling(resize, target, spacing)
            if back and (back["order"], back["thick_order"]) == (1, 0):
                cropped = resized_labels(slabs, shape, cropped_shape, back["thick_axis"], regions)
            else:
                logits = join_slabs(slabs, shape[0]).cpu()
                channels = (np.asarray(resize(channel[None], cropped_shape, target, spacing))[0] for channel in logits)
                cropped = labels_by_channel(channels, regions)
            return axes.back(uncropped(cropped, axes, box))

        return Prepared(image, *axes.place(shape, box), self.predictor, self.classes, deliver, takes_slabs=True)

    def _normalise(self, data: np.ndarray, body: np.ndarray | None) -> None:
        """Normalise each channel in place. ``body`` is negative outside the image, if any channel asks for that."""
        configuration = self.plans.configuration
        intensities = self.plans.manager.foreground_intensity_properties_per_channel
        for number, channel in enumerate(data):
            scheme = getattr(default_normalization_schemes, configuration.normalization_schemes[number])
            data[number] = scheme(configuration.use_mask_for_norm[number], intensities[str(number)]).run(channel, body)

    def _notes_on_renumbering(self) -> list[str]:
        """Return a note for each class whose label in the mask is not the one in ``dataset.json``."""
        if self.plans.labels.has_regions:
            return []
        return [
            f"{kind.name} is {kind.labels[0]} in the mask, as in nnU-Net's own, though dataset.json says {value}."
            for kind, value in zip(self.classes, self.plans.labels.all_labels, strict=True)
            if kind.labels != (value,)
        ]


def _usual_resampling(function: Any, spacing: Sequence[float], target: Sequence[float]) -> dict[str, Any] | None:
    """Return the arguments with which `resample` does what this function of the plans does. None if it cannot."""
    settings = {"order": 3, "order_z": 0, "force_separate_z": False} | function.keywords
    if function.func is not resample_data_or_seg_to_shape or settings.get("is_seg") or not settings["order"]:
        return None
    threshold = settings.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD)
    _, thick = determine_do_sep_z_and_axis(settings["force_separate_z"], spacing, target, threshold)
    return {"order": settings["order"], "thick_axis": thick, "thick_order": settings["order_z"]}


def _classes(plans: PlansV2) -> tuple[OutputClass, ...]:
    """Return the class of each output channel, which is a region or a label of ``dataset.json``."""
    named = [
        OutputClass(name, tuple(int(label) for label in np.atleast_1d(value)))
        for name, value in plans.dataset["labels"].items()
        if name != "ignore"
    ]
    if plans.labels.has_regions:
        return tuple(kind for kind in named if any(kind.labels))
    # nnU-Net has a channel for each distinct value, and writes the channel's number even where the values have gaps.
    return numbered_classes(
        "_or_".join(kind.name for kind in named if kind.labels == (value,)) for value in plans.labels.all_labels
    )


def load_v2(folder: Path, choices: Choices) -> NnUNet:
    """Load the chosen folds of a v2 trained-model folder, and the first stage if it is a cascade."""
    checkpoints = find_checkpoints(folder, V2_CHECKPOINTS, choices.checkpoint, choices.folds)
    networks, trained, trusted = [], {}, set()
    for fold, path in checkpoints.items():
        checkpoint = load_checkpoint(path)
        if not isinstance(checkpoint, dict) or not {"init_args", "trainer_name", "network_weights"} <= set(checkpoint):
            raise UncertaintyError(f"{path} is not an nnU-Net v2 checkpoint.")
        trusted |= V2_TRAINERS.vouched_for(str(checkpoint["trainer_name"]), choices.trusted_trainers, path)
        mirror_axes = tuple(checkpoint.get("inference_allowed_mirroring_axes") or ())
        plans = PlansV2.read(folder, checkpoint["init_args"]["configuration"])
        trained[fold] = plans.configuration.configuration, mirror_axes
        check_alike(folder, trained)
        build = partial(plans.build_network, checkpoint["trainer_name"])
        networks.append(build_with_weights(build, checkpoint["network_weights"], path).to(choices.device))
    previous = None
    if stage := plans.configuration.previous_stage_name:
        cascade = folder.resolve()
        lowres = cascade.parent / f"{cascade.name.rpartition('__')[0]}__{Path(stage).name}"
        previous = load_v2(first_stage(cascade, lowres), choices)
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
