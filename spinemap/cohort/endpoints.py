"""The measurements that a study can name as endpoints, and their relation to the columns of summary.csv."""

from collections.abc import Collection, Iterable

from spinemap.cohort.summary_measures import SOURCE_MEASURES, get_summary_measures
from spinemap.core.measure_definitions import MeasureDefinition, MeasureScope, get_measure_definitions
from spinemap.core.types import Modality

# The column of summary.csv that describes an endpoint which is a per-level grade or a list of levels.
_ENDPOINT_COLUMNS = {
    "genant_grade": "worst_genant_grade",
    "genant_classic_grade": "worst_genant_classic_grade",
    "grade_probability": "lowest_grade_probability",
    "meyerding_grade": "worst_meyerding_grade",
    "fracture_levels": "fractures",
    "slip_levels": "worst_meyerding_grade",
    "curves": "cobb_deg",
}


def get_endpoint_measures(kind: Modality, names: Collection[str] = ()) -> dict[str, MeasureDefinition]:
    """Return the possible endpoints of modality `kind` by name, with the chosen angles among `names`."""
    definitions = get_measure_definitions(kind, names)
    return {
        name: measure
        for name, measure in (get_summary_measures(kind, names) | definitions).items()
        if measure.scope is not MeasureScope.IMAGE and SOURCE_MEASURES.get(name, name) in definitions
    }


def get_endpoint_column(endpoint: str) -> str:
    """Return the column that describes `endpoint`: in summary.csv if one exists, otherwise in measurements.csv."""
    return _ENDPOINT_COLUMNS.get(endpoint, endpoint)


def get_endpoint_columns(endpoints: Iterable[str]) -> list[str]:
    """Return the distinct columns that describe `endpoints`, in order."""
    return list(dict.fromkeys(map(get_endpoint_column, endpoints)))


def add_derived_names(flagged_names: Collection[str]) -> tuple[str, ...]:
    """Return `flagged_names`, followed by the columns of summary.csv that are derived from any of them."""
    return *flagged_names, *(name for name, source in SOURCE_MEASURES.items() if source in flagged_names)
