"""The lines that tell each finished case on the terminal."""

from rich.console import Console

from monai_unc.quality.wording import percent
from monai_unc.records.results import CaseRecord


class Terminal:
    """Prints on standard error, unless it is ``quiet``."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self._printed_notes: set[str] = set()

    def say(self, sentence: str) -> None:
        self.console.print(sentence)

    def tell_case(self, count: str, record: CaseRecord) -> None:
        """Print a case's verdict behind its ``count``, and its first reason if it needs review."""
        line = [f"[{count}] {record.case}: {', '.join(_outcome(record))}, {record.seconds:.1f} s."]
        if record.review and record.reasons:
            line.append(record.reasons[0])
        self.say(" ".join(line))
        for note in record.notes:  # most hold for every scan of a run, so each is said once
            if note not in self._printed_notes and note not in line:
                self.say(f"  {note}")
            self._printed_notes.add(note)


def _outcome(record: CaseRecord) -> list[str]:
    """Word a case's verdict, and then its risk and FIU-OD where it has them."""
    if record.status != "ok":
        return ["failed" if record.status == "failed" else "REVIEW, empty mask"]
    words = [{True: "REVIEW", False: "not flagged", None: "not calibrated"}[record.review]]
    if any(finding.kind == "not_checked" for finding in record.findings):
        words.append("nothing was checked")
    if record.unfamiliar:
        words.append("unfamiliar")
    if (risk := record.scores["risk"]) is not None:
        words.append(f"risk {percent(risk)}")
    if (score := record.scores["fiu_od"]) is not None:
        words.append(f"FIU-OD {score:.3f}")
    return words
