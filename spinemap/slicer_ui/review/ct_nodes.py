"""The measurement annotations of a CT result, and the views in which each is shown."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np
import slicer

from spinemap.core.geometry import BoundingBox
from spinemap.core.levels import Level
from spinemap.core.types import Annotation
from spinemap.ct.body_shape import HEIGHT_POINT_NAMES
from spinemap.ct.editing.hips import get_hip_centers
from spinemap.ct.editing.state import get_height_points, get_roi_centers
from spinemap.ct.measure.angles import ANGLE_LINE_NAMES
from spinemap.ct.measure.density import rasterize_rois
from spinemap.ct.result import CtResult
from spinemap.slicer_ui.mrml import drawn_points, layouts, nodes, projected_lines, references
from spinemap.slicer_ui.protocols import DisplayableNode, MarkupsNode, SegmentationNode, Vector, VolumeNode

# Saved scenes store these roles, so they must never change.
HEIGHT_POINTS_ROLE = "height points"
ROI_CENTERS_ROLE = "density centres"
DENSITY_ROIS_ROLE = "density regions"

HANDLE_GLYPH_SCALE = 2.0  # in per cent of the view's diagonal
_ANGLE_LINE_ATTRIBUTE = "SpineMap.AngleLine"
# Each point list is projected onto the views in which it can be dragged sensibly.
_CENTROID_VIEWS = layouts.SPINE_VIEW, layouts.SAGITTAL_VIEW, layouts.THREE_D_VIEW
_HANDLE_VIEWS = {HEIGHT_POINTS_ROLE: [layouts.SAGITTAL_VIEW], ROI_CENTERS_ROLE: [layouts.AXIAL_VIEW]}
_EMPTY_LINE = Annotation("Line", np.empty((0, 3)))


class CtAnnotationNodes:
    """The control points, lines and trabecular ROIs that show how a CT result was measured.

    A missing node is created on first use.

    Args:
        centroid_node: The result's centroid point list.
        volume: The result's volume node.
    """

    def __init__(self, centroid_node: MarkupsNode, volume: VolumeNode) -> None:
        self._centroid_node, self._volume = centroid_node, volume

    def get_control_point_node(self, role: str) -> MarkupsNode:
        """Return the point list of `role`, which is `HEIGHT_POINTS_ROLE` or `ROI_CENTERS_ROLE`."""
        node = self._get_or_create_node(role, lambda: nodes.add_unlabeled_point_list(self._volume, role))
        if _project_onto_views(node, _HANDLE_VIEWS[role]):
            node.GetDisplayNode().SetSelectedColor(*nodes.HANDLE_COLOR)
            node.GetDisplayNode().SetGlyphScale(HANDLE_GLYPH_SCALE)
        return node

    @property
    def hip_node(self) -> MarkupsNode:
        """Return the point list of the hip centres."""
        return self._get_or_create_node(references.HIP_CENTERS_ROLE, lambda: nodes.add_hip_point_list(self._volume))

    @property
    def roi_node(self) -> SegmentationNode:
        """Return the segmentation of the trabecular ROIs, which is drawn from their centres and never read back."""
        return self._get_or_create_node(
            DENSITY_ROIS_ROLE, lambda: nodes.add_outline_segmentation(self._volume, DENSITY_ROIS_ROLE)
        )

    def find_edited_hip_centers(self) -> list[np.ndarray] | None:
        """Return the LPS positions of all hip centres if one has been placed, moved or deleted, or else None."""
        node = cast(
            MarkupsNode | None, references.get_referenced_node(self._centroid_node, references.HIP_CENTERS_ROLE)
        )
        return (
            [point for _, point in nodes.read_points(node)] if node and drawn_points.has_edited_points(node) else None
        )

    def find_moved_points(self, role: str) -> dict[str, np.ndarray]:
        """Return the LPS position, by label, of each point of `role` that has moved since it was drawn."""
        node = cast(MarkupsNode | None, references.get_referenced_node(self._centroid_node, role))
        return drawn_points.find_moved_points(node) if node else {}

    def draw_annotations(self, result: CtResult) -> None:
        """Update the height points, the ROI centres, the hip centres and the angle lines from `result`."""
        _project_onto_views(self._centroid_node, _CENTROID_VIEWS)
        drawn_points.write_points_if_changed(self.get_control_point_node(HEIGHT_POINTS_ROLE), get_height_points(result))
        drawn_points.write_points_if_changed(self.get_control_point_node(ROI_CENTERS_ROLE), get_roi_centers(result))
        hip_centers = get_hip_centers(result)
        if hip_centers or references.get_referenced_node(self._centroid_node, references.HIP_CENTERS_ROLE):
            drawn_points.write_points_if_changed(self.hip_node, hip_centers)
        for name, line in result.angle_lines.items():
            is_coronal = "cobb" in name or "coronal" in name
            node = self._get_line_node(
                name, layouts.CORONAL_VIEW if is_coronal else layouts.SPINE_VIEW, nodes.ANGLE_COLOR
            )
            node.SetAttribute(_ANGLE_LINE_ATTRIBUTE, name)
            projected_lines.write_line(node, line.points)
        self._remove_angle_lines_except(result.angle_lines)

    def show_level(self, level: Level | None) -> None:
        """Show only the height points, height lines and ROI of `level`. For None, show every ROI and no handle."""
        level_name = level.name if level else None
        for role in _HANDLE_VIEWS:
            nodes.show_only_points(
                self.get_control_point_node(role), lambda label: label.partition(" ")[0] == level_name
            )
        points = dict(nodes.read_points(self.get_control_point_node(HEIGHT_POINTS_ROLE)))
        # Three line nodes serve all levels, because lines for each would clutter the subject hierarchy.
        for height_name in HEIGHT_POINT_NAMES:
            role, prefix = f"{height_name} height", f"{level_name} {height_name}"
            if level or references.get_referenced_node(self._centroid_node, role):
                end_points = [point for label, point in points.items() if label.startswith(prefix)]
                projected_lines.write_line(
                    self._get_line_node(role, layouts.SAGITTAL_VIEW, nodes.HANDLE_COLOR), end_points
                )
        if rois := cast(
            SegmentationNode | None, references.get_referenced_node(self._centroid_node, DENSITY_ROIS_ROLE)
        ):
            with slicer.util.NodeModify(rois.GetDisplayNode()):
                for segment_id in rois.GetSegmentation().GetSegmentIDs():
                    rois.GetDisplayNode().SetSegmentVisibility(segment_id, level_name in (None, segment_id.split()[0]))

    def draw_rois(self, result: CtResult) -> None:
        """Update the trabecular ROI segments from `result`."""
        rois, node = result.density_regions, self.roi_node
        roi_geometry = {level.name: np.vstack([roi.center_lps_mm, roi.radii_lps_mm]) for level, roi in rois.items()}
        if node.GetAttribute(references.DRAWN_POSITIONS_ATTRIBUTE) and drawn_points.is_drawn_at_positions(
            node, roi_geometry
        ):
            return
        instance_labels = rasterize_rois(
            list(rois.values()), BoundingBox.from_mask(result.labels).crop_image(result.labels)
        )
        nodes.replace_segments(node, [f"{name} density" for name in roi_geometry], instance_labels)
        drawn_points.store_drawn_positions(node, roi_geometry)

    def _get_or_create_node[NodeT: DisplayableNode](self, role: str, create_node: Callable[[], NodeT]) -> NodeT:
        return nodes.get_or_create_result_node(self._centroid_node, role, create_node)

    def _get_line_node(self, role: str, view_name: str, color: Vector) -> MarkupsNode:
        node = self._get_or_create_node(role, lambda: nodes.add_annotation_node(self._volume, role, _EMPTY_LINE))
        if layouts.assign_default_views(node, [view_name]):
            node.GetDisplayNode().SetSelectedColor(*color)
        return node

    def _remove_angle_lines_except(self, names: Collection[str]) -> None:
        # The lines in scenes of earlier releases have no attribute.
        obsolete_roles = {
            *ANGLE_LINE_NAMES,
            *(node.GetAttribute(_ANGLE_LINE_ATTRIBUTE) for node in references.get_result_nodes(self._centroid_node)),
        }.difference(names)
        for role in filter(None, obsolete_roles):
            if node := references.get_referenced_node(self._centroid_node, role):
                nodes.remove_node(cast(MarkupsNode, node))


def _project_onto_views(node: MarkupsNode, view_names: Sequence[str]) -> bool:
    """Show `node` only in `view_names`, at any distance from the slice. Return False if it was configured before."""
    if not layouts.assign_default_views(node, view_names):
        return False
    display = node.GetDisplayNode()
    with slicer.util.NodeModify(display):
        display.SetSliceProjection(True)
        display.SetSliceProjectionOpacity(1)
    return True
