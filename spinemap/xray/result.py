"""The result of the X-ray pipeline, and the options that determine it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from typing import Self

import numpy as np

from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code
from spinemap.core.levels import STANDARD_LEVELS, Level, Numbering, are_adjacent_levels, format_level_range
from spinemap.core.measurements import Measurements
from spinemap.core.result import Result
from spinemap.core.serialization import stored_as
from spinemap.core.types import Modality
from spinemap.xray.calibration import PIXEL_SPACING_RANGE_MM
from spinemap.xray.views import CERVICAL_BODY_LEVELS, LATERAL, ViewName, XrayView

HIP_LABELS = ("hip 1", "hip 2")  # the labels of the hip centres in markups; saved scenes store them


class XrayMethod(StrEnum):
    """The method that detects the vertebral bodies."""

    NETWORK = "network"
    HOUGH = "hough"


class HoughTemplate(StrEnum):
    """The mean-shape templates of the Hough method, which docs/xray.md describes."""

    M1 = "M1"
    M2 = "M2"
    M3 = "M3"
    M4 = "M4"


class ClusteringMethod(StrEnum):
    """The algorithm with which the Hough method clusters voted points into centroids."""

    FCM = "fcm"
    KMEANS = "kmeans"


@dataclass(frozen=True)
class XrayOptions:
    """The validated arguments of `localize_xray` that affect the result, and the calibration of the radiograph."""

    method: XrayMethod = field(default=XrayMethod.NETWORK, metadata=stored_as("method"))
    view: ViewName | None = field(default=None, metadata=stored_as("view"))
    top: str | None = field(default=None, metadata=stored_as("top"))
    roi: tuple[float, ...] | None = field(default=None, metadata=stored_as("roi"))  # x0, y0, x1, y1
    template: HoughTemplate = field(default=HoughTemplate.M2, metadata=stored_as("template"))
    clustering: ClusteringMethod = field(default=ClusteringMethod.FCM, metadata=stored_as("clustering"))
    pixel_mm: float | None = field(default=None, metadata=stored_as("pixel_mm"))
    # The plane at which `pixel_mm` is valid: "patient", "detector" or "unknown".
    calibration_plane: str | None = field(default=None, metadata=stored_as("scale_at"))
    # Pixel height divided by pixel width.
    pixel_aspect_ratio: float = field(default=1.0, metadata=stored_as("pixel_aspect"))
    # The side of the image that shows the patient's left, according to the user or DICOM: "left" or "right".
    patient_left_side: str | None = field(default=None, metadata=stored_as("patient_left"))
    # The levels that the user specified, each as NAME@X,Y in input pixels.
    level_points: tuple[str, ...] = field(default=(), metadata=stored_as("pins"))
    # The angles that the user chose, each as UPPER:LOWER.
    angles: tuple[str, ...] = field(default=(), metadata=stored_as("angles"))

    def __post_init__(self) -> None:
        if self.roi is not None and (len(self.roi) != 4 or not np.isfinite(self.roi).all()):
            raise SpineMapError(f"roi must be four numbers in pixels (X0,Y0,X1,Y1), all finite; got {self.roi}.")
        if self.pixel_mm is not None and not PIXEL_SPACING_RANGE_MM[0] <= self.pixel_mm <= PIXEL_SPACING_RANGE_MM[1]:
            raise SpineMapError(
                f"pixel_mm must be between {PIXEL_SPACING_RANGE_MM[0]:g} and {PIXEL_SPACING_RANGE_MM[1]:g} mm "
                f"for a radiograph, got {self.pixel_mm:g}."
            )


@dataclass(frozen=True)
class ListhesisEstimate:
    """The refiner's direct estimate of a listhesis, in lengths of the superior endplate below.

    Args:
        fraction: The listhesis; anterolisthesis is positive.
        error: The standard error of `fraction`.
        corner_offset: The `compute_corner_offset` of the detected corners. The estimate is void once that changes.
    """

    fraction: float = field(metadata=stored_as("fraction"))
    error: float = field(metadata=stored_as("error"))
    corner_offset: float = field(metadata=stored_as("corner_offset"))


@dataclass(frozen=True)
class XrayVertebra:
    """One labeled vertebral body. Points are (x, y) input pixels, from the top-left corner of the first pixel.

    Args:
        level: The vertebral level.
        centre_px: The centroid of the body.
        corners_px: The corners by name, in polygon order. C2 has only the inferior two and S1 only the superior two.
            The Hough method provides none.
        confidence: The confidence in `level`, from 0 to 1.
        region_px: The quadrilateral region of Mehmood et al. (2017); None for C2 and S1.
        corner_errors_px: The standard error of each corner along each axis.
        hidden_corners: The names of the corners that are not visible. Their positions are estimates, and no measurement
            is based on them alone.
        listhesis: The direct estimate of the listhesis over the body below, if there is one.
    """

    level: Level
    centre_px: np.ndarray
    corners_px: dict[str, np.ndarray]
    confidence: float
    region_px: np.ndarray | None = None
    corner_errors_px: dict[str, float] = field(default_factory=dict)
    hidden_corners: frozenset[str] = frozenset()
    listhesis: ListhesisEstimate | None = None

    @property
    def width_px(self) -> float:
        """Return the length of the inferior endplate (for S1, the superior endplate)."""
        *_, start, end = self.corners_px.values()
        return float(np.linalg.norm(start - end))

    def compute_corner_offset(self, caudal_body: "XrayVertebra") -> float:
        """Return the position, 0 to 1, of the posteroinferior corner along the superior endplate of `caudal_body`."""
        posterior = caudal_body.corners_px["posterior_superior"]
        endplate = caudal_body.corners_px["anterior_superior"] - posterior
        return float((self.corners_px["posterior_inferior"] - posterior) @ endplate / (endplate @ endplate))

    def scale_y(self, factor: float) -> "XrayVertebra":
        """Return a copy with every y coordinate multiplied by `factor`."""
        return self.transform_points(lambda points: points * (1, factor))

    def transform_points(self, transform: Callable[[np.ndarray], np.ndarray]) -> "XrayVertebra":
        """Return a copy with `transform` applied to the centroid, the corners and the region."""
        corners = {name: transform(point) for name, point in self.corners_px.items()}
        region = None if self.region_px is None else transform(self.region_px)
        return replace(self, centre_px=transform(self.centre_px), corners_px=corners, region_px=region)

    def get_polygon_px(self) -> np.ndarray | None:
        """Return the corners in order, or None without corners. For C2 and S1, the centroid completes a triangle."""
        corners = list(self.corners_px.values())
        return np.array(corners if len(corners) == 4 else [self.centre_px, *corners]) if corners else None


@dataclass(frozen=True)
class HipCentres:
    """The centres of the femoral heads on a lateral radiograph. The hip axis is their mean.

    Args:
        points_px: Zero, one or two (x, y) points in input pixels.
        error_px: The standard error of a proposed hip axis along each image axis, in pixel widths. None if a user
            placed the points.
        is_proposed: Whether the points were proposed automatically and no user has confirmed them.
    """

    points_px: tuple[tuple[float, float], ...] = ()
    error_px: float | None = None
    is_proposed: bool = False

    def scale_y(self, factor: float) -> "HipCentres":
        """Return a copy with every y coordinate multiplied by `factor`."""
        return replace(self, points_px=tuple((x, y * factor) for x, y in self.points_px))


@dataclass(frozen=True, kw_only=True)
class XrayResult(Result):
    """The labeled and measured vertebral bodies on one radiograph.

    Args:
        vertebrae: The bodies in craniocaudal order.
        view: The view of the radiograph.
        facing: The direction in which the patient faces on the upright image, "left" or "right"; None if frontal.
        size_px: The width and height of the radiograph.
        options: The requested options and the calibration of the radiograph.
        hips: The centres of the femoral heads, if they were specified or proposed.
        stages: For the Hough method, an image of each processing stage. The images are not stored.
    """

    kind = Modality.XRAY

    vertebrae: tuple[XrayVertebra, ...]
    view: XrayView = LATERAL
    facing: str | None
    size_px: tuple[int, int]
    options: XrayOptions
    hips: HipCentres = field(default_factory=HipCentres)
    stages: dict[str, np.ndarray] = field(default_factory=dict)
    measurements: Measurements = field(default_factory=lambda: Measurements(Modality.XRAY))

    @property
    def levels(self) -> Numbering:
        """Return the detected levels in craniocaudal order."""
        return tuple(body.level for body in self.vertebrae)

    @property
    def confidences(self) -> tuple[float, ...]:
        """Return the confidence in each level label, from 0 to 1."""
        return tuple(body.confidence for body in self.vertebrae)

    @property
    def hip_centres(self) -> tuple[tuple[float, float], ...]:
        """Return the centres of the femoral heads as (x, y) input pixels; empty if they are not located."""
        return self.hips.points_px

    @property
    def not_seen(self) -> tuple[Level, ...]:
        """Return the levels missing between detected levels and, on a lateral cervical view, from C2 to C7."""
        expected_levels = set(
            CERVICAL_BODY_LEVELS if self.view is LATERAL and self.levels[0] in CERVICAL_BODY_LEVELS[:-1] else ()
        )
        for upper, lower in pairwise(self.levels):
            if not are_adjacent_levels(upper, lower):
                expected_levels |= {level for level in STANDARD_LEVELS if upper.index < level.index < lower.index}
        return tuple(level for level in Level if level in expected_levels and level not in self.levels)

    def mark_reviewed(self) -> Self:
        """Return a copy that is marked as reviewed, with no review flags, confirmed hips and confidences of 1."""
        bodies = tuple(replace(body, confidence=1.0) for body in self.vertebrae)
        warnings = tuple(entry for entry in self.measurements.value_warnings if entry.code is not Code.HIPS_PROPOSED)
        return replace(
            self,
            vertebrae=bodies,
            hips=replace(self.hips, is_proposed=False),
            measurements=replace(self.measurements, value_warnings=warnings),
            review_flags=(),
            reviewed=True,
        )

    def to_square_pixels(self) -> Self:
        """Return a copy on the grid of `resample_to_square_pixels`, where angles and lengths are undistorted."""
        aspect_ratio = self.options.pixel_aspect_ratio
        width, height = self.size_px
        bodies = tuple(body.scale_y(aspect_ratio) for body in self.vertebrae)
        options = replace(self.options, pixel_aspect_ratio=1)
        size_px, hips = (width, int(height * aspect_ratio)), self.hips.scale_y(aspect_ratio)
        return replace(self, vertebrae=bodies, hips=hips, size_px=size_px, options=options)

    def get_hip_centres_px(self) -> dict[str, np.ndarray]:
        """Return the centres of the femoral heads, keyed by `HIP_LABELS`."""
        return dict(zip(HIP_LABELS, map(np.array, self.hips.points_px), strict=False))

    def get_centroids_px(self) -> dict[str, np.ndarray]:
        """Return the centroids, keyed by level name."""
        return {body.level.name: body.centre_px for body in self.vertebrae}

    def get_corners_px(self) -> dict[str, np.ndarray]:
        """Return the corners, keyed by labels such as `C3 anterior_superior`."""
        return {
            f"{body.level.name} {name}": point for body in self.vertebrae for name, point in body.corners_px.items()
        }

    def get_polygons_px(self) -> dict[Level, np.ndarray]:
        """Return the polygon of each body that has corners, keyed by level."""
        return {body.level: polygon for body in self.vertebrae if (polygon := body.get_polygon_px()) is not None}

    def get_regions_px(self) -> dict[Level, np.ndarray]:
        """Return the region of each body that has one, keyed by level."""
        return {body.level: body.region_px for body in self.vertebrae if body.region_px is not None}

    def format_headline(self) -> str:
        """Return a one-line summary, such as `Found C2-C6 (5), facing left. Not seen: C7.`"""
        view_text = f"facing {self.facing}" if self.facing else "frontal view"
        headline = f"Found {format_level_range(self.levels)} ({len(self.levels)}), {view_text}."
        if self.not_seen:
            headline += f" Not seen: {', '.join(level.name for level in self.not_seen)}."
        return headline
