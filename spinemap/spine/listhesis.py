"""The Meyerding grade of anterolisthesis."""

from math import ceil

from spinemap.core.measurements import Estimate

MIN_LISTHESIS_FRACTION = 0.05  # a smaller listhesis is grade 0
MAX_MEYERDING_GRADE = 5


def convert_fraction_to_grade(listhesis_fraction: float) -> int:
    """Return the Meyerding grade of an exact `listhesis_fraction` of the caudal endplate length."""
    return min(ceil(4 * listhesis_fraction), MAX_MEYERDING_GRADE) if listhesis_fraction >= MIN_LISTHESIS_FRACTION else 0


def compute_meyerding_grade(listhesis_fraction: Estimate) -> Estimate:
    """Return the Meyerding grade for `listhesis_fraction`, the listhesis divided by the caudal endplate length.

    A listhesis within its uncertainty is grade 0. The uncertainty of the grade is the largest change of grade within
    the uncertainty of `listhesis_fraction`.
    """
    uncertainty = listhesis_fraction.uncertainty
    grade = convert_fraction_to_grade(listhesis_fraction) if listhesis_fraction > uncertainty else 0
    lowest, highest = (convert_fraction_to_grade(listhesis_fraction + sign * uncertainty) for sign in (-1, 1))
    return Estimate(grade, max(highest - grade, grade - lowest))
