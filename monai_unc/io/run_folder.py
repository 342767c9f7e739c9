"""The output folder: who may write it, what it already holds, and where each file goes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monai_unc.errors import UncertaintyError
from monai_unc.io.formats import with_data_file
from monai_unc.io.names import Case, printable
from monai_unc.io.records import RUN_FILE, CaseRecord, RunRecord, differences, hash_files, is_run_folder
from monai_unc.io.table import write_table
from monai_unc.io.write import partial_path, writing

TABLE_FILE = "scores.csv"
EVALUATION_FILE = "evaluation.json"
REPORT_FILE = "report.html"
POLICY_FILE = "applied_policy.json"
DEFAULT_MAPS = ("uncertainty", "error_probability")
OPTIONAL_MAPS = ("mean", "std", "entropy", "mutual_information", "range")


def hash_input(case: Case) -> str | None:
    return hash_files(path for listed in case.files for path in with_data_file(listed))


class RunFolder:
    """A case is complete once its JSON stands, with a status other than ``failed``."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def volume_file(self, case: str, kind: str) -> Path:
        return self.path / case / f"{case}_{kind}.nii.gz"

    def record_file(self, case: str) -> Path:
        return self.path / case / f"{case}.json"

    def saved_file(self, case: str) -> Path:
        return self.path / case / f"{case}.npz"

    def views_file(self, case: str) -> Path:
        return self.path / case / f"{case}_views.json"

    def preview_file(self, case: str) -> Path:
        return self.path / case / f"{case}_preview.png"

    def case_names(self) -> list[str]:
        """The cases that have a record."""
        folders = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(each.name for each in folders if each.is_dir() and self.record_file(each.name).is_file())

    def records(self) -> Iterator[CaseRecord]:
        return (CaseRecord.load(self.record_file(name)) for name in self.case_names())

    def finished(self) -> tuple[RunRecord, list[CaseRecord]]:
        """The records of a run that has come to its end."""
        if not is_run_folder(self.path):
            raise UncertaintyError(
                f"{self.path} is not the output folder of a run (no {RUN_FILE}); give the -o of `monai-unc run`."
            )
        run = RunRecord.load(self.path / RUN_FILE)
        records = list(self.records())
        if run.seconds is None or not records:
            raise UncertaintyError(f"The run in {self.path} has not finished; run it again with --resume.")
        return run, records

    def write_table(self) -> None:
        write_table(self.path / TABLE_FILE, self.records())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system lifts the lock when its process ends, however that happens."""
        lock = FileLock(self.path / ".lock", timeout=0)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise UncertaintyError(f"Another run is writing to {self.path}; wait for it to end.") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, run: RunRecord, prompts: Mapping[Case, str | None], *, resume: bool, overwrite: bool) -> list[Case]:
        """Claim the locked folder for a run, and return the cases that are still to do.

        Args:
            prompts: every case, with the hash of its prompts if the model takes any.
        """
        cases = list(prompts)
        if not is_run_folder(self.path):
            self._refuse_foreign_files(cases)
        elif resume:
            self._check_same_run(run)
            cases = [case for case in cases if not self._is_complete(case, prompts[case], run.maps)]
        elif not overwrite and any(record.status != "failed" for record in self.records()):
            raise UncertaintyError(
                f"{self.path} already holds results; pass --resume to add to them, --overwrite to replace them, "
                "or choose another folder."
            )
        else:
            for name in self._started():
                self.clear(name)
        self.remove(TABLE_FILE, EVALUATION_FILE, REPORT_FILE)  # these stand only for a run that has ended
        if not run.policy_sha256:
            self.remove(POLICY_FILE)
        run.save(self.path / RUN_FILE)
        for case in cases:
            self.clear(case.name)
        return cases

    def remove(self, *names: str) -> None:
        with writing(self.path):
            for name in names:
                (self.path / name).unlink(missing_ok=True)

    def clear(self, case: str) -> None:
        """Remove what we wrote for a case, its record first. Other people's files stay."""
        folder = self.path / case
        with writing(folder):
            for path in self._files(case):
                path.unlink(missing_ok=True)
                partial_path(path).unlink(missing_ok=True)
            if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()

    def _files(self, case: str) -> list[Path]:
        kinds = ("seg", *DEFAULT_MAPS, *OPTIONAL_MAPS)
        others = (self.record_file, self.saved_file, self.views_file, self.preview_file)
        return [*(file(case) for file in others), *(self.volume_file(case, kind) for kind in kinds)]

    def _started(self) -> list[str]:
        """The cases that have a record, or whose writing was cut short. The mask is written after a map."""
        folders = [each.name for each in self.path.iterdir() if each.is_dir()]
        return [
            name
            for name in folders
            if self.record_file(name).is_file() or self.volume_file(name, DEFAULT_MAPS[0]).is_file()
        ]

    def _refuse_foreign_files(self, cases: Collection[Case]) -> None:
        ours = [self.path / name for name in (RUN_FILE, TABLE_FILE, EVALUATION_FILE, REPORT_FILE, POLICY_FILE)]
        ours += [self.record_file(name) for name in self.case_names()]
        for path in ours + [path for case in cases for path in self._files(case.name)]:
            if path.exists():
                raise UncertaintyError(f"{path} exists and belongs to no run of ours; choose another output folder.")

    def _check_same_run(self, run: RunRecord) -> None:
        earlier = RunRecord.load(self.path / RUN_FILE)
        if earlier.policy_sha256 and not run.policy_sha256:
            raise UncertaintyError(f"The cases in {self.path} were flagged by a policy; pass --policy to resume.")
        if changes := differences(earlier, run, "maps"):
            raise UncertaintyError(
                f"{self.path} holds the results of another model or recipe ({changes}); choose another folder."
            )

    def _is_complete(self, case: Case, prompts: str | None, maps: list[str]) -> bool:
        if not self.record_file(case.name).is_file():
            return False
        record = CaseRecord.load(self.record_file(case.name))
        if record.status == "failed":
            return False
        digest = hash_input(case)
        if digest is None:
            raise UncertaintyError(
                f"{printable(case.files[0])} cannot be read to compare it with its result in {self.path}; "
                "restore it or take it off the list."
            )
        if digest != record.input_sha256 and record.source != printable(case.files[0]):
            raise UncertaintyError(
                f"{self.path} holds case {case.name} from another scan, {record.source}; choose another folder."
            )
        files = [self.saved_file(case.name), *(self.volume_file(case.name, kind) for kind in ("seg", *maps))]
        whole = all(path.is_file() for path in files)
        return whole and (digest, prompts) == (record.input_sha256, record.prompts_sha256)
