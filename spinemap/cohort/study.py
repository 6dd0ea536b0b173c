"""The design of a study: its endpoints, covariates and groups, which are stored with the cohort in study.json."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from spinemap.cohort.endpoints import get_endpoint_measures
from spinemap.cohort.manifest import (
    CORRECTION_COLUMNS,
    DATE_COLUMN,
    NAME_COLUMNS,
    PATH_COLUMNS,
    PATIENT_COLUMN,
    READ_ONLY_COLUMNS,
    VISIT_COLUMN,
    get_canonical_column,
)
from spinemap.cohort.read_errors import MISSING_FILE_ERRORS, InaccessibleFileError
from spinemap.cohort.summary_measures import METADATA_COLUMNS, get_summary_measures
from spinemap.core.errors import SpineMapError
from spinemap.core.types import Modality
from spinemap.io.atomic_output import write_json_atomically
from spinemap.io.tables import normalize_column_name
from spinemap.modalities import get_modality_handler

STUDY_FILENAME = "study.json"
STUDY_FORMAT_VERSION = 1
NO_SELECTION = "none"  # the value of an option that clears the stored selection

NamesArgument = str | Iterable[str] | None


@dataclass(frozen=True)
class StudyDesign:
    """What a study measures and reports.

    Args:
        endpoints: Measurements that the study reports. If there are any, only their warnings require review.
        covariates: Columns of the manifest that are copied into the tables.
        group: Covariate that defines the groups, `NO_SELECTION` for no groups, or "" to choose one automatically.
    """

    endpoints: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    group: str = ""

    def write_file(self, cohort_directory: Path) -> None:
        """Write study.json in `cohort_directory` atomically."""
        content = {"endpoints": self.endpoints, "covariates": self.covariates, "group": self.group}
        write_json_atomically(cohort_directory / STUDY_FILENAME, {"format": STUDY_FORMAT_VERSION, **content})


def read_study_design(cohort_directory: Path) -> StudyDesign:
    """Read the design that is stored in `cohort_directory`, or return an empty design if there is none."""
    path = cohort_directory / STUDY_FILENAME
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > STUDY_FORMAT_VERSION:
            raise SpineMapError(f"{path} was written by a newer SpineMap. Update SpineMap.")
        return StudyDesign(tuple(content["endpoints"]), tuple(content["covariates"]), content["group"])
    except MISSING_FILE_ERRORS:
        return StudyDesign()
    except (ValueError, KeyError, TypeError) as error:
        raise SpineMapError(
            f"{path} is damaged or not from SpineMap. Remove it, and specify the endpoints and covariates again."
        ) from error
    except OSError as error:
        raise InaccessibleFileError.from_error(path, error) from error


def update_study_design(
    kind: Modality, stored: StudyDesign, endpoints: NamesArgument, covariates: NamesArgument, group: str | None
) -> StudyDesign:
    """Return `stored` with `endpoints`, `covariates` and `group` validated and replaced, unless they are None."""
    endpoint_names = stored.endpoints if endpoints is None else _parse_names(endpoints)
    measures = get_endpoint_measures(kind, endpoint_names)
    for name in endpoint_names:
        if name not in measures:
            raise SpineMapError(
                f"The endpoint '{name}' is not a measurement of {get_modality_handler(kind).plural_noun}. "
                f"Use one of: {', '.join(_find_similar_names(name, measures) or measures)}."
            )
    columns = stored.covariates if covariates is None else tuple(map(get_canonical_column, _parse_names(covariates)))
    if group is None:
        group = stored.group if stored.group in (*columns, NO_SELECTION) else ""
    else:
        group = get_canonical_column(normalize_column_name(group))
    columns = tuple(dict.fromkeys((*columns, *({group} - {"", NO_SELECTION}))))
    for column in columns:
        _check_covariate_name(kind, column)
    return StudyDesign(endpoint_names, columns, group)


def _parse_names(argument: str | Iterable[str]) -> tuple[str, ...]:
    """Return the distinct names in `argument`, whose items may be comma-separated lists, in snake_case."""
    items = [argument] if isinstance(argument, str) else argument
    names = dict.fromkeys(normalize_column_name(name) for item in items for name in item.split(","))
    return tuple(name for name in names if name not in ("", NO_SELECTION))


def _find_similar_names(name: str, candidates: Collection[str]) -> list[str]:
    return list(
        dict.fromkeys([*(other for other in candidates if name in other), *get_close_matches(name, candidates)])
    )


def _check_covariate_name(kind: Modality, column: str) -> None:
    """Raise SpineMapError if `column` has another meaning in a manifest or in the cohort's tables."""
    if column in (PATIENT_COLUMN, DATE_COLUMN):
        raise SpineMapError(f"'{column}' cannot be a covariate or a group. That column is always copied.")
    reserved_columns = {
        *(*PATH_COLUMNS, *NAME_COLUMNS, *READ_ONLY_COLUMNS, *CORRECTION_COLUMNS, *METADATA_COLUMNS),
        *get_modality_handler(kind).setting_parsers,
        *get_summary_measures(kind, [column]),
        *get_endpoint_measures(kind),
        *("export", "scan", "copy", "findings"),
    }
    if column != VISIT_COLUMN and column.removesuffix("_uncertainty") in reserved_columns:
        raise SpineMapError(
            f"The covariate '{column}' has the name of one of SpineMap's columns. "
            f"Rename it in the list, for example to 'study_{column}'."
        )
