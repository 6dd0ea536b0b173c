"""Reading of the foreground of a large mask slice by slice, so that memory use does not depend on its grid."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import BoundingBox, ImageGeometry
from spinemap.io.compression import open_gzip
from spinemap.io.paths import make_itk_safe_path
from spinemap.io.scan import InputMask, ScanMetadata, set_tags
from spinemap.io.shear import SHEAR_TOLERANCE_DEG, compute_shear_deg
from spinemap.io.volume_integrity import seek_nrrd_gzip_data
from spinemap.io.volume_stream import VolumeStream, is_large_scan
from spinemap.io.volume_validation import has_placeholder_header

MASK_MARGIN_MM = 20  # keeps the border of the crop from being taken for the edge of the field of view


def read_segmentation_foreground(path: Path) -> sitk.Image:
    """Read the .seg.nrrd file at `path` with its metadata; if it is large, only around its segments."""
    reader = sitk.ImageFileReader()
    with make_itk_safe_path(path) as itk_path:
        reader.SetFileName(itk_path)
        reader.ReadImageInformation()
        with open_nrrd_stream(path, reader) as stream:
            mask = read_mask_foreground(stream, reader) if stream and is_large_scan(reader.GetSize()) else None
        return mask.image if mask else reader.Execute()


def read_mask_foreground(stream: VolumeStream, reader: sitk.ImageFileReader) -> InputMask | None:
    """Read the non-zero voxels of `stream` with `MASK_MARGIN_MM`, and the metadata that `reader` has read.

    Returns:
        The cropped mask, or None if it must be read whole.
    """
    geometry = stream.geometry
    header_image = geometry.create_header_image()
    # Cropping would move the zero origin by which a placeholder header is recognised.
    if has_placeholder_header(header_image) or compute_shear_deg(geometry.direction_matrix) > SHEAR_TOLERANCE_DEG:
        return None
    crops = list(_iter_slice_crops(stream.read_slices(range(geometry.size[2]))))
    if not crops:
        return None
    first_ijk = np.min([start for start, _ in crops], axis=0)
    last_ijk = np.max([start + crop.shape[::-1] for start, crop in crops], axis=0) - 1
    box = BoundingBox.from_voxel_range(header_image, first_ijk, last_ijk).add_margin(MASK_MARGIN_MM)
    region_start, region_stop = geometry.compute_voxel_range(box)
    dtype = np.float32 if crops[0][1].dtype.kind == "f" else crops[0][1].dtype.newbyteorder("=")
    voxels = np.zeros((region_stop - region_start)[::-1], dtype)
    for start, crop in crops:
        start_kji = (start - region_start)[::-1]
        voxels[tuple(map(slice, start_kji, start_kji + crop.shape))] = crop
    image = geometry.extract_region(region_start, region_stop).apply_to_image(sitk.GetImageFromArray(voxels))
    mask = InputMask.from_image(set_tags(image, {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}))
    return replace(mask, transform_mismatch=stream.metadata.transform_mismatch, source_geometry=geometry)


def _iter_slice_crops(slices: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the start (i, j, k) index and a copy of the foreground, indexed [k, j, i], of each non-empty slice."""
    for k, values in enumerate(slices):
        rows = np.flatnonzero(values.any(axis=1))
        if len(rows):
            band = values[rows[0] : rows[-1] + 1]
            columns = np.flatnonzero(band.any(axis=0))
            yield np.array([columns[0], rows[0], k]), band[None, :, columns[0] : columns[-1] + 1].copy()


@contextmanager
def open_nrrd_stream(path: Path, reader: sitk.ImageFileReader) -> Iterator[VolumeStream | None]:
    """Yield a stream that reads the NRRD file at `path` once and in order, or None if it cannot be streamed.

    `reader` must have read the header of `path`. Only a compressed 8-bit volume is streamed, which is what SpineMap
    and Slicer write for a segmentation with one layer.
    """
    geometry = ImageGeometry.from_image(reader)
    if path.suffix.lower() != ".nrrd" or reader.GetPixelID() != sitk.sitkUInt8 or len(geometry.size) != 3:
        yield None
        return
    with path.open("rb") as file:
        if not seek_nrrd_gzip_data(file):
            yield None
            return
        width, height, _ = geometry.size
        with open_gzip(file) as voxel_file:

            def read_slice() -> np.ndarray:
                content = voxel_file.read(width * height)
                if len(content) < width * height:
                    raise EOFError("the file is truncated")
                return np.frombuffer(content, np.uint8).reshape(height, width)

            yield VolumeStream(geometry, ScanMetadata(), lambda indices: (read_slice() for _ in indices))
