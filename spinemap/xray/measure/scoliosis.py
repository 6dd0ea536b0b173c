"""Regional curves, apical translation and the offset of C7 from the sacrum on a frontal radiograph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level, get_standard_level
from spinemap.core.measurements import CoronalCurve, MeasurementValues, Side
from spinemap.xray.measure.monte_carlo import SampledSpine, SamplesOrFinding

LUMBOSACRAL_DISC_HEIGHT_WIDTHS = 0.2  # about 10 mm below an endplate that is 50 mm wide


class CurveRegion(NamedTuple):
    """A region of the Lenke classification.

    Args:
        name: The stem of the names of its measures.
        apex_range: The first and last level at which the apex of its curve can lie.
        typical_range: The end vertebrae of a typical curve in the region.
    """

    name: str
    apex_range: tuple[Level, Level]
    typical_range: tuple[Level, Level]

    def compute_apex_distance(self, apex: Level) -> int:
        """Return the number of levels by which `apex` lies outside `apex_range`."""
        first, last, value = (get_standard_level(level).value for level in (*self.apex_range, apex))
        return max(first - value, value - last, 0)


PROXIMAL_THORACIC = CurveRegion("proximal_thoracic", (Level.T1, Level.T5), (Level.T2, Level.T5))
MAIN_THORACIC = CurveRegion("main_thoracic", (Level.T6, Level.T11), (Level.T5, Level.T12))
THORACOLUMBAR = CurveRegion("thoracolumbar", (Level.T12, Level.L5), (Level.T12, Level.L4))
CURVE_REGIONS = (PROXIMAL_THORACIC, MAIN_THORACIC, THORACOLUMBAR)
CurveOrFinding = CoronalCurve | Finding


def assign_curve_regions(curves: Sequence[CoronalCurve], levels: Sequence[Level]) -> dict[CurveRegion, CurveOrFinding]:
    """Return the largest of `curves` whose apex lies in each region, or the reason why the region has no curve.

    A curve whose region holds a larger curve moves to the adjacent region if that is vacant and within one level of
    its apex. A curve that ends at the limit of the measured `levels` counts only if they span the typical range.
    """
    assigned: dict[CurveRegion, CoronalCurve] = {}
    for max_distance in (0, 1):
        for curve in sorted(curves, key=lambda curve: -curve.cobb_deg):
            for region in CURVE_REGIONS:
                is_available = region not in assigned and curve not in assigned.values()
                if is_available and region.compute_apex_distance(curve.apex_level) <= max_distance:
                    assigned[region] = curve
    curves_by_region: dict[CurveRegion, CurveOrFinding] = {}
    for region in CURVE_REGIONS:
        first, last = region.typical_range
        missing_ends = {levels[0]} if levels[0].index > first.index else set()
        missing_ends |= {levels[-1]} if levels[-1].index < last.index else set()
        match = assigned.get(region)
        if match and missing_ends.isdisjoint((match.upper_level, match.lower_level)):
            curves_by_region[region] = match
        elif missing_ends:
            curves_by_region[region] = Code.NOT_BOTH_SEEN.create_finding(first, last)
        else:
            curves_by_region[region] = Code.NO_CURVE_IN_REGION.create_finding()
    return curves_by_region


def measure_scoliosis(spine: SampledSpine, curves: Sequence[CoronalCurve], left_sign: int) -> MeasurementValues:
    """Return the regional Cobb angles, the apical translations and the offset of C7 from the CSVL.

    Args:
        spine: The sampled corners.
        curves: All coronal curves, however small.
        left_sign: 1 if the side that is reported as left is +x in `spine`, and otherwise -1.
    """
    no_curve = Code.TOO_FEW_BODIES.create_finding()
    regional_curves = assign_curve_regions(curves, list(spine.bodies)) if curves else {}
    values: MeasurementValues = {}
    for region in CURVE_REGIONS:
        curve = regional_curves.get(region, no_curve)
        values[f"cobb_{region.name}_deg"] = curve if isinstance(curve, Finding) else curve.cobb_deg
    translated_curves: dict[str, CurveOrFinding] = {
        "apical_translation": max(curves, key=lambda curve: curve.cobb_deg) if curves else no_curve
    }
    for region in (MAIN_THORACIC, THORACOLUMBAR):
        translated_curves[f"apical_translation_{region.name}"] = regional_curves.get(region, no_curve)
    for name, curve in translated_curves.items():
        apex_endplate = None if isinstance(curve, Finding) else spine.inferior_endplates[curve.apex_level]
        values |= spine.convert_lengths({name: _compute_apical_translation(spine, curve, left_sign)}, apex_endplate)
    offset_px = _compute_horizontal_offset(spine, locate_plumb_line(spine), locate_sacral_midpoint(spine), -left_sign)
    last_endplate = spine.inferior_endplates.get(get_last_lumbar_level(spine))
    return values | spine.convert_lengths({"c7_csvl_offset": offset_px}, last_endplate)


def get_last_lumbar_level(spine: SampledSpine) -> Level:
    """Return L6 if `spine` has it, and otherwise L5."""
    return Level.L6 if Level.L6 in spine.bodies else Level.L5


def locate_plumb_line(spine: SampledSpine) -> SamplesOrFinding:
    """Return the centroid of C7, or that of T1 if C7 is not visible."""
    level = Level.C7 if Level.C7 in spine.bodies else Level.T1
    return spine.compute_centroid(level) if level in spine.bodies else Code.NOT_SEEN.create_finding(level)


def locate_sacral_midpoint(spine: SampledSpine) -> SamplesOrFinding:
    """Return the midpoint of the superior endplate of S1, through which the central sacral vertical line (CSVL) runs.

    A frontal radiograph shows no corners of S1, so the point is extrapolated across the lumbosacral disc.
    """
    level = get_last_lumbar_level(spine)
    if level not in spine.bodies:
        return Code.NOT_SEEN.create_finding(level)
    endplate = spine.inferior_endplates[level]
    return endplate.midpoint + 1j * LUMBOSACRAL_DISC_HEIGHT_WIDTHS * endplate.vector


def has_thoracic_apex(curve: CoronalCurve) -> bool:
    """Return whether the apical translation of `curve` is measured from the C7 plumb line instead of the CSVL."""
    return THORACOLUMBAR.compute_apex_distance(curve.apex_level) > 0


def _compute_apical_translation(spine: SampledSpine, curve: CurveOrFinding, left_sign: int) -> SamplesOrFinding:
    if isinstance(curve, Finding):
        return curve
    reference = locate_plumb_line(spine) if has_thoracic_apex(curve) else locate_sacral_midpoint(spine)
    convex_sign = left_sign if curve.convex_side is Side.LEFT else -left_sign
    return _compute_horizontal_offset(spine, spine.compute_centroid(curve.apex_level), reference, convex_sign)


def _compute_horizontal_offset(
    spine: SampledSpine, point: SamplesOrFinding, reference: SamplesOrFinding, sign: int
) -> SamplesOrFinding:
    if isinstance(point, Finding):
        return point
    if isinstance(reference, Finding):
        return reference
    return sign * np.real(point - reference) if spine.is_upright else Code.FILM_TURNED.create_finding()
