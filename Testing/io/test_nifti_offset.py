"""Reading of 16-bit NIfTI scans with an intercept, which bypasses ITK's conversion to float32."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from spinemap import read_scan
from spinemap.core.geometry import ImageGeometry


@pytest.mark.parametrize(("stored_type", "slope"), [("<i2", 1), (">i2", 1), ("<u2", 1), ("<i2", 2)])
def test_scan_with_intercept_matches_itk(tmp_path, stored_type, slope):
    stored = np.random.default_rng(0).integers(0, 3000, (9, 8, 7)).astype(stored_type)
    affine = np.array([[0, -0.8, 0, 11], [0.7, 0, 0, -5], [0, 0, 2.5, 30], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(stored, affine, nibabel.Nifti1Header(endianness=stored_type[0]), dtype=stored.dtype)
    image.header.set_slope_inter(slope, -1024)
    image.to_filename(path := tmp_path / "scan.nii.gz")
    scan, expected = read_scan(path), sitk.ReadImage(path)
    np.testing.assert_array_equal(sitk.GetArrayViewFromImage(scan), slope * stored.T.astype(int) - 1024)
    assert ImageGeometry.from_image(scan) == ImageGeometry.from_image(expected)
