"""Construction of an `XrayVertebra` from an array of four corners, and conversion of a body to another level."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spinemap.core.levels import Level
from spinemap.xray import geometry
from spinemap.xray.geometry import ViewClass
from spinemap.xray.model import XrayCalibration, XrayModel
from spinemap.xray.result import XrayResult, XrayVertebra
from spinemap.xray.views import FRONTAL


def get_view_class(result: XrayResult) -> ViewClass:
    """Return the view and the facing direction of `result`."""
    if result.view is FRONTAL:
        return ViewClass.FRONTAL
    return ViewClass.FACING_RIGHT if result.facing == "right" else ViewClass.FACING_LEFT


def stack_corners(bodies: Sequence[XrayVertebra], view_class: ViewClass) -> np.ndarray:
    """Return the corners of `bodies` as [body, corner, (x, y)], with those that C2 and S1 lack extrapolated."""
    corner_names = view_class.view.corner_names
    return np.array(
        [
            geometry.extrapolate_missing_corners(
                np.array([body.corners_px.get(name, (np.nan, np.nan)) for name in corner_names]),
                body.level,
                view_class.facing_sign,
            )
            for body in bodies
        ]
    )


def build_vertebra(
    level: Level,
    corners: np.ndarray,
    uncertainties: np.ndarray,
    confidence: float,
    view_class: ViewClass,
    model: XrayModel,
) -> XrayVertebra:
    """Return the body of `level` from its four `corners`, and their `uncertainties` in body widths from `model`."""
    view = view_class.view
    corner_indices = {name: view.corner_names.index(name) for name in view.get_corner_names(level)}
    error_scale = XrayCalibration.from_description(model.config, view is FRONTAL).corner_error_scale
    errors_px = error_scale * uncertainties * geometry.compute_body_width(corners)
    is_hidden = uncertainties > model.thresholds.max_corner_uncertainty
    return XrayVertebra(
        level,
        geometry.compute_body_centroid(corners, level, model.config["axis_centre"]),
        {name: corners[corner_index] for name, corner_index in corner_indices.items()},
        confidence,
        corner_errors_px={name: float(errors_px[corner_index]) for name, corner_index in corner_indices.items()},
        hidden_corners=frozenset(name for name, corner_index in corner_indices.items() if is_hidden[corner_index]),
    )


def convert_body_to_level(body: XrayVertebra, level: Level, result: XrayResult) -> XrayVertebra:
    """Return `body` of `result` with the corners of `level`. Added corners are extrapolated, and marked as hidden."""
    view, original_corners = result.view, body.corners_px
    if not original_corners or tuple(original_corners) == view.get_corner_names(level):
        return replace(body, level=level, region_px=None)
    view_class = get_view_class(result)
    all_corners = geometry.extrapolate_missing_corners(
        stack_corners([body], view_class)[0], level, view_class.facing_sign
    )
    corners = {name: all_corners[view.corner_names.index(name)] for name in view.get_corner_names(level)}
    errors = {name: error for name, error in body.corner_errors_px.items() if name in corners}
    hidden = frozenset(name for name in corners if name in body.hidden_corners or name not in original_corners)
    c2_centroid_offset = XrayModel(result.model_directory).config["axis_centre"] if level is Level.C2 else ()
    centroid = geometry.compute_body_centroid(all_corners, level, c2_centroid_offset)
    return XrayVertebra(level, centroid, corners, body.confidence, None, errors, hidden)
