"""The positioning of the views on a CT result."""

from collections.abc import Iterable

import numpy as np

from spinemap.core.geometry import build_orthonormal_frame
from spinemap.core.levels import Level
from spinemap.ct.editing.hips import get_hip_centers
from spinemap.ct.result import CtResult
from spinemap.slicer_ui.mrml import comparison_views, layouts, reformat, views
from spinemap.slicer_ui.mrml.coordinates import to_world_points
from spinemap.slicer_ui.mrml.reformat import MidlineSurface
from spinemap.slicer_ui.protocols import MarkupsNode, VolumeNode

SPINE_MARGIN_MM = 45  # around the centroids; includes the upper sacrum
ARCH_OFFSET_MM = 30  # extends the fitted region posteriorly, to the spinous processes
# The field of view around a selected vertebra, in centroid spacings, includes both neighbours and the whole arch.
VERTEBRA_MARGIN_SPACINGS = 1.8
MIN_VERTEBRA_MARGIN_MM = 40
AXIAL_OFFSET_FRACTION = 0.3  # of the margin; centres the axial view between the body and the arch
HIP_MARGIN_MM = 60
SACRUM_TO_HIPS_MM = np.array([0.0, -15, -115])  # a typical offset from the lowest vertebra
HIP_HALF_DISTANCE_MM = 90


class CtViews:
    """The views of one CT result. `surface` is the midline surface that the spine view last showed, or None.

    Args:
        centroid_node: The result's centroid point list.
    """

    def __init__(self, centroid_node: MarkupsNode) -> None:
        self._centroid_node = centroid_node
        self._drawn_result: CtResult | None = None
        self.surface: MidlineSurface | None = None

    def draw_spine_view(self, result: CtResult, volume: VolumeNode) -> MidlineSurface:
        """Show the curved reformat of `result` on `volume` in the spine view, and return its surface."""
        if self.surface and result is self._drawn_result and reformat.get_shown_result() is self._centroid_node:
            reformat.show_reformat_layers()
        else:
            axes = self.surface.axes if self.surface else None  # keeps the image still during corrections
            self.surface, self._drawn_result = MidlineSurface.from_result(result, volume, axes), result
            reformat.draw_reformat(self.surface, result, self._centroid_node, volume)
        return self.surface

    def show_spine(self, result: CtResult, volume: VolumeNode) -> None:
        """Fit the views to all vertebrae of `result` on `volume`."""
        if comparison_views.is_comparing():
            return
        surface, centroids_lps_mm = self.draw_spine_view(result, volume), _get_centroids(result)
        points_lps_mm = np.vstack([centroids_lps_mm, centroids_lps_mm + ARCH_OFFSET_MM * surface.axes[:, 1]])
        flat_points_lps_mm = surface.flatten_points(np.vstack([points_lps_mm, *get_hip_centers(result).values()]))
        self._show_points([layouts.SPINE_VIEW], flat_points_lps_mm, surface.axes, SPINE_MARGIN_MM)
        self._show_points([layouts.SAGITTAL_VIEW], points_lps_mm, np.eye(3), SPINE_MARGIN_MM)
        self._show_points([layouts.CORONAL_VIEW], centroids_lps_mm, np.eye(3), SPINE_MARGIN_MM)
        middle_points_lps_mm = points_lps_mm[len(centroids_lps_mm) // 2 :: len(centroids_lps_mm)]
        self._show_points([layouts.AXIAL_VIEW], middle_points_lps_mm, np.eye(3), SPINE_MARGIN_MM)
        views.fit_3d_view(to_world_points(self._centroid_node, points_lps_mm), SPINE_MARGIN_MM)

    def show_vertebra(self, result: CtResult, level: Level) -> None:
        """Align the three slices with the axes of the vertebra `level` of `result`, and zoom them to it.

        The sagittal slice passes through the height points, and the axial slice through the ROI's centre.
        """
        index, centroids_lps_mm = result.levels.index(level), _get_centroids(result)
        neighbors_lps_mm = centroids_lps_mm[max(index - 1, 0) : index + 2]
        chord_mm = neighbors_lps_mm[0] - neighbors_lps_mm[-1]
        spacing_mm = float(np.linalg.norm(chord_mm)) / max(len(neighbors_lps_mm) - 1, 1)
        margin_mm = max(VERTEBRA_MARGIN_SPACINGS * spacing_mm, MIN_VERTEBRA_MARGIN_MM)
        if shape := result.vertebrae[index].body.shape:
            center_lps_mm, axes = shape.center_lps_mm, shape.axes
        else:
            center_lps_mm = centroids_lps_mm[index]
            axes = build_orthonormal_frame(chord_mm, np.array([0.0, 1, 0])) if spacing_mm else np.eye(3)
        self._show_points([layouts.SAGITTAL_VIEW, layouts.CORONAL_VIEW], center_lps_mm[None], axes, margin_mm)
        roi = result.density_regions.get(level)
        roi_height_mm = (roi.center_lps_mm - center_lps_mm) @ axes[:, 2] if roi else 0
        axial_center_lps_mm = center_lps_mm + axes @ (0, AXIAL_OFFSET_FRACTION * margin_mm, roi_height_mm)
        self._show_points([layouts.AXIAL_VIEW], axial_center_lps_mm[None], axes, margin_mm)

    def show_point(self, point_lps_mm: np.ndarray) -> None:
        """Centre the three slices on `point_lps_mm`, in their standard orientations."""
        self._show_points(layouts.ORTHOGONAL_VIEWS, point_lps_mm[None], np.eye(3), SPINE_MARGIN_MM)

    def show_hips(self, result: CtResult) -> None:
        """Show both hip centres of `result` in the axial and coronal slices, or else where the hips are expected."""
        hips_lps_mm, axes = np.array(list(get_hip_centers(result).values())), np.eye(3)
        if len(hips_lps_mm) > 1:
            left = hips_lps_mm[1] - hips_lps_mm[0]
            superior = np.cross(left, (0, 1, 0))
            axes = build_orthonormal_frame(superior, np.cross(superior, left))
        else:
            center_lps_mm = _get_centroids(result)[-1] + SACRUM_TO_HIPS_MM
            hips_lps_mm = center_lps_mm + np.outer((-1, 1), (HIP_HALF_DISTANCE_MM, 0, 0))
        self._show_points([layouts.AXIAL_VIEW, layouts.CORONAL_VIEW], hips_lps_mm, axes, HIP_MARGIN_MM)
        self._show_points([layouts.SAGITTAL_VIEW], hips_lps_mm[:1], axes, HIP_MARGIN_MM)

    def _show_points(
        self, view_names: Iterable[str], points_lps_mm: np.ndarray, axes: np.ndarray, margin_mm: float
    ) -> None:
        if comparison_views.is_comparing():  # the comparison positions its own views
            return
        for name in view_names:
            views.align_view_to_axes(name, self._centroid_node, points_lps_mm[0], axes)
            views.fit_view(name, to_world_points(self._centroid_node, points_lps_mm), margin_mm)


def _get_centroids(result: CtResult) -> np.ndarray:
    return np.array([vertebra.centre_lps_mm for vertebra in result.vertebrae])
