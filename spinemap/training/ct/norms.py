"""Fitting of the reference body dimensions of each level, and of the ordinal model of the Genant grade."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from spinemap.core.levels import Level
from spinemap.spine.fracture_grading import THORACOLUMBAR_LEVELS, MorphometryNorms, get_thoracolumbar_indices

UNGRADED = -1
INITIAL_PARAMETERS = (0.12, 0.2, 0.35, 0.03, 0.5)  # three thresholds, the logistic scale and the depression weight
ITERATION_COUNT = 8
SMOOTHNESS_WEIGHT = 3.0  # penalty on second differences between levels, in equivalent body counts
OUTLIER_LOG_SCALE = 0.15  # a body with this residual has half weight, because ungraded spines include fractures


@dataclass(frozen=True)
class SpineDimensions:
    """The dimensions of one patient's thoracic and lumbar vertebral bodies.

    Args:
        levels: The level of each body, from cranial to caudal.
        sizes_mm: One row per body, in the format that `MorphometryNorms` accepts.
        grades: The radiologists' Genant grade of each body, or `UNGRADED`.
        endplate_depressions: The central depression of each superior endplate, as a fraction of the body height.
    """

    levels: Sequence[Level]
    sizes_mm: np.ndarray
    grades: np.ndarray
    endplate_depressions: np.ndarray

    @property
    def unfractured_mask(self) -> np.ndarray:
        """Return a mask of the bodies with grade 0, or of all bodies if the spine is ungraded."""
        return self.grades == 0 if (self.grades != UNGRADED).any() else np.ones(len(self.grades), bool)


def fit_norms(spines: Sequence[SpineDimensions]) -> MorphometryNorms:
    """Fit reference dimensions and the grade model to `spines`, some of which must be graded."""
    norms = MorphometryNorms(_fit_reference_log_sizes(spines), np.zeros(3), 0, 0)
    graded_spines = [spine for spine in spines if (spine.grades != UNGRADED).any()]
    grades = np.concatenate([spine.grades for spine in graded_spines])
    # The score is linear in the depression weight.
    loss_scores, unit_weight_scores = (
        _compute_deformity_scores(graded_spines, replace(norms, depression_weight=weight))[grades != UNGRADED]
        for weight in (0, 1)
    )
    grades = grades[grades != UNGRADED]

    def compute_negative_log_likelihood(parameters: np.ndarray) -> float:
        cutpoints = np.array([-np.inf, *parameters[:3], np.inf])
        scores = loss_scores + parameters[4] * (unit_weight_scores - loss_scores)
        probability_at_least, probability_above = (
            special.expit((scores - cutpoints[grades + step]) / parameters[3]) for step in (0, 1)
        )
        return -np.log(np.maximum(probability_at_least - probability_above, 1e-9)).sum()

    fitted = optimize.minimize(compute_negative_log_likelihood, INITIAL_PARAMETERS, method="Nelder-Mead").x
    return replace(norms, grade_thresholds=fitted[:3], logistic_scale=fitted[3], depression_weight=fitted[4])


def _compute_deformity_scores(spines: Sequence[SpineDimensions], norms: MorphometryNorms) -> np.ndarray:
    return np.concatenate(
        [
            norms.compute_deformity_scores(
                spine.levels, norms.compute_height_losses(spine.levels, spine.sizes_mm), spine.endplate_depressions
            )
            for spine in spines
        ]
    )


def _fit_reference_log_sizes(spines: Sequence[SpineDimensions]) -> np.ndarray:
    """Fit each log size as a level's reference value plus a patient's stature, by alternating least squares."""
    log_sizes = np.vstack([np.log(spine.sizes_mm[spine.unfractured_mask]) for spine in spines])
    design_matrix = np.eye(len(THORACOLUMBAR_LEVELS))[
        np.concatenate([get_thoracolumbar_indices(spine.levels)[spine.unfractured_mask] for spine in spines])
    ]
    patient_indices = np.repeat(np.arange(len(spines)), [spine.unfractured_mask.sum() for spine in spines])
    second_difference = np.diff(np.eye(len(THORACOLUMBAR_LEVELS)), 2, axis=0)
    statures, weights = np.zeros((len(log_sizes), 1)), np.ones(len(log_sizes))
    for _ in range(ITERATION_COUNT):
        weighted_design = design_matrix.T * weights
        reference_log_sizes = np.linalg.solve(
            weighted_design @ design_matrix + SMOOTHNESS_WEIGHT * second_difference.T @ second_difference,
            weighted_design @ (log_sizes - statures),
        )
        height_residuals = (log_sizes - design_matrix @ reference_log_sizes)[:, :-2]
        sums = np.bincount(patient_indices, weights * height_residuals.mean(axis=1))
        counts = np.bincount(patient_indices, weights)
        statures = (sums[patient_indices] / counts[patient_indices])[:, None]
        statures -= statures.mean()
        weights = 1 / (1 + np.square(np.abs(height_residuals - statures).max(axis=1) / OUTLIER_LOG_SCALE))
    return reference_log_sizes
