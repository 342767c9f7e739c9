"""What spares each of the tests' many small runs the work that has nothing to do with its scans' results.

Histograms and pictures are drawn only in modules marked ``pictures``. Elsewhere each is a digest of what it would
show, so two runs' files are still the same only if their pictures would be.
"""

import base64
import hashlib
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from monai.bundle import ComponentLocator
from PIL import Image

from monai_unc.review.page import charts, images, pictures


def _digest(*parts):
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.digest()


def _address(kind, *parts):
    return f"data:image/{kind};base64,{base64.b64encode(_digest(*parts)).decode()}"


def _histograms(scores, scales):
    return _address("svg+xml", scores, scales)


def _layers(pixels, maps, side):
    shades = {name: _address("webp", images.levels(values, images.TOPS[name]), side) for name, values in maps.items()}
    return images.Layers(scan=None if pixels is None else _address("webp", pixels, side), **shades)


def _preview(record, views):
    shown = views.model_dump_json(include={"planes", "correction"})
    return Image.frombytes("L", (8, 4), _digest(record.case, record.scores["fiu_od"], shown))


_STAND_INS = {
    (charts, "distributions"): _histograms,
    (images, "layers"): _layers,
    (pictures, "draw_preview"): _preview,
}
_REAL = {place: getattr(*place) for place in _STAND_INS}


def draws_pictures():
    return pictures.draw_preview is not _preview


@contextmanager
def drawing(*, real):
    with pytest.MonkeyPatch.context() as patch:
        for place, function in (_REAL if real else _STAND_INS).items():
            patch.setattr(*place, function)
        yield


@contextmanager
def nothing_done_twice():
    """MONAI indexes its classes anew only when it has more modules."""
    locators, locate = {}, ComponentLocator.get_component_module_name

    def by_the_first_locator(locator, name):
        modules = tuple(each for each in list(sys.modules) if each.startswith(locator.MOD_START))
        return locate(locators.setdefault((tuple(locator.excludes), modules), locator), name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ComponentLocator, "get_component_module_name", by_the_first_locator)
        yield
