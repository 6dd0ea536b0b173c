"""Creation, reading and editing of segmentation and markups nodes.

Images and points are in the volume's local coordinate system, without its parent transform.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import SimpleITK as sitk
import slicer
import vtk

from spinemap.core.errors import SpineMapError
from spinemap.core.geometry import BoundingBox, transform_points
from spinemap.core.levels import Level
from spinemap.core.structures import Structure
from spinemap.core.types import Annotation, Modality
from spinemap.io.segment_names import select_vertebra_segments
from spinemap.io.segments import create_named_mask
from spinemap.slicer_ui.mrml import labelmaps, references
from spinemap.slicer_ui.mrml.volumes import LPS_TO_RAS, add_volume, read_volume_image
from spinemap.slicer_ui.protocols import DisplayableNode, MarkupsNode, SegmentationNode, Vector, VolumeNode, VtkSegment

LabeledPoints = Iterable[tuple[str, Vector]]
HIP_COUNT = 2
HANDLE_COLOR = 1, 0.94, 0.47
ANGLE_COLOR = 0.35, 0.86, 1
_SEGMENTATIONS_LOGIC = slicer.vtkSlicerSegmentationsModuleLogic
_LABEL_MAP_CLASS = "vtkMRMLLabelMapVolumeNode"
_ASSIGNED_NAME_TAG = "SpineMap.Name"


def create_hierarchy_group(nodes: Sequence[DisplayableNode], volume: VolumeNode) -> None:
    """Move `nodes` into a new, collapsed subject hierarchy folder that is named after `volume`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    name = slicer.mrmlScene.GenerateUniqueName(f"{volume.GetName()} SpineMap")
    group_item = hierarchy.CreateFolderItem(hierarchy.GetSceneItemID(), name)
    for node in nodes:
        item = hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(group_item, node)
        hierarchy.SetItemParent(item, group_item)
    hierarchy.SetItemExpanded(group_item, False)


def get_or_create_result_node[NodeT: DisplayableNode](
    centroid_node: MarkupsNode, role: str, create_node: Callable[[], NodeT]
) -> NodeT:
    """Return the node with `role` in the result of `centroid_node`, calling `create_node` if there is none.

    A new node joins the result's subject hierarchy folder, and is hidden while the result is.
    """
    node = cast(NodeT | None, references.get_referenced_node(centroid_node, role))
    if node is None:
        node = create_node()
        references.set_referenced_node(centroid_node, role, node)
        move_to_hierarchy_group(node, centroid_node)
        if centroid_node.GetAttribute(references.HIDDEN_ATTRIBUTE):
            references.hide_with_result(node)
    return node


def move_to_hierarchy_group(node: DisplayableNode, sibling_node: DisplayableNode) -> None:
    """Move `node` into the subject hierarchy folder that contains `sibling_node`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    group_item = hierarchy.GetItemParent(hierarchy.GetItemByDataNode(sibling_node)) or hierarchy.GetSceneItemID()
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(group_item, node), group_item)


def regroup_segmentations(centroid_node: MarkupsNode, volume: VolumeNode) -> None:
    """Move back the segmentations of the result of `centroid_node` that Segment Editor has put beside `volume`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    volume_item = hierarchy.GetItemByDataNode(volume)
    volume_parent_item = hierarchy.GetItemParent(volume_item) if volume_item else hierarchy.GetSceneItemID()
    for node in references.get_result_nodes(centroid_node):
        item = hierarchy.GetItemByDataNode(node)
        if node.IsA("vtkMRMLSegmentationNode") and item and hierarchy.GetItemParent(item) == volume_parent_item:
            move_to_hierarchy_group(node, centroid_node)


def remove_volume_and_results(volume: VolumeNode, kind: Modality) -> None:
    """Remove `volume` and its results of the modality `kind` from the scene."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if not slicer.mrmlScene.IsNodePresent(volume):
        return
    centroid_nodes = references.find_centroid_nodes(volume, kind)
    group_items = {
        hierarchy.GetItemParent(hierarchy.GetItemByDataNode(centroid_node)) for centroid_node in centroid_nodes
    }
    for centroid_node in centroid_nodes:
        for node in references.get_result_nodes(centroid_node):
            remove_node(node)
    remove_node(volume)
    for group_item in group_items - {0, hierarchy.GetSceneItemID()}:
        if not hierarchy.GetNumberOfItemChildren(group_item):  # the user may have added other nodes to the group
            hierarchy.RemoveItem(group_item)


def remove_node(node: DisplayableNode) -> None:
    """Remove `node` and its display nodes from the scene and the subject hierarchy."""
    scene, hierarchy = slicer.mrmlScene, slicer.mrmlScene.GetSubjectHierarchyNode()
    display_nodes = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
    if item := hierarchy.GetItemByDataNode(node):
        hierarchy.RemoveItem(item, False)
    for scene_node in (node, *display_nodes):
        if scene.IsNodePresent(scene_node):
            scene.RemoveNode(scene_node)
    if node.IsA("vtkMRMLSegmentationNode"):
        labelmaps.remove_segments_except(cast(SegmentationNode, node))  # much faster than the node's destructor


def add_empty_segmentation(volume: VolumeNode, name_suffix: str) -> SegmentationNode:
    """Add an empty segmentation on the grid of `volume`, named after the volume and `name_suffix`."""
    node = cast(SegmentationNode, _add_node("vtkMRMLSegmentationNode", volume, name_suffix))
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    return node


def add_outline_segmentation(volume: VolumeNode, name_suffix: str) -> SegmentationNode:
    """Add an empty segmentation that has no fill in slice views, named after `volume` and `name_suffix`."""
    node = add_empty_segmentation(volume, name_suffix)
    node.GetDisplayNode().SetOpacity2DFill(0)
    return node


def add_segmentation(
    labels: sitk.Image, volume: VolumeNode, name_suffix: str
) -> tuple[SegmentationNode, dict[Level, str]]:
    """Add a segmentation on `volume` with a named, coloured and coded segment for each VerSe value in `labels`.

    Returns:
        The node, which is named after `volume` and `name_suffix`, and the segment ID of each level.
    """
    node = add_empty_segmentation(volume, name_suffix)
    with _create_temporary_label_node(BoundingBox.from_mask(labels).crop_image(labels), node) as source:
        if not _SEGMENTATIONS_LOGIC.ImportLabelmapToSegmentationNode(source, node):
            raise RuntimeError("Slicer could not import the label map.")
    segments = node.GetSegmentation()
    ids_by_label_value = {
        segments.GetSegment(segment_id).GetLabelValue(): segment_id for segment_id in segments.GetSegmentIDs()
    }
    segment_ids = {level: ids_by_label_value[level.value] for level in Level if level.value in ids_by_label_value}
    set_segment_properties(node, {segment_id: Structure.from_level(level) for level, segment_id in segment_ids.items()})
    return node, segment_ids


def set_segment_properties(node: SegmentationNode, structures: Mapping[str, Structure]) -> None:
    """Set the name, colour, terminology and order of the segments of `node` from `structures`, by segment ID."""
    segments = node.GetSegmentation()
    with slicer.util.NodeModify(node):
        for index, (segment_id, structure) in enumerate(structures.items()):
            segment = segments.GetSegment(segment_id)
            segment.SetName(structure.name)
            segment.SetTag(_ASSIGNED_NAME_TAG, structure.name)
            segment.SetColor(structure.color)
            segment.SetTerminology(structure.terminology_entry)
            segment.SetNameAutoGenerated(False)
            segment.SetColorAutoGenerated(False)
            segments.SetSegmentIndex(segment_id, index)


def restore_segment_properties(node: SegmentationNode, structures: Mapping[str, Structure]) -> None:
    """Apply `structures`, by segment ID, again if Segment Editor's Undo has brought back earlier names in `node`.

    Undo restores a segment's name together with its tags, whereas a manual rename changes only the name. If any segment
    was renamed manually, nothing is changed.
    """
    names, assigned_names = [], []
    for segment in map(node.GetSegmentation().GetSegment, structures):
        names.append(segment.GetName())
        assigned_names.append(get_segment_tag(segment, _ASSIGNED_NAME_TAG))
    if names == assigned_names != [structure.name for structure in structures.values()]:
        set_segment_properties(node, structures)


def get_segment_tag(segment: VtkSegment, name: str) -> str:
    """Return the value of the tag `name` of `segment`, or an empty string."""
    value = vtk.reference("")
    segment.GetTag(name, value)
    return value.get()


def read_segments(node: SegmentationNode, segment_ids: Sequence[str], volume: VolumeNode) -> sitk.Image:
    """Return the segments of `node`, numbered from 1 in the order of `segment_ids`, on a crop of the `volume` grid."""
    empty_error = SpineMapError(f"'{node.GetName()}' has no voxels in the required segments.")
    extent = slicer.vtkSegmentation.EXTENT_UNION_OF_EFFECTIVE_SEGMENTS
    with _remove_node_on_exit(slicer.mrmlScene.AddNewNodeByClass(_LABEL_MAP_CLASS)) as labels:
        exported = segment_ids and _SEGMENTATIONS_LOGIC.ExportSegmentsToLabelmapNode(
            node, _to_vtk_string_array(segment_ids), labels, volume, extent
        )
        voxels = labels.GetImageData()
        if not exported or voxels is None or not voxels.GetNumberOfPoints():
            raise empty_error
        label_image = read_volume_image(labels)
    if not sitk.GetArrayViewFromImage(label_image).any():
        raise empty_error
    return sitk.Cast(BoundingBox.from_mask(label_image).crop_image(label_image), sitk.sitkUInt8)


def read_mask(node: SegmentationNode, volume: VolumeNode) -> sitk.Image:
    """Return the visible segments of `node` on the grid of `volume`, except those named as non-vertebral structures."""
    visible_ids = node.GetDisplayNode().GetVisibleSegmentIDs()
    segments = [node.GetSegmentation().GetSegment(segment_id) for segment_id in visible_ids]
    selected_indices, are_names_certain = select_vertebra_segments([segment.GetName() for segment in segments])
    mask = read_segments(node, [visible_ids[index] for index in selected_indices], volume)
    values = [segments[index].GetLabelValue() for index in selected_indices]
    if len(set(values)) == len(values):  # another tool's label values identify unnamed vertebrae
        mask = sitk.ChangeLabel(sitk.Cast(mask, sitk.sitkUInt16), dict(enumerate(values, start=1)))
    else:
        values = list(range(1, len(selected_indices) + 1))
    names = {value: segments[index].GetName() for value, index in zip(values, selected_indices, strict=True)}
    return create_named_mask(mask, names, are_names_certain).to_image()


def write_segments(node: SegmentationNode, segment_ids: Sequence[str], instance_labels: sitk.Image) -> None:
    """Set the segments `segment_ids` of `node` to the labels 1, 2, ... of `instance_labels`, and change no others."""
    segments = node.GetSegmentation()
    for segment_id in segment_ids:
        if segment_id not in segments.GetSegmentIDs():
            segments.AddEmptySegment(segment_id)
    with _create_temporary_label_node(instance_labels, node) as source:
        if not _SEGMENTATIONS_LOGIC.ImportLabelmapToSegmentationNode(source, node, _to_vtk_string_array(segment_ids)):
            raise RuntimeError("Slicer could not update the segments.")


def replace_segments(node: SegmentationNode, names: Sequence[str], instance_labels: sitk.Image) -> None:
    """Replace all segments of `node` with yellow segments `names`, from the labels 1, 2, ... of `instance_labels`."""
    labelmaps.remove_segments_except(node)
    for name in names:
        node.GetSegmentation().AddEmptySegment(name, name, HANDLE_COLOR)
    if names:
        write_segments(node, names, instance_labels)


def add_point_list(volume: VolumeNode, name_suffix: str) -> MarkupsNode:
    """Add an empty point list with visible labels, named after `volume` and `name_suffix`."""
    node = cast(MarkupsNode, _add_node(references.POINT_LIST_CLASS, volume, name_suffix))
    node.GetDisplayNode().SetSelectedColor(1, 1, 1)
    node.GetDisplayNode().SetGlyphScale(1.5)
    return node


def add_unlabeled_point_list(volume: VolumeNode, name_suffix: str) -> MarkupsNode:
    """Add an empty list of handles, named after `volume` and `name_suffix`.

    The labels are hidden, because so many would obscure the image.
    """
    node = add_point_list(volume, name_suffix)
    node.GetDisplayNode().SetPointLabelsVisibility(False)
    node.GetDisplayNode().SetSelectedColor(*HANDLE_COLOR)
    return node


def add_hip_point_list(volume: VolumeNode) -> MarkupsNode:
    """Add an empty point list for the two hip centres on `volume`. Place mode lasts until it has both."""
    node = add_point_list(volume, references.HIP_CENTERS_ROLE)
    node.SetRequiredNumberOfControlPoints(HIP_COUNT)
    node.SetControlPointLabelFormat("hip")
    node.GetDisplayNode().SetSelectedColor(*ANGLE_COLOR)
    node.GetDisplayNode().SetPropertiesLabelVisibility(False)
    return node


def add_annotation_node(volume: VolumeNode, name: str, annotation: Annotation) -> MarkupsNode:
    """Add a locked, empty markups node of the type of `annotation`, named after `volume` and `name`."""
    node = cast(MarkupsNode, _add_node(f"vtkMRMLMarkups{annotation.markup_type}Node", volume, name))
    node.SetLocked(True)
    display = node.GetDisplayNode()
    display.SetVisibility(annotation.is_visible_by_default)
    display.SetPropertiesLabelVisibility(False)
    display.SetSelectedColor(*ANGLE_COLOR)
    display.SetGlyphScale(0.4)
    display.SetLineThickness(0.8)
    return node


def write_points(node: MarkupsNode, points_lps_mm: LabeledPoints) -> None:
    """Replace the control points of `node` with the (label, position) pairs `points_lps_mm`."""
    with slicer.util.NodeModify(node):
        node.RemoveAllControlPoints()
        for label, point in points_lps_mm:
            node.AddControlPoint(transform_points(LPS_TO_RAS, np.array(point)), label)
    display = node.GetDisplayNode()
    display.SetActiveComponent(display.ComponentNone, -1)  # the index under the pointer may now be another point's


def lock_points(node: MarkupsNode) -> None:
    """Prevent dragging the points of `node`. Unlike those of a locked node, they can still be clicked."""
    with slicer.util.NodeModify(node):
        node.SetLocked(False)
        for index in range(node.GetNumberOfControlPoints()):
            node.SetNthControlPointLocked(index, True)


def show_only_points(node: MarkupsNode, is_shown: Callable[[str], bool]) -> None:
    """Show the control points of `node` whose label satisfies `is_shown`. The others cannot be seen or dragged."""
    with slicer.util.NodeModify(node):
        for index in range(node.GetNumberOfControlPoints()):
            is_visible = is_shown(node.GetNthControlPointLabel(index))
            if node.GetNthControlPointVisibility(index) != is_visible:
                node.SetNthControlPointVisibility(index, is_visible)


def read_points(node: MarkupsNode) -> list[tuple[str, np.ndarray]]:
    """Return the label and the LPS position, in mm, of each control point of `node` whose position is defined."""
    points = []
    for index in range(node.GetNumberOfControlPoints()):
        if node.GetNthControlPointPositionStatus(index) == node.PositionDefined:
            point_ras = np.array(node.GetNthControlPointPosition(index))
            points.append((node.GetNthControlPointLabel(index), transform_points(LPS_TO_RAS, point_ras)))
    return points


def _add_node(node_class: str, volume: VolumeNode, name_suffix: str) -> DisplayableNode:
    """Add a node with a unique name. Nodes are never reused, so that a second run cannot overwrite manual edits."""
    name = slicer.mrmlScene.GenerateUniqueName(f"{volume.GetName()} {name_suffix}")
    with _keep_active_place_node():
        node: DisplayableNode = slicer.mrmlScene.AddNewNodeByClass(node_class, name)
    node.CreateDefaultDisplayNodes()
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    return node


@contextmanager
def _keep_active_place_node() -> Iterator[None]:
    """Restore the node that receives the user's clicks in place mode, because Slicer selects each new markups node."""
    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    class_name, node_id = selection.GetActivePlaceNodeClassName(), selection.GetActivePlaceNodeID()
    with slicer.util.NodeModify(selection):
        yield
        if selection.GetActivePlaceNodeID() != node_id:
            selection.SetReferenceActivePlaceNodeClassName(class_name)
            selection.SetReferenceActivePlaceNodeID(node_id)


@contextmanager
def _create_temporary_label_node(labels: sitk.Image, segmentation: SegmentationNode) -> Iterator[VolumeNode]:
    with _remove_node_on_exit(add_volume(labels, "labels", _LABEL_MAP_CLASS)) as node:
        node.SetAndObserveTransformNodeID(segmentation.GetTransformNodeID())
        yield node


@contextmanager
def _remove_node_on_exit(node: VolumeNode) -> Iterator[VolumeNode]:
    try:
        yield node
    finally:
        color_node = node.GetDisplayNode().GetColorNode() if node.GetNumberOfDisplayNodes() else None
        slicer.mrmlScene.RemoveNode(node)
        if color_node and not color_node.GetSingletonTag():  # each export creates a new colour table
            slicer.mrmlScene.RemoveNode(color_node)


def _to_vtk_string_array(values: Sequence[str]) -> "vtk.vtkStringArray":
    array = vtk.vtkStringArray()
    for value in values:
        array.InsertNextValue(value)
    return array
