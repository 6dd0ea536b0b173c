"""The measures that have the same definition in CT and on radiographs."""

from spinemap.core.measure_definitions.definition import MeasureDefinition, MeasureScope, create_categorical_measure

COBB_MEASURES = (
    MeasureDefinition(
        "cobb_deg",
        MeasureScope.SPINE,
        "Cobb angle",
        "°",
        "The Cobb angle of the largest coronal curve in the thoracic and lumbar spine.",
    ),
    create_categorical_measure(
        "cobb_upper_level",
        MeasureScope.SPINE,
        "Upper end vertebra",
        "The upper end vertebra of the largest coronal curve.",
    ),
    create_categorical_measure(
        "cobb_lower_level",
        MeasureScope.SPINE,
        "Lower end vertebra",
        "The lower end vertebra of the largest coronal curve.",
    ),
)
KYPHOSIS_T4_T12 = MeasureDefinition(
    "kyphosis_t4_t12_deg",
    MeasureScope.SPINE,
    "Kyphosis T4-T12",
    "°",
    "The sagittal angle between the superior endplate of T4 and the inferior endplate of T12; kyphosis is positive.",
)
LORDOSIS_L1_L5 = MeasureDefinition(
    "lordosis_l1_l5_deg",
    MeasureScope.SPINE,
    "Lordosis L1-L5",
    "°",
    "The sagittal angle between the superior endplate of L1 and the inferior endplate of L5; lordosis is positive.",
)
LORDOSIS_L1_S1 = MeasureDefinition(
    "lordosis_l1_s1_deg",
    MeasureScope.SPINE,
    "Lordosis L1-S1",
    "°",
    "The sagittal angle between the superior endplates of L1 and S1; lordosis is positive.",
)
PELVIC_INCIDENCE = MeasureDefinition(
    "pelvic_incidence_deg",
    MeasureScope.SPINE,
    "Pelvic incidence",
    "°",
    "The sagittal angle between the normal of the superior endplate of S1 and the line from the midpoint of that "
    "endplate to the hip axis, which is midway between the centres of the femoral heads.",
)
GRADE_PROBABILITY = MeasureDefinition(
    "grade_probability",
    MeasureScope.BODY,
    "Grade probability",
    "",
    "The probability that a radiologist would assign the reported Genant grade, calibrated on CT. It is 1 for a grade "
    "that a user assigned.",
    2,
)
GENANT_CLASSIC_GRADE = MeasureDefinition(
    "genant_classic_grade",
    MeasureScope.BODY,
    "Classic Genant grade",
    "",
    "The grade by Genant's published limits of 20, 25 and 40%, applied to the lowest of the wedge, biconcave and "
    "crush ratios. Without a crush ratio, the posterior height is compared with its expected height; a radiograph has "
    "no biconcave ratio. It is purely morphometric, so normal or degenerative wedging can reach grade 1.",
    0,
)
