"""The measures of a lateral or frontal radiograph."""

from spinemap.core.measure_definitions.common import (
    COBB_MEASURES,
    GENANT_CLASSIC_GRADE,
    GRADE_PROBABILITY,
    KYPHOSIS_T4_T12,
    LORDOSIS_L1_L5,
    LORDOSIS_L1_S1,
    PELVIC_INCIDENCE,
)
from spinemap.core.measure_definitions.definition import MeasureDefinition, MeasureScope, create_categorical_measure


def _create_length_measures(
    stem: str,
    scope: MeasureScope,
    title: str,
    definition: str,
    reference_endplate: str = "the inferior endplate of the same vertebra",
) -> tuple[MeasureDefinition, MeasureDefinition]:
    """Return the measures `{stem}_widths`, in widths of `reference_endplate`, and `{stem}_mm`."""
    relative_definition = f"{definition} The unit is the width of {reference_endplate}."
    absolute_definition = f"{definition} It is reported in millimetres only if the radiograph is calibrated."
    return (
        MeasureDefinition(f"{stem}_widths", scope, title, "widths", relative_definition, 2),
        MeasureDefinition(f"{stem}_mm", scope, title, "mm", absolute_definition),
    )


_VERTEBRA, _BODY, _SPINE, _IMAGE = MeasureScope
_LATERAL_MEASURES = (
    MeasureDefinition(
        "segmental_angle_deg",
        _BODY,
        "Segmental angle",
        "°",
        "The sagittal angle between the inferior endplates of the vertebra and of the vertebra below (for S1, its "
        "superior endplate); lordosis is positive.",
    ),
    *_create_length_measures(
        "anterior_height",
        _BODY,
        "Anterior height",
        "The distance between the anterosuperior and anteroinferior corners of the vertebral body.",
    ),
    *_create_length_measures(
        "posterior_height",
        _BODY,
        "Posterior height",
        "The distance between the posterosuperior and posteroinferior corners of the vertebral body.",
    ),
    *_create_length_measures(
        "anterior_disc_below",
        _BODY,
        "Anterior disc",
        "The anterior disc height: the perpendicular distance from the anteroinferior corner of the vertebral body "
        "to the superior endplate of the body below.",
    ),
    *_create_length_measures(
        "posterior_disc_below",
        _BODY,
        "Posterior disc",
        "The posterior disc height: the perpendicular distance from the posteroinferior corner of the vertebral body "
        "to the superior endplate of the body below.",
    ),
    *_create_length_measures(
        "slip",
        _BODY,
        "Listhesis",
        "The offset of the posteroinferior corner of the vertebral body from the line of the posterior wall of the "
        "body below; anterolisthesis is positive. The network estimates it directly if the model supports that, unless "
        "a corner of the disc has been moved.",
    ),
    MeasureDefinition(
        "meyerding_grade",
        _BODY,
        "Meyerding grade",
        "",
        "The Meyerding grade of anterolisthesis: 1 to 4 for each quarter of the superior endplate below, and 5 "
        "beyond that endplate. It is given for a listhesis of 5% or more that exceeds its uncertainty, or at L3 to L5 "
        "for one of 10% or more that exceeds its standard error. It is 0 for a listhesis that is under 5% and at least "
        "one standard error under 10%, and otherwise withheld as indeterminate.",
        0,
    ),
    MeasureDefinition(
        "height_loss_ratio",
        _BODY,
        "Height loss",
        "",
        "The loss of anterior or posterior vertebral body height, whichever is greater, as a fraction of the "
        "expected height. The expected height is the CT norm for the level, scaled to the patient's neighbouring "
        "vertebrae.",
        2,
    ),
    MeasureDefinition(
        "genant_grade",
        _BODY,
        "Genant grade",
        "",
        "The Genant grade, 0 to 3, from the loss of anterior or posterior vertebral body height, with thresholds "
        "that were fitted on CT. Central endplate depression is not detected.",
        0,
    ),
    GRADE_PROBABILITY,
    GENANT_CLASSIC_GRADE,
    MeasureDefinition(
        "lordosis_c2_c7_deg",
        _SPINE,
        "Lordosis C2-C7",
        "°",
        "The sagittal angle between the inferior endplates of C2 and C7; lordosis is positive.",
    ),
    MeasureDefinition(
        "lordosis_c2_c6_deg",
        _SPINE,
        "Lordosis C2-C6",
        "°",
        "The sagittal angle between the inferior endplates of C2 and C6, for radiographs on which C7 is obscured; "
        "lordosis is positive.",
    ),
    MeasureDefinition(
        "c7_slope_deg",
        _SPINE,
        "C7 slope",
        "°",
        "The angle between the superior endplate of C7 and the horizontal axis of the image; positive if the "
        "anterior end is lower.",
    ),
    *_create_length_measures(
        "sagittal_vertical_axis",
        _SPINE,
        "C2-C7 SVA",
        "The cervical sagittal vertical axis: the horizontal offset of the centre of C2 from the posterosuperior "
        "corner of C7; anterior is positive. The centre of C2 is estimated from its inferior corners, using its "
        "mean position in the CSXA data set.",
        reference_endplate="the inferior endplate of C7",
    ),
    MeasureDefinition(
        "t1_slope_deg",
        _SPINE,
        "T1 slope",
        "°",
        "The angle between the superior endplate of T1 and the horizontal axis of the image; positive if the "
        "anterior end is lower.",
    ),
    KYPHOSIS_T4_T12,
    LORDOSIS_L1_L5,
    LORDOSIS_L1_S1,
    MeasureDefinition(
        "lordosis_l4_s1_deg",
        _SPINE,
        "Lordosis L4-S1",
        "°",
        "The sagittal angle between the superior endplates of L4 and S1; lordosis is positive.",
    ),
    MeasureDefinition(
        "sacral_slope_deg",
        _SPINE,
        "Sacral slope",
        "°",
        "The angle between the superior endplate of S1 and the horizontal axis of the image; positive if the "
        "anterior end is lower.",
    ),
    *_create_length_measures(
        "vertical_axis_c7_s1",
        _SPINE,
        "C7-S1 SVA",
        "The sagittal vertical axis: the horizontal offset of the centre of C7 from the posterosuperior corner of "
        "S1; anterior is positive.",
        reference_endplate="the superior endplate of S1",
    ),
    PELVIC_INCIDENCE,
    MeasureDefinition(
        "pelvic_tilt_deg",
        _SPINE,
        "Pelvic tilt",
        "°",
        "The angle between the vertical axis of the image and the line from the hip axis to the midpoint of the "
        "superior endplate of S1; positive if that midpoint is posterior to the hip axis.",
    ),
    MeasureDefinition("pi_minus_ll_deg", _SPINE, "PI-LL", "°", "The pelvic incidence minus the L1-S1 lordosis."),
    MeasureDefinition(
        "t1_pelvic_angle_deg",
        _SPINE,
        "T1 pelvic angle",
        "°",
        "The angle at the hip axis between the lines to the centre of T1 and to the midpoint of the superior endplate "
        "of S1; positive if T1 is anterior to the second line.",
    ),
    *(
        MeasureDefinition(
            f"schwab_{stem}_grade",
            _SPINE,
            f"SRS-Schwab {title} modifier",
            "",
            f"The SRS-Schwab modifier for {subject}: 0 below {lower}, 1 (+) from {lower} to {upper}, and 2 (++) above "
            f"{upper}.",
            0,
        )
        for stem, title, subject, lower, upper in (
            ("pi_ll", "PI-LL", "PI-LL", "10°", "20°"),
            ("pt", "PT", "the pelvic tilt", "20°", "30°"),
            ("sva", "SVA", "the C7-S1 SVA", "40 mm", "95 mm"),
        )
    ),
)
_FRONTAL_MEASURES = (
    MeasureDefinition(
        "tilt_deg",
        _BODY,
        "Tilt",
        "°",
        "The mean coronal angle of the two endplates of the vertebra to the horizontal axis of the image; "
        "positive if the patient's left side is lower, or the image left if `sides_of` is `picture`.",
    ),
    *COBB_MEASURES,
    *(
        MeasureDefinition(
            f"cobb_{stem}_deg",
            _SPINE,
            f"{title} curve",
            "°",
            f"The Cobb angle of the largest coronal curve with its apex from {apex_range}, even if it is under 10°.",
        )
        for stem, title, apex_range in (
            ("proximal_thoracic", "Proximal thoracic", "T1 to T5"),
            ("main_thoracic", "Main thoracic", "T6 to T11"),
            ("thoracolumbar", "Thoracolumbar/lumbar", "T12 to L5"),
        )
    ),
    *(
        measure
        for suffix, title, curve in (
            ("", "Apical translation", "the largest curve"),
            ("_main_thoracic", "Main thoracic apical translation", "the main thoracic curve"),
            ("_thoracolumbar", "Thoracolumbar/lumbar apical translation", "the thoracolumbar or lumbar curve"),
        )
        for measure in _create_length_measures(
            f"apical_translation{suffix}",
            _SPINE,
            title,
            f"The horizontal offset of the centre of the apical vertebra of {curve}, from the C7 plumb line for an "
            "apex above T12 and otherwise from the CSVL; positive towards the convexity.",
            reference_endplate="the inferior endplate of the apical vertebra",
        )
    ),
    *_create_length_measures(
        "c7_csvl_offset",
        _SPINE,
        "C7-CSVL offset",
        "The standard coronal balance: the horizontal offset of the centre of C7 (or of T1, if C7 is not visible) "
        "from the central sacral vertical line (CSVL); positive towards the patient's right, or towards the image "
        "right if `sides_of` is `picture`. The CSVL runs through the midpoint of the superior endplate of S1, which is "
        "extrapolated from the last lumbar vertebra.",
        reference_endplate="the inferior endplate of that vertebra",
    ),
    MeasureDefinition(
        "t1_tilt_deg",
        _SPINE,
        "T1 tilt",
        "°",
        "The coronal angle between the superior endplate of T1 and the horizontal axis of the image; positive if "
        "the patient's left side is lower, or the image left if `sides_of` is `picture`.",
    ),
    *_create_length_measures(
        "coronal_balance",
        _SPINE,
        "Coronal offset from L5",
        "The horizontal offset of the centre of C7 (or of T1, if C7 is not visible) from the midpoint of the "
        "inferior endplate of the last lumbar vertebra; positive towards the patient's left, or towards the "
        "image left if `sides_of` is `picture`. The usual measure, with the opposite sign, is the C7-CSVL offset.",
        reference_endplate="that endplate",
    ),
    create_categorical_measure(
        "sides_of",
        _IMAGE,
        "Laterality reference",
        "The reference for left and right: `patient` if `--patient-left` or the DICOM attribute PatientOrientation "
        "gives the patient's sides; otherwise `picture`, for the image left and image right of the upright image.",
    ),
)
_COMMON_XRAY_MEASURES = (
    create_categorical_measure(
        "scale_at",
        _IMAGE,
        "Calibration plane",
        "The plane in which lengths in millimetres are calibrated: `detector` (lengths are magnified), `patient` (from "
        "`--pixel-mm`, a calibrated PixelSpacing or a stated magnification factor) or `unknown`. The DPI of an image "
        "file is never used.",
    ),
)
XRAY_MEASURES = (*_LATERAL_MEASURES, *_FRONTAL_MEASURES, *_COMMON_XRAY_MEASURES)
