"""MedSAM as a `Segmenter`: windowing a scan to the 0..255 that it was trained on, and drawing its boxes."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_unc.errors import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.scan import Scan, check_voxels
from monai_unc.models.hounsfield import Storage, check_hounsfield, has_tissue_at_1000, other_storage, share, unpadded
from monai_unc.models.medsam.boxes import BoxPrompt, DrawnGrid, ListedBoxes, MaskBoxes, boxes_of_case, open_boxes
from monai_unc.models.medsam.network import BoxPrompted, MedSamInput, PromptedSlices
from monai_unc.models.segmenter import OutputClass, Prepared, Segmenter
from monai_unc.records.results import LeftOut

#: Level and width in Hounsfield units.
_CT_WINDOWS = {"abdomen": (40.0, 400.0), "lung": (-600.0, 1500.0), "bone": (400.0, 1800.0), "brain": (40.0, 80.0)}
_MAX_BOXES_PER_SLICE = 64

Window = str | tuple[float, float]


def check_window(window: Any) -> Window:
    """Read the ``window`` setting: ``auto``, ``percentile``, or a level and width, which may be given by name."""
    if window is None or window in ("auto", "percentile"):
        return window or "auto"
    try:
        parts = _CT_WINDOWS.get(window, window.split(",")) if isinstance(window, str) else window
        level, width = map(float, parts)
        if np.isfinite([level, width]).all() and width > 0:
            return level, width
    except (TypeError, ValueError):
        pass
    raise UncertaintyError(
        f"window is {window!r}, but must be LEVEL,WIDTH, percentile or one of {', '.join(_CT_WINDOWS)}."
    )


def to_bytes(scan: Scan, window: Window) -> np.ndarray:
    """Window a scan to whole numbers from 0 to 255, as float32 ``(C, i, j, k)``.

    A guess at the modality goes into the scan's notes.
    """
    data = scan.data
    if window == "auto" and scan.geometry.is_picture and data.max() <= 255:
        return data
    if window == "auto" and (storage := _storage_of_converted_ct(data)):
        raise UncertaintyError(
            f"the scan looks like a CT, but not in Hounsfield units: {storage.value}, or set `window` to "
            "LEVEL,WIDTH in its own values, or to percentile if it is no CT."
        )
    if window == "auto" and scan.geometry.is_picture:
        return _stretch(data)
    if window == "auto" and np.mean(data < -100) > 0.01:  # fat and air; magnitude images are never negative
        window = _CT_WINDOWS["abdomen"]
        scan.notes.append("The scan was taken for CT, and shown to the model at level 40 and width 400.")
    elif window == "auto":
        scan.notes.append("The scan was not taken for CT, and was shown to the model between its outer percentiles.")
    if window in _CT_WINDOWS.values():
        check_hounsfield(data)
    if isinstance(window, tuple):
        level, width = window
        return _stretch(data.clip(level - width / 2, level + width / 2))
    if not (data > 0).any():
        raise UncertaintyError("the scan has no positive voxel to take percentiles of; set `window`.")
    return _stretch(data.clip(*np.percentile(data[data > 0], [0.5, 99.5]))) * (data != 0)


def _storage_of_converted_ct(data: np.ndarray) -> Storage | None:
    """Return how the scan is stored if it looks like a CT that is not in Hounsfield units, and else None.

    Most MRs would fail `check_hounsfield`, so this also demands something that only a CT has.
    """
    storage = other_storage(data)
    values = unpadded(data)
    if storage is Storage.OFFSET and any(_has_ct_peak(values - offset) for offset in (0, 1024, 32768 - 1024)):
        return storage
    if storage in (Storage.RESCALED, Storage.BYTES) and (_is_windowed(data) or _has_ct_peak(_on_ct_scale(values))):
        return storage
    return None


def _is_windowed(data: np.ndarray) -> bool:
    """Whether the scan looks like a windowed CT.

    Air then lies at the lowest value, and bone at the highest, with little just below it.
    """
    low, high = data.min(), data.max()
    top_tenth = np.mean(data > high - 0.1 * (high - low))
    return bool(np.mean(data == low) > 0.15 and np.mean(data == high) > max(0.001, top_tenth / 2))


def _on_ct_scale(values: np.ndarray) -> np.ndarray:
    """Rescale the darkest voxels to 0 and the commonest bright value to 1050, as air and muscle are at +1024."""
    counts, edges = np.histogram(values[values >= values.mean()], 200)
    air = np.percentile(values, 1)
    return (values - air) * 1050 / max(edges[counts.argmax()] - air, 1e-6)


def _has_ct_peak(values: np.ndarray) -> bool:
    """Whether much of the body lies within 40 units near 1000, as in a CT with air at 0.

    An MR's tissues are spread more widely.
    """
    densest = max(share(values, start, start + 40) for start in range(880, 1100, 10))
    return has_tissue_at_1000(values, contrast=8) and densest > 0.15 * share(values, 500, np.inf)


def _stretch(data: np.ndarray) -> np.ndarray:
    """Scale the values from their own range to whole numbers from 0 to 255."""
    low, high = data.min(), data.max()
    if low == high:
        raise UncertaintyError("nothing of the scan is visible in this window; set `window`.")
    return np.floor((data - low) / (high - low) * 255).astype(np.float32)


@dataclass(eq=False, kw_only=True)
class MedSam(Segmenter):
    """MedSAM or SAM, which segments a scan slice by slice where boxes prompt it.

    Attributes:
        sam: the ``SamModel`` of transformers.
        pixels: the preprocessing of a slice, which ``preprocess`` names.
        prompts: the boxes of all cases. None until some are given.
        window, box_jitter: see `load_medsam`.
    """

    sam: Any
    pixels: MedSamInput
    preprocess: str
    prompts: ListedBoxes | MaskBoxes | None
    window: Window
    box_jitter: float
    runs_users_code = False

    def settings(self) -> dict[str, Any]:
        window = list(self.window) if isinstance(self.window, tuple) else self.window
        return {"preprocess": self.preprocess, "window": window, "box_jitter": self.box_jitter}

    @property
    def takes_prompts(self) -> bool:
        return True

    def _prompts(self) -> ListedBoxes | MaskBoxes:
        if self.prompts is None:
            raise UncertaintyError("MedSAM needs prompts; pass --boxes with a CSV, a JSON file or rough masks.")
        return self.prompts

    def with_boxes(self, boxes: Any, case: Case) -> Segmenter:
        in_a_file = isinstance(boxes, str | os.PathLike)
        return replace(self, prompts=open_boxes(Path(boxes)) if in_a_file else boxes_of_case(boxes, case))

    def hash_prompts(self, case: Case) -> str | None:
        return self._prompts().digest(case)

    def check_batch(self, cases: Sequence[Case]) -> None:
        self.unused_prompts(cases)

    def unused_prompts(self, cases: Sequence[Case]) -> list[LeftOut]:
        return self._prompts().unused(cases)

    def prepare(self, scan: Scan, case: Case) -> Prepared:
        """Window the scan, and append its boxes as further channels.

        The network's grid is the `DrawnGrid` as (slice, y, x), from the first slice with a box to the last.
        """
        geometry = scan.geometry
        if len(scan.data) != 1 and not (geometry.is_picture and len(scan.data) == 3):
            raise UncertaintyError(f"{len(scan.data)} channels found, but MedSAM takes one, or a colour picture.")
        grid = DrawnGrid.of(case, geometry)
        boxes = self._prompts().boxes(case, grid)
        if not boxes:
            raise UncertaintyError(f"there is no box for case {case.name}.")
        classes = tuple(sorted({box.kind for box in boxes}, key=lambda kind: kind.labels))
        slices = slice(min(box.k or 0 for box in boxes), max(box.k or 0 for box in boxes) + 1)
        pixels = grid.as_drawn(np.moveaxis(to_bytes(scan, self.window), 0, -1))[:, :, slices].T
        prompts, owners = _draw_boxes(boxes, classes, slices.start, pixels.shape[1:])
        to_drawn = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, slices.start], [0, 0, 0, 1.0]])
        to_scan = np.linalg.inv(grid.from_scan) @ to_drawn
        image = torch.from_numpy(np.concatenate([pixels, prompts]))
        predictor = replace(
            self.predictor,
            networks=(BoxPrompted(self.sam, self.pixels, self.box_jitter, owners),),
            windows=PromptedSlices(len(pixels), len(prompts)),
            image_channels=len(pixels),
        )

        def deliver(logits: Tensor) -> np.ndarray:
            """Return the labels on the scan's grid. Where classes overlap, the most probable one wins."""
            best, winner = (part.cpu() for part in logits.max(dim=0))
            labels = np.array([kind.labels[0] for kind in classes], np.uint16)
            mask = np.zeros(grid.shape, np.uint16)
            mask[..., slices] = np.where(best.numpy() > 0, labels[winner.numpy()], 0).T
            return np.ascontiguousarray(grid.as_scan(mask))

        return Prepared(image, geometry.upright_affine @ to_scan, np.linalg.inv(to_scan), predictor, classes, deliver)


def _draw_boxes(
    boxes: list[BoxPrompt], classes: tuple[OutputClass, ...], first_slice: int, shape: tuple[int, ...]
) -> tuple[np.ndarray, list[int]]:
    """Draw the boxes as filled rectangles ``(P, k, j, i)``, never two in one slice of a channel.

    Returns:
        The rectangles, and for each channel the index of its class.
    """
    if (most := max(Counter(box.k for box in boxes).values())) > _MAX_BOXES_PER_SLICE:
        raise UncertaintyError(f"one slice has {most} boxes, more than the limit of {_MAX_BOXES_PER_SLICE}.")
    seen: Counter[Any] = Counter()
    slots = []
    for box in boxes:
        slots.append((classes.index(box.kind), seen[box.kind, box.k]))
        seen[box.kind, box.k] += 1
    channels = sorted(set(slots))
    check_voxels([len(channels), *shape], "the boxes take")
    prompts = np.zeros((len(channels), *shape), np.float32)
    for box, slot in zip(boxes, slots, strict=True):
        prompts[channels.index(slot), (box.k or 0) - first_slice, box.y0 : box.y1, box.x0 : box.x1] = 1
    return prompts, [owner for owner, _ in channels]
