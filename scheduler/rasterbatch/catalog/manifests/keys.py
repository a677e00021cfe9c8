"""Resolving a manifest's keys to full URIs, and finding duplicates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import KeyReading
from rasterbatch.inputs.locations import full_uris, is_relative
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.arrays import Flags

_BATCH_ROWS = 2**16


def read_keys(keys: pa.ChunkedArray, source: str | None) -> tuple[pa.ChunkedArray, KeyReading]:
    """Return the keys as full URIs, and how the relative keys were interpreted.

    Relative keys are tried as `bucket/key`, then as keys in the source's bucket. The first
    interpretation that puts all of them inside `source` is used. If neither does, they are taken as
    relative to `source`.
    """
    relative = is_relative(keys)
    if source is None or not pc.any(relative).as_py():
        return full_uris(keys, None), "uri"
    folder = uris.join(source, "")
    if scheme := uris.scheme(source):
        bucket = uris.split_bucket(source)[0]
        readings: dict[KeyReading, str] = {
            "bucket/key": f"{scheme}://",
            "key": f"{scheme}://{bucket}/",
        }
        for reading, prefix in readings.items():
            inside = pc.starts_with(keys, folder.removeprefix(prefix))
            if not pc.any(pc.and_not(relative, inside)).as_py():
                return full_uris(keys, prefix), reading
    return full_uris(keys, folder), "relative"


def repeats(locations: pa.ChunkedArray) -> Flags:
    """Return which rows hold the same value as an earlier one."""
    # Arrow's hash table would copy every string, so compare only the strings whose hashes repeat.
    hashes = np.empty(len(locations), np.int64)
    for start in range(0, len(locations), _BATCH_ROWS):
        batch = locations.slice(start, _BATCH_ROWS).to_numpy()
        hashes[start : start + _BATCH_ROWS] = np.fromiter(map(hash, batch), np.int64)
    ordered = np.sort(hashes)
    hash_repeats = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
    candidates = locations.filter(hash_repeats)
    repeated = np.zeros(len(locations), bool)
    repeated[hash_repeats] = pc.index_in(candidates, candidates).to_numpy() != np.arange(
        len(candidates)
    )
    return repeated
