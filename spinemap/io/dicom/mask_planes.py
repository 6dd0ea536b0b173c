"""Assignment of the parallel planes of a DICOM mask to the slices of a regular grid.

Segmentations and RT Structure Sets omit empty planes, and do not reliably state the thickness of the others. A wide gap
between two planes is therefore interpreted from the adjacent gaps and from the segment's shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from spinemap.core.errors import SpineMapError

PLANE_TOLERANCE_MM = 0.15  # closer positions belong to the same plane
ROUNDING_TOLERANCE_MM = 0.25  # positions are often rounded to a tenth of a millimetre
MAX_SLICE_SPACING_MM = 10.5  # a wider gap is an unsegmented region
MAX_GAP_RATIO = 1.6  # a gap that exceeds both adjacent gaps by this factor contains omitted slices
MIN_UNEVEN_GRID_SPACING_MM = 0.5
MIN_CONTINUATION_DICE = 0.5  # between the cross-sections on both sides of a slice that the series lacks
MAX_BODY_HEIGHT_MM = 45
_TIE_BREAK_SLICES = 1e-3


@dataclass(frozen=True)
class MaskPlanes:
    """The planes of a mask, and the regular grid whose slice 0 is the first plane.

    Args:
        positions_mm: The position of each plane along the normal, in ascending order.
        spacing_mm: The slice spacing of the grid.
        slice_coordinates: The fractional slice index of each plane.
        local_spacings: For each gap between planes, the source's slice spacing there, in slices of the grid.
    """

    positions_mm: np.ndarray
    spacing_mm: float
    slice_coordinates: np.ndarray
    local_spacings: np.ndarray

    @classmethod
    def from_positions(cls, positions_mm: np.ndarray) -> "MaskPlanes":
        """Fit a grid to `positions_mm` along the normal, which may be unordered, repeated, rounded or uneven."""
        positions_mm = np.sort(positions_mm)
        clusters = np.split(positions_mm, np.flatnonzero(np.diff(positions_mm) > PLANE_TOLERANCE_MM) + 1)
        positions_mm = np.array([cluster.mean() for cluster in clusters])
        gaps_mm, offsets_mm = np.diff(positions_mm), positions_mm - positions_mm[0]
        if not len(gaps_mm):
            raise SpineMapError("The mask lies in one slice, and is not a 3D volume.")
        common_gap_mm = np.percentile(gaps_mm, 20, method="lower")
        step_mm = gaps_mm[np.abs(gaps_mm - common_gap_mm) < min(ROUNDING_TOLERANCE_MM, common_gap_mm / 2)].mean()
        coordinates = np.r_[0, np.maximum(np.rint(gaps_mm / step_mm), 1).cumsum()]
        spacing_mm = offsets_mm[-1] / coordinates[-1]
        if np.abs(offsets_mm - coordinates * spacing_mm).max() > ROUNDING_TOLERANCE_MM:
            spacing_mm = max(gaps_mm.min() / 2, MIN_UNEVEN_GRID_SPACING_MM)
            coordinates = offsets_mm / spacing_mm
        gaps = np.diff(coordinates)
        slice_gaps = np.where(gaps_mm <= MAX_SLICE_SPACING_MM, gaps, 0)
        adjacent_gaps = np.maximum(np.r_[0, slice_gaps[:-1]], np.r_[slice_gaps[1:], 0]).clip(gaps.min())
        is_contiguous = (slice_gaps > 0) & (gaps <= MAX_GAP_RATIO * adjacent_gaps)
        return cls(positions_mm, float(spacing_mm), coordinates, np.where(is_contiguous, gaps, adjacent_gaps))

    def find_plane_index(self, position_mm: float) -> int:
        """Return the index of the plane nearest to `position_mm`."""
        return int(np.abs(self.positions_mm - position_mm).argmin())

    def get_slice_range(self, first_plane_index: int, last_plane_index: int) -> range:
        """Return the slices that the planes from `first_plane_index` to `last_plane_index`, inclusive, cover."""
        lower_spacing = self._get_plane_spacing(first_plane_index - 1, first_plane_index)
        upper_spacing = self._get_plane_spacing(last_plane_index, last_plane_index - 1)
        return range(
            _find_next_slice(self.slice_coordinates[first_plane_index] - lower_spacing / 2),
            _find_next_slice(self.slice_coordinates[last_plane_index] + upper_spacing / 2),
        )

    def stack_sections(self, sections: Mapping[int, np.ndarray], slices: range, is_one_vertebra: bool) -> np.ndarray:
        """Stack a segment's cross-sections into a binary volume, by nearest-neighbour interpolation.

        Args:
            sections: The boolean cross-section of the segment in each plane that has one, by plane index.
            slices: The slices of the volume, which must include those of all `sections`.
            is_one_vertebra: Whether the segment is a single vertebra, so that a gap within it cannot be a disc.
        """
        ranges = {index: self.get_slice_range(index, index) for index in sorted(sections)}
        runs: list[list[int]] = []
        for index in ranges:
            if not runs or ranges[runs[-1][-1]].stop < ranges[index].start:
                runs.append([])
            runs[-1].append(index)
        longest_run_mm = max(ranges[run[-1]].stop - ranges[run[0]].start for run in runs) * self.spacing_mm
        # In a segment of several vertebral bodies without their arches, the gaps are the discs.
        if is_one_vertebra or longest_run_mm > MAX_BODY_HEIGHT_MM:
            for (*_, lower), (upper, *_) in pairwise(runs):
                if self._is_missing_slice(sections, lower, upper):
                    boundary = _find_next_slice(self.slice_coordinates[[lower, upper]].mean())
                    ranges[lower] = range(ranges[lower].start, boundary)
                    ranges[upper] = range(boundary, ranges[upper].stop)
        voxels = np.zeros((len(slices), *next(iter(sections.values())).shape), np.uint8)
        for index, covered_slices in ranges.items():
            voxels[covered_slices.start - slices.start : covered_slices.stop - slices.start] = sections[index]
        return voxels

    def _get_plane_spacing(self, outer_gap_index: int, inner_gap_index: int) -> float:
        """Return the slice spacing at a plane towards one gap. If that gap omits slices, the other gap limits it."""
        outer_index, inner_index = np.clip([outer_gap_index, inner_gap_index], 0, len(self.local_spacings) - 1)
        spacing = self.local_spacings[outer_index]
        is_contiguous = spacing == self.slice_coordinates[outer_index + 1] - self.slice_coordinates[outer_index]
        return float(spacing if is_contiguous else min(spacing, self.local_spacings[inner_index]))

    def _is_missing_slice(self, sections: Mapping[int, np.ndarray], lower: int, upper: int) -> bool:
        """Return whether the segment continues between planes `lower` and `upper`, where the series has no slice."""
        if upper > lower + 1 or self.positions_mm[upper] - self.positions_mm[lower] > MAX_SLICE_SPACING_MM:
            return False
        mean_area = (np.count_nonzero(sections[lower]) + np.count_nonzero(sections[upper])) / 2
        return bool(np.count_nonzero(sections[lower] & sections[upper]) > MIN_CONTINUATION_DICE * mean_area)


def _find_next_slice(coordinate: float) -> int:
    """Return the first slice index above `coordinate`, so that a slice midway between planes belongs to the lower."""
    return int(np.floor(coordinate + _TIE_BREAK_SLICES)) + 1
