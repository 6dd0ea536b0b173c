"""Localisation of the femoral heads. Phantoms test the geometry and the reasons for withholding, not accuracy."""

import numpy as np
import pytest
import SimpleITK as sitk

from spinemap import Code
from spinemap.ct.measure.femoral_heads import locate_femoral_heads

HEAD_CENTERS_MM = np.array([[-86.3, -24.6, -101.2], [84.1, -19.4, -96.7]])  # from S1, right then left
HEAD_RADIUS_MM = 23
SPACING_MM = 1.5
ORIGIN_MM = np.array([-135, -70, -150])


def build_hips(head_hu=(350, 350), centers_mm=HEAD_CENTERS_MM):
    """Return a noisy scan of two spheres, each below a concentric acetabular shell. A head of None is omitted."""
    z, y, x = (SPACING_MM * indices for indices in np.indices((68, 64, 180), np.float32, sparse=True))
    hu = np.random.default_rng(0).normal(40, 15, (68, 64, 180))
    for center_mm, attenuation_hu in zip(centers_mm - ORIGIN_MM, head_hu, strict=True):
        if attenuation_hu is not None:
            distances_mm = np.sqrt((x - center_mm[0]) ** 2 + (y - center_mm[1]) ** 2 + (z - center_mm[2]) ** 2)
            hu += attenuation_hu * np.clip((HEAD_RADIUS_MM - distances_mm) / SPACING_MM + 0.5, 0, 1)
            hu += 700 * np.clip(2 - abs(distances_mm - HEAD_RADIUS_MM - 5), 0, 1) * (z > center_mm[2])
    scan = sitk.GetImageFromArray(hu.astype(np.int16))
    scan.SetSpacing([SPACING_MM] * 3)
    scan.SetOrigin(ORIGIN_MM.tolist())
    return scan


@pytest.mark.parametrize("zoom", [1, 1.6])
def test_spheres_match_heads_and_not_acetabula(zoom):
    scan = build_hips()
    scan.SetSpacing([SPACING_MM / zoom] * 3)
    scan.SetOrigin((ORIGIN_MM / zoom).tolist())
    hips = locate_femoral_heads(scan, np.array([4, -6, 5]), zoom=zoom)
    assert hips.centers_lps_mm == pytest.approx(HEAD_CENTERS_MM / zoom, abs=0.5)
    assert [head.radius_mm for head in hips.heads] == pytest.approx([HEAD_RADIUS_MM / zoom] * 2, abs=0.7)


@pytest.mark.parametrize(
    ("create_scan", "expected_code", "head_count"),
    [
        (lambda: build_hips((350, 3000)), Code.HIP_PROSTHESIS, 1),
        (lambda: build_hips((350, None)), Code.HIP_NOT_SPHERICAL, 1),
        (lambda: build_hips()[:, :, 42:], Code.HIP_NOT_IN_VIEW, 0),
        (lambda: build_hips()[:130], Code.HIP_NOT_IN_VIEW, 1),
        (lambda: build_hips(centers_mm=np.array([[-65, -10, -80], [100, -30, -115]])), Code.HIPS_ASYMMETRIC, 0),
    ],
    ids=["prosthesis", "absent", "scan ends at the dome", "narrow field of view", "asymmetric"],
)
def test_missing_head_has_reason(create_scan, expected_code, head_count):
    hips = locate_femoral_heads(create_scan(), np.zeros(3))
    assert (hips.reason.code, len(hips.heads)) == (expected_code, head_count)
