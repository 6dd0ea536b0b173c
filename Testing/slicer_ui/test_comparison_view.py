import numpy as np
import pytest
import slicer
from PyQt5 import QtCore
from support.slicer_fakes import application, user

from spinemap.slicer_ui.mrml import references

FOUR_UP, ONE_UP_RED, SIDE_BY_SIDE, CT_LAYOUT = 3, 6, 29, 7746


@pytest.fixture
def layout(scene):
    node = application.add_layout()
    node.SetViewArrangement(FOUR_UP)
    return node


def add_review(panel, result):
    panel.ui.sampleButton.click()
    panel.reviewWidget.showNewReview(panel.logic.addResult(result, panel.ui.volumeSelector.currentNode()))
    return panel.reviewWidget.review


def get_view_node(name, node_class="vtkMRMLSliceNode"):
    return slicer.mrmlScene.GetSingletonNode(name, node_class)


def get_visible_views(centres):
    displays = [node.GetDisplayNode() for node in references.get_result_nodes(centres)]
    return {
        name
        for name in ("Red", "Yellow")
        for display in displays
        if display.IsDisplayableInView(get_view_node(name).GetID())
    }


def test_two_scans_are_shown_side_by_side_until_one_is_deleted(open_panel, modules, slab_result, layout, scene):
    panel = open_panel(modules.ct.SpineSegIdentWidget)
    baseline, follow_up = add_review(panel, slab_result), add_review(panel, slab_result)
    transform = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(transform, np.eye(4) + 200 * np.eye(4, k=3))
    for node in (follow_up.volume, *references.get_result_nodes(follow_up.centres)):
        node.SetAndObserveTransformNodeID(transform.GetID())
    panel.ui.compareSelector.setCurrentNode(baseline.centres)
    user.wait_until_idle()
    assert panel.compareWidget.comparison.new_fractures == ()
    assert panel.ui.compareLabel.text == panel.compareWidget.comparison.summary()
    assert layout.GetViewArrangement() == SIDE_BY_SIDE
    name = user.get_table_column(panel)[1]
    user.click_row(panel, user.get_table_column(panel)[0])
    user.press_key(panel.ui.table, QtCore.Qt.Key_Down)
    assert (baseline.segmentation.GetDisplayVisibility(), baseline.bodies.GetDisplayVisibility()) == (1, 0)
    for view_name, review, right_mm in (("Red", baseline, 0), ("Yellow", follow_up, 200)):
        assert get_view_node(view_name, "vtkMRMLSliceCompositeNode").GetBackgroundVolumeID() == review.volume.GetID()
        assert (get_view_node(view_name).GetOrientation(), get_visible_views(review.centres)) == (
            "Sagittal",
            {view_name},
        )
        view_center = slicer.util.arrayFromVTKMatrix(get_view_node(view_name).GetSliceToRAS())[:3, 3]
        assert view_center - user.get_point_position(review.centres, name) == pytest.approx([right_mm, 0, 0], abs=0.01)
    scene.RemoveNode(baseline.volume)
    assert panel.ui.compareLabel.text == ""
    assert (layout.GetViewArrangement(), get_view_node("Red").GetOrientation()) == (CT_LAYOUT, "Axial")
    assert get_visible_views(follow_up.centres) == {"Red", "Yellow"}


def test_xray_comparison_follows_correction_and_is_closed_in_reloaded_scene(
    open_panel, modules, xray_result, layout, tmp_path
):
    panel = open_panel(modules.xray.SpineXrayLocalizeWidget)
    baseline, third, follow_up = (add_review(panel, xray_result) for _ in range(3))
    panel.ui.compareSelector.setCurrentNode(follow_up.centres)
    assert "baseline" in panel.ui.statusLabel.text
    assert panel.ui.compareSelector.currentNode() is None
    panel.ui.compareSelector.setCurrentNode(baseline.centres)
    user.wait_until_idle()
    segment = panel.compareWidget.comparison.segments[2]
    assert (segment.name, segment.rotation.difference) == ("C4-C5", pytest.approx(0, abs=0.05))
    assert "C4-C5" in panel.ui.compareLabel.text
    assert panel.ui.compareLabel.text == panel.compareWidget.comparison.summary()
    user.drag_point(follow_up.corners, "C5 anterior_inferior", (0, 6, 0))
    assert abs(panel.compareWidget.comparison.segments[2].rotation.difference) > 4
    assert [get_visible_views(review.centres) for review in (baseline, follow_up, third)] == [
        {"Red"},
        {"Yellow"},
        set(),
    ]

    application.save_and_reopen(tmp_path)
    assert (panel.ui.compareSelector.currentNode(), layout.GetViewArrangement()) == (None, ONE_UP_RED)
    assert get_visible_views(panel.reviewWidget.review.centres) == {"Red", "Yellow"}
