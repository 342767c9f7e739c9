"""``report.html``: one file that loads nothing from anywhere."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_unc.decision.policy import Policy
from monai_unc.decision.scales import scales_of
from monai_unc.files.write import whole_file
from monai_unc.flagging.apply import applied_policy, flag_folder
from monai_unc.flagging.drift import drift_warning
from monai_unc.report import charts, cohort, colours, worklist
from monai_unc.report.budget import CASES_BUDGET, FLAGGED_SHARE, fitted
from monai_unc.report.case import NoPictures, drawing, slices_of
from monai_unc.runs.evaluation import Evaluation
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.layout import EVALUATION_FILE, REPORT_FILE, TABLE_FILE
from monai_unc.runs.ledger import Owner
from monai_unc.runs.names import printable
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.table import NOT_KNOWN

_MOST_VOLUME_COLUMNS = 4


def _cases(folder: RunFolder, records: Sequence[CaseRecord]) -> Iterator[dict[str, Any]]:
    """What the page's script shows of each case. One case's pictures are in memory at a time."""
    shares = [0 if each.status == "failed" else FLAGGED_SHARE if each.review else 1 for each in records]
    facts = [_facts(each) for each in records]
    room, waiting = CASES_BUDGET - len(json.dumps(facts)), sum(shares)
    for record, share, text in zip(records, shares, facts, strict=True):
        views, problem = None, "There is no mask and no map for this case."
        if share:
            try:
                with drawing():
                    views, used = fitted(slices_of(folder, record), room * share / waiting, room)
                problem = "" if views.planes else f"The page is full; see {folder.preview_file(record.case).name}."
                room -= used
            except NoPictures as error:
                problem = str(error)
            waiting -= share
        yield text | {"views": views and views.model_dump(), "problem": printable(problem)}


def _facts(record: CaseRecord) -> dict[str, Any]:
    classes = []
    for number, (name, found) in enumerate(record.classes.items()):
        facts = [worklist.volume(found)[1]]
        if agreement := found.expected_agreement:
            text = "expected agreement with the model at its best {:.2f} ({:.2f} to {:.2f})"
            facts.append(text.format(agreement.value, *agreement.interval))
        if (expected := found.expected) and record.is_judged_by(record.policy_sha256):
            facts.append("expected Dice {:.2f} ({:.2f} to {:.2f})".format(expected.dice, *expected.dice_interval))
        elif record.policy_sha256:
            facts.append(f"expected Dice {NOT_KNOWN}")
        band = {key: [round(value, 3) for value in values] for key, values in found.membership}
        classes.append({"name": name, "colour": colours.outline_colour(number), "facts": ", ".join(facts), **band})
    verdict = {"flag": worklist.flag(record), "reasons": worklist.reasons(record)}
    return {"case": record.case, "scores": record.scores, "classes": classes, "listed": _listed(record), **verdict}


def _listed(record: CaseRecord) -> list[int]:
    """The classes' numbers in the order of the list. Of many, the flagged and the least certain come first."""
    classes = list(record.classes.values())
    if len(classes) <= _MOST_VOLUME_COLUMNS:
        return list(range(len(classes)))
    return sorted(range(len(classes)), key=lambda n: (not classes[n].review, -(classes[n].score("fiu_od") or 0)))


def write_report(folder: RunFolder) -> None:
    """From the saved files of a finished run. Hold the folder's lock."""
    run, records = folder.finished()
    records = worklist.most_doubtful_first(records)
    policy = applied_policy(folder, run.policy_sha256)
    scales = scales_of(policy) if policy else {}
    evaluated = folder.path / EVALUATION_FILE
    evaluation = None if folder.owner(evaluated) is Owner.USER else Evaluation.load_if_whole(evaluated)
    dice, values = cohort.dice_of(evaluation), cohort.score_values(records)
    if policy:
        among = {name: scales[name]._asdict() for name in policy.scores}
    else:
        among = {"fiu_od": {"values": values.get("fiu_od", []), "threshold": None}}
    classes = list(dict.fromkeys(name for each in records for name in each.classes))
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("report.html").stream(
        title=printable(folder.path.resolve().name),
        run=run,
        policy=policy,
        drift=drift_warning(policy, records) if policy else None,
        records=records,
        counts=Counter(map(worklist.flag, records)),
        scores=[name for name in worklist.SCORES if any(each.scores.get(name) is not None for each in records)],
        classes=classes[:_MOST_VOLUME_COLUMNS],
        cases=_cases(folder, records),
        shared={"among": among, "calibrated": bool(policy), "scores": worklist.SCORES, "flags": worklist.FLAGS},
        colour_scale=colours.scale().tolist(),
        top=colours.TOP,
        distributions=charts.distributions(values, scales) if values else None,
        charts=cohort.evaluation_charts(evaluation, run.policy_sha256) if evaluation else [],
        dice=dice,
        worst=cohort.worst_unflagged(records, dice),
        worklist=worklist,
    )
    with folder.writing(folder.path / REPORT_FILE) as staged, whole_file(staged) as stream:
        page.dump(stream, "utf-8")


def remake_report(folder: RunFolder, policy: Policy | None = None, evaluation: Evaluation | None = None) -> None:
    """With a policy, the cases' records and the table are flagged anew too, so that all files agree."""
    run, records = folder.finished()
    if policy is None and any(not each.is_judged_by(run.policy_sha256) for each in records):
        policy = applied_policy(folder, run.policy_sha256)
    with folder.locked():
        if policy:
            flag_folder(policy, folder)
        if evaluation:
            folder.save(folder.path / EVALUATION_FILE, evaluation)
        if folder.owner(folder.path / TABLE_FILE) is Owner.NOBODY:
            folder.write_table()
        write_report(folder)
