"""Reading of small inputs before the slow imports start, so that a malformed header is rejected quickly."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

from spinemap.io.paths import RASTER_IMAGE_SUFFIXES, VOLUME_SUFFIXES, iter_files

# Reading less DICOM than this is Python code that holds the GIL, so it gains nothing from overlapping with imports.
MAX_SMALL_INPUT_BYTES = 1_000_000


def prefetch_small_input[Image](path: Path, read_image: Callable[[Path], Image]) -> Callable[[], Image]:
    """Return a function that returns `read_image(path)`. A small DICOM input is read, or rejected, immediately."""
    if not _is_small_dicom_input(path):
        return partial(read_image, path)
    image = read_image(path)
    return lambda: image


def _is_small_dicom_input(path: Path) -> bool:
    if path.name.lower().endswith(VOLUME_SUFFIXES + RASTER_IMAGE_SUFFIXES):
        return False
    files = iter_files(path, on_error=lambda error: None) if path.is_dir() else [path]
    try:
        return all(total <= MAX_SMALL_INPUT_BYTES for total in accumulate(file.stat().st_size for file in files))
    except OSError:  # the reader reports the cause
        return False
