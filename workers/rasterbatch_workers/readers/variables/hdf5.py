"""The arrays of an HDF5 or NetCDF-4 file, read by h5py from the ranges that we fetch.

h5py has one lock for the whole process, which the garbage collector also takes. A thread must
therefore never wait for the event loop inside h5py. A call that needs bytes that have not been
fetched fails instead, and is repeated once they have arrived.
"""

import contextlib
import io
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import h5py
import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.readers.variables.arrays import Array, Box, plain_loader, strides_of
from rasterbatch_workers.readers.variables.stored import StoredFile
from rasterbatch_workers.storage.backend import Span
from rasterbatch_workers.storage.unit_io import UnitIO

T = TypeVar("T")
_BOOKKEEPING = ("DIMENSION_LIST", "REFERENCE_LIST")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


class _Bytes(io.RawIOBase):
    """The file object that h5py reads."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0
        self._lock = threading.Lock()
        self._fetched: dict[Span, bytes] = {}
        self._missed: list[Span] = []
        self._failure: ObjectError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        span = Span(self._position, min(self._position + len(buffer), self._file.size))
        if span.stop <= span.start:
            return 0
        try:
            data = self._fetched.get(span) or self._file.at_hand(span)
        except ObjectError as error:
            self._failure = error
            raise
        if data is None:
            self._missed.append(span)
            raise BlockingIOError
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position = span.stop
        return len(data)

    def complete(self, calls: Sequence[Callable[[], T]], unit_io: UnitIO) -> list[T]:
        """Return the results of some calls to h5py, fetching what they all lack in rounds."""
        results: dict[int, T] = {}
        fetched: dict[Span, bytes] = {}
        while len(results) < len(calls):
            missed: list[Span] = []
            for number, call in enumerate(calls):
                if number not in results:
                    found, lacking = self._attempt(call, fetched)
                    results.update((number, result) for result in found)
                    missed += lacking
            fetched.update(zip(missed, self._file.read_with_pages(missed, unit_io), strict=True))
        return [results[number] for number in range(len(calls))]

    def _attempt(
        self, call: Callable[[], T], fetched: dict[Span, bytes]
    ) -> tuple[list[T], list[Span]]:
        with self._lock:
            self._fetched, self._missed, self._failure = fetched, [], None
            try:
                result = call()
            except Exception:
                # h5py reports a failed read under many types, and sometimes not at all.
                if not (self._missed or self._failure):
                    raise
            finally:
                self._fetched = {}
            if self._failure:
                raise self._failure
            return ([], self._missed) if self._missed else ([result], [])


def read_arrays(file: StoredFile, unit_io: UnitIO, cleanup: contextlib.ExitStack) -> list[Array]:
    """Return the arrays of every group. They can be loaded until `cleanup` closes."""
    source = _Bytes(file)
    # Whole chunks are read, so HDF5's cache of chunks would only take memory.
    (root,) = source.complete([partial(h5py.File, source, "r", rdcc_nbytes=0)], unit_io)
    cleanup.callback(root.close)
    (names,) = source.complete([partial(_names, root)], unit_io)
    calls = [partial(_array, root, name, file, source) for name in names]
    return [array for array in source.complete(calls, unit_io) if array]


def _names(root: Any) -> list[str]:
    names: list[str] = []
    root.visit(names.append)  # This follows no link to another file.
    return names


def _array(root: Any, name: str, file: StoredFile, source: _Bytes) -> Array | None:
    dataset = root[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        return None
    attributes = {
        key: _attribute(dataset.attrs[key]) for key in dataset.attrs if key not in _BOOKKEEPING
    }
    is_elsewhere = dataset.is_virtual or dataset.external
    if is_elsewhere or str(attributes.get("NAME")).startswith(_BARE_DIMENSION):
        return None
    dimensions = [""] * dataset.ndim
    if dataset.ndim == 1:
        dimensions = [name]
    for axis, scales in enumerate(dataset.attrs.get("DIMENSION_LIST", ())):
        if len(scales):
            dimensions[axis] = root[scales[0]].name.removeprefix("/")

    def load(boxes: Sequence[Box], unit_io: UnitIO) -> list[NDArray[Any]]:
        return source.complete([partial(dataset.__getitem__, box) for box in boxes], unit_io)

    start = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    strides = strides_of(dataset.shape, dataset.dtype)
    return Array(
        name=name,
        dimensions=tuple(dimensions),
        shape=dataset.shape,
        dtype=dataset.dtype,
        attributes=attributes,
        chunks=dataset.chunks,
        load=load if start is None else plain_loader(file, start, strides, dataset.dtype),
    )


def _attribute(value: Any) -> str | NDArray[Any] | None:
    values = np.ravel(value)
    if values.dtype.kind in "iuf":
        return values
    first = values[0] if len(values) else None
    if isinstance(first, bytes):
        return first.decode(errors="replace")
    return str(first) if isinstance(first, str) else None
