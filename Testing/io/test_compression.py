"""Gzip streams, checked against the standard library."""

import gzip

import numpy as np
import pytest

from spinemap.io.compression import open_gzip, write_gzip

CONTENT = np.random.default_rng(0).integers(0, 8, 3_000_000, np.uint8).tobytes()
COMPRESSED = gzip.compress(CONTENT, 1)


def test_written_chunks_are_read_by_standard_library(tmp_path):
    with (tmp_path / "a.gz").open("wb") as file:
        write_gzip(file, [bytearray(CONTENT[:7]), np.frombuffer(CONTENT[7:], np.uint8).reshape(1, 1, -1).data])
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == CONTENT


def test_stream_seeks_in_both_directions_across_members(tmp_path):
    (tmp_path / "a.gz").write_bytes(COMPRESSED * 2)
    with open_gzip(tmp_path / "a.gz") as file:
        for offset in (5_000_000, 348, 2_999_900, 0):
            file.seek(offset)
            assert file.read(500) == (CONTENT * 2)[offset : offset + 500]


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        pytest.param(COMPRESSED[:-999], EOFError, id="truncated"),
        pytest.param(COMPRESSED[:10] + b"\xff" * 99 + COMPRESSED[109:], gzip.BadGzipFile, id="invalid block"),
        pytest.param(COMPRESSED[:-8] + bytes(4) + COMPRESSED[-4:], gzip.BadGzipFile, id="wrong checksum"),
    ],
)
def test_damaged_stream_raises_standard_error(tmp_path, data, expected_error):
    (tmp_path / "a.gz").write_bytes(data)
    with pytest.raises(expected_error), open_gzip(tmp_path / "a.gz") as file:
        file.read()
