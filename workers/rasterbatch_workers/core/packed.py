"""Many geometries in a few flat arrays, from which only those in use are parsed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Floats, Ints, group_starts

if TYPE_CHECKING:
    import pyarrow as pa

# A parsed geometry takes about this much memory, and twice the size of its WKB besides.
PARSED_BYTES = 600
BATCH_BYTES = 2**23


@dataclass(frozen=True, slots=True)
class Wkb:
    """Value `n` is `data[offsets[n] : offsets[n + 1]]`. An empty value stands for None."""

    data: NDArray[np.uint8]
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Any) -> NDArray[np.object_]:
        """Return the values of an array or a slice of rows, as bytes or None."""
        data, starts, stops = self.data.data, self.offsets[:-1][rows], self.offsets[1:][rows]
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return np.fromiter((bytes(data[a:b]) or None for a, b in spans), object, len(starts))

    def sizes(self, rows: Any) -> Ints:
        return np.asarray(self.offsets[1:][rows] - self.offsets[:-1][rows])

    def __arrow_array__(self, type: "pa.DataType | None" = None) -> "pa.Array":  # noqa: A002
        """Let `pyarrow.array` use the values without copying them."""
        import pyarrow as pa

        valid = np.packbits(self.sizes(slice(None)) > 0, bitorder="little")
        buffers = [pa.py_buffer(each) for each in (valid, self.offsets, self.data)]
        array = pa.Array.from_buffers(pa.large_binary(), len(self), buffers)
        return array if type is None else array.cast(type)


@dataclass(frozen=True, slots=True)
class PackedGeometries:
    """A sequence of shapely geometries or None, which takes a fifth of the memory of an array."""

    wkb: Wkb
    bounds: Floats

    @classmethod
    def of(cls, batches: Iterable[NDArray[np.object_]]) -> "PackedGeometries":
        """Return the geometries of all batches, holding only one batch at a time."""
        import shapely

        # A bytearray grows in place, where joining arrays would hold everything twice.
        data, bounds, sizes = bytearray(), bytearray(), [np.zeros(1, np.int64)]
        for batch in batches:
            values = [value or b"" for value in shapely.to_wkb(batch)]
            data += b"".join(values)
            bounds += shapely.bounds(batch).tobytes()
            sizes.append(np.fromiter(map(len, values), np.int64, len(values)))
        wkb = Wkb(np.frombuffer(data, np.uint8), np.concatenate(sizes).cumsum())
        return cls(wkb, np.frombuffer(bounds, np.float64).reshape(-1, 4))

    def __len__(self) -> int:
        return len(self.wkb)

    def __getitem__(self, rows: Any) -> Any:
        """Return the geometry of one row, or an array of those of many rows."""
        import shapely

        if isinstance(rows, int | np.integer):
            return shapely.from_wkb(self.wkb[[rows]])[0]
        return shapely.from_wkb(self.wkb[rows])

    @property
    def nbytes(self) -> int:
        return self.wkb.data.nbytes + self.wkb.offsets.nbytes + self.bounds.nbytes

    def batches(self, rows: Ints | None = None) -> Iterator[tuple[int, NDArray[np.object_]]]:
        """Yield the geometries of `rows`, or all, in batches, each with its first position."""
        rows = np.arange(len(self)) if rows is None else rows
        batch = np.cumsum(2 * self.wkb.sizes(rows) + PARSED_BYTES) // BATCH_BYTES
        starts = group_starts(batch).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
            yield start, self[rows[start:stop]]
