"""Readers for CT scans and masks stored as NIfTI, NRRD, MetaImage, DICOM or any other format that ITK supports."""

import locale
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.paths import expand_path
from spinemap.io import nifti
from spinemap.io.foreground_reader import open_nrrd_stream, read_mask_foreground
from spinemap.io.label_table import apply_label_table, parse_label_table
from spinemap.io.paths import (
    RAW_DATA_SUFFIXES,
    VOLUME_SUFFIXES,
    extract_archive,
    is_archive,
    is_dicom,
    is_scan_filename,
    iter_files,
    list_archive_files,
    make_itk_safe_path,
    translate_read_errors,
)
from spinemap.io.scan import InputMask, Scan
from spinemap.io.segments import merge_mask_files, remove_non_vertebra_segments
from spinemap.io.sform_mode import override_sform_mode, read_nifti_information
from spinemap.io.shear import remove_scan_shear, remove_shear
from spinemap.io.volume_integrity import verify_volume_concurrently
from spinemap.io.volume_stream import VolumeStream, is_large_scan
from spinemap.io.volume_validation import replace_padding_with_air, squeeze_extra_axes, validate_volume_extent

if TYPE_CHECKING:
    from spinemap.io.dicom.headers import DicomSeries

# DICOM without a preamble starts with an element of group 0002 or 0008, in little-endian byte order.
_DICOM_GROUP_PREFIXES = (b"\x02\x00", b"\x08\x00")
_METAIMAGE_SUFFIXES = (".mha", ".mhd")
_TRUNCATION_UNCHECKED_SUFFIXES = (".vtk", ".gipl")  # ITK does not detect truncation in these formats

_VOLUME_FORMAT_DESCRIPTION = "NIfTI, NRRD, MHA or DICOM"


def read_scan(path: "str | Path | DicomSeries", series: str | int | None = None) -> sitk.Image:
    """Read a CT scan.

    Args:
        path: A NIfTI, NRRD or MHA file; a DICOM directory, DICOMDIR or multi-frame file; a zip archive of these; or a
            DICOM series that is already indexed.
        series: The number, key or UID of a DICOM series. If it is omitted and `path` contains several series, the error
            lists them.
    """
    with open_scan(path, series) as stream:
        return stream.read_full_resolution().to_image()


@contextmanager
def open_scan(source: "str | Path | DicomSeries", series: str | int | None = None) -> Iterator[VolumeStream]:
    """Yield a stream over the scan that `read_scan` would read from `source` and `series`.

    DICOM series and large NIfTI files are read on demand, while the context is active. Other files are read at once.
    """
    if not isinstance(source, str | os.PathLike):
        from spinemap.io.dicom.volume import open_dicom_series  # pydicom is slow to import

        with open_dicom_series(source) as stream:
            yield stream
        return
    path = expand_path(source)
    with translate_read_errors(path, _VOLUME_FORMAT_DESCRIPTION):
        if is_archive(path) and series is None and (member_path := find_single_volume(path)):
            with extract_archive(path) as directory, open_scan(directory / member_path) as stream:
                yield stream
        elif is_dicom(path):
            from spinemap.io.dicom.series import select_series

            with open_scan(select_series(path, series)) as stream:
                yield stream
        elif series is None:
            with _open_scan_file(path) as stream:
                yield stream
        else:
            raise SpineMapError(f"{path} is not DICOM, so series {series!r} cannot be selected. Omit --series.")


def read_mask(path: str | Path) -> sitk.Image:
    """Read a binary or multi-label segmentation.

    If the segments are named, those that are not vertebrae are omitted.

    Args:
        path: A NIfTI, NRRD or MHA file, a DICOM Segmentation or RT Structure Set, or a directory or zip archive with
            one file for each structure.
    """
    return _read_input_mask(expand_path(path)).to_image()


def read_cropped_mask(path: str | Path) -> InputMask:
    """Read `path` as `read_mask` does, but only around its foreground if it is a large NIfTI or NRRD file."""
    return _read_input_mask(expand_path(path), should_crop=True)


def _read_input_mask(path: Path, should_crop: bool = False) -> InputMask:
    with translate_read_errors(path, _VOLUME_FORMAT_DESCRIPTION):
        if is_archive(path):
            with extract_archive(path) as directory:
                return _read_input_mask(directory, should_crop)
        if not (_is_dicom_without_preamble(path) or is_dicom(path)):
            with _open_volume_file(path, "mask") as volume_file:
                file_mask = (volume_file.read_large_foreground() if should_crop else None) or volume_file.read_mask()
            mask = remove_non_vertebra_segments(file_mask)
            if volume_file.is_nifti:
                mask = apply_label_table(mask, parse_label_table(nifti.read_header_extensions(path)))
            image = remove_shear(mask.image, sitk.sitkNearestNeighbor, 0)
            return replace(mask, image=image, source_geometry=file_mask.source_geometry)
        paths = list(iter_files(path)) if path.is_dir() else [path]
        volume_paths = [file for file in paths if path.is_dir() and file.name.lower().endswith(VOLUME_SUFFIXES)]
        if len(volume_paths) == 1:
            return _read_input_mask(volume_paths[0], should_crop)
        if volume_paths:
            return merge_mask_files(volume_paths, _read_input_mask)
        from spinemap.io.dicom.masks import read_dicom_mask  # pydicom is slow to import

        return read_dicom_mask(paths, path)


def _is_dicom_without_preamble(path: Path) -> bool:
    """Return whether `path` starts like a bare DICOM dataset, which ITK recognises only if it is an image."""
    if not path.is_file() or path.name.lower().endswith(VOLUME_SUFFIXES + RAW_DATA_SUFFIXES):
        return False
    with path.open("rb") as file:
        return file.read(2) in _DICOM_GROUP_PREFIXES


@dataclass(frozen=True)
class _VolumeFile:
    """A volume file whose header has been read and validated.

    Its geometry is the one that other ITK programs give it, so that output labels align with it.

    Args:
        path: The file that `reader` reads.
        reader: The reader, with the image information loaded.
        is_nifti: Whether the file is NIfTI.
        was_orthogonalized: Whether ITK was permitted to orthogonalise the axes of a NIfTI sform.
    """

    path: Path
    reader: sitk.ImageFileReader
    is_nifti: bool
    was_orthogonalized: bool

    def read_scan(self) -> Scan:
        """Read the file as a scan, with padding replaced by air."""
        image, mismatch = self._read_image(prefer_int16=True)
        scan = Scan.from_image(image)
        metadata = replace(scan.metadata, transform_mismatch=mismatch) if mismatch else scan.metadata
        return replace(scan, image=replace_padding_with_air(image), metadata=metadata)

    def read_mask(self) -> InputMask:
        """Read the file as a mask."""
        image, mismatch = self._read_image()
        mask = InputMask.from_image(image)
        return replace(mask, transform_mismatch=mismatch) if mismatch else mask

    def read_large_foreground(self) -> InputMask | None:
        """Read the file as a mask that is cropped to its foreground; None unless it is large and can be streamed."""
        if not is_large_scan(self.reader.GetSize()):
            return None
        with (
            nifti.open_slice_stream(self.path, self.reader, self.was_orthogonalized)
            if self.is_nifti
            else open_nrrd_stream(self.path, self.reader)
        ) as stream:
            return read_mask_foreground(stream, self.reader) if stream else None

    def _read_image(self, prefer_int16: bool = False) -> tuple[sitk.Image, str]:
        """Return the image, and the description of any inconsistency in its NIfTI header."""
        image = nifti.read_offset_integers(self.path, self.reader) if prefer_int16 and self.is_nifti else None
        if image is None:
            with override_sform_mode(is_permissive=self.was_orthogonalized) if self.is_nifti else nullcontext():
                image = squeeze_extra_axes(self.reader.Execute())
        voxel_bytes = prod(image.GetSize()) * image.GetSizeOfPixelComponent()
        if self.path.suffix.lower() in _TRUNCATION_UNCHECKED_SUFFIXES and self.path.stat().st_size < voxel_bytes:
            raise EOFError("the file is truncated")
        mismatch = nifti.apply_sform(image, self.path, self.reader, self.was_orthogonalized) if self.is_nifti else ""
        return image, mismatch


@contextmanager
def _open_scan_file(path: Path) -> Iterator[VolumeStream]:
    with _open_volume_file(path, "scan") as volume_file:
        if volume_file.is_nifti and is_large_scan(volume_file.reader.GetSize()):
            with nifti.open_slice_stream(
                volume_file.path, volume_file.reader, volume_file.was_orthogonalized
            ) as stream:
                if stream:
                    yield stream
                    return
        scan = volume_file.read_scan()
    scan = remove_scan_shear(scan)
    yield VolumeStream.from_scan(scan)


@contextmanager
def _open_volume_file(path: Path, input_name: str) -> Iterator[_VolumeFile]:
    """Yield the volume file at `path`, ready to be read. `input_name` names the input in error messages."""
    with ExitStack() as stack:
        if is_nifti := nifti.is_nifti(path):
            path = stack.enter_context(nifti.make_itk_compatible(path, input_name))
        reader = sitk.ImageFileReader()
        reader.SetFileName(stack.enter_context(make_itk_safe_path(path)))
        stack.enter_context(_restore_locale_on_exit())
        if path.suffix.lower() in _METAIMAGE_SUFFIXES:
            reader.SetImageIO("MetaImageIO")  # ITK detects only lower-case MetaImage suffixes
            stack.enter_context(_translate_metaimage_errors())
        was_orthogonalized = False
        if is_nifti:
            was_orthogonalized = read_nifti_information(reader)
        else:
            reader.ReadImageInformation()
        validate_volume_extent(reader.GetSize(), reader.GetSpacing(), input_name)
        if is_nifti:
            nifti.check_nifti_not_truncated(path)
        stack.enter_context(verify_volume_concurrently(path))
        yield _VolumeFile(path, reader, is_nifti, was_orthogonalized)


@contextmanager
def _translate_metaimage_errors() -> Iterator[None]:
    """Replace ITK's MetaImage errors, which report the last system error even if it is unrelated."""
    try:
        yield
    except RuntimeError as error:
        if "Reason:" in str(error):
            raise EOFError("it is damaged, or its data is missing or truncated") from error
        raise


@contextmanager
def _restore_locale_on_exit() -> Iterator[None]:
    """Restore the locale on exit: ITK's VTK reader sets the C locale, in which Python decodes text as ASCII."""
    previous_locale = locale.setlocale(locale.LC_ALL)
    try:
        yield
    finally:
        if locale.setlocale(locale.LC_ALL) != previous_locale:
            locale.setlocale(locale.LC_ALL, previous_locale)


def find_single_volume(archive_path: Path) -> Path | None:
    """Return the volume file in the archive at `archive_path`, or None unless there is exactly one."""
    volume_paths = [
        path
        for path in list_archive_files(archive_path)
        if is_scan_filename(path) and path.name.lower().endswith(VOLUME_SUFFIXES)
    ]
    return volume_paths[0] if len(volume_paths) == 1 else None
