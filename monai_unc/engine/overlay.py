"""The entry point of the overlay config, which runs before the host bundle's ``initialize``.

A config cannot wrap another's ids, and the only thing that MONAI evaluates before them is an import. So importing
``loading`` from here begins a new `Loading` each time, which the overlay hands to its segmenter to close.
"""

from contextlib import suppress

from monai_unc.engine import launch
from monai_unc.errors import UncertaintyError
from monai_unc.models.bundle.loading import Loading


def __getattr__(name: str) -> Loading:
    if name != "loading":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with suppress(UncertaintyError):  # MONAI hides the errors of imports; the evaluator raises this one again
        launch.start()
    return Loading()
