"""The fitted shape of a vertebral body and the user's edits to it, independent of the level label."""

from dataclasses import dataclass, field, replace

import numpy as np

from spinemap.core.serialization import stored_as
from spinemap.ct.options import Point3D

# Sites at which heights are measured for grading: (half widths left of the midline, depths from the anterior wall).
MIDLINE_SITES = [(0.0, depth) for depth in (0.2, 0.35, 0.5, 0.65, 0.8)]
HEIGHT_SITES = np.array(MIDLINE_SITES + [(lateral, depth) for lateral in (-0.35, 0.35) for depth in (0.38, 0.62)])

# The anterior, middle and posterior heights. The names are part of the control-point labels in saved scenes.
HEIGHT_POINT_NAMES = ("front", "middle", "rear")
HEIGHT_POINT_DEPTHS = (0.15, 0.5, 0.85)  # a wall height stands for the rim, which extends inside the wall

THIN_SLICE_ERROR_MM = 0.35  # of an endplate's position
# In a probability mask, partial volume mostly translates an endplate: only this fraction of the error above the
# thin-slice error tilts it. The steps of a label map tilt it fully.
SUBVOXEL_TILTING_FRACTION = 0.4

# Endplate indices.
UPPER = 0
LOWER = 1


@dataclass(frozen=True)
class BodyShape:
    """The geometry of a vertebral body between its two endplates.

    Args:
        axes: The left, posterior and superior axes of the body, as columns.
        points_lps_mm: The end points of the three heights, indexed [upper or lower, anterior to posterior].
        normals: The superior-pointing normals of the upper and the lower endplate.
        site_heights_mm: The body height at each of `HEIGHT_SITES`.
        width_mm: The transverse width.
        volume_mm3: The bone volume anterior to the posterior wall.
        error_mm: The standard error of the position of each endplate.
        is_subvoxel: Whether the shape was fitted to probabilities instead of a label map.
    """

    axes: np.ndarray = field(metadata=stored_as("axes"))
    points_lps_mm: np.ndarray = field(metadata=stored_as("points_lps_mm"))
    normals: np.ndarray = field(metadata=stored_as("normals"))
    site_heights_mm: np.ndarray = field(metadata=stored_as("site_heights_mm"))
    width_mm: float = field(metadata=stored_as("width_mm"))
    volume_mm3: float = field(metadata=stored_as("volume_mm3"))
    error_mm: np.ndarray = field(metadata=stored_as("error_mm"))
    is_subvoxel: bool = field(default=False, metadata=stored_as("subvoxel"))

    @property
    def heights_mm(self) -> np.ndarray:
        """Return the anterior, middle and posterior heights."""
        return np.linalg.norm(self.points_lps_mm[UPPER] - self.points_lps_mm[LOWER], axis=1)

    @property
    def depth_mm(self) -> float:
        """Return the distance from the anterior to the posterior wall."""
        anterior, _, posterior = self.points_lps_mm.mean(axis=0)
        return float(np.linalg.norm(posterior - anterior))

    @property
    def center_lps_mm(self) -> np.ndarray:
        """Return the midpoint between the centres of the two endplates."""
        return self.points_lps_mm[:, 1].mean(axis=0)

    @property
    def height_error_mm(self) -> float:
        """Return the standard error of a height."""
        return float(np.linalg.norm(self.error_mm))

    @property
    def tilting_error_mm(self) -> np.ndarray:
        """Return the part of each `error_mm` that affects the tilt of the endplate."""
        translating_fraction = 1 - SUBVOXEL_TILTING_FRACTION if self.is_subvoxel else 0
        return self.error_mm - translating_fraction * np.maximum(self.error_mm - THIN_SLICE_ERROR_MM, 0)

    @property
    def endplate_depressions(self) -> np.ndarray:
        """Return the central depression of the upper and the lower endplate, as a fraction of the taller wall."""
        anterior_mm, middle_mm, posterior_mm = (self.points_lps_mm @ self.axes[:, 2]).T
        return ((anterior_mm + posterior_mm) / 2 - middle_mm) * (1, -1) / self.heights_mm[[0, -1]].max()

    def interpolate_site_heights(self) -> "BodyShape":
        """Return the shape with site heights that follow from the three heights alone."""
        return replace(self, site_heights_mm=np.interp(HEIGHT_SITES[:, 1], HEIGHT_POINT_DEPTHS, self.heights_mm))

    def move_height_points(self, points_lps_mm: np.ndarray) -> "BodyShape":
        """Return the shape with new height end points `points_lps_mm`, and with normals and site heights to match."""
        moved_shape = replace(self, points_lps_mm=points_lps_mm).interpolate_site_heights()
        superior_shifts_mm = (points_lps_mm - self.points_lps_mm) @ self.axes[:, 2]
        added_slopes = (superior_shifts_mm[:, -1] - superior_shifts_mm[:, 0]) / moved_shape.depth_mm
        normals = self.normals - np.outer(added_slopes, self.axes[:, 1])
        return replace(moved_shape, normals=normals / np.linalg.norm(normals, axis=1, keepdims=True))


@dataclass(frozen=True)
class CtBody:
    """The fitted body of one vertebra, with the user's edits.

    Args:
        shape: The fitted shape, or None if no body was found.
        mask_moments: The volume and centroid of the vertebra mask at fitting. `shape` is valid while they match.
        has_moved_points: Whether the user has moved the height end points.
        roi_center_lps_mm: The user-specified centre of the trabecular ROI, if any.
        reader_grade: The Genant grade that the user assigned, if any.
    """

    shape: BodyShape | None = field(default=None, metadata=stored_as("shape"))
    mask_moments: tuple[float, ...] = field(default=(), metadata=stored_as("fitted_to"))
    has_moved_points: bool = field(default=False, metadata=stored_as("points_moved"))
    roi_center_lps_mm: Point3D | None = field(default=None, metadata=stored_as("region_centre_lps_mm"))
    reader_grade: int | None = field(default=None, metadata=stored_as("given_grade"))
