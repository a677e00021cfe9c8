"""Decoded chunks that span several steps, kept so that each is fetched and inflated once.

Steps are read in a shuffled order, so a cache that evicts the oldest chunks would lose each one
before its next use. Chunks that do not fit in memory therefore go to a temporary file.
"""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_FILE_BYTES = 2**34


class ChunkCache:
    """Holds arrays of planes, and returns one plane at a time. Many threads may use it at once."""

    def __init__(self, memory_bytes: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(max(1, memory_bytes))  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}
        self._size_bytes = 0
        self._lock = threading.Lock()
        self._limit_bytes = memory_bytes
        with contextlib.suppress(OSError):
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self._limit_bytes = max(memory_bytes, min(free_bytes // 4, _MAX_FILE_BYTES))

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._file.close()

    def put(self, key: Hashable, chunk: NDArray[Any]) -> None:
        """Keep a chunk whose last two axes are y and x, unless the disk is full."""
        with self._lock, contextlib.suppress(OSError):
            if self._size_bytes + chunk.nbytes > self._limit_bytes:
                self._places, self._size_bytes = {}, 0
            self._file.seek(self._size_bytes)
            self._file.write(np.ascontiguousarray(chunk).data)
            self._file.flush()
            self._places[key] = self._size_bytes, chunk.shape, chunk.dtype
            self._size_bytes += chunk.nbytes

    def plane(self, key: Hashable, index: tuple[int, ...]) -> NDArray[Any] | None:
        with self._lock:
            if key not in self._places:
                return None
            start, shape, dtype = self._places[key]
            size_bytes = shape[-2] * shape[-1] * dtype.itemsize
            self._file.seek(start + int(np.ravel_multi_index(index, shape[:-2])) * size_bytes)
            return np.frombuffer(self._file.read(size_bytes), dtype).reshape(shape[-2:])
