"""Matching by ranked keys: of requested cases to stored cases, and of table rows to stored cases."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from spinemap.cohort.case import CaseSpec, CaseState
from spinemap.cohort.directory import to_valid_case_name
from spinemap.cohort.manifest import CASE_COLUMN, MASK_COLUMN, PSEUDONYM_COLUMN, SOURCE_COLUMN, CellValues
from spinemap.cohort.resaved_cells import is_resaved_cell
from spinemap.cohort.settings import SERIES_SETTING
from spinemap.cohort.status import CaseEntry

MatchKeys = Sequence[Hashable | None]
"""The keys of one item, the most reliable first. None stands for a key that the item lacks."""


def match_by_keys(
    query_keys: Sequence[MatchKeys],
    candidate_keys: Iterable[MatchKeys],
    select_candidate: Callable[[int, Collection[int]], int | None],
    is_exclusive: bool = True,
) -> dict[int, int]:
    """Map the index of each query to the index of a candidate with an equal key, using a hash index.

    The first key of every query is tried before the second key of any, so a weak key never takes the candidate of a
    reliable one.

    Args:
        query_keys: The keys of each query.
        candidate_keys: The keys of each candidate, whose order is ignored.
        select_candidate: Given a query's index and the ascending indices of the candidates with its key, returns one of
            those indices, or None to try the query's next key.
        is_exclusive: Whether a candidate matches at most one query.
    """
    keys_by_candidate = [set(keys) - {None} for keys in candidate_keys]
    candidates_by_key: dict[Hashable, dict[int, None]] = defaultdict(dict)  # each value is an ordered set
    for candidate_index, keys in enumerate(keys_by_candidate):
        for key in keys:
            candidates_by_key[key][candidate_index] = None
    matches: dict[int, int] = {}
    for rank in range(max(map(len, query_keys), default=0)):
        for query_index, ranked_keys in enumerate(query_keys):
            if query_index in matches or rank >= len(ranked_keys):
                continue
            candidates = candidates_by_key.get(ranked_keys[rank])
            if not candidates or (selected_index := select_candidate(query_index, candidates)) is None:
                continue
            matches[query_index] = selected_index
            for key in keys_by_candidate[selected_index] if is_exclusive else ():
                del candidates_by_key[key][selected_index]
    return matches


def match_cases(cases: Sequence[CaseSpec], entries: Sequence[CaseEntry]) -> dict[int, CaseEntry]:
    """Map indices of `cases` to their matching `entries`."""

    def select_best_entry(case_index: int, entry_indices: Collection[int]) -> int | None:
        case = cases[case_index]
        return min(
            (index for index in entry_indices if not _is_other_unfinished_case(entries[index], case)),
            key=lambda index: _rank_entry(entries[index], case),
            default=None,
        )

    matches = match_by_keys(
        [_build_case_keys(to_valid_case_name(case.name), case) for case in cases],
        (
            [key for name in get_candidate_names(entry.record) for key in _build_case_keys(name, entry.record)]
            for entry in entries
        ),
        select_best_entry,
    )
    return {case_index: entries[entry_index] for case_index, entry_index in matches.items()}


def match_rows(rows: Sequence[CellValues], case_states: Sequence[CaseState]) -> dict[int, int]:
    """Map indices of the `rows` of a cases.csv to indices of `case_states`. An ambiguous row stays unmatched."""
    names_by_pseudonym = {state.pseudonym: state.name for state in case_states}

    def restore_case_name(row: CellValues) -> str:
        name, stored_name = row.get(CASE_COLUMN, ""), names_by_pseudonym.get(row.get(PSEUDONYM_COLUMN, ""), "")
        return stored_name if is_resaved_cell(name, stored_name) else name

    return match_by_keys(
        [
            _build_row_keys(
                restore_case_name(row),
                row.get(SOURCE_COLUMN) or row.get(MASK_COLUMN, ""),
                row.get(SERIES_SETTING, ""),
            )
            for row in rows
        ],
        (_build_row_keys(state.name, str(state.source), state.series_id or "") for state in case_states),
        lambda _, state_indices: next(iter(state_indices)) if len(state_indices) == 1 else None,
    )


def get_candidate_names(case_state: CaseState) -> set[str]:
    """Return the directory names that may have been requested for `case_state`, before a collision added a number."""
    if case_state.requested_name:
        return {to_valid_case_name(case_state.requested_name)}
    return {case_state.name, re.sub(r"-([2-9]|[1-9]\d+)$", "", case_state.name)}


def has_same_name(case: CaseSpec, case_state: CaseState) -> bool:
    """Return whether `case` requests the name that was requested for `case_state`."""
    return to_valid_case_name(case.name) in get_candidate_names(case_state)


def _build_case_keys(name: str, case: CaseSpec | CaseState) -> MatchKeys:
    series_number, _, uid_key = (case.settings.series_id or "").partition("-")
    keys = [
        ("image and name", case.image_checksum, name),
        ("all inputs", case.image_checksum, (case.mask_checksum, case.settings.comparison_key)),
        ("name and source", name, case.source),
        ("name", name),
        ("image", case.image_checksum),
        ("source and series number", (case.source, series_number)),
        ("series", series_number, uid_key),
    ]
    return [key if all(key) else None for key in keys]  # only a component inside a nested tuple may be empty


def _is_other_unfinished_case(entry: CaseEntry, case: CaseSpec) -> bool:
    """Return whether `entry` has no result, and shares only its derived name or only its bytes with `case`."""
    state = entry.record
    if entry.levels or state.source == case.source or not state.requested_name:
        return False
    is_same_name, is_source_present = has_same_name(case, state), os.path.exists(state.source)  # noqa: PTH110
    if is_same_name and case.has_explicit_name:
        return False
    if state.image_checksum and state.image_checksum == case.image_checksum:
        return is_source_present and not is_same_name
    return is_source_present or bool(state.image_checksum)


def _rank_entry(entry: CaseEntry, case: CaseSpec) -> tuple[bool, ...]:
    """Return a sort key that is lowest for the `entry` that suits `case` best."""
    has_other_source = entry.record.source != case.source
    has_other_image = entry.record.image_checksum != case.image_checksum
    return (
        has_other_image and has_other_source,
        not entry.is_reviewed,
        not entry.levels,
        has_other_source,
    )


def _build_row_keys(name: str, source: str, series_id: str) -> MatchKeys:
    unpadded_name = name.lstrip("0")  # spreadsheets rewrite a name such as 007 as 7, but leave paths unchanged
    return [
        ("name and source", name, source),
        ("unpadded name and source", unpadded_name, source),
        ("source and series", source, series_id),
        ("name", name),
        ("unpadded name", unpadded_name),
    ]
