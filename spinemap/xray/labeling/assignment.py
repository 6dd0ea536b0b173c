"""Scoring of candidate numberings of a body sequence against the level probabilities of the detector."""

from collections.abc import Mapping

import numpy as np

from spinemap.core.levels import STANDARD_LEVELS, Level, VertebraCounts
from spinemap.spine.numbering import (
    SACRAL_SEGMENT_PRIOR,
    GapPrior,
    Labeling,
    NumberingCandidate,
    compute_gap_ratios,
    label_vertebra_sequence,
)
from spinemap.xray.detection.candidates import BodyDetections

LEVEL_PROBABILITY_FLOOR = 0.01  # prevents a single body from ruling out a numbering
# The weight of the landmark term, as a fraction of the effective sample size. On a lateral view, C2 and S1 resemble no
# other body, so each is independent evidence.
LATERAL_LANDMARK_WEIGHT = 0.5
FRONTAL_LANDMARK_WEIGHT = 0.15  # lower, because the top of the sacrum resembles L5 on a frontal view
SPURIOUS_BODY_PROBABILITY = 0.02  # prior probability that the sequence extends into C1 or below S2
# The prior probabilities that the sequence ends at S2. Even a confident S2 is more common than a sixth lumbar vertebra.
CONFIDENT_S2_PROBABILITY = 0.15
FAINT_S2_PROBABILITY = 0.5
FAINT_SCORE_RATIO = 0.6  # a body is faint if its score is below this fraction of the median score
# Low-score centroids are imprecise: on the training radiographs, only one wide gap in ten contains a missed body.
XRAY_SPACING_PRIOR = GapPrior(wide_gap_ratio=1.2, max_wide_gap_count=3, relative_sd=0.25, missed_vertebra_odds=0.1)
# A sequence of fewer bodies cannot show the number of thoracic vertebrae, so it is numbered by this conventional count.
THORACIC_COUNT = 12
_LANDMARK_INDICES = [STANDARD_LEVELS.index(level) for level in (Level.C2, Level.S1)]


def get_level_probabilities(detections: BodyDetections) -> np.ndarray:
    """Return the probabilities of `detections` as [body, level of `STANDARD_LEVELS`]. Detector classes start at C2."""
    class_probabilities = detections.level_probabilities
    class_indices = np.minimum(np.arange(len(STANDARD_LEVELS) - 1), class_probabilities.shape[1] - 1)
    probabilities = np.column_stack([np.zeros(len(class_probabilities)), class_probabilities[:, class_indices]])
    # The last class stands for all lower levels, so it cannot identify S1.
    if class_probabilities.shape[1] < len(STANDARD_LEVELS):
        probabilities[:, -1] = 0
    return probabilities


def get_landmark_probabilities(detections: BodyDetections) -> np.ndarray:
    """Return the probabilities that each body of `detections` is C2 and S1, as [body, 2]."""
    return get_level_probabilities(detections)[:, _LANDMARK_INDICES]


def label_bodies(
    detections: BodyDetections, effective_sample_size: float, level_constraints: Mapping[int, Level]
) -> Labeling:
    """Return the most probable labeling of the bodies.

    Args:
        detections: The bodies in craniocaudal order.
        effective_sample_size: The number of independent observations that the correlated predictions of all bodies
            count as. It is calibrated for each model.
        level_constraints: User-specified levels, keyed by body index.
    """
    probabilities, body_indices = get_level_probabilities(detections), np.arange(len(detections))
    weights = detections.scores / detections.scores.sum()
    landmark_probabilities = get_landmark_probabilities(detections)
    landmark_weight = FRONTAL_LANDMARK_WEIGHT if detections.is_frontal else LATERAL_LANDMARK_WEIGHT
    is_last_faint = detections.scores[-1] < FAINT_SCORE_RATIO * np.median(detections.scores)
    s2_probability = FAINT_S2_PROBABILITY if is_last_faint else CONFIDENT_S2_PROBABILITY

    def compute_log_likelihood(candidate: NumberingCandidate) -> float:
        nearest_probabilities = [
            probabilities[body_indices, round_indices(candidate.expected_class_indices).astype(int)]
            for round_indices in (np.floor, np.ceil)
        ]
        level_term = weights @ np.log(np.mean(nearest_probabilities, axis=0) + LEVEL_PROBABILITY_FLOOR)
        is_landmark = candidate.expected_class_indices[:, None] == _LANDMARK_INDICES
        landmark_term = np.log(
            np.where(is_landmark, landmark_probabilities, 1 - landmark_probabilities) + LEVEL_PROBABILITY_FLOOR
        ).sum()
        sacral_count = candidate.numbering.count(Level.S1)
        spurious_count = max(sacral_count - 2, 0) + (Level.C1 in candidate.numbering)
        # Unlike the CT networks, the detector is trained to detect S1, so the sacral prior is cancelled.
        log_prior = spurious_count * np.log(SPURIOUS_BODY_PROBABILITY) - sacral_count * np.log(SACRAL_SEGMENT_PRIOR)
        log_prior += (sacral_count > 1) * np.log(s2_probability)
        return effective_sample_size * (level_term + landmark_weight * landmark_term) + log_prior

    return label_vertebra_sequence(
        compute_log_likelihood,
        compute_gap_ratios(detections.centroids),
        level_constraints,
        VertebraCounts() if len(detections) >= THORACIC_COUNT else VertebraCounts(thoracic=THORACIC_COUNT),
        XRAY_SPACING_PRIOR,
    )
