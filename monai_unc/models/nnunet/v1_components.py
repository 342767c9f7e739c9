"""nnU-Net v1's ``postprocessing.json``: keeping the largest component of some regions."""

import ast
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files.text import read_json

#: A region's labels, and the size in mm³ from which a lesser component stays too.
Rule = tuple[list[int], float | None]


def read_rules(path: Path) -> list[Rule]:
    if not path.is_file():
        return []
    content = read_json(path)
    try:
        sizes = ast.literal_eval(content.get("min_valid_object_sizes", "None"))
        return [
            (
                np.atleast_1d(region).tolist(),
                sizes[tuple(region) if isinstance(region, list) else region] if sizes else None,
            )
            for region in content["for_which_classes"]
        ]
    except (KeyError, TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise UncertaintyError(f"{path} is incomplete or damaged ({first_line(error)}).") from None


def keep_largest(mask: np.ndarray, rules: list[Rule], voxel_volume: float) -> np.ndarray:
    """In place. Components are connected by faces, and all that tie for largest stay."""
    for labels, least in rules:
        region = np.isin(mask, labels)
        components = ndimage.label(region)[0][region]
        if len(components):
            sizes = np.bincount(components)
            keep = (sizes == sizes.max()) | (least is not None and sizes * voxel_volume >= least)
            mask[region] *= keep[components]
    return mask
