"""The review of a radiograph's result."""

from dataclasses import replace

import numpy as np
import pytest
import slicer
from desktop import user

from spinemap import Level
from spinemap.xray.editing import relabel_body
from spinemap.xray.result import HipCentres

CERVICAL_NAMES = ["C2", "C3", "C4", "C5", "C6", "C7"]


def test_dragged_corner_is_measured_and_survives_saving(xray_panel, xray_review, tmp_path):
    def get_angle():
        result = xray_panel.reviewWidget.review.get_cached_result()
        return result.measurements.get_rounded_values(Level.C5)["segmental_angle_deg"]

    original_angle_deg = get_angle()
    user.click_row(xray_panel, "C5")
    user.drag_in_view("Red", user.get_point_position(xray_review.corners, "C5 anterior_inferior"), (0, 16))
    angle_deg = get_angle()
    assert abs(angle_deg - original_angle_deg) > 2
    assert slicer.util.saveScene(str(tmp_path / "scene.mrb"))
    slicer.mrmlScene.Clear()
    slicer.util.loadScene(str(tmp_path / "scene.mrb"))
    user.wait_until_idle()
    assert get_angle() == pytest.approx(angle_deg, abs=0.1)


def test_body_is_deleted_and_added(xray_panel, xray_review):
    position = user.get_point_position(xray_review.centres, "C7")
    user.click_row(xray_panel, "C7")
    user.click(xray_panel.ui.deleteButton)
    assert user.get_level_names(xray_panel) == CERVICAL_NAMES[:-1]
    user.click(xray_panel.ui.addButton)
    user.click_position("Red", position)
    assert user.get_level_names(xray_panel) == CERVICAL_NAMES
    assert np.linalg.norm(user.get_point_position(xray_review.centres, "C7") - position) < 8
    user.press_keys("z")
    assert user.get_level_names(xray_panel) == CERVICAL_NAMES[:-1]


def test_clicked_vertebra_is_relabelled_by_keys(xray_panel, xray_review):
    user.click_position("Red", user.get_point_position(xray_review.centres, "C5"))
    assert user.get_selected_name(xray_panel) == "C5"
    user.press_keys("l")
    user.type_text("L3")
    user.press_keys("Return")
    assert user.get_level_names(xray_panel) == ["T12", "L1", "L2", "L3", "L4", "L5"]
    user.press_keys("u")
    assert user.get_level_names(xray_panel)[0] == "T11"


def test_known_level_is_applied(xray_panel, xray_review):
    user.open_tab(xray_panel, "Settings")
    user.select_item(xray_panel.ui.knownLevelSelector, "C6")
    position = user.get_point_position(xray_review.centres, "C5")
    user.click_position("Red", np.add(position, (6, 6, 0)))
    user.click(xray_panel.ui.applyButton)
    assert np.linalg.norm(user.get_point_position(xray_panel.reviewWidget.review.centres, "C6") - position) < 8


def test_placed_hip_centres_give_pelvic_incidence(xray_panel, xray_review):
    user.click_row(xray_panel, "C7")
    user.select_item(xray_panel.ui.nameSelector, "S1")
    user.click_row(xray_panel, "S1")
    user.click(xray_panel.ui.hipsButton)
    position = user.get_point_position(xray_review.centres, "S1")
    for offset in ((-40, -80, 0), (-55, -80, 0)):
        user.click_position("Red", position + offset)
    assert len(xray_review.get_cached_result().hip_centres) == 2
    assert any(text.startswith("Pelvic incidence") for text in user.get_list_texts(xray_panel.ui.overallList))


def test_proposed_hip_centres_are_flagged_until_confirmed(xray_panel, xray_result):
    def get_pelvic_incidence_text():
        return next(text for text in user.get_list_texts(xray_panel.ui.overallList) if "incidence" in text)

    hips = HipCentres(((237.0, 556.0),), error_px=3.0, is_proposed=True)
    result = relabel_body(replace(xray_result, hips=hips), Level.C7, Level.S1)
    xray_panel.reviewWidget.showNewReview(xray_panel.logic.addResult(result, xray_panel.logic.loadSample()))
    user.wait_until_idle()
    assert get_pelvic_incidence_text().endswith("?")
    button = xray_panel.ui.confirmHipsButton
    assert button.width >= button.fontMetrics().boundingRect(button.text).width()
    user.press_keys("h")
    assert (button.visible, get_pelvic_incidence_text().endswith("?")) == (False, False)


def test_chosen_angle_is_measured_and_bad_text_is_kept(xray_panel, xray_review):
    user.enter_text(xray_panel.ui.anglesEdit, "C6:C3")
    user.press_keys("Return")
    assert ("C3:C6" in xray_panel.ui.statusLabel.text, xray_panel.ui.anglesEdit.text) == (True, "C6:C3")
    user.enter_text(xray_panel.ui.anglesEdit, "c3:c6")
    user.press_keys("Return", "j")
    assert any("C3-C6" in text for text in user.get_list_texts(xray_panel.ui.overallList))
    assert user.get_selected_name(xray_panel) == "C2"


def test_patient_left_is_applied(xray_panel, xray_review):
    user.open_tab(xray_panel, "Settings")
    user.select_item(xray_panel.ui.patientLeftSelector, "Image right")
    user.click(xray_panel.ui.applyButton)
    assert xray_panel.reviewWidget.review.result().options.patient_left_side == "right"
