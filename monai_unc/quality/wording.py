"""Findings as sentences that a clinician can act on, and risks and volumes as text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from monai_unc.errors import first_few
from monai_unc.records.results import ClassRecord, Finding, LesionRecord

_ASPECTS = {
    "encoder": "the way the network responds to it",
    "spectrum": "its sharpness, noise or ghosting",
    "picture": "its grain at full size",
}
_AXES = {"x": "left to right", "y": "front to back", "z": "head to foot"}
_SHORTFALLS = {
    "slices": "The series is incomplete: it has {value:.0f} slices, where its headers state {typical:.0f}.",
    "files": "The series is incomplete: it has {value:.0f} of the {typical:.0f} files that its headers state.",
    "first_number": "The series seems to lack its first slices: its images are numbered from {value:.0f}.",
    "number_step": "The series seems to lack slices: its images lie apart, and are numbered in steps of {value:.0f}.",
    "left_out": "The series seems to lack slices: it has none in the place of {value:.0f} of its left-out images.",
}
_COUNTS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def sentences(findings: Sequence[Finding], titles: Mapping[str, str] | None = None, *, flat: bool = False) -> list[str]:
    """Word each finding as a sentence. Findings that come to the same sentence share it."""
    return list(dict.fromkeys(sentence_per_finding(findings, titles, flat=flat)))


def sentence_per_finding(findings: Sequence[Finding], titles: Mapping[str, str] | None, *, flat: bool) -> list[str]:
    """Word each finding, in their order. One sentence may speak for several findings, and then recurs.

    Args:
        titles: other words for the scores' names.
        flat: the scan is a 2D image, whose axes and lengths are not the patient's.
    """
    aspects = ", and in ".join(_ASPECTS[str(finding.measure)] for finding in findings if finding.kind == "unfamiliar")
    words = {"titles": titles or {}, "aspects": aspects, "unit": "pixels" if flat else "mm"}
    words["cut"] = [str(finding.class_name) for finding in findings if finding.kind == "cut_by_series"]
    words["axes"] = {"x": "across", "y": "down", "z": "deep"} if flat else _AXES
    return [_SENTENCES[finding.kind](finding, words) for finding in findings]


def _number(value: Any) -> str:
    return f"{value:.0f}" if abs(value) >= 10 else f"{value:.2g}"


def _usual(finding: Finding, unit: str) -> str:
    low, high = map(_number, finding.usual or ())
    span = low if low == high else f"{low} to {high}"
    return f"where {span} {unit} is usual"


def _unstable(finding: Finding, words: Any) -> str:
    subject = finding.class_name or "The mask"
    name = words["titles"].get(finding.measure, finding.measure)
    if not finding.usual:
        return f"{subject} is unstable: {name} could not be computed."
    low, high = finding.usual
    return (
        f"{subject} is unstable: {name} is {finding.value:.3f}, where calibration cases had {low:.3f} to {high:.3f}, "
        f"and typically {finding.typical:.3f}."
    )


def _pieces(finding: Any, _words: Any) -> str:
    if finding.value < 2:
        return f"{finding.class_name} has many small specks."
    count = int(finding.value)
    return f"{finding.class_name} is in {_COUNTS[count] if count < len(_COUNTS) else count} pieces."


def _displaced(finding: Finding, words: Any) -> str:
    place = "in the image" if finding.measure == "image" else "beside the other structures"
    return f"{finding.class_name} lies {_number(finding.value)} {words['unit']} from its usual place {place}."


def percent(chance: float) -> str:
    """Word a risk. It is an estimate, so it is never said to be nil or certain."""
    if chance < 0.01:
        return "under 1%"
    return "over 99%" if chance > 0.99 else f"{chance:.0%}"


def _at_risk(finding: Any, _words: Any) -> str:
    lead = "By the built-in estimate, the" if finding.measure == "built_in" else "The"
    faults = being_bad(finding.typical, finding.usual or ())
    return f"{lead} chance that {finding.class_name} has {faults} is {percent(finding.value)}."


def being_bad(min_dice: float, in_units: Sequence[str]) -> str:
    """Word what makes a class's mask bad, with the words of `Limits.in_units`."""
    return " or ".join([f"a Dice under {min_dice:.2f}", *in_units])


def _cut_by_series(_finding: Finding, words: Any) -> str:
    return f"The series may be incomplete: its first or last slice cuts through {first_few(words['cut'], most=3)}."


def _length(subject: str) -> Callable[[Finding, Any], str]:
    """Make the wording of a finding on a length along one axis."""

    def sentence(finding: Finding, words: Any) -> str:
        unit, direction = words["unit"], words["axes"][finding.measure]
        return f"{subject} is {_number(finding.value)} {unit} {direction}, {_usual(finding, unit)}."

    return sentence


#: For each kind of finding, its sentence from the finding and from the words that `sentences` has chosen.
_SENTENCES: dict[str, Callable[[Any, Any], str]] = {
    "incomplete_series": lambda finding, _: _SHORTFALLS[finding.measure].format(**dict(finding)),
    "cut_by_series": _cut_by_series,
    "at_risk": _at_risk,
    "disagreement": lambda finding, _: (
        f"The given mask and the model disagree about {finding.class_name}: they agree by only {finding.value:.0%}."
    ),
    "other_masks": lambda finding, _: (
        f"The policy was calibrated on {finding.value}, so it promises nothing for this mask and judges only the image."
    ),
    "not_checked": lambda *_: (
        "Nothing was checked: the given mask equals the model's own, or nearly so, and a model cannot check itself."
    ),
    "random_network": lambda *_: (
        "The network is random: two plain passes over the same input differ, so its mask changes from call to call. "
        "Its code may call F.dropout without training=self.training."
    ),
    "model_fails": lambda *_: "Most of the model's calibration masks were bad, so the policy passes none.",
    "far_out": lambda *_: "The image is so unlike the calibration scans that its mask cannot be judged.",
    "maybe_missed": lambda finding, _: f"{finding.class_name} is not in the mask, and may have been missed.",
    "lost_in_samples": lambda finding, _: (
        f"{finding.class_name} cannot be judged: it is in the mask, but most samples have little or nothing of it."
    ),
    "absent": lambda finding, _: f"{finding.class_name} is among the chosen structures, but not in the mask.",
    "gap": lambda finding, _: (
        f"{finding.class_name} stops abruptly, and goes on after {finding.value:.0f} empty slice(s)."
    ),
    "island": lambda finding, words: (
        f"{finding.class_name} has a stray piece, {_number(finding.value)} {words['unit']} away from the rest."
    ),
    "unstable": _unstable,
    "missing": lambda finding, _: f"{finding.class_name} is missing, though the calibration masks have it.",
    "unexpected": lambda finding, _: f"{finding.class_name} is there, though the calibration masks do not have it.",
    "size": lambda finding, _: (
        f"{finding.class_name} is {_number(finding.value)} {finding.measure}, {_usual(finding, finding.measure)}."
    ),
    "pieces": _pieces,
    "cut_off": lambda finding, _: f"{finding.class_name} is cut off by the edge of the image.",
    "displaced": _displaced,
    "shape": lambda finding, _: (
        f"{finding.class_name} has an odd shape: it overlaps the most alike calibration masks by {finding.value:.0%}, "
        f"where {finding.typical:.0%} is usual."
    ),
    "unfamiliar": lambda _, words: (
        f"The image is unfamiliar: it differs from the calibration scans in {words['aspects']}."
    ),
    "voxel_size": _length("The voxel size"),
    "field_of_view": _length("The field of view"),
    "not_comparable": lambda finding, _: (
        f"The image cannot be compared with the calibration scans in {_ASPECTS[finding.measure]}; "
        "it may have other channels or another size."
    ),
    "axis_order": lambda finding, _: (
        f"The scan is stored as {finding.value} and the calibration scans as {' or '.join(finding.usual)}, "
        "and the model does not reorient its input."
    ),
}


def volume(part: ClassRecord | LesionRecord) -> tuple[float, str]:
    """Return a class's or a lesion's volume as a number to sort by and as text: in mL, or else in pixels."""
    if part.volume_ml is None:
        return part.voxels, f"{part.voxels} px"
    return part.volume_ml, f"{millilitres(part.volume_ml)} mL"


def millilitres(value: float) -> str:
    return f"{value:.1g}" if 0 < value < 0.01 else f"{value:.{2 if value < 10 else 1}f}"
