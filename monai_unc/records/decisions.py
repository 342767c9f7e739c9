"""``review_decisions.json``: the log of what readers decided and noted about the masks.

The log is a set of entries, and a case's review is worked out from that set alone. So the order in which entries
arrive makes no difference. The page's ``entries.js`` applies the same rules to the entries that a browser holds.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from monai_unc.files import hash_json
from monai_unc.records.mask_ids import models_mask_id, names_its_voxels, voxels_of
from monai_unc.records.migration import migrate_decisions
from monai_unc.records.results import SEAL, CaseRecord, ClassRecord, Membership, Record

Choice = Literal["accept", "reject", "edit", "undecided"]
Outcome = Literal["accept", "reject", "edit", "disputed"]

#: What an entry without a reader is shown as. A reader who gives this name can replace such entries.
UNNAMED = "unnamed"
DAY_SECONDS = 24 * 3600
_NAME_HASH = re.compile(r"_[0-9a-f]{8}$")


class Correction(Record):
    """The content of ``<case>_correction.json``: how a changed mask compares with the model's.

    Attributes:
        mask_id: from `corrected_mask_id`. It is the model's own id if the files were only saved again, and
            ``files_id`` if they cannot be used.
        files_id: the state of the changed files, from `RunFolder.changed_files_id`.
        time: when the run first saw these voxels. A file's own time shows nothing, as copying changes it.
        voxels, dice, distance: by class, its size in the corrected mask, and its Dice with the model's mask and
            `Outcome.distance` from that.
        problem: a sentence, if the changed file cannot serve as the case's mask. Nothing is measured then.
        last_good: the id of the last correction that could be used, unless the model's mask was put back since.
    """

    mask_id: str
    files_id: str = ""
    time: AwareDatetime
    voxels: dict[str, int] = Field(default_factory=dict)
    dice: dict[str, float] = Field(default_factory=dict)
    distance: dict[str, float | None] = Field(default_factory=dict)
    problem: str = ""
    last_good: str | None = None

    @property
    def differs(self) -> bool:
        """False for a file that was only saved again, and still holds the model's mask."""
        return self.mask_id != models_mask_id(self.mask_id)

    def applied_to(self, record: CaseRecord) -> CaseRecord:
        """Return the record with the corrected volumes, and without the scores and verdict of the model's mask."""
        classes = {
            name: ClassRecord(
                labels=record.classes[name].labels,
                voxels=voxels,
                volume_ml=None if record.voxel_ml is None else round(voxels * record.voxel_ml, 6),
                membership=Membership(depth=[], lower=[], upper=[]),
            )
            for name, voxels in self.voxels.items()
        }
        status = "ok" if any(self.voxels.values()) else "empty"
        verdict: dict[str, Any] = {"scores": {}, "review": None, "slices": [], "lesions": []}
        return record.model_copy(update={"status": status, "classes": classes, **verdict})


class Entry(BaseModel):
    """One reader's decision about one mask, or their note on it. An empty note removes their earlier one.

    Attributes:
        mask_id: `CaseRecord.mask_id`, or `corrected_mask_id`.
        reader: empty if the list named nobody.
        time: None if it is not known. Such an entry is older than any other.
        within_seconds: how much later it may have been made, such as a whole day if the list gave only a date.
        list_sha256: the hash of the list, if that gave no time. ``time`` is then when the list was saved.
        list_saved: when the list was saved, if its row named no mask.
        is_unclear: the row named no mask, and its case has had several. It can hold this one back, but not free it.
        scan_sha256: that of the case's record, by which the decision also reaches a copy of the scan.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    case: str
    mask_id: str
    reader: str
    time: AwareDatetime | None
    within_seconds: int = 0
    list_sha256: str | None = None
    list_saved: AwareDatetime | None = None
    is_unclear: bool = False
    scan_sha256: str | None = None
    decision: Choice | None = None
    note: str | None = None

    @property
    def reader_name(self) -> str:
        return self.reader or UNNAMED

    @property
    def objects(self) -> bool:
        return self.decision in ("reject", "edit")

    def is_about_the_scan_of(self, record: CaseRecord) -> bool:
        """Tell whether the entry is about this case, or about another that has the same scan.

        Without the hashes of their voxels the names tell, as a watcher names a copy as the original, with a hash.
        """
        if self.case != record.case and self.scan_sha256 and record.scan_sha256:
            return self.scan_sha256 == record.scan_sha256
        return _NAME_HASH.sub("", self.case) == _NAME_HASH.sub("", record.case)

    @property
    def earliest(self) -> float:
        """The earliest time at which the entry was made, in seconds since 1970. It is 0 if it has no time."""
        return self.time.timestamp() if self.time else 0

    @property
    def latest(self) -> float:
        """The last moment before ``within_seconds`` have passed since `earliest`."""
        return math.nextafter(self.earliest + self.within_seconds, self.earliest)

    @property
    def stated_time(self) -> str:
        """The time that the reader gave, as text. It is empty if they gave none."""
        if self.time is None or self.list_sha256:
            return ""
        return f"{self.time:%Y-%m-%d}" if self.within_seconds == DAY_SECONDS else f"{self.time:%Y-%m-%d %H:%M} UTC"

    @property
    def row(self) -> tuple[object, ...]:
        """The entry's identity, which stays if its list is imported again, even as a copy or after the mask changed."""
        return self.case, self.reader, self.list_sha256 or self.time, self.within_seconds, self.decision, self.note

    @property
    def subject(self) -> tuple[str, str, bool]:
        """The entry's reader, its mask, and whether it is a note.

        An entry can replace only those with the same subject. A note stays when its mask is corrected.
        """
        is_note = self.decision is None
        return self.reader_name.lower(), models_mask_id(self.mask_id) if is_note else self.mask_id, is_note


def _not_replaced(entries: Sequence[Entry]) -> list[Entry]:
    """Select those of one subject's entries that no other is known to follow.

    An entry without a reader replaces nothing, since it may be anyone's. Nor does a row without a time that repeats
    an earlier entry, since it may be an old row in a list that was saved again. A row that is unclear about its mask
    replaces only others of that kind.
    """
    named = [entry for entry in entries if entry.reader]

    def is_repeat(entry: Entry) -> bool:
        earlier = {(other.decision, other.note) for other in named if other.earliest < entry.earliest}
        return bool(entry.list_sha256) and (entry.decision, entry.note) in earlier

    def is_replaced(entry: Entry) -> bool:
        return any(other.earliest > entry.latest and (entry.is_unclear or not other.is_unclear) for other in replacing)

    replacing = [entry for entry in named if not is_repeat(entry)]
    return [entry for entry in entries if not is_replaced(entry)]


def _standing(entries: Iterable[Entry]) -> list[Entry]:
    """Select the entries that their readers have not replaced, in an order of their own."""
    by_subject: dict[tuple[str, str, bool], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_subject[entry.subject].append(entry)
    return [
        entry
        for _, of_subject in sorted(by_subject.items())
        for entry in sorted(_not_replaced(of_subject), key=lambda entry: (entry.decision or "", entry.note or ""))
    ]


@dataclass(frozen=True)
class Review:
    """Where the review of one case stands.

    Attributes:
        mask_id: the id of the mask that is asked about: the model's, or a correction of it.
        entries: those that their readers have not replaced, about any version of the mask.
        doubts: objections to a mask of this case whose voxels are not known, and which may so be this one.
    """

    mask_id: str
    entries: list[Entry]
    doubts: Sequence[Entry] = ()

    @property
    def deciding(self) -> list[Entry]:
        """The decisions about this mask. A correction that has none keeps those of the version last decided on."""
        decisions = [entry for entry in self.entries if entry.decision not in (None, "undecided")]
        current = [entry for entry in decisions if entry.mask_id == self.mask_id]
        if current or not decisions or self.mask_id == models_mask_id(self.mask_id):
            return current
        last = max(decisions, key=lambda entry: (entry.earliest, entry.mask_id))
        return [entry for entry in decisions if entry.mask_id == last.mask_id]

    @property
    def decision(self) -> Outcome | None:
        """The readers' common decision, ``disputed`` if they disagree, or None if there is none."""
        choices = {entry.decision for entry in self.deciding}
        if len(choices) > 1:
            return "disputed"
        return next((choice for choice in choices if choice != "undecided"), None)

    @property
    def is_before_correction(self) -> bool:
        """Whether the deciding entries are about another version of the mask than the present one."""
        return any(entry.mask_id != self.mask_id for entry in self.deciding)

    @property
    def notes(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.note]


class Decisions(Record):
    """The log of all readers' entries for a run. Entries about a mask that was replaced stay, as it may come back.

    The file ends with a hash of its entries, which shows an edit by hand.
    """

    model_config = ConfigDict(extra="forbid")
    format_version: int = 3
    newest_format: ClassVar[int] = 3

    entries: list[Entry]
    sha256_as_written: str

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Self:
        """Make a log that holds each entry once, in an order of its own. Of a list's copies, the oldest counts."""
        unique: dict[object, Entry] = {}
        for entry in sorted(entries, key=lambda entry: (entry.earliest, entry.model_dump_json())):
            unique.setdefault((entry.mask_id, entry.row), entry)
        return cls(entries=list(unique.values()), sha256_as_written=_hash(unique.values()))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        if (entries := migrate_decisions(stored)) is not None:
            return cls.of(Entry(**entry) for entry in entries)
        return cls.model_validate({SEAL: "", **stored})

    def is_as_written(self) -> bool:
        """Tell whether the entries still have the hash that was stored with them."""
        return self.sha256_as_written == _hash(self.entries)

    @cached_property
    def _index(self) -> tuple[dict[str, list[Entry]], dict[str, list[Entry]]]:
        """All entries by their case, and the decisions by their voxels."""
        by_case, by_voxels = defaultdict(list), defaultdict(list)
        for entry in self.entries:
            by_case[entry.case].append(entry)
            if entry.decision:
                by_voxels[voxels_of(entry.mask_id)].append(entry)
        return dict(by_case), dict(by_voxels)

    def of_case(self, case: str) -> list[Entry]:
        return self._index[0].get(case, [])

    def review(self, record: CaseRecord, mask_id: str | None = None) -> Review:
        """Work out the review of the model's mask, or of the correction that has this id.

        A decision holds for its voxels on its scan, under whichever id or case's name it was made.
        """
        mask_id = mask_id or record.mask_id
        present = {voxels_of(each): each for each in (mask_id, record.mask_id)}
        same_voxels = (entry for voxels in present for entry in self._index[1].get(voxels, []))
        of_copies = [entry for entry in same_voxels if entry.case != record.case and entry.is_about_the_scan_of(record)]
        entries = _standing(
            entry.model_copy(update={"mask_id": present.get(voxels_of(entry.mask_id), entry.mask_id)})
            for entry in (*self.of_case(record.case), *of_copies)
        )
        others = [entry for entry in entries if entry.mask_id not in (mask_id, record.mask_id)]
        return Review(
            mask_id,
            [entry for entry in entries if models_mask_id(entry.mask_id) == record.mask_id],
            [entry for entry in others if entry.objects and not names_its_voxels(entry.mask_id)],
        )

    def by_case(self, records: Iterable[CaseRecord], corrections: Mapping[str, str] | None = None) -> dict[str, Review]:
        """Give the review of each case that has an entry.

        Args:
            corrections: the id of each corrected mask. Without them, the reviews are those of the model's masks.
        """
        reviews = {record.case: self.review(record, (corrections or {}).get(record.case)) for record in records}
        return {case: review for case, review in reviews.items() if review.entries}


def _hash(entries: Iterable[Entry]) -> str:
    """Hash the entries. Fields at their defaults are left out, so that a new field changes no stored hash."""
    return hash_json([entry.model_dump(mode="json", exclude_defaults=True) for entry in entries])
