"""What a bundle's ``metadata.json`` says of its input and output."""

import re
from collections.abc import Mapping
from typing import Any

from monai_unc.measures.statistics import Activation
from monai_unc.models.hounsfield import check_hounsfield
from monai_unc.models.segmenter import OutputClass, numbered_classes
from monai_unc.scans.scan import Scan

_CT = re.compile(r"(?<![a-z])(ct|cta|cect|computed tomography)(?![a-z])", re.IGNORECASE)
_UNSTATED = ("", "n/a", "none", "unknown")


class Metadata:
    def __init__(self, content: Mapping[str, Any] | None) -> None:
        formats = (content or {}).get("network_data_format", {})
        self._input, self._output = _first(formats.get("inputs")), _first(formats.get("outputs"))
        self.input_channels: int | None = self._input.get("num_channels")

    def classes(self, activation: Activation) -> tuple[OutputClass, ...]:
        listed = _channel_names(self._output)
        if activation == "softmax":
            return numbered_classes(listed)
        return numbered_classes(listed[1:] if self._output.get("num_channels") == len(listed) - 1 else listed, first=1)

    def check_units(self, scan: Scan, *, one_key_each: bool) -> None:
        """Refuse a scan that is not in Hounsfield units where the bundle takes a CT.

        The modality outranks the format: the zoo's whole-brain MRI bundle says ``hounsfield``.
        """
        modality = str(self._input.get("modality") or "")
        hounsfield = str(self._input.get("format")).lower() == "hounsfield"
        if not (_CT.search(modality) or (hounsfield and modality.lower() in _UNSTATED)):
            return
        if scan.geometry.is_picture and not hounsfield:
            return  # a model for slices that were windowed and saved as pictures
        names = _channel_names(self._input)
        if len(names) != len(scan.data):
            names = re.split(r"\s*[/,+&]\s*", modality)
        named = [each for name, each in zip(names, scan.data, strict=False) if _CT.search(name)]
        if len(names) == len(scan.data) and named:
            channels = named
        else:  # further channels may be prompts or priors
            channels = list(scan.data if one_key_each and len(names) == 1 else scan.data[:1])
        for channel in channels:
            check_hounsfield(channel)


def _first(tensors: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return next(iter((tensors or {}).values()), {})


def _channel_names(tensor: Mapping[str, Any]) -> list[str]:
    names = tensor.get("channel_def") or {}
    if set(names) != {str(channel) for channel in range(len(names))}:
        return []
    return [str(names[str(channel)]) for channel in range(len(names))]
