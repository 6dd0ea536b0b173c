"""Pseudo-labeling of unlabelled radiographs with the model of the previous training round."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spinemap.core.levels import Level, get_standard_level
from spinemap.core.result import CONFIDENCE_THRESHOLD
from spinemap.spine.consistency import check_centroid_spacing
from spinemap.training.xray.example import LabelSource, XrayExample
from spinemap.training.xray.specs import DETECTOR_LEVELS
from spinemap.xray import geometry
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.detection.search import MultiscaleSearch
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.spine import build_detected_spine
from spinemap.xray.model import XrayModel

# Model-labelled annotations from a visual inspection, by radiograph name: the facing direction, the body centroids,
# the last level if it is countable, and corners that the refiner misplaces at a listhesis, as fractions of the image
# size. A null entry excludes an image, such as a chest radiograph, that shows the spine but is not a spine radiograph.
VERIFIED_RADIOGRAPHS_PATH = Path(__file__).with_name("checked_films.json")
# The femoral head centres, in pixels, on the training radiographs that show them. They are model-labelled too.
HIP_CENTERS_PATH = Path(__file__).with_name("hip_centres.json")
TYPICAL_BODY_HALF_SIZE_SPACINGS = np.array([0.52, 0.39])  # half-width and half-height, in centroid spacings
MATCH_TOLERANCE_BODY_SIZES = 0.35
MIN_BODY_COUNT = 3
MIN_VIEW_PROBABILITY = 0.8
_CORNER_SIGNS = np.array([(1, -1), (-1, -1), (-1, 1), (1, 1)])


@cache
def load_verified_radiographs() -> dict[str, Any]:
    """Return the annotations in `VERIFIED_RADIOGRAPHS_PATH`, by radiograph name."""
    return json.loads(VERIFIED_RADIOGRAPHS_PATH.read_bytes())


@cache
def load_hip_centers() -> dict[str, list[list[int]]]:
    """Return the points in `HIP_CENTERS_PATH`, by radiograph name."""
    return json.loads(HIP_CENTERS_PATH.read_bytes())


def build_verified_example(name: str, grayscale: Image.Image) -> XrayExample | None:
    """Return an example with a typical body at each verified centroid of the radiograph `name`, or None if excluded."""
    if not (annotation := load_verified_radiographs().get(name)):
        return None
    centroids = np.array(annotation["centres"], float)
    view_class = {"left": ViewClass.FACING_LEFT, "right": ViewClass.FACING_RIGHT}[annotation["facing"]]
    inferior = np.gradient(centroids, axis=0)
    axes = np.stack([-view_class.facing_sign * geometry.rotate_90_degrees(inferior), inferior], axis=1)
    corners = centroids[:, None] + (_CORNER_SIGNS * TYPICAL_BODY_HALF_SIZE_SPACINGS) @ axes
    levels: tuple[Level | None, ...] = (None,) * len(centroids)
    if annotation["last"]:
        levels = DETECTOR_LEVELS[: DETECTOR_LEVELS.index(Level[annotation["last"]]) + 1][-len(centroids) :]
    return XrayExample(
        name, grayscale, view_class, LabelSource.PSEUDO_LABELS, corners, levels, np.zeros((len(centroids), 4), bool)
    ).downsample_and_quantize()


def predict_example_corners(example: XrayExample, model: XrayModel) -> XrayExample:
    """Return a copy of the verified `example` with the corners that `model` predicts for its bodies."""
    image, corners = example.to_float_image(), example.corners.copy()
    is_detected = np.zeros(len(corners), bool)
    if detections := MultiscaleSearch(image, model).detect_in_crop(corners):
        distances = np.linalg.norm(corners.mean(axis=1)[:, None] - detections.centroids, axis=2)
        is_detected = distances.min(axis=1) < MATCH_TOLERANCE_BODY_SIZES * geometry.compute_body_size(corners)
        corners[is_detected] = geometry.reorder_corners(detections.corners, example.view_class.facing_sign)[
            distances.argmin(axis=1)[is_detected]
        ]
    corners, uncertainties, _ = refine_corners(image, corners, example.levels, model)
    is_displaced = np.linalg.norm(
        (corners - example.corners).mean(axis=1), axis=1
    ) > MATCH_TOLERANCE_BODY_SIZES * geometry.compute_body_size(example.corners)
    corners[is_displaced] = example.corners[is_displaced]
    for point in np.reshape(load_verified_radiographs().get(example.name, {}).get("corners", []), (-1, 2)) * image.size:
        distances = np.linalg.norm(corners - point, axis=2)
        corners[np.unravel_index(distances.argmin(), distances.shape)] = point
    return replace(
        example,
        corners=corners,
        exact_corner_mask=_find_confident_corners(example.levels, uncertainties, model) & ~is_displaced[:, None],
    )


def generate_xray_pseudo_labels(name: str, grayscale: Image.Image, model: XrayModel) -> XrayExample | None:
    """Return an example with the bodies that `model` confidently detects in `grayscale`, or None if a check fails."""
    spine = build_detected_spine(grayscale, MultiscaleSearch(grayscale, model).find_best_sequence(), model)
    if spine is None or spine.detections.mean_view_probabilities[spine.view_class] < MIN_VIEW_PROBABILITY:
        return None
    scores = spine.detections.scores[spine.body_indices]
    confident_indices = np.flatnonzero(scores >= model.thresholds.confident_body_score)
    if len(confident_indices) < MIN_BODY_COUNT:
        return None
    confident_range = slice(confident_indices[0], confident_indices[-1] + 1)
    corners, predicted_levels = spine.corners[confident_range], spine.levels[confident_range]
    if any(check_centroid_spacing(corners.mean(axis=1), predicted_levels)):
        return None
    exact_corner_mask = _find_confident_corners(predicted_levels, spine.corner_uncertainties[confident_range], model)
    is_confident = spine.labeling.posteriors.min() >= CONFIDENCE_THRESHOLD and all(
        get_standard_level(level) is level for level in predicted_levels
    )
    levels = predicted_levels if is_confident else (None,) * len(predicted_levels)
    return XrayExample(
        name, grayscale, spine.view_class, LabelSource.PSEUDO_LABELS, corners, levels, exact_corner_mask
    ).downsample_and_quantize()


def _find_confident_corners(
    levels: tuple[Level | None, ...], uncertainties: np.ndarray, model: XrayModel
) -> np.ndarray:
    return np.array([geometry.get_anatomical_corner_mask(level) for level in levels]) & (
        uncertainties < model.thresholds.max_corner_uncertainty
    )
