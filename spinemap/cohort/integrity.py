"""Integrity checks of the result files of a case."""

import json
import os
from pathlib import Path

from PIL import Image

from spinemap.cohort.case import CASE_STATE_FILENAME, CaseState
from spinemap.cohort.file_cache import FileCache
from spinemap.cohort.read_errors import is_file_present, raise_if_inaccessible
from spinemap.core.errors import SpineMapError, is_out_of_memory
from spinemap.io.atomic_output import MANIFEST_FILES_KEY
from spinemap.io.compression import open_gzip
from spinemap.io.filenames import PREVIEW_FILENAME, RESULT_FILENAME
from spinemap.io.paths import read_image, translate_read_errors

_CACHE_KEY = "corrupt files"


def find_corrupt_files(case_state: CaseState, cache: FileCache) -> list[str]:
    """Return the names of the missing or corrupt result files of `case_state`. Readable edited files are valid.

    An inaccessible file raises InaccessibleFileError, and nothing is cached.
    """
    return cache.get_or_compute(
        _CACHE_KEY, _list_result_files(case_state), lambda: _list_corrupt_files(case_state.directory)
    )


def mark_result_intact(case_state: CaseState, cache: FileCache) -> None:
    """Record in `cache` that the newly written result of `case_state` has no corrupt files."""
    cache.get_or_compute(_CACHE_KEY, _list_result_files(case_state), list)


def _list_result_files(case_state: CaseState) -> list[Path]:
    filenames = sorted(path.name for path in case_state.directory.iterdir())
    return [case_state.directory / name for name in filenames if name != CASE_STATE_FILENAME]


def _list_corrupt_files(directory: Path) -> list[str]:
    try:
        paths = [
            directory / Path(name).name
            for name in json.loads((directory / RESULT_FILENAME).read_bytes())[MANIFEST_FILES_KEY]
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise_if_inaccessible(directory / RESULT_FILENAME, error)
        return [RESULT_FILENAME]
    # A missing preview is not corruption: users delete previews, which may contain burned-in text, before sharing.
    return [
        path.name for path in paths if (_is_corrupt(path) if is_file_present(path) else path.name != PREVIEW_FILENAME)
    ]


def _is_corrupt(path: Path) -> bool:
    try:
        path.read_bytes()  # ITK reports a read error in the same way as corrupt data
        with translate_read_errors(path, "a result file"):
            _verify_file_integrity(path)
    except (SpineMapError, OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a checksum mismatch
        raise_if_inaccessible(path, error)
        if is_out_of_memory(error):
            raise
        return True
    return False


def _verify_file_integrity(path: Path) -> None:
    match path.suffix:
        case ".json":
            json.loads(path.read_bytes())
        case ".png":
            with Image.open(path) as image:
                image.verify()
        case ".gz":
            with open_gzip(path) as stream:
                stream.seek(0, os.SEEK_END)
        case ".nrrd":
            read_image(path)
        case ".csv":
            table = path.read_bytes()
            if b"level" not in table or b"\0" in table or not table.endswith((b"\n", b"\r")):
                raise EOFError("the file is truncated")
