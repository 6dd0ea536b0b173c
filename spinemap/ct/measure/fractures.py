"""Height ratios, height loss relative to the expected height, Genant grades and fracture type."""

from collections.abc import Mapping, Sequence

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValue, MeasurementValues, withhold_values
from spinemap.ct.body_shape import UPPER, BodyShape
from spinemap.ct.result import CtVertebra
from spinemap.spine.fracture_grading import (
    CLASSIC_GRADE_KEY,
    EXPECTED_HEIGHT_RELATIVE_ERROR,
    GENANT_GRADE_KEY,
    GRADE_PROBABILITY_KEY,
    HEIGHT_LOSS_KEY,
    WALL_SITE_INDICES,
    BodyDeformity,
    MorphometryNorms,
    compute_classic_grade,
    estimate_classic_grade,
    grade_bodies,
)

FRACTURE_TYPE = "fracture_type"
WEDGE_RATIO = "wedge_ratio"
CRUSH_RATIO = "crush_ratio"
GRADE_NAMES = (
    HEIGHT_LOSS_KEY,
    GENANT_GRADE_KEY,
    GRADE_PROBABILITY_KEY,
    CLASSIC_GRADE_KEY,
    "grade_borderline",
    FRACTURE_TYPE,
    "grade_from",
)
LAST_LUMBAR_HEIGHT_RATIO = 0.88  # normal posterior height relative to the level above
NEIGHBOR_RADIUS_LEVELS = 2
SITE_ERROR_RATIO = 0.75  # relative to a wall height, which is extrapolated to the rim
BASELINE_SITE_ERROR_MM = 0.45  # site error in the graded reference spines, which the soft thresholds already include
MAX_FLAT_CONCAVITY = 0.07  # the sum of both endplate depressions in a typical normal body
MIN_THICK_SLICE_ERROR = 0.02  # the excess error of the height loss on slices of about 4 mm
# On thick slices the segmenter makes a fractured body too tall, and noise makes a normal body too low at some site. The
# distance of the score from the middle of grade 1 is therefore increased by this multiple of the excess error. The
# effect varies between bodies, so the correction is also added to the error.
THICK_SLICE_GAIN_PER_ERROR = 6


def stack_body_sizes_mm(shapes: Mapping[Level, BodyShape]) -> np.ndarray:
    """Stack the site heights, depth and width of `shapes` into one row per body, for `MorphometryNorms`."""
    return np.array([[*shape.site_heights_mm, shape.depth_mm, shape.width_mm] for shape in shapes.values()])


def stack_superior_depressions(shapes: Mapping[Level, BodyShape]) -> np.ndarray:
    """Stack the relative depression of the superior endplate of each of `shapes`, for `MorphometryNorms`."""
    return np.array([shape.endplate_depressions[UPPER] for shape in shapes.values()])


def assess_fractures(
    vertebrae: Sequence[CtVertebra],
    shapes: Mapping[Level, BodyShape],
    withheld_reasons: Mapping[Level, Finding],
    norms: MorphometryNorms,
) -> tuple[dict[Level, MeasurementValues], list[Finding]]:
    """Return the height ratios and `GRADE_NAMES` values by level, and a warning for each uncertain grade.

    Args:
        vertebrae: All vertebrae, with the user's edits.
        shapes: The measurable body shapes.
        withheld_reasons: The reason why each other body is not measured. Such a body gets only a user's grade.
        norms: The morphometry norms.
    """
    bodies = {vertebra.level: vertebra.body for vertebra in vertebrae}
    reader_grades = {level: body.reader_grade for level, body in bodies.items() if body.reader_grade is not None}
    graded_shapes = {
        level: shape.interpolate_site_heights() if bodies[level].has_moved_points else shape
        for level, shape in shapes.items()
        if not level.is_cervical
    }
    edited_levels = [level for level, body in bodies.items() if body.has_moved_points]
    site_losses, deformities = _measure_deformities(graded_shapes, edited_levels, norms)
    grade_values, warnings = grade_bodies(deformities, reader_grades, norms)
    uncertain_levels = {warning.levels[0] for warning in warnings}
    unfractured_shapes = {
        level: shape for level, shape in shapes.items() if not is_fractured(grade_values.get(level, {}))
    }

    values_by_level: dict[Level, MeasurementValues] = {}
    for level in bodies:
        values = values_by_level[level] = {}
        if level in shapes:
            values |= withhold_values(GRADE_NAMES, Code.NOT_GRADED_IN_NECK.create_finding())
            values |= _compute_height_ratios(shapes[level])
            values[CRUSH_RATIO] = _compute_crush_ratio(level, shapes[level], unfractured_shapes, list(bodies))
        elif not level.is_cervical and withheld_reasons[level].code in (Code.NO_BODY, Code.VOXELS_TOO_LARGE):
            # A collapse can cause either, and neither reason requests a review.
            values[GENANT_GRADE_KEY] = Code.GRADE_MISSING.create_finding()
        if level in graded_shapes:
            values |= _describe_deformity(graded_shapes[level], site_losses[level], values[CRUSH_RATIO])
        if level in grade_values:
            values |= grade_values[level] | {
                "grade_borderline": "yes" if level in uncertain_levels else "no",
                "grade_from": "reader" if level in reader_grades else "heights",
            }
            values |= {} if is_fractured(values) else {FRACTURE_TYPE: "none"}
    return values_by_level, warnings


def is_fractured(values: MeasurementValues) -> bool:
    """Return whether the Genant grade in `values` is 1 or more."""
    grade = values.get(GENANT_GRADE_KEY)
    return isinstance(grade, float | int) and grade > 0


def _measure_deformities(
    shapes: Mapping[Level, BodyShape], edited_levels: Sequence[Level], norms: MorphometryNorms
) -> tuple[dict[Level, np.ndarray], dict[Level, BodyDeformity]]:
    """Return the height loss at each site and the deformity of each of `shapes`, by level."""
    if not shapes:
        return {}, {}
    levels = list(shapes)
    losses = norms.compute_height_losses(levels, stack_body_sizes_mm(shapes))
    scores = norms.compute_deformity_scores(levels, losses, stack_superior_depressions(shapes))
    deformities = {}
    for level, site_losses, raw_score, weight in zip(
        levels, losses, scores, norms.compute_loss_weights(levels), strict=True
    ):
        shape, is_edited = shapes[level], level in edited_levels
        excess_error_mm = np.sqrt(max((SITE_ERROR_RATIO * shape.height_error_mm) ** 2 - BASELINE_SITE_ERROR_MM**2, 0))
        excess_error = weight * excess_error_mm / _compute_expected_height_mm(shape, site_losses)
        gain = 0 if is_edited else THICK_SLICE_GAIN_PER_ERROR * excess_error
        lowest_height_ratio = shape.heights_mm[:-1].min() / shape.heights_mm[-1]
        correction = gain * (raw_score - norms.grade_thresholds[:2].mean())
        score = raw_score + correction
        # A fracture depresses an endplate. Below Genant's own limit, a body with flat endplates is at least as likely
        # to be degenerative, which gives it grade 0 and a warning.
        is_flat = shape.endplate_depressions.sum() < MAX_FLAT_CONCAVITY
        reaches_limit = compute_classic_grade(min(lowest_height_ratio, 1 - site_losses.max()) + excess_error) > 0
        if is_flat and not (is_edited or reaches_limit):
            score = min(score, norms.grade_thresholds[0])
        deformities[level] = BodyDeformity(
            score=score,
            excess_error=np.hypot(excess_error * (1 + gain), correction),
            lowest_height_ratio=lowest_height_ratio,
            is_reader_measured=is_edited,
            has_thick_slices=excess_error > MIN_THICK_SLICE_ERROR,
        )
    return dict(zip(levels, losses, strict=True)), deformities


def _compute_expected_height_mm(shape: BodyShape, site_losses: np.ndarray) -> float:
    """Compute the expected height at the site with the greatest loss."""
    return float(shape.site_heights_mm[site_losses.argmax()] / (1 - site_losses.max()))


def _describe_deformity(shape: BodyShape, site_losses: np.ndarray, crush_ratio: MeasurementValue) -> MeasurementValues:
    """Return the height loss, the classic grade, and the type that the deformity has if it is a fracture."""
    relative_error = SITE_ERROR_RATIO * shape.height_error_mm / _compute_expected_height_mm(shape, site_losses)
    loss_uncertainty = Z_95 * np.hypot(relative_error, EXPECTED_HEIGHT_RELATIVE_ERROR)
    if not isinstance(crush_ratio, Estimate):
        crush_ratio = Estimate(1 - site_losses[WALL_SITE_INDICES[-1]], loss_uncertainty)
    anterior, middle, posterior = shape.heights_mm
    ratios_by_type: dict[str, float] = {
        "crush": crush_ratio,
        "wedge": anterior / posterior,
        "biconcave": 2 * middle / (anterior + posterior) if middle < min(anterior, posterior) else np.inf,
    }
    return {
        HEIGHT_LOSS_KEY: Estimate(max(site_losses.max(), 0), loss_uncertainty),
        CLASSIC_GRADE_KEY: estimate_classic_grade(*_compute_height_ratios(shape).values(), crush_ratio),
        FRACTURE_TYPE: min(ratios_by_type, key=ratios_by_type.__getitem__),
    }


def _compute_height_ratios(shape: BodyShape) -> dict[str, Estimate]:
    """Compute the wedge and biconcave ratios of `shape`."""
    anterior, middle, posterior = ((height, shape.height_error_mm) for height in shape.heights_mm)
    return {WEDGE_RATIO: _estimate_ratio(anterior, posterior), "biconcave_ratio": _estimate_ratio(middle, posterior)}


def _compute_crush_ratio(
    level: Level, shape: BodyShape, unfractured_shapes: Mapping[Level, BodyShape], levels: list[Level]
) -> MeasurementValue:
    """Compute the posterior height of `shape` relative to the nearest `unfractured_shapes` above and below.

    `level` is the level of `shape`, and `levels` lists all levels from superior to inferior.
    """
    index = levels.index(level)
    above, below = levels[:index][::-1][:NEIGHBOR_RADIUS_LEVELS], levels[index + 1 :][:NEIGHBOR_RADIUS_LEVELS]
    nearest_shapes = [next(filter(None, map(unfractured_shapes.get, side)), None) for side in (above, below)]
    posterior_heights = [(neighbor.heights_mm[-1], neighbor.height_error_mm) for neighbor in nearest_shapes if neighbor]
    if not posterior_heights:
        return Code.NO_SOUND_NEIGHBOUR.create_finding()
    expected_ratio = LAST_LUMBAR_HEIGHT_RATIO if level in (Level.L5, Level.L6) and not below else 1
    height_mm, error_mm = expected_ratio * np.mean(posterior_heights, axis=0)
    return _estimate_ratio((shape.heights_mm[-1], shape.height_error_mm), (height_mm, error_mm))


def _estimate_ratio(numerator: tuple[float, float], denominator: tuple[float, float]) -> Estimate:
    """Return the ratio of two (length, standard error) pairs, with its propagated uncertainty."""
    ratio = numerator[0] / denominator[0]
    return Estimate(ratio, Z_95 * np.hypot(numerator[1], ratio * denominator[1]) / denominator[0])
