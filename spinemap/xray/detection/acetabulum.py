"""A circular Hough transform that locates the acetabular roof, the bright arc that is concentric with a femoral head.

The hip locator is trained on few pelves. It finds the region of the hips, and this transform then finds the centre.
"""

from dataclasses import replace

import numpy as np
from PIL import Image

from spinemap.xray.geometry import OrientedCrop

# The lengths are in pixels of a crop in which a lumbar body is `BODY_WIDTH_PX` wide.
BODY_WIDTH_PX = 30
ROOF_RADII_PX = range(17, 27)
SEARCH_RADIUS_PX = 38
RIDGE_SIGMA_PX = 1.4
CONTRAST_SIGMA_PX = 8
ROOF_ANGLES_RAD = np.radians(np.linspace(-85, 85, 61))  # from the superior direction
# A score is the mean ridge strength along an arc, from -1 to 1, less this penalty times the squared distance from the
# initial centre in body widths. Both values were chosen on 17 training radiographs, whose roofs score 0.4 to 0.6.
DISTANCE_PENALTY = 0.14
MIN_ROOF_SCORE = 0.36


def locate_acetabular_center(radiograph: Image.Image, initial_crop: OrientedCrop) -> np.ndarray | None:
    """Return the centre of the most probable acetabular roof in pixels of `radiograph`, or None if none is distinct.

    Args:
        radiograph: The lateral radiograph, with square pixels.
        initial_crop: An upright crop at the scale of `BODY_WIDTH_PX`, centred on the estimated hip axis.
    """
    margin_px, window_px = max(ROOF_RADII_PX), 2 * SEARCH_RADIUS_PX + 1
    crop = replace(initial_crop, size_px=(window_px + 2 * margin_px,) * 2)
    hessian = _compute_normalized_hessian(crop.sample_image(radiograph))
    votes = np.zeros((len(ROOF_RADII_PX), window_px, window_px), np.float32)
    for normal in np.column_stack([np.sin(ROOF_ANGLES_RAD), -np.cos(ROOF_ANGLES_RAD)]):
        ridge_strengths = -np.tensordot(np.outer(normal, normal).astype(np.float32), hessian)
        for radius_votes, radius_px in zip(votes, ROOF_RADII_PX, strict=True):
            x, y = margin_px + np.round(radius_px * normal).astype(int)
            radius_votes += ridge_strengths[y : y + window_px, x : x + window_px]
    offsets_px = np.indices((window_px, window_px))[::-1] - SEARCH_RADIUS_PX
    penalties = DISTANCE_PENALTY * np.square(offsets_px / BODY_WIDTH_PX).sum(axis=0)
    scores = votes.max(axis=0) / len(ROOF_ANGLES_RAD) - penalties
    y, x = np.unravel_index(scores.argmax(), scores.shape)
    return crop.center_px + crop.axes @ offsets_px[:, y, x] if scores[y, x] >= MIN_ROOF_SCORE else None


def _compute_normalized_hessian(pixels: np.ndarray) -> np.ndarray:
    """Return the Hessian of the square `pixels` as [x or y, x or y, row, column], divided by its local magnitude.

    A faint roof then votes as strongly as a bright wire, and the local mean is geometric so that a wire does not mask
    it. The edge of the radiograph, beyond which `pixels` is 0, does not vote.
    """
    gradients = np.gradient(_smooth_pixels(pixels, RIDGE_SIGMA_PX), axis=(1, 0))
    hessian = np.array([np.gradient(gradient, axis=(1, 0)) for gradient in gradients])
    magnitudes = np.linalg.norm(hessian, axis=(0, 1)) + 1e-6
    is_interior = _smooth_pixels(pixels <= 0, 2 * RIDGE_SIGMA_PX) < 0.05
    log_sums, weights = (
        _smooth_pixels(values, CONTRAST_SIGMA_PX) for values in (np.log(magnitudes) * is_interior, is_interior)
    )
    return hessian * is_interior / (magnitudes + np.exp(log_sums / (weights + 1e-6)))


def _smooth_pixels(pixels: np.ndarray, sigma_px: float) -> np.ndarray:
    """Return the square `pixels` after a Gaussian filter. Importing SciPy for it would slow a run by a tenth."""
    indices = np.arange(len(pixels), dtype=np.float32)
    weights = np.exp(-0.5 * np.square((indices[:, None] - indices) / sigma_px).clip(max=50))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ pixels @ weights.T
