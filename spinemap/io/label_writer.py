"""Streaming writer that resamples a downsampled label map onto the input scan's grid, a few slices at a time."""

import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import BoundingBox, ImageGeometry
from spinemap.io.compression import write_gzip
from spinemap.io.paths import write_image
from spinemap.io.volume_stream import SLICES_PER_CHUNK

_NIFTI_DIM_BYTE_RANGE = slice(42, 48)  # dim[1:4]


def write_resampled_labels(labels: sitk.Image, geometry: ImageGeometry, path: Path) -> None:
    """Resample `labels` onto `geometry` and write them with their metadata to `path`, a .nii.gz or .nrrd file."""
    is_nrrd = path.suffix == ".nrrd"
    header = _build_itk_header(labels, geometry, path if is_nrrd else path.with_suffix(""))
    slabs = (slab.data for slab in _iter_label_slabs(labels, geometry))
    with path.open("wb") as file:
        if is_nrrd:
            header = header.replace(b"\nsizes: 2 2 2\n", b"\nsizes: %d %d %d\n" % geometry.size)
            file.write(header.replace(b"\nencoding: raw\n", b"\nencoding: gzip\n"))
            write_gzip(file, slabs)
        else:
            header[_NIFTI_DIM_BYTE_RANGE] = struct.pack("=3h", *geometry.size)
            write_gzip(file, chain([header], slabs))


def _build_itk_header(labels: sitk.Image, geometry: ImageGeometry, uncompressed_path: Path) -> bytearray:
    """Return the header that ITK writes for a 2 x 2 x 2 image with the origin, spacing and direction of `geometry`.

    ITK writes only complete images. Apart from the size, this header equals that of the full-size image.
    """
    header_image = geometry.create_header_image()
    for key in labels.GetMetaDataKeys():
        header_image.SetMetaData(key, labels.GetMetaData(key))
    write_image(header_image, uncompressed_path)
    content = uncompressed_path.read_bytes()
    uncompressed_path.unlink()
    return bytearray(content[: -header_image.GetNumberOfPixels()])


def _iter_label_slabs(labels: sitk.Image, geometry: ImageGeometry) -> Iterator[np.ndarray]:
    is_empty = not sitk.GetArrayViewFromImage(labels).any()
    start, stop = np.zeros((2, 3), int) if is_empty else geometry.compute_voxel_range(BoundingBox.from_mask(labels))
    width, height, depth = geometry.size
    for first_slice in range(0, depth, SLICES_PER_CHUNK):
        slab = np.zeros((min(SLICES_PER_CHUNK, depth - first_slice), height, width), np.uint8)
        if first_slice < stop[2] and first_slice + len(slab) > start[2]:
            resampled_region = geometry.extract_region(
                (*start[:2], first_slice), (*stop[:2], first_slice + len(slab))
            ).resample_labels(labels)
            slab[:, start[1] : stop[1], start[0] : stop[0]] = sitk.GetArrayViewFromImage(resampled_region)
        yield slab
