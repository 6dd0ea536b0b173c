"""Genant grades on a lateral radiograph, from the expected height as in CT."""

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValues, withhold_values
from spinemap.spine.fracture_grading import (
    CLASSIC_GRADE_KEY,
    EXPECTED_HEIGHT_RELATIVE_ERROR,
    GENANT_GRADE_KEY,
    GRADE_PROBABILITY_KEY,
    HEIGHT_LOSS_KEY,
    WALL_SITE_INDICES,
    BodyDeformity,
    estimate_classic_grade,
    get_thoracolumbar_indices,
    grade_bodies,
    load_bundled_norms,
)
from spinemap.xray.measure.monte_carlo import SampledSpine

GRADE_NAMES = (HEIGHT_LOSS_KEY, GENANT_GRADE_KEY, GRADE_PROBABILITY_KEY, CLASSIC_GRADE_KEY)
MIN_GRADING_BODY_COUNT = 3  # the expected height cannot be estimated from fewer bodies


def compute_genant_grades(spine: SampledSpine) -> tuple[dict[Level, MeasurementValues], list[Finding]]:
    """Return the height loss and the Genant grades of each body of `spine`, and a warning per uncertain grade."""
    by_level, walls_px, depths_px = {}, {}, []
    for level in spine.bodies:
        superior, inferior = spine.get_superior_endplate(level), spine.get_inferior_endplate(level)
        if level.is_cervical:
            by_level[level] = withhold_values(GRADE_NAMES, Code.NOT_GRADED_IN_NECK.create_finding())
        elif isinstance(superior, Finding) or isinstance(inferior, Finding):
            finding = next(endplate for endplate in (superior, inferior) if isinstance(endplate, Finding))
            by_level[level] = withhold_values(GRADE_NAMES, finding)
        else:
            walls_px[level] = np.abs([superior.anterior - inferior.anterior, superior.posterior - inferior.posterior])
            depths_px.append(abs(superior.vector[0] + inferior.vector[0]) / 2)
    levels, norms = list(walls_px), load_bundled_norms()
    if len(levels) < MIN_GRADING_BODY_COUNT:
        reason = Code.TOO_FEW_BODIES.create_finding()
        return by_level | {level: withhold_values(GRADE_NAMES, reason) for level in levels}, []

    heights_px = np.array(list(walls_px.values())).clip(min=1e-3)
    losses = _compute_wall_height_losses(levels, heights_px[..., 0], np.array(depths_px))
    deformities = {}
    for level, wall_losses, heights, weight in zip(
        levels, losses, heights_px, norms.compute_loss_weights(levels), strict=True
    ):
        wall_index, loss = wall_losses.argmax(), max(wall_losses.max(), 0)
        error = heights[wall_index].std() / heights[wall_index, 0] * (1 - wall_losses[wall_index])
        wedge_ratios = heights[0] / heights[1]
        wedge_ratio = Estimate(wedge_ratios[0], Z_95 * wedge_ratios.std())
        loss_uncertainty = Z_95 * np.hypot(error, EXPECTED_HEIGHT_RELATIVE_ERROR)
        # Noise biases the greater of the two losses upwards by about one standard error.
        deformities[level] = BodyDeformity(weight * (loss - error), weight * error, wedge_ratio, is_radiographic=True)
        by_level[level] = {
            HEIGHT_LOSS_KEY: Estimate(loss, loss_uncertainty),
            CLASSIC_GRADE_KEY: estimate_classic_grade(wedge_ratio, Estimate(1 - wall_losses[-1], loss_uncertainty)),
        }
    grades, warnings = grade_bodies(deformities, {}, norms)
    return {level: values | grades.get(level, {}) for level, values in by_level.items()}, warnings


def _compute_wall_height_losses(levels: list[Level], heights_px: np.ndarray, depths_px: np.ndarray) -> np.ndarray:
    """Return the fractional height loss of the anterior and posterior wall of each body.

    The norms are from CT. Dimensions that a radiograph does not show are imputed from the wall heights and the depth.
    """
    norms = load_bundled_norms()
    mean_log_sizes = norms.log_sizes[get_thoracolumbar_indices(levels)]
    wall_residuals = np.log(heights_px) - mean_log_sizes[:, WALL_SITE_INDICES]
    depth_residuals = np.log(depths_px) - mean_log_sizes[:, -2]
    # Radiographic corners are further apart than the walls that are measured on CT.
    depth_residuals += np.median(wall_residuals.max(axis=1) - depth_residuals)
    residuals = np.repeat(wall_residuals.mean(axis=1, keepdims=True), mean_log_sizes.shape[1], axis=1)
    residuals[:, WALL_SITE_INDICES], residuals[:, -2:] = wall_residuals, depth_residuals[:, None]
    return norms.compute_height_losses(levels, np.exp(mean_log_sizes + residuals))[:, WALL_SITE_INDICES]
