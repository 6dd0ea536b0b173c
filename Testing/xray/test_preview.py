from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from support.stacked_spines import FULL_SPINE, LUMBAR, S_CURVE_TILTS_DEG, STANDING_TILTS_DEG, build_spine_result

from spinemap import Level
from spinemap.io.preview_layout import HIGHLIGHT_COLOR
from spinemap.spine.fracture_grading import THORACOLUMBAR_LEVELS
from spinemap.xray.measurement_editing import set_chosen_angles
from spinemap.xray.overlays import build_overlays
from spinemap.xray.preview import render_xray_preview
from spinemap.xray.views import FRONTAL


def render_pixels(result):
    return np.asarray(render_xray_preview(result, sitk.Image(result.size_px, sitk.sitkUInt8)))


@pytest.mark.parametrize(
    ("tilts_deg", "levels", "options"),
    [(STANDING_TILTS_DEG, FULL_SPINE, {}), (S_CURVE_TILTS_DEG, THORACOLUMBAR_LEVELS, {"view": FRONTAL})],
)
def test_drawn_endplate_lines_enclose_the_reported_angles(tilts_deg, levels, options):
    result = set_chosen_angles(build_spine_result(tilts_deg, levels, **options), "T10:L2")
    overlays = [overlay for overlay in build_overlays(result) if overlay.text.endswith("°") and overlay.lines_px[1:]]
    assert len(overlays) >= 3
    for overlay in overlays:
        first, second = (np.diff(line, axis=0)[0] @ (1, 1j) for line in overlay.lines_px)
        expected_deg = result.measurements.overall[overlay.measure_name]
        assert abs(np.angle(first / second, deg=True)) == pytest.approx(abs(expected_deg))
    assert render_pixels(result).shape[0] > 60 * len(levels)


@pytest.mark.parametrize("grade_name", ["genant_grade", "meyerding_grade"])
def test_only_an_abnormal_grade_is_highlighted(grade_name):
    result = build_spine_result([0] * 6, LUMBAR)
    highlighted_counts = []
    for grade in (0, 2):
        by_level = {level: {grade_name: grade * (level is Level.L4)} for level in result.levels}
        pixels = render_pixels(replace(result, measurements=replace(result.measurements, by_level=by_level)))
        highlighted_counts.append((pixels == HIGHLIGHT_COLOR).all(axis=-1).sum())
    assert highlighted_counts[0] == 0 < 300 < highlighted_counts[1]
