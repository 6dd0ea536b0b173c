"""The mean sacrum template and its deformable registration to a scan. `benchmarks/sacrum.py` builds the template."""

import json
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import product
from pathlib import Path

import numpy as np
import scipy

from spinemap.core.geometry import bin_points
from spinemap.core.parallel import MAX_THREAD_COUNT, map_in_parallel
from spinemap.ct.segmentation.centroids import compute_squared_distances

TEMPLATE_FILE = Path(__file__).parents[2] / "models" / "sacrum.json"

# Coordinates are left, posterior and superior from the centre of the last vertebra's lower endplate.
TEMPLATE_SPACING_MM = 2.0
GRID_COORDINATES_MM = (
    np.arange(-80, 81, TEMPLATE_SPACING_MM),
    np.arange(-50, 111, TEMPLATE_SPACING_MM),
    np.arange(-160, 25, TEMPLATE_SPACING_MM),
)
_GRID_ORIGIN_MM = np.array([coordinates[0] for coordinates in GRID_COORDINATES_MM])
SURFACE_POINT_COUNT = 2400
COARSE_POINT_STRIDE = 6
FIELD_STRIDE_VOXELS = 4  # the displacement field is smooth enough to be interpolated at this stride

# Initial grid search: tilt relative to the last vertebra, additional bend 100 mm inferiorly, length scale, and
# posterior shift.
CANDIDATE_TILTS_RAD = np.radians(np.arange(-24, 25, 6))
CANDIDATE_BENDS_RAD = np.radians(np.arange(-24, 25, 8))
CANDIDATE_LENGTH_SCALES = np.array([0.85, 1, 1.15])
CANDIDATE_SHIFTS_MM = np.array([-5, 0, 5])

# For each iteration: the search radius for the cortex along the normals, and the width of the Gaussian basis.
REGISTRATION_SCHEDULE_MM = ((9, 45), (8, 35), (7, 26), (6, 20), (5, 15), (4, 15), (3, 12))
REGULARIZATION_WEIGHT = 2.0
EDGE_SOFTMAX_GAIN = 12  # inverse temperature for edge strengths, which range from 0 to 1
INNER_OFFSET_MM = 1
OUTER_OFFSET_MM = 2

# At the sacroiliac joints there is bone on both sides, so the surface is the transition from marrow to cortex.
JOINT_MIN_LATERAL_MM = 32
JOINT_MIN_SUPERIOR_MM = -85
JOINT_MIN_LATERAL_NORMAL = 0.45
MARROW_OFFSET_MM = 5
PoseParameter = float | np.ndarray  # a scalar, or candidates along a broadcast axis


@dataclass(frozen=True)
class SacrumTemplate:
    """The mean sacrum, as a binary `mask` on `GRID_COORDINATES_MM`."""

    mask: np.ndarray

    @cached_property
    def points_mm(self) -> np.ndarray:
        """Return the coordinates of all foreground voxels."""
        return _GRID_ORIGIN_MM + TEMPLATE_SPACING_MM * np.argwhere(self.mask)

    @cached_property
    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a sample of surface points in mm, and their outward unit normals."""
        boundary = np.argwhere(self.mask & ~scipy.ndimage.binary_erosion(self.mask))
        boundary = boundary[np.random.default_rng(0).permutation(len(boundary))[:SURFACE_POINT_COUNT]]
        gradients = np.gradient(scipy.ndimage.gaussian_filter(self.mask.astype(np.float32), 1))
        normals = -np.column_stack([gradient[tuple(boundary.T)] for gradient in gradients])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
        return _GRID_ORIGIN_MM + TEMPLATE_SPACING_MM * (boundary + 0.4 * normals), normals

    def register_points(
        self, bone_intensity: np.ndarray, moving_points_mm: np.ndarray, *, includes_hip_bones: bool
    ) -> np.ndarray:
        """Register the template to a sacrum, and return the transformed `moving_points_mm`.

        Args:
            bone_intensity: The intensity from 0 to 1 on `GRID_COORDINATES_MM`, with NaN outside the field of view.
            moving_points_mm: The points to transform, in template coordinates.
            includes_hip_bones: Whether `bone_intensity` also shows the hip bones.
        """
        points, normals = self.surface
        is_at_joint = is_sacroiliac_surface(points, normals) & includes_hip_bones
        is_in_view, bone_intensity = np.isfinite(bone_intensity).astype(np.float32), np.nan_to_num(bone_intensity)
        pose = _find_best_pose(
            scipy.ndimage.gaussian_filter(bone_intensity, 0.8),
            points[::COARSE_POINT_STRIDE],
            normals[::COARSE_POINT_STRIDE],
        )
        normals = _apply_pose(points + normals, *pose) - _apply_pose(points, *pose)
        points, fields = _apply_pose(points, *pose), []
        for radius_mm, width_mm in REGISTRATION_SCHEDULE_MM:
            target_offsets_mm, weights = _find_cortical_edges(bone_intensity, points, normals, is_at_joint, radius_mm)
            weights *= _sample_volume(is_in_view, points) > 0.99
            _, knot_indices, _ = bin_points(points, 1.3 * width_mm)
            knots = points[knot_indices]
            displacements_mm = _solve_knot_displacements(
                _compute_gaussian_basis(points, knots, width_mm), normals, target_offsets_mm, weights
            )
            fields.append(_compute_displacement_field(knots, displacements_mm, width_mm))
            points = _apply_displacement_field(points, fields[-1])
        point_chunks = np.array_split(_apply_pose(moving_points_mm, *pose), MAX_THREAD_COUNT)
        return np.vstack(map_in_parallel(partial(reduce, _apply_displacement_field, fields), point_chunks))

    def to_json(self) -> list[int]:
        """Return the run-length encoding of `mask`, as alternating background and foreground lengths."""
        transitions = np.flatnonzero(np.diff(self.mask.ravel())) + 1
        return np.diff([0, *transitions, self.mask.size]).tolist()


@cache
def load_bundled_template() -> SacrumTemplate:
    """Load the bundled template, which is the mean of the sacra in the training label maps."""
    runs = json.loads(TEMPLATE_FILE.read_bytes())
    return SacrumTemplate(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(*map(len, GRID_COORDINATES_MM)))


def is_sacroiliac_surface(points_mm: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return whether each of the surface `points_mm`, with its outward `normals`, lies on a sacroiliac joint."""
    left, superior = points_mm[..., 0], points_mm[..., 2]
    return (
        (np.abs(left) > JOINT_MIN_LATERAL_MM)
        & (superior > JOINT_MIN_SUPERIOR_MM)
        & (normals[..., 0] * np.sign(left) > JOINT_MIN_LATERAL_NORMAL)
    )


def compute_occupancy(points_mm: np.ndarray) -> np.ndarray:
    """Compute how fully the registered `points_mm` fill each voxel of `GRID_COORDINATES_MM`, from 0 to about 1."""
    shape = tuple(map(len, GRID_COORDINATES_MM))
    index = (points_mm - _GRID_ORIGIN_MM) / TEMPLATE_SPACING_MM
    occupancy = np.zeros(np.prod(shape))
    lower_index = np.floor(index).astype(int).T
    weights = 1 - (index.T - lower_index), index.T - lower_index
    for left, posterior, superior in product((0, 1), repeat=3):
        voxels = np.ravel_multi_index(lower_index + np.c_[[left, posterior, superior]], shape, mode="clip")
        occupancy += np.bincount(
            voxels, weights[left][0] * weights[posterior][1] * weights[superior][2], len(occupancy)
        )
    return scipy.ndimage.gaussian_filter(occupancy.reshape(shape).astype(np.float32), 0.5)


def _sample_volume(voxels: np.ndarray, points_mm: np.ndarray, order: int = 1) -> np.ndarray:
    return scipy.ndimage.map_coordinates(
        voxels, np.moveaxis((points_mm - _GRID_ORIGIN_MM) / TEMPLATE_SPACING_MM, -1, 0), order=order
    )


def _compute_displacement_field(knots_mm: np.ndarray, displacements_mm: np.ndarray, width_mm: float) -> np.ndarray:
    """Compute the strided field from separable Gaussians, indexed [component, left, posterior, superior]."""
    left_basis, posterior_basis, superior_basis = (
        _compute_gaussian_basis(coordinates[::FIELD_STRIDE_VOXELS, None], knot_coordinates[:, None], width_mm)
        for coordinates, knot_coordinates in zip(GRID_COORDINATES_MM, knots_mm.T, strict=True)
    )
    return (displacements_mm.T[:, None, None] * (left_basis[:, None] * posterior_basis)) @ superior_basis.T


def _apply_displacement_field(points_mm: np.ndarray, field: np.ndarray) -> np.ndarray:
    index = ((points_mm - _GRID_ORIGIN_MM) / (FIELD_STRIDE_VOXELS * TEMPLATE_SPACING_MM)).T
    displacements_mm = [scipy.ndimage.map_coordinates(component, index, order=1, mode="nearest") for component in field]
    return points_mm + np.transpose(displacements_mm)


def _apply_pose(
    points_mm: np.ndarray, tilt: PoseParameter, bend: PoseParameter, length: PoseParameter, shift_mm: PoseParameter
) -> np.ndarray:
    left, posterior, superior = points_mm.T
    rotated = (posterior + 1j * superior * length) * np.exp(1j * (tilt + bend * np.square(superior / 100) / 2))
    return np.stack(np.broadcast_arrays(left, rotated.real + shift_mm, rotated.imag), axis=-1)


def _find_best_pose(bone_intensity: np.ndarray, points_mm: np.ndarray, normals: np.ndarray) -> tuple[float, ...]:
    sample_points = np.vstack([points_mm - 2 * INNER_OFFSET_MM * normals, points_mm + 2 * OUTER_OFFSET_MM * normals])
    bends, lengths, shifts_mm = (
        candidates[..., None]
        for candidates in np.ix_(CANDIDATE_BENDS_RAD, CANDIDATE_LENGTH_SCALES, CANDIDATE_SHIFTS_MM)
    )

    def compute_contrasts(tilt: float) -> np.ndarray:
        inside, outside = np.split(
            _sample_volume(bone_intensity, _apply_pose(sample_points, tilt, bends, lengths, shifts_mm), order=0),
            2,
            axis=-1,
        )
        return (inside - outside).sum(axis=-1)

    poses = list(product(CANDIDATE_TILTS_RAD, CANDIDATE_BENDS_RAD, CANDIDATE_LENGTH_SCALES, CANDIDATE_SHIFTS_MM))
    return tuple(map(float, poses[np.argmax(map_in_parallel(compute_contrasts, CANDIDATE_TILTS_RAD))]))


def _find_cortical_edges(
    bone_intensity: np.ndarray, points_mm: np.ndarray, normals: np.ndarray, is_at_joint: np.ndarray, radius_mm: int
) -> tuple[np.ndarray, ...]:
    """Return the offset in mm from each point along its normal to the cortical edge, and the edge strength."""
    offsets_mm = np.arange(-radius_mm, radius_mm + 1)
    steps_mm = np.arange(-radius_mm - MARROW_OFFSET_MM, radius_mm + OUTER_OFFSET_MM + 1)
    lines_mm = points_mm[:, None] + steps_mm[:, None] * normals[:, None]
    profiles = np.vstack(
        map_in_parallel(partial(_sample_volume, bone_intensity), np.array_split(lines_mm, MAX_THREAD_COUNT))
    )
    cortex, marrow, outside = (
        profiles[:, offsets_mm + offset_mm - steps_mm[0]]
        for offset_mm in (-INNER_OFFSET_MM, -MARROW_OFFSET_MM, OUTER_OFFSET_MM)
    )
    strengths = cortex - np.where(is_at_joint[:, None], marrow, outside)
    odds = np.exp(EDGE_SOFTMAX_GAIN * strengths - 2 * np.square(offsets_mm / radius_mm))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return probabilities @ offsets_mm, (probabilities * strengths).sum(axis=1).clip(0)


def _compute_gaussian_basis(points_mm: np.ndarray, knots_mm: np.ndarray, width_mm: float) -> np.ndarray:
    return np.exp(compute_squared_distances(points_mm, knots_mm).astype(np.float32) / np.float32(-2 * width_mm**2))


def _solve_knot_displacements(
    basis: np.ndarray, normals: np.ndarray, target_offsets_mm: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Solve regularised least squares for the knot displacements that best produce `target_offsets_mm`."""
    sqrt_weights = np.sqrt(weights)
    design = ((normals.T * sqrt_weights).astype(np.float32)[:, None] * basis.T).reshape(-1, len(basis))
    regularized_matrix = design @ design.T + REGULARIZATION_WEIGHT * np.eye(len(design))
    return (
        np.linalg.solve(regularized_matrix, design @ (sqrt_weights * target_offsets_mm).astype(np.float32))
        .reshape(3, -1)
        .T
    )
