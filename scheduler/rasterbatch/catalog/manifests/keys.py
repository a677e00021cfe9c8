"""What a manifest's keys mean, and which of them repeat."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import KeyReading
from rasterbatch.inputs.locations import full_uris, is_relative
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.arrays import Flags

_BATCH_ROWS = 2**16


def read_keys(keys: pa.ChunkedArray, source: str | None) -> tuple[pa.ChunkedArray, KeyReading]:
    """Return full URIs under the first reading that puts every relative key inside `source`."""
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
    # Arrow's hash table would copy every string; sorted hashes find the few worth comparing.
    hashes = np.empty(len(locations), np.int64)
    for start in range(0, len(locations), _BATCH_ROWS):
        batch = locations.slice(start, _BATCH_ROWS).to_numpy()
        hashes[start : start + _BATCH_ROWS] = np.fromiter(map(hash, batch), np.int64)
    ordered = np.sort(hashes)
    suspects = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
    alike = locations.filter(suspects)
    repeated = np.zeros(len(locations), bool)
    repeated[suspects] = pc.index_in(alike, alike).to_numpy() != np.arange(len(alike))
    return repeated
