"""Matching a label image's segments to a model's classes: by name where both have names, and otherwise by number."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError, first_few
from monai_unc.files import printable, read_json
from monai_unc.io.annotations import Annotation
from monai_unc.io.legends import Segment

#: In this file among the labels, the user says which class a segment's name stands for.
NAMES_FILE = "segment_names.json"

#: What tools and models call a structure that nobody has named, such as ``Segment_1``, ``Label 2`` or ``class_3``.
_PLACEHOLDER = re.compile(r"(new )?(segment|label|class|foreground|mask)?[\s\d_.-]*", re.IGNORECASE)

#: The classes that a segment's voxels belong to, or None if they are to be ignored.
_Meaning = frozenset[str] | None


@dataclass(frozen=True)
class LabelScheme:
    """How a model numbers its classes.

    Attributes:
        classes: each class's labels.
        ignore_label: marks the voxels that nobody annotated.
        channelled: the model's mask has a channel for each class, so any two may overlap.
    """

    classes: dict[str, list[int]]
    ignore_label: int | None = None
    channelled: bool = False

    @property
    def labels(self) -> set[int]:
        """The labels of all classes, without the background's 0."""
        return {label for labels in self.classes.values() for label in labels} - {0}

    def classes_with(self, labels: Iterable[int]) -> frozenset[str]:
        """Find the classes that hold all these labels."""
        wanted = set(labels)
        return frozenset(name for name, held in self.classes.items() if wanted <= set(held))

    def check_labels(self, labels: Iterable[int], source: Path) -> None:
        """Refuse any label that is not the background, the ignore label or part of a class."""
        if unknown := set(labels) - {0, self.ignore_label, *self.labels}:
            raise UncertaintyError(
                f"{source} has label {min(unknown)}, which is none of the model's classes {self.classes}."
            )

    def meanings(self) -> dict[tuple[str, ...], _Meaning]:
        """Map each name that a segment may have, split by `_words`, to the classes that it stands for."""
        meanings: dict[tuple[str, ...], _Meaning] = {("background",): frozenset(), ("ignore",): None}
        for name, labels in self.classes.items():
            meanings.setdefault(tuple(sorted(_words(name))), self.classes_with(labels))
        return meanings | {_words(name): self.classes_with(labels) for name, labels in self.classes.items()}

    def meaning_of(self, label: int) -> _Meaning:
        """Return the classes that hold a label: none for the background, and None for the ignore label."""
        if label == self.ignore_label:
            return None
        return self.classes_with([label]) if label else frozenset()


@dataclass(frozen=True, eq=False)
class TrueMask:
    """A case's labels as the model would number them.

    Attributes:
        voxels: labels ``(i, j, k)``, or a channel for each class. It is 0 at the ignored voxels.
        ignored: ``(i, j, k)``, True where nobody annotated; None if there is no such voxel.
        by_number: segments or channels could be matched only by their numbers.
        remarks: what the user should know of the matching. Each completes "3 cases ...".
    """

    voxels: np.ndarray
    ignored: np.ndarray | None = None
    by_number: bool = False
    remarks: tuple[str, ...] = ()

    @classmethod
    def numbered(cls, labels: np.ndarray, scheme: LabelScheme, source: Path) -> "TrueMask":
        """Make the true mask from labels ``(i, j, k)`` that are already numbered as the model's."""
        present = np.unique(labels).tolist()
        scheme.check_labels(present, source)
        if scheme.ignore_label not in present:
            return cls(labels)
        ignored = labels == scheme.ignore_label
        return cls(labels * ~ignored, ignored)


class SegmentMatcher:
    """Matches the label images of one folder, in which a name must keep its meaning."""

    def __init__(self, folder: Path | None) -> None:
        self._names_file = (folder or Path()) / NAMES_FILE
        self.stated = _read_names(self._names_file) if folder and self._names_file.is_file() else {}
        self._numbers: dict[tuple[str, ...], tuple[int, Path]] = {}

    def match(self, annotation: Annotation, scheme: LabelScheme, source: Path) -> TrueMask:
        """Give a label image the model's numbers, or refuse it if its segments could mean several things."""
        if not annotation.segments:
            return _without_names(annotation.layers, scheme, source)
        sizes = annotation.drawn()
        known_names = self._known_names(scheme)
        keys = {segment: _known_key(segment.name, known_names) for segment in [*annotation.segments, *sizes]}
        meanings = {segment: known_names[key] for segment, key in keys.items() if key is not None}
        unknown = [segment for segment in sizes if segment not in meanings]
        unnamed = [name for name, labels in scheme.classes.items() if not _is_named(labels, meanings.values(), scheme)]
        remarks = []
        by_number = False
        if unknown and not unnamed and not any(_may_be_meant(segment, scheme) for segment in unknown):
            others = sorted({printable(segment.name) for segment in unknown})
            remarks.append(f"whose labels also have {first_few(others)} (taken as background)")
        elif unknown:
            matched = {segment: meanings[segment] for segment in sizes if segment in meanings}
            self._check_numbers(unknown, matched, scheme, source)
            meanings |= {segment: scheme.meaning_of(segment.value) for segment in unknown}
            by_number = True
            remarks.append("whose labels were matched by number, not by name")
        elif unnamed:
            remarks.append(f"whose labels do not name {first_few(unnamed)} (taken as absent)")
        # Smaller segments come last, so that a tumour that was drawn on top of its organ stays one.
        largest_first = sorted(sizes, key=sizes.__getitem__)[::-1]
        ordered = {segment: meanings[segment] for segment in largest_first if segment in meanings}
        voxels, ignored = _painted(annotation.layers, ordered, scheme)
        return TrueMask(voxels, ignored, by_number, tuple(remarks))

    def _known_names(self, scheme: LabelScheme) -> dict[tuple[str, ...], _Meaning]:
        """Map the model's class names, and the names in the user's `NAMES_FILE`, to their classes."""
        model_names = scheme.meanings()
        user_names = {}
        for name, target in self.stated.items():
            if isinstance(target, str) and _words(target) in model_names:
                user_names[_words(name)] = model_names[_words(target)]
            elif str(target).isdecimal():
                scheme.check_labels([int(target)], self._names_file)
                user_names[_words(name)] = scheme.meaning_of(int(target))
            else:
                raise UncertaintyError(
                    f"{self._names_file} takes {name!r} for {target!r}, which is none of the model's classes "
                    f"({first_few(list(scheme.classes))}), nor background or ignore."
                )
        return model_names | user_names

    def _check_numbers(
        self, unknown: list[Segment], matched: Mapping[Segment, _Meaning], scheme: LabelScheme, source: Path
    ) -> None:
        """Refuse to go by the numbers of these segments wherever a name or another number speaks against it."""
        model_has_names = not all(map(_PLACEHOLDER.fullmatch, scheme.classes))
        named = [segment for segment in unknown if not _PLACEHOLDER.fullmatch(segment.name)]
        classed = {segment: meaning for segment, meaning in matched.items() if meaning}
        values = [segment.value for segment in [*unknown, *classed]]
        if (
            (named and model_has_names)
            or any(segment.name.startswith("#") for segment in named)  # a colour has no number
            or len(set(values)) < len(values)
            or not set(values) <= {scheme.ignore_label, *scheme.labels}
            or any(meaning != scheme.meaning_of(segment.value) for segment, meaning in classed.items())
        ):
            names = [printable(segment.name) for segment in named or unknown]
            raise UncertaintyError(
                f"{source} has {first_few(names)}, but the model's classes are {first_few(list(scheme.classes))}; "
                f'name the segments as those, or match them in {self._names_file}, as in {{"{names[0]}": '
                f'"{next(iter(scheme.classes))}"}}.'
            )
        for segment in named:
            value, other = self._numbers.setdefault(_words(segment.name), (segment.value, source))
            if value != segment.value:
                raise UncertaintyError(
                    f"{printable(segment.name)} is {value} in {other} and {segment.value} in {source}, and the model's "
                    f"classes have only numbers; give each name its class in {self._names_file}."
                )


def _without_names(layers: np.ndarray, scheme: LabelScheme, source: Path) -> TrueMask:
    """Take one layer as labels, and several as a channel for each class."""
    if len(layers) == 1:
        return TrueMask.numbered(layers[0], scheme, source)
    if len(layers) != len(scheme.classes):
        raise UncertaintyError(
            f"{source} has {len(layers)} channels without names, but the model has {len(scheme.classes)} class(es); "
            "save one channel of labels."
        )
    classes = list(scheme.classes.values())
    largest_first = np.argsort(-np.count_nonzero(layers, axis=(1, 2, 3))).tolist()
    meanings = {Segment("", 1, layer): scheme.classes_with(classes[layer]) for layer in largest_first}
    return TrueMask(*_painted(layers, meanings, scheme), by_number=True)


def _read_names(path: Path) -> dict[str, str | int]:
    names = read_json(path)
    if not isinstance(names, dict) or not all(type(target) in (str, int) for target in names.values()):
        raise UncertaintyError(f'{path} must give each segment\'s class or label, as in {{"Leber": "liver"}}.')
    return names


def _words(name: str) -> tuple[str, ...]:
    """Split a name into words, without case, punctuation or the British ``our`` of ``tumour``."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
    return tuple(re.sub(r"(?<=\w{3})our(?=s?$)", "or", word) for word in words)


def _known_key(name: str, known_names: Collection[tuple[str, ...]]) -> tuple[str, ...] | None:
    """Find a segment's name among the known ones. Its words may come in another order, or with a piece's number."""
    words = _words(name)
    is_piece = len(words) > 1 and words[-1].isdecimal() and not _PLACEHOLDER.fullmatch(name)
    stem = words[:-1] if is_piece else words
    return next((key for key in (words, tuple(sorted(words)), stem, tuple(sorted(stem))) if key in known_names), None)


def _is_named(labels: list[int], meanings: Iterable[_Meaning], scheme: LabelScheme) -> bool:
    """Whether a class has a segment of its own, or one for each of its labels."""
    present = set(meanings)
    return scheme.classes_with(labels) in present or all(scheme.meaning_of(label) in present for label in labels)


def _may_be_meant(segment: Segment, scheme: LabelScheme) -> bool:
    """Whether a segment that is no class by name could still be one, or the ignore label."""
    return bool(_PLACEHOLDER.fullmatch(segment.name)) or segment.value == scheme.ignore_label


def _painted(
    layers: np.ndarray, meanings: Mapping[Segment, _Meaning], scheme: LabelScheme
) -> tuple[np.ndarray, np.ndarray | None]:
    """Paint the segments in order, in the form of the model's mask. Also return the ignored voxels."""
    shape = layers.shape[1:]
    names = list(scheme.classes)
    voxels = np.zeros((len(names), *shape) if scheme.channelled else shape, np.min_scalar_type(max(scheme.labels)))
    members = {label: scheme.classes_with([label]) for label in sorted(scheme.labels)}
    ignored = None
    for segment, classes in meanings.items():
        inside = layers[segment.layer] == segment.value
        if classes is None:
            ignored = inside if ignored is None else ignored | inside
        elif scheme.channelled:
            for name in classes:
                voxels[names.index(name)][inside] = 1
        elif classes:
            voxels[inside] = _overpaint_table(classes, members)[voxels[inside]]
    if ignored is not None:
        voxels *= ~ignored
    return voxels, ignored


def _overpaint_table(classes: frozenset[str], members: Mapping[int, frozenset[str]]) -> np.ndarray:
    """Make a look-up table of what each label becomes when a segment of these classes is painted over it.

    That is the label of both where the model has one, as with nnU-Net's regions, and otherwise the segment's own.
    """
    fitting = sorted((label for label in members if classes <= members[label]), key=lambda label: len(members[label]))
    table = np.full(max(members) + 1, fitting[0], np.min_scalar_type(max(members)))
    for earlier, held in members.items():
        table[earlier] = next((label for label in fitting if held <= members[label]), fitting[0])
    return table
