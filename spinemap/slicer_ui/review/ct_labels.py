"""The level labels that a CT result shows on its segments and centroids. The edit state is their only source."""

from dataclasses import replace

import numpy as np

from spinemap.core.geometry import transform_points
from spinemap.core.levels import Level
from spinemap.core.structures import Structure
from spinemap.ct.editing.resegmentation import CENTROID_TOLERANCE_MM, LabeledCentroids
from spinemap.ct.editing.state import EditableVertebra, EditState
from spinemap.slicer_ui.mrml import nodes
from spinemap.slicer_ui.mrml.volumes import LPS_TO_RAS
from spinemap.slicer_ui.protocols import MarkupsNode, SegmentationNode

# Segment Editor's Undo restores a segment's tags with its voxels, so this tag tells which centroids they belong to.
_CENTROID_TAG = "SpineMap.Centroid"


def write_labels(segmentation: SegmentationNode, centroid_node: MarkupsNode, edit_state: EditState) -> None:
    """Name the segments of `segmentation` from `edit_state`, and write their centroids to `centroid_node`."""
    structures = _get_structures(segmentation, edit_state)
    nodes.set_segment_properties(segmentation, structures)
    vertebrae = [vertebra for vertebra in edit_state.vertebrae if vertebra.key in structures]
    _write_centroid_tags(segmentation, edit_state)
    nodes.write_points(centroid_node, [(vertebra.level.name, vertebra.centroid_lps_mm) for vertebra in vertebrae])


def restore_labels(segmentation: SegmentationNode, centroid_node: MarkupsNode, edit_state: EditState) -> None:
    """Reset to `edit_state` the edited labels of `centroid_node`, and the names that Undo left in `segmentation`."""
    nodes.restore_segment_properties(segmentation, _get_structures(segmentation, edit_state))
    _write_centroid_tags(segmentation, edit_state)  # absent in the scenes of earlier releases
    for index in range(centroid_node.GetNumberOfControlPoints()):
        point_lps_mm = transform_points(LPS_TO_RAS, np.array(centroid_node.GetNthControlPointPosition(index)))
        name = _find_level_name(edit_state, point_lps_mm)
        if name and centroid_node.GetNthControlPointLabel(index) != name:
            centroid_node.SetNthControlPointLabel(index, name)


def find_reverted_state(segmentation: SegmentationNode, edit_state: EditState) -> EditState | None:
    """Return `edit_state` with the vertebrae that Segment Editor's Undo or Redo has restored in `segmentation`.

    Returns:
        None unless the segments predate a centroid edit. The remaining vertebrae keep their grades and reference level.
    """
    segments = segmentation.GetSegmentation()
    tags = {key: nodes.get_segment_tag(segments.GetSegment(key), _CENTROID_TAG) for key in segments.GetSegmentIDs()}
    known_vertebrae = {vertebra.key: vertebra for vertebra in edit_state.vertebrae}
    if all(tags.get(key) in (None, "", tag) for key, tag in _format_centroid_tags(edit_state).items()):
        return None
    min_confidence = min(vertebra.confidence for vertebra in edit_state.vertebrae)
    vertebrae_by_tag: dict[str, EditableVertebra] = {}
    for key, tag in tags.items():
        if tag and tag not in vertebrae_by_tag:  # a cloned segment repeats the tag of its original
            _, volume_mm3, x, y, z = map(float, tag.split())
            # C1 is a placeholder until the sequence is relabelled.
            vertebra = known_vertebrae.get(key) or EditableVertebra(key, Level.C1, (x, y, z), min_confidence, 0)
            vertebrae_by_tag[tag] = replace(vertebra, centroid_lps_mm=(x, y, z), volume_mm3=volume_mm3)
    vertebrae = sorted(vertebrae_by_tag.values(), key=lambda vertebra: -vertebra.centroid_lps_mm[2])
    return edit_state.replace_vertebrae(vertebrae)


def read_centroids(centroid_node: MarkupsNode, stored_state: EditState, edit_state: EditState) -> LabeledCentroids:
    """Return the level name and LPS position of each point of `centroid_node`, ignoring edits to its label.

    The centroids of deleted segments, which are in `stored_state` but not in `edit_state`, are omitted.
    """
    deleted_names = {level.name for level in set(stored_state.levels) - set(edit_state.levels)}
    centroids = [
        (_find_level_name(stored_state, point) or label, point) for label, point in nodes.read_points(centroid_node)
    ]
    return [(name, point) for name, point in centroids if name not in deleted_names]


def _format_centroid_tags(edit_state: EditState) -> dict[str, str]:
    """Return the vertebra count, volume and centroid of each vertebra as text, by key."""
    return {
        vertebra.key: " ".join(
            f"{value:.3f}" for value in (len(edit_state.vertebrae), vertebra.volume_mm3, *vertebra.centroid_lps_mm)
        )
        for vertebra in edit_state.vertebrae
    }


def _write_centroid_tags(segmentation: SegmentationNode, edit_state: EditState) -> None:
    for key, tag in _format_centroid_tags(edit_state).items():
        segment = segmentation.GetSegmentation().GetSegment(key)
        if segment and nodes.get_segment_tag(segment, _CENTROID_TAG) != tag:
            segment.SetTag(_CENTROID_TAG, tag)


def _find_level_name(edit_state: EditState, point_lps_mm: np.ndarray) -> str | None:
    distances_mm = np.linalg.norm(edit_state.centroids_lps_mm - point_lps_mm, axis=1)
    return edit_state.levels[distances_mm.argmin()].name if distances_mm.min() <= CENTROID_TOLERANCE_MM else None


def _get_structures(segmentation: SegmentationNode, edit_state: EditState) -> dict[str, Structure]:
    existing_ids = segmentation.GetSegmentation().GetSegmentIDs()
    return {
        vertebra.key: Structure.from_level(vertebra.level)
        for vertebra in edit_state.vertebrae
        if vertebra.key in existing_ids
    }
