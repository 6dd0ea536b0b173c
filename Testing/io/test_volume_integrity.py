"""Compressed volume files with damaged data, which ITK alone reads without an error."""

import gzip

import numpy as np
import pytest
import SimpleITK as sitk

from spinemap import SpineMapError, read_film, read_mask, read_scan
from spinemap.ct.downsampling import load_scan
from spinemap.io import volume_stream

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (40, 70, 64), np.int16)


def write_volume(path, voxels=VOXELS):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((1.5, 1.5, 2))
    sitk.WriteImage(image, path, useCompression=True)
    return path


def damage_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize(("read", "slice_count"), [(read_scan, 40), (read_mask, 40), (read_film, 1)])
def test_one_flipped_bit_is_rejected(tmp_path, suffix, read, slice_count):
    path = write_volume(tmp_path / f"a{suffix}", VOXELS[:slice_count])
    assert sitk.GetArrayFromImage(read(path)).size == VOXELS[:slice_count].size
    with pytest.raises(SpineMapError, match="Cannot read"):
        read(damage_file(path))


def test_damaged_large_scan_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(volume_stream, "LARGE_SCAN_VOXEL_COUNT", 1000)
    with pytest.raises(SpineMapError, match="Cannot read"):
        load_scan(damage_file(write_volume(tmp_path / "a.nii.gz")))


@pytest.mark.parametrize("trailer", [b"", bytes(512)], ids=["none", "padding"])
def test_several_members_and_padding_are_accepted(tmp_path, trailer):
    content = gzip.decompress(write_volume(tmp_path / "a.nii.gz").read_bytes())
    members = [gzip.compress(content[start : start + 50_000]) for start in range(0, len(content), 50_000)]
    (tmp_path / "b.nii.gz").write_bytes(b"".join(members) + trailer)
    assert np.array_equal(sitk.GetArrayFromImage(read_scan(tmp_path / "b.nii.gz")), VOXELS)
