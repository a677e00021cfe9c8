"""The seeded order of a work list, which deals prefixes out in turn."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import Hashes
from rasterbatch_workers.geometry.runs import Ints, group_starts

MAX_LANES = 64
# Deeper folders are taken as part of the name; each level costs two sorts.
_MAX_LEVELS = 4


class Dealt(NamedTuple):
    order: Ints
    lanes: NDArray[np.uint8]
    """For each input, its stretch of neighbouring prefixes, which S3 would throttle together."""
    lane_names: list[str]


def deal(uris: pa.Array | pa.ChunkedArray, keys: Hashes, seed: int) -> Dealt:
    """Return an order that takes each folder's subfolders in turn, at every level.

    It depends on the seed and the set of URIs alone; `keys` are their hashes.
    """
    salt = int(hashing.mix(np.array([seed]))[0])
    order = np.argsort(hashing.mix(keys, salt))
    folder, folders = _encode(
        pc.list_element(pc.split_pattern(uris, "/", max_splits=1, reverse=True), 0)
    )
    levels = list(_levels(folders))
    for group_of_folder, names in reversed(levels):
        seat = np.argsort(np.argsort(hashing.mix(hashing.of_column(names), salt)))
        group = group_of_folder[folder[order]]
        order = order[np.argsort(_turns(group, len(names)) * len(names) + seat[group])]
    group_of_folder, names = levels[0] if levels else (np.zeros(len(folders), np.int64), folders)
    by_name = pc.sort_indices(names).to_numpy()
    lane_of_group = np.argsort(by_name) * min(MAX_LANES, len(names)) // max(1, len(names))
    firsts = by_name[group_starts(lane_of_group[by_name])]
    more = "" if len(names) <= MAX_LANES else " and on"
    lane_names = [f"{name}/{more}" for name in names.take(firsts).to_pylist()]
    return Dealt(order, lane_of_group[group_of_folder].astype(np.uint8)[folder], lane_names)


def _encode(texts: Any) -> tuple[NDArray[np.int32], pa.Array]:
    encoded = pc.dictionary_encode(texts)
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    return encoded.indices.to_numpy(), encoded.dictionary


def _levels(folders: pa.Array) -> Iterator[tuple[NDArray[np.int32], pa.Array]]:
    """Yield, from the top, each folder's ancestor at the depths where the tree branches."""
    parts = pc.split_pattern(folders, "/")
    groups, found = 1, 0
    for depth in range(1, (pc.max(pc.list_value_length(parts)).as_py() or 0) + 1):
        if groups == len(folders) or found == _MAX_LEVELS:
            return
        ancestor, names = _encode(pc.binary_join(pc.list_slice(parts, 0, depth), "/"))
        if len(names) > groups:
            groups, found = len(names), found + 1
            yield ancestor, names


def _turns(group: NDArray[Any], groups: int) -> Ints:
    """Return how many earlier items are of the same group."""
    # NumPy sorts 16-bit integers by radix, several times faster.
    by_group = np.argsort(group.astype(np.uint16) if groups <= 2**16 else group, kind="stable")
    sizes = np.bincount(group, minlength=groups)
    turns = np.empty(len(group), np.int64)
    turns[by_group] = np.arange(len(group)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return turns
