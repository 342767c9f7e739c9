"""``evaluation.json``. ``docs/evaluation.md`` describes its figures."""

from pydantic import BaseModel, Field

from monai_unc.runs.records import Record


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
    """``counts`` says how many voxels each point of a reliability diagram stands for."""

    x: list[float]
    y: list[float]
    counts: list[int] | None = None


class Evaluation(Record):
    """``curves`` holds, for each chart, a curve for each map or score. ``policy_sha256`` is of the policy whose
    scores were evaluated. ``labels`` is where the report finds the reference outlines."""

    counts: dict[str, dict[str, int]]
    pass_rate: float
    tables: dict[str, Table]
    cases: dict[str, dict[str, float | None]]
    curves: dict[str, dict[str, Curve]] = Field(default_factory=dict)
    policy_sha256: str | None = None
    labels: str | None = None
