"""Fitting of the superior endplate of S1 to its cortex in the scan, which is more precise than the sacrum mask."""

from dataclasses import replace

import numpy as np
import scipy
import SimpleITK as sitk

from spinemap.core.geometry import build_orthonormal_frame, get_ijk_to_lps
from spinemap.core.interpolation import sample_oblique_grid
from spinemap.ct.measure.endplates import CtEndplate

LATERAL_COORDINATES = np.linspace(-0.25, 0.25, 11)  # in endplate widths from the midpoint
AP_COORDINATES = np.linspace(-0.35, 0.35, 15)  # in endplate depths from the midpoint
PROFILE_SPACING_MM = 0.5
PROFILE_OFFSETS_MM = np.arange(-7, 7.1, PROFILE_SPACING_MM)
EDGE_SMOOTHING_MM = 1.0
MIN_EDGE_HU = 50  # gas in the disc must not create an edge
FULL_EDGE_GRADIENT_HU_MM = 100
WINDOW_SCHEDULE_MM = (2.5, 2, 1.5, 1.5, 1.5, 1.5, 1.5)  # for each iteration, the SD of the search window
MIN_MEAN_RESPONSE = 0.05  # a profile's summed response; without a visible endplate, nothing is fitted
MAX_CORRECTION_DEG = 15


def fit_endplate_to_cortex(endplate: CtEndplate, scan: sitk.Image) -> CtEndplate | None:
    """Move `endplate` to the nearby plane at which `scan` brightens inferiorly; None if there is none."""
    voxels, to_lps = sitk.GetArrayViewFromImage(scan), get_ijk_to_lps(scan)
    coordinates_mm = LATERAL_COORDINATES * endplate.width_mm, AP_COORDINATES * endplate.depth_mm, PROFILE_OFFSETS_MM
    lateral_mm, ap_mm = np.reshape(np.meshgrid(*coordinates_mm[:2], indexing="ij"), (2, -1))
    design = np.column_stack([np.ones_like(lateral_mm), lateral_mm, ap_mm])
    center_lps_mm, axes = endplate.points_lps_mm[[0, -1]].mean(axis=0), endplate.axes
    for window_mm in WINDOW_SCHEDULE_MM:
        hu = sample_oblique_grid(voxels, to_lps, center_lps_mm, axes, coordinates_mm).reshape(len(design), -1)
        gradients = scipy.ndimage.gaussian_filter1d(
            hu.clip(MIN_EDGE_HU), EDGE_SMOOTHING_MM / PROFILE_SPACING_MM, order=1, mode="nearest"
        )
        strengths = np.tanh((-gradients / (PROFILE_SPACING_MM * FULL_EDGE_GRADIENT_HU_MM)).clip(0))
        responses = np.square(strengths) * np.exp(-np.square(PROFILE_OFFSETS_MM / window_mm) / 2)
        weights = responses.sum(axis=1)
        if weights.mean() < MIN_MEAN_RESPONSE:
            return None
        elevation_mm, *slopes = np.linalg.lstsq(
            (design.T * weights) @ design, design.T @ responses @ PROFILE_OFFSETS_MM
        )[0]
        center_lps_mm = center_lps_mm + elevation_mm * axes[:, 2]
        axes = build_orthonormal_frame(axes @ [-slopes[0], -slopes[1], 1], axes[:, 1])
    if axes[:, 2] @ endplate.axes[:, 2] < np.cos(np.radians(MAX_CORRECTION_DEG)):
        return None
    points_lps_mm = center_lps_mm + np.outer((-0.5, 0, 0.5), endplate.depth_mm * axes[:, 1])
    return replace(endplate, points_lps_mm=points_lps_mm, axes=axes)
