"""Findings as sentences."""

from collections.abc import Mapping, Sequence

from monai_unc.runs.records import Finding

_UNFAMILIAR = {
    "encoder": "the way the network responds to it",
    "spectrum": "its sharpness, noise or ghosting",
    "picture": "its grain at full size",
}


def sentences(findings: Sequence[Finding], titles: Mapping[str, str] | None = None) -> list[str]:
    """``titles`` gives other words for the scores' names."""
    by_kind = {
        kind: [each for each in findings if each.kind == kind] for kind in ("unstable", "unfamiliar", "axis_order")
    }
    said = [_unstable(each, titles or {}) for each in by_kind["unstable"]]
    if aspects := [_UNFAMILIAR[str(each.measure)] for each in by_kind["unfamiliar"]]:
        said.append(f"The image is unfamiliar: it differs from the calibration scans in {', and in '.join(aspects)}.")
    return said + [
        f"The scan is stored as {each.value} and the calibration scans as {' or '.join(map(str, each.usual or ()))}, "
        "and the model does not reorient its input."
        for each in by_kind["axis_order"]
    ]


def _unstable(finding: Finding, titles: Mapping[str, str]) -> str:
    name = titles.get(str(finding.measure), finding.measure)
    if not finding.usual:
        return f"The mask is unstable: {name} could not be computed."
    low, high = finding.usual
    return (
        f"The mask is unstable: {name} is {finding.value:.3f}, where calibration cases had {low:.3f} to {high:.3f}, "
        f"and typically {finding.typical:.3f}."
    )
