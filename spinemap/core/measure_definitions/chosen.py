"""The measures of an angle that the user chooses with `--angle`."""

from spinemap.core.chosen_angles import ChosenAngle
from spinemap.core.levels import Level
from spinemap.core.measure_definitions.definition import MeasureDefinition, MeasureScope, create_categorical_measure


def define_chosen_measures(angle: ChosenAngle) -> dict[str, MeasureDefinition]:
    """Return the Cobb angle, the side of convexity and the sagittal angle of `angle`, by name."""
    span = f"{angle.upper.name}-{angle.lower.name}"
    endplates = (
        f"the {'inferior' if angle.upper is Level.C2 else 'superior'} endplate of {angle.upper.name} and the "
        f"{'superior' if angle.lower is Level.S1 else 'inferior'} endplate of {angle.lower.name}"
    )
    curvature = "kyphosis" if angle.is_kyphosis else "lordosis"
    cobb_definition = f"The unsigned coronal angle between {endplates}, chosen with `--angle`."
    side_definition = (
        f"The side to which the coronal angle {span} is convex: the patient's `left` or `right`, or that of the "
        "image if `sides_of` is `picture`."
    )
    sagittal_definition = f"The sagittal angle between {endplates}, chosen with `--angle`; {curvature} is positive."
    scope = MeasureScope.SPINE
    measures = (
        MeasureDefinition(angle.cobb_name, scope, f"Chosen Cobb angle {span}", "°", cobb_definition),
        create_categorical_measure(angle.side_name, scope, f"Convexity {span}", side_definition),
        MeasureDefinition(angle.sagittal_name, scope, f"Chosen {curvature} {span}", "°", sagittal_definition),
    )
    return {measure.name: measure for measure in measures}
