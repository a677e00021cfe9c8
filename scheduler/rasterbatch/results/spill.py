"""Keeping tables on disk, and sorting more rows than fit in memory."""

import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch_workers.core.errors import OutputError

_POSITION = "\0position"
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_LEAST_BLOCK_BYTES = 2**15


class Spill:
    """A list of tables in a temporary file, which has no name and so vanishes even after a kill."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self.rows = self.size_bytes = 0

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.read, range(len(self._spans)))

    def append(self, table: pa.Table) -> None:
        start = self._file.tell()
        try:
            with pa.ipc.new_stream(self._file, table.schema, options=_OPTIONS) as writer:
                writer.write_table(table)
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"cannot write a temporary file in {tempfile.gettempdir()} ({error}); "
                "set TMPDIR to a folder with more room"
            ) from error
        self._spans.append((start, self._file.tell()))
        self.rows += table.num_rows
        self.size_bytes += table.nbytes

    def read(self, number: int) -> pa.Table:
        start, stop = self._spans[number]
        data = os.pread(self._file.fileno(), stop - start, start)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(data, options=options).read_all()


def pieces(table: pa.Table, size_bytes: int) -> Iterator[pa.Table]:
    """Yield a table in slices of about this size."""
    rows = max(1, table.num_rows * size_bytes // max(1, table.nbytes))
    return (table.slice(start, rows) for start in range(0, table.num_rows, rows))


def sort(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Return the rows in ascending order, with nulls last. Equal rows keep their order."""
    return table.take(_order(table, keys))


def _order(table: pa.Table, keys: Sequence[str]) -> pa.Array:
    columns = pa.record_batch({key: table[key].combine_chunks() for key in keys})
    return pc.sort_indices(columns, [(key, "ascending") for key in keys])


def sorted_tables(
    tables: Iterable[pa.Table], keys: Sequence[str], *, total_bytes: int, table_bytes: int
) -> Generator[pa.Table, None, None]:
    """Yield the rows as `sort` would order them, holding a few times `table_bytes` at once.

    Sorted runs are cut into blocks on disk. The blocks are then read in the order of their first
    rows, so everything that sorts before the first row of the next block is final.
    """
    keys = [*keys, _POSITION]
    # At most one block of each run is waiting in memory at any time.
    block_bytes = max(_LEAST_BLOCK_BYTES, table_bytes // (4 * (total_bytes // table_bytes + 1)))
    with Spill() as blocks:
        first_rows = []
        for run in _runs(tables, table_bytes):
            run = sort(run, keys)
            starts = [0]
            for block in pieces(run, block_bytes):
                blocks.append(block)
                starts.append(starts[-1] + block.num_rows)
            first_rows.append(run.select(keys).take(starts[:-1]))
        if first_rows:
            run = block = None
            at_once = max(1, table_bytes // 2 // block_bytes)
            yield from _merged(blocks, pa.concat_tables(first_rows), at_once)


def _runs(tables: Iterable[pa.Table], size_bytes: int) -> Iterator[pa.Table]:
    """Yield the rows in tables of about this size, numbered so that no two are equal."""
    held: list[pa.Table] = []
    held_bytes = position = 0
    for table in tables:
        for piece in pieces(table, size_bytes // 4):
            start, position = position, position + piece.num_rows
            held.append(piece.append_column(_POSITION, pa.array(np.arange(start, position))))
            held_bytes += piece.nbytes
            if held_bytes >= size_bytes:
                yield _drained(held)
                held_bytes = 0
    if held:
        yield _drained(held)


def _drained(tables: list[pa.Table]) -> pa.Table:
    """Return the tables as one, and empty the list so that their memory is freed."""
    joined = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    return joined


def _merged(blocks: Spill, first_rows: pa.Table, at_once: int) -> Iterator[pa.Table]:
    keys = first_rows.column_names
    numbers = _order(first_rows, keys).to_pylist()
    waiting: list[pa.Table] = []
    for start in range(0, len(numbers), at_once):
        waiting += map(blocks.read, numbers[start : start + at_once])
        table = _drained(waiting)
        bound = [first_rows.slice(number, 1) for number in numbers[start + at_once :][:1]]
        order = _order(pa.concat_tables([table.select(keys), *bound]), keys)
        final = pc.index(order, table.num_rows).as_py() if bound else table.num_rows
        waiting.append(table.take(order[final + 1 :]))
        table = table.drop_columns(_POSITION).take(order[:final])
        yield table
