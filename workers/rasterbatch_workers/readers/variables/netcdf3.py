"""The header of a classic NetCDF file: CDF-1, CDF-2 or CDF-5.

The libraries for this format need the whole file, although its header says where each value lies.
"""

import math
from typing import Any

import numpy as np

from rasterbatch_workers.readers.variables.arrays import Array, plain_loader, strides_of
from rasterbatch_workers.readers.variables.stored import StoredFile
from rasterbatch_workers.storage.backend import Span
from rasterbatch_workers.storage.unit_io import UnitIO

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPES = dict(enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1))
_MAX_HEADER_BYTES = 2**24


class _Header:
    """Reads the items of a header in order."""

    def __init__(self, file: StoredFile, unit_io: UnitIO) -> None:
        self._file, self._unit_io, self._data, self._position = file, unit_io, file.head, 4
        self._count_bytes = 8 if file.head[3] == 5 else 4
        self.offset_bytes = 4 if file.head[3] == 1 else 8

    def take(self, size_bytes: int) -> bytes:
        start, self._position = self._position, self._position + _padded(size_bytes)
        if self._position > min(self._file.size, _MAX_HEADER_BYTES):
            raise self._file.corrupt("its header is cut short, or is larger than 16 MiB")
        if self._position > len(self._data):
            more = Span(len(self._data), min(2 * self._position, self._file.size))
            self._data += self._file.read([more], self._unit_io)[0]
        return self._data[start : start + size_bytes]

    def number(self, size_bytes: int | None = None) -> int:
        return int.from_bytes(self.take(size_bytes or self._count_bytes))

    def name(self) -> str:
        return self.take(self.number()).decode(errors="replace")

    def items(self) -> range:
        self.take(4)  # The tag of a list only repeats what its place in the header says.
        return range(self.number())

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(">" + _TYPES[self.number(4)])

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in self.items():
            name, dtype = self.name(), self.dtype()
            data = self.take(self.number() * dtype.itemsize)
            text = data.decode(errors="replace").rstrip("\0")
            found[name] = text if dtype.kind == "S" else np.frombuffer(data, dtype)
        return found


def read_arrays(file: StoredFile, unit_io: UnitIO) -> list[Array]:
    header = _Header(file, unit_io)
    records = header.number()
    dimensions = [(header.name(), header.number()) for _ in header.items()]
    header.attributes()
    entries, record_sizes = [], []
    for _ in header.items():
        name, own = header.name(), [dimensions[header.number()] for _ in range(header.number())]
        attributes, dtype = header.attributes(), header.dtype()
        header.number()  # The stated size overflows for large variables.
        entries.append((name, own, attributes, dtype, header.number(header.offset_bytes)))
        if own and not own[0][1]:
            record_sizes.append(math.prod(size for _, size in own[1:]) * dtype.itemsize)
    # A record holds one step of every variable that grows, padded unless there is only one.
    record_bytes = sum(map(_padded, record_sizes) if record_sizes[1:] else record_sizes)
    arrays = []
    for name, own, attributes, dtype, start in entries:
        shape = tuple(size or records for _, size in own)
        strides, grows = strides_of(shape, dtype), bool(own) and not own[0][1]
        if grows:
            strides[0] = record_bytes
        array = Array(
            name=name,
            dimensions=tuple(dimension for dimension, _ in own),
            shape=shape,
            dtype=dtype,
            attributes=attributes,
            chunks=(1, *shape[1:]) if grows and len(shape) < 3 else None,
            load=plain_loader(file, start, strides, dtype),
        )
        arrays.append(array)
    return arrays


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // 4) * 4
