"""A correction must apply only to the vertebra that the reader selected, and only when the reader asks for it."""

import numpy as np
import pytest
import slicer
from PyQt5 import QtCore, QtGui
from support.slicer_fakes import user
from support.slicer_fakes.ct_user import assert_levels, rename_vertebra

from spinemap import Level, SpineMapError


def test_corrections_require_selected_row(panel):
    review, table = panel.reviewWidget.review, panel.ui.table
    revision, centroid_count = review.get_revision(), review.centres.GetNumberOfControlPoints()
    QtCore.QCoreApplication.sendEvent(table.real, QtGui.QFocusEvent(QtCore.QEvent.FocusIn, QtCore.Qt.TabFocusReason))
    assert table.currentRow() == 0
    panel.ui.deleteButton.click()
    user.select_item(panel.ui.nameSelector, "T4")
    user.select_item(panel.ui.gradeSelector, "2")
    assert (review.get_revision(), review.centres.GetNumberOfControlPoints()) == (revision, centroid_count)
    assert "row" in panel.ui.statusLabel.text


def test_wheel_and_arrow_keys_apply_no_correction(panel):
    user.click_row(panel, "T9")
    for selector in (panel.ui.gradeSelector, panel.ui.nameSelector, panel.ui.thoracicSelector, panel.ui.lumbarSelector):
        user.scroll_down(selector)
        user.press_key(selector, QtCore.Qt.Key_Down)
    assert (panel.reviewWidget.review.can_undo, panel.ui.statusLabel.text) == (False, "")


def test_arrow_key_centers_views_on_next_vertebra(panel, scene):
    user.click_row(panel, "T9")
    user.press_key(panel.ui.table, QtCore.Qt.Key_Down)
    slice_to_ras = slicer.util.arrayFromVTKMatrix(scene.GetSingletonNode("Red", "vtkMRMLSliceNode").GetSliceToRAS())
    offset_mm = user.get_point_position(panel.reviewWidget.review.centres, "T10") - slice_to_ras[:3, 3]
    assert abs(offset_mm @ slice_to_ras[:3, 2]) < 5  # the slice passes through the trabecular ROI


def test_delete_ignores_edited_centroid_labels(panel):
    review = panel.reviewWidget.review
    keys = review.edit_state.keys
    user.click_row(panel, "T9")
    review.centres.SetNthControlPointLabel(3, "fracture?")
    review.centres.SetNthControlPointLabel(0, "T9")
    user.click_and_wait(panel, "deleteButton")
    assert review.edit_state.keys == keys[:3] + keys[4:]
    assert_levels(panel, "T6", "T7", "T8")


def test_edited_centroid_label_causes_no_resegmentation(panel):
    review = panel.reviewWidget.review
    review.centres.SetNthControlPointLabel(3, "fracture?")
    review.follow_points()
    assert not review.can_undo


def test_level_labels_survive_segment_editor_undo(panel):
    review, history = panel.reviewWidget.review, slicer.vtkSegmentationHistory()
    before = user.get_segment_masks(review.segmentation, review.volume)["T8"]
    history.SetSegmentation(review.segmentation.GetSegmentation())
    history.SaveState()
    user.erase_voxels(review.segmentation, "T8")
    rename_vertebra(panel, "T8", "T7")
    assert history.RestorePreviousState()
    snapshot = review.create_snapshot(reviewed=True)
    assert snapshot.build_result(snapshot.image.to_image()).levels[0] is Level.T5
    assert_levels(panel, "T5", "T6", "T7")
    np.testing.assert_array_equal(user.get_segment_masks(review.segmentation, review.volume)["T7"], before)

    next(iter(user.get_segments(review.segmentation).values())).SetName("T4")
    with pytest.raises(SpineMapError, match="T4"):
        review.create_snapshot(reviewed=True)
