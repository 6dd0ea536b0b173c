"""Proposal of the femoral head centres on a lateral radiograph, from a crop of the pelvis below S1."""

from dataclasses import replace

import numpy as np
from PIL import Image

from spinemap.models.specs import XrayNetworkSpec
from spinemap.xray import geometry
from spinemap.xray.detection import acetabulum
from spinemap.xray.geometry import OrientedCrop
from spinemap.xray.model import HIP_LOCATOR, XrayModel
from spinemap.xray.views import SUPERIOR_CORNERS

# The (anterior, inferior) offset of the crop centre from the midpoint of the S1 endplate, in body widths.
CROP_OFFSET_WIDTHS = np.array([0.5, 2.4])
SCALE_BODY_COUNT = 4  # the scale is the median width of this many of the lowest bodies
# The predictions for crops at these (anterior, inferior) shifts, in crop pixels, are averaged.
CROP_SHIFTS_PX = np.array([(0, 0), (5, 2), (-5, 6), (2, -5)])
MIN_IMAGE_MARGIN_WIDTHS = 0.25  # a femoral head whose centre is nearer to the image border is mostly out of view
MIN_ERROR_WIDTHS = 0.2  # allows for the error of the model-labelled centres on which the network is trained


def propose_hip_centres(
    radiograph: Image.Image, corners: np.ndarray, model: XrayModel, rotation_count: int = 0
) -> tuple[np.ndarray, float] | None:
    """Return both femoral head centres, and the standard error of their midpoint along each axis, in pixels.

    Return None if `model` has no hip locator, or if the hips are out of view.

    Args:
        radiograph: The lateral radiograph, with square pixels.
        corners: The corners of consecutive bodies, of which the last is S1.
        model: The networks.
        rotation_count: The number of clockwise 90-degree rotations that make `radiograph` upright.
    """
    if HIP_LOCATOR not in model:
        return None
    spec = model.specs[HIP_LOCATOR]
    crop = build_pelvis_crop(corners, spec, rotation_count)
    if not geometry.are_inside_image(crop.center_px, radiograph):
        return None
    crops = [replace(crop, center_px=crop.center_px + crop.axes @ shift_px) for shift_px in CROP_SHIFTS_PX]
    (outputs,) = model.load_network(HIP_LOCATOR)(np.stack([crop.sample_image(radiograph) for crop in crops])[:, None])
    predictions = np.array([crop.to_image_coordinates(rows[:, :2]) for crop, rows in zip(crops, outputs, strict=True)])
    centers_px, step_px = predictions.mean(axis=0), np.linalg.norm(crop.axes[0])
    width_px = step_px * spec.body_width_px
    margins_px = MIN_IMAGE_MARGIN_WIDTHS * width_px * np.array([[-1], [1]])
    if not geometry.are_inside_image(centers_px.mean(axis=0) + margins_px, radiograph):
        return None
    roof_axes = crop.axes * spec.body_width_px / acetabulum.BODY_WIDTH_PX
    roof_crop = replace(crop, center_px=centers_px.mean(axis=0), axes=roof_axes)
    if (roof_center_px := acetabulum.locate_acetabular_center(radiograph, roof_crop)) is not None:
        # The roof is that of the nearer head, and the network's separation of the heads is retained.
        centers_px += min(roof_center_px - centers_px, key=np.linalg.norm)
    predicted_error_px = (outputs[..., 2].mean() - spec.output_stride / 2) * step_px
    crop_variance = predictions.mean(axis=1).var(axis=0, ddof=1).mean()
    return centers_px, float(np.sqrt(predicted_error_px**2 + crop_variance + (MIN_ERROR_WIDTHS * width_px) ** 2))


def build_pelvis_crop(corners: np.ndarray, spec: XrayNetworkSpec, rotation_count: int = 0) -> OrientedCrop:
    """Return the input crop of the hip locator `spec`. See `propose_hip_centres` for the other arguments."""
    width_px = np.median(geometry.compute_body_width(corners[-SCALE_BODY_COUNT:]))
    facing = geometry.compute_facing_sign(corners)
    rotation = geometry.build_rotation_matrix(-rotation_count * np.pi / 2)
    center_px = corners[-1, SUPERIOR_CORNERS].mean(axis=0) + rotation @ (CROP_OFFSET_WIDTHS * (facing, 1) * width_px)
    anterior_px = rotation @ (facing * width_px / spec.body_width_px, 0)
    return OrientedCrop.from_anterior_vector(center_px, anterior_px, facing, (spec.crop_size_px, spec.crop_size_px))
