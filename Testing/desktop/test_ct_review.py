"""The review of a CT result."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import qt
import slicer
from desktop import user

from spinemap import Level, read_result
from spinemap.core.findings import Code
from spinemap.ct.body_shape import HEIGHT_POINT_NAMES
from spinemap.io.filenames import find_existing_exports
from spinemap.slicer_ui.widgets.vertebra_table import FRACTURE_BACKGROUND_RGB, WARNING_BACKGROUND_RGB

MAX_RENDER_COUNT = 12  # of each view, for a result that is drawn in about ten steps


def get_values(panel, name):
    return panel.reviewWidget.review.get_cached_result().measurements.get_rounded_values(Level[name])


def get_distance_to_slice(view_name, position_ras_mm):
    to_ras = slicer.util.arrayFromVTKMatrix(user.get_slice_view(view_name).mrmlSliceNode().GetSliceToRAS())
    return abs((position_ras_mm - to_ras[:3, 3]) @ to_ras[:3, 2])


def paint_in_segment_editor(review, name):
    """Paint a stroke in front of the vertebra `name`, and return the editor."""
    editor = user.open_module("SegmentEditor").editor
    editor.setSegmentationNode(review.segmentation)
    editor.setSourceVolumeNode(review.volume)
    editor.setCurrentSegmentID(review.segmentation.GetSegmentation().GetSegmentIdBySegmentName(name))
    editor.setActiveEffectByName("Paint")
    user.drag_in_view("Yellow", np.add(user.get_point_position(review.centres, name), (0, 24, 0)), (-10, 0))
    editor.setActiveEffect(None)
    return editor


def export_result(panel, directory):
    directory.mkdir()
    with user.expect_dialog(user.answer_with_text(str(directory))):
        user.click(panel.ui.exportButton)
    assert panel.ui.statusLabel.text.startswith("Exported")
    return read_result(directory)


def test_corrections_need_selected_row_and_open_list(ct_panel, ct_review):
    revision = ct_review.get_revision()
    user.click(ct_panel.ui.deleteButton)
    user.select_item(ct_panel.ui.nameSelector, "T4")
    user.select_item(ct_panel.ui.gradeSelector, "2")
    user.press_keys("3")
    assert "row" in ct_panel.ui.statusLabel.text
    user.click_row(ct_panel, "T9")
    for selector in (ct_panel.ui.gradeSelector, ct_panel.ui.nameSelector, ct_panel.ui.thoracicSelector):
        user.scroll_down(selector)
    view = slicer.app.layoutManager().threeDWidget(0).threeDView()
    user.click(view, qt.QPoint(5, 5))
    camera_position = view.cameraNode().GetPosition()
    user.press_keys("KP_3")
    assert view.cameraNode().GetPosition() != camera_position
    assert ct_review.get_revision() == revision


def test_keys_navigate_shift_grade_and_undo(ct_panel, ct_review):
    names = user.get_level_names(ct_panel)
    user.click_row(ct_panel, "T8")
    user.press_keys("Down", "j")
    position = user.get_point_position(ct_review.centres, "T10")
    assert max(get_distance_to_slice(name, position) for name in ("Red", "Yellow", "Green")) < 5
    user.press_keys("2", "d")
    assert (user.get_level_names(ct_panel)[:-1], user.get_selected_name(ct_panel)) == (names[1:], "T11")
    assert get_values(ct_panel, "T11")["genant_grade"] == 2
    user.press_keys("z")
    assert user.get_level_names(ct_panel) == names
    user.press_keys("o")
    assert not ct_review.segmentation.GetDisplayVisibility()
    user.press_keys("o")
    assert ct_review.segmentation.GetDisplayVisibility()


def test_centroids_of_other_slices_cannot_be_dragged_in_axial_view(ct_panel, ct_review):
    revision = ct_review.get_revision()
    user.click_row(ct_panel, "T8")
    view = user.get_slice_view("Red")
    positions = [user.get_point_position(ct_review.centres, name) for name in ("T5", "T11")]
    for position in positions:
        assert view.rect.contains(user.to_view_point("Red", position))
        before = slicer.util.arrayFromMarkupsControlPoints(ct_review.centres)
        user.drag_in_view("Red", position, (8, 8))
        np.testing.assert_array_equal(slicer.util.arrayFromMarkupsControlPoints(ct_review.centres), before)
    assert ct_review.get_revision() == revision


@pytest.mark.parametrize("name", ["T3", "T11"])
def test_height_points_lie_in_sagittal_view_and_can_be_dragged(ct_panel, ct_review, name):
    user.click_row(ct_panel, name)
    labels = [f"{name} {wall} {end}" for wall in HEIGHT_POINT_NAMES for end in ("upper", "lower")]
    for label in labels:
        position = user.get_point_position(ct_review.height_points, label)
        user.move_mouse(user.get_slice_view("Yellow"), user.to_view_point("Yellow", position))
        index = ct_review.height_points.GetDisplayNode().GetActiveControlPoint()
        assert index == ct_review.height_points.GetControlPointIndexByLabel(label)
    height_mm = get_values(ct_panel, name)["anterior_height_mm"]
    user.drag_in_view("Yellow", user.get_point_position(ct_review.height_points, labels[0]), (0, 14))
    assert get_values(ct_panel, name)["anterior_height_mm"] < height_mm - 2


def test_painted_result_keeps_labels_after_undo_and_is_hidden_by_next(ct_panel, ct_review, chest_result, tmp_path):
    volume_ml = get_values(ct_panel, "T8")["volume_ml"]
    user.click_row(ct_panel, "T8")
    editor = paint_in_segment_editor(ct_review, "T8")
    user.open_module("SpineSegIdent")
    assert get_values(ct_panel, "T8")["volume_ml"] > volume_ml
    user.select_item(ct_panel.ui.nameSelector, "T7")
    user.open_module("SegmentEditor")
    editor.undo()
    user.open_module("SpineSegIdent")
    assert export_result(ct_panel, tmp_path / "out")["T7"]["volume_ml"] == volume_ml

    ct_panel.reviewWidget.showNewReview(ct_panel.logic.addResult(chest_result, ct_review.volume))
    assert not ct_review.segmentation.GetDisplayVisibility()


def test_fracture_is_marked_when_labels_are_uncertain(ct_panel, chest, chest_result):
    uncertain_result = replace(chest_result, review_flags=(Code.RIBS_MISSING.create_finding(Level.T11),))
    ct_panel.reviewWidget.showNewReview(
        ct_panel.logic.addResult(uncertain_result, ct_panel.logic.addImage(chest, "CT"))
    )
    warning_list = ct_panel.ui.warningList
    user.click_view_item(warning_list, warning_list.model().index(0, 0))
    assert user.get_selected_name(ct_panel) == "T11"
    user.press_keys("3")
    row = user.get_level_names(ct_panel).index("T11")
    colors = [ct_panel.ui.table.item(row, column).background().color() for column in (0, 1)]
    assert colors == [qt.QColor(*FRACTURE_BACKGROUND_RGB), qt.QColor(*WARNING_BACKGROUND_RGB)]


def test_showing_result_renders_few_times(ct_panel, ct_review):
    render_counts = Counter()
    windows = {name: user.get_slice_view(name).renderWindow() for name in ("Red", "Yellow", "Green", "Spine")}
    tags = {
        window: window.AddObserver("EndEvent", lambda *_, name=name: render_counts.update([name]))
        for name, window in windows.items()
    }
    user.click(ct_panel.ui.applyButton)
    for window, tag in tags.items():
        window.RemoveObserver(tag)
    assert ct_panel.reviewWidget.review is not ct_review
    assert 0 < max(render_counts.values()) <= MAX_RENDER_COUNT


def test_delete_removes_vertebra_whose_centroid_label_was_edited(ct_panel, ct_review):
    keys, index = ct_review.edit_state.keys, user.get_level_names(ct_panel).index("T9")
    user.click_row(ct_panel, "T9")
    ct_review.centres.SetNthControlPointLabel(index, "fracture?")
    user.click(ct_panel.ui.deleteButton)
    assert ct_review.edit_state.keys == keys[:index] + keys[index + 1 :]


def test_chosen_angle_is_measured_and_exported(ct_panel, ct_review, tmp_path):
    user.enter_text(ct_panel.ui.anglesEdit, "T5:T10")
    user.press_keys("Return")
    assert any("T5-T10" in text for text in user.get_list_texts(ct_panel.ui.overallList))
    user.open_tab(ct_panel, "Settings")
    user.click_check_box(ct_panel.ui.cropsBox)
    assert "angle_t5_t10_kyphosis_deg" in export_result(ct_panel, tmp_path / "out").measurements.overall
    assert find_existing_exports(tmp_path / "out") == ["crops"]


def test_known_level_is_applied(ct_panel, ct_review):
    position = user.get_point_position(ct_review.centres, "T8")
    user.click_row(ct_panel, "T8")
    user.open_tab(ct_panel, "Settings")
    user.select_item(ct_panel.ui.knownLevelSelector, "T7")
    user.click_position("Yellow", np.add(position, (0, 6, 0)))
    user.click(ct_panel.ui.applyButton)
    assert np.linalg.norm(user.get_point_position(ct_panel.reviewWidget.review.centres, "T7") - position) < 3
