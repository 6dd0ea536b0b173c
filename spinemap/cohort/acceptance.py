"""Acceptance of a case, in cases.csv or in Slicer, and the rewriting of a finished case's files."""

from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from spinemap.cohort.case import CaseEvent, CaseState
from spinemap.cohort.status import read_case_entry
from spinemap.core.result import Result
from spinemap.modalities import ModalityHandler


def accept_case(
    handler: ModalityHandler,
    case_directory: Path,
    result: Result,
    image: sitk.Image | None,
    has_manual_edits: bool,
    exports: Sequence[str] = (),
) -> CaseState:
    """Mark `result` as reviewed and store it with `rewrite_case`, which documents the arguments."""
    return rewrite_case(handler, case_directory, result.mark_reviewed(), image, has_manual_edits, exports)


def rewrite_case(
    handler: ModalityHandler,
    case_directory: Path,
    result: Result,
    image: sitk.Image | None,
    has_manual_edits: bool,
    exports: Sequence[str] = (),
) -> CaseState:
    """Replace the result files of a finished case, add the review events to its case.json, and return its new state.

    Args:
        handler: Handler of the cohort's modality.
        case_directory: Directory of the case, in a locked cohort.
        result: Result to write. It must include every edit that was made in place, because all files are replaced.
        image: Scan or radiograph at full resolution, or None for a mask without a scan.
        has_manual_edits: Whether `result` was corrected manually.
        exports: Additional output formats.
    """
    previous_entry = read_case_entry(CaseState.from_directory(case_directory))
    export_options = build_export_options(previous_entry.record, exports)
    by_hand = result.reviewed or handler.create_output(case_directory, True).has_manual_edits()
    handler.write_result(result, case_directory, image, overwrite=True, by_hand=by_hand, **export_options)
    events = {
        CaseEvent.FLAGGED: previous_entry.is_queued,
        CaseEvent.EDITED: has_manual_edits,
        # A case that was reviewed without an event may contain unrecorded corrections, and must stay protected.
        CaseEvent.ACCEPTED: result.reviewed and not previous_entry.is_reviewed,
    }
    case_state = CaseState.from_directory(case_directory).add_events(
        *(event for event, has_occurred in events.items() if has_occurred)
    )
    case_state.write_file()
    return case_state


def has_in_place_edits(handler: ModalityHandler, case_directory: Path, image: sitk.Image | None) -> bool:
    """Return whether the segmentation or the points of `image` were edited in the files in `case_directory`."""
    # The file checksums are compared first, which is faster than reading the segmentation.
    return handler.create_output(case_directory, True).has_manual_edits() and handler.has_edits(case_directory, image)


def build_export_options(case_state: CaseState, exports: Sequence[str]) -> dict[str, object]:
    """Return the keywords with which a handler's `write_result` adds `exports` to the case of `case_state`."""
    return {"export": exports, "series": case_state.source} if exports else {}
