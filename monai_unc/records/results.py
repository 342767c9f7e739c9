"""The JSON records of a run folder. ``docs/outputs.md`` and ``docs/evaluation.md`` describe each field."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from monai_unc.errors import UncertaintyError, explain, first_few
from monai_unc.files import hash_json, printable, read_json, write_text
from monai_unc.records.mask_ids import mask_id_of
from monai_unc.records.migration import former_mask_id, migrate

FORMAT_VERSION, POLICY_FORMAT = 1, 4
#: The key under which a policy or recipe carries the hash of its own text.
SEAL = "sha256_as_written"


def now() -> datetime:
    """Return the present time as records keep it: in UTC, and to the second."""
    return datetime.now(UTC).replace(microsecond=0)


class DamagedRecord(UncertaintyError):
    """Raised for a file that is missing, cut short, or no such record. One of a newer version is not damaged."""


class _Part(BaseModel):
    """The base of records and their parts, which are immutable and hold only finite numbers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True)


class Record(_Part):
    """The content of a JSON file that has a format version."""

    format_version: int = FORMAT_VERSION
    newest_format: ClassVar[int] = FORMAT_VERSION
    #: A field that every version has. A file without it is another kind of record, whatever its version.
    known_by: ClassVar[str] = "format_version"

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the file. Raise `DamagedRecord` if it is no such record, and refuse one of a newer format."""
        try:
            stored = read_json(path)
        except UncertaintyError as error:
            raise DamagedRecord(str(error)) from None
        try:
            version = Record.model_validate(stored).format_version
            if version > cls.newest_format and cls.known_by in stored:
                raise UncertaintyError(f"{path} has format_version {version}; upgrade monai-unc to open it.")
            return cls.from_stored(stored)
        except ValidationError as error:
            raise DamagedRecord(f"{path} is damaged or not ours: {explain(error, cls.model_fields)}") from None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Build the record from the parsed JSON of any released version."""
        return cls.model_validate(migrate(stored))

    @classmethod
    def load_if_whole(cls, path: Path) -> Self | None:
        """Read the file, or return None if it is missing or damaged."""
        try:
            return cls.load(path)
        except DamagedRecord:
            return None

    def save(self, path: Path) -> None:
        write_text(path, self.as_text() + "\n")

    def as_text(self) -> str:
        return self.model_dump_json(indent=2)


class ModelRecord(_Part):
    """The identity of a model.

    ``settings`` is everything beside the weights that decides the model's output. A model ``reorients`` if it brings
    every scan to one axis order.
    """

    family: str
    weights_sha256: str
    reorients: bool
    settings: dict[str, Any]


class Provenance(_Part):
    """How a result was made: the recipe, the model, the packages' versions and the device.

    ``ignore_label`` marks the voxels of a reference that nobody annotated. It is no part of the model's identity.
    ``given_masks`` is true if the masks came from elsewhere, and the model only checked them. ``structures`` are
    the classes that alone are judged, or None for all.
    """

    recipe: dict[str, Any]
    model: ModelRecord
    versions: dict[str, str]
    device: str
    cpu_kernels: bool | None = None
    ignore_label: int | None = None
    given_masks: bool = False
    structures: list[str] | None = None


class LeftOut(_Part):
    """A file, a folder or a list's row that became no case. ``reason`` is what such things are, as in "masks"."""

    source: str
    reason: str

    @classmethod
    def of(cls, source: str | Path, reason: str) -> Self:
        return cls(source=printable(source), reason=reason)


class ModelSource(_Part):
    """What `load` was given, with full paths."""

    model: str
    settings: dict[str, Any]


class RunRecord(Provenance, Record):
    """The content of ``run.json``.

    Attributes:
        cases: each case's status, once the run has ended.
        columns: by case, its cells in the list of cases.
        carried_columns: those that the user asked for, which alone may be shown.
        time: when the run was begun.
        id: its `identity`, where that does not follow from its weights and its time.
        audit_limit: the highest `lot` of a case in the audit. None if the run has no audit.
        lots: the `lot` that each case had before it was run again, so that the audit keeps its cases.
        earlier_masks: by case, the ids of the masks that it had before it was run again.
    """

    maps: list[str]
    model_source: ModelSource | None = None
    policy_sha256: str | None = None
    seconds: float | None = None
    cases: dict[str, str] = {}
    left_out: list[LeftOut] = []
    columns: dict[str, dict[str, str]] = {}
    carried_columns: list[str] = []
    exports: list[str] = []
    time: AwareDatetime | None = None
    id: str | None = None
    audit_limit: float | None = None
    lots: dict[str, float] = {}
    earlier_masks: dict[str, list[str]] = {}

    @property
    def identity(self) -> str:
        """The hash by which a release knows the run. It stays when the run is moved, resumed or overwritten."""
        return self.id or hash_json([self.model.weights_sha256, self.time and self.time.timestamp()])

    def lot(self, record: "CaseRecord") -> float:
        """Give a case its random number from 0 to 1, which follows from the recipe's seed, its name and its scan."""
        if record.case in self.lots:
            return self.lots[record.case]
        return int(hash_json([self.recipe.get("seed"), record.case, record.input_sha256])[:12], 16) / 16**12

    def is_audited(self, record: "CaseRecord") -> bool:
        """Tell whether a case is one of the unflagged ones that the audit has drawn."""
        return self.audit_limit is not None and not record.review and self.lot(record) <= self.audit_limit

    def remembering(self, records: Iterable["CaseRecord"]) -> Self:
        """Keep what the review needs to know of these cases, which are about to be run again."""
        lots, masks = dict(self.lots), dict(self.earlier_masks)
        for record in (record for record in records if record.status != "failed"):
            masks[record.case] = list(dict.fromkeys([*masks.get(record.case, []), record.mask_id]))
            if self.audit_limit is not None:
                lots[record.case] = self.lot(record)
        return self.model_copy(update={"lots": lots, "earlier_masks": masks})

    def masks_before(self, record: "CaseRecord") -> list[str]:
        """List the ids of the other masks that a case had before it was run again."""
        return [mask_id for mask_id in self.earlier_masks.get(record.case, []) if mask_id != record.mask_id]


class Membership(_Part):
    """FIU-OD's lower and upper membership functions of a class, over the relative depth from its rim."""

    depth: list[float]
    lower: list[float]
    upper: list[float]


class Expected(_Part):
    """A policy's estimate of a class's true Dice, with intervals for that and for its true size.

    ``volume_ml`` is the likeliest true volume: that of the mask, corrected for the model's bias.
    """

    dice: float
    dice_interval: tuple[float, float]
    voxels_interval: tuple[float, float]
    volume_ml: float | None = None
    volume_ml_interval: tuple[float, float] | None


class ClassRecord(_Part):
    """One foreground class of a case. Its scores stand beside these fields, each under its name.

    ``lesion_count`` is how many pieces the mask has of a class that comes in pieces. The case may list fewer.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float | None] = Field(init=False)

    labels: list[int]
    volume_ml: float | None
    voxels: int
    membership: Membership
    review: bool | None = None
    risk: float | None = None
    expected: Expected | None = None
    lesion_count: int | None = None

    def score(self, name: str) -> float | None:
        """Return a score by its name. It is None also if it did not exist when the record was written."""
        return self.__pydantic_extra__.get(name)


class Finding(_Part):
    """Why a case is flagged, as data. ``docs/flag.md`` explains the kinds.

    Attributes:
        class_name: None where the finding is about the whole case.
        measure: what was measured, such as a score's name.
        usual: the range of the calibration cases, or the values that they had.
    """

    kind: str
    class_name: str | None = Field(default=None, validation_alias="class", serialization_alias="class")
    measure: str | None = None
    value: float | str | None = None
    usual: list[float] | list[str] | None = None
    typical: float | None = None


RegionKind = Literal["missing", "spurious", "border"]


class RegionRecord(_Part):
    """A place to look at: a part that may be missing, a piece that may be spurious, or an unsure border.

    Attributes:
        centre_voxel: one of its voxels, counted from 0 along the scan's own axes.
        centre_mm: the same in RAS coordinates. Like the volume, it is None for a 2D image or without a voxel size.
        box: its start and stop on each axis.
    """

    kind: RegionKind
    class_name: str = Field(validation_alias="class", serialization_alias="class")
    voxels: int
    volume_ml: float | None
    centre_voxel: list[int]
    centre_mm: list[float] | None
    box: list[tuple[int, int]]


class SliceRecord(_Part):
    """A slice that may need fixing. ``index`` counts from 0 along the case's ``slice_axis``."""

    index: int
    risk: float


class LesionRecord(_Part):
    """One piece of a class that comes in pieces. Its size and place are given as those of a `RegionRecord`.

    Attributes:
        confidence: the chance that it is a real lesion.
        in_mask: False for a candidate, which the mask lacks but some samples found.
    """

    class_name: str = Field(validation_alias="class", serialization_alias="class")
    voxels: int
    volume_ml: float | None
    centre_voxel: list[int]
    centre_mm: list[float] | None
    confidence: float
    in_mask: bool
    box: list[tuple[int, int]] | None = None


class CaseRecord(Record):
    """The content of ``<case>.json``: a case's verdict, scores and provenance.

    Attributes:
        input_sha256: the hash of the scan's files.
        scan_sha256, mask_sha256: the hashes of the scan's and the mask's voxels, from `scans.identity`.
        patient_sha256: as `Case.patient`.
        mask_findings: the gaps and islands of all classes. ``findings`` has those that flag the case.
        is_outdated: the verdict is by a rule that no longer exists, so the case is to be judged anew.
    """

    known_by: ClassVar[str] = "case"

    case: str
    source: str
    status: Literal["ok", "empty", "failed"]
    review: bool | None
    unfamiliar: bool | None = None
    reasons: list[str]
    findings: list[Finding] = []
    regions: list[RegionRecord] = []
    slices: list[SliceRecord] = []
    slice_axis: int | None = None
    lesions: list[LesionRecord] = []
    notes: list[str]
    scores: dict[str, float | None]
    classes: dict[str, ClassRecord] = {}
    samples: int = 0
    adapted_rate: float | None = None
    compiled: bool = False
    orientation: str | None = None
    reoriented_to: str | None = None
    spacing: list[float] | None = None
    voxel_ml: float | None = None
    files: list[str]
    series_files: list[list[str]] = []
    series_sha256: str | None = None
    series_findings: list[Finding] = []
    mask_findings: list[Finding] = []
    export_notes: dict[str, str] = {}
    input_sha256: str | None
    scan_sha256: str | None = None
    mask_sha256: str | None = None
    patient_sha256: str | None = None
    prompts_sha256: str | None = None
    given_mask: str | None = None
    policy_sha256: str | None = None
    is_outdated: bool = False
    time: AwareDatetime | None = None
    seconds: float
    provenance: Provenance

    @property
    def class_labels(self) -> dict[str, list[int]]:
        return {name: class_record.labels for name, class_record in self.classes.items()}

    @property
    def judged(self) -> dict[str, ClassRecord]:
        """The classes that the verdict is about."""
        chosen = self.provenance.structures
        return {name: part for name, part in self.classes.items() if chosen is None or name in chosen}

    def about(self, structures: list[str] | None) -> Self:
        """Return the record for judging only these classes, whose means are then its scores. None stands for all."""
        if structures is None and self.provenance.structures is None:
            return self
        record = self.model_copy(update={"provenance": self.provenance.model_copy(update={"structures": structures})})
        means = {}
        for score in {score for part in self.classes.values() for score in part.model_extra or ()}:
            values = [value for part in record.judged.values() if (value := part.score(score)) is not None]
            means[score] = fmean(values) if values else None
        return record.model_copy(update={"scores": self.scores | means})

    def is_judged_as(self, run: "RunRecord") -> bool:
        """Tell whether the verdict is what the run's policy, or none, gives for its structures today."""
        is_alike = (self.policy_sha256, self.provenance.structures) == (run.policy_sha256, run.structures)
        return is_alike and not self.is_outdated

    @property
    def mask_origin(self) -> str:
        return mask_origin(self.input_sha256, self.prompts_sha256, self.provenance)

    @property
    def mask_id(self) -> str:
        """The id of the model's mask. Empty masks are all alike, so such a mask, or none, is known by its scan."""
        if self.status != "ok":
            return mask_id_of(self.case, hash_json([self.status, self.scan_sha256 or self.input_sha256]))
        return mask_id_of(self.case, self.mask_sha256) if self.mask_sha256 else former_mask_id(self)


def class_names(records: Iterable[CaseRecord], *, judged: bool = False) -> list[str]:
    """List the classes that any of these cases has, or only those that are ``judged``."""
    return list(dict.fromkeys(name for record in records for name in (record.judged if judged else record.classes)))


def describe_left_out(left_out: Iterable[LeftOut]) -> list[str]:
    """Say for each reason how many were left out and which, as in ``masks (2): a_seg.nii.gz, b_seg.nii.gz``."""
    groups = defaultdict(list)
    for entry in left_out:
        groups[entry.reason].append(entry.source)
    return [f"{reason} ({len(sources)}): {first_few(sources)}" for reason, sources in groups.items()]


def mask_origin(input_sha256: str | None, prompts_sha256: str | None, provenance: Provenance) -> str:
    """Return one hash of what a mask is made from: the scan, its prompts and the weights."""
    return hashlib.sha256(f"{input_sha256} {prompts_sha256} {provenance.model.weights_sha256}".encode()).hexdigest()


class Estimate(BaseModel):
    """A value with its 95% interval, and the p-value of a paired test against each named baseline.

    A share of cases also has their ``count`` and the ``total`` that it is of.
    """

    value: float | None
    low: float | None
    high: float | None
    p_against: dict[str, float | None] = {}
    count: int | None = None
    total: int | None = None


#: Rows are methods or classes, and columns are metrics.
Table = dict[str, dict[str, Estimate]]


class Curve(BaseModel):
    """The points of one line in a chart. In a reliability diagram, ``counts`` gives the voxels behind each."""

    x: list[float]
    y: list[float]
    counts: list[int] | None = None


class Evaluation(Record):
    """The content of ``evaluation.json``: how a run fares against reference labels.

    ``curves`` holds, for each chart, a curve for each map or score. ``policy_sha256`` is of the policy whose scores
    were evaluated, and ``structures`` is as in `Provenance`. ``labels`` is where the report finds the reference
    outlines.
    """

    counts: dict[str, dict[str, int]]
    pass_rate: float
    tables: dict[str, Table]
    cases: dict[str, dict[str, float | None]]
    curves: dict[str, dict[str, Curve]] = Field(default_factory=dict)
    policy_sha256: str | None = None
    structures: list[str] | None = None
    labels: str | None = None
