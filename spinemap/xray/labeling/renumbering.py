"""Renumbering of labeled bodies from the levels that the user specifies, without the detector's level predictions."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level, Numbering, VertebraCounts
from spinemap.spine.numbering import (
    DEFAULT_GAP_PRIOR,
    SACRAL_SEGMENT_PRIOR,
    GapPrior,
    Labeling,
    NumberingCandidate,
    label_vertebra_sequence,
)

# A wrong label discredits the landmarks in its half of the spine, but not a C2 or S1 that is this many bodies away.
MIN_INDEPENDENT_LANDMARK_DISTANCE = 12
RELABELED_ANCHOR_LOG_ODDS = -7  # lower than the log odds of any atypical vertebra count
RELABELED_BODY_LOG_ODDS = -0.1  # breaks a tie in favour of fewer changes


def renumber_bodies(
    levels: Sequence[Level | None],
    gap_ratios: np.ndarray,
    level_constraints: Mapping[int, Level],
    anchor_indices: Collection[int] = (),
    gap_prior: GapPrior = DEFAULT_GAP_PRIOR,
) -> Labeling:
    """Return the most probable labeling that satisfies `level_constraints`.

    Args:
        levels: The current level of each body; None for an added body.
        gap_ratios: The relative gaps between the bodies, from `compute_gap_ratios`.
        level_constraints: The user-specified levels, by body index.
        anchor_indices: The indices of the bodies that should keep their levels, besides any distant C2 or S1.
        gap_prior: The prior on missed vertebrae.

    Raises:
        SpineMapError: If no numbering satisfies `level_constraints`.
    """
    anchors = {index: levels[index] for index in anchor_indices}
    for landmark in (Level.C2, Level.S1):
        if landmark in levels:
            landmark_index = levels.index(landmark)
            if all(abs(index - landmark_index) >= MIN_INDEPENDENT_LANDMARK_DISTANCE for index in level_constraints):
                anchors[landmark_index] = landmark

    def compute_log_likelihood(candidate: NumberingCandidate) -> float:
        numbering = candidate.numbering
        if not all(has_level(numbering, index, level) for index, level in level_constraints.items()):
            return -np.inf
        return (
            RELABELED_ANCHOR_LOG_ODDS * sum(not has_level(numbering, index, level) for index, level in anchors.items())
            + RELABELED_BODY_LOG_ODDS * sum(new is not old for new, old in zip(numbering, levels, strict=True))
            # The detector is trained to detect S1, so the prior against sacral segments is cancelled.
            - numbering.count(Level.S1) * np.log(SACRAL_SEGMENT_PRIOR)
        )

    try:
        return label_vertebra_sequence(
            compute_log_likelihood, gap_ratios, level_constraints, VertebraCounts(), gap_prior
        )
    except SpineMapError:
        positions = " and ".join(f"{level.name} as body {index + 1}" for index, level in level_constraints.items())
        raise SpineMapError(
            f"No numbering of the {len(levels)} vertebral bodies has {positions or 'enough levels'}, counted from the "
            "top. Check the specified levels, and specify any missed body."
        ) from None


def has_level(numbering: Numbering, index: int, level: Level | None) -> bool:
    """Return whether the body at `index` has `level` in `numbering`. Only the first sacral segment counts as S1."""
    return numbering[index] is level and numbering.index(numbering[index]) == index
