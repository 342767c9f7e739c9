"""Reading a label image as annotation tools save it: in layers, cropped, or as an indexed or coloured picture."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.io import formats, picture
from monai_unc.io.legends import VOID, Colour, Segment
from monai_unc.io.read import read_image, read_segments
from monai_unc.io.scan import Geometry, Scan
from monai_unc.metrics.boxes import reoriented

_BLACK = (0, 0, 0)
_VOID_COLOUR = (224, 224, 192)
_MOST_COLOURS = 256


@dataclass(frozen=True, eq=False)
class Annotation:
    """A label image on its scan's grid.

    Attributes:
        layers: whole numbers ``(L, i, j, k)``. Segments that overlap lie in different layers.
        segments: those that the file names, which may be empty. A plain label image names none.
    """

    layers: np.ndarray
    segments: list[Segment]

    def drawn(self) -> dict[Segment, int]:
        """Count the voxels of each segment that has any. A value without a name is a segment too."""
        named = {(segment.layer, segment.value): segment for segment in self.segments}
        counts = {}
        for layer, voxels in enumerate(self.layers):
            for value, count in np.transpose(np.unique_counts(voxels[voxels > 0])).astype(int).tolist():
                segment = named.get((layer, value), Segment(f"label {value}", value, layer))
                counts[segment] = count
        return counts

    def flattened(self) -> np.ndarray:
        """Merge the layers into labels ``(i, j, k)``. Where values repeat, the segments are numbered in order."""
        if len(self.layers) == 1:
            return self.layers[0]
        segments = self.segments or [Segment("", 1, layer) for layer in range(len(self.layers))]
        repeats = len({segment.value for segment in segments}) < len(segments)
        labels = np.zeros(self.layers.shape[1:], np.uint16)
        for number, segment in enumerate(segments, 1):
            if segment.value:
                labels[self.layers[segment.layer] == segment.value] = number if repeats else segment.value
        return labels


def read_annotation(
    path: Path, scan: Geometry, legend: Sequence[Segment] = (), expected: Collection[int] = ()
) -> Annotation:
    """Read a label image, and lay it on the scan's grid.

    Args:
        legend: the segment names from a file beside it. Names in the image's own header take precedence.
        expected: the labels that the model has.
    """
    image, header_segments = read_image(path), read_segments(path)
    if not image.geometry.is_picture:
        return annotation_of(path, image, scan, header_segments or legend, is_named_in_header=bool(header_segments))
    values, segments = _picture_labels(path, image.data, list(legend), expected)
    return annotation_of(path, Scan(values[None], image.geometry), scan, segments)


def annotation_of(
    path: Path, image: Scan, scan: Geometry, segments: Sequence[Segment] = (), *, is_named_in_header: bool = False
) -> Annotation:
    """Lay a label image that is in memory on the scan's grid. ``path`` names it in messages."""
    annotation = Annotation(_whole_numbers(path, image.data), list(segments))
    if is_named_in_header and not annotation.layers.any():  # an empty segmentation need not have the scan's grid
        return replace(annotation, layers=np.zeros((len(annotation.layers), *scan.shape), np.uint8))
    if not is_named_in_header and len(annotation.layers) > 1:
        if annotation.layers.max() > 1:
            raise UncertaintyError(
                f"{path} has {len(annotation.layers)} channels without names; save one channel of labels, "
                "or one of 0 and 1 for each class."
            )
        annotation = Annotation(annotation.layers, [])
    return replace(
        annotation,
        layers=_on_grid(path, annotation.layers, image.geometry, scan, is_segmentation=is_named_in_header),
    )


def _whole_numbers(path: Path, values: np.ndarray) -> np.ndarray:
    """Convert label values to the smallest unsigned type, or refuse them if they are not whole numbers."""
    whole = values.round()
    if not np.abs(values - whole).max() < 0.01 or whole.min() < 0 or whole.max() >= 2**16:
        raise UncertaintyError(f"{path} is not a label image: its values are not whole numbers from 0 to 65535.")
    return whole.astype(np.min_scalar_type(int(whole.max())))


def _picture_labels(
    path: Path, pixels: np.ndarray, legend: list[Segment], expected: Collection[int]
) -> tuple[np.ndarray, list[Segment]]:
    """Find the labels ``(i, j, 1)`` in a picture's colours, grey values or palette indices, and their names."""
    if len(pixels) == 4 and pixels[3].min() == 0 and np.ptp(pixels[:3], axis=(1, 2, 3)).max() == 0:
        pixels = pixels[3:]  # only the transparency shows the mask
    is_grey = bool((pixels[:3] == pixels[0]).all())
    colours, places = _colours(path, pixels[:1] if is_grey else pixels[:3])
    by_colour = {_BLACK: 0} | {segment.colour: segment.value for segment in legend if segment.colour}
    if len(by_colour) > 1 and set(colours) <= set(by_colour):
        return np.array([by_colour[colour] for colour in colours])[places], legend
    indices = picture.palette_indices(path) if formats.reader(path) is picture else None
    if indices is not None and len(np.unique(indices)) > len(colours):  # the palette does not tell the labels apart
        return indices, legend
    if is_grey:
        greys = {colour[0] for colour in colours}
        if greys <= {0, 255} and (indices is None or np.isin(indices, (0, 1, 255)).all()):
            return pixels[0] / 255, legend
        if indices is None or greys <= {0, *expected}:  # programs that shrink a grey picture give it a palette
            return pixels[0], legend
    if indices is not None and (_BLACK not in colours or not indices[places == colours.index(_BLACK)].all()):
        if not legend and _VOID_COLOUR in colours and (indices[places == colours.index(_VOID_COLOUR)] == VOID).all():
            legend = [Segment("__ignore__", VOID)]
        return indices, legend
    drawn = [colour for colour in colours if colour != _BLACK]
    values = np.array([0 if colour == _BLACK else drawn.index(colour) + 1 for colour in colours])[places]
    if len(drawn) == len(expected) == 1:
        return values * min(expected), []
    return values, [Segment("#{:02x}{:02x}{:02x}".format(*colour), value) for value, colour in enumerate(drawn, 1)]


def _colours(path: Path, pixels: np.ndarray) -> tuple[list[Colour], np.ndarray]:
    """List the colours of a picture with one channel or three, and give each pixel's place in that list."""
    packed = pixels[0] if len(pixels) == 1 else pixels[0] * np.float64(2**32) + pixels[1] * 2**16 + pixels[2]
    _, first, places = np.unique(packed, return_index=True, return_inverse=True)
    if len(pixels) > 1 and len(first) > _MOST_COLOURS:
        raise UncertaintyError(f"{path} is not a label image: it has {len(first)} colours; save it as an indexed PNG.")
    rgb = np.broadcast_to(pixels.reshape(len(pixels), -1)[:, first], (3, len(first)))
    return [tuple(colour) for colour in rgb.T.astype(int).tolist()], places.reshape(packed.shape)


def _on_grid(path: Path, layers: np.ndarray, grid: Geometry, scan: Geometry, *, is_segmentation: bool) -> np.ndarray:
    """Turn the layers to the scan's axis order, and pad those that were cropped to what was drawn."""
    if grid.matches(scan):
        return layers
    reorientation = nib.orientations.ornt_transform(nib.io_orientation(grid.affine), nib.io_orientation(scan.affine))
    layers = np.ascontiguousarray(reoriented(layers, reorientation))
    turned = Geometry.from_affine(
        layers.shape[1:], grid.affine @ nib.orientations.inv_ornt_aff(reorientation, grid.shape)
    )
    if turned.matches(scan):
        return layers
    to_scan = np.linalg.inv(scan.affine) @ turned.affine
    start = (to_scan[:3, 3] / (1 if scan.has_spacing else nib.affines.voxel_sizes(to_scan))).round().astype(int)
    crop = replace(scan, shape=turned.shape, affine=scan.affine @ nib.affines.from_matvec(np.eye(3), start))
    if not scan.has_spacing:
        turned = replace(turned, affine=scan.affine @ nib.affines.from_matvec(to_scan[:3, :3], start))
    # Another scan's labels often share this one's corner and spacing. A crop from that corner ends where they do.
    is_crop = is_segmentation or (grid.has_spacing and (start.any() or _is_tight(layers)))
    if not (is_crop and crop.matches(turned)):
        raise UncertaintyError(
            f"{path} ({dimensions(grid.shape)}) does not lie on the grid of its scan "
            f"({dimensions(scan.shape)}): its size, spacing or position differs."
        )
    low, high = start.clip(0, scan.shape), (start + turned.shape).clip(0, scan.shape)
    inside = layers[:, *map(slice, low - start, high - start)]
    if np.count_nonzero(inside) < np.count_nonzero(layers) or (inside.size < layers.size and not is_segmentation):
        raise UncertaintyError(f"{path} does not lie on the grid of its scan: it reaches beyond the scan's edge.")
    padded = np.zeros((len(layers), *scan.shape), layers.dtype)
    padded[:, *map(slice, low, high)] = inside
    return padded


def _is_tight(layers: np.ndarray) -> bool:
    """Whether something is drawn in the last slice along each axis, as in a crop to the bounding box."""
    return all(layers.take(-1, axis).any() for axis in (1, 2, 3))
