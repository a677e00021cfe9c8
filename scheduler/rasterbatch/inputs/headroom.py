"""Refusing a fields file that is too large for `--memory`, before it is decoded."""

import contextlib

import psutil
import pyarrow as pa

from rasterbatch.inputs import tables
from rasterbatch_workers.core.errors import InputError

_MIB = 2**20
# The scheduler's own check, which knows the whole job, is soon enough for a smaller file.
_SMALL_BYTES = 16 * _MIB
# Loading holds the decoded table, the packed geometries, and one batch of parsed ones.
_COPIES = 2.5
_BATCH_BYTES = 64 * _MIB
# The advice includes the rest of a run with one worker, so that it is not refused in its turn.
_RUN_BYTES = 300 * _MIB
_RUN_COPIES = 1.5


def check_headroom(data: bytes, memory_bytes: int | None) -> None:
    """Raise InputError if decoding the file would take this process past `memory_bytes`."""
    if memory_bytes is None or (size_bytes := _decoded_bytes(data)) < _SMALL_BYTES:
        return
    loading = psutil.Process().memory_info().rss + _COPIES * size_bytes + _BATCH_BYTES
    if loading > memory_bytes:
        advised = int(loading + _RUN_COPIES * size_bytes + _RUN_BYTES) // _MIB
        raise InputError(f"--memory is too small for a file this large; give about {advised}MiB")


def _decoded_bytes(data: bytes) -> int:
    if tables.is_parquet(data):
        from pyarrow import parquet

        with contextlib.suppress(OSError, pa.ArrowInvalid):  # The reader reports the damage.
            return tables.unpacked_bytes(parquet.ParquetFile(pa.BufferReader(data)))
    return len(data)
