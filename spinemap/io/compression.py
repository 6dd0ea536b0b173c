"""Gzip streams through ISA-L, which reads voxels twice as fast as zlib and writes label maps eight times as fast.

The import is lazy, because Slicer installs isal only on first use.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from gzip import BadGzipFile, GzipFile
from pathlib import Path
from typing import BinaryIO

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WBITS = 31  # selects the gzip container
_AUTOMATIC_WBITS = 47  # accepts the gzip and the zlib container
_VERIFICATION_CHUNK_BYTES = 32_768  # small, because a label map expands up to a thousandfold


def is_gzipped(path: Path) -> bool:
    """Return whether the file at `path` starts with the gzip signature."""
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


@contextmanager
def open_gzip(source: Path | BinaryIO) -> Iterator[GzipFile]:
    """Open the gzip data in `source` for reading. Damaged data raises `BadGzipFile`, and truncated data `EOFError`."""
    from isal import igzip

    with _translate_isal_errors(), igzip.open(source) as file:
        yield file


@contextmanager
def _translate_isal_errors() -> Iterator[None]:
    from isal import isal_zlib

    try:
        yield
    except isal_zlib.error as error:  # type: ignore[misc]  # the stub declares the class as an instance
        raise BadGzipFile("its compressed data is damaged") from error


def verify_compressed_stream(file: BinaryIO) -> None:
    """Decompress the gzip or zlib data at the position of `file`, and raise as `open_gzip` does if it is invalid.

    Bytes after the last member are ignored, as ITK ignores them.
    """
    from isal import isal_zlib

    decompressor = isal_zlib.decompressobj(_AUTOMATIC_WBITS)
    data = file.read(_VERIFICATION_CHUNK_BYTES)
    while data:
        with _translate_isal_errors():
            decompressor.decompress(data)
        if not decompressor.eof:
            data = file.read(_VERIFICATION_CHUNK_BYTES)
        elif (data := decompressor.unused_data + file.read(len(_GZIP_MAGIC))).startswith(_GZIP_MAGIC):
            decompressor = isal_zlib.decompressobj(_GZIP_WBITS)
        else:
            return
    raise EOFError("the file is truncated or damaged")


def write_gzip(file: BinaryIO, chunks: Iterable[bytearray | memoryview]) -> None:
    """Append `chunks` to `file` as one gzip member."""
    from isal import isal_zlib

    compressor = isal_zlib.compressobj(1, wbits=_GZIP_WBITS)
    file.writelines(map(compressor.compress, chunks))
    file.write(compressor.flush())
