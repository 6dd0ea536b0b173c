"""A preview panel on which lines and labels are drawn in image coordinates, and stay legible on any background."""

from collections.abc import Sequence
from itertools import product
from math import hypot

import numpy as np
from PIL import Image, ImageDraw

from spinemap.io.preview_layout import BACKGROUND_COLOR, FONT_SIZE_PX, WARNING_COLOR
from spinemap.io.preview_text import RgbUint8, paste_text_mask, render_text_mask

_LINE_WIDTH_PX = 3
_DOT_RADIUS_PX = 3
_LABEL_PADDING_PX = 3
# The (x, y) shifts that are tried, shortest first, to move a label off the anatomy and off other labels.
_LABEL_SHIFTS_PX = np.array(sorted(product(range(-120, 121, 10), range(-48, 49, 8)), key=lambda shift: hypot(*shift)))
Point = Sequence[float] | np.ndarray


class PreviewCanvas:
    """An RGB `image` of the region `bounds_px`, [minimum or maximum, (x, y)], at `scale` image pixels per pixel."""

    def __init__(self, bounds_px: np.ndarray, scale: float) -> None:
        self._origin_px, self._scale = bounds_px[0], scale
        width, height = np.rint(self.to_canvas_coordinates(bounds_px[1])).astype(int).tolist()
        self.image = Image.new("RGB", (width, height), BACKGROUND_COLOR)
        self._draw = ImageDraw.Draw(self.image)
        self._occupied_boxes = np.empty((0, 2, 2))

    def to_canvas_coordinates(self, points_px: Point) -> np.ndarray:
        """Convert `points_px` from image pixels to canvas pixels."""
        return (np.asarray(points_px) - self._origin_px) / self._scale

    def draw_line(self, points_px: np.ndarray, color: RgbUint8, is_thin: bool = False) -> None:
        """Draw a polyline through `points_px`, with a dark border unless `is_thin`."""
        coordinates = self.to_canvas_coordinates(points_px).ravel().tolist()
        if not is_thin:
            self._draw.line(coordinates, BACKGROUND_COLOR, _LINE_WIDTH_PX + 2)
        self._draw.line(coordinates, color, 1 if is_thin else _LINE_WIDTH_PX)

    def draw_dot(self, point_px: Point, color: RgbUint8) -> None:
        """Draw a dot with a dark border at `point_px`."""
        self._draw.circle(self.to_canvas_coordinates(point_px).tolist(), _DOT_RADIUS_PX, color, BACKGROUND_COLOR)

    def draw_marker(self, point_px: Point, radius_px: int, color: RgbUint8) -> None:
        """Draw a ring of `radius_px` canvas pixels with a dark border around `point_px`."""
        center = self.to_canvas_coordinates(point_px).tolist()
        self._draw.circle(center, radius_px + 1, outline=BACKGROUND_COLOR, width=_LINE_WIDTH_PX + 2)
        self._draw.circle(center, radius_px, outline=color, width=_LINE_WIDTH_PX)

    def reserve_area(self, points_px: np.ndarray) -> None:
        """Keep later labels off the bounding box of `points_px`."""
        points = self.to_canvas_coordinates(points_px)
        self._occupied_boxes = np.concatenate([self._occupied_boxes, [[points.min(axis=0), points.max(axis=0)]]])

    def draw_label(
        self, point_px: Point, direction: Point, text: str, color: RgbUint8, gap_px: int = 4, is_flagged: bool = False
    ) -> None:
        """Draw `text` on a dark box, inside the canvas and shifted off earlier labels and reserved areas.

        Args:
            point_px: The point that is labelled.
            direction: The direction from `point_px` to the label.
            text: A single line of text.
            color: The colour of the text.
            gap_px: The distance from the point to the box, in canvas pixels.
            is_flagged: Whether to append a question mark and frame the box in the warning colour.
        """
        mask, padding = render_text_mask(text + " ?" * is_flagged, FONT_SIZE_PX), (_LABEL_PADDING_PX, 0)
        half_size = np.divide(mask.shape[::-1], 2) + padding
        offset = np.divide(direction, np.abs(direction).max() or 1)
        offset = np.where(np.abs(offset) == 1, offset * (half_size + gap_px), offset * half_size.min())
        centers = self.to_canvas_coordinates(point_px) + offset + _LABEL_SHIFTS_PX
        centers = centers.clip(half_size, self.image.size - half_size - 1)
        boxes = np.stack([centers - half_size, centers + half_size], axis=1)[:, None]
        overlaps = (boxes[..., 0, :] < self._occupied_boxes[:, 1]) & (boxes[..., 1, :] > self._occupied_boxes[:, 0])
        box = boxes[overlaps.all(axis=2).sum(axis=1).argmin()]
        self._occupied_boxes = np.concatenate([self._occupied_boxes, box])
        self._draw.rectangle(box.ravel().tolist(), BACKGROUND_COLOR, WARNING_COLOR if is_flagged else None, 2)
        paste_text_mask(self.image, box[0, 0] + padding, mask, color)
