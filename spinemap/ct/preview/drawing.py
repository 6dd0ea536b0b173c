"""The colours, windows and overlay functions that the panels of the CT preview share."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from spinemap.core.levels import Level
from spinemap.core.structures import Structure
from spinemap.ct.result import CtResult
from spinemap.io import preview_layout

BONE_WINDOW_HU = (-300, 1100)
MASK_WINDOW = (0, 2.5)  # shows a binary mask in dark grey, on which outlines and lines are legible
HEIGHT_LINE_COLOR = (255, 240, 120)
ANGLE_LINE_COLOR = (90, 220, 255)
LABEL_OFFSET_MM = 33  # keeps the level label off the vertebral body
CONTOUR_OPACITY = 0.75
MIN_PROJECTION_HU = 100  # suppresses soft tissue
PROJECTION_WINDOW_PERCENTILE = 99.5


@dataclass(frozen=True)
class OrthographicView:
    """A parallel projection of LPS space onto a panel.

    Args:
        corner_lps_mm: A point that projects to the top left corner.
        right_axis: The unit vector along the rows of the panel.
        down_axis: The unit vector along its columns.
        size_mm: The width and height of the field of view.
        px_per_mm: The scale of the panel.
    """

    corner_lps_mm: np.ndarray
    right_axis: np.ndarray
    down_axis: np.ndarray
    size_mm: tuple[float, float]
    px_per_mm: float

    @property
    def size_px(self) -> tuple[int, int]:
        """Return the width and height of the panel."""
        return max(round(self.size_mm[0] * self.px_per_mm), 1), max(round(self.size_mm[1] * self.px_per_mm), 1)

    def create_surface(self, spacing_mm: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the row positions and the column offsets of samples at about `spacing_mm` that cover the panel."""
        right_mm, down_mm = (
            np.linspace(0, length_mm, 2 * max(round(length_mm / spacing_mm), 2) + 1)[1::2] for length_mm in self.size_mm
        )
        return self.corner_lps_mm + np.outer(down_mm, self.down_axis), np.outer(right_mm, self.right_axis)

    def to_pixels(self, points_lps_mm: np.ndarray) -> list[float]:
        """Project `points_lps_mm` to a flat list of x and y pixel coordinates."""
        offsets_mm = (points_lps_mm - self.corner_lps_mm) @ np.column_stack([self.right_axis, self.down_axis])
        return (offsets_mm * self.px_per_mm - 0.5).ravel().tolist()


def build_color_table(levels: dict[int, Level]) -> np.ndarray:
    """Return the RGB colour of each label value up to 255, given the `levels` by label value."""
    table = np.zeros((256, 3))
    table[list(levels)] = [np.multiply(Structure.from_level(level).color, 255) for level in levels.values()]
    return table


def draw_contours(pixels: np.ndarray, labels: np.ndarray) -> None:
    """Outline the VerSe `labels` on the RGB `pixels`, outside the bone so that the cortex stays visible."""
    dilated = labels.copy()
    for source, target in ((labels, dilated), (labels.T, dilated.T)):
        np.maximum(target[1:], source[:-1], out=target[1:])
        np.maximum(target[:-1], source[1:], out=target[:-1])
    contour = np.nonzero(dilated != labels)
    colors = build_color_table({level.value: level for level in Level})[dilated[contour]]
    pixels[contour] = pixels[contour] * (1 - CONTOUR_OPACITY) + colors * CONTOUR_OPACITY


def draw_side_markers(panel: Image.Image, markers: str) -> None:
    """Draw the two letters of `markers`, such as `RL`, in the bottom left and bottom right corners of `panel`."""
    for marker, x, anchor in zip(markers, (4, panel.width - 4), ("lb", "rb"), strict=True):
        preview_layout.draw_label(panel, (x, panel.height - 4), marker, anchor)


def compute_projection_window(projection: np.ndarray, minimum: float) -> tuple[float, float]:
    """Return a window from `minimum` to nearly the maximum of `projection`."""
    return minimum, float(np.percentile(projection, PROJECTION_WINDOW_PERCENTILE)) + 0.01


def estimate_horizontal_axes(result: CtResult) -> tuple[np.ndarray, np.ndarray]:
    """Return the patient's left and posterior axes in the axial plane, from the median orientation of the bodies."""
    shapes = [vertebra.body.shape for vertebra in result.vertebrae]
    x, y, _ = np.median([shape.axes[:, 0] for shape in shapes if shape] or np.eye(3)[:1], axis=0)
    left, posterior = np.array([[x, y, 0], [-y, x, 0]]) / np.hypot(x, y)
    return left, posterior
