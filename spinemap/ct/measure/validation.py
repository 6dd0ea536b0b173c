"""Withholding of measurements for invalid input: wrong spacing, non-Hounsfield units, or discs included in a mask."""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from spinemap.core.chosen_angles import parse_chosen_angles
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measure_definitions import MeasureScope, get_measure_names
from spinemap.core.measurements import MeasurementValues, withhold_values
from spinemap.core.types import Modality
from spinemap.ct.body_shape import BodyShape
from spinemap.ct.hips import Hips
from spinemap.ct.measure import density
from spinemap.ct.measure.spine import CtMeasurementOutput, measure_spine
from spinemap.ct.options import CtOptions
from spinemap.ct.result import CtResult, CtVertebra
from spinemap.io.scan import Scan
from spinemap.io.volume_validation import has_placeholder_header, has_unit_spacing
from spinemap.spine.consistency import check_centroid_spacing, check_vertebra_sizes
from spinemap.spine.fracture_grading import WALL_SITE_INDICES, get_thoracolumbar_indices, load_bundled_norms

TYPICAL_CERVICAL_SIZE_MM = (15.3, 20, 30)  # height, depth and width
# Relative to the typical size at each level. Real spines, including fractured ones, range from 0.85 to 1.3.
ASPECT_RATIO_RANGE = (0.62, 1.5)
MAX_WIDTH_RATIO = 1.7
MIN_BODY_COUNT = 4
UNIT_SPACING_ASPECT_RATIO_RANGE = (0.8, 1.35)  # stricter, because 1 mm is the default spacing when a header is lost
FEW_BODIES_ASPECT_RATIO_RANGE = (0.7, 1.5)  # for a spacing of 1 mm and two or three bodies, which may all be fractured
PLACEHOLDER_WIDTH_RATIO_RANGE = (0.75, 1.27)
MIN_MEDIAN_DISC_HEIGHT_MM = 0.6  # degenerate cervical spines in coarse scans have twice this median
HEIGHT_PERCENTILE = 75  # above the median, because fractures only reduce heights
_HU_NAMES = (*density.DENSITY_NAMES, density.BMD, "aorta_hu")


def measure_and_validate(
    labels: sitk.Image,
    vertebrae: Sequence[CtVertebra],
    scan: Scan | None,
    options: CtOptions,
    sacrum: sitk.Image | None = None,
    previous_result: CtResult | None = None,
    hips: Hips | None = None,
) -> CtMeasurementOutput:
    """Measure a spine, and withhold the values that depend on invalid input.

    `options` provides the BMD calibration and the chosen angles. See `measure_spine` for `labels`, `vertebrae`, `scan`,
    `sacrum`, `previous_result` and `hips`.
    """
    output = measure_spine(
        labels,
        vertebrae,
        scan,
        options.hu_to_bmd,
        sacrum=sacrum,
        previous_result=previous_result,
        hips=hips,
        chosen_angles=parse_chosen_angles(options.angles),
    )
    if description := _describe_spacing_error(labels, vertebrae):
        spacing = " x ".join(f"{axis_spacing_mm:.3g}" for axis_spacing_mm in labels.GetSpacing())
        return _withhold_all_measurements(
            output,
            Code.NO_SPACING.create_finding(),
            Code.SPACING_IMPOSSIBLE.create_finding(spacing=spacing, sign=description),
        )
    disc_heights = (values["disc_below_mm"] for values in output.measurements.by_level.values())
    disc_heights_mm = [disc_height for disc_height in disc_heights if isinstance(disc_height, float)]
    if len(disc_heights_mm) > 1 and np.median(disc_heights_mm) < MIN_MEDIAN_DISC_HEIGHT_MM:
        return _withhold_all_measurements(output, Code.NO_DISCS.create_finding(), Code.DISCS_FILLED.create_finding())
    if scan is not None and (image_type := scan.metadata.non_hounsfield_type):
        reason = Code.SPECTRAL_MAP.create_finding(kind=image_type)
        return _withhold_measurements(output, _HU_NAMES, reason, reason)
    return output


def _withhold_all_measurements(
    output: CtMeasurementOutput, level_reason: Finding, overall_reason: Finding
) -> CtMeasurementOutput:
    """Withhold all but the acquisition parameters. `overall_reason` requests review once for the whole spine."""
    acquisition_names = set(get_measure_names(Modality.CT, MeasureScope.IMAGE)) - {"aorta_hu", "slice_spacing_mm"}
    output = _withhold_measurements(
        output, output.measurements.definitions.keys() - acquisition_names, level_reason, overall_reason
    )
    return replace(output, measurements=replace(output.measurements, curves=()), angle_lines={})


def _withhold_measurements(
    output: CtMeasurementOutput, names: Container[str], level_reason: Finding, overall_reason: Finding
) -> CtMeasurementOutput:
    """Withhold the measures in `names`, which must include the aortic attenuation and all ROI measures."""

    def withhold_selected(values: MeasurementValues, reason: Finding) -> MeasurementValues:
        return values | withhold_values(filter(names.__contains__, values), reason)

    measurements = output.measurements
    overall_values = withhold_selected(measurements.overall, overall_reason)
    if overall_values["contrast_from"] == "aorta":
        overall_values |= {"contrast": "unknown", "contrast_from": Code.NOT_STATED.create_finding()}
    by_level = {level: withhold_selected(values, level_reason) for level, values in measurements.by_level.items()}
    value_warnings = tuple(
        warning for warning in measurements.value_warnings if not any(map(names.__contains__, warning.measurements))
    )
    updated = replace(measurements, by_level=by_level, overall=overall_values, value_warnings=value_warnings)
    return replace(output, measurements=updated, density_regions={})


def _describe_spacing_error(labels: sitk.Image, vertebrae: Sequence[CtVertebra]) -> str:
    """Describe why the spacing of `labels` is implausible, or return an empty string.

    A stated spacing is rejected only if no spine has such proportions. A placeholder spacing must pass stricter checks.
    """
    complete_vertebrae = [
        vertebra for vertebra in vertebrae if not vertebra.body_partial and vertebra.level not in (Level.C1, Level.C2)
    ]
    relative_sizes = np.array(
        [
            _compute_relative_size(vertebra.level, vertebra.body.shape)
            for vertebra in complete_vertebrae
            if vertebra.body.shape
        ]
    )
    if not has_placeholder_header(labels):
        if len(relative_sizes) >= MIN_BODY_COUNT:
            aspect_ratio_range = UNIT_SPACING_ASPECT_RATIO_RANGE if has_unit_spacing(labels) else ASPECT_RATIO_RANGE
        elif len(relative_sizes) > 1 and has_unit_spacing(labels):
            aspect_ratio_range = FEW_BODIES_ASPECT_RATIO_RANGE
        else:
            return ""
        return _describe_implausible_proportions(relative_sizes, aspect_ratio_range, (0, MAX_WIDTH_RATIO))
    description = (
        _describe_implausible_proportions(
            relative_sizes, UNIT_SPACING_ASPECT_RATIO_RANGE, PLACEHOLDER_WIDTH_RATIO_RANGE
        )
        if len(relative_sizes)
        else ""
    )
    # If the slice spacing is too small, two merged vertebrae may have the height of one.
    levels = tuple(vertebra.level for vertebra in vertebrae)
    centroids = np.array([vertebra.centre_lps_mm for vertebra in vertebrae])
    volumes = np.array([vertebra.volume_mm3 for vertebra in vertebrae])
    if not description and any([*check_centroid_spacing(centroids, levels), *check_vertebra_sizes(volumes, levels)]):
        description = "the vertebrae are irregular in spacing or size"
    return description and f"it is the default of a file without a header, and {description}"


def _compute_relative_size(level: Level, shape: BodyShape) -> np.ndarray:
    """Compute the height of the taller wall, the depth and the width, relative to the typical size at `level`."""
    size_mm = np.array([shape.heights_mm[[0, -1]].max(), shape.depth_mm, shape.width_mm])
    if level.is_cervical:
        return size_mm / TYPICAL_CERVICAL_SIZE_MM
    (typical_mm,) = np.exp(load_bundled_norms().log_sizes[get_thoracolumbar_indices([level])])
    return size_mm / (typical_mm[WALL_SITE_INDICES].max(), *typical_mm[-2:])


def _describe_implausible_proportions(
    relative_sizes: np.ndarray, aspect_ratio_range: tuple[float, float], width_ratio_range: tuple[float, float]
) -> str:
    height_ratio = np.percentile(relative_sizes[:, 0], HEIGHT_PERCENTILE)
    width_ratio = np.sqrt(np.median(relative_sizes[:, 1:], axis=0).prod())
    if not aspect_ratio_range[0] < height_ratio / width_ratio < aspect_ratio_range[1]:
        return f"for their width, the bodies are {height_ratio / width_ratio:.0%} of the usual height"
    return (
        ""
        if width_ratio_range[0] < width_ratio < width_ratio_range[1]
        else f"the bodies are {width_ratio:.0%} of an adult's width"
    )
