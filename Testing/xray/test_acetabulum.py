"""The circular Hough transform, on drawn acetabular roofs."""

import numpy as np
import pytest
from PIL import Image

from spinemap.xray.detection.acetabulum import BODY_WIDTH_PX, locate_acetabular_center
from spinemap.xray.geometry import OrientedCrop, build_rotation_matrix

IMAGE_SIZE_PX = 600
HEAD_CENTER_PX = np.array([310, 280])


def draw_pelvis(rng, roof_contrast, radius_px=60, superior=(0, -1)):
    """Return noise with a straight bright wire, and an arc on the `superior` side of `HEAD_CENTER_PX`."""
    offsets_px = np.indices((IMAGE_SIZE_PX,) * 2).T + 0.5 - HEAD_CENTER_PX
    roof = np.exp(-np.square((np.linalg.norm(offsets_px, axis=2) - radius_px) / 4)) * (offsets_px @ superior > 0)
    pixels = 0.5 + roof_contrast * roof + rng.normal(0, 0.02, roof.shape)
    pixels[250:253] = 1
    return Image.fromarray(pixels.astype(np.float32))


@pytest.mark.parametrize("seed", range(8))
def test_faint_roof_is_located_at_any_scale_facing_and_rotation(seed):
    rng, rotation, facing = np.random.default_rng(seed), build_rotation_matrix(seed * np.pi / 2), (-1) ** (seed // 4)
    width_px = rng.uniform(60, 110)
    radiograph = draw_pelvis(rng, 0.03, rng.uniform(0.6, 0.85) * width_px, rotation @ (0, -1))
    initial_center_px = HEAD_CENTER_PX + rng.uniform(-0.6, 0.6, 2) * width_px
    crop = OrientedCrop(initial_center_px, rotation * (facing, 1) * width_px / BODY_WIDTH_PX, (1, 1))
    assert locate_acetabular_center(radiograph, crop) == pytest.approx(HEAD_CENTER_PX, abs=0.1 * width_px)


@pytest.mark.parametrize("center_px", [HEAD_CENTER_PX, (300, IMAGE_SIZE_PX), (-500, -500)], ids=str)
def test_noise_wire_and_image_border_are_no_roof(center_px):
    crop = OrientedCrop(np.array(center_px, float), np.eye(2) * 3, (1, 1))
    assert locate_acetabular_center(draw_pelvis(np.random.default_rng(0), 0), crop) is None
