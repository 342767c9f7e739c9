"""nnU-Net v1, without its package. Cropping and resampling did not change, so those are as in v2."""

import ast
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from batchgenerators.augmentations.utils import resize_segmentation
from nnunetv2.preprocessing.resampling.default_resampling import (
    determine_do_sep_z_and_axis,
    resample_data_or_seg_to_shape,
)
from scipy import ndimage
from torch import Tensor

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import hash_json, read_json
from monai_unc.inferers.predictor import Predictor
from monai_unc.io.case import Case
from monai_unc.io.scan import InputRequirements, Scan
from monai_unc.metrics.boxes import box_shape
from monai_unc.models.nnunet.base import Axes, NnUNet, nonzero_box, target_spacing, uncropped, within_the_body
from monai_unc.models.nnunet.folds import (
    V1_CHECKPOINTS,
    V1_TRAINERS,
    Choices,
    check_alike,
    find_checkpoints,
    first_stage,
)
from monai_unc.models.nnunet.inputs import TrainedRange, TrainedSpacing, listed_names
from monai_unc.models.nnunet.resampling import resample, resized_labels
from monai_unc.models.nnunet.v1_plans import PlansV1
from monai_unc.models.nnunet.windows import EvenWindowInferer
from monai_unc.models.segmenter import Prepared, numbered_classes
from monai_unc.models.weights import build_with_weights, load_checkpoint, load_pickle

#: A postprocessing rule: a region's labels, and the size in mm³ from which a component stays beside the largest.
Rule = tuple[list[int], float | None]


def _read_rules(path: Path) -> list[Rule]:
    """Read the rules of a ``postprocessing.json``. A model without that file has none."""
    if not path.is_file():
        return []
    content = read_json(path)
    try:
        sizes = ast.literal_eval(content.get("min_valid_object_sizes", "None"))
        rules: list[Rule] = []
        for region in content["for_which_classes"]:
            key = tuple(region) if isinstance(region, list) else region
            rules.append((np.atleast_1d(region).tolist(), sizes[key] if sizes else None))
        return rules
    except (KeyError, TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise UncertaintyError(f"{path} is incomplete or damaged ({first_line(error)}).") from None


def _keep_largest(mask: np.ndarray, rules: list[Rule], voxel_volume: float) -> np.ndarray:
    """Remove, in place, all components of each rule's region but the largest and those of the rule's size.

    Components are connected by faces, and all that tie for largest stay. ``voxel_volume`` is in mm³.
    """
    for labels, min_volume in rules:
        region = np.isin(mask, labels)
        components = ndimage.label(region)[0][region]
        if len(components):
            sizes = np.bincount(components)
            keep = sizes == sizes.max()
            if min_volume is not None:
                keep |= sizes * voxel_volume >= min_volume
            mask[region] *= keep[components]
    return mask


@dataclass(eq=False, kw_only=True)
class NnUNetV1(NnUNet):
    """An nnU-Net v1, whose mask is postprocessed by the ``rules`` of its folder."""

    plans: PlansV1
    rules: list[Rule]

    def preprocess(self, scan: Scan, case: Case) -> Prepared:
        plans, device = self.plans, self.image_device
        axes = Axes.of(scan.geometry, self.orientation, plans.transpose)
        spacing = axes.spacing
        target = target_spacing(axes, plans.spacing)
        data = axes.forward(scan.data)
        box = nonzero_box(data)
        data = data[:, *box]
        cropped_shape = box_shape(box)
        shape = np.round(np.divide(spacing, target) * cropped_shape).astype(int).tolist()
        # Unlike v2, v1 resamples first and normalises afterwards.
        _, thick = determine_do_sep_z_and_axis(None, spacing, target)
        resized = resample(torch.tensor(data, device=device), shape, thick_axis=thick)
        inside = None
        if any(channel.masked for channel in plans.channels):
            body = resample_data_or_seg_to_shape(within_the_body(data), shape, spacing, target, True, 1, 0, None)
            inside = torch.from_numpy(body[0] >= 0).to(device)
        channels = [scheme.apply(channel, inside) for scheme, channel in zip(plans.channels, resized, strict=True)]
        if (coarse := self.previous_mask(scan, case)) is not None:
            # v1 trains on a cropped mask but predicts from an uncropped one, which is shifted. This follows training.
            coarse = resize_segmentation(axes.forward(coarse)[0][box], tuple(shape), order=1)
            channels += [torch.from_numpy(coarse == label).to(resized) for label in range(1, plans.classes)]
        # On the way back, v1 looks for the thick axis in the target spacing as if that were not transposed.
        _, thick = determine_do_sep_z_and_axis(None, spacing, np.take(target, plans.transpose))

        def deliver(slabs: Iterable[Tensor]) -> np.ndarray:
            mask = uncropped(resized_labels(slabs, shape, cropped_shape, thick), axes, box)
            return axes.back(_keep_largest(mask, self.rules, math.prod(spacing)))

        return Prepared(
            torch.stack(channels), *axes.place(shape, box), self.predictor, self.classes, deliver, takes_slabs=True
        )


def load_v1(folder: Path, choices: Choices) -> NnUNet:
    """Load the chosen folds of a v1 trained-model folder, and the first stage if it is a cascade."""
    checkpoints = find_checkpoints(folder, V1_CHECKPOINTS, choices.checkpoint, choices.folds)
    networks, trained, trusted = [], {}, set()
    for fold, path in checkpoints.items():
        sidecar = Path(f"{path}.pkl")
        description = load_pickle(sidecar)
        plans = trained[fold] = PlansV1.parse(sidecar, description)
        trusted |= V1_TRAINERS.vouched_for(description["name"], choices.trusted_trainers, path)
        check_alike(folder, trained)
        checkpoint = load_checkpoint(path)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise UncertaintyError(f"{path} is not an nnU-Net v1 checkpoint.")
        networks.append(build_with_weights(plans.build_network, checkpoint["state_dict"], path).to(choices.device))
    previous = None
    if plans.cascade:
        cascade = folder.resolve()
        task = cascade.parent
        lowres = task.parent.parent / "3d_lowres" / task.name / cascade.name.replace("CascadeFullRes", "")
        previous = load_v1(first_stage(cascade, lowres), choices)
    channel_names = listed_names(
        description["plans"].get("modalities") or dict(enumerate(channel.scheme for channel in plans.channels))
    )
    dims = len(plans.patch)
    rules = _read_rules(folder / "postprocessing.json")
    predictor = Predictor(
        tuple(networks),
        "softmax",
        windows=EvenWindowInferer(plans.patch, step=choices.window_step),
        channels=plans.classes,
        blend="probabilities",
        mirror_axes=tuple(range(3 - dims, 3)) if plans.mirrors and choices.mirroring else (),
        averages_mirrors=True,
        slice_axis=0 if dims == 2 else None,
        image_channels=len(plans.channels),
        autocast=True,
    )
    return NnUNetV1(
        family="nnunet_v1",
        needs=InputRequirements(len(plans.channels), dims),
        predictor=predictor,
        classes=numbered_classes(["background", *(f"class_{label}" for label in range(1, plans.classes))]),
        channel_names=channel_names,
        folds=list(checkpoints),
        checkpoint=path.name,
        trusted_trainers=sorted(trusted),
        trained_ranges={
            number: TrainedRange(name, channel.clip[0], channel.mean, channel.clip[1])
            for number, (name, channel) in enumerate(zip(channel_names, plans.channels, strict=True))
            if channel.scheme in ("CT", "CT2")
        },
        trust_intensities=choices.trust_intensities,
        orientation=choices.orientation,
        window_step=choices.window_step,
        trained_spacing=TrainedSpacing(min(plans.spacing), converts_nifti=True),
        plans_sha256=hash_json([asdict(plans), rules]),
        previous=previous,
        plans=plans,
        rules=rules,
    )
