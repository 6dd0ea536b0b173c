"""The output directory of a cohort: its file names, its lock, and a stable subdirectory name for each case."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from spinemap.cohort.case import CASE_STATE_FILENAME, CaseState
from spinemap.cohort.read_errors import MISSING_FILE_ERRORS, InaccessibleFileError, is_file_present
from spinemap.cohort.study import read_study_design
from spinemap.core.errors import SpineMapError
from spinemap.core.types import Modality
from spinemap.io.atomic_output import MANIFEST_FILES_KEY, AtomicOutput, write_json_atomically
from spinemap.io.filenames import BACKUP_DIRECTORY_NAME, RESULT_FILENAME, find_unused_path, iter_numbered_names
from spinemap.io.locking import acquire_write_lock
from spinemap.io.result_schema import read_result_json

COHORT_FILENAME = "cohort.json"
CASE_TABLE_FILENAME = "cases.csv"
MEASUREMENT_TABLE_FILENAME = "measurements.csv"
HTML_REPORT_FILENAME = "index.html"
SUMMARY_TABLE_FILENAME = "summary.csv"
DICTIONARY_FILENAME = "dictionary.csv"
METHODS_FILENAME = "methods.txt"
DEIDENTIFIED_REPORT_FILENAME = "share.html"
CHANGES_FILENAME = "changes.csv"
CHANGES_BY_LEVEL_FILENAME = "changes_by_level.csv"
TABLE1_FILENAME = "table1.csv"
FLOW_FILENAME = "flow.csv"
CASES_DIRECTORY = "cases"
MAX_CASE_NAME_LENGTH = 60  # in characters; at up to 4 UTF-8 bytes each, within the 255-byte file name limit
_INVALID_NAME_PATTERN = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)$)', re.I
)


@dataclass(frozen=True)
class CohortDirectory:
    """The output directory at `path` of a cohort whose modality is `kind`."""

    path: Path
    kind: Modality

    @classmethod
    def from_path(cls, path: Path) -> "CohortDirectory":
        """Return the existing cohort at `path`, with its stored modality."""
        cohort = cls(path, Modality.CT)
        if kind := cohort._read_declared_modality() or cohort._infer_modality_from_results():
            return cls(path, Modality(kind))
        raise SpineMapError(f"{path} is not the output directory of a cohort.")

    @property
    def output(self) -> AtomicOutput:
        """Return the atomic writer for the cohort's tables and reports."""
        names = (
            CASE_TABLE_FILENAME,
            MEASUREMENT_TABLE_FILENAME,
            HTML_REPORT_FILENAME,
            SUMMARY_TABLE_FILENAME,
            DICTIONARY_FILENAME,
            METHODS_FILENAME,
            DEIDENTIFIED_REPORT_FILENAME,
            CHANGES_FILENAME,
            CHANGES_BY_LEVEL_FILENAME,
            TABLE1_FILENAME,
            FLOW_FILENAME,
            *map(get_figure_filename, read_study_design(self.path).endpoints),
        )
        return AtomicOutput(self.path, COHORT_FILENAME, names, overwrite=True, allows_locked_files=True)

    def list_case_tables(self) -> list[Path]:
        """Return the paths of cases.csv and of the fallback copies written while Excel had cases.csv locked."""
        names = [CASE_TABLE_FILENAME]
        with suppress(OSError, ValueError, KeyError, TypeError):
            filenames = json.loads((self.path / COHORT_FILENAME).read_bytes())[MANIFEST_FILES_KEY]
            names += [name for name in filenames if re.fullmatch(r"cases-new(-\d+)?\.csv", name)]
        return [self.path / name for name in names if (self.path / name).exists()]

    def load_case_states(self) -> list[CaseState]:
        """Load the state of every case, sorted by directory. An inaccessible case raises InaccessibleFileError."""
        try:
            directories = sorted((self.path / CASES_DIRECTORY).iterdir())  # `glob` would ignore a read error
        except MISSING_FILE_ERRORS:
            return []
        except OSError as error:
            raise InaccessibleFileError.from_error(self.path / CASES_DIRECTORY, error) from error
        return [
            CaseState.from_directory(directory)
            for directory in directories
            if any(is_file_present(directory / name) for name in (CASE_STATE_FILENAME, RESULT_FILENAME))
        ]

    def check_writable(self, input_paths: Iterable[Path] = ()) -> None:
        """Raise SpineMapError unless the output can be written without overwriting `input_paths`.

        Call this method before a long job to fail early.
        """
        declared_kind = self._read_declared_modality()
        if declared_kind or not self._has_cases():
            self.output.check_writable(
                path for path in input_paths if path.resolve() != self.path / CASE_TABLE_FILENAME
            )
        kind = declared_kind or self._infer_modality_from_results()
        if kind and kind != self.kind:
            raise SpineMapError(f"{self.path} contains a cohort of kind '{kind}'. Choose another output directory.")

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Hold an exclusive lock against concurrent writers. The lock is released even if the process is killed."""
        self.check_writable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with acquire_write_lock(self.path / ".spinemap-lock", 0):
                if not self._read_declared_modality() and self._has_cases():
                    # The case directories show that SpineMap wrote the tables, so cohort.json can be restored.
                    write_json_atomically(
                        self.path / COHORT_FILENAME,
                        {"kind": self.kind, MANIFEST_FILES_KEY: [*self.output.data_filenames, COHORT_FILENAME]},
                    )
                yield
        except (OSError, UnicodeError) as error:
            raise SpineMapError(f"Cannot write to {self.path}: {error}") from error

    def move_case(self, case_directory: Path, target_directory: Path) -> None:
        """Rename `case_directory` to `target_directory`."""
        try:
            case_directory.rename(target_directory)
        except PermissionError as error:
            message = f"{case_directory} cannot be moved. Close its files in other programs, and try again."
            raise SpineMapError(message) from error

    def archive_case(self, case_directory: Path) -> None:
        """Move `case_directory` to the backup directory instead of deleting it, because it may contain corrections."""
        (self.path / BACKUP_DIRECTORY_NAME).mkdir(exist_ok=True)
        self.move_case(case_directory, find_unused_path(self.path / BACKUP_DIRECTORY_NAME, case_directory.name))

    def _has_cases(self) -> bool:
        return any(self.path.glob(f"{CASES_DIRECTORY}/*/{CASE_STATE_FILENAME}"))

    def _read_declared_modality(self) -> str:
        """Return the modality in cohort.json, or "" if the file is missing or corrupt."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads((self.path / COHORT_FILENAME).read_bytes())
            return content["kind"] if content[MANIFEST_FILES_KEY] else ""
        return ""

    def _infer_modality_from_results(self) -> str:
        for path in self.path.glob(f"{CASES_DIRECTORY}/*/{RESULT_FILENAME}"):
            with suppress(SpineMapError):
                return read_result_json(path.parent)["kind"]
        return ""


def get_figure_filename(endpoint: str) -> str:
    """Return the name of the figure of `endpoint`."""
    return f"figure_{endpoint}.svg"


def to_valid_case_name(requested_name: str) -> str:
    """Convert `requested_name` to a directory name that is valid on every operating system."""
    return _INVALID_NAME_PATTERN.sub("_", requested_name[:MAX_CASE_NAME_LENGTH]) or "case"


def allocate_case_name(requested_name: str, used_names: set[str]) -> str:
    """Return a valid variant of `requested_name` that is not in the case-folded `used_names`, and add it to the set."""
    name = next(
        name for name in iter_numbered_names(to_valid_case_name(requested_name)) if name.casefold() not in used_names
    )
    used_names.add(name.casefold())
    return name
