"""Reader for radiographs stored as raster images, DICOM files or single-slice volumes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import ExifTags, Image, ImageOps

from spinemap.core.errors import SpineMapError
from spinemap.core.geometry import ImageGeometry
from spinemap.core.paths import expand_path
from spinemap.io import nifti
from spinemap.io.paths import (
    RASTER_IMAGE_SUFFIXES,
    VOLUME_SUFFIXES,
    extract_archive,
    is_archive,
    is_dicom,
    is_dicomdir,
    iter_files,
    make_itk_safe_path,
    translate_read_errors,
)
from spinemap.io.sform_mode import override_sform_mode
from spinemap.io.volume_integrity import verify_volume_concurrently

MIN_SIDE_PX = 64
MAX_PIXEL_COUNT = 150_000_000
XRAY_DICOM_TAGS = {
    "Rows": "0028|0010",
    "Columns": "0028|0011",
    "PixelSpacing": "0028|0030",
    "ImagerPixelSpacing": "0018|1164",
    "NominalScannedPixelSpacing": "0018|2010",
    "ImagePlanePixelSpacing": "3002|0011",
    "ObjectPixelSpacingInCenterOfBeam": "0018|9404",
    "EstimatedRadiographicMagnificationFactor": "0018|1114",
    "DistanceSourceToDetector": "0018|1110",
    "DistanceSourceToPatient": "0018|1111",
    "PixelSpacingCalibrationType": "0028|0a02",
    "PixelAspectRatio": "0028|0034",
    "PatientOrientation": "0020|0020",  # the row direction, then the column direction
}

EXIF_ORIENTATION_NORMAL = 1
_EXIF_FORMATS = ("JPEG", "PNG")  # Pillow and ITK both apply a TIFF's orientation when reading
# EXIF orientation -> (whether to transpose, step along x, step along y).
_EXIF_TRANSFORMS = {
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}

_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".pdf")
_VECTOR_FORMATS = ("EPS", "WMF")  # Pillow would run an external program to render these
LARGE_RASTER_PIXEL_COUNT = 24_000_000  # from this size, only the luminance of a JPEG is decoded, to save memory
ROWS_PER_CHUNK = 256
MAX_THUMBNAIL_AREA_FRACTION = 0.3  # of the largest page's area; the next level of an image pyramid has 0.25


def validate_radiograph_size(size_px: Sequence[int]) -> None:
    """Raise `SpineMapError` unless `size_px`, from an image header, is a supported size for one radiograph."""
    dimensions = " x ".join(map(str, size_px))
    if prod(size_px[2:]) > 1:
        raise SpineMapError(f"The image is a volume or a series ({dimensions}), not one radiograph.")
    if min(size_px[:2]) < MIN_SIDE_PX or prod(size_px) > MAX_PIXEL_COUNT:
        raise SpineMapError(
            f"The radiograph has {dimensions} pixels; each side needs at least {MIN_SIDE_PX}, "
            f"and the limit is {MAX_PIXEL_COUNT:,} in total."
        )


def copy_xray_tags(source: sitk.Image | sitk.ImageFileReader, target: sitk.Image) -> sitk.Image:
    """Copy the DICOM tags that affect an X-ray result from `source` to `target`, and return `target`."""
    for tag in filter(source.HasMetaDataKey, XRAY_DICOM_TAGS.values()):
        target.SetMetaData(tag, source.GetMetaData(tag).encode(errors="replace").decode())
    return target


def apply_exif_orientation(radiograph: sitk.Image, path: Path) -> sitk.Image:
    """Reorder the pixels of `radiograph` according to the EXIF orientation of the file at `path`.

    Viewers apply the EXIF orientation, but ITK and Slicer ignore it. Each pixel keeps its physical position, so
    detections align with the image as Slicer loads it. `radiograph` itself is returned if the orientation is normal or
    the file is not a JPEG or PNG of the same size.
    """
    try:
        with Image.open(path, formats=_EXIF_FORMATS) as image:
            size, orientation = image.size, image.getexif().get(ExifTags.Base.Orientation, EXIF_ORIENTATION_NORMAL)
    except (OSError, Image.DecompressionBombError):
        return radiograph
    if orientation not in _EXIF_TRANSFORMS or size != radiograph.GetSize()[:2]:
        return radiograph
    is_transposed, step_x, step_y = _EXIF_TRANSFORMS[orientation]
    if is_transposed:
        radiograph = sitk.PermuteAxes(radiograph, [1, 0, 2][: radiograph.GetDimension()])
    return radiograph[::step_x, ::step_y, ...]


def read_film(path: str | Path) -> sitk.Image:
    """Read a radiograph in the orientation in which a viewer displays it.

    A raster image's spacing gives only the pixel aspect ratio, because DPI is not a calibration.

    Args:
        path: A raster image, a DICOM file or a single-slice volume; or a directory, DICOMDIR or zip archive that
            contains one radiograph.
    """
    path = expand_path(path)
    with translate_read_errors(path, "a raster image or DICOM"):
        if is_archive(path):
            with extract_archive(path) as directory:
                return read_film(directory)
        if path.is_dir() or is_dicomdir(path):
            return read_film(_find_single_radiograph(path if path.is_dir() else path.parent))
        if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise SpineMapError(f"Cannot read {path}: its format is not supported. Save the radiograph as PNG or JPEG.")
        if is_dicom(path):
            return _read_dicom_radiograph(path)
        if path.name.lower().endswith(VOLUME_SUFFIXES):
            return _read_single_slice_volume(path)
        radiograph = _read_raster_image(path)
        reader = sitk.ImageFileReader()
        # Slicer derives the spacing from the DPI, and the output files must align with the image that it loads.
        with make_itk_safe_path(path) as itk_path, suppress(RuntimeError):
            reader.SetFileName(itk_path)
            reader.ReadImageInformation()
            radiograph.SetSpacing(reader.GetSpacing()[:2])
        return radiograph


def _find_single_radiograph(directory: Path) -> Path:
    from spinemap.io.dicom.headers import read_dicom_header  # pydicom is slow to import

    paths = list(iter_files(directory))
    # DICOM files take precedence, because a patient CD also contains its viewer's raster images.
    radiograph_paths = list(filter(read_dicom_header, paths)) or [
        path for path in paths if path.name.lower().endswith(RASTER_IMAGE_SUFFIXES)
    ]
    if len(radiograph_paths) != 1:
        raise SpineMapError(
            f"{directory} contains {len(radiograph_paths)} radiographs. "
            "Specify one radiograph, or process them all with 'spinemap cohort xray'."
        )
    return radiograph_paths[0]


def _read_dicom_radiograph(path: Path) -> sitk.Image:
    from spinemap.io.dicom import radiograph as dicom  # pydicom is slow to import

    with warnings.catch_warnings(action="ignore"):  # pydicom warns about each non-conformant value
        dataset = dicom.read_radiograph_dataset(path)
        size_px = dicom.get_image_size_px(dataset)
        validate_radiograph_size(size_px)
        read_rows = dicom.create_row_reader(path, dataset)
        tags = {tag: dicom.get_attribute_text(dataset, keyword) for keyword, tag in XRAY_DICOM_TAGS.items()}
    # The output files must align with the image that Slicer loads with ITK. If ITK rejects the file, any geometry does.
    geometry = None
    with suppress(RuntimeError), _open_itk_reader(path, "GDCMImageIO") as reader:
        geometry = ImageGeometry(size_px, reader.GetOrigin(), reader.GetSpacing(), reader.GetDirection())
    radiograph = _build_image_from_row_chunks(size_px, read_rows)
    for tag, text in tags.items():
        if text:
            radiograph.SetMetaData(tag, text)
    return geometry.apply_to_image(radiograph) if geometry else radiograph


def _read_single_slice_volume(path: Path) -> sitk.Image:
    if not nifti.is_nifti(path):
        return _read_with_itk(path)
    with nifti.make_itk_compatible(path, "radiograph") as compatible_path:
        nifti.check_nifti_not_truncated(compatible_path)
        with override_sform_mode(is_permissive=False):
            return _read_with_itk(compatible_path)


def _read_with_itk(path: Path) -> sitk.Image:
    with _open_itk_reader(path) as reader, verify_volume_concurrently(path):
        return reader.Execute()


@contextmanager
def _open_itk_reader(path: Path, image_io: str = "") -> Iterator[sitk.ImageFileReader]:
    """Yield a reader that has read the header at `path`, after validating the size in that header."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    with make_itk_safe_path(path) as itk_path:
        reader.SetFileName(itk_path)
        reader.ReadImageInformation()
        validate_radiograph_size(reader.GetSize())
        yield reader


def _build_image_from_row_chunks(size_px: Sequence[int], read_rows: Callable[[range], np.ndarray]) -> sitk.Image:
    """Build an image of `size_px` from consecutive ranges of rows, which avoids full-size intermediate copies."""
    image = None
    for first_row in range(0, size_px[1], ROWS_PER_CHUNK):
        pixels = read_rows(range(first_row, min(first_row + ROWS_PER_CHUNK, size_px[1])))
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        chunk = sitk.GetImageFromArray(pixels if len(size_px) == 2 else pixels[None])
        image = sitk.Image(size_px, chunk.GetPixelID()) if image is None else image
        image[:, first_row : first_row + len(pixels), ...] = chunk
    return image


def _read_raster_image(path: Path) -> sitk.Image:
    # `validate_radiograph_size` enforces the size limit in place of Pillow's warning.
    ignore_size_warning = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with ignore_size_warning, Image.open(path) as image:
        if image.format in _VECTOR_FORMATS:
            raise SpineMapError(f"Cannot read {path}: it is a vector graphic. Save the radiograph as PNG or JPEG.")
        page_indices = _find_full_size_pages(image)
        image.seek(page_indices[0])
        validate_radiograph_size((*image.size, len(page_indices)))
        if prod(image.size) >= LARGE_RASTER_PIXEL_COUNT:
            image.draft("L", None)
        ImageOps.exif_transpose(image, in_place=True)
        return _build_image_from_row_chunks(image.size, partial(_read_raster_rows, image))


def _read_raster_rows(image: Image.Image, rows: range) -> np.ndarray:
    chunk = image.crop((0, rows.start, image.width, rows.stop))
    return np.asarray(chunk if chunk.mode.startswith(("I", "F")) else chunk.convert("L"))


def _find_full_size_pages(image: Image.Image) -> list[int]:
    """Return the indices of the pages of `image` that are not thumbnails.

    Only the first page of an MPO file counts: phones append alternative exposures of the same view.
    """
    page_count = getattr(image, "n_frames", 1)
    if image.format != "TIFF":
        return [0] if image.format == "MPO" else list(range(page_count))
    areas = []
    for page_index in range(page_count):
        image.seek(page_index)
        areas.append(image.width * image.height)
    return [page_index for page_index, area in enumerate(areas) if area > MAX_THUMBNAIL_AREA_FRACTION * max(areas)]
