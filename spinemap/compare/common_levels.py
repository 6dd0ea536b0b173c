"""Recomputes a result's measurements for the vertebrae that it shares with another result, under common labels."""

from collections.abc import Mapping
from dataclasses import replace

from spinemap.core.chosen_angles import parse_chosen_angles
from spinemap.core.levels import Level
from spinemap.core.measure_definitions import MeasureScope, get_measure_names
from spinemap.core.measurements import Measurements
from spinemap.ct.measure.angles import AXIAL_ROTATION, measure_angles, measure_axial_rotations
from spinemap.ct.measure.chosen_angles import measure_chosen_angles
from spinemap.ct.measure.pelvic_incidence import PELVIC_INCIDENCE
from spinemap.ct.measure.spine import HEIGHT_NAMES
from spinemap.ct.result import CtResult
from spinemap.spine.alignment import COBB_MEASURE_NAMES
from spinemap.xray.measure import update_measurements
from spinemap.xray.result import XrayResult


def find_measured_levels(result: CtResult, level_map: Mapping[Level, Level]) -> set[Level]:
    """Return the levels of a CT `result` whose vertebral body is measured, relabelled by `level_map`."""
    by_level = result.measurements.by_level
    return {
        new_level
        for old_level, new_level in level_map.items()
        if isinstance(by_level[old_level][HEIGHT_NAMES[0]], float)
    }


def measure_common_ct_levels(
    result: CtResult, level_map: Mapping[Level, Level], measured_levels: set[Level], angles: tuple[str, ...]
) -> Measurements:
    """Return the measurements of a CT `result`, relabelled by `level_map` and restricted to the levels in it.

    Curves and axial rotations are recomputed from `measured_levels`, the bodies that are measured in both scans.
    The measurements include the chosen `angles`, whether or not `result` was run with them.
    """
    stored_measurements = result.measurements
    has_same_bodies = _is_identity_map(result, level_map) and measured_levels == find_measured_levels(result, level_map)
    # A straight spine stores no curve, but its largest curve may correspond to one in the other scan.
    if has_same_bodies and stored_measurements.curves and angles == result.options.angles:
        return stored_measurements
    by_level = {
        level_map[level]: values for level, values in stored_measurements.by_level.items() if level in level_map
    }
    shapes = {}
    for vertebra in result.vertebrae:
        if vertebra.level in level_map and vertebra.body.shape and level_map[vertebra.level] in measured_levels:
            shapes[level_map[vertebra.level]] = vertebra.body.shape
    rotations = measure_axial_rotations(shapes)  # rotations are relative to the other bodies
    for level, values in by_level.items():
        other_values = {name: value for name, value in values.items() if name != AXIAL_ROTATION}
        by_level[level] = other_values | ({AXIAL_ROTATION: rotations[level]} if level in rotations else {})
    standard_values, curves, _ = measure_angles(shapes)
    chosen_values, _ = measure_chosen_angles(parse_chosen_angles(angles), shapes)
    if has_same_bodies:
        return replace(
            stored_measurements,
            overall=chosen_values | stored_measurements.overall,
            curves=stored_measurements.curves or curves,
        )
    if all(old_level is new_level for old_level, new_level in level_map.items()):
        # Only the Cobb angle depends on the field of view.
        overall = (
            chosen_values | stored_measurements.overall | {name: standard_values[name] for name in COBB_MEASURE_NAMES}
        )
    else:
        label_independent_names = [*get_measure_names(result.kind, MeasureScope.IMAGE), PELVIC_INCIDENCE]
        overall = (
            {name: value for name, value in stored_measurements.overall.items() if name in label_independent_names}
            | standard_values
            | chosen_values
        )
    return Measurements(result.kind, by_level, overall, curves=curves)


def measure_common_xray_levels(
    result: XrayResult, level_map: Mapping[Level, Level], angles: tuple[str, ...]
) -> Measurements:
    """Return the measurements of a radiograph `result` for the levels in `level_map`, under their mapped labels.

    They include the chosen `angles`, whether or not `result` was run with them.
    """
    if _is_identity_map(result, level_map) and angles == result.options.angles:
        return result.measurements
    bodies = []
    for body in result.vertebrae:
        if body.level not in level_map:
            continue
        corner_names = result.view.get_corner_names(level_map[body.level])
        if set(corner_names) <= body.corners_px.keys():  # a body that was labelled C2 has no superior corners
            corners = {name: body.corners_px[name] for name in corner_names}
            bodies.append(replace(body, level=level_map[body.level], corners_px=corners))
    if len(bodies) < 2:
        return Measurements(result.kind)
    return update_measurements(
        replace(result, vertebrae=tuple(bodies), options=replace(result.options, angles=angles))
    ).measurements


def _is_identity_map(result: CtResult | XrayResult, level_map: Mapping[Level, Level]) -> bool:
    return all(level_map.get(level) is level for level in result.levels)
