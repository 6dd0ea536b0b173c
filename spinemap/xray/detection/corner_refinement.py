"""The second network stage, which refines the corners of each body on a crop of the full-resolution radiograph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from spinemap.core.levels import Level
from spinemap.models.specs import XrayNetworkSpec
from spinemap.xray import geometry
from spinemap.xray.geometry import OrientedCrop
from spinemap.xray.model import REFINER, XrayModel

# Each pass averages the predictions for these crops, given as (rotation in radians, zoom). The second pass starts from
# the corners of the first, because the detector biases a body with listhesis towards its neighbours.
REFINEMENT_PASSES = (((0.0, 1.0),), ((-0.06, 1.06), (0.06, 0.94)))
# If refinement shrinks a centroid spacing below this fraction, both predictions have converged on the same body.
MIN_CENTROID_SPACING_RATIO = 0.55


class RefinedBodies(NamedTuple):
    """The refiner's estimates for a sequence of bodies.

    Args:
        corners: The corners as [body, corner, (x, y)].
        uncertainties: The uncertainty of each corner, in body widths.
        listheses: [body, (listhesis, uncalibrated error)] in lengths of the endplate below; NaN without an estimate.
    """

    corners: np.ndarray
    uncertainties: np.ndarray
    listheses: np.ndarray


def refine_corners(
    radiograph: Image.Image, corners: np.ndarray, levels: Sequence[Level | None], model: XrayModel
) -> RefinedBodies:
    """Refine the `corners` of the bodies of `levels` on `radiograph`, and estimate the listhesis of each body.

    An uncertainty combines the error that the refiner of `model` predicts with the variance across crops.
    """
    spec, facing = model.specs[REFINER], geometry.compute_facing_sign(corners)
    initial_corners, predictions = corners, []
    for augmentations in REFINEMENT_PASSES:
        shape = len(corners), len(augmentations), 4
        crops = [
            _build_body_crop(body_corners, facing, rotation_rad, zoom, spec)
            for body_corners in corners
            for rotation_rad, zoom in augmentations
        ]
        outputs, *listhesis_outputs = model.refiner(
            np.stack([crop.sample_image(radiograph) for crop in crops])[:, None]
        )
        image_points = [crop.to_image_coordinates(points[:, :2]) for crop, points in zip(crops, outputs, strict=True)]
        predictions.append(np.reshape(image_points, (*shape, 2)))
        means = zip(predictions[-1].mean(axis=1), levels, strict=True)
        corners = np.array(
            [geometry.extrapolate_missing_corners(body_corners, level, facing) for body_corners, level in means]
        )

    predicted_errors = (outputs[..., 2].reshape(shape).mean(axis=1) - spec.output_stride / 2) / spec.body_width_px
    variances = np.concatenate(predictions, axis=1).var(axis=1, ddof=1).sum(axis=-1)
    uncertainties = np.hypot(predicted_errors, np.sqrt(variances) / geometry.compute_body_width(corners)[:, None])
    listheses = np.full((len(corners), 2), np.nan)
    if model.has_listhesis_output:
        listheses = _average_listheses(listhesis_outputs[0].reshape(len(corners), -1, 2))
    for index in _find_drifted_bodies(initial_corners.mean(axis=1), corners.mean(axis=1)):
        displacements_px = np.linalg.norm(corners[index] - initial_corners[index], axis=1)
        uncertainties[index] = np.hypot(
            uncertainties[index], displacements_px / geometry.compute_body_width(initial_corners[index])
        )
        corners[index] = geometry.extrapolate_missing_corners(initial_corners[index], levels[index], facing)
        listheses[index] = np.nan
    return RefinedBodies(corners, uncertainties, listheses)


def _average_listheses(predictions: np.ndarray) -> np.ndarray:
    """Return [body, (fraction, error)] from the refiner's `predictions`, which are [body, crop, (fraction, error)]."""
    fractions, errors = predictions.transpose(2, 0, 1)
    return np.column_stack([fractions.mean(axis=1), np.hypot(errors.mean(axis=1), fractions.std(axis=1))])


def _find_drifted_bodies(before_px: np.ndarray, after_px: np.ndarray) -> set[int]:
    """Return the indices of the centroids that refinement moved onto an adjacent body.

    The refiner may localize a more conspicuous neighbour instead of a low-contrast body.
    """
    spacings_before, spacings_after = (
        np.linalg.norm(np.diff(centroids, axis=0), axis=1) for centroids in (before_px, after_px)
    )
    displacements_px = np.linalg.norm(after_px - before_px, axis=1)
    upper_indices = np.flatnonzero(spacings_after < MIN_CENTROID_SPACING_RATIO * spacings_before)
    return {
        int(upper_index + displacements_px[upper_index : upper_index + 2].argmax()) for upper_index in upper_indices
    }


def _build_body_crop(
    body_corners: np.ndarray, facing: int, rotation_rad: float, zoom: float, spec: XrayNetworkSpec
) -> OrientedCrop:
    """Return the refiner's input crop around `body_corners`, rotated by `rotation_rad` and enlarged by `zoom`."""
    anterior_px = (
        geometry.build_rotation_matrix(rotation_rad)
        @ geometry.compute_anterior_vector(body_corners)
        * zoom
        / spec.body_width_px
    )
    return OrientedCrop.from_anterior_vector(
        body_corners.mean(axis=0), anterior_px, facing, (spec.crop_size_px, spec.crop_size_px)
    )
