"""The node references that link a result's nodes.

The centroid point list is the result's root node: it refers to all the other nodes and stores the modality.
"""

from typing import cast

import slicer

from spinemap.core.types import Modality
from spinemap.slicer_ui.protocols import DisplayableNode, MarkupsNode, MrmlNode, VolumeNode

MODALITY_ATTRIBUTE = "SpineMap.Kind"
DRAWN_POSITIONS_ATTRIBUTE = "SpineMap.Drawn"  # the positions from which a derived node was last drawn
HIDDEN_ATTRIBUTE = "SpineMap.Hidden"  # marks a node that is hidden only because its whole result is
POINT_LIST_CLASS = "vtkMRMLMarkupsFiducialNode"
VOLUME_ROLE = "volume"
HIP_CENTERS_ROLE = "hip centres"
RESULT_ROLE = "result"  # refers from the spine view to the centroid node of the result that it shows
SOURCE_ROLE = "source"  # refers from a derived volume to its original


def set_referenced_node(owner: MrmlNode, role: str, node: MrmlNode | None) -> None:
    """Make `owner`, such as a result's centroid node, refer to `node` under `role`. None clears the role."""
    owner.SetNodeReferenceID(_get_qualified_role(role), node.GetID() if node else None)


def get_referenced_node(owner: MrmlNode, role: str) -> MrmlNode | None:
    """Return the node that `owner` refers to under `role`, or None if it was never set or has been deleted."""
    return owner.GetNodeReference(_get_qualified_role(role))


def get_source_volume(volume: MrmlNode) -> VolumeNode:
    """Return the volume that `volume` was resampled or reoriented from, or `volume` itself if it is not a copy."""
    return cast(VolumeNode, get_referenced_node(volume, SOURCE_ROLE) or volume)


def get_result_nodes(centroid_node: MarkupsNode) -> list[DisplayableNode]:
    """Return `centroid_node` and all other nodes of its result, except the volume."""
    roles = map(centroid_node.GetNthNodeReferenceRole, range(centroid_node.GetNumberOfNodeReferenceRoles()))
    result_roles = [
        role for role in roles if role.startswith(_get_qualified_role("")) and role != _get_qualified_role(VOLUME_ROLE)
    ]
    referenced_nodes = filter(None, map(centroid_node.GetNodeReference, result_roles))
    return [centroid_node, *(cast(DisplayableNode, node) for node in referenced_nodes)]


def hide_with_result(node: DisplayableNode) -> None:
    """Hide `node` if it is a visible overlay, and mark it to be shown again with the rest of its result."""
    if not node.IsA("vtkMRMLVolumeNode") and node.GetDisplayVisibility():
        node.SetAttribute(HIDDEN_ATTRIBUTE, "yes")
        node.SetDisplayVisibility(False)


def get_all_centroid_nodes() -> list[MarkupsNode]:
    """Return the centroid node of every result in the scene, oldest first."""
    return [node for node in slicer.util.getNodesByClass(POINT_LIST_CLASS) if node.GetAttribute(MODALITY_ATTRIBUTE)]


def find_centroid_nodes(volume: VolumeNode | None, kind: Modality) -> list[MarkupsNode]:
    """Return the centroid nodes of the `kind` results on `volume`, its source or their copies, oldest first."""
    result_volumes = {
        node: get_referenced_node(node, VOLUME_ROLE)
        for node in get_all_centroid_nodes()
        if node.GetAttribute(MODALITY_ATTRIBUTE) == kind
    }
    return [
        node
        for node, result_volume in result_volumes.items()
        if volume and result_volume and get_source_volume(result_volume) is get_source_volume(volume)
    ]


def _get_qualified_role(role: str) -> str:
    """Return the MRML reference role. Saved scenes store it, so no `role`, including annotation names, may change."""
    return f"SpineMap.{role}".replace(" ", "_")
