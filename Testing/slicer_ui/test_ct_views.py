"""The layout, the slices and the handles that a CT review shows."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from support.slicer_fakes import application, user

from spinemap import Level
from spinemap.core.errors import SpineMapError
from spinemap.core.geometry import create_image_like
from spinemap.core.interpolation import sample_at_points
from spinemap.slicer_ui.mrml import nodes, references, volumes

LPS_TO_RAS = np.array([-1, -1, 1])


@pytest.fixture
def review(modules, scan, result):
    application.add_layout()
    review = modules.ct.SpineSegIdentLogic().addResultDeferred(result, volumes.add_volume(scan, "CT"))
    review.show_in_views()
    return review


def get_view(name, node_class="vtkMRMLSliceNode"):
    return slicer.mrmlScene.GetSingletonNode(name, node_class)


def get_spine_layer(layer):
    node_id = getattr(get_view("Spine", "vtkMRMLSliceCompositeNode"), f"Get{layer}VolumeID")()
    return slicer.mrmlScene.GetNodeByID(node_id) if node_id else None


def to_view_mm(view_name, points_ras):
    """Return `points_ras` relative to the centre of the view: right, up, and the distance from the slice."""
    to_ras = slicer.util.arrayFromVTKMatrix(get_view(view_name).GetSliceToRAS())
    return (points_ras - to_ras[:3, 3]) @ to_ras[:3, :3]


def is_inside_view(view_name, points_ras):
    return (2 * abs(to_view_mm(view_name, points_ras))[..., :2] < get_view(view_name).GetFieldOfView()[:2]).all()


def get_visible_labels(node):
    indices = filter(node.GetNthControlPointVisibility, range(node.GetNumberOfControlPoints()))
    return list(map(node.GetNthControlPointLabel, indices))


def get_line_points(review, role):
    return slicer.util.arrayFromMarkupsControlPoints(references.get_referenced_node(review.centres, role), world=True)


def test_new_result_sets_layout_and_window_and_is_one_collapsed_folder(review, scene):
    assert 'singletontag="Spine"' in application.add_layout().GetCurrentLayoutDescription()
    for volume in (review.volume, get_spine_layer("Background")):
        assert (volume.GetDisplayNode().GetWindow(), volume.GetDisplayNode().GetLevel()) == (1400, 400)
    assert is_inside_view("Spine", slicer.util.arrayFromMarkupsControlPoints(review.centres))
    assert not review.centres.GetDisplayNode().IsDisplayableInView(get_view("Red").GetID())

    hierarchy = scene.GetSubjectHierarchyNode()
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(review.segmentation), hierarchy.GetSceneItemID())  # painting
    next(review.render_deferred_nodes())
    result_nodes = references.get_result_nodes(review.centres)
    (group_item,) = {hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node)) for node in result_nodes}
    assert (hierarchy.GetItemName(group_item), hierarchy.GetItemExpanded(group_item)) == ("CT SpineMap", False)


def test_spine_view_shows_every_body_of_scoliotic_spine(review, slab, slab_result):
    from spinemap.slicer_ui.mrml import reformat  # imports the qt module

    shifts_px = np.rint(22 * np.sin(np.linspace(0, 2 * np.pi, slab.GetDepth()))).astype(int)

    def bend_image(image):
        slices = zip(sitk.GetArrayViewFromImage(image), shifts_px, strict=True)
        return create_image_like(image, np.array([np.roll(pixels, shift, axis=1) for pixels, shift in slices]))

    def bend_point(point_lps_mm):
        i, j, k = slab.TransformPhysicalPointToContinuousIndex(point_lps_mm)
        return slab.TransformContinuousIndexToPhysicalPoint((i + np.interp(k, range(len(shifts_px)), shifts_px), j, k))

    vertebrae = [
        replace(vertebra, centre_lps_mm=bend_point(vertebra.centre_lps_mm)) for vertebra in slab_result.vertebrae
    ]
    result = replace(slab_result, labels=bend_image(slab_result.labels), vertebrae=tuple(vertebrae))
    bent_scan = bend_image(slab)
    volume = volumes.add_volume(bent_scan, "scoliosis")
    surface = reformat.MidlineSurface.from_result(result, volume)
    reformat.draw_reformat(surface, result, review.centres, volume)

    whole_vertebrae = [vertebra for vertebra in vertebrae if not vertebra.body_partial]
    centroids = np.array([vertebra.centre_lps_mm for vertebra in whole_vertebrae])
    assert np.ptp(centroids[:, 0]) > 45  # no sagittal plane crosses all bodies
    labels, image = (volumes.read_volume_image(get_spine_layer(layer)) for layer in ("Label", "Background"))
    flat_points = surface.flatten_points(centroids)
    assert sample_at_points(labels, flat_points, 0, 0).tolist() == [
        vertebra.level.value for vertebra in whole_vertebrae
    ]
    assert sample_at_points(image, flat_points, 1, 0) == pytest.approx(
        sample_at_points(bent_scan, centroids, 1, 0), abs=30
    )


def test_selected_vertebra_has_aligned_slices_and_only_its_handles(review, result, scene):
    transform = scene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    matrix = np.array([[0.8, -0.6, 0, 40], [0.6, 0.8, 0, -9], [0, 0, 1, 70], [0, 0, 0, 1]])
    slicer.util.updateTransformMatrixFromArray(transform, matrix)
    rois = review.density_regions
    for node in (review.volume, *references.get_result_nodes(review.centres)):
        node.SetAndObserveTransformNodeID(transform.GetID())
    assert get_visible_labels(review.height_points) == []

    review.focus_level("T11")
    shape = result.vertebrae[result.levels.index(Level.T11)].body.shape
    for view_name, axis in zip(("Yellow", "Green", "Red"), shape.axes.T, strict=True):
        normal = slicer.util.arrayFromVTKMatrix(get_view(view_name).GetSliceToRAS())[:3, 2]
        assert abs(normal @ matrix[:3, :3] @ (axis * LPS_TO_RAS)) == pytest.approx(1)
    assert [label.split()[0] for label in get_visible_labels(review.height_points)] == ["T11"] * 6
    points_ras = (shape.points_lps_mm.reshape(-1, 3) * LPS_TO_RAS) @ matrix[:3, :3].T + matrix[:3, 3]
    assert is_inside_view("Yellow", points_ras)
    assert to_view_mm("Yellow", points_ras)[:, 2] == pytest.approx(0, abs=0.3)
    assert get_visible_labels(review.density_centres) == ["T11"]
    assert list(rois.GetDisplayNode().GetVisibleSegmentIDs()) == ["T11 density"]

    review.focus_level(None)
    assert get_visible_labels(review.height_points) + get_visible_labels(review.density_centres) == []
    assert len(get_line_points(review, "front height")) == 0


def test_angle_lines_follow_their_slice_and_the_chosen_angles(review):
    review.set_angles(["T8:T11"])
    result = review.get_cached_result()
    get_view("Green").SetSliceOffset(get_view("Green").GetSliceOffset() + 25)
    for view_name, name in (
        ("Green", "cobb upper"),
        ("Green", "T8:T11 coronal lower"),
        ("Spine", "T8:T11 sagittal upper"),
    ):
        expected_mm = to_view_mm(view_name, result.angle_lines[name].points * LPS_TO_RAS) * (1, 1, 0)
        assert to_view_mm(view_name, get_line_points(review, name)) == pytest.approx(expected_mm, abs=0.02)
    review.undo()
    review.get_cached_result()
    assert not slicer.util.getNodes("*T8:T11*")


def test_spine_view_stays_on_its_plane_until_the_scan_is_removed(review, scene):
    offset_mm = get_view("Spine").GetSliceOffset()
    get_view("Spine").JumpSliceByOffsetting(*user.get_point_position(review.centres, "T9"))  # a click on the centroid
    user.process_events(0.01)
    assert get_view("Spine").GetSliceOffset() == pytest.approx(offset_mm)
    scene.RemoveNode(review.volume)
    user.process_events(0.01)
    assert (get_spine_layer("Background"), get_spine_layer("Label")) == (None, None)


def test_hidden_overlay_stays_hidden_when_vertebra_is_selected(review):
    from spinemap.slicer_ui.mrml import views  # imports the qt module

    def get_visible_nodes():
        return {node for node in references.get_result_nodes(review.centres) if node.GetDisplayVisibility()}

    visible_nodes, composite = get_visible_nodes(), get_view("Spine", "vtkMRMLSliceCompositeNode")
    views.set_overlay_visible(review.centres, False)
    review.focus_level("T9")
    assert (get_visible_nodes(), composite.GetLabelOpacity()) == (set(), 0)
    views.set_overlay_visible(review.centres, True)
    assert get_visible_nodes() > visible_nodes | {references.get_referenced_node(review.centres, "front height")}
    assert composite.GetLabelOpacity() == 1


def test_hip_centres_are_placed_validated_and_undone(review):
    assert review.start_hip_placement()
    hip_node, position = review.hip_centres, slicer.util.arrayFromMarkupsControlPoints(review.centres)[-1]
    assert hip_node in review.control_point_nodes
    assert not hip_node.GetDisplayNode().IsDisplayableInView(get_view("Spine").GetID())
    for right_mm in (-80, 80):
        hip_node.AddControlPoint(np.add(position, (right_mm, 0, -120)))
    review.follow_points()
    assert [label for label, _ in nodes.read_points(hip_node)] == ["right hip", "left hip"]
    expected_lps_mm = np.add(position, [(80, 0, -120), (-80, 0, -120)]) * LPS_TO_RAS
    user.move_point(hip_node, "left hip", (150, 0, 0))
    with pytest.raises(SpineMapError, match="other hip centre"):
        review.follow_points()
    assert review.get_cached_result().hips.centers_lps_mm == pytest.approx(expected_lps_mm)
    assert not review.start_hip_placement()
    review.undo()
    assert (len(review.get_cached_result().hips.centers_lps_mm), hip_node.GetNumberOfControlPoints()) == (0, 0)


def test_segment_editor_undo_restores_deleted_centroid_and_removes_added_one(review, result):
    def get_names():
        review.create_snapshot(reviewed=True)  # rejects a segment that has no vertebra
        return [label for label, _ in nodes.read_points(review.centres)]

    names, position = get_names(), user.get_point_position(review.centres, "T9")
    history = slicer.vtkSegmentationHistory()
    history.SetSegmentation(review.segmentation.GetSegmentation())
    history.SaveState()
    review.centres.RemoveNthControlPoint(names.index("T9"))
    review.follow_points()
    merged_keys = review.edit_state.keys
    history.SaveState()

    distance_mm, normal = (
        to_view_mm("Spine", position)[2],
        slicer.util.arrayFromVTKMatrix(get_view("Spine").GetSliceToRAS())[:3, 2],
    )
    review.centres.AddControlPoint(position - distance_mm * normal)  # a click in the spine view
    review.follow_points()
    assert user.get_point_position(review.centres, "T9") == pytest.approx(position, abs=0.1)
    review.set_grade("T7", 2)

    assert history.RestorePreviousState()
    assert (len(get_names()), review.edit_state.keys, review.can_undo) == (len(names) - 1, merged_keys, False)
    assert history.RestorePreviousState()
    assert get_names() == names
    assert user.get_point_position(review.centres, "T9") == pytest.approx(position, abs=0.01)
    assert review.edit_state.vertebrae[names.index("T7")].body.reader_grade == 2


def test_reopened_result_shows_segments_that_slicer_hid_while_loading(review):
    display = review.segmentation.GetDisplayNode()
    display.SetSegmentVisibility(review.edit_state.keys[0], False)
    next(type(review)(review.centres).render_deferred_nodes())
    assert list(display.GetVisibleSegmentIDs()) == review.edit_state.keys
