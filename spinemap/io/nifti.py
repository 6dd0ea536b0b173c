"""NIfTI handling that ITK lacks: file resolution, NIfTI-2, header extensions, and truncation and qform/sform checks.

The qform and sform come from the header fields that ITK reports. nibabel is imported only for NIfTI-2 and for large
scans, because it imports SciPy and pydicom, which takes about 0.3 s.
"""

import os
import shutil
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from io import BufferedIOBase
from math import prod
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import ImageGeometry
from spinemap.io.compression import is_gzipped, open_gzip
from spinemap.io.paths import make_itk_safe_path
from spinemap.io.scan import ScanMetadata
from spinemap.io.sform_mode import read_nifti_information
from spinemap.io.shear import SHEAR_TOLERANCE_DEG, compute_shear_deg
from spinemap.io.temporary_files import create_temporary_directory
from spinemap.io.volume_stream import VolumeStream
from spinemap.io.volume_validation import replace_padding_in_place, validate_volume_size

SPACING_RELATIVE_TOLERANCE = 0.01  # fraction of the voxel spacing
ORIGIN_TOLERANCE_MM = 0.5
_HEADER_BYTES = 348
_NIFTI2_HEADER_BYTES = 540
_PIXDIM_OFFSET = 76
_SCL_SLOPE_OFFSET = 112  # followed by scl_inter
_INTEGER_TYPES = {"4": "i2", "512": "u2"}  # NumPy types by NIfTI datatype code
_VOX_OFFSET_FIELDS = {_HEADER_BYTES: ("f", 108), _NIFTI2_HEADER_BYTES: ("q", 168)}  # struct format and byte offset
_MAX_EXTENSION_BYTES = 16_000_000
_PAIR_SUFFIXES = (".hdr", ".img", ".hdr.gz", ".img.gz")
_RAS_TO_LPS = np.array([[-1], [-1], [1]])
_MM_PER_UNIT = {1: 1000, 3: 0.001}  # keyed by the spatial bits of xyzt_units: 1 is metres, 3 is micrometres


def is_nifti(path: Path) -> bool:
    """Return whether `path` is a NIfTI file, regardless of its extension, or one file of a .hdr/.img pair."""
    return _is_header_image_pair(path) or _detect_nifti_version(path) > 0


@contextmanager
def make_itk_compatible(path: Path, input_name: str) -> Iterator[Path]:
    """Yield `path`, or a temporary NIfTI-1 copy if ITK would reject the file or read a different one.

    `input_name` names the input in error messages.
    """
    if _is_header_image_pair(path):
        _find_pair_file(path, ".img")
        yield path
        return
    version, suffix = _detect_nifti_version(path), ".nii.gz" if is_gzipped(path) else ".nii"
    # ITK would read the voxels of the uncompressed file.
    has_uncompressed_sibling = suffix == ".nii.gz" and path.with_suffix("").exists()
    if version == 1 and path.name.endswith(suffix) and not has_uncompressed_sibling:
        yield path
        return
    with create_temporary_directory() as temporary_directory:
        copy_path = Path(shutil.copyfile(path, Path(temporary_directory, f"copy{suffix}")))
        yield copy_path if version == 1 else _convert_to_nifti1(copy_path, input_name)


def check_nifti_not_truncated(path: Path) -> None:
    """Raise `EOFError` if the NIfTI file at `path` is truncated; ITK would silently leave the missing voxels blank."""
    reader = sitk.ImageFileReader()
    with make_itk_safe_path(path) as itk_path:
        reader.SetFileName(itk_path)
        read_nifti_information(reader)
    voxel_bytes = prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
    data_path = _find_pair_file(path, ".img") if _is_header_image_pair(path) else path
    expected_bytes, actual_bytes = int(float(reader.GetMetaData("vox_offset"))) + voxel_bytes, data_path.stat().st_size
    if data_path.suffix.lower() == ".gz":
        with data_path.open("rb") as file:
            file.seek(-4, os.SEEK_END)
            # The gzip trailer stores the uncompressed size.
            if int.from_bytes(file.read(), "little") == expected_bytes % 2**32:
                return
        with open_gzip(data_path) as decompressed_file:
            actual_bytes = decompressed_file.seek(0, os.SEEK_END)
    if actual_bytes < expected_bytes:
        raise EOFError(f"{data_path.name if _is_header_image_pair(path) else 'the file'} is truncated")


def read_offset_integers(path: Path, reader: sitk.ImageFileReader) -> sitk.Image | None:
    """Read a 3D file of 16-bit integers with a whole-number intercept as int16, or return None for any other file.

    ITK would convert such a file to float32, which takes twice the time and two and a half times the memory. `reader`
    must have read the header of `path`. Values beyond the range of int16 are clipped, and padding becomes air.
    """
    stored_type = _INTEGER_TYPES.get(reader.GetMetaData("datatype"))
    if not stored_type or _is_header_image_pair(path) or reader.GetDimension() != 3:
        return None
    with _open_decompressed(path) as file:
        header = file.read(_HEADER_BYTES)
        byte_order = _detect_byte_order(header)
        slope, intercept = struct.unpack_from(f"{byte_order}2f", header, _SCL_SLOPE_OFFSET)
        limits = np.iinfo(np.int16)
        if slope != 1 or not intercept.is_integer() or not (intercept and limits.min <= intercept <= limits.max):
            return None
        file.seek(int(float(reader.GetMetaData("vox_offset"))))
        voxels = np.empty(reader.GetSize()[::-1], np.int16)
        for plane in voxels:
            content = file.read(plane.nbytes)
            if len(content) < plane.nbytes:
                raise EOFError("the file is truncated")
            values = np.frombuffer(content, byte_order + stored_type).reshape(plane.shape)
            if limits.min <= int(values.min()) + intercept and int(values.max()) + intercept <= limits.max:
                np.add(values, int(intercept), out=plane, dtype=np.int16, casting="unsafe")
            else:
                plane[...] = (values + np.int32(intercept)).clip(limits.min, limits.max)
    replace_padding_in_place(voxels)
    return ImageGeometry.from_image(reader).apply_to_image(sitk.GetImageFromArray(voxels))


def read_header_extensions(path: Path) -> list[bytes]:
    """Return the content of each header extension of the NIfTI file at `path`, which ITK does not expose."""
    is_pair = _is_header_image_pair(path)
    header_bytes = _NIFTI2_HEADER_BYTES if _detect_nifti_version(path) == 2 else _HEADER_BYTES
    with _open_decompressed(_find_pair_file(path, ".hdr") if is_pair else path) as file:
        header = file.read(header_bytes)
        if not any(file.read(4)[:1]):  # the first byte after the header indicates whether extensions follow
            return []
        byte_order = _detect_byte_order(header)
        field_format, field_offset = _VOX_OFFSET_FIELDS[header_bytes]
        (data_offset,) = struct.unpack_from(byte_order + field_format, header, field_offset)
        byte_count = _MAX_EXTENSION_BYTES if is_pair else int(data_offset) - file.tell()
        content = file.read(min(max(byte_count, 0), _MAX_EXTENSION_BYTES))
    extensions, start = [], 0
    # Each extension starts with its total size and its type code, as two 32-bit integers.
    while start + 8 <= len(content) and (size := struct.unpack_from(f"{byte_order}i", content, start)[0]) >= 8:
        extensions.append(content[start + 8 : start + size])
        start += size
    return extensions


def apply_sform(image: sitk.Image, path: Path, reader: sitk.ImageFileReader, was_orthogonalized: bool) -> str:
    """Apply the sform's geometry to `image` where ITK does not, and describe any inconsistency in the header.

    Args:
        image: The image as ITK read it. It is modified in place.
        path: The NIfTI file.
        reader: The reader that read `image`.
        was_orthogonalized: Whether ITK was permitted to orthogonalise the axes of the sform.

    Returns:
        The description of the inconsistency, or "" if there is none.
    """
    if not reader.HasMetaDataKey("sform_code") or reader.GetMetaData("sform_code") == "0":
        return ""
    unit_mm = _MM_PER_UNIT.get(int(reader.GetMetaData("xyzt_units")) & 7, 1)
    sform = np.array([reader.GetMetaData(f"srow_{axis}").split() for axis in "xyz"], float) * _RAS_TO_LPS
    column_norms = np.linalg.norm(sform[:, :3], axis=0)
    if not column_norms.all():  # sform_code is set, but the sform is degenerate
        return ""
    axes, has_qform = sform[:, :3] / column_norms, reader.GetMetaData("qform_code") != "0"
    is_sheared = compute_shear_deg(axes) > SHEAR_TOLERANCE_DEG
    if was_orthogonalized or is_sheared:
        image.SetDirection(axes.ravel().tolist())
        image.SetOrigin(sform[:, 3].tolist())

    sform_spacing_mm, pixdim_mm = column_norms * unit_mm, np.array(image.GetSpacing())
    # Under gantry tilt, pixdim is the spacing along the slice normal and the sform has the spacing along the table.
    normal_spacing_mm = sform_spacing_mm * (1, 1, abs(np.linalg.det(axes)))
    if not any(
        np.allclose(pixdim_mm, spacing_mm, rtol=SPACING_RELATIVE_TOLERANCE)
        for spacing_mm in (sform_spacing_mm, normal_spacing_mm)
    ):
        mismatch = (
            f"pixdim has voxels of {_format_spacing(pixdim_mm)} mm "
            f"and the sform of {_format_spacing(sform_spacing_mm)} mm"
        )
        if has_qform:
            raise ValueError(f"its header is inconsistent: {mismatch}. Correct the one that is wrong.")
        mismatch += ", and the sform was used"
    elif has_qform and (difference := _describe_qform_difference(path, reader, axes, sform[:, 3], is_sheared)):
        mismatch = f"its qform and sform differ {difference}, and it was positioned as in Slicer"
    else:
        mismatch = ""
    if not np.allclose(pixdim_mm, sform_spacing_mm, rtol=SPACING_RELATIVE_TOLERANCE):
        image.SetSpacing(sform_spacing_mm.tolist())
    return mismatch


@contextmanager
def open_slice_stream(
    path: Path, reader: sitk.ImageFileReader, was_orthogonalized: bool
) -> Iterator[VolumeStream | None]:
    """Yield a slice stream over the scan at `path`, or None if the scan cannot be streamed.

    `reader` and `was_orthogonalized` are passed to `apply_sform`.
    """
    size = reader.GetSize()
    if _is_header_image_pair(path) or len(size) > 3 or reader.GetNumberOfComponents() > 1:
        yield None
        return
    header_image = ImageGeometry.from_image(reader).create_header_image()
    metadata = ScanMetadata(transform_mismatch=apply_sform(header_image, path, reader, was_orthogonalized))
    geometry = replace(ImageGeometry.from_image(header_image), size=size)
    if compute_shear_deg(geometry.direction_matrix) > SHEAR_TOLERANCE_DEG:
        yield None
        return
    import nibabel  # ITK would decompress the file from its start for each slice

    with _open_decompressed(path) as file:
        header = nibabel.Nifti1Header(file.read(_HEADER_BYTES), check=False)  # ITK has already validated the header
        slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]]).tolist()
        data_offset = int(float(reader.GetMetaData("vox_offset")))
        voxels = nibabel.arrayproxy.ArrayProxy(
            file, (size, header.get_data_dtype(), data_offset, slope or 1, intercept)
        )
        yield VolumeStream(geometry, metadata, lambda indices: (voxels[:, :, k].T for k in indices))


def _describe_qform_difference(
    path: Path, reader: sitk.ImageFileReader, sform_axes: np.ndarray, sform_origin: np.ndarray, is_sheared: bool
) -> str:
    quaternion_bcd = np.array([float(reader.GetMetaData(f"quatern_{component}")) for component in "bcd"])
    versor = sitk.VersorTransform([*quaternion_bcd, np.sqrt(max(1 - quaternion_bcd @ quaternion_bcd, 0))])
    rotation = np.reshape(versor.GetMatrix(), (3, 3))
    qform_axes = rotation * (1, 1, _read_qfac(path)) * _RAS_TO_LPS
    qform_origin = np.array([float(reader.GetMetaData(f"qoffset_{axis}")) for axis in "xyz"]) * _RAS_TO_LPS[:, 0]
    angle_deg = np.degrees(np.arccos((qform_axes * sform_axes).sum(axis=0).clip(-1, 1))).max()
    if angle_deg > SHEAR_TOLERANCE_DEG and not is_sheared:  # a qform cannot represent shear
        return f"by {angle_deg:.0f} degrees"
    distance_mm = np.linalg.norm(qform_origin - sform_origin)
    return f"by {distance_mm:.3g} mm" if distance_mm > ORIGIN_TOLERANCE_MM else ""


def _read_qfac(path: Path) -> int:
    """Read the sign of the qform's third axis from pixdim[0], which ITK always reports as 0."""
    with _open_decompressed(_find_pair_file(path, ".hdr") if _is_header_image_pair(path) else path) as file:
        header = file.read(_HEADER_BYTES)
    (first_pixdim,) = struct.unpack_from(f"{_detect_byte_order(header)}f", header, _PIXDIM_OFFSET)
    return -1 if first_pixdim < 0 else 1


def _detect_byte_order(header: bytes) -> str:
    """Return the `struct` byte order of a complete `header`, whose first field is its own size."""
    return "<" if int.from_bytes(header[:4], "little") == len(header) else ">"


def _format_spacing(spacing_mm: np.ndarray) -> str:
    return " x ".join(f"{value:.3g}" for value in spacing_mm)


def _is_header_image_pair(path: Path) -> bool:
    return path.name.lower().endswith(_PAIR_SUFFIXES)


def _open_decompressed(path: Path) -> AbstractContextManager[BufferedIOBase]:
    return open_gzip(path) if is_gzipped(path) else path.open("rb")


def _detect_nifti_version(path: Path) -> int:
    """Return 1 or 2 for a single-file NIfTI-1 or NIfTI-2 at `path`, and 0 for any other file."""
    with _open_decompressed(path) as file:
        header = file.read(_HEADER_BYTES)
    return 1 if header[344:347] == b"n+1" else 2 if header[4:7] == b"n+2" else 0


def _find_pair_file(pair_path: Path, requested_suffix: str) -> Path:
    """Return the file with `requested_suffix`, ".hdr" or ".img", of the pair to which `pair_path` belongs."""
    stem = pair_path.name[: pair_path.name.lower().removesuffix(".gz").rindex(".")]
    sibling_paths = [path for path in pair_path.parent.iterdir() if path.name.startswith(stem)]
    paths_by_suffix = {path.name.removeprefix(stem).lower(): path for path in sibling_paths}
    for suffix in (".hdr", ".img"):
        match_count = len({suffix, f"{suffix}.gz"} & paths_by_suffix.keys())
        if match_count != 1:
            problem = (
                f"and {stem}{suffix}.gz both exist. Keep one." if match_count else "is missing from its directory."
            )
            raise ValueError(f"it is part of a .hdr/.img pair, and {stem}{suffix} {problem}")
    return paths_by_suffix.get(requested_suffix) or paths_by_suffix[f"{requested_suffix}.gz"]


def _convert_to_nifti1(path: Path, input_name: str) -> Path:
    import nibabel  # slow to import

    nifti2_image = nibabel.Nifti2Image.from_filename(path, mmap=False)
    validate_volume_size(nifti2_image.shape, input_name)
    voxels = np.asanyarray(nifti2_image.dataobj)
    nifti1_image = nibabel.Nifti1Image(voxels, None, dtype=voxels.dtype)
    for field in nifti1_image.header:
        if field.startswith(("qform", "sform", "quatern", "qoffset", "srow", "pixdim", "xyzt")):
            nifti1_image.header[field] = nifti2_image.header[field]
    nifti1_image.to_filename(converted_path := path.with_name("nifti1.nii"))
    return converted_path
