"""The curved sagittal reformat in the spine view, which shows the midline of every vertebra, also in scoliosis.

The midline surface is flattened along the left axis onto a plane outside the scan. Markups that Slicer projects onto
that plane therefore match the image, while no segment can be drawn or painted there.
"""

from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import qt
import slicer

from spinemap.core.geometry import BoundingBox, build_orthonormal_frame, compute_box_corners, transform_points
from spinemap.core.interpolation import sample_at_points
from spinemap.core.levels import Level
from spinemap.core.structures import Structure
from spinemap.ct.result import CtResult
from spinemap.io.volume_validation import MIN_HU
from spinemap.slicer_ui.mrml import layouts, references, views, volumes
from spinemap.slicer_ui.mrml.coordinates import to_world_points
from spinemap.slicer_ui.protocols import ColorTableNode, DisplayNode, MarkupsNode, MrmlNode, SliceNode, VolumeNode

PIXEL_SIZE_MM = 0.6
MARGINS_MM = np.array([140, 150])  # posterior and superior; these include the sternum, the sacrum and the skull base
PLANE_CLEARANCE_MM = 20  # between the scan and the plane
MAX_VIEW_DISTANCE_MM = PIXEL_SIZE_MM / 4  # the reformat is one pixel thick
PLANE_TOLERANCE_MM = 1.0
MAX_ROTATION_SLOPE = 1.0  # 45 degrees of axial rotation
ROTATED_RANGE_MM = -25, 65  # posterior to the body's centre; from the anterior wall to the spinous process
DIMMED_OPACITY = 0.8  # of the outlines of the vertebrae that are not selected
_IMAGE_ROLE = "midline"
_LABELS_ROLE = "levels"


@dataclass(frozen=True)
class MidlineSurface:
    """The surface that contains the midsagittal line of every vertebral body.

    Args:
        axes: The left, posterior and superior LPS axes of the spine's frame, as columns.
        centers_mm: The body centres in that frame, from inferior to superior.
        rotation_slopes: For each body, the leftward displacement of its midline per mm posteriorly.
        scan_box: The bounds of the scan in that frame.
    """

    axes: np.ndarray
    centers_mm: np.ndarray
    rotation_slopes: np.ndarray
    scan_box: BoundingBox

    @classmethod
    def from_result(cls, result: CtResult, volume: VolumeNode, axes: np.ndarray | None = None) -> "MidlineSurface":
        """Fit the surface to the vertebrae of `result`, which was computed from `volume`.

        By default, the frame's `axes` are those of the scan, with the patient's roll removed.
        """
        shapes = [vertebra.body.shape for vertebra in result.vertebrae]
        if axes is None:
            x, y, _ = np.median([shape.axes[:, 0] for shape in shapes if shape] or np.eye(3)[:1], axis=0)
            axes = build_orthonormal_frame(np.array([0.0, 0, 1]), np.array([-y, x, 0]))
        centers_mm = np.array([vertebra.centre_lps_mm for vertebra in result.vertebrae]) @ axes
        left_axes = np.array([shape.axes[:, 0] if shape else axes[:, 0] for shape in shapes]) @ axes
        slopes = np.tan(np.arctan2(-left_axes[:, 1], left_axes[:, 0])).clip(-MAX_ROTATION_SLOPE, MAX_ROTATION_SLOPE)
        corners_ijk = compute_box_corners(np.zeros(3), np.array(volumes.get_volume_voxels(volume).shape[2::-1]) - 1)
        scan_box = BoundingBox.from_points(transform_points(volumes.get_node_ijk_to_lps(volume), corners_ijk) @ axes)
        order = centers_mm[:, 2].argsort()
        return cls(axes, centers_mm[order], slopes[order], scan_box)

    @property
    def plane_left_mm(self) -> float:
        """Return the left coordinate of the plane onto which the surface is flattened."""
        return float(self.scan_box.max_lps_mm[0] + PLANE_CLEARANCE_MM)

    def compute_points(self, posterior_mm: np.ndarray, superior_mm: np.ndarray) -> np.ndarray:
        """Return the LPS points of the surface at `posterior_mm` and `superior_mm`, which are broadcast together."""
        center_left_mm, center_posterior_mm, slope = (
            np.interp(superior_mm, self.centers_mm[:, 2], values)
            for values in (*self.centers_mm.T[:2], self.rotation_slopes)
        )
        left_mm = center_left_mm + slope * np.clip(posterior_mm - center_posterior_mm, *ROTATED_RANGE_MM)
        return np.stack(np.broadcast_arrays(left_mm, posterior_mm, superior_mm), axis=-1) @ self.axes.T

    def flatten_points(self, points_lps_mm: np.ndarray) -> np.ndarray:
        """Return the projections of `points_lps_mm` onto the plane."""
        return points_lps_mm + np.outer(self.plane_left_mm - points_lps_mm @ self.axes[:, 0], self.axes[:, 0])

    def unflatten_point(self, point_lps_mm: np.ndarray) -> np.ndarray:
        """Return the point of the surface that is shown at `point_lps_mm`, or the point itself if off the plane."""
        left_mm, posterior_mm, superior_mm = point_lps_mm @ self.axes
        is_on_plane = abs(left_mm - self.plane_left_mm) < PLANE_TOLERANCE_MM
        return self.compute_points(posterior_mm, superior_mm) if is_on_plane else point_lps_mm


def get_shown_result() -> MrmlNode | None:
    """Return the centroid node of the result that the spine view shows, or None."""
    return references.get_referenced_node(layouts.get_slice_view(layouts.SPINE_VIEW), references.RESULT_ROLE)


def draw_reformat(surface: MidlineSurface, result: CtResult, centroid_node: MarkupsNode, volume: VolumeNode) -> None:
    """Sample `volume` and the labels of `result` on `surface`, and show them as the result of `centroid_node`."""
    box = BoundingBox.from_points(surface.centers_mm).add_margin(np.r_[0, MARGINS_MM]).clip_to(surface.scan_box)
    posterior_mm, superior_mm = (
        np.arange(box.min_lps_mm[axis], box.max_lps_mm[axis] + PIXEL_SIZE_MM, PIXEL_SIZE_MM) for axis in (1, 2)
    )
    points_lps_mm = surface.compute_points(posterior_mm, superior_mm[:, None])
    scan = volumes.read_volume_image(volume, BoundingBox.from_points(points_lps_mm.reshape(-1, 3)))
    ijk_to_lps = np.eye(4)
    ijk_to_lps[:3, :3] = surface.axes[:, [1, 2, 0]] * PIXEL_SIZE_MM
    ijk_to_lps[:3, 3] = surface.axes @ (surface.plane_left_mm, posterior_mm[0], superior_mm[0])

    view = layouts.get_slice_view(layouts.SPINE_VIEW)
    image_node, label_node = _get_or_create_image_node(view), _get_or_create_label_node(view)
    for node, pixels in (
        (image_node, sample_at_points(scan, points_lps_mm, order=1, fill_value=MIN_HU)),
        (label_node, sample_at_points(result.labels, points_lps_mm, order=0, fill_value=0).astype(np.uint8)),
    ):
        with slicer.util.NodeModify(node):
            node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(volumes.LPS_TO_RAS @ ijk_to_lps))
            node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
            slicer.util.updateVolumeFromArray(node, pixels[None])
    references.set_referenced_node(view, references.VOLUME_ROLE, volume)
    references.set_referenced_node(view, references.RESULT_ROLE, centroid_node)
    show_reformat_layers()


def show_reformat_layers() -> None:
    """Select the drawn reformat in the spine view, with the window of its scan. Slicer may have replaced either."""
    view, composite = layouts.get_slice_view(layouts.SPINE_VIEW), layouts.get_composite_node(layouts.SPINE_VIEW)
    image_node = _get_or_create_image_node(view)
    if scan_display := cast(VolumeNode, references.get_referenced_node(view, references.VOLUME_ROLE)).GetDisplayNode():
        image_node.GetDisplayNode().SetWindowLevel(scan_display.GetWindow(), scan_display.GetLevel())
    with slicer.util.NodeModify(composite):
        composite.SetBackgroundVolumeID(image_node.GetID())
        composite.SetForegroundVolumeID(None)
        composite.SetLabelVolumeID(_get_or_create_label_node(view).GetID())
        composite.SetLabelOpacity(float(views.is_overlay_visible(cast(MarkupsNode, get_shown_result()))))
    view.SetUseLabelOutline(True)
    _observe_view(view)
    synchronize_view()


def highlight_level(level: Level | None) -> None:
    """Outline the vertebra `level` in white in the spine view, and all others in their own colours."""
    view = layouts.get_slice_view(layouts.SPINE_VIEW)
    _set_level_colors(cast(ColorTableNode, _get_or_create_label_node(view).GetDisplayNode().GetColorNode()), level)


def synchronize_view() -> None:
    """Keep the spine view on the plane of the reformat, and remove the reformat once its result or scan is gone.

    Without this, a click on a projected centroid would move the view to that centroid's own sagittal plane.
    """
    view, composite = layouts.get_slice_view(layouts.SPINE_VIEW), layouts.get_composite_node(layouts.SPINE_VIEW)
    image_node = cast(VolumeNode | None, references.get_referenced_node(view, _IMAGE_ROLE))
    if image_node is None or composite.GetBackgroundVolumeID() != image_node.GetID():
        return
    if not get_shown_result() or not references.get_referenced_node(view, references.VOLUME_ROLE):
        composite.SetBackgroundVolumeID(None)
        composite.SetLabelVolumeID(None)
        return
    ijk_to_lps = volumes.get_node_ijk_to_lps(image_node)
    corners_ijk = compute_box_corners(np.zeros(3), np.array(volumes.get_volume_voxels(image_node).shape[::-1]) - 1)
    corners_lps_mm = transform_points(ijk_to_lps, corners_ijk)
    corners_world = to_world_points(image_node, corners_lps_mm)
    normal, origin = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, 2:].T
    distances_mm = (corners_world - origin) @ normal
    if np.ptp(distances_mm) > MAX_VIEW_DISTANCE_MM:
        axes = ijk_to_lps[:3, [2, 0, 1]] / PIXEL_SIZE_MM
        views.align_view_to_axes(layouts.SPINE_VIEW, image_node, corners_lps_mm.mean(axis=0), axes)
    elif abs(distances_mm.mean()) > MAX_VIEW_DISTANCE_MM:
        view.JumpSliceByOffsetting(*corners_world.mean(axis=0))


@cache
def _observe_view(view: SliceNode) -> None:
    """Add the observers of `view` only once. The node is a singleton, which outlives the scene's contents."""
    # Deferred, because Slicer does not reslice after a change that is made within the view's own event.
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.connect("timeout()", synchronize_view)
    for event in ("ModifiedEvent", view.ReferenceRemovedEvent):
        view.AddObserver(event, lambda *_: timer.start(0))


def _get_or_create_image_node(view: SliceNode) -> VolumeNode:
    node = cast(VolumeNode | None, references.get_referenced_node(view, _IMAGE_ROLE))
    if node is None:
        display = slicer.vtkMRMLScalarVolumeDisplayNode()
        display.SetAutoWindowLevel(False)
        node = _add_layer_node(
            view, _IMAGE_ROLE, slicer.vtkMRMLScalarVolumeNode(), display, "vtkMRMLColorTableNodeGrey"
        )
    return node


def _get_or_create_label_node(view: SliceNode) -> VolumeNode:
    node = cast(VolumeNode | None, references.get_referenced_node(view, _LABELS_ROLE))
    if node is None:
        colors = slicer.vtkMRMLColorTableNode()
        colors.SetTypeToUser()
        colors.SetNumberOfColors(max(level.value for level in Level) + 1)
        colors.SetColor(0, "", 0, 0, 0, 0)
        _set_level_colors(colors, None)
        display = slicer.vtkMRMLLabelMapVolumeDisplayNode()
        display.SetSliceIntersectionThickness(1)
        color_id = _add_transient_node(colors).GetID()
        node = _add_layer_node(view, _LABELS_ROLE, slicer.vtkMRMLLabelMapVolumeNode(), display, color_id)
    return node


def _set_level_colors(colors: ColorTableNode, highlighted_level: Level | None) -> None:
    with slicer.util.NodeModify(colors):
        for level in Level:
            red, green, blue = (1, 1, 1) if level is highlighted_level else Structure.from_level(level).color
            opacity = 1 if highlighted_level in (None, level) else DIMMED_OPACITY
            colors.SetColor(level.value, level.name, red, green, blue, opacity)


def _add_layer_node(view: SliceNode, role: str, node: VolumeNode, display: DisplayNode, color_id: str) -> VolumeNode:
    display.SetAndObserveColorNodeID(color_id)
    node.SetName(role.capitalize())
    _add_transient_node(node).SetAndObserveDisplayNodeID(_add_transient_node(display).GetID())
    references.set_referenced_node(view, role, node)
    return node


def _add_transient_node[NodeT: MrmlNode](node: NodeT) -> NodeT:
    """Add `node` to the scene, but neither to node selectors nor to saved scenes, because it is only a rendering."""
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
    return node
