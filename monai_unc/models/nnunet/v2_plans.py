"""Reading nnU-Net v2's plans. They name classes and functions that nnU-Net imports and calls, so each is checked."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import read_json
from monai_unc.models.nnunet.inputs import TrainedRange, TrainedSpacing, listed_names
from monai_unc.per_thread import ignoring_warnings

_UNETS = "dynamic_network_architectures.architectures"
_NETWORKS = {
    "PlainConvUNet": f"{_UNETS}.unet.PlainConvUNet",
    "ResidualEncoderUNet": f"{_UNETS}.unet.ResidualEncoderUNet",
}
_LAYERS = (
    *(f"{kind}{dims}d" for kind in ("Conv", "InstanceNorm", "BatchNorm", "Dropout") for dims in (2, 3)),
    *("Dropout", "LeakyReLU", "ReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish"),
)
_ALLOWED_LAYERS = {f"{module}.{name}" for name in _LAYERS for module in ("torch.nn", getattr(nn, name).__module__)}
_RESAMPLERS = {"resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"}
_NORMALISERS = {f"{kind}Normalization" for kind in ("ZScore", "CT", "No", "RescaleTo01", "RGBTo01")}
#: Each reader, and the axis order that it brings scans to.
_READERS = {
    "SimpleITKIO": None,
    "NibabelIO": None,
    "NaturalImage2DIO": None,
    "Tiff3DIO": None,
    "SimpleITKIOWithReorient": "RAS",
    "NibabelIOWithReorient": "RAS",
}


@dataclass(frozen=True)
class PlansV2:
    """One configuration of a folder's plans, in nnU-Net's own classes."""

    manager: Any
    configuration: Any
    labels: Any
    dataset: dict[str, Any]
    reader_orientation: str | None

    @classmethod
    def read(cls, folder: Path, name: str) -> "PlansV2":
        """Read the configuration ``name`` from a folder's ``plans.json``, with the labels of its ``dataset.json``."""
        path = folder / "plans.json"
        content = read_json(path)
        dataset = read_json(folder / "dataset.json")
        try:
            manager = PlansManager({"label_manager": "LabelManager", **content})  # without one, it prints a line
            with ignoring_warnings(UserWarning):  # that the plans have the old format
                configuration = manager.get_configuration(name)
                _check_names(path, content, configuration.configuration)
                labels = manager.get_label_manager(dataset)
            if labels.has_regions and (unlisted := set(labels.regions_class_order) - {0, *labels.all_labels}):
                raise UncertaintyError(
                    f"The regions_class_order in {folder / 'dataset.json'} paints {min(unlisted)}, which is in none of "
                    "its labels; correct the file."
                )
            return cls(manager, configuration, labels, dataset, _READERS[content["image_reader_writer"]])
        except UncertaintyError:
            raise
        except (KeyError, TypeError, AttributeError, AssertionError, RuntimeError, ValueError) as error:
            raise UncertaintyError(
                f"The plans.json or dataset.json in {folder} is incomplete or damaged ({first_line(error)})."
            ) from None

    @property
    def channel_names(self) -> tuple[str, ...]:
        return listed_names(self.dataset.get("channel_names") or self.dataset["modality"])

    @property
    def trained_ranges(self) -> dict[int, TrainedRange]:
        """The training scans' intensities for each channel that has CT normalisation or none, by its number."""
        ranges = {}
        for number, (name, scheme) in enumerate(
            zip(self.channel_names, self.configuration.normalization_schemes, strict=False)
        ):
            clips = scheme == "CTNormalization"
            stats = self.manager.foreground_intensity_properties_per_channel.get(str(number), {})
            if clips or (scheme == "NoNormalization" and "percentile_99_5" in stats):
                low, high = stats["percentile_00_5"], stats["percentile_99_5"]
                ranges[number] = TrainedRange(name, low, stats["mean"], high, clips)
        return ranges

    @property
    def trained_spacing(self) -> TrainedSpacing:
        by_nibabel = self.manager.plans["image_reader_writer"].startswith("Nibabel")
        return TrainedSpacing(min(self.configuration.spacing), converts_nifti=not by_nibabel)

    def build_network(self, trainer: str) -> nn.Module:
        """Build the untrained network of the plans, without deep supervision.

        Trainers are never imported. Of nnU-Net's own U-Net trainers, only one departs from the plans.
        """
        settings = dict(self.configuration.network_arch_init_kwargs)
        if trainer == "nnUNetTrainerBN":
            settings["norm_op"] = f"torch.nn.BatchNorm{len(self.configuration.patch_size)}d"
            settings["norm_op_kwargs"] = {"eps": 1e-5, "affine": True}
        return get_network_from_plans(
            _NETWORKS[self.configuration.network_arch_class_name.rpartition(".")[2]],
            settings,
            self.configuration.network_arch_init_kwargs_req_import,
            determine_num_input_channels(self.manager, self.configuration, self.dataset),
            self.labels.num_segmentation_heads,
            allow_init=False,
            deep_supervision=False,
        )


def _check_names(path: Path, plans: dict[str, Any], configuration: dict[str, Any]) -> None:
    """Refuse plans that name a class or a function which is not on our lists."""

    def check(role: str, name: Any, allowed: Collection[str]) -> None:
        if not isinstance(name, str) or name not in allowed:
            raise UncertaintyError(f"{path} is refused: its {role} {name!r} is not one that monai-unc allows.")

    architecture = configuration["architecture"]
    old_place = f"{_UNETS}.residual_unet.ResidualEncoderUNet"
    check("network", architecture["network_class_name"], {*_NETWORKS.values(), old_place})
    for key in architecture["_kw_requires_import"]:
        if architecture["arch_kwargs"][key] is not None:
            check(key, architecture["arch_kwargs"][key], _ALLOWED_LAYERS)
    for kind in ("data", "seg", "probabilities"):
        check("resampler", configuration[f"resampling_fn_{kind}"], _RESAMPLERS)
    for scheme in configuration["normalization_schemes"]:
        check("normalisation", scheme, _NORMALISERS)
    check("preprocessor", configuration["preprocessor_name"], {"DefaultPreprocessor"})
    check("label manager", plans.get("label_manager", "LabelManager"), {"LabelManager"})
    check("reader", plans["image_reader_writer"], _READERS)
