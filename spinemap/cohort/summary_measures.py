"""The columns of summary.csv, and the definitions of those that are derived from per-level values."""

from collections.abc import Iterable

from spinemap.cohort.correction_cells import EXCLUDED_COLUMN
from spinemap.cohort.manifest import VISIT_COLUMNS
from spinemap.core.measure_definitions import MeasureDefinition, MeasureScope, get_measure_definitions
from spinemap.core.types import Modality
from spinemap.ct.measure.flagged_measurements import DENSITY_LEVELS
from spinemap.xray.measure.grades import MIN_GRADING_BODY_COUNT

DENSITY_COLUMN = "trabecular_hu"
BMD_COLUMN = "bmd_mg_cm3"
LOW_DENSITY_COLUMN = "low_attenuation"
FLAGGED_COLUMN = "flagged_measurements"
IDENTIFIER_COLUMNS = "case", *VISIT_COLUMNS
STATUS_COLUMNS = "status", EXCLUDED_COLUMN, "review_codes", FLAGGED_COLUMN, "warnings", "view", "levels"
METADATA_COLUMNS = *IDENTIFIER_COLUMNS, *STATUS_COLUMNS, "withheld"
# Over 90% specific for osteoporosis at L1, with similar performance at the adjacent levels (Pickhardt et al., Ann
# Intern Med 2013). Attenuation depends on the tube voltage (Garner et al., AJR 2017) and on the contrast phase
# (Kaesmacher et al., J Comput Assist Tomogr 2017).
LOW_DENSITY_HU = 110
LOW_DENSITY_KVP = 120
# The measure of a result from which each derived column is computed.
SOURCE_MEASURES = {
    **dict.fromkeys(("density_level", LOW_DENSITY_COLUMN), DENSITY_COLUMN),
    **dict.fromkeys(("worst_genant_grade", "fractures", "fractures_grade_2_or_3"), "genant_grade"),
    **dict.fromkeys(("fracture_levels", "graded_vertebrae"), "genant_grade"),
    "worst_genant_classic_grade": "genant_classic_grade",
    "lowest_grade_probability": "grade_probability",
    **dict.fromkeys(("worst_meyerding_grade", "slip_levels"), "meyerding_grade"),
    "curves": "cobb_deg",
}
_INCOMPLETE_GRADING_RULE = (
    "If a thoracic or lumbar body within the field of view has no grade, or fewer than "
    f"{MIN_GRADING_BODY_COUNT} are graded, a value of 0 is withheld and any other value is a lower bound."
)
_FALLBACK_LEVEL_NAMES = ", ".join(level.name for level in DENSITY_LEVELS[1:])
_DERIVED_MEASURES = (
    MeasureDefinition(
        "density_level",
        MeasureScope.SPINE,
        "Attenuation level",
        "",
        "The level at which trabecular attenuation is reported. Unless a reader chose it, it is L1 or, if L1 is "
        "outside the scan, fractured, not measurable or unlike the neighbouring levels, the first valid level of "
        f"{_FALLBACK_LEVEL_NAMES}.",
        is_categorical=True,
    ),
    MeasureDefinition(
        LOW_DENSITY_COLUMN,
        MeasureScope.SPINE,
        f"{LOW_DENSITY_HU} HU or less",
        "",
        f"Whether the trabecular attenuation is {LOW_DENSITY_HU} HU or less, a screening threshold for osteoporosis: "
        f"`yes` or `no`. It is reported only from T12 to L2, on unenhanced scans of adults at {LOW_DENSITY_KVP} kVp.",
        is_categorical=True,
    ),
    MeasureDefinition(
        "worst_genant_grade",
        MeasureScope.SPINE,
        "Highest Genant grade",
        "",
        f"The highest Genant grade in the field of view. {_INCOMPLETE_GRADING_RULE}",
        decimals=0,
    ),
    MeasureDefinition(
        "fractures",
        MeasureScope.SPINE,
        "Fractures",
        "",
        f"The number of vertebral bodies with a Genant grade of 1 or more. {_INCOMPLETE_GRADING_RULE}",
        decimals=0,
    ),
    MeasureDefinition(
        "fractures_grade_2_or_3",
        MeasureScope.SPINE,
        "Moderate or severe fractures",
        "",
        f"The number of vertebral bodies with a Genant grade of 2 or 3. {_INCOMPLETE_GRADING_RULE}",
        decimals=0,
    ),
    MeasureDefinition(
        "fracture_levels",
        MeasureScope.SPINE,
        "Fractured levels",
        "",
        "The levels with a Genant grade of 1 or more, from cranial to caudal.",
        is_categorical=True,
    ),
    MeasureDefinition(
        "graded_vertebrae",
        MeasureScope.SPINE,
        "Graded vertebrae",
        "",
        "The number of vertebral bodies that were assigned a Genant grade. Ungraded bodies may be fractured.",
        decimals=0,
    ),
    MeasureDefinition(
        "worst_genant_classic_grade",
        MeasureScope.SPINE,
        "Highest classic Genant grade",
        "",
        f"The highest grade by Genant's published limits of 20, 25 and 40%. {_INCOMPLETE_GRADING_RULE}",
        decimals=0,
    ),
    MeasureDefinition(
        "lowest_grade_probability",
        MeasureScope.SPINE,
        "Lowest grade probability",
        "",
        "The lowest probability, over the graded bodies, that a radiologist would assign the reported Genant grade.",
        decimals=2,
    ),
    MeasureDefinition(
        "worst_meyerding_grade",
        MeasureScope.SPINE,
        "Highest Meyerding grade",
        "",
        "The highest Meyerding grade. A value of 0 is withheld, and any other value is a lower bound, if a level is "
        "not measured (as when S1 is not detected) or its grade is indeterminate.",
        decimals=0,
    ),
    MeasureDefinition(
        "slip_levels",
        MeasureScope.SPINE,
        "Listhesis levels",
        "",
        "The levels with listhesis of Meyerding grade 1 or more.",
        is_categorical=True,
    ),
    MeasureDefinition(
        "curves",
        MeasureScope.SPINE,
        "Coronal curves",
        "",
        "The end vertebrae, side of convexity, apex and Cobb angle of each coronal curve.",
        is_categorical=True,
    ),
)


def get_summary_measures(kind: Modality, names: Iterable[str] = ()) -> dict[str, MeasureDefinition]:
    """Return the measures of summary.csv for modality `kind` in column order, with the chosen angles among `names`."""
    measures = get_measure_definitions(kind, names)
    density_measures = [measures[name] for name in (DENSITY_COLUMN, BMD_COLUMN) if name in measures]
    case_measures = [
        measure
        for scope in (MeasureScope.SPINE, MeasureScope.IMAGE)
        for measure in measures.values()
        if measure.scope is scope
    ]
    return {measure.name: measure for measure in (*density_measures, *_DERIVED_MEASURES, *case_measures)}
