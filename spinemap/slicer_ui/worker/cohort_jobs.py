"""Worker jobs that load a cohort's cases for review and save the accepted ones. They do not depend on Slicer."""

from dataclasses import dataclass, replace

from spinemap.cohort.acceptance import accept_case, has_in_place_edits
from spinemap.cohort.case import CaseSpec, CaseState
from spinemap.cohort.checksums import add_checksums, list_source_files
from spinemap.cohort.corrections import set_case_exclusion
from spinemap.cohort.directory import CohortDirectory
from spinemap.cohort.file_cache import FileCache, get_file_revision
from spinemap.cohort.overrides import import_overrides
from spinemap.cohort.reports.writer import write_cohort_reports
from spinemap.cohort.status import CaseEntry, read_case_entry, sort_by_review_priority
from spinemap.core.errors import SpineMapError
from spinemap.core.result import Result
from spinemap.io.filenames import find_existing_exports
from spinemap.io.paths import is_archive
from spinemap.modalities import get_modality_handler
from spinemap.slicer_ui.worker.jobs import ResultSnapshot, SerializableImage, crop_result_labels


@dataclass(frozen=True)
class LoadedCase:
    """A case that is ready to be added to the scene.

    Args:
        image: The CT volume or radiograph.
        result: The measured result, including any corrections made in the case's files.
        has_manual_edits: Whether the case's files contained corrections.
        file_revisions: The revisions of the case's files, taken just before the files were read.
    """

    image: SerializableImage
    result: Result
    has_manual_edits: bool
    file_revisions: tuple[object, ...] = ()


@dataclass(frozen=True)
class CaseAcceptance:
    """A case that a reader has accepted.

    Args:
        cohort: The cohort's output directory.
        case_state: The stored state of the case.
        snapshot: The accepted result.
        has_manual_edits: Whether the result was corrected manually.
    """

    cohort: CohortDirectory
    case_state: CaseState
    snapshot: ResultSnapshot
    has_manual_edits: bool

    def save_case(self) -> tuple[CaseEntry, str]:
        """Rewrite the case's files, its exports and the cohort's reports; return the new entry and any warnings."""
        case_directory = self.case_state.directory
        with self.cohort.lock_directory():
            messages = import_overrides(self.cohort)  # before the case changes, while the table still matches it
            image = self.snapshot.image.to_image()
            handler, result = get_modality_handler(self.cohort.kind), self.snapshot.build_result(image)
            exports = find_existing_exports(case_directory)
            case_state = accept_case(handler, case_directory, result, image, self.has_manual_edits, exports)
            messages.append(write_cohort_reports(self.cohort, changed_case_directory=case_directory).message)
        return read_case_entry(case_state), " ".join(messages).strip()

    def to_loaded_case(self) -> LoadedCase:
        """Return the case with its corrections, so that it can be reopened after a failed save."""
        image = self.snapshot.image
        return LoadedCase(image, self.snapshot.build_result(image.to_image()), self.has_manual_edits)


def save_exclusion(cohort: CohortDirectory, case_state: CaseState, reason: str) -> tuple[CaseEntry, str]:
    """Exclude a case for `reason`, or include it if `reason` is empty; return its new entry and any table warnings."""
    with cohort.lock_directory():
        messages = import_overrides(cohort)
        case_state = set_case_exclusion(case_state.directory, reason)
        messages.append(write_cohort_reports(cohort, changed_case_directory=case_state.directory).message)
    return read_case_entry(case_state), " ".join(messages).strip()


def list_reviewable_entries(cohort: CohortDirectory) -> list[CaseEntry]:
    """Return the finished cases of `cohort` that have an image, starting with those that need review."""
    all_entries = sort_by_review_priority(map(read_case_entry, cohort.load_case_states()))
    entries = [entry for entry in all_entries if entry.levels and entry.record.has_scan]
    if not entries:
        raise SpineMapError(f"{cohort.path} contains no finished cohort case whose image is available.")
    return entries


def load_case(cohort: CohortDirectory, case_state: CaseState) -> LoadedCase:
    """Read the image and the result of the case `case_state` in `cohort`."""
    handler, file_revisions = get_modality_handler(cohort.kind), get_case_file_revisions(case_state)
    _check_image_unchanged(cohort, case_state)
    image = handler.read_image(case_state.source, case_state.series_id)
    result = replace(
        handler.read_edited_result(case_state.directory, image), model_directory=case_state.model_directory
    )
    has_manual_edits = has_in_place_edits(handler, case_state.directory, image)
    return LoadedCase(SerializableImage.from_image(image), crop_result_labels(result), has_manual_edits, file_revisions)


def get_case_file_revisions(case_state: CaseState) -> tuple[object, ...]:
    """Return a value that changes whenever an image or result file of the case `case_state` is modified."""
    try:
        files = [*list_source_files(case_state.source), *sorted(case_state.directory.iterdir())]
    except OSError as error:
        raise SpineMapError(f"Cannot read {error.filename}: {error.strerror}") from error
    return tuple(map(get_file_revision, files))


def _check_image_unchanged(cohort: CohortDirectory, case_state: CaseState) -> None:
    """Raise if the image has changed since the run, because accepting would measure an outdated segmentation on it."""
    if not case_state.requested_name or is_archive(case_state.source):  # version 1 and archives use other checksums
        return
    case = add_checksums(
        cohort.kind, CaseSpec(case_state.name, case_state.source, case_state.settings), FileCache(cohort.path)
    )
    if case.image_checksum and case.image_checksum != case_state.image_checksum:
        raise SpineMapError(f"{case_state.source} has changed since {case_state.name} was run. Run the cohort again.")
