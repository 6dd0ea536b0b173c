"""Localisation of the femoral heads in a scan.

A Hough transform proposes centres, the one with the most concentric bone edges is chosen, and a sphere is fitted to the
cortex around it. Where the voxels do not resolve the joint space, the centre of the concentric edges is used instead.
Coordinates of the search are left, posterior and superior from the centre of the superior endplate of S1.
"""

from dataclasses import dataclass

import numpy as np
import scipy
import SimpleITK as sitk

from spinemap.core.findings import Code, Finding
from spinemap.core.geometry import BoundingBox, build_orthonormal_frame, get_ijk_to_lps
from spinemap.core.interpolation import sample_at_points, sample_oblique_grid
from spinemap.core.measurements import Side
from spinemap.ct.hips import FemoralHead, Hips

# The range of the left head's centre in an adult, with a margin for pelvic tilt and obliquity.
MIN_CENTER_MM = np.array([54, -84, -146])
MAX_CENTER_MM = np.array([122, 30, -50])
MIN_RADIUS_MM = 17
MAX_RADIUS_MM = 31
SEARCH_SPACING_MM = 2.0
SEARCH_SMOOTHING_VOXELS = 0.6
BONE_WINDOW_HU = (30, 700)  # excludes the edges of gas and fat, and limits the weight of dense cortex
MIN_VOTE_GRADIENT_HU_MM = 10
FULL_VOTE_GRADIENT_HU_MM = 35
VOTE_STEP_MM = 3
VOTE_SMOOTHING_VOXELS = 1.3
CANDIDATE_COUNT = 4
CANDIDATE_SEPARATION_VOXELS = 7
JOINT_SHELL_MM = (15, 18, 30, 33)  # the weight of an edge rises from 0 to 1 and falls again over these distances
CONVERGENCE_SCHEDULE_MM = (6, 5, 4, 4, 4, 4)  # for each iteration, the SD of a normal line's distance from the centre
# The summed weight of the edges that are concentric with a centre. In the training scans, hips reach 730 to 1,200, and
# trochanters and other bone at most 660.
MIN_SUPPORT = 700

DIRECTION_COUNT = 500
LEFT_NECK_DIRECTION = np.array([0.76, 0.17, -0.63])  # from the centre of the left head
MAX_NECK_COSINE = np.cos(np.radians(55))  # the head has no surface within this cone
PROFILE_STEP_MM = 0.5
EDGE_SMOOTHING_MM = 0.8
FULL_EDGE_GRADIENT_HU_MM = 40
JOINT_SPACE_MM = 2.5
# For each choice of the radius and each iteration after it, the SD of the radial search window.
FIT_SCHEDULES_MM = ((2, 2, 1.5), (1.5, 1.2, 1, 1, 1))
MIN_SURFACE_SCORE = 0.3  # heads reach 0.35 to 1 in the training scans, and under 0.3 with voxels of 3 mm or more
MAX_SPHERE_SHIFT_MM = 10
SPHERE_ERROR_MM = 1.0
JOINT_CENTER_ERROR_MM = 5.0  # without a visible joint space, the acetabular roof biases the centre superiorly
MIN_IN_VIEW_FRACTION = 0.5  # of the articular surface; a smaller cap does not determine the centre
MIN_COVERED_FRACTION = 0.95  # of a typical head; with less in view, truncation explains a failed search
MAX_PADDING_HU = -500

MIN_METAL_HU = 1800  # also exceeded by a ceramic head
MIN_PROSTHESIS_THICKNESS_VOXELS = 7  # the cube that fits into the smallest prosthetic head, but into no screw

HIP_DISTANCE_RANGE_MM = (125, 235)
MAX_RADIUS_RATIO = 1.2
MAX_ASYMMETRY_MM = 25  # between the distances of the two heads from S1


@dataclass(frozen=True)
class _SphereFit:
    center_lps_mm: np.ndarray
    radius_mm: float
    is_distinct: bool  # whether the sphere has a plausible size and a visible joint space around it
    in_view_fraction: float


@dataclass(frozen=True)
class _EdgePoints:
    """The bone edges in the search region: `positions_mm`, unit `normals` towards the denser side, and `weights`."""

    positions_mm: np.ndarray
    normals: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_volume(cls, hu: np.ndarray) -> "_EdgePoints":
        smoothed = scipy.ndimage.gaussian_filter(hu.clip(*BONE_WINDOW_HU), SEARCH_SMOOTHING_VOXELS, radius=1)
        gradients = np.gradient(smoothed, SEARCH_SPACING_MM)
        magnitudes = np.sqrt(sum(np.square(component) for component in gradients))
        is_edge = magnitudes > MIN_VOTE_GRADIENT_HU_MM
        return cls(
            (MIN_CENTER_MM - MAX_RADIUS_MM + SEARCH_SPACING_MM * np.argwhere(is_edge)).astype(np.float32),
            np.column_stack([component[is_edge] / magnitudes[is_edge] for component in gradients]),
            np.minimum(magnitudes[is_edge] / FULL_VOTE_GRADIENT_HU_MM, 1),
        )

    def propose_centers_mm(self) -> np.ndarray:
        """Return the points of the search range on which the most normals converge."""
        shape = np.ceil((MAX_CENTER_MM - MIN_CENTER_MM) / SEARCH_SPACING_MM).astype(int)
        votes, offsets_mm = np.zeros(shape.prod()), (self.positions_mm - MIN_CENTER_MM).T.astype("f", order="C")
        for radius_mm in range(MIN_RADIUS_MM, MAX_RADIUS_MM, VOTE_STEP_MM):
            indices = np.rint((offsets_mm + radius_mm * self.normals.T) / SEARCH_SPACING_MM).astype(np.int32)
            is_inside = ((indices >= 0) & (indices < shape[:, None])).all(axis=0)
            flat_indices = np.ravel_multi_index(indices[:, is_inside], shape)
            votes += np.bincount(flat_indices, self.weights[is_inside], len(votes))
        vote_map = scipy.ndimage.gaussian_filter(votes.reshape(shape), VOTE_SMOOTHING_VOXELS, mode="constant")
        is_peak = (vote_map > 0) & (vote_map == scipy.ndimage.maximum_filter(vote_map, CANDIDATE_SEPARATION_VOXELS))
        best_indices = np.argwhere(is_peak)[np.argsort(-vote_map[is_peak])[:CANDIDATE_COUNT]]
        return MIN_CENTER_MM + SEARCH_SPACING_MM * best_indices

    def refine_center(self, center_mm: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the point near `center_mm` that is closest to the normal lines, and the weight of those lines.

        Both polarities count, because the head and the acetabulum are concentric. This is Förstner's operator.
        """
        is_near = np.square(self.positions_mm - center_mm).sum(axis=1) < (MAX_RADIUS_MM + MAX_SPHERE_SHIFT_MM) ** 2
        positions_mm, normals = self.positions_mm[is_near], self.normals[is_near]
        for tolerance_mm in CONVERGENCE_SCHEDULE_MM:
            offsets_mm = positions_mm - center_mm
            distances_mm = np.linalg.norm(offsets_mm, axis=1)
            residuals_mm = offsets_mm - np.einsum("ij,ij->i", offsets_mm, normals)[:, None] * normals
            weights = (
                self.weights[is_near]
                * np.interp(distances_mm, JOINT_SHELL_MM, (0, 1, 1, 0))
                * (offsets_mm @ LEFT_NECK_DIRECTION < MAX_NECK_COSINE * distances_mm)
                * np.exp(-np.square(residuals_mm / tolerance_mm).sum(axis=1) / 2)
            )
            normal_matrix = (weights.sum() + 1) * np.eye(3) - (normals.T * weights) @ normals
            center_mm = center_mm + np.linalg.solve(normal_matrix, weights @ residuals_mm)
        return center_mm, float(weights.sum())


def locate_femoral_heads(
    scan: sitk.Image,
    sacral_center_lps_mm: np.ndarray,
    posterior_axis: np.ndarray | tuple[float, float, float] = (0, 1, 0),
    zoom: float = 1,
) -> Hips:
    """Fit a sphere to each femoral head in `scan`.

    Args:
        scan: The CT volume, in Hounsfield units.
        sacral_center_lps_mm: The centre of the superior endplate of S1, to within about 15 mm.
        posterior_axis: The patient's posterior direction.
        zoom: The factor that scales the patient to adult size.

    Returns:
        Both heads, or else the heads that were found and the reason why the other is missing.
    """
    frame = build_orthonormal_frame(np.array([0.0, 0, 1]), np.asarray(posterior_axis, float)) / zoom
    outcomes = [
        _locate_head(scan, np.asarray(sacral_center_lps_mm), frame * (lateral_sign, 1, 1), side)
        for side, lateral_sign in ((Side.RIGHT, -1), (Side.LEFT, 1))
    ]
    heads = tuple(outcome for outcome in outcomes if isinstance(outcome, FemoralHead))
    if reasons := [outcome for outcome in outcomes if isinstance(outcome, Finding)]:
        return Hips(heads, min(reasons, key=lambda reason: reason.code is not Code.HIP_PROSTHESIS))
    hips, radii_mm = Hips(heads), [head.radius_mm for head in heads if head.radius_mm]
    right_mm, left_mm = zoom * (hips.centers_lps_mm - sacral_center_lps_mm)
    is_plausible_pair = (
        HIP_DISTANCE_RANGE_MM[0] < np.linalg.norm(left_mm - right_mm) < HIP_DISTANCE_RANGE_MM[1]
        and abs(np.linalg.norm(left_mm) - np.linalg.norm(right_mm)) < MAX_ASYMMETRY_MM
        and max(radii_mm, default=0) <= MAX_RADIUS_RATIO * min(radii_mm, default=0)
    )
    return hips if is_plausible_pair else Hips(reason=Code.HIPS_ASYMMETRIC.create_finding())


def _locate_head(scan: sitk.Image, origin_lps_mm: np.ndarray, axes: np.ndarray, side: Side) -> FemoralHead | Finding:
    """Locate one head. The columns of `axes` are the lateral, posterior and superior steps of one adult millimetre."""
    out_of_view = Code.HIP_NOT_IN_VIEW.create_finding()
    highest_z_mm = origin_lps_mm[2] + axes[2, 2] * MAX_CENTER_MM[2]
    if highest_z_mm < BoundingBox.from_image(scan).min_lps_mm[2]:
        return out_of_view
    coordinates_mm = [
        np.arange(low - MAX_RADIUS_MM, high + MAX_RADIUS_MM, SEARCH_SPACING_MM)
        for low, high in zip(MIN_CENTER_MM, MAX_CENTER_MM, strict=True)
    ]
    hu = sample_oblique_grid(
        sitk.GetArrayViewFromImage(scan), get_ijk_to_lps(scan), origin_lps_mm, axes, coordinates_mm
    )
    is_metal = hu > MIN_METAL_HU
    if is_metal.any() and scipy.ndimage.minimum_filter(is_metal, MIN_PROSTHESIS_THICKNESS_VOXELS).any():
        return Code.HIP_PROSTHESIS.create_finding(side=side.value)
    edges = _EdgePoints.from_volume(hu)
    center_mm, support = max(
        map(edges.refine_center, edges.propose_centers_mm()), key=lambda candidate: candidate[1], default=(None, 0)
    )
    if center_mm is not None:
        center_lps_mm = origin_lps_mm + axes @ center_mm
        fit = _fit_sphere(scan, center_lps_mm, axes)
        if fit.in_view_fraction >= MIN_IN_VIEW_FRACTION and support >= MIN_SUPPORT * fit.in_view_fraction:
            if fit.is_distinct and np.linalg.norm(fit.center_lps_mm - center_lps_mm) < MAX_SPHERE_SHIFT_MM:
                return FemoralHead(tuple(fit.center_lps_mm.tolist()), SPHERE_ERROR_MM, fit.radius_mm)
            if support >= MIN_SUPPORT:
                return FemoralHead(tuple(center_lps_mm.tolist()), JOINT_CENTER_ERROR_MM)
    typical_center_mm = (MIN_CENTER_MM + MAX_CENTER_MM) / 2
    typical_surface_lps_mm = origin_lps_mm + (typical_center_mm + MAX_RADIUS_MM * _create_directions()) @ axes.T
    is_in_view = sample_at_points(scan, typical_surface_lps_mm, order=0, fill_value=np.nan) > MAX_PADDING_HU
    is_covered = is_in_view.mean() > MIN_COVERED_FRACTION
    return Code.HIP_NOT_SPHERICAL.create_finding(side=side.value) if is_covered else out_of_view


def _create_directions() -> np.ndarray:
    """Return evenly distributed unit vectors, on a Fibonacci lattice, towards the articular surface of a left head."""
    heights = np.linspace(-1, 1, 2 * DIRECTION_COUNT + 1)[1::2]
    horizontal = np.sqrt(1 - heights**2) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * np.arange(DIRECTION_COUNT))
    directions = np.column_stack([horizontal.real, horizontal.imag, heights])
    return directions[directions @ LEFT_NECK_DIRECTION < MAX_NECK_COSINE]


def _fit_sphere(scan: sitk.Image, center_lps_mm: np.ndarray, axes: np.ndarray) -> _SphereFit:
    """Fit a sphere near `center_lps_mm` to the edges at which the attenuation falls outwards.

    The far side of the acetabular cortex is a concentric edge of the same polarity. The radius is therefore chosen by
    a template that also expects the attenuation to rise again across the joint space.
    """
    directions = _create_directions()
    steps_lps_mm, design = directions @ axes.T, np.column_stack([directions, np.ones(len(directions))])
    joint_step_count = round(JOINT_SPACE_MM / PROFILE_STEP_MM)
    radii_mm = np.arange(MIN_RADIUS_MM, MAX_RADIUS_MM + JOINT_SPACE_MM, PROFILE_STEP_MM)

    def choose_radius() -> tuple[float, float, np.ndarray]:
        strengths, is_in_view = _sample_edge_strengths(scan, center_lps_mm, steps_lps_mm, radii_mm)
        totals = strengths.sum(axis=0) / max(is_in_view.sum(), 1)
        scores = totals[:-joint_step_count] - totals[joint_step_count:]
        return radii_mm[scores.argmax()], scores.max(), is_in_view

    for schedule_mm in FIT_SCHEDULES_MM:
        radius_mm, _, _ = choose_radius()
        for window_mm in schedule_mm:
            half_count = round((2 * window_mm + EDGE_SMOOTHING_MM) / PROFILE_STEP_MM)
            offsets_mm = PROFILE_STEP_MM * np.arange(-half_count, half_count + 1)
            strengths, _ = _sample_edge_strengths(scan, center_lps_mm, steps_lps_mm, radius_mm + offsets_mm)
            responses = np.square(strengths.clip(0)) * np.exp(-np.square(offsets_mm / window_mm) / 2)
            # The identity damps the step of a cap that is too small to constrain the centre.
            normal_matrix = (design.T * responses.sum(axis=1)) @ design + np.eye(4)
            *shift_mm, growth_mm = np.linalg.solve(normal_matrix, design.T @ responses @ offsets_mm)
            center_lps_mm, radius_mm = center_lps_mm + axes @ shift_mm, radius_mm + growth_mm
    _, surface_score, is_in_view = choose_radius()
    is_distinct = bool(MIN_RADIUS_MM < radius_mm < MAX_RADIUS_MM and surface_score >= MIN_SURFACE_SCORE)
    return _SphereFit(center_lps_mm, float(radius_mm * axes[2, 2]), is_distinct, float(is_in_view.mean()))


def _sample_edge_strengths(
    scan: sitk.Image, center_lps_mm: np.ndarray, steps_lps_mm: np.ndarray, radii_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the outward fall in attenuation, from -1 to 1 and indexed [ray, radius], and which rays are in view."""
    hu = sample_at_points(scan, center_lps_mm + radii_mm[:, None] * steps_lps_mm[:, None], 1, np.nan)
    is_in_view = np.asarray((hu > MAX_PADDING_HU).all(axis=1))
    gradients = scipy.ndimage.gaussian_filter1d(
        np.nan_to_num(hu).clip(BONE_WINDOW_HU[0]), EDGE_SMOOTHING_MM / PROFILE_STEP_MM, order=1, mode="nearest"
    )
    return np.tanh(-gradients / (PROFILE_STEP_MM * FULL_EDGE_GRADIENT_HU_MM)) * is_in_view[:, None], is_in_view
