"""MedSAM as a `Segmenter`."""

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
from monai_unc.models.medsam.boxes import Box, ListedBoxes, MaskBoxes, boxes_of_case, open_boxes
from monai_unc.models.medsam.drawn import DrawnGrid
from monai_unc.models.medsam.intensity import Window, to_bytes
from monai_unc.models.medsam.network import BoxPrompted, MedSamInput, PromptedSlices
from monai_unc.models.segmenter import OutputClass, Prepared, Segmenter
from monai_unc.runs.names import Case
from monai_unc.runs.records import LeftOut
from monai_unc.scans.limits import check_voxels
from monai_unc.scans.scan import Scan

MAX_BOXES_PER_SLICE = 64


@dataclass(eq=False, kw_only=True)
class MedSam(Segmenter):
    sam: Any
    pixels: MedSamInput
    preprocess: str
    prompts: ListedBoxes | MaskBoxes | None
    window: Window
    box_jitter: float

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
        """The network's grid is the `DrawnGrid` as (slice, y, x), from the first slice with a box to the last."""
        geometry = scan.geometry
        if len(scan.data) != 1 and not (geometry.is_picture and len(scan.data) == 3):
            raise UncertaintyError(f"{len(scan.data)} channels found, but MedSAM takes one, or a colour picture.")
        grid = DrawnGrid.of(case, geometry)
        boxes = self._prompts().boxes(case, grid)
        if not boxes:
            raise UncertaintyError(f"there is no box for case {case.name}.")
        classes = tuple(sorted({box.kind for box in boxes}, key=lambda each: each.labels))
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
            """Where classes overlap, the most probable one wins."""
            best, winner = (part.cpu() for part in logits.max(dim=0))
            labels = np.array([each.labels[0] for each in classes], np.uint16)
            mask = np.zeros(grid.shape, np.uint16)
            mask[..., slices] = np.where(best.numpy() > 0, labels[winner.numpy()], 0).T
            return np.ascontiguousarray(grid.as_scan(mask))

        return Prepared(image, geometry.upright_affine @ to_scan, np.linalg.inv(to_scan), predictor, classes, deliver)


def _draw_boxes(
    boxes: list[Box], classes: tuple[OutputClass, ...], first_slice: int, shape: tuple[int, ...]
) -> tuple[np.ndarray, list[int]]:
    """Filled rectangles ``(P, k, j, i)``, never two in one slice of a channel, and each channel's class."""
    if (most := max(Counter(box.k for box in boxes).values())) > MAX_BOXES_PER_SLICE:
        raise UncertaintyError(f"one slice has {most} boxes, more than the limit of {MAX_BOXES_PER_SLICE}.")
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
