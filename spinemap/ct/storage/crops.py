"""Export of each vertebra as an image and masks on a fixed grid in the axes of its body."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import BoundingBox, ImageGeometry, build_orthonormal_frame, create_image_like
from spinemap.ct.measure.density import rasterize_rois
from spinemap.ct.result import CtResult, CtVertebra
from spinemap.io.filenames import CROP_FILENAMES, CROP_TABLE_FILENAME
from spinemap.io.paths import write_image
from spinemap.io.tables import write_csv
from spinemap.io.volume_validation import MIN_HU, replace_out_of_range_values, squeeze_extra_axes

CROP_SPACING_MM = 1.0
# Towards left, posterior and superior. The grid holds an adult's transverse and spinous processes, and each side is a
# multiple of 16 for networks that pool four times.
CROP_SIZE = (112, 128, 96)
BODY_CENTER_INDEX = (56, 40, 56)
COMPRESSION_LEVEL = 1  # CT noise is incompressible, so a higher level only takes longer


def write_crops(result: CtResult, body_labels: sitk.Image, scan: sitk.Image, output_directory: Path) -> None:
    """Write the crops of each vertebra of `result` from `scan` and `body_labels` to `output_directory`, with a table.

    A mask that would be empty is omitted, such as the ROI of a level whose attenuation is withheld.
    """
    scan, rows = squeeze_extra_axes(scan), []
    for vertebra in result.vertebrae:
        level, roi = vertebra.level, result.density_regions.get(vertebra.level)
        image = _resample_scan(scan, _build_crop_geometry(vertebra, result.vertebrae))
        images = {
            "image": image,
            "vertebra": _resample_mask(result.labels, level.value, image),
            "body": _resample_mask(body_labels, level.value, image),
            "roi": rasterize_rois([roi] if roi else [], image),
        }
        filenames = {
            content: filename
            for content, filename in CROP_FILENAMES[level].items()
            if sitk.GetArrayViewFromImage(images[content]).any()
        }
        for content, filename in filenames.items():
            write_image(images[content], output_directory / filename, compressionLevel=COMPRESSION_LEVEL)
        rows.append(
            {"level": level.name}
            | {content: filenames.get(content) for content in images}
            | {
                "spacing_mm": CROP_SPACING_MM,
                "confidence": round(vertebra.confidence, 3),
                "partial": vertebra.partial,
                "body_partial": vertebra.body_partial,
            }
        )
    write_csv(output_directory / CROP_TABLE_FILENAME, rows, list(rows[0]))


def _build_crop_geometry(vertebra: CtVertebra, vertebrae: Sequence[CtVertebra]) -> ImageGeometry:
    """Build the grid of `vertebra`. Without a fitted body, it has the axes of the nearest of `vertebrae` with one."""
    nearest_first = sorted(vertebrae, key=lambda other: abs(other.level.index - vertebra.level.index))
    axes = next((other.body.shape.axes for other in nearest_first if other.body.shape), np.eye(3))
    axes = build_orthonormal_frame(axes[:, 2], axes[:, 1])  # stored axes are rounded
    origin_lps_mm = vertebra.centre_lps_mm - CROP_SPACING_MM * axes @ BODY_CENTER_INDEX
    return ImageGeometry(CROP_SIZE, tuple(origin_lps_mm.tolist()), (CROP_SPACING_MM,) * 3, tuple(axes.ravel().tolist()))


def _resample_scan(scan: sitk.Image, geometry: ImageGeometry) -> sitk.Image:
    """Interpolate `scan` linearly on `geometry` as int16 HU, with air for padding and outside the scan."""
    reference_image = geometry.create_empty_image(sitk.sitkUInt8)
    region = BoundingBox.from_image(reference_image).crop_image(scan)
    region = create_image_like(region, replace_out_of_range_values(sitk.GetArrayViewFromImage(region)))
    hu = sitk.Resample(region, reference_image, sitk.Transform(), sitk.sitkLinear, MIN_HU, sitk.sitkFloat32)
    return create_image_like(hu, np.rint(sitk.GetArrayViewFromImage(hu)).astype(np.int16))


def _resample_mask(labels: sitk.Image, label_value: int, reference_image: sitk.Image) -> sitk.Image:
    """Return the mask of `label_value` on the grid of `reference_image`, by linear interpolation of its indicator."""
    mask = BoundingBox.from_image(reference_image).crop_image(labels) == label_value
    if sitk.GetArrayViewFromImage(mask).any():
        mask = BoundingBox.from_mask(mask).crop_image(mask)
    return sitk.Resample(mask, reference_image, sitk.Transform(), sitk.sitkLinear, 0, sitk.sitkFloat32) > 0.5
