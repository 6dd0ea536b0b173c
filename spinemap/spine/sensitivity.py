"""Comparison of reported values with those of a plausible alternative, such as another numbering."""

from collections.abc import Iterator, Mapping

from spinemap.core.findings import Finding
from spinemap.core.measure_definitions import MeasureDefinition, MeasureScope
from spinemap.core.measurements import Estimate, MeasurementValues
from spinemap.spine.fracture_grading import GENANT_GRADE_KEY, GRADE_PROBABILITY_KEY

_QUALITY_INDICATOR_NAMES = (GRADE_PROBABILITY_KEY, "grade_borderline", "grade_from")


def iter_moved_names(
    values: MeasurementValues, alternative_values: MeasurementValues, definitions: Mapping[str, MeasureDefinition]
) -> Iterator[str]:
    """Yield the names of the reported `values` that `alternative_values` lack, or move beyond their uncertainty.

    `definitions` holds the definition of each name. Any change of a Genant grade counts, because it changes the
    fracture counts or the fractured levels.
    """
    for name, value in values.items():
        definition, alternative_value = definitions[name], alternative_values.get(name)
        if isinstance(value, Finding) or definition.scope is MeasureScope.IMAGE or name in _QUALITY_INDICATOR_NAMES:
            continue
        if isinstance(value, str) or name == GENANT_GRADE_KEY or not isinstance(alternative_value, int | float):
            is_moved = alternative_value != value
        else:
            uncertainty = value.uncertainty if isinstance(value, Estimate) else 0
            is_moved = abs(alternative_value - value) > max(uncertainty, 10**-definition.decimals / 2)
        if is_moved:
            yield name
