"""Calibration of an X-ray model's thresholds and confidence for its trained weights, and export of the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95
from spinemap.core.serialization import to_stored
from spinemap.core.types import Modality
from spinemap.training.export import stage_model_export
from spinemap.training.trainable import TrainableNetwork
from spinemap.training.xray.example import LabelSource, XrayExample
from spinemap.training.xray.targets import compute_listhesis_targets
from spinemap.xray import geometry
from spinemap.xray.detection.candidates import BodyDetections
from spinemap.xray.detection.corner_refinement import refine_corners
from spinemap.xray.detection.search import MultiscaleSearch
from spinemap.xray.geometry import ViewClass
from spinemap.xray.labeling.assignment import label_bodies
from spinemap.xray.labeling.spine import select_visible_bodies
from spinemap.xray.model import XrayCalibration, XrayModel, XrayThresholds
from spinemap.xray.views import INFERIOR_CORNERS

MAX_THRESHOLD_EXAMPLE_COUNT = 12  # examples used for the median body score and corner uncertainty
# These lower bounds prevent an untrained network from getting thresholds that noise exceeds.
MIN_BODY_SCORE = 0.05
MIN_CORNER_UNCERTAINTY = 0.005
EFFECTIVE_SAMPLE_SIZE_GRID = (0.5, 0.75, 1, 1.5, 2, 3)  # candidates of the grid search
CROP_BODY_COUNT = 7  # typical of a radiograph of one spinal region
MIN_CALIBRATION_BODY_COUNT = 50
MIN_BIAS_EXAMPLE_COUNT = 30  # with fewer, the standard error of the mean is as large as a typical bias
MATCH_TOLERANCE_BODY_SIZES = 0.4


def write_calibrated_model(
    networks: Mapping[str, TrainableNetwork],
    examples: Sequence[XrayExample],
    output_directory: Path,
    metadata: Mapping[str, object],
    calibration_examples: Sequence[XrayExample] = (),
) -> None:
    """Export `networks` as a model with fitted thresholds and calibration.

    Args:
        networks: The trained networks, by name.
        examples: The examples on which the thresholds and the bias at C2 are fitted.
        output_directory: The model directory to write.
        metadata: The remaining entries of model.json.
        calibration_examples: Held-out examples on which the calibration is fitted. If there are none, any calibration
            in `metadata` is used.
    """
    config = {"thresholds": to_stored(compute_thresholds(MIN_BODY_SCORE, MIN_CORNER_UNCERTAINTY)), **metadata}
    with stage_model_export(Modality.XRAY, networks, output_directory, config) as write_config:
        threshold_examples = examples[:: -(-len(examples) // MAX_THRESHOLD_EXAMPLE_COUNT)]
        config["thresholds"] = to_stored(
            compute_thresholds(*compute_median_responses(threshold_examples, XrayModel(write_config())))
        )
        config["c2_tilt_bias_deg"] = compute_c2_tilt_bias_deg(examples, XrayModel(write_config()))
        if calibration_examples:
            frontal_examples = [example for example in calibration_examples if example.view_class is ViewClass.FRONTAL]
            examples_by_view = {
                "frontal": frontal_examples,
                "lateral": [example for example in calibration_examples if example.view_class is not ViewClass.FRONTAL],
            }
            model = XrayModel(write_config())
            config["calibration"] = {
                view: to_stored(fit_calibration(view_examples, model))
                for view, view_examples in examples_by_view.items()
            }


def compute_thresholds(body_score: float, corner_uncertainty: float) -> XrayThresholds:
    """Compute each threshold as a fixed multiple of the typical `body_score` or `corner_uncertainty` of a true body."""
    return XrayThresholds(
        min_peak_score=round(0.12 * body_score, 3),
        visible_body_score=round(0.4 * body_score, 3),
        confident_body_score=round(0.56 * body_score, 3),
        min_spine_score=round(1.25 * body_score, 3),
        confident_spine_score=round(2.5 * body_score, 3),
        max_corner_uncertainty=round(2.4 * corner_uncertainty, 3),
    )


def compute_median_responses(examples: Sequence[XrayExample], model: XrayModel) -> tuple[float, float]:
    """Return the median body score and corner uncertainty of `model` over the labelled bodies of `examples`."""
    scores, uncertainties = [], []
    for example in examples:
        image = example.to_float_image()
        if detections := MultiscaleSearch(image, model).detect_in_crop(example.corners):
            scores += [
                detections.scores[detection_index] for detection_index, _ in _match_detections(detections, example)
            ]
        uncertainties += list(
            refine_corners(image, example.corners, example.levels, model).uncertainties[example.exact_corner_mask]
        )
    return max(float(np.median(scores or [0])), MIN_BODY_SCORE), max(
        float(np.median(uncertainties or [0])), MIN_CORNER_UNCERTAINTY
    )


def compute_c2_tilt_bias_deg(examples: Sequence[XrayExample], model: XrayModel) -> float:
    """Return the mean signed error of `model` in the slope of C2, over the manually labelled lateral `examples`.

    The refiner is not told the level, and the inferior endplate of C2 differs from all others.
    """
    errors_deg = []
    for example in examples:
        is_manual_lateral = example.source is LabelSource.MANUAL_CORNERS and example.view_class is not ViewClass.FRONTAL
        if is_manual_lateral and example.levels[0] is Level.C2 and example.exact_corner_mask[0, INFERIOR_CORNERS].all():
            refined = refine_corners(example.to_float_image(), example.corners[:1], [Level.C2], model)
            predicted, reference = (
                complex(*geometry.compute_anterior_vector(corners[0])) for corners in (refined.corners, example.corners)
            )
            errors_deg.append(example.view_class.facing_sign * np.angle(predicted / reference, deg=True))
    return round(float(np.mean(errors_deg)), 2) if len(errors_deg) >= MIN_BIAS_EXAMPLE_COUNT else 0


def fit_calibration(examples: Sequence[XrayExample], model: XrayModel) -> XrayCalibration:
    """Fit the calibration under which the level, tilt and listhesis uncertainties of `model` match its errors."""
    labeled_detections, scaled_errors, scaled_listhesis_errors = [], [], []
    for example in examples:
        for crop in _iter_example_and_crops(example):
            image = crop.to_float_image()
            detections = select_visible_bodies(
                MultiscaleSearch(image, model).find_best_sequence(), image, model.thresholds
            )
            if detections and (matches := _match_detections(detections, crop)):
                reference_levels = {index: crop.levels[reference_index] for index, reference_index in matches}
                labeled_detections.append((detections, reference_levels))
                if crop is example:
                    scaled_errors += _compute_scaled_tilt_errors(detections, example, model)
                    scaled_listhesis_errors += _compute_scaled_listhesis_errors(example, model)
    if sum(len(levels) for _, levels in labeled_detections) < MIN_CALIBRATION_BODY_COUNT or not scaled_errors:
        return XrayCalibration()
    effective_sample_size = max(
        EFFECTIVE_SAMPLE_SIZE_GRID,
        key=lambda candidate: sum(_compute_log_likelihood(*pair, candidate) for pair in labeled_detections),
    )
    calibration = XrayCalibration(effective_sample_size, _compute_error_scale(scaled_errors))
    if len(scaled_listhesis_errors) < MIN_CALIBRATION_BODY_COUNT:
        return calibration
    return replace(calibration, listhesis_error_scale=_compute_error_scale(scaled_listhesis_errors))


def _compute_error_scale(scaled_errors: Sequence[float]) -> float:
    """Return the standard error for which 95% of `scaled_errors` lie within the 95% interval."""
    return round(float(np.quantile(scaled_errors, 0.95)) / Z_95, 2)


def _compute_scaled_listhesis_errors(example: XrayExample, model: XrayModel) -> list[float]:
    """Return the absolute error of the listhesis at each disc of `example`, divided by its predicted error."""
    if example.view_class is ViewClass.FRONTAL or not model.has_listhesis_output:
        return []
    fractions, errors = (
        refine_corners(example.to_float_image(), example.corners, example.levels, model).listheses[:-1].T
    )
    corner_pairs = np.concatenate([example.corners[:-1], example.corners[1:]], axis=1)
    expected = compute_listhesis_targets(torch.tensor(corner_pairs))
    return list((np.abs(fractions - expected.numpy()) / errors)[np.isfinite(errors)])


def _match_detections(detections: BodyDetections, example: XrayExample) -> list[tuple[int, int]]:
    """Return (detection index, reference index) for each detection that lies on a labelled body of `example`."""
    distances = np.linalg.norm(
        detections.centroids[:, None] - example.corners.mean(axis=1), axis=2
    ) / geometry.compute_body_size(example.corners)
    return [
        (detection_index, int(body_distances.argmin()))
        for detection_index, body_distances in enumerate(distances)
        if body_distances.min() < MATCH_TOLERANCE_BODY_SIZES
    ]


def _iter_example_and_crops(example: XrayExample) -> Iterator[XrayExample]:
    """Yield `example` and, if it shows a long spine, crops of its top, middle and bottom."""
    yield example
    surplus_count = len(example.levels) - CROP_BODY_COUNT
    for first_index in (0, surplus_count // 2, surplus_count) if surplus_count > CROP_BODY_COUNT else ():
        y_coordinates = example.corners[first_index : first_index + CROP_BODY_COUNT, :, 1]
        top = int(y_coordinates.min()) if first_index else 0
        bottom = int(y_coordinates.max()) if first_index < surplus_count else example.grayscale.height
        yield replace(
            example,
            grayscale=example.grayscale.crop((0, top, example.grayscale.width, bottom)),
            corners=example.corners - (0, top),
        )


def _compute_log_likelihood(
    detections: BodyDetections, reference_levels: Mapping[int, Level | None], effective_sample_size: float
) -> float:
    """Return the mean log-likelihood, over the bodies, of each level label being correct or incorrect."""
    labeling = label_bodies(detections, effective_sample_size, {})
    posteriors = labeling.posteriors.clip(0.01, 0.99)
    return float(
        np.mean(
            [
                np.log(
                    posteriors[index] if labeling.levels[index] is reference_levels[index] else 1 - posteriors[index]
                )
                for index in reference_levels
            ]
        )
    )


def _compute_scaled_tilt_errors(detections: BodyDetections, example: XrayExample, model: XrayModel) -> list[float]:
    """Return the vertical error between the two ends of each endplate, divided by their combined uncertainty."""
    detection_indices, reference_indices = map(list, zip(*_match_detections(detections, example), strict=True))
    initial_corners = geometry.reorder_corners(detections.corners[detection_indices], example.view_class.facing_sign)
    corners, uncertainties, _ = refine_corners(
        example.to_float_image(), initial_corners, [example.levels[index] for index in reference_indices], model
    )
    anterior = geometry.compute_anterior_vector(example.corners[reference_indices])
    vertical_errors = (
        np.vecdot(corners - example.corners[reference_indices], geometry.rotate_90_degrees(anterior)[:, None])
        / np.vecdot(anterior, anterior)[:, None]
    )
    scaled_errors = np.abs(vertical_errors[:, ::2] - vertical_errors[:, 1::2]) / np.hypot(
        uncertainties[:, ::2], uncertainties[:, 1::2]
    )
    return list(scaled_errors[example.exact_corner_mask[reference_indices, ::2]])
