"""The lines and labels with which the preview shows how each whole-spine value was measured."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spinemap.core.chosen_angles import ChosenAngle, parse_chosen_angles
from spinemap.core.levels import Level, format_level_range
from spinemap.xray import annotations
from spinemap.xray.annotations import BodiesByLevel, EndplateLine, get_endplate_line, has_measurement
from spinemap.xray.measure.lateral import SVA_LEVELS, EndplateId, get_sagittal_angles
from spinemap.xray.measure.scoliosis import has_thoracic_apex
from spinemap.xray.result import XrayResult
from spinemap.xray.views import FRONTAL

# The distance by which a line extends beyond its endplate, in median endplate widths. Lines that may share an endplate
# have different lengths, so that each remains visible.
LINE_EXTENSION_WIDTHS = 1.6
SHORT_EXTENSION_WIDTHS = 0.9
CHOSEN_EXTENSION_WIDTHS = 2.3
_SHORT_TITLES = {
    "sacral_slope_deg": "SS",
    "pelvic_incidence_deg": "PI",
    "pelvic_tilt_deg": "PT",
    "t1_pelvic_angle_deg": "T1PA",
    "sagittal_vertical_axis": "cSVA",
    "vertical_axis_c7_s1": "SVA",
    "apical_translation": "AVT",
    "c7_csvl_offset": "C7-CSVL",
}


@dataclass(frozen=True)
class Overlay:
    """The construction of one value, in square pixels.

    Args:
        measure_name: The measure whose review state the label shows.
        text: The label, with the value.
        lines_px: The polylines. The label is placed beyond the last point of the first.
    """

    measure_name: str
    text: str
    lines_px: list[np.ndarray]


def build_overlays(result: XrayResult) -> list[Overlay]:
    """Return the overlays of the main whole-spine values of `result`, which must have square pixels."""
    bodies = {body.level: body for body in result.vertebrae if body.corners_px}
    if not bodies:
        return []
    return list((_iter_frontal_overlays if result.view is FRONTAL else _iter_lateral_overlays)(bodies, result))


def _iter_lateral_overlays(bodies: BodiesByLevel, result: XrayResult) -> Iterator[Overlay]:
    width_px = np.median([body.width_px for body in bodies.values()])
    for name, (top, bottom, _) in get_sagittal_angles(result).items():
        is_enclosed = annotations.is_enclosed_angle(result, name)
        if has_measurement(result, name) and (not is_enclosed or name == "lordosis_l4_s1_deg"):
            extension = SHORT_EXTENSION_WIDTHS if is_enclosed else LINE_EXTENSION_WIDTHS
            extension = CHOSEN_EXTENSION_WIDTHS if ChosenAngle.from_measure_name(name) else extension
            lines = [_extend_line(get_endplate_line(bodies, end), -extension * width_px) for end in (top, bottom)]
            yield _create_overlay(result, name, lines, format_level_range([top.level, bottom.level]))
    for stem, (top_level, bottom_level) in SVA_LEVELS.items():
        if has_measurement(result, f"{stem}_widths"):
            top_px = bodies[top_level].centre_px
            corner_px, _ = get_endplate_line(bodies, EndplateId(bottom_level, True))
            foot_px = np.array([top_px[0], corner_px[1]])
            yield _create_length_overlay(result, stem, [np.array([top_px, foot_px]), np.array([foot_px, corner_px])])
    markups = annotations.build_annotations(result)
    for name, markup_name in {"sacral_slope_deg": "S1 slope", **annotations.PELVIC_ANNOTATION_NAMES}.items():
        if has_measurement(result, name):
            points_px = markups[markup_name].points
            # The label goes to the free end of the angle, away from the spine.
            is_reversed = name in ("sacral_slope_deg", "pelvic_incidence_deg")
            lines = [points_px[::-1] if is_reversed else points_px]
            if name == "t1_pelvic_angle_deg":
                lines.insert(0, np.array([points_px[1], (points_px[0] + 2 * points_px[1]) / 3]))
            yield _create_overlay(result, name, lines, _SHORT_TITLES[name])


def _iter_frontal_overlays(bodies: BodiesByLevel, result: XrayResult) -> Iterator[Overlay]:
    width_px, measurements = np.median([body.width_px for body in bodies.values()]), result.measurements
    markups = annotations.build_annotations(result)
    for angle in parse_chosen_angles(result.options.angles):
        if has_measurement(result, angle.cobb_name):
            extension_px = CHOSEN_EXTENSION_WIDTHS * width_px
            lines = [_extend_line(line, extension_px) for line in annotations.get_cobb_lines(bodies, *angle)]
            yield _create_overlay(result, angle.cobb_name, lines, f"Chosen {format_level_range(angle)}")
    for curve in measurements.curves:
        upper_line, lower_line = annotations.get_cobb_lines(bodies, curve.upper_level, curve.lower_level)
        # The lines diverge towards the convexity, and adjacent curves extend to opposite sides.
        opening = lower_line[1] / np.linalg.norm(lower_line[1]) - upper_line[1] / np.linalg.norm(upper_line[1])
        extension_px = np.copysign(SHORT_EXTENSION_WIDTHS * width_px, opening @ (lower_line[0] - upper_line[0]))
        names = [name for name, value in measurements.overall.items() if value == curve.cobb_deg]
        text = f"{format_level_range([curve.upper_level, curve.lower_level])} {curve.cobb_deg:.0f}°"
        lines = [_extend_line(line, extension_px) for line in (upper_line, lower_line)]
        yield Overlay(next(iter(names), "cobb_deg"), text, lines)
    plumb_line, csvl = markups.get("plumb line"), markups.get(annotations.CSVL_ANNOTATION_NAME)
    if plumb_line and csvl and has_measurement(result, "c7_csvl_offset_widths"):
        top_px, sacrum_px = plumb_line.points[0], csvl.points[0]
        foot_px = np.array([top_px[0], sacrum_px[1]])
        lines = [np.array([top_px, foot_px]), np.array([foot_px, sacrum_px, csvl.points[1]])]
        yield _create_length_overlay(result, "c7_csvl_offset", lines)
    if has_measurement(result, "apical_translation_widths"):
        curve = max(measurements.curves, key=lambda curve: curve.cobb_deg)
        apex_px = bodies[curve.apex_level].centre_px
        if has_thoracic_apex(curve):
            origin_px = (bodies.get(Level.C7) or bodies[Level.T1]).centre_px
        elif csvl:
            origin_px = csvl.points[0]
        else:
            return
        foot_px = np.array([origin_px[0], apex_px[1]])
        wall_px = apex_px + np.array([np.copysign(width_px / 2, apex_px[0] - foot_px[0]), 0])
        lines = [np.array([foot_px, wall_px])]  # the label lies outside the body
        yield _create_length_overlay(result, "apical_translation", lines)


def _extend_line(line: EndplateLine, extension_px: float) -> np.ndarray:
    """Return `line` as two points, extended by `extension_px` beyond its end or, if negative, beyond its start."""
    start, direction = line
    extension = direction * extension_px / np.linalg.norm(direction)
    return np.array(
        [start, start + direction + extension] if extension_px > 0 else [start + direction, start + extension]
    )


def _create_overlay(result: XrayResult, name: str, lines_px: list[np.ndarray], title: str) -> Overlay:
    return Overlay(name, f"{title} {result.measurements.overall[name]:z.0f}°", lines_px)


def _create_length_overlay(result: XrayResult, stem: str, lines_px: list[np.ndarray]) -> Overlay:
    unit, decimals = ("mm", 0) if has_measurement(result, f"{stem}_mm") else ("widths", 2)
    name = f"{stem}_{unit}"
    return Overlay(name, f"{_SHORT_TITLES[stem]} {result.measurements.overall[name]:z.{decimals}f} {unit}", lines_px)
