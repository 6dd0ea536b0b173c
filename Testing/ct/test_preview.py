"""The panels of the CT preview."""

import numpy as np
import pytest

from spinemap.ct.preview.coronal_projection import render_coronal_projection
from spinemap.ct.preview.drawing import ANGLE_LINE_COLOR, HEIGHT_LINE_COLOR
from spinemap.ct.preview.pelvis import render_lumbosacral_views
from spinemap.ct.preview.reformats import render_curved_reformats


def find_color(panel, color):
    """Return the row and column indices of the pixels of `panel` that have `color`."""
    return np.nonzero((np.array(panel) == color).all(axis=-1))


def test_first_sagittal_reformat_has_no_overlay(chest, chest_result):
    clean, outlined, _ = render_curved_reformats(chest_result, chest)
    assert len(find_color(outlined, HEIGHT_LINE_COLOR)[0]) > 100
    assert np.ptp(np.array(clean), axis=-1).max() <= 4  # the level labels have a slightly blue outline


def test_lines_on_coronal_projection_enclose_cobb_angle(chest, chest_result):
    (panel,) = render_coronal_projection(chest_result, chest)
    rows, columns = find_color(panel, ANGLE_LINE_COLOR)
    is_upper = rows < (rows.min() + rows.max()) / 2
    upper_deg, lower_deg = (
        np.degrees(np.arctan(np.polyfit(columns[selection], rows[selection], 1)[0]))
        for selection in (is_upper, ~is_upper)
    )
    assert abs(upper_deg - lower_deg) == pytest.approx(chest_result.measurements.overall["cobb_deg"], abs=0.5)


def test_chest_has_no_lumbosacral_views(chest, chest_result):
    assert render_lumbosacral_views(chest_result, chest) == []
