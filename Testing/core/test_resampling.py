"""The optimized resampling and neighbour search, compared with ITK, NumPy and SciPy."""

from itertools import permutations

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage, special
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from spinemap.core.geometry import BoundingBox, IsotropicGrid, bin_points, gather_neighbor_values
from spinemap.core.interpolation import sample_at_points
from spinemap.ct.model import AIR_HU, SEGMENTER, CtModel
from spinemap.ct.preview.sampling import render_windowed_surface, sample_surface_nearest
from spinemap.ct.segmentation.inference import VolumePrediction
from spinemap.ct.segmentation.preprocessing import SMOOTHING_SIGMA_MM, preprocess_scan
from spinemap.ct.soft_masks import dilate_labels

TOLERANCE_HU = 2  # sample positions are rounded to 0.001 voxels, and adjacent voxels differ by up to 2,400 HU
AXIS_ALIGNED_DIRECTIONS = [np.eye(3)[list(order)] * (1, -1, 1) for order in permutations(range(3))]
OBLIQUE_DIRECTIONS = [
    Rotation.from_euler(axes, degrees, degrees=True).as_matrix() for axes, degrees in (("z", 2), ("xy", (9, 30)))
]


def create_noise_scan(direction, spacing_mm):
    image = sitk.GetImageFromArray(np.random.default_rng(0).uniform(-900, 1500, (24, 48, 60)).astype(np.float32))
    image.SetSpacing(spacing_mm)
    image.SetOrigin((-31.3, 12.7, 204.1))
    image.SetDirection(direction.ravel().tolist())
    return image


@pytest.mark.parametrize("direction", AXIS_ALIGNED_DIRECTIONS + OBLIQUE_DIRECTIONS)
@pytest.mark.parametrize(
    ("spacing_mm", "grid_mm", "factors"),
    [((0.6, 0.9, 2.5), 1, (1, 1, 1)), ((0.8, 1.3, 2), 4, (5, 3, 2)), ((0.3, 0.5, 1), 1, (3, 2, 1))],
)
def test_preprocessing_matches_itk_binning_smoothing_and_resampling(direction, spacing_mm, grid_mm, factors):
    scan = create_noise_scan(direction, spacing_mm)
    grid = IsotropicGrid.from_bounding_box(BoundingBox.from_image(scan).add_margin(5), grid_mm)
    means = sitk.BinShrink(scan, factors)
    variances = [SMOOTHING_SIGMA_MM**2 * (side < 1.25) for side in means.GetSpacing()]
    smooth = sitk.DiscreteGaussian(means, variances, maximumKernelWidth=5, maximumError=0.05)
    actual, expected = preprocess_scan(scan, grid), grid.resample_image(smooth, sitk.sitkLinear, AIR_HU)
    is_boundary = (actual == AIR_HU) != (expected == AIR_HU)
    assert is_boundary.mean() < 0.001
    np.testing.assert_allclose(actual[~is_boundary], expected[~is_boundary], atol=TOLERANCE_HU)


@pytest.mark.parametrize("orientation", ["RAS", "PIR", "SLA"])
def test_preprocessing_is_bitwise_independent_of_axis_order(orientation):
    scan = create_noise_scan(np.eye(3), (0.7, 0.45, 2.5))[1:, 1:, :]
    reoriented = sitk.DICOMOrient(scan, orientation)
    reoriented.SetSpacing(np.float32(reoriented.GetSpacing()).tolist())
    reoriented.SetOrigin(np.float32(reoriented.GetOrigin()).tolist())
    grid = IsotropicGrid.from_bounding_box(BoundingBox.from_image(scan).add_margin(-3), 1)
    np.testing.assert_array_equal(preprocess_scan(reoriented, grid), preprocess_scan(scan, grid))


def test_grid_outside_scan_is_air():
    grid = IsotropicGrid(np.array([500.0, 500, 500]), 1, (20, 20, 20))
    assert (preprocess_scan(create_noise_scan(np.eye(3), (1, 1, 1)), grid) == AIR_HU).all()


def test_grid_neighbour_search_matches_kd_tree():
    points = np.random.default_rng(0).normal(-20, 9, (3000, 3))
    bins, first_indices, counts = bin_points(points, 3)
    for actual, expected in zip(
        (bins, first_indices, counts), np.unique(np.rint(points / 3), True, False, True, axis=0), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    _, neighbour_counts = gather_neighbor_values(bins, counts, 2.25)
    assert neighbour_counts.sum(axis=1).tolist() == [
        counts[indices].sum() for indices in KDTree(bins).query_ball_point(bins, 2.25)
    ]


def test_label_dilation_fills_only_background():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 20, (9, 10, 11), np.uint8) * (rng.random((9, 10, 11)) < 0.05)
    np.testing.assert_array_equal(dilate_labels(labels), np.where(labels, labels, ndimage.maximum_filter(labels, 3)))


def test_spine_probabilities_are_depth_to_space_of_channels():
    spec = CtModel().specs[SEGMENTER]
    maps = np.random.default_rng(0).normal(0, 20, (spec.channel_count, 3, 4, 5)).astype(np.float32)
    prediction = VolumePrediction(spec, IsotropicGrid(np.zeros(3), 1, (6, 8, 10)), maps, maps)
    logits = prediction.get_channels("spine").reshape(2, 2, 2, 3, 4, 5).transpose(3, 0, 4, 1, 5, 2).reshape(6, 8, 10)
    np.testing.assert_allclose(prediction.compute_spine_probabilities(), special.expit(logits), atol=1e-6)


def test_preview_reformat_samples_scan_at_pixel_positions():
    scan = sitk.SmoothingRecursiveGaussian(create_noise_scan(OBLIQUE_DIRECTIONS[1], (1, 1, 2)), 3)
    middle = scan.TransformContinuousIndexToPhysicalPoint((30, 24, 12))
    steps_mm = np.arange(-50, 50) / 4.1
    line, offsets = middle + np.outer(steps_mm, (0, 0, 1)), np.outer(steps_mm, (1, 0, 0))
    hu = sample_at_points(scan, line[:, None] + offsets, order=1, fill_value=0)
    intensities = render_windowed_surface(scan, line, offsets, (200, 400))[..., 0]
    assert np.abs(intensities - np.interp(hu, (200, 400), (0, 255))).mean() < 1 < hu.std() / 10
    wide_offsets = 5 * offsets  # extends beyond the scan
    expected = sample_at_points(scan, line[:, None] + wide_offsets, order=0, fill_value=-7)
    assert (
        np.mean(sample_surface_nearest(scan, line, wide_offsets, fill_value=-7) == expected)
        > 0.999
        > np.mean(expected != -7)
    )
