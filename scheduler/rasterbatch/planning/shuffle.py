"""The seeded order of a work list, which interleaves prefixes to spread the load on S3."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import Hashes
from rasterbatch_workers.core.arrays import Ints, group_starts

MAX_PREFIX_GROUPS = 64
# Deeper folders are taken as part of the name; each level costs two sorts.
_MAX_LEVELS = 4


class Shuffled(NamedTuple):
    order: Ints
    prefix_groups: NDArray[np.uint8]
    """The group of each URI: a range of neighbouring prefixes that S3 may throttle together."""
    prefix_names: list[str]


def shuffle(uris: pa.Array | pa.ChunkedArray, keys: Hashes, seed: int) -> Shuffled:
    """Return an order that visits each folder's subfolders round-robin, at every level.

    The order depends only on the seed and the set of URIs; `keys` are the URIs' hashes.
    """
    salt = int(hashing.mix(np.array([seed]))[0])
    order = np.argsort(hashing.mix(keys, salt))
    folder_and_name = pc.split_pattern(uris, "/", max_splits=1, reverse=True)
    folder, folders = _encode(pc.list_element(folder_and_name, 0))
    levels = list(_levels(folders))
    # From the deepest level up, since each pass keeps the order within its groups.
    for group_of_folder, names in reversed(levels):
        rank = np.argsort(np.argsort(hashing.mix(hashing.of_column(names), salt)))
        group = group_of_folder[folder[order]]
        order = order[np.argsort(_positions_in_group(group, len(names)) * len(names) + rank[group])]
    top_of_folder, names = levels[0] if levels else (np.zeros(len(folders), np.int32), folders)
    group_of_top, prefix_names = _prefix_groups(names)
    return Shuffled(order, group_of_top[top_of_folder][folder], prefix_names)


def _prefix_groups(prefixes: pa.Array) -> tuple[NDArray[np.uint8], list[str]]:
    """Return each prefix's group and the groups' names; neighbours share if there are too many."""
    by_name = pc.sort_indices(prefixes).to_numpy()
    prefix_groups = (
        np.argsort(by_name) * min(MAX_PREFIX_GROUPS, len(prefixes)) // max(1, len(prefixes))
    )
    firsts = prefixes.take(by_name[group_starts(prefix_groups[by_name])]).to_pylist()
    more = "" if len(prefixes) <= MAX_PREFIX_GROUPS else " and on"
    return prefix_groups.astype(np.uint8), [f"{prefix}/{more}" for prefix in firsts]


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


def _positions_in_group(group: NDArray[Any], groups: int) -> Ints:
    """Return, for each item, how many earlier items are in the same group."""
    # NumPy sorts 16-bit integers by radix, several times faster.
    by_group = np.argsort(group.astype(np.uint16) if groups <= 2**16 else group, kind="stable")
    sizes = np.bincount(group, minlength=groups)
    positions = np.empty(len(group), np.int64)
    positions[by_group] = np.arange(len(group)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return positions
