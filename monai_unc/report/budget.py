"""Keeping the page small, however many cases it holds."""

from monai_unc.report.images import Slice, SliceImages

#: Bytes that all cases share. With the worklist of 500 cases and the charts, the page stays under 50 MB.
CASES_BUDGET = 46_000_000
#: A flagged case gets this many times the room of another.
FLAGGED_SHARE = 3
#: Slices stay sharp if each plane can have this many.
_ENOUGH = 5


def size_of(shown: Slice) -> int:
    return len(shown.model_dump_json(exclude={"small"}, exclude_none=True))


def most_for_one_of(cases: int) -> float:
    """The bytes that a page of so many cases might give to one, if that is flagged."""
    return CASES_BUDGET * FLAGGED_SHARE / (FLAGGED_SHARE + cases - 1)


def fitted(views: SliceImages, allowance: float, room: int) -> tuple[SliceImages, int]:
    """The slices that are most worth showing, and their bytes.

    Each plane's first slice may exceed the case's ``allowance``, but not the page's ``room``.
    """
    crowded = sum(size_of(each) for plane in views.planes for each in plane.slices[:_ENOUGH]) > allowance
    kept: list[list[Slice]] = [[] for _ in views.planes]
    used = 0
    for rank in range(max((len(plane.slices) for plane in views.planes), default=0)):
        for plane, slices in zip(views.planes, kept, strict=True):
            if len(slices) == rank < len(plane.slices):
                found = plane.slices[rank]
                shown = found.model_copy(update={"layers": (crowded and found.small) or found.layers, "small": None})
                if rank == 0 or used + size_of(shown) <= allowance:
                    slices.append(shown)
                    used += size_of(shown)
    if used > room:
        return views.model_copy(update={"planes": []}), 0
    planes = [plane.model_copy(update={"slices": slices}) for plane, slices in zip(views.planes, kept, strict=True)]
    return views.model_copy(update={"planes": planes}), used
