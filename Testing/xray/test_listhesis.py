import json
from dataclasses import replace

import numpy as np
import pytest
from support.stacked_spines import LUMBAR, build_spine_result

from spinemap import Code, Level
from spinemap.core.measurements import Estimate
from spinemap.xray.editing import apply_point_edits
from spinemap.xray.measure import update_measurements
from spinemap.xray.measure.listhesis import grade_listhesis
from spinemap.xray.result import ListhesisEstimate
from spinemap.xray.storage import xray_result_from_json, xray_result_to_json


def build_result_with_estimate(fraction, error):
    """Return a lumbar spine whose corners show no listhesis, with a direct estimate at L4."""
    result = build_spine_result([0, 3, 7, 12, 20, 31], LUMBAR)
    bodies = list(result.vertebrae)
    estimate = ListhesisEstimate(fraction, error, bodies[3].compute_corner_offset(bodies[4]))
    bodies[3] = replace(bodies[3], listhesis=estimate)
    return update_measurements(replace(result, vertebrae=tuple(bodies)))


def test_direct_estimate_survives_reopening_and_edits_elsewhere():
    result = build_result_with_estimate(0.2, 0.02)
    stored = xray_result_from_json(json.loads(json.dumps(xray_result_to_json(result))))
    name = "L1 posterior_inferior"
    for values in (result["L4"], apply_point_edits(stored, {name: stored.get_corners_px()[name] + 1})["L4"]):
        assert (values["slip_widths"], values["meyerding_grade"]) == (0.2, 1)
        assert values["slip_widths_uncertainty"] == pytest.approx(0.04, abs=0.01)


@pytest.mark.parametrize("name", ["L4 posterior_inferior", "L5 posterior_superior"])
def test_moving_a_corner_of_the_disc_voids_the_direct_estimate(name):
    result = build_result_with_estimate(0.2, 0.02)
    edited = apply_point_edits(result, {name: result.get_corners_px()[name] + np.array([0.5, 0])})
    assert abs(edited["L4"]["slip_widths"]) < 0.05


@pytest.mark.parametrize(("fraction", "error"), [(0.07, 0.05), (0.02, 0.08)])
def test_indeterminate_listhesis_is_flagged_and_never_grade_0(fraction, error):
    result = build_result_with_estimate(fraction, error)
    (finding,) = result.unresolved_findings
    assert (finding.code, finding.levels) == (Code.LISTHESIS_INDETERMINATE, (Level.L4,))
    assert (result["L4"]["meyerding_grade"], result.flagged_measurements) == (None, ("meyerding_grade",))


@pytest.mark.parametrize(
    ("level", "fraction", "uncertainty", "expected"),
    [
        (Level.L5, 0.22, 0.25, 1),
        (Level.L4, 0.3, 0.1, 2),
        (Level.L4, -0.02, 0.15, 0),
        (Level.L5, 0.12, 0.4, Code.LISTHESIS_INDETERMINATE),
        (Level.T6, 0.22, 0.25, Code.LISTHESIS_INDETERMINATE),
        (Level.T6, 0.02, 0.25, Code.LISTHESIS_UNCERTAIN),
    ],
)
def test_grade_needs_less_evidence_where_listhesis_is_common(level, fraction, uncertainty, expected):
    grade = grade_listhesis(level, Estimate(fraction, uncertainty))
    assert getattr(grade, "code", grade) == expected
