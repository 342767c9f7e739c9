"""Opening a bundle's folder as a `Segmenter`: someone else's, our embedded one, or a copy of one of ours.

A copy may have been edited in any way: its settings, its handlers, or how it loads its weights. So its whole config is
evaluated as MONAI would do it.

A config runs arbitrary code, which must leave the process as it was. ``os.chdir`` is replaced meanwhile, because the
working folder alone does not show whether this thread or another one changed it.
"""

import os
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import handlers
from monai.bundle import ConfigParser
from monai.engines.workflow import Events
from monai.utils import misc

from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.files import inference_config
from monai_unc.metrics.statistics import Activation
from monai_unc.models.bundle.loader import Bundle, load_bundle
from monai_unc.models.bundle.loading import TURN, Loading, Scripts, as_refusal
from monai_unc.models.segmenter import Segmenter
from monai_unc.models.weights import load_file
from monai_unc.per_thread import replaced, silenced

#: The ids that a config must have.
_PARTS = ("network", "preprocessing", "inferer", "postprocessing")
#: The arguments of its evaluator that are kept, with their defaults.
_AMP = {"amp": False, "amp_kwargs": None}
#: Replaces the bundle's evaluator. It has no scans, and is started only so that the handlers load the weights.
_STAND_IN_EVALUATOR = {
    "_target_": "monai.engines.SupervisedEvaluator",
    "device": "@device",
    "val_data_loader": [0],
    "network": "@network",
    "inferer": "@inferer",
    "val_handlers": "@handlers",
}


def read_config(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML config as it is written, without evaluating anything."""
    try:
        content = ConfigParser.load_config_file(path)
    except Exception as error:
        raise UncertaintyError(f"Cannot read {path}: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise UncertaintyError(f"{path} must hold names and their values.")
    return content


def open_bundle(
    folder: Path,
    *,
    device: torch.device,
    activation: Activation | None = None,
    mirror_axes: Sequence[int] | None = None,
    classes: Mapping[str, int | Sequence[int]] | None = None,
) -> Segmenter:
    """Load the bundle's model onto the device, with the weights that its ``initialize`` and ``handlers`` load.

    Nothing is printed or written, and the random generators, ``sys.path`` and the module ``scripts`` stay as they
    were. The other arguments are those of `load_bundle`.
    """
    folder = folder.resolve()
    scripts = Scripts(folder)
    with _opening(folder), silenced(), scripts.importable(), closing(Loading()) as loading:
        parser = _parser(folder, device)
        steps = parser.get("initialize", [])
        step_ids = [f"initialize::{n}" for n in range(len(steps))] if isinstance(steps, list) else ["initialize"]
        for name in step_ids:
            parser.get_parsed_content(name)
        parser.get_parsed_content("evaluator").fire_event(Events.STARTED)
        network, preprocessing, inferer, postprocessing = map(parser.get_parsed_content, _PARTS)
        bundle = load_bundle(
            network,
            preprocessing,
            inferer,
            postprocessing,
            metadata=_bundle_metadata(folder),
            activation=activation,
            mirror_axes=mirror_axes,
            classes=classes,
            **{name: parser.get_parsed_content(f"evaluator::{name}") for name in _AMP},
            loading=loading,
            parser=parser,
        )
        network.to(device).eval()
        bundle.check_weights()
    if scripts.modules:
        bundle.run_within(scripts.importable)
    return bundle


@contextmanager
def _opening(folder: Path) -> Iterator[None]:
    """Guard a bundle's own code: random state and working folder are restored, and an error becomes one sentence."""
    try:
        with _same_random_state(), _same_folder():
            yield
    except Exception as error:
        cause = root_cause(error)
        raise as_refusal(error) or UncertaintyError(
            f"The bundle {folder} cannot be opened ({type(cause).__name__}: {first_line(cause)}); correct its config."
        ) from error


def _bundle_metadata(folder: Path) -> dict[str, Any]:
    """Read the bundle's ``metadata.json``. Empty if it has none."""
    path = folder / "configs" / "metadata.json"
    return read_config(path) if path.is_file() else {}


def _parser(folder: Path, device: torch.device) -> ConfigParser:
    """Parse the bundle's inference config with our device and evaluator, and without its reporting handlers."""
    if (path := inference_config(folder)) is None:
        raise UncertaintyError(f"{folder} has no configs/inference.json or .yaml; give the folder of a MONAI bundle.")
    config = read_config(path)
    if missing := [name for name in _PARTS if name not in config]:
        raise UncertaintyError(f"{path} has no `{missing[0]}`; give it the ids {', '.join(_PARTS)}.")
    _disable_reporting(config)
    own = config["evaluator"] if isinstance(config.get("evaluator"), dict) else {}
    evaluator = _STAND_IN_EVALUATOR | {name: own.get(name, default) for name, default in _AMP.items()}
    overrides = {"bundle_root": "", "device": device, "evaluator": evaluator}
    parser = ConfigParser({"_meta_": _bundle_metadata(folder), "handlers": [], **config, **overrides})
    parser.parse()
    parser.ref_resolver.resolved_content["bundle_root"] = str(folder)  # in the config, a `$` or `@` would be parsed
    return parser


def _disable_reporting(config: Any) -> None:
    """Disable MONAI's handlers and savers throughout a config, in place.

    Only ``CheckpointLoader`` loads weights, and some of the others make folders as soon as they are built.
    """
    if isinstance(config, dict):
        name = str(config.get("_target_")).removeprefix("monai.handlers.")
        if name.endswith(("Handler", "Saver")) and hasattr(handlers, name):
            config["_disabled_"] = True
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            _disable_reporting(child)


@contextmanager
def _same_folder() -> Iterator[None]:
    """Return to the working folder if this thread leaves it."""
    with ExitStack() as stack:

        def change_folder(original: Any, path: Any) -> None:
            stack.callback(original, Path.cwd())
            original(path)

        with replaced(os, "chdir", change_folder):
            yield


@contextmanager
def _same_random_state() -> Iterator[None]:
    """Restore the random generators and the determinism settings afterwards.

    Building a network draws numbers, and many bundles call ``set_determinism``. Threads take turns, since each would
    otherwise save and put back the other's temporary state.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with TURN, ExitStack() as stack, torch.random.fork_rng(gpus):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for owner, name in (
            (misc, "_seed"),
            (torch.backends.cudnn, "deterministic"),
            (torch.backends.cudnn, "benchmark"),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
        yield


def load_embedded(folder: Path, *, device: torch.device) -> Bundle:
    """Build the ``segmenter`` of the embedded bundle's config, with the weights beside it."""
    config = read_config(folder / "configs" / "inference.json")
    parser = ConfigParser({"_meta_": _bundle_metadata(folder), **config, "imports": [], "network": "@network_def"})
    with _same_random_state():
        bundle = parser.get_parsed_content("segmenter")
    network = bundle.predictor.networks[0]
    load_file(network, folder / "models" / "model.pt")
    network.to(device)
    return bundle


def is_own_config(config: Mapping[str, Any]) -> bool:
    """Whether this is the config of one of our bundles, or of a copy of one."""
    return "segmenter" in config and "monai_unc" in f"{config.get('imports')} {config.get('evaluator')}"


def settings_of(config: Mapping[str, Any]) -> Collection[str]:
    """Return the ids with plain values that the config's model is built from."""
    plain = [name for name, value in config.items() if "_target_" not in str(value) and not str(value).startswith("$")]
    return [name for name in plain if f"@{name}" in str(config.get("segmenter")) and name != "_meta_"]


def evaluator_of_copy(folder: Path, config: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    """Build the evaluator of a copy of one of our bundles, without cases and with its weights loaded.

    The settings enter as finished values, so a path that holds ``$``, ``@`` or ``#`` is never parsed.
    """
    with _opening(folder), Scripts(folder).importable(), closing(Loading()) as loading:
        parser = ConfigParser({"_meta_": _bundle_metadata(folder), "initialize": [], **config})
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
