"""Opening our embedded bundle, and someone's copy of one of our bundles.

A copy may have been edited in any way: its settings, its handlers, or how it loads its weights. So its whole config is
evaluated as MONAI would do it.
"""

from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_unc.models.bundle.folder import bundle_metadata, opening, read_config, same_random_state
from monai_unc.models.bundle.loader import Bundle
from monai_unc.models.bundle.loading import Loading
from monai_unc.models.bundle.scripts import Scripts
from monai_unc.models.weights import load_file


def load_embedded(folder: Path, *, device: torch.device) -> Bundle:
    """Build the ``segmenter`` of the embedded bundle's config, with the weights beside it."""
    config = read_config(folder / "configs" / "inference.json")
    parser = ConfigParser({"_meta_": bundle_metadata(folder), **config, "imports": [], "network": "@network_def"})
    with same_random_state():
        bundle = parser.get_parsed_content("segmenter")
    network = bundle.predictor.networks[0]
    load_file(network, folder / "models" / "model.pt")
    network.to(device)
    return bundle


def is_own_config(config: Mapping[str, Any]) -> bool:
    return "segmenter" in config and "monai_unc" in f"{config.get('imports')} {config.get('evaluator')}"


def settings_of(config: Mapping[str, Any]) -> Collection[str]:
    """The ids with plain values that the config's model is built from."""
    plain = [name for name, value in config.items() if "_target_" not in str(value) and not str(value).startswith("$")]
    return [name for name in plain if f"@{name}" in str(config.get("segmenter")) and name != "_meta_"]


def evaluator_of_copy(folder: Path, config: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    """The config's evaluator, without cases and with its weights loaded.

    The settings enter as finished values, so a path that holds ``$``, ``@`` or ``#`` is never parsed.
    """
    with opening(folder), Scripts(folder).importable(), closing(Loading()) as loading:
        parser = ConfigParser({"_meta_": bundle_metadata(folder), "initialize": [], **config})
        parser.parse()
        given = {"bundle_root": str(folder.resolve()), "dataset_dir": None, "output_dir": None, **settings}
        parser.ref_resolver.resolved_content.update(given)
        parser.get_parsed_content("initialize")
        evaluator = parser.get_parsed_content("evaluator")
        evaluator.load_weights()
        if isinstance(bundle := evaluator.segmenter, Bundle):
            bundle.loading = loading
            bundle.check_weights()
    return evaluator
