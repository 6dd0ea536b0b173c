"""The positioning of Slicer's slice and 3D views, and the visibility of results in them."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import slicer
import vtk

from spinemap.core.types import Modality
from spinemap.slicer_ui.mrml import layouts, projected_lines, references
from spinemap.slicer_ui.mrml.coordinates import LPS_TO_RAS_SIGNS, to_world_points
from spinemap.slicer_ui.protocols import DisplayableNode, MarkupsNode, SliceNode, VolumeNode

_REORIENTED_ATTRIBUTE = "SpineMap.Turned"
_PRIMARY_SEGMENTATION_ROLES = ("segmentation", "bodies", "regions")  # the first that exists is visible by default


def show_result(volume: VolumeNode, centroid_node: MarkupsNode, kind: Modality) -> None:
    """Show `volume` in the layout of the modality `kind`, with the result of `centroid_node` and no other result."""
    _prepare_views(volume, kind, centroid_node)
    slicer.util.setSliceViewerLayers(background=volume)
    set_overlay_visible(centroid_node, True)


def show_image(volume: VolumeNode, kind: Modality) -> None:
    """Show `volume` in the layout of the modality `kind`, fitted to the views and without any result."""
    _prepare_views(volume, kind, None)
    slicer.util.setSliceViewerLayers(background=volume, fit=True)


def show_2d_image(volume: VolumeNode) -> None:
    """Show the single-slice `volume`, fitted to the view."""
    align_view_to_image(volume)
    slicer.util.setSliceViewerLayers(background=volume, fit=True)


def _prepare_views(volume: VolumeNode, kind: Modality, shown_centroid_node: MarkupsNode | None) -> None:
    for centroid_node in references.get_all_centroid_nodes():
        if centroid_node is not shown_centroid_node:
            set_overlay_visible(centroid_node, False)
    if spine_view := _find_spine_view():
        references.set_referenced_node(spine_view, references.RESULT_ROLE, None)
        layouts.get_composite_node(layouts.SPINE_VIEW).SetLabelVolumeID(None)
    layouts.show_modality_layout(kind)
    for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        _reset_orientation(view)
    if kind is Modality.XRAY:
        align_view_to_image(volume)


def is_overlay_visible(centroid_node: MarkupsNode) -> bool:
    """Return whether the result of `centroid_node` has not been hidden by `set_overlay_visible`."""
    return not centroid_node.GetAttribute(references.HIDDEN_ATTRIBUTE)


def set_overlay_visible(centroid_node: MarkupsNode, is_visible: bool) -> None:
    """Hide all nodes of the result of `centroid_node`, or if `is_visible`, show those that were visible before."""
    if is_visible:
        for node in get_nodes_to_reveal(centroid_node):
            node.SetDisplayVisibility(True)
            node.RemoveAttribute(references.HIDDEN_ATTRIBUTE)
        projected_lines.update_lines()
    else:
        # The nodes are found through their references, because painting moves a segmentation out of its folder.
        for node in references.get_result_nodes(centroid_node):
            references.hide_with_result(node)
    spine_view = _find_spine_view()
    if spine_view and references.get_referenced_node(spine_view, references.RESULT_ROLE) is centroid_node:
        layouts.get_composite_node(layouts.SPINE_VIEW).SetLabelOpacity(float(is_visible))


def get_nodes_to_reveal(centroid_node: MarkupsNode) -> list[DisplayableNode]:
    """Return the nodes of the result of `centroid_node` that must be made visible to show the result."""
    result_nodes = references.get_result_nodes(centroid_node)
    hidden_nodes = [node for node in result_nodes if node.GetAttribute(references.HIDDEN_ATTRIBUTE)]
    if hidden_nodes or centroid_node.GetDisplayVisibility():
        return hidden_nodes
    # The whole result is hidden, with no record of which nodes were visible.
    segmentations = (references.get_referenced_node(centroid_node, role) for role in _PRIMARY_SEGMENTATION_ROLES)
    return [centroid_node, *[cast(DisplayableNode, node) for node in segmentations if node][:1]]


def compute_point_spacing(node: MarkupsNode) -> float:
    """Return the median distance between consecutive control points of `node`, which has at least two."""
    points_world = slicer.util.arrayFromMarkupsControlPoints(node, world=True)
    return float(np.median(np.linalg.norm(np.diff(points_world, axis=0), axis=1)))


def align_view_to_axes(view_name: str, node: DisplayableNode, center_lps_mm: np.ndarray, axes: np.ndarray) -> None:
    """Centre the slice view `view_name` on a point, and rotate its standard orientation into an anatomical frame.

    Args:
        view_name: A key of `layouts.ORIENTATIONS`.
        node: The node in whose local coordinates the point and the frame are given.
        center_lps_mm: The point.
        axes: The left, posterior and superior unit vectors of the frame, as columns.
    """
    view = layouts.get_slice_view(view_name)
    center_world, *axis_ends = to_world_points(node, center_lps_mm + np.vstack([np.zeros(3), axes.T]))
    preset = slicer.util.arrayFromVTKMatrix(view.GetSliceOrientationPreset(layouts.ORIENTATIONS[view_name]))
    with slicer.util.NodeModify(view):
        _set_view_axes(view, ((axis_ends - center_world).T * LPS_TO_RAS_SIGNS) @ preset)
        _center_view(view, center_world)


def align_view_to_image(volume: VolumeNode, view_name: str = layouts.AXIAL_VIEW) -> None:
    """Rotate the view `view_name` so that the first pixel row of `volume` is at the top.

    An EXIF orientation can change which row is first.
    """
    view = layouts.get_slice_view(view_name)
    view.SetOrientation("Axial")
    view.SetAttribute(_REORIENTED_ATTRIBUTE, "yes")
    if volume.GetParentTransformNode():  # keep the orientation that the user's transform gives
        return
    directions = vtk.vtkMatrix4x4()
    volume.GetIJKToRASDirectionMatrix(directions)
    right, down = slicer.util.arrayFromVTKMatrix(directions)[:3, :2].T
    if not np.allclose(_get_view_axes(view)[:, :2].T, [right, -down]):
        _set_view_axes(view, np.column_stack([right, -down, np.cross(right, -down)]))


def fit_view(view_name: str, points_world: np.ndarray, margin_mm: float) -> None:
    """Centre the slice view `view_name` on `points_world`, and zoom it to show them all with `margin_mm` around them.

    The view keeps its orientation, and moves to the median depth of the points.
    """
    view = layouts.get_slice_view(view_name)
    axes = _get_view_axes(view)
    points_view = points_world @ axes
    lower, upper = points_view.min(axis=0)[:2], points_view.max(axis=0)[:2]
    size_px = np.array(view.GetDimensions()[:2])
    mm_per_px = ((upper - lower + 2 * margin_mm) / size_px).max()
    with slicer.util.NodeModify(view):
        view.SetFieldOfView(mm_per_px * size_px[0], mm_per_px * size_px[1], view.GetFieldOfView()[2])
        _center_view(view, axes @ [*(lower + upper) / 2, np.median(points_view[:, 2])])


def fit_3d_view(points_world: np.ndarray, margin_mm: float) -> None:
    """Point the camera of the first 3D view at `points_world` from anterior, with `margin_mm` around them."""
    camera = slicer.mrmlScene.GetSingletonNode(layouts.THREE_D_VIEW, "vtkMRMLCameraNode")
    if camera is None:
        return
    center_world = (points_world.min(axis=0) + points_world.max(axis=0)) / 2
    radius_mm = np.linalg.norm(points_world - center_world, axis=1).max() + margin_mm
    with slicer.util.NodeModify(camera):
        camera.SetFocalPoint(*center_world)
        camera.SetPosition(*np.add(center_world, (0, radius_mm / np.tan(np.radians(camera.GetViewAngle() / 2)), 0)))
        camera.SetViewUp(0, 0, 1)
        camera.SetParallelScale(radius_mm)
    camera.ResetClippingRange()


def show_sagittal_slice(centroid_node: MarkupsNode, left_mm: float) -> None:
    """Show the sagittal slice at the LPS x coordinate `left_mm`, in the local coordinates of `centroid_node`."""
    _, anterior, superior = slicer.util.arrayFromMarkupsControlPoints(centroid_node).mean(axis=0)
    align_view_to_axes(layouts.SAGITTAL_VIEW, centroid_node, np.array([left_mm, -anterior, superior]), np.eye(3))


def start_markup_placement(node: MarkupsNode) -> None:
    """Start place mode, so that the next click in a view adds a control point to `node`.

    The spine view is excluded unless `node` has been assigned to it, because its plane lies outside the scan.
    """
    layouts.assign_default_views(node, layouts.SCAN_VIEWS)
    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    selection.SetReferenceActivePlaceNodeClassName(node.GetClassName())
    selection.SetActivePlaceNodeID(node.GetID())
    slicer.mrmlScene.GetNodeByID("vtkMRMLInteractionNodeSingleton").SwitchToSinglePlaceMode()


def _find_spine_view() -> SliceNode | None:
    return cast(SliceNode | None, slicer.mrmlScene.GetSingletonNode(layouts.SPINE_VIEW, "vtkMRMLSliceNode"))


def _get_view_axes(view: SliceNode) -> np.ndarray:
    return slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, :3]


def _set_view_axes(view: SliceNode, axes_world: np.ndarray) -> None:
    to_world = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())
    to_world[:3, :3] = axes_world
    slicer.util.updateVTKMatrixFromArray(view.GetSliceToRAS(), to_world)
    view.UpdateMatrices()
    view.SetAttribute(_REORIENTED_ATTRIBUTE, "yes")


def _center_view(view: SliceNode, center_world: Sequence[float] | np.ndarray) -> None:
    view.SetSliceOrigin(0, 0, 0)  # undo the user's panning
    view.JumpSliceByCentering(*center_world)


def _reset_orientation(view: SliceNode) -> None:
    if view.GetAttribute(_REORIENTED_ATTRIBUTE):
        view.RemoveAttribute(_REORIENTED_ATTRIBUTE)
        view.SetOrientationToDefault()
