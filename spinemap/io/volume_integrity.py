"""Verification of the checksum of compressed voxel data. ITK ignores it, and reads a damaged file silently."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from spinemap.io.compression import is_gzipped, verify_compressed_stream

_NRRD_OFFSET_FIELDS = (b"data file", b"datafile", b"byte skip", b"byteskip", b"line skip", b"lineskip")


@contextmanager
def verify_volume_concurrently(path: Path) -> Iterator[None]:
    """Verify the volume file at `path` while the context reads it, and raise on exit if its data is damaged.

    Only compressed data in the file itself has a checksum.
    """
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(_verify_volume, path)
        yield
        future.result()


def seek_nrrd_gzip_data(file: BinaryIO) -> bool:
    """Skip the header of the NRRD `file`, and return whether gzip data follows it directly."""
    header_lines = list(iter(lambda: file.readline().strip().lower(), b""))
    is_compressed = not {b"encoding: gzip", b"encoding: gz"}.isdisjoint(header_lines)
    return is_compressed and not any(line.startswith(_NRRD_OFFSET_FIELDS) for line in header_lines)


def _seek_metaimage_zlib_data(file: BinaryIO) -> bool:
    fields = {}
    for line in file:
        name, _, value = line.lower().partition(b"=")
        fields[name.strip()] = value.strip()
        if b"elementdatafile" in fields:  # always the last field
            return fields[b"elementdatafile"] == b"local" and fields.get(b"compresseddata") == b"true"
    return False


def _verify_volume(path: Path) -> None:
    with path.open("rb") as file:
        match path.suffix.lower():
            case ".nrrd":
                is_compressed = seek_nrrd_gzip_data(file)
            case ".mha":
                is_compressed = _seek_metaimage_zlib_data(file)
            case suffix:
                is_compressed = suffix == ".gz" and is_gzipped(path)
        if is_compressed:
            verify_compressed_stream(file)
