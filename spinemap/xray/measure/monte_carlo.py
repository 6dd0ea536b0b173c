"""Monte Carlo propagation of corner errors to the measurements.

A point is a complex number x + iy on the upright radiograph. In a sample array, element 0 is the detected value and the
other elements are the random samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Z_95, Estimate, MeasurementValue, MeasurementValues
from spinemap.xray import geometry
from spinemap.xray.result import XrayResult, XrayVertebra
from spinemap.xray.views import INFERIOR_CORNERS, SUPERIOR_CORNERS

MONTE_CARLO_SAMPLE_COUNT = 400
DEFAULT_CORNER_ERROR_WIDTHS = 0.04  # per axis, for results of release 0.1.0, which store no corner errors
# No posture gives a lower slope, but a flexed cervical spine on an image rotated by 90 degrees does.
MIN_C7_SLOPE_DEG = -25
# The slope of a hidden thoracic endplate is interpolated between the nearest visible ones. Its standard error grows
# with the product of their two distances in endplates, as fitted at T4 on the lateral training radiographs.
INTERPOLATION_BASE_ERROR_DEG = 0.9
INTERPOLATION_ERROR_DEG_PER_DISTANCE_PRODUCT = 0.17
MAX_INTERPOLATION_ERROR_DEG = 5
SamplesOrFinding = np.ndarray | Finding


@dataclass(frozen=True)
class XrayEndplate:
    """Samples of the `posterior` and `anterior` ends of an endplate. On a frontal view, anterior means image left."""

    posterior: np.ndarray
    anterior: np.ndarray

    @property
    def vector(self) -> np.ndarray:
        """Return the vector from the posterior end to the anterior end."""
        return self.anterior - self.posterior

    @property
    def midpoint(self) -> np.ndarray:
        """Return the midpoint between the two ends."""
        return (self.anterior + self.posterior) / 2

    @property
    def slope_deg(self) -> np.ndarray:
        """Return the angle to the horizontal, which is positive if the anterior end is lower."""
        return np.angle(self.vector, deg=True)


class SampledSpine:
    """Corner samples of a `result` with square pixels, rotated upright and mirrored so that anterior is +x."""

    def __init__(self, result: XrayResult) -> None:
        self.bodies = {body.level: body for body in result.vertebrae}
        self._pixel_mm = result.options.pixel_mm
        self.calibration_plane: MeasurementValue = (
            result.options.calibration_plane or Code.NOT_CALIBRATED.create_finding()
        )
        self._rotation = 1j ** count_upright_rotations(result)
        self._is_mirrored = result.facing != "right"
        self.superior_endplates: dict[Level, XrayEndplate] = {}
        self.inferior_endplates: dict[Level, XrayEndplate] = {}
        self._hidden_endplates: set[tuple[Level, bool]] = set()
        anterior_superior, posterior_superior = result.view.corner_names[SUPERIOR_CORNERS]
        posterior_inferior, anterior_inferior = result.view.corner_names[INFERIOR_CORNERS]
        for level, body in self.bodies.items():
            corner_samples = self._sample_corners(body)
            for endplates, corner_names in (
                (self.superior_endplates, (posterior_superior, anterior_superior)),
                (self.inferior_endplates, (posterior_inferior, anterior_inferior)),
            ):
                if corner_names[0] in corner_samples:
                    endplates[level] = XrayEndplate(*map(corner_samples.__getitem__, corner_names))
                if not body.hidden_corners.isdisjoint(corner_names):
                    self._hidden_endplates.add((level, endplates is self.superior_endplates))
        c7_endplate = self.superior_endplates.get(Level.C7) if result.facing else None
        has_implausible_slope = c7_endplate is not None and c7_endplate.slope_deg[0] < MIN_C7_SLOPE_DEG
        self.is_upright = self._rotation == 1 and not has_implausible_slope

    def get_superior_endplate(self, level: Level) -> XrayEndplate | Finding:
        """Return the superior endplate of `level`, or the finding that explains why it cannot be measured."""
        return Code.NO_UPPER_ENDPLATE.create_finding() if level is Level.C2 else self._get_visible_endplate(level, True)

    def get_inferior_endplate(self, level: Level) -> XrayEndplate | Finding:
        """Return the inferior endplate of `level`, or the finding that explains why it cannot be measured."""
        return (
            Code.NO_LOWER_ENDPLATE.create_finding() if level is Level.S1 else self._get_visible_endplate(level, False)
        )

    def estimate_slope_deg(self, level: Level, is_superior: bool) -> SamplesOrFinding:
        """Return samples of the slope of an endplate of `level`, which is interpolated if it is thoracic and hidden.

        The shoulders often obscure T4, and the thoracic slope changes smoothly from one endplate to the next.
        """
        endplate = self.get_superior_endplate(level) if is_superior else self.get_inferior_endplate(level)
        if not isinstance(endplate, Finding):
            return endplate.slope_deg
        if not level.is_thoracic or level not in self.bodies:
            return endplate
        levels = [other_level for other_level in Level if other_level is not Level.T13 or other_level in self.bodies]
        endplate_index = 2 * levels.index(level) - is_superior
        slopes_by_offset = {
            2 * levels.index(other_level) - is_other_superior - endplate_index: other_endplate.slope_deg
            for is_other_superior, endplates in ((True, self.superior_endplates), (False, self.inferior_endplates))
            for other_level, other_endplate in endplates.items()
            if (other_level, is_other_superior) not in self._hidden_endplates
        }
        above = max((offset for offset in slopes_by_offset if offset < 0), default=None)
        below = min((offset for offset in slopes_by_offset if offset > 0), default=None)
        if above is None or below is None:
            return endplate
        error_deg = INTERPOLATION_BASE_ERROR_DEG + INTERPOLATION_ERROR_DEG_PER_DISTANCE_PRODUCT * -above * below
        if error_deg > MAX_INTERPOLATION_ERROR_DEG:
            return endplate
        slope_deg = (below * slopes_by_offset[above] - above * slopes_by_offset[below]) / (below - above)
        return slope_deg + error_deg * sample_standard_errors(level.value)

    def compute_centroid(self, level: Level) -> np.ndarray:
        """Return samples of the centroid of `level`, displaced by the mean displacement of its endplates."""
        midpoints = np.mean(
            [
                endplates[level].midpoint
                for endplates in (self.superior_endplates, self.inferior_endplates)
                if level in endplates
            ],
            axis=0,
        )
        return self._to_upright_frame(self.bodies[level].centre_px @ (1, 1j)) + midpoints - midpoints[0]

    def sample_point(self, point_px: np.ndarray, error_px: float) -> np.ndarray:
        """Return samples of `point_px`, which is not a corner, with a standard error of `error_px` along each axis."""
        return self._to_upright_frame(complex(*point_px)) + error_px * _sample_corner_errors(0)[0]

    def to_pixels(self, point: complex) -> np.ndarray:
        """Convert `point` from the upright frame to (x, y) square pixels."""
        pixel = (-point.conjugate() if self._is_mirrored else point) / self._rotation
        return np.array([pixel.real, pixel.imag])

    def convert_lengths(
        self, lengths_px: Mapping[str, SamplesOrFinding], reference_endplate: XrayEndplate | None
    ) -> MeasurementValues:
        """Convert `lengths_px` to widths of `reference_endplate` and, if the radiograph is calibrated, to mm."""
        values: MeasurementValues = {}
        for name, length in lengths_px.items():
            if isinstance(length, Finding):
                values[f"{name}_widths"] = values[f"{name}_mm"] = length
                continue
            assert reference_endplate
            values[f"{name}_widths"] = summarize_samples(length / np.abs(reference_endplate.vector))
            values[f"{name}_mm"] = (
                summarize_samples(length * self._pixel_mm) if self._pixel_mm else Code.NOT_CALIBRATED.create_finding()
            )
        return values

    def _get_visible_endplate(self, level: Level, is_superior: bool) -> XrayEndplate | Finding:
        if level not in self.bodies:
            return Code.NOT_SEEN.create_finding(level)
        if (level, is_superior) in self._hidden_endplates:
            return Code.ENDPLATE_HIDDEN.create_finding(
                endplate=f"The {'upper' if is_superior else 'lower'} endplate of {level.name}"
            )
        return (self.superior_endplates if is_superior else self.inferior_endplates)[level]

    def _sample_corners(self, body: XrayVertebra) -> dict[str, np.ndarray]:
        default_error_px = DEFAULT_CORNER_ERROR_WIDTHS * body.width_px
        return {
            name: self._to_upright_frame(complex(*point)) + body.corner_errors_px.get(name, default_error_px) * errors
            for (name, point), errors in zip(
                body.corners_px.items(), _sample_corner_errors(body.level.value), strict=False
            )
        }

    def _to_upright_frame(self, point: complex) -> complex:
        upright = point * self._rotation
        return -upright.conjugate() if self._is_mirrored else upright


@cache
def sample_standard_errors(seed: int) -> np.ndarray:
    """Return a sample array of standard normal errors for `seed`. The array is shared, and must not be modified."""
    return np.r_[0, np.random.default_rng(seed).standard_normal(MONTE_CARLO_SAMPLE_COUNT)]


@cache
def _sample_corner_errors(seed: int) -> np.ndarray:
    """Return a sample array of complex errors for each of four corners, standard normal along each axis."""
    errors = np.random.default_rng(seed).standard_normal((4, MONTE_CARLO_SAMPLE_COUNT, 2)) @ (1, 1j)
    return np.pad(errors, [(0, 0), (1, 0)])


def count_upright_rotations(result: XrayResult) -> int:
    """Return the number of clockwise 90-degree rotations that bring the cranial end of `result` to the top."""
    return count_body_rotations(result.vertebrae)


def count_body_rotations(bodies: Sequence[XrayVertebra]) -> int:
    """Return the number of clockwise 90-degree rotations that bring the first of `bodies` to the top."""
    inclination_deg = geometry.compute_inclination_deg(np.array([body.centre_px for body in bodies]))
    return 0 if abs(inclination_deg) <= geometry.MAX_INCLINATION_DEG else round(inclination_deg / 90) % 4


def summarize_samples(samples: SamplesOrFinding) -> MeasurementValue:
    """Return the detected value with the 95% uncertainty from `samples`. A `Finding` is returned unchanged."""
    if isinstance(samples, Finding):
        return samples
    errors = samples[1:] - samples[0]
    return Estimate(samples[0], Z_95 * (errors @ errors / len(errors)) ** 0.5)


def compute_lordosis_deg(upper: XrayEndplate | Finding, lower: XrayEndplate | Finding) -> SamplesOrFinding:
    """Return the angle between the endplates `upper` and `lower`, which is positive if it opens anteriorly."""
    if isinstance(upper, Finding):
        return upper
    return lower if isinstance(lower, Finding) else np.angle(lower.vector / upper.vector, deg=True)
