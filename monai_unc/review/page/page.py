"""Writing ``report.html``, a single file that holds its own pictures, styles and scripts."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_unc.files import printable, whole_file
from monai_unc.quality.plain_rule import scales_of
from monai_unc.quality.policy import Policy, limits_under
from monai_unc.quality.structures import flags_by_structure
from monai_unc.quality.wording import volume
from monai_unc.records.names import REPORT_FILE
from monai_unc.records.results import CaseRecord, Evaluation, RunRecord, class_names
from monai_unc.review.audit import Audit
from monai_unc.review.migration import former_ids
from monai_unc.review.outcomes import ReviewedCase, reviewed_cases
from monai_unc.review.page import charts, images, worklist
from monai_unc.review.page.greys import CT_WINDOWS
from monai_unc.review.page.groups import groupings
from monai_unc.review.page.images import CASES_BUDGET, FLAGGED_SHARE, fitted
from monai_unc.review.page.pictures import NoPictures, drawing, slices_of
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import applied_policy, drift_warning
from monai_unc.runs.reference_labels import ReferenceLabels
from monai_unc.runs.sharing import for_sharing, known_files, without_folders
from monai_unc.runs.table import shown_columns

_MOST_VOLUME_COLUMNS = 4

TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def _page_share(run: RunRecord, record: CaseRecord) -> int:
    """Return a case's weight when the page's bytes are divided among the pictures."""
    if record.status == "failed":
        return 0
    return FLAGGED_SHARE if record.review or run.is_audited(record) else 1


def _bounds_misses(policy: Policy | None, run: RunRecord) -> bool:
    return bool(policy and policy.risk and policy.risk.miss_rate and policy.given_masks == run.given_masks)


def _cases(
    folder: RunFolder,
    run: RunRecord,
    cases: Sequence[ReviewedCase],
    evaluation: Evaluation | None,
    may_go_on: Callable[[], None],
) -> Iterator[dict[str, Any]]:
    """Yield what the page's script shows of each case. Only one case's pictures are in memory at a time."""
    records = [case.record for case in cases]
    shares = [_page_share(run, record) for record in records]
    figures = evaluation.cases if evaluation else {}
    facts = [worklist.case_facts(case, figures.get(case.record.case, {})) for case in cases]
    dice = charts.dice_of(evaluation)
    source = evaluation.labels if evaluation else None
    labels = ReferenceLabels(source) if source and Path(source).exists() else None
    mask_ids = {case.record.case: case.correction.mask_id for case in cases if case.correction}
    bytes_left = CASES_BUDGET - len(json.dumps(facts))
    shares_left = sum(shares)
    for record, share, case_facts in zip(records, shares, facts, strict=True):
        may_go_on()
        views, problem = None, ""
        if share:
            try:
                with drawing():
                    reference = labels if record.case in dice else None
                    drawn = slices_of(folder, record, len(records), reference, mask_ids.get(record.case))
                views, used = fitted(drawn, bytes_left * share / shares_left, bytes_left)
                problem = "" if views.planes else f"The page is full; see {folder.preview_file(record.case).name}."
                bytes_left -= used
            except NoPictures as error:
                problem = without_folders(printable(str(error)), known_files(folder, run, record))
            shares_left -= share
        yield case_facts | {"views": views and views.model_dump(exclude_none=True), "problem": problem}


def write_report(folder: RunFolder, may_go_on: Callable[[], None] = lambda: None) -> None:
    """Write the review page from the saved files of a finished run. The caller must hold the folder's lock.

    Args:
        may_go_on: is called now and then. If it raises, the earlier page stays.
    """
    run, records = folder.finished()
    may_go_on()
    records = worklist.most_doubtful_first((for_sharing(folder, run, record) for record in records), run)
    cases = reviewed_cases(folder, records)
    corrections = {case.record.case: case.correction for case in cases if case.correction}
    policy = applied_policy(folder, run.policy_sha256)
    audit = Audit.of(run, cases, limits_under(policy)) if run.audit_limit else None
    evaluation = folder.evaluation()
    scales = scales_of(policy) if policy else {}
    dice = charts.dice_of(evaluation)
    values = charts.score_values(records)
    if policy:
        score_scales = {name: scales[name]._asdict() for name in policy.scores}
    else:
        score_scales = {"fiu_od": {"values": values.get("fiu_od", []), "threshold": None}}
    classes = class_names(records, judged=True)
    with_a_mask = [record for record in records if record.status == "ok"]
    scores = [name for name in worklist.SCORES if any(record.scores.get(name) is not None for record in with_a_mask)]
    groups = groupings([record.case for record in records], shown_columns(run))
    shared = {
        "among": score_scales,
        "calibrated": bool(policy),
        "isBounded": bool(audit) or _bounds_misses(policy, run),
        "scores": {name: worklist.plain_words(name) for name in worklist.SCORES},
        "windows": CT_WINDOWS,
        "flags": worklist.FLAGS,
        "decisions": worklist.DECISIONS,
        "tops": images.TOPS,
        "kept": [[worklist.entry_facts(entry) for entry in case.review.entries] for case in cases],
        "formerIds": [former_ids(folder, record) for record in records],
        "groups": list(groups.values()),
        "series": charts.series(records, evaluation) if groups else [],
    }
    page = TEMPLATES.get_template("report.html").stream(
        run=run,
        policy=policy,
        drift=drift_warning(policy, records) if policy else None,
        audit=audit,
        records=records,
        corrections=corrections,
        counts=Counter(map(worklist.flag, records)),
        scores=scores,
        flagged_structures=flags_by_structure(records).most_common(),
        classes=classes[:_MOST_VOLUME_COLUMNS],
        cases=_cases(folder, run, cases, evaluation, may_go_on),
        shared=shared,
        groups=list(groups),
        colours=images,
        distributions=charts.distributions(values, scales) if values else None,
        charts=charts.evaluation_charts(evaluation, run.policy_sha256) if evaluation else [],
        dice=dice,
        figures=evaluation.cases if evaluation else {},
        worst=charts.worst_unflagged(records, dice),
        worklist=worklist,
        volume=volume,
    )
    with folder.writing(folder.path / REPORT_FILE) as staged, whole_file(staged) as stream:
        page.dump(stream, "utf-8")
