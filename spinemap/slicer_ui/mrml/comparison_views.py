"""The side-by-side layout of a comparison, with the baseline in the red view and the follow-up in the yellow view.

Each function takes the results as their centroid nodes, baseline first. The previous display state is stored in node
attributes, so that it can be restored in a scene that was saved during a comparison.
"""

import json
from collections.abc import Sequence
from typing import cast

import numpy as np
import slicer

from spinemap.core.types import Modality
from spinemap.slicer_ui.mrml import layouts, projected_lines, references, views
from spinemap.slicer_ui.protocols import MarkupsNode, VolumeNode

COMPARISON_VIEW_NAMES = layouts.AXIAL_VIEW, layouts.SAGITTAL_VIEW
CT_MARGIN_MM = 45.0
XRAY_MARGIN_SPACINGS = 2  # in centroid spacings, because a radiograph may be uncalibrated
_HIDDEN_VIEW_NAME = layouts.CORONAL_VIEW  # absent from the layout; a node without view IDs shows in all views
_PREVIOUS_STATE_ATTRIBUTE = "SpineMap.BeforeComparing"


def is_comparing() -> bool:
    """Return whether the views show a comparison."""
    layout = layouts.get_layout_node()
    return bool(layout and layout.GetAttribute(_PREVIOUS_STATE_ATTRIBUTE))


def show_comparison_layout(centroid_nodes: Sequence[MarkupsNode], level_names: Sequence[Sequence[str]]) -> None:
    """Show the results of `centroid_nodes` side by side, each fitted to its entry in `level_names`."""
    layout = layouts.get_layout_node()
    if layout and not is_comparing():
        layout.SetAttribute(_PREVIOUS_STATE_ATTRIBUTE, str(layout.GetViewArrangement()))
    layouts.show_layout(slicer.vtkMRMLLayoutNode.SlicerLayoutSideBySideView)
    for view_name, centroid_node, names in zip(COMPARISON_VIEW_NAMES, centroid_nodes, level_names, strict=True):
        volume = cast(VolumeNode, references.get_referenced_node(centroid_node, references.VOLUME_ROLE))
        layouts.get_composite_node(view_name).SetBackgroundVolumeID(volume.GetID())
        if centroid_node.GetAttribute(references.MODALITY_ATTRIBUTE) == Modality.CT:
            layouts.get_slice_view(view_name).SetOrientation("Sagittal")
            margin_mm = CT_MARGIN_MM
        else:
            views.align_view_to_image(volume, view_name)
            margin_mm = XRAY_MARGIN_SPACINGS * views.compute_point_spacing(centroid_node)
        views.fit_view(view_name, np.array([_get_world_position(centroid_node, name) for name in names]), margin_mm)
    assign_comparison_views(centroid_nodes)


def assign_comparison_views(centroid_nodes: Sequence[MarkupsNode]) -> None:
    """Restrict each result of `centroid_nodes` to its own view, and hide all other results from both views."""
    view_names = dict(zip(centroid_nodes, COMPARISON_VIEW_NAMES, strict=True))
    for centroid_node in references.get_all_centroid_nodes():
        nodes_to_reveal = views.get_nodes_to_reveal(centroid_node) if centroid_node in view_names else []
        for node in references.get_result_nodes(centroid_node):
            display = node.GetDisplayNode()
            if display is None or node.IsA("vtkMRMLVolumeNode"):
                continue
            if not display.GetAttribute(_PREVIOUS_STATE_ATTRIBUTE):
                view_ids = list(map(display.GetNthViewNodeID, range(display.GetNumberOfViewNodeIDs())))
                previous_state = {"views": view_ids, "hidden": node in nodes_to_reveal}
                display.SetAttribute(_PREVIOUS_STATE_ATTRIBUTE, json.dumps(previous_state))
                if node in nodes_to_reveal:
                    display.SetVisibility(True)
            previous_ids = json.loads(display.GetAttribute(_PREVIOUS_STATE_ATTRIBUTE) or "")["views"]
            is_shown = centroid_node in view_names and (not previous_ids or _has_sagittal_view(previous_ids))
            display.SetViewNodeIDs([layouts.get_view_id(view_names[centroid_node] if is_shown else _HIDDEN_VIEW_NAME)])
    projected_lines.update_lines()


def jump_to_levels(centroid_nodes: Sequence[MarkupsNode], level_names: Sequence[str]) -> None:
    """Centre the view of each result of `centroid_nodes` on the corresponding level in `level_names`."""
    for view_name, centroid_node, name in zip(COMPARISON_VIEW_NAMES, centroid_nodes, level_names, strict=True):
        layouts.get_slice_view(view_name).JumpSliceByCentering(*_get_world_position(centroid_node, name))


def restore_layout() -> None:
    """Restore the layout, the views and the visibility of each result to their state before the comparison."""
    for display in slicer.util.getNodesByClass("vtkMRMLDisplayNode"):
        if previous_state := json.loads(display.GetAttribute(_PREVIOUS_STATE_ATTRIBUTE) or "{}"):
            display.SetViewNodeIDs(previous_state["views"])
            display.SetVisibility(display.GetVisibility() and not previous_state["hidden"])
            display.RemoveAttribute(_PREVIOUS_STATE_ATTRIBUTE)
    layout = layouts.get_layout_node()
    if layout and (layout_id := layout.GetAttribute(_PREVIOUS_STATE_ATTRIBUTE)):
        layouts.register_layout()
        layouts.show_layout(int(layout_id))
        layout.RemoveAttribute(_PREVIOUS_STATE_ATTRIBUTE)
        for name in COMPARISON_VIEW_NAMES:
            layouts.get_slice_view(name).SetOrientationToDefault()


def _has_sagittal_view(view_ids: Sequence[str]) -> bool:
    return any(layouts.get_view_id(name) in view_ids for name in (layouts.SAGITTAL_VIEW, layouts.SPINE_VIEW))


def _get_world_position(centroid_node: MarkupsNode, name: str) -> Sequence[float]:
    return centroid_node.GetNthControlPointPositionWorld(centroid_node.GetControlPointIndexByLabel(name))
