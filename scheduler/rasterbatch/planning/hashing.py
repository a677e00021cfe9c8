"""64-bit hashes that are the same in every process, Python version and release.

Output folders store them, so they must never change.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from rasterbatch.inputs.locations import redacted
from rasterbatch_workers.core.arrays import Ints

Hashes = NDArray[np.uint64]
UNKNOWN = np.uint64(0)
_CHUNK = 2**17


def of_text(text: str | None) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) if text else 0


def of_column(column: pa.Array | pa.ChunkedArray) -> Hashes:
    """Return the hash of each value's text or bytes; UNKNOWN for null."""
    column = _as_bytes(column)
    hashes = np.empty(len(column), np.uint64)
    for start in range(0, len(column), _CHUNK):
        values = column.slice(start, _CHUNK).fill_null(b"").to_numpy(zero_copy_only=False)
        hashes[start : start + _CHUNK] = np.fromiter(
            map(xxhash.xxh3_64_intdigest, values), np.uint64
        )
    if column.null_count:
        hashes[column.is_null().to_numpy(zero_copy_only=False)] = UNKNOWN
    return hashes


def _as_bytes(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return column
    if not pa.types.is_fixed_size_binary(column.type):
        column = column.cast(pa.string())
    return column.cast(pa.binary())


def mix(values: NDArray[Any], salt: int | Hashes = 0) -> Hashes:
    """Return the SplitMix64 scramble of integers."""
    mixed: Hashes = values.astype(np.uint64) + (np.uint64(salt) if isinstance(salt, int) else salt)
    mixed += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def of_values(column: pa.Array | pa.ChunkedArray) -> Hashes:
    """Return a hash of each value of a column of any type; UNKNOWN for null."""
    if pa.types.is_nested(column.type):
        texts = (None if value is None else repr(value) for value in column.to_pylist())
        return of_column(pa.array(texts, pa.string()))
    if column.null_count == len(column):
        return np.zeros(len(column), np.uint64)
    encoded = pc.dictionary_encode(
        column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    )
    hashes: Hashes = np.append(of_column(encoded.dictionary), UNKNOWN)
    return np.asarray(hashes[encoded.indices.fill_null(-1).to_numpy()])


def of_dates(dates: pa.Array | pa.ChunkedArray) -> Hashes:
    """Return the keys of the periods that begin on these days. Null is the period of all time."""
    return of_column(dates.cast(pa.string()).fill_null("all"))


def positions(wanted: Hashes, among: Hashes) -> Ints:
    """Return the first position in `among` of each wanted hash, or -1. UNKNOWN matches nothing."""
    found = pc.index_in(pa.array(wanted), pa.array(among)).fill_null(-1).to_numpy()
    return np.asarray(np.where(wanted == UNKNOWN, -1, found), np.int64)


def redact_uris(uris: pa.Array | pa.ChunkedArray) -> Any:
    """Return URIs as results show them, without the secrets that may differ from day to day."""
    if isinstance(uris, pa.Array):
        return redacted(pa.chunked_array([uris])).chunk(0)
    return redacted(uris)
