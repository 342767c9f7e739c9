"""What the overlay config calls to take over its host bundle's cases, and to watch the host load its weights.

The watching must begin before the host's ``initialize``. A config cannot wrap another's ids or put a step in front of
them, and the only thing that MONAI evaluates earlier is an import. So ``from monai_unc.engine.overlay import loading``
begins it. Importing this module alone begins nothing.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from monai.bundle import ConfigParser
from torch.utils.data import Dataset

from monai_unc.engine import launch
from monai_unc.engine.evaluator import UncertaintyEvaluator
from monai_unc.errors import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.models.bundle.loader import Bundle
from monai_unc.models.bundle.loading import Loading, nearest_caller
from monai_unc.runs.search import find_cases


def __getattr__(name: str) -> Loading:
    """Begin the `Loading` that the overlay hands to its segmenter, which closes it."""
    if name != "loading":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with suppress(UncertaintyError):  # MONAI hides the errors of imports; the evaluator raises this one again
        launch.start()
    return Loading()


def evaluator(
    *, segmenter: Bundle, handlers: Sequence[Any], sampling: Mapping[str, Any], **_of_the_host: Any
) -> UncertaintyEvaluator:
    """Build our evaluator in the place of the host's, whose arguments the overlay is merged into to keep ``amp``."""
    return launch.evaluator(segmenter, _cases(segmenter), handlers, launch.OVERLAY_PREFIX, sampling)


def _cases(segmenter: Bundle) -> list[Case]:
    """Return the host's own cases. If it finds no scan in ``dataset_dir``, search there as ``monai-unc run`` does."""
    folder, output = launch.config_value("dataset_dir"), launch.config_value("output_dir")
    typed = launch.typed_options()
    parser = nearest_caller(ConfigParser)
    assert parser is not None
    searchable = folder is not None and not typed.keys() & {"datalist", "dataset#data"}
    if searchable and not _host_can_search(parser, folder):
        return launch.cases(folder, output)
    try:
        datalist = [_images_of(entry, segmenter.preprocessing.keys) for entry in _datalist(parser)]
        cases = find_cases(datalist) if datalist else []
    except Exception:  # the host's expressions may fail in any way on a folder that is laid out otherwise
        if not searchable:
            raise
        cases = []
    if not searchable or any(path.exists() for case in cases for path in case.files):
        return cases
    cases = launch.cases(folder, output)
    if "dataset" in parser or "dataloader" in parser:
        print(f"The bundle finds no cases of its own in {folder}, so all scans there are taken.", file=sys.stderr)
    return cases


def _host_can_search(parser: ConfigParser, folder: Any) -> bool:
    """Whether ``dataset_dir`` is a folder that reaches the host's config as it was meant, and ``series`` is not set."""
    meant = launch.path("dataset_dir", folder)
    is_ignored = "dataset_dir" in launch.typed_options() and "@dataset_dir" not in str(parser.get())
    is_whole = os.path.normpath(str(folder)) == os.path.normpath(meant)
    return is_whole and not (is_ignored or meant.is_file() or launch.config_value("series"))


def _datalist(parser: ConfigParser) -> list[Any]:
    """Return the entries of the host's dataset, if possible without building it, which could cache every scan."""
    name = next((name for name in ("dataloader", "dataset") if name in parser), None)
    if name is None:
        return []
    while True:
        written = parser.get(name)
        if isinstance(written, str) and written.startswith("@"):
            name = written[1:]
        elif isinstance(written, dict) and (inner := written.keys() & {"dataset", "data"}):
            name = f"{name}#{min(inner)}"
        else:
            break
    data = parser.get_parsed_content(name)
    data = data if isinstance(data, Dataset) else getattr(data, "dataset", data)
    while isinstance(data, Dataset):
        if not hasattr(data, "data"):
            raise UncertaintyError(f"The bundle's {type(data).__name__} has no list of scans; pass --dataset_dir.")
        data = data.data
    return [data] if isinstance(data, str) else list(data)


def _images_of(entry: Any, keys: Sequence[Any]) -> Any:
    """Return the files that a datalist's entry has under the keys of the host's ``LoadImaged``, in their order."""
    if not isinstance(entry, Mapping):
        return entry
    images = [entry.get(key) for key in keys]
    return [path for image in images for path in (image if isinstance(image, list | tuple) else [image])]
