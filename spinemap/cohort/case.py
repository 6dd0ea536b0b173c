"""The specification of a case to process, and the state of a case as stored in case.json."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from spinemap.cohort.correction_cells import (
    DENSITY_LEVEL_COLUMN,
    EXCLUDED_COLUMN,
    parse_density_level,
    parse_exclusion_reason,
)
from spinemap.cohort.read_errors import MISSING_FILE_ERRORS, InaccessibleFileError, is_file_present
from spinemap.cohort.settings import CaseSettings
from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level
from spinemap.core.serialization import from_stored, stored_as, to_stored
from spinemap.io.atomic_output import write_json_atomically
from spinemap.io.checksums import compute_combined_checksum
from spinemap.io.filenames import RESULT_FILENAME

if TYPE_CHECKING:
    from spinemap.io.dicom.headers import DicomSeries

CASE_STATE_FILENAME = "case.json"
CASE_STATE_FORMAT_VERSION = 2
# The keys of case.json that hold a field unchanged, with the type of each.
_STORED_FIELDS = {
    "settings": CaseSettings,
    "fingerprint": str,
    "error": str,
    "mask_key": str,
    "wish": str,
    "named": bool,
    "copies": tuple,
    "listed": dict,
    "typed": dict,
    "history": tuple,
}
_VERSION_1_DEFAULTS = {"mask_key": "", "wish": "", "named": False, "copies": (), "typed": {}, "history": ()}
_PSEUDONYM_DIGIT_COUNT = 8


@dataclass(frozen=True)
class CaseSpec:
    """An input image and everything that its result depends on.

    Args:
        name: Requested case name. The case directory gets another name if this one is invalid or in use.
        source: Image file or directory.
        settings: Settings to run the case with.
        series: DICOM series, if already indexed, so that the worker need not read every header again.
        has_explicit_name: Whether the user specified `name`. Otherwise `name` is derived from `source`.
        error: Reason why the case cannot be processed, if known in advance.
        image_checksum: Checksum of the contents of all image files, or empty if the files are unreadable.
        mask_checksum: Checksum of the contents of all mask files, or empty if there is no readable mask.
        gzip_variant_checksum: Checksum of a sibling file that differs only by gzip compression, such as `a.nii` and
            `a.nii.gz`.
        duplicate_paths: Other paths at which the same image was found.
        manifest_values: Settings, patient and visit from the manifest or the command line.
        overrides: Cells that the user edited in cases.csv.
        is_changed_only_by_overrides: Whether only `overrides` can have changed the settings since the previous run.
        case_table_row: Row of the case, if the manifest is a cases.csv.
    """

    name: str
    source: Path
    settings: CaseSettings = field(default_factory=CaseSettings)
    series: "DicomSeries | None" = None
    has_explicit_name: bool = False
    error: str = ""
    image_checksum: str = ""
    mask_checksum: str = ""
    gzip_variant_checksum: str = ""
    duplicate_paths: tuple[str, ...] = ()
    manifest_values: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)
    is_changed_only_by_overrides: bool = False
    case_table_row: dict[str, str] = field(default_factory=dict)


class CaseEvent(StrEnum):
    """A review event that cannot be inferred from a result after the result is corrected or accepted."""

    # The values are stored in case.json and must never change.
    FLAGGED = "flagged"
    EDITED = "edited by hand"
    ACCEPTED = "accepted"


@dataclass(frozen=True)
class CaseState:
    """The inputs and review history of a case, as stored in case.json.

    Args:
        directory: Case directory, which contains the result.
        source: Image file or directory.
        settings: Settings of the result, or of the pending run.
        image_checksum: Checksum of the image. Format version 1 hashed only a sample of the file.
        error: Error message, if the case failed.
        mask_checksum: Checksum of the mask.
        requested_name: Requested case name. Empty in format version 1.
        has_explicit_name: Whether the user specified `requested_name`.
        duplicate_paths: Other paths at which the same image was found.
        manifest_values: Settings, patient and visit from the manifest or the command line.
        overrides: Cells that the user edited in cases.csv. Overrides take precedence over `manifest_values`, and may
            not have been applied to the result yet.
        history: `CaseEvent` values, which methods.txt counts.
    """

    directory: Path = field(metadata=stored_as("folder"))
    source: Path = field(metadata=stored_as("source"))
    settings: CaseSettings = field(metadata=stored_as("settings"))
    image_checksum: str = field(metadata=stored_as("fingerprint"))
    error: str = field(default="", metadata=stored_as("error"))
    mask_checksum: str = field(default="", metadata=stored_as("mask_key"))
    requested_name: str = field(default="", metadata=stored_as("wish"))
    has_explicit_name: bool = field(default=False, metadata=stored_as("named"))
    duplicate_paths: tuple[str, ...] = field(default=(), metadata=stored_as("copies"))
    manifest_values: dict[str, str] = field(default_factory=dict, metadata=stored_as("listed"))
    overrides: dict[str, str] = field(default_factory=dict, metadata=stored_as("typed"))
    history: tuple[str, ...] = field(default=(), metadata=stored_as("history"))

    @property
    def effective_values(self) -> dict[str, str]:
        """Return the manifest values with the user's overrides applied."""
        return self.manifest_values | self.overrides

    @property
    def exclusion_reason(self) -> str:
        """Return the reason why the case is excluded, or "" if it is included."""
        return parse_exclusion_reason(self.effective_values.get(EXCLUDED_COLUMN, ""))

    @property
    def density_level(self) -> Level | None:
        """Return the level that a reader chose for the attenuation, if any."""
        with suppress(SpineMapError):  # release 0.2.0 stores any text under this heading as a note
            return parse_density_level(self.effective_values.get(DENSITY_LEVEL_COLUMN, ""))
        return None

    @property
    def pseudonym(self) -> str:
        """Return a name for the de-identified report that does not reveal the case name, which may be a patient's."""
        checksum = compute_combined_checksum([self.name, self.image_checksum or str(self.source)])
        return f"case-{checksum[:_PSEUDONYM_DIGIT_COUNT]}"

    @property
    def has_scan(self) -> bool:
        """Return True if the source is an image, and False if the source is a mask."""
        return self.settings.has_scan

    @property
    def is_unreadable(self) -> bool:
        """Return whether this state is a placeholder for a missing or corrupt case.json."""
        return self.source == self.directory

    @property
    def name(self) -> str:
        """Return the name of the case directory."""
        return self.directory.name

    @property
    def cohort_directory(self) -> Path:
        """Return the output directory of the cohort that contains the case."""
        return self.directory.parent.parent

    @property
    def series_id(self) -> str | None:
        """Return the identifier of the selected DICOM series, if any."""
        return self.settings.series_id

    @property
    def model_directory(self) -> str | None:
        """Return the directory of the user's custom model, if any."""
        return self.settings.model_directory

    @property
    def has_result(self) -> bool:
        """Return whether the state is readable and the case directory contains result.json."""
        return not self.is_unreadable and is_file_present(self.directory / RESULT_FILENAME)

    def add_events(self, *events: CaseEvent) -> "CaseState":
        """Return a copy of this state with `events` added to the history."""
        return replace(self, history=tuple(dict.fromkeys((*self.history, *events))))

    def write_file(self) -> None:
        """Write case.json atomically."""
        paths = [str(self.source)]
        with suppress(ValueError):  # no relative path exists between Windows drives
            paths.append(os.path.relpath(self.source, self.directory))
        self.directory.mkdir(parents=True, exist_ok=True)
        content = {key: value for key, value in to_stored(self).items() if key in _STORED_FIELDS}
        content["settings"] = dict(self.settings)
        write_json_atomically(
            self.directory / CASE_STATE_FILENAME, {"format": CASE_STATE_FORMAT_VERSION, "source": paths, **content}
        )

    @classmethod
    def from_directory(cls, directory: Path) -> "CaseState":
        """Read case.json from `directory`, or return a placeholder if the file is missing or corrupt.

        The source path is stored in absolute and relative form, so it still resolves after the results are moved, with
        or without the images. An inaccessible file raises InaccessibleFileError.
        """
        try:
            content = json.loads((directory / CASE_STATE_FILENAME).read_bytes())
            if content["format"] > CASE_STATE_FORMAT_VERSION:
                raise SpineMapError(f"{directory} was written by a newer SpineMap. Update SpineMap.")
            paths = [to_absolute_path(directory / path) for path in content["source"]]
            # Before Python 3.14, Path.exists raises PermissionError where os.path.exists returns False.
            source = next(filter(os.path.exists, paths), paths[0])
            stored = _VERSION_1_DEFAULTS | {"listed": content["settings"]} | content
            values = {key: as_type(stored[key]) for key, as_type in _STORED_FIELDS.items()}
            return from_stored(cls, values | {"folder": directory, "source": source})
        except (*MISSING_FILE_ERRORS, ValueError, KeyError, TypeError, IndexError):
            return cls(
                directory,
                directory,
                CaseSettings(),
                "",
                error=f"{directory / CASE_STATE_FILENAME} is damaged or missing. Run the cohort again.",
            )
        except OSError as error:
            raise InaccessibleFileError.from_error(directory / CASE_STATE_FILENAME, error) from error


def to_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path without resolving symlinks, because a link's name determines the case name."""
    return Path(os.path.abspath(path))  # noqa: PTH100
