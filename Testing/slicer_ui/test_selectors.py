"""Deleting or renaming a node must not change the selection or display another patient."""

from unittest.mock import Mock

import pytest
import SimpleITK as sitk
import slicer
from support.slicer_fakes import application, user, widgets

from spinemap.slicer_ui.mrml import references
from spinemap.slicer_ui.mrml.volumes import add_volume


@pytest.fixture
def ct_panel(open_panel, modules):
    return open_panel(modules.ct.SpineSegIdentWidget)


@pytest.fixture
def xray_panel(open_panel, modules):
    return open_panel(modules.xray.SpineXrayLocalizeWidget)


@pytest.fixture
def patient_reviews(xray_panel, xray_result):
    """Return the reviews of two radiographs. The panel shows the second."""
    reviews = []
    for _ in range(2):
        xray_panel.ui.sampleButton.click()
        reviews.append(xray_panel.logic.addResult(xray_result, xray_panel.ui.volumeSelector.currentNode()))
        xray_panel.reviewWidget.showNewReview(reviews[-1])
    return reviews


def test_fake_selector_selects_neighbor_and_signals_rename_like_slicer(scene):
    selector, signaled_nodes = widgets.qMRMLNodeComboBox(None), []
    selector.nodeTypes, selector.noneEnabled = ["vtkMRMLTextNode"], True
    selector.setMRMLScene(scene)
    first, second, third = (scene.AddNewNodeByClass("vtkMRMLTextNode") for _ in range(3))
    selector.setCurrentNode(third)
    selector.currentNodeChanged.connect(signaled_nodes.append)
    third.SetName("renamed")
    scene.RemoveNode(first)
    scene.RemoveNode(third)
    selector.setMRMLScene(None)
    assert signaled_nodes == [third, third, second]


@pytest.mark.parametrize(
    "get_node", [lambda review: review.centres, lambda review: review.volume], ids=["result", "volume"]
)
def test_deleting_result_or_image_shows_no_other_patient(xray_panel, patient_reviews, scene, get_node):
    scene.RemoveNode(get_node(patient_reviews[1]))
    user.wait_until_idle()
    assert (xray_panel.reviewWidget.review, xray_panel.ui.resultSelector.currentNode()) == (None, None)
    assert (user.get_table_column(xray_panel), xray_panel.ui.exportButton.visible) == ([], False)
    assert xray_panel.ui.volumeSelector.currentNode() is not patient_reviews[0].volume


def get_visible_nodes(review):
    return {node for node in references.get_result_nodes(review.centres) if node.GetDisplayVisibility()}


def get_background_volume():
    return slicer.util.setSliceViewerLayers.call_args.kwargs["background"]


def test_views_show_only_selected_image_and_result(xray_panel, patient_reviews, radiograph):
    first, second = patient_reviews
    second.regions.SetDisplayVisibility(False)
    visible_nodes = get_visible_nodes(second)
    assert (get_background_volume(), get_visible_nodes(first)) == (second.volume, set())

    xray_panel.ui.resultSelector.setCurrentNode(first.centres)
    assert (get_background_volume(), get_visible_nodes(second)) == (first.volume, set())
    assert {first.centres, first.bodies, first.corners} <= get_visible_nodes(first)

    unprocessed_volume = xray_panel.logic.addImage(sitk.GetImageFromArray(radiograph), "unprocessed")
    xray_panel.ui.volumeSelector.setCurrentNode(unprocessed_volume)
    assert (get_background_volume(), get_visible_nodes(first)) == (unprocessed_volume, set())

    xray_panel.ui.volumeSelector.setCurrentNode(second.volume)
    assert (get_background_volume(), get_visible_nodes(second)) == (second.volume, visible_nodes)


def test_new_result_hides_segmentation_that_left_its_folder(xray_panel, patient_reviews, xray_result, scene):
    review, hierarchy = patient_reviews[1], scene.GetSubjectHierarchyNode()
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(review.bodies), hierarchy.GetSceneItemID())  # as painting does
    xray_panel.reviewWidget.showNewReview(xray_panel.logic.addResult(xray_result, review.volume))
    assert get_visible_nodes(review) == set()


def test_declined_installation_message_is_cleared_after_installing(xray_panel, monkeypatch):
    monkeypatch.setattr(slicer.packaging, "pip_ensure", Mock(side_effect=[RuntimeError("declined"), None]))
    xray_panel.logic._hasPackages = False
    xray_panel.ui.sampleButton.click()
    assert "packages" in xray_panel.ui.statusLabel.text
    assert "Apply" not in xray_panel.ui.statusLabel.text
    xray_panel.ui.sampleButton.click()
    assert (xray_panel.ui.statusLabel.text, xray_panel.ui.applyButton.enabled) == ("", True)


def test_deleting_another_patient_changes_nothing(xray_panel, patient_reviews, scene):
    review = xray_panel.reviewWidget.review
    user.drag_point(review.corners, "C5 anterior_inferior", (-9, 0, 0))
    for node in (patient_reviews[0].volume, patient_reviews[0].centres):
        scene.RemoveNode(node)
    assert xray_panel.reviewWidget.review is review
    assert xray_panel.ui.undoButton.enabled


def test_broken_result_clears_previous_measurements(xray_panel, patient_reviews, scene):
    scene.RemoveNode(patient_reviews[0].volume)
    xray_panel.ui.resultSelector.setCurrentNode(patient_reviews[0].centres)
    assert "deleted" in xray_panel.ui.statusLabel.text
    assert (user.get_table_column(xray_panel), xray_panel.ui.overallList.count) == ([], 0)


def test_deleting_mask_or_roi_clears_selector(ct_panel, xray_panel, scene):
    for selector in (ct_panel.ui.maskSelector, xray_panel.ui.roiSelector):
        nodes = [scene.AddNewNodeByClass(selector.nodeTypes[0]) for _ in range(3)]
        selector.setCurrentNode(nodes[1])
        scene.RemoveNode(nodes[1])
        assert selector.currentNode() is None


def test_top_level_and_mask_are_reset_only_when_volume_changes(ct_panel, small, scene):
    first_volume, volume, last_volume = (add_volume(small, name) for name in "ABC")
    mask = scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    ct_panel.ui.volumeSelector.setCurrentNode(volume)
    ct_panel.ui.maskSelector.setCurrentNode(mask)
    user.select_item(ct_panel.ui.topSelector, "T4")
    volume.SetName("renamed")
    scene.RemoveNode(first_volume)
    assert (ct_panel.getOptions()["top"], ct_panel.getOptions()["mask"]) == ("T4", mask)
    ct_panel.ui.volumeSelector.setCurrentNode(last_volume)
    assert (ct_panel.getOptions()["top"], ct_panel.getOptions()["mask"]) == (None, None)


def test_selector_stays_enabled_without_selected_result(xray_panel, patient_reviews):
    xray_panel.ui.resultSelector.setCurrentNode(None)
    assert (xray_panel.ui.resultSelector.enabled, xray_panel.ui.exportButton.visible) == (True, False)
    xray_panel.ui.resultSelector.setCurrentNode(patient_reviews[1].centres)
    assert user.get_table_column(xray_panel)[0] == "C2"


def test_cleared_model_path_is_saved(xray_panel, tmp_path):
    xray_panel.ui.modelPath.currentPath = str(tmp_path)
    xray_panel.ui.modelPath.currentPath = ""
    application.save_and_reopen(tmp_path)
    assert slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")
    assert xray_panel.ui.modelPath.currentPath == ""
