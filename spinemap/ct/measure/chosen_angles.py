"""The coronal and sagittal angles between two endplates that the user chooses."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy

from spinemap.core.chosen_angles import ChosenAngle
from spinemap.core.findings import Code
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValues, withhold_values
from spinemap.core.types import Annotation
from spinemap.ct.body_shape import LOWER, UPPER, BodyShape
from spinemap.ct.measure.angles import (
    MIN_BODY_COUNT,
    MIN_SUPERIOR_COMPONENT,
    SpinePlane,
    compute_spine_planes,
    estimate_left_axis,
)
from spinemap.ct.measure.endplates import CtEndplate
from spinemap.spine.alignment import EndplateTilts, measure_chosen_cobb_angle

EndplatePairs = Mapping[Level, Sequence[CtEndplate]]  # indexed by `UPPER` and `LOWER`


def measure_chosen_angles(
    angles: Sequence[ChosenAngle], bodies: Mapping[Level, BodyShape], sacral_endplate: CtEndplate | None = None
) -> tuple[MeasurementValues, dict[str, Annotation]]:
    """Measure each of `angles` in the coronal and the sagittal plane of the spine.

    Thoracic and lumbar tilts are regularised as for the standard angles, so that `T4:T12` equals the T4-T12 kyphosis.

    Args:
        angles: The angles to measure.
        bodies: The measurable bodies in craniocaudal order. Only the lower endplate of C2 is used.
        sacral_endplate: The superior endplate of S1, if it is in view.

    Returns:
        The values by measure name, and the endplate lines by names such as `T10:L2 coronal upper`.
    """
    values: MeasurementValues = {}
    lines: dict[str, Annotation] = {}
    if not angles:
        return values, lines
    endplates = {
        level: [CtEndplate.from_body_shape(shape, index) for index in (LOWER if level is Level.C2 else UPPER, LOWER)]
        for level, shape in bodies.items()
    } | ({Level.S1: [sacral_endplate] * 2} if sacral_endplate else {})
    for angle in angles:
        if not (angle.upper in endplates and angle.lower in endplates):
            names = angle.cobb_name, angle.side_name, angle.sagittal_name
            values |= withhold_values(names, Code.ENDS_NOT_IN_VIEW.create_finding(*angle))
            continue
        levels, coronal, sagittal = _compute_planes(bodies, endplates)
        kyphosis_deg, error_deg = sagittal.tilts.compute_angle_between(*map(levels.index, angle))
        values |= measure_chosen_cobb_angle(angle, levels, coronal.tilts)
        values[angle.sagittal_name] = Estimate(kyphosis_deg if angle.is_kyphosis else -kyphosis_deg, Z_95 * error_deg)
        for plane_name, plane in (("coronal", coronal), ("sagittal", sagittal)):
            for end_name, level, index in (("upper", angle.upper, UPPER), ("lower", angle.lower, LOWER)):
                lines[f"{angle} {plane_name} {end_name}"] = plane.build_endplate_line(
                    endplates[level][index].points_lps_mm, levels.index(level), index
                )
    return values, lines


def _compute_planes(
    bodies: Mapping[Level, BodyShape], endplates: EndplatePairs
) -> tuple[list[Level], SpinePlane, SpinePlane]:
    """Return the coronal and the sagittal plane with the tilts of all `endplates`, and the level of each tilt pair."""
    levels = [level for level in bodies if not level.is_cervical]
    if len(levels) >= MIN_BODY_COUNT:
        planes = compute_spine_planes(levels, [bodies[level] for level in levels])
    else:
        superior = np.mean([shape.normals[LOWER] for shape in bodies.values()], axis=0)
        superior /= np.linalg.norm(superior)
        left, _ = estimate_left_axis(list(bodies.values()), superior)
        levels, no_tilts = [], EndplateTilts(np.empty((0, 2)), np.empty((0, 0)))
        planes = SpinePlane(superior, left, no_tilts), SpinePlane(superior, np.cross(left, superior), no_tilts)
    other_levels = [level for level in endplates if level not in levels]
    other_endplates = [endplate for level in other_levels for endplate in endplates[level]]
    coronal, sagittal = (_append_measured_tilts(plane, other_endplates) for plane in planes)
    return levels + other_levels, coronal, sagittal


def _append_measured_tilts(plane: SpinePlane, endplates: Sequence[CtEndplate]) -> SpinePlane:
    """Return `plane` with the unregularised tilts of `endplates`, two for each level, appended."""
    normals = np.reshape([endplate.axes[:, 2] for endplate in endplates], (-1, 3))
    horizontal, superior = normals @ plane.horizontal_axis, normals @ plane.superior_axis
    in_plane = np.maximum(np.hypot(horizontal, superior), MIN_SUPERIOR_COMPONENT)
    errors_deg = np.array([endplate.tilt_error_deg for endplate in endplates]) / in_plane
    tilts = EndplateTilts(
        np.vstack([plane.tilts.angles_deg, np.degrees(np.arctan2(horizontal, superior)).reshape(-1, 2)]),
        scipy.linalg.block_diag(plane.tilts.covariance, np.diag(errors_deg**2)),
    )
    return SpinePlane(plane.superior_axis, plane.horizontal_axis, tilts)
