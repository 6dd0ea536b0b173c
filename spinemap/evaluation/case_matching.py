"""Matching of results to their references, by source image or by name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from spinemap.cohort.case import CASE_STATE_FILENAME, CaseState
from spinemap.cohort.directory import CASES_DIRECTORY
from spinemap.core.errors import SpineMapError
from spinemap.core.serialization import to_stored
from spinemap.datasets.reviewed_results import read_cohort_patient
from spinemap.datasets.split import Sample, Split
from spinemap.io.filenames import RESULT_FILENAME
from spinemap.io.tables import normalize_identifier

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


class EvaluationCase[SampleT: Sample](NamedTuple):
    """A case to score: its `name`, `result_directory` (None if the case failed), `reference` and `split`."""

    name: str
    result_directory: Path | None
    reference: SampleT
    split: str

    def create_row(self, metrics: "DataclassInstance") -> dict[str, Any]:
        """Create a row of cases.csv from the dataclass `metrics`."""
        return {"case": self.name, "use": self.split, **to_stored(metrics), "failed": self.result_directory is None}


def find_result_directories(results_directory: Path, filename: str) -> dict[str, Path]:
    """Return the directories that contain `filename`, by name.

    `results_directory` is a single result, a directory of results, or a cohort.
    """
    candidates = (
        path.parent
        for pattern in ("", "*/", f"{CASES_DIRECTORY}/*/")
        for path in sorted(results_directory.glob(pattern + filename))
    )
    directories = {
        directory.resolve().name: directory for directory in candidates if not directory.name.startswith(".")
    }
    if not directories:
        raise SpineMapError(f"{results_directory} and its subdirectories contain no result.")
    return directories


def find_failed_directories(results_directory: Path) -> dict[str, Path]:
    """Return the case directories of the cohort in `results_directory` that have no result, by name."""
    return {
        path.parent.name: path.parent
        for pattern in ("*/", f"{CASES_DIRECTORY}/*/")
        for path in sorted(results_directory.glob(pattern + CASE_STATE_FILENAME))
        if not path.with_name(RESULT_FILENAME).exists() and not path.parent.name.startswith(".")
    }


def is_excluded_case(case_directory: Path) -> bool:
    """Return whether `case_directory` belongs to a cohort that excludes it."""
    return bool(CaseState.from_directory(case_directory).exclusion_reason)


def match_results_to_references[SampleT: Sample](
    results_directory: Path, result_directories: dict[str, Path], references: Sequence[SampleT], held_out: bool
) -> tuple[list[EvaluationCase[SampleT]], dict[str, list[str]]]:
    """Return the cases to score, and the names of the unmatched references and results and of the excluded cases.

    Args:
        results_directory: A single result, a directory of results, or a cohort. With a single result, other references
            do not count as failed. The reference of a failed or excluded case is matched to no other result.
        result_directories: Result directories by name.
        references: Reference samples. A reference without a result counts as a failed case, unless it has no image
            while other references have one.
        held_out: Whether to exclude the patients of the training split.
    """
    is_single_result = results_directory in result_directories.values()
    directories = find_failed_directories(results_directory) | result_directories
    indices_by_name = _match_directories(directories, references)
    excluded_names = {name for name in indices_by_name if not is_single_result and is_excluded_case(directories[name])}
    references = list(references)
    for name, index in indices_by_name.items():
        if patient := read_cohort_patient(directories[name]):
            references[index] = replace(references[index], patient=patient)
    references_by_result = {
        name: references[indices_by_name[name]] for name in result_directories if name in indices_by_name
    }
    training_patients = {normalize_identifier(sample.patient) for sample in references if sample.split is Split.TRAIN}
    if not references_by_result:
        raise SpineMapError(f"There is no reference of the same name for: {', '.join(list(result_directories)[:10])}.")

    def is_included(reference: SampleT) -> bool:
        return not (held_out and normalize_identifier(reference.patient) in training_patients)

    def create_case(name: str, directory: Path | None, reference: SampleT) -> EvaluationCase[SampleT]:
        # A generated split does not show which cases the user holds out, so it is reported only with held_out.
        return EvaluationCase(
            name, directory, reference, "" if reference.is_split_generated and not held_out else reference.split or ""
        )

    if references_by_result.keys() <= excluded_names:
        raise SpineMapError("Every result that has a reference is excluded from the cohort.")
    cases = [
        create_case(name, result_directories[name], matched_reference)
        for name, matched_reference in references_by_result.items()
        if is_included(matched_reference) and name not in excluded_names
    ]
    if not cases:
        raise SpineMapError("None of these results belongs to a held-out patient.")
    matched_indices = {indices_by_name[name] for name in (*references_by_result, *excluded_names)}
    unmatched_references = [
        sample for index, sample in enumerate(references) if is_included(sample) and index not in matched_indices
    ]
    has_images = any(sample.image_path for sample in references)
    cases += [
        create_case(sample.name, None, sample)
        for sample in unmatched_references
        if not is_single_result and (sample.image_path or not has_images)
    ]
    unmatched_names = {
        "references_without_result": sorted(sample.name for sample in unmatched_references),
        "results_without_reference": sorted(result_directories.keys() - references_by_result.keys()),
        "cases_excluded": sorted(excluded_names),
    }
    return cases, unmatched_names


def _match_directories(directories: dict[str, Path], references: Sequence[Sample]) -> dict[str, int]:
    """Return the index in `references` for each name in `directories` that has a reference.

    The rules are, in order: the same image file, the same name, and the same name without a prefix of directory names
    on either side. A reference belongs to at most one directory.
    """
    by_image, by_full_name, by_suffix = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, reference in enumerate(references):
        if reference.image_path:
            by_image[reference.image_path.resolve()].append(index)
        full_name, *suffixes = _list_name_suffixes(reference.name)
        by_full_name[full_name].append(index)
        for suffix in suffixes:
            by_suffix[suffix].append(index)
    sources = {name: CaseState.from_directory(directory).source.resolve() for name, directory in directories.items()}
    source_counts = Counter(sources.values())

    def find_by_image(name: str) -> list[int]:
        # Several cases or references may share a source, such as a DICOM directory with several series.
        indices = by_image[sources[name]]
        return indices if source_counts[sources[name]] == len(indices) == 1 else []

    def find_by_full_name(name: str) -> list[int]:
        return by_full_name[_list_name_suffixes(name)[0]]

    def find_by_suffix(name: str) -> list[int]:
        full_name, *suffixes = _list_name_suffixes(name)
        return [*by_suffix[full_name], *(index for suffix in suffixes for index in by_full_name[suffix])]

    indices_by_name: dict[str, int] = {}
    for find_indices in (find_by_image, find_by_full_name, find_by_suffix):
        assigned_indices = set(indices_by_name.values())
        names_by_index: dict[int, str] = {}
        for name in sorted(directories.keys() - indices_by_name.keys()):
            indices = [index for index in find_indices(name) if index not in assigned_indices]
            if len(indices) > 1:
                reference_names = ", ".join(references[index].name for index in indices)
                raise SpineMapError(f"The result {name} matches several references: {reference_names}.")
            if indices and names_by_index.setdefault(indices[0], name) != name:
                raise SpineMapError(
                    f"The reference {references[indices[0]].name} matches several cases: "
                    f"{names_by_index[indices[0]]}, {name}. Give the reference the name of its case."
                )
        indices_by_name |= {name: index for index, name in names_by_index.items()}
    return indices_by_name


def _list_name_suffixes(name: str) -> list[str]:
    """Return the normalised `name`, followed by each suffix that starts at a word boundary."""
    words = name.replace("-", "_").removesuffix("_ct").split("_")
    return ["_".join(words[start:]) for start in range(len(words))]
