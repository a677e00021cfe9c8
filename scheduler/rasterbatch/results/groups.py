"""Going through more rows than fit in memory, a group at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rasterbatch.results.spill import Spill, sorted_tables
from rasterbatch_workers.core.arrays import group_starts

_TABLE_BYTES = 2**24


def in_groups(tables: Iterable[pa.Table], keys: Sequence[str]) -> Iterator[pa.Table]:
    """Yield one table for each distinct value of `keys`, in order. The keys may not be null."""
    with Spill() as stored:
        for table in tables:
            if table.num_rows:
                stored.append(table)
        ordered = sorted_tables(
            stored, keys, total_bytes=stored.size_bytes, table_bytes=_TABLE_BYTES
        )
        pieces = (piece for table in ordered if table.num_rows for piece in _cut(table, keys))
        for _, group in itertools.groupby(pieces, lambda piece: [piece[key][0] for key in keys]):
            yield pa.concat_tables(group)


def _cut(table: pa.Table, keys: Sequence[str]) -> Iterator[pa.Table]:
    starts = np.arange(len(table))[group_starts(*(table[key].to_numpy() for key in keys))]
    for start, stop in itertools.pairwise([*starts.tolist(), len(table)]):
        yield table.slice(start, stop - start)
