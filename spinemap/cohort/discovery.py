"""Discovery of a cohort's cases in a directory of images or masks, or in a manifest.

Every file that may be an image becomes a case, so that unreadable inputs are reported. A subdirectory that cannot be
listed produces a warning and does not affect other cases.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from spinemap.cohort.case import CaseSpec
from spinemap.cohort.checksums import add_checksums, list_source_files
from spinemap.cohort.file_cache import FileCache
from spinemap.cohort.manifest_discovery import read_manifest_cases
from spinemap.cohort.mask_discovery import find_mask_cases
from spinemap.cohort.settings import SERIES_SETTING, CaseSettings
from spinemap.cohort.status import format_name_list
from spinemap.core.errors import SpineMapError
from spinemap.core.text import format_count
from spinemap.core.types import Modality
from spinemap.io.filenames import (
    BODY_LABELS_FILENAME,
    PREVIEW_FILENAME,
    RESULT_FILENAME,
    SLICE_MONTAGE_FILENAME,
    STAGE_MONTAGE_FILENAME,
    STRUCTURE_LABELS_FILENAME,
)
from spinemap.io.nifti import is_nifti
from spinemap.io.paths import (
    RASTER_IMAGE_SUFFIXES,
    RAW_DATA_SUFFIXES,
    UNSUPPORTED_ARCHIVE_SUFFIXES,
    VOLUME_SUFFIXES,
    derive_case_name,
    extract_archive,
    is_archive,
    is_dicomdir,
    is_scan_filename,
    iter_files,
    make_itk_safe_path,
    suppress_itk_warnings,
)
from spinemap.io.sform_mode import read_nifti_information
from spinemap.modalities import get_modality_handler

# Image formats without a dedicated reader. Such files still become cases, so that none is skipped silently.
_UNSUPPORTED_IMAGE_SUFFIXES = {
    Modality.CT: (
        ".mgz",
        ".mgh",
        ".mnc",
        ".gipl",
        ".vti",
        ".isq",
        ".aim",
        ".npy",
        ".npz",
        ".h5",
        ".hdf5",
        *RAW_DATA_SUFFIXES,
    ),
    Modality.XRAY: (".heic", ".heif", ".jxl"),
}
_SUPPORTED_IMAGE_SUFFIXES = {
    Modality.CT: (*VOLUME_SUFFIXES, ".dcm", ".zip"),
    Modality.XRAY: (*RASTER_IMAGE_SUFFIXES, ".dcm", ".zip"),
}
_COMPRESSED_OR_PARTIAL_PATTERN = re.compile(r"\.(gz|bz2|xz|zst|part|partial|filepart|crdownload|download)$")


def find_cases(
    kind: Modality,
    source: Path,
    output_directory: Path,
    cache: FileCache | None = None,
    keep_labels: bool = False,
    covariates: Collection[str] = (),
) -> tuple[list[CaseSpec], str]:
    """Return the cases in `source`, and a warning about skipped inputs, which is empty if there are none.

    Args:
        kind: Modality of the cohort.
        source: Input directory, DICOMDIR file or manifest.
        output_directory: Output directory of the cohort, which is excluded from the search.
        cache: Cache of archive contents.
        keep_labels: Whether the masks in a directory define the cases even if the directory also contains scans.
        covariates: Columns of a manifest that are copied into the cases.
    """
    if not source.exists():
        raise SpineMapError(f"{source} does not exist.")
    if root := get_searched_directory(source):
        files, listing_warning = list_input_files(root, output_directory.resolve())
        cases, warning = find_directory_cases(kind, root, files, cache or FileCache(output_directory))
        if kind == Modality.CT and (keep_labels or not cases):
            cases, warning = find_mask_cases(root, files, cases, warning)
        warning = f"{listing_warning} {warning}".strip()
    else:
        cases, warning = read_manifest_cases(kind, source.resolve(), covariates)
    if not cases:
        raise SpineMapError(f"{source} has no {get_modality_handler(kind).plural_noun}. {warning}".strip())
    return cases, warning


def get_searched_directory(source: Path) -> Path | None:
    """Return the directory in which the cases of `source` are discovered, or None if `source` is a manifest."""
    if source.is_dir():
        return source.resolve()
    return source.parent.resolve() if is_dicomdir(source) else None


def list_input_files(root: Path, output_directory: Path) -> tuple[list[Path], str]:
    """Return the files under `root` outside `output_directory`, and a warning about unreadable directories."""
    if root == output_directory:
        raise SpineMapError(f"The output directory must differ from the input directory, {root}.")
    errors: list[OSError] = []
    files = list(iter_files(root, errors.append, excluded_directory=output_directory))
    descriptions = [f"{error.filename} ({error.strerror})" for error in errors]
    directory_count_text = format_count(len(errors), "directory", "directories")
    warning = f"Skipped {directory_count_text} that could not be listed: {format_name_list(descriptions)}."
    return files, warning if errors else ""


def find_directory_cases(kind: Modality, root: Path, files: list[Path], cache: FileCache) -> tuple[list[CaseSpec], str]:
    """Return the cases of modality `kind` in `files` under `root`, and a warning about skipped files.

    `cache` stores the contents of archives.
    """
    files = [path for path in files if not _is_result_label_map(path)]
    archives = set(filter(is_archive, files))
    cases, used_files = _find_cases_in_files(kind, [path for path in files if path not in archives], root)
    for archive in sorted(archives):
        archive_cases = _find_archive_cases(kind, archive, root, cache)
        cases += archive_cases
        used_files |= {case.source for case in archive_cases}
    skipped_count = len(set(files) - used_files)
    warning = f"Skipped {format_count(skipped_count, 'other file')} (labels, copies, scouts or reports)."
    return sorted(cases, key=lambda case: (case.name, bool(case.error))), warning if skipped_count else ""


def _find_cases_in_files(kind: Modality, files: list[Path], root: Path) -> tuple[list[CaseSpec], set[Path]]:
    """Return the cases in `files`, and the set of files that belong to those cases."""
    # pydicom is slow to import, and a manifest does not need it.
    from spinemap.cohort.dicom_discovery import find_corrupt_dicom_cases, find_radiograph_cases, find_series_cases

    images = list(filter(is_scan_filename if kind == Modality.CT else _is_radiograph_file, files))
    used_files = set(images)
    for image in images:
        with suppress(OSError):
            used_files.update(list_source_files(image))
    remaining_files = [
        path for path in files if path not in used_files and not path.name.lower().endswith(RASTER_IMAGE_SUFFIXES)
    ]
    remaining_files = [path for path in remaining_files if not path.name.lower().endswith(VOLUME_SUFFIXES)]
    dicom_cases, dicom_files, unrecognized_files = (
        find_series_cases if kind == Modality.CT else find_radiograph_cases
    )(remaining_files, root)
    unsupported_files = {path for path in unrecognized_files if _may_be_image(kind, path)}
    corrupt_cases, corrupt_files = find_corrupt_dicom_cases(
        [path for path in unrecognized_files if path not in unsupported_files], root
    )
    cases = [CaseSpec(derive_case_name(path, root), path) for path in (*images, *sorted(unsupported_files))]
    return cases + dicom_cases + corrupt_cases, used_files | dicom_files | unsupported_files | corrupt_files


def _is_result_label_map(path: Path) -> bool:
    """Return whether `path` is a SpineMap label map whose name could be mistaken for that of a scan."""
    return path.name in (BODY_LABELS_FILENAME, STRUCTURE_LABELS_FILENAME) and path.with_name(RESULT_FILENAME).exists()


def _is_radiograph_file(path: Path) -> bool:
    if path.name.lower().endswith(RASTER_IMAGE_SUFFIXES):
        return not (
            path.name in (PREVIEW_FILENAME, STAGE_MONTAGE_FILENAME, SLICE_MONTAGE_FILENAME)
            and path.with_name(RESULT_FILENAME).exists()
        )
    if not is_scan_filename(path):
        return False
    reader = sitk.ImageFileReader()
    with suppress(RuntimeError), suppress_itk_warnings(), make_itk_safe_path(path) as name:
        reader.SetFileName(name)
        read_nifti_information(reader)
        return sum(size > 1 for size in reader.GetSize()) < 3
    return True


def _may_be_image(kind: Modality, path: Path) -> bool:
    name = path.name.lower()
    volume_path = path.with_name(f"{name.partition('.')[0]}.nii")
    if not is_scan_filename(volume_path):  # the name indicates a label map
        return False
    if name.endswith(UNSUPPORTED_ARCHIVE_SUFFIXES + _UNSUPPORTED_IMAGE_SUFFIXES[kind]):
        return True
    with suppress(OSError, EOFError):
        if kind == Modality.CT and is_nifti(path):
            return True
    base_name = _COMPRESSED_OR_PARTIAL_PATTERN.sub("", name)
    return base_name != name and base_name.endswith(
        _SUPPORTED_IMAGE_SUFFIXES[kind] + UNSUPPORTED_ARCHIVE_SUFFIXES + _UNSUPPORTED_IMAGE_SUFFIXES[kind]
    )


def _find_archive_cases(kind: Modality, archive: Path, root: Path, cache: FileCache) -> list[CaseSpec]:
    archive_case = CaseSpec(derive_case_name(archive, root), archive)
    try:
        images = cache.get_or_compute(
            ("archived images", str(kind)), [archive], partial(_list_archived_images, kind, archive)
        )
    except (SpineMapError, OSError):
        return [archive_case]  # processing the case reports the error
    if len(images) == 1:
        return [replace(archive_case, image_checksum=images[0]["checksum"], error=images[0]["error"])]
    series = [image for image in images if image["series"]]
    cases = [
        replace(
            archive_case,
            name=f"{archive_case.name}_{image['series']}",
            settings=CaseSettings({SERIES_SETTING: image["series"]}),
            image_checksum=image["checksum"],
        )
        for image in series
    ]
    if len(series) < len(images):
        image_count_text = format_count(len(images) - len(series), "image")
        error = f"{archive} contains {image_count_text} that cannot be processed inside an archive. Extract it first."
        cases.append(replace(archive_case, error=error))
    return cases


def _list_archived_images(kind: Modality, archive: Path) -> list[dict[str, str]]:
    """List the images in `archive` with their checksums after extraction, so that extracted copies are duplicates."""
    with extract_archive(archive) as directory:
        cases, _ = _find_cases_in_files(kind, list(iter_files(directory)), directory)
        if kind == Modality.XRAY:  # a patient CD also contains the raster images of its viewer application
            cases = [case for case in cases if not case.source.name.lower().endswith(RASTER_IMAGE_SUFFIXES)] or cases
        images = []
        for case in cases:
            checksum = add_checksums(kind, case, FileCache(directory)).image_checksum
            series = case.series and replace(case.series, uid=case.series.uid.removeprefix(str(directory)))
            error = case.error.replace(str(directory), str(archive))
            images.append({"checksum": checksum, "series": series.key if series and not error else "", "error": error})
    return images
