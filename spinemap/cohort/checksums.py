"""Checksums of the images and masks of a cohort's cases, which identify a case wherever its files are."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spinemap.cohort.case import CaseSpec
from spinemap.cohort.file_cache import FileCache
from spinemap.cohort.read_errors import check_readable
from spinemap.core.errors import SpineMapError
from spinemap.core.types import Modality
from spinemap.io.checksums import compute_combined_checksum, compute_file_digest
from spinemap.io.compression import open_gzip
from spinemap.io.paths import is_dicom, is_dicomdir, iter_files

if TYPE_CHECKING:
    from spinemap.io.dicom.headers import DicomSeries

_ANALYZE_SUFFIX_PATTERN = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
_ANALYZE_SUFFIXES = ".hdr", ".img", ".hdr.gz", ".img.gz", ".HDR", ".IMG"
_DATA_FILE_FIELD_PATTERN = re.compile(
    r"^(?:ElementDataFile\s*=|data ?file:)(.*)", re.IGNORECASE | re.MULTILINE | re.DOTALL
)
_READ_ERRORS = OSError, ValueError, EOFError, SpineMapError


def add_checksums(kind: Modality, case: CaseSpec, cache: FileCache) -> CaseSpec:
    """Return a copy of `case` with its image, mask and gzip variant checksums, computed through `cache`."""
    mask_path = case.settings.mask_path
    return replace(
        case,
        image_checksum=case.image_checksum
        or _try_compute_checksum(partial(_compute_case_image_checksum, kind, case, cache)),
        mask_checksum=_try_compute_checksum(partial(_compute_mask_checksum, mask_path, cache)) if mask_path else "",
        gzip_variant_checksum=_try_compute_checksum(partial(_compute_gzip_variant_checksum, case.source, cache)),
    )


def list_source_files(source: Path) -> list[Path]:
    """Return all files that reading `source` may open: a directory's contents, or a header and its data files."""
    if is_dicomdir(source):
        source = source.parent
    if source.is_dir():
        return list(iter_files(source))
    if _ANALYZE_SUFFIX_PATTERN.search(source.name):
        candidates = [
            source.with_name(_ANALYZE_SUFFIX_PATTERN.sub(suffix, source.name)) for suffix in _ANALYZE_SUFFIXES
        ]
        return [candidate for candidate in candidates if candidate.exists()]
    if source.suffix.lower() in (".mhd", ".nhdr"):
        return [source, *_list_detached_data_files(source)]
    return [source]


def is_source_accessible(source: Path) -> bool:
    """Return whether all files of the image or mask at `source` can be read."""
    with suppress(*_READ_ERRORS):
        check_readable(list_source_files(source))
        return True
    return False


def compute_series_checksum(series: "DicomSeries") -> str:
    """Compute a checksum of the slices of `series` that is independent of the file names."""
    digests = {file: compute_file_digest(Path(file)) for file in {frame.file_path for frame in series.frames}}
    return compute_combined_checksum((digests[frame.file_path], frame.frame_index) for frame in series.frames)


def compute_files_checksum(files: Iterable[Path]) -> str:
    """Compute a checksum of the contents of `files`, or return "" if all are empty and so identify no image."""
    digests = [compute_file_digest(path) for path in files if path.stat().st_size]
    return compute_combined_checksum(digests) if digests else ""


def _try_compute_checksum(compute_checksum: Callable[[], str]) -> str:
    """Return the checksum, or "" after a read error, which the worker reports when it processes the case."""
    with suppress(*_READ_ERRORS):
        return compute_checksum()
    return ""


def _compute_case_image_checksum(kind: Modality, case: CaseSpec, cache: FileCache) -> str:
    if case.series:
        slices = [(frame.file_path, frame.frame_index) for frame in case.series.frames]
        return cache.get_or_compute(
            slices, [Path(file) for file in dict(slices)], partial(compute_series_checksum, case.series)
        )
    files, series_id = list_source_files(case.source), case.settings.series_id

    def compute_checksum() -> str:
        if kind == Modality.CT and is_dicom(case.source):
            from spinemap.io.dicom.series import select_series  # pydicom is slow to import

            check_readable(files)  # `select_series` would skip an inaccessible slice
            with suppress(SpineMapError):  # hash only the selected series, not other files in its directory
                return compute_series_checksum(select_series(case.source, series_id))
        files_checksum = compute_files_checksum(files)
        return (
            compute_combined_checksum([files_checksum, series_id]) if files_checksum and series_id else files_checksum
        )

    return cache.get_or_compute(("image", series_id), files, compute_checksum)


def _compute_gzip_variant_checksum(source: Path, cache: FileCache) -> str:
    uncompressed_path = source.with_name(source.name.removesuffix(".gz"))
    compressed_path = uncompressed_path.with_name(f"{uncompressed_path.name}.gz")
    if uncompressed_path.suffix != ".nii" or not uncompressed_path.is_file() or not compressed_path.is_file():
        return ""

    def compute_checksums() -> list[str]:
        with open_gzip(compressed_path) as stream:
            is_identical = hashlib.file_digest(stream, "sha256").digest() == compute_file_digest(uncompressed_path)
        return [compute_files_checksum([path]) if is_identical else "" for path in (uncompressed_path, compressed_path)]

    uncompressed_checksum, compressed_checksum = cache.get_or_compute(
        "gzip variants", [uncompressed_path, compressed_path], compute_checksums
    )
    return compressed_checksum if source == uncompressed_path else uncompressed_checksum


def _compute_mask_checksum(mask: Path, cache: FileCache) -> str:
    files = list_source_files(mask)

    def compute_checksum() -> str:
        if not mask.is_dir():
            return compute_files_checksum(files)
        # In a directory of masks, the file names identify the structures.
        return compute_combined_checksum((path.name, compute_file_digest(path)) for path in files)

    return cache.get_or_compute("mask", files, compute_checksum)


def _list_detached_data_files(header: Path) -> list[Path]:
    """Return the data files of `header`, given as one file name, a numbered pattern, or LIST and one name per line."""
    field = _DATA_FILE_FIELD_PATTERN.search(header.read_text(encoding="utf-8", errors="surrogateescape"))
    first_line, *remaining_lines = [line.strip() for line in field[1].split("\n")] if field else [""]
    if pattern_match := re.fullmatch(r"(.*)%\d*d(\S*) .*", first_line):
        return sorted(header.parent.glob(f"{pattern_match[1]}[0-9]*{pattern_match[2]}"))
    paths = [header.parent / name for name in (remaining_lines if first_line.startswith("LIST") else [first_line])]
    return [path for path in paths if path.is_file()]
