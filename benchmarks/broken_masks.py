"""Are experts' masks flagged once they have a gap or an island, and left alone as they are? It runs no model.

    python -m benchmarks.broken_masks WORK --data DATA

The rules were chosen on every third scan, and the table gives those apart from the others.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from monai_unc.io.read import read_geometry
from monai_unc.io.scan import Geometry
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.quality.broken import broken_classes
from monai_unc.quality.slices import slice_axis

#: By set, its folder of labels and the labels of each organ. None makes each label an organ.
SETS = {
    "heart": ("acdc/labels", {"right ventricle": [1], "myocardium": [2], "left ventricle": [3]}),
    "abdomen": ("abdomen/labels", None),
    "liver": ("liver_ct/labels", {"liver": [1, 2]}),
    "prostate": ("prostate_t2/labels", {"prostate": [1]}),
    "zones": ("msd_prostate/labelsTr", {"peripheral zone": [1], "transition zone": [2]}),
}


def with_a_gap(organ: np.ndarray, geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
    """Empty one or two slices, in the middle half of the organ by its volume."""
    result, axis = organ.copy(), slice_axis(geometry)
    places = np.nonzero(organ)[axis]
    start = int(np.quantile(places, rng.uniform(0.25, 0.75)))
    stop = min(start + rng.integers(1, 3), places.max())
    np.moveaxis(result, axis, 0)[max(start, places.min() + 1) : max(stop, places.min() + 2)] = False
    return result


def with_an_island(organ: np.ndarray, geometry: Geometry, rng: np.random.Generator) -> np.ndarray | None:
    """Add a ball with 0.5 to 10% of the organ's volume, over half the side of a cube of that volume away."""
    spacing, voxels = np.array(geometry.spacing[:3]), np.argwhere(organ)
    volume = len(voxels) * spacing.prod()
    radius = (volume * np.exp(rng.uniform(np.log(0.005), np.log(0.1))) * 3 / (4 * np.pi)) ** (1 / 3)
    for centre in rng.integers(organ.shape, size=(50, 3)):
        if np.linalg.norm((voxels[::10] - centre) * spacing, axis=1).min() > radius + max(volume ** (1 / 3) / 2, 20):
            offsets = zip(np.ogrid[tuple(map(slice, organ.shape))], centre, spacing, strict=True)
            return organ | (sum(np.float32((along - at) * step) ** 2 for along, at, step in offsets) <= radius**2)
    return None


def _is_flagged(organ: np.ndarray, geometry: Geometry) -> bool:
    return bool(broken_classes(ClassMasks(organ.view(np.uint8), {"organ": [1]}), geometry))


def rows_of(name: str, folder: Path, organs: dict[str, list[int]] | None) -> Iterator[Row]:
    """Check each unchanged mask as a whole, and spoil one organ of it that spans at least four slices."""
    flagged: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for number, path in enumerate(sorted(folder.iterdir())):
        labels, geometry = np.asanyarray(nib.load(path).dataobj).astype(np.uint8), read_geometry(path)
        classes = organs or {str(label): [label] for label in range(1, labels.max() + 1)}
        rng, scans = np.random.default_rng(number), "other" if number % 3 else "choosing"
        flagged[scans, "unchanged"].append(bool(broken_classes(ClassMasks(labels, classes), geometry)))
        for organ in (np.isin(labels, classes[chosen]) for chosen in rng.permutation(list(classes))):
            boxes = ndimage.find_objects(organ.view(np.uint8))
            if boxes and (side := boxes[0][slice_axis(geometry)]).stop - side.start >= 4:
                for kind, spoil in {"gap": with_a_gap, "island": with_an_island}.items():
                    if (spoilt := spoil(organ, geometry, rng)) is not None:
                        flagged[scans, kind].append(_is_flagged(spoilt, geometry))
                break
    for (scans, kind), found in sorted(flagged.items()):
        yield {"set": name, "scans": scans, "masks_are": kind, "masks": len(found), "flagged": sum(found)}


def main() -> None:
    bench, _ = parse(__doc__)
    rows = [row for name, (folder, organs) in SETS.items() for row in rows_of(name, bench.data.root / folder, organs)]
    write_rows(bench.results / "broken_masks.csv", rows)


if __name__ == "__main__":
    main()
