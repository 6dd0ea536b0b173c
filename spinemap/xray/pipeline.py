"""The X-ray pipeline, from a radiograph to labeled and measured vertebral bodies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image

from spinemap.core.chosen_angles import AngleArgument, normalize_chosen_angles
from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measurements import Side
from spinemap.core.text import parse_enum
from spinemap.core.types import ProgressCallback, ignore_progress
from spinemap.xray.bodies import stack_corners
from spinemap.xray.calibration import get_patient_left_side, get_pixel_aspect_ratio, get_pixel_calibration
from spinemap.xray.detection.hips import propose_hip_centres
from spinemap.xray.geometry import ViewClass
from spinemap.xray.measure.monte_carlo import count_body_rotations
from spinemap.xray.model import XrayModel
from spinemap.xray.network_method import DetectionOutput, detect_with_network
from spinemap.xray.preprocessing import (
    DownsampledRadiograph,
    compute_downsampling_factor,
    convert_to_grayscale,
    downsample_radiograph,
    get_image,
    get_radiograph_size,
    resample_to_square_pixels,
)
from spinemap.xray.result import (
    ClusteringMethod,
    HipCentres,
    HoughTemplate,
    XrayMethod,
    XrayOptions,
    XrayResult,
    XrayVertebra,
)
from spinemap.xray.result_builder import build_xray_result
from spinemap.xray.user_points import (
    HipArgument,
    LevelArgument,
    format_level_points,
    parse_hip_centres,
    parse_level_points,
)
from spinemap.xray.views import ViewName

# Plausible centroid spacings, from that of a toddler to that of a tall adult with radiographic magnification.
CERVICAL_SPACING_RANGE_MM = (7, 30)
THORACOLUMBAR_SPACING_RANGE_MM = (10, 60)


def localize_xray(
    film: np.ndarray | sitk.Image | DownsampledRadiograph,
    *,
    method: XrayMethod | str = XrayMethod.NETWORK,
    view: ViewName | str | None = None,
    top: Level | str | None = None,
    levels: LevelArgument = None,
    hip_centres: HipArgument = None,
    angles: AngleArgument = None,
    roi: Sequence[float] | None = None,
    template: HoughTemplate | str = HoughTemplate.M2,
    clustering: ClusteringMethod | str = ClusteringMethod.FCM,
    pixel_mm: float | None = None,
    patient_left: Side | str | None = None,
    model: str | Path | XrayModel | None = None,
    progress: ProgressCallback = ignore_progress,
) -> XrayResult:
    """Detect, label and measure the vertebral bodies on a frontal or lateral radiograph.

    >>> result = localize_xray(read_film("neck.png"))  # doctest: +SKIP

    Args:
        film: The radiograph, as a SimpleITK image or as an array of [y, x] or [y, x, channel].
        method: "network", or "hough" for the method of Mehmood et al. (2017).
        view: "lateral" or "frontal". By default, the view is classified automatically.
        top: The level of the most cranial detected body, such as "T12".
        levels: The levels of the bodies at given pixels, such as ["S1@410,1650"] or {"S1": (410, 1650)}.
        hip_centres: The centres of one or both femoral heads on a lateral radiograph, in pixels, such as
            [(520, 1840), (534, 1851)].
        angles: Further angles to measure, each from the superior endplate of one level to the inferior endplate of
            another, such as ["T10:L2"].
        roi: For "hough", the ROI around C3 to C7 as x0, y0, x1, y1 in pixels. By default, the network locates it.
        template: For "hough", the mean-shape template: "M1" to "M4".
        clustering: For "hough", the clustering algorithm: "fcm" or "kmeans".
        pixel_mm: The pixel width at the spine, in mm. By default, it is read from the DICOM tags if present. If it
            implies an implausible vertebral size, no lengths in mm are reported.
        patient_left: The side of a frontal image on which the patient's left lies: "left" or "right". By default, it is
            read from DICOM's PatientOrientation. If it is unknown, the reported sides are those of the image.
        model: A model directory from `spinemap train`, to use instead of the bundled model.
        progress: A callback that receives the name of each step and the fraction completed.

    Raises:
        SpineMapError: If the input is invalid or no spine is found.
    """
    image = get_image(film)
    pixel_mm, calibration_plane = get_pixel_calibration(image) if pixel_mm is None else (pixel_mm, "patient")
    aspect_ratio, size_px = get_pixel_aspect_ratio(image), get_radiograph_size(film)
    level_points, hips = parse_level_points(levels, size_px), HipCentres(parse_hip_centres(hip_centres, size_px))
    options = XrayOptions(
        method=parse_enum(XrayMethod, method, "method"),
        view=None if view is None else parse_enum(ViewName, view, "view"),
        top=None if top is None else Level.from_name(top).name,
        roi=None if roi is None else tuple(map(float, roi)),
        template=parse_enum(HoughTemplate, template, "template"),
        clustering=parse_enum(ClusteringMethod, clustering, "clustering"),
        pixel_mm=pixel_mm,
        calibration_plane=calibration_plane,
        pixel_aspect_ratio=aspect_ratio,
        patient_left_side=None if patient_left is None else parse_enum(Side, patient_left, "patient_left side").value,
        level_points=format_level_points(level_points),
        angles=normalize_chosen_angles(angles),
    )
    if options.method is XrayMethod.HOUGH and (level_points or hips.points_px or options.angles):
        raise SpineMapError("levels, hip_centres and angles require the network method; hough finds no corners.")
    film = downsample_radiograph(film) if roi is None else film
    factor = compute_downsampling_factor(size_px) if isinstance(film, DownsampledRadiograph) else 1
    input_grayscale = convert_to_grayscale(get_image(film))
    xray_model = model if isinstance(model, XrayModel) else XrayModel(model)
    grayscale = resample_to_square_pixels(input_grayscale, aspect_ratio)

    progress("Detecting the vertebral bodies", 0.1)
    stages: dict[str, np.ndarray] = {}
    if options.method is XrayMethod.HOUGH:
        from spinemap.xray.hough.method import detect_with_hough  # scikit-image is slow to import

        square_roi = options.roi and tuple(np.multiply(options.roi, (1, aspect_ratio) * 2))
        detection, stages = detect_with_hough(grayscale, xray_model, replace(options, roi=square_roi))
    elif roi is not None:
        raise SpineMapError(f"roi={options.roi} requires the hough method; the network method takes no ROI.")
    else:
        points_px = {level: np.multiply(point, (1, aspect_ratio)) / factor for level, point in level_points.items()}
        detection = detect_with_network(grayscale, xray_model, options, points_px)
    detection = detection.to_input_orientation(grayscale)
    if hips.points_px and detection.view_class is ViewClass.FRONTAL:
        raise SpineMapError(
            "Hip centres apply only to a lateral radiograph, but the view is frontal. Remove them, or set the view to "
            "lateral if it was misclassified."
        )
    if options.method is XrayMethod.NETWORK and detection.view_class is not ViewClass.FRONTAL and not hips.points_px:
        hips = _propose_hips(grayscale, detection, xray_model, factor).scale_y(1 / aspect_ratio)
    xray_model.release_networks()  # the caller may hold the model while it writes the result

    detection = replace(detection, bodies=[_scale_body(body, factor) for body in detection.bodies])
    if options.pixel_mm and (spacing_flag := _check_pixel_spacing(detection.bodies, options.pixel_mm)):
        detection = replace(detection, review_flags=[spacing_flag, *detection.review_flags])
        options = replace(options, pixel_mm=None, calibration_plane=None)

    empty_result = XrayResult(
        vertebrae=(),
        view=detection.view_class.view,
        facing={ViewClass.FACING_LEFT: "left", ViewClass.FACING_RIGHT: "right"}.get(detection.view_class),
        size_px=size_px,
        options=options,
        hips=hips,
        stages=stages,
        model_checksum=xray_model.checksum,
        model_directory=xray_model.custom_directory,
    )
    # If the spine is not upright, the image may have been rotated without an update of PatientOrientation.
    if patient_left is None and not count_body_rotations(detection.bodies):
        empty_result = replace(empty_result, options=replace(options, patient_left_side=get_patient_left_side(image)))
    result = build_xray_result(empty_result, detection.bodies, detection.review_flags)
    if hips.is_proposed and any(finding.code is Code.HIPS_IMPLAUSIBLE for finding in result.findings):
        return build_xray_result(replace(empty_result, hips=HipCentres()), detection.bodies, detection.review_flags)
    return result


def _propose_hips(grayscale: Image.Image, detection: DetectionOutput, model: XrayModel, factor: int) -> HipCentres:
    """Return the hip centres that `model` proposes below S1, scaled by `factor`; no points if they are out of view."""
    if detection.bodies[-1].level is not Level.S1:
        return HipCentres()
    corners = stack_corners(detection.bodies, detection.view_class)
    proposal = propose_hip_centres(grayscale, corners, model, count_body_rotations(detection.bodies))
    if proposal is None:
        return HipCentres()
    points_px, error_px = proposal
    points_px = factor * points_px.clip(0, grayscale.size)  # of two heads, one may lie just beyond the border
    return HipCentres(tuple(map(tuple, points_px.tolist())), factor * error_px, is_proposed=True)


def _scale_body(body: XrayVertebra, factor: int) -> XrayVertebra:
    errors_px = {name: factor * error for name, error in body.corner_errors_px.items()}
    return replace(body.transform_points(lambda points: factor * points), corner_errors_px=errors_px)


def _check_pixel_spacing(bodies: list[XrayVertebra], pixel_mm: float) -> Finding | None:
    """Return a warning if `pixel_mm` implies an implausible centroid spacing for `bodies`.

    Exporters may write a default spacing, or the spacing that the image had before it was resized, and a user may
    enter a value in the wrong unit.
    """
    steps_px = np.diff([body.centre_px for body in bodies], axis=0)
    spacing_mm = np.median(np.linalg.norm(steps_px, axis=1)) * pixel_mm
    min_spacing_mm, max_spacing_mm = (
        CERVICAL_SPACING_RANGE_MM if bodies[len(bodies) // 2].level.is_cervical else THORACOLUMBAR_SPACING_RANGE_MM
    )
    if min_spacing_mm <= spacing_mm <= max_spacing_mm:
        return None
    return Code.SCALE_IMPOSSIBLE.create_finding(pixel=f"{pixel_mm:.3g}", pitch=f"{spacing_mm:.3g}")
