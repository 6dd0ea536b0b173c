"""Radiograph results that are constructed from stacked rectangular bodies."""

import numpy as np

from spinemap.core.levels import STANDARD_LEVELS
from spinemap.xray.geometry import build_rotation_matrix
from spinemap.xray.measure import update_measurements
from spinemap.xray.result import XrayOptions, XrayResult, XrayVertebra
from spinemap.xray.views import LATERAL

BODY_CORNERS = np.array([[20, -15], [-20, -15], [-20, 15], [20, 15]])
FULL_SPINE = STANDARD_LEVELS[1:]
STANDING_TILTS_DEG = np.interp(range(24), [0, 5, 9, 17, 18, 23], [5, 25, 15, -20, -20, 40])
LUMBAR = FULL_SPINE[-6:]
S_CURVE_TILTS_DEG = 20 * np.sin(np.linspace(0, 2 * np.pi, 17) + np.pi / 2) * np.linspace(1, 0.6, 17)


def build_spine_result(tilts_deg, levels, view=LATERAL, heights=None, **options):
    """Return a measured result of stacked bodies, 40 pixels wide. A positive tilt lowers the image's right side."""
    bodies, center = [], np.array([200.0, 50])
    for index, (level, tilt) in enumerate(zip(levels, tilts_deg, strict=True)):
        rotation_matrix = build_rotation_matrix(np.radians(tilt))
        box = BODY_CORNERS * (1 if view is LATERAL else -1, 1)
        if heights is not None:
            box = box * (1, 0) + np.outer(np.sign(box[:, 1]) * heights[index][[0, 1, 1, 0]] / 2, (0, 1))
        center = center + rotation_matrix @ (0, 20)
        corners = dict(zip(view.corner_names, center + box @ rotation_matrix.T, strict=True))
        visible_corners = {name: corners[name] for name in view.get_corner_names(level)}
        bodies.append(
            XrayVertebra(level, center, visible_corners, 0.5, corner_errors_px=dict.fromkeys(visible_corners, 0.3))
        )
        center = center + rotation_matrix @ (0, 20)
    facing = "right" if view is LATERAL else None
    result = XrayResult(
        vertebrae=tuple(bodies), view=view, facing=facing, size_px=(900, 1200), options=XrayOptions(**options)
    )
    return update_measurements(result)
