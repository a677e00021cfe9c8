"""Merging small files, so that neither a long run nor years of short ones leave many.

Files are merged with others of their own size class. A row is therefore written about three times
at most, however many commits follow it.
"""

import asyncio
import bisect
import itertools
from collections.abc import Container, Iterator, Sequence

import pyarrow as pa

from rasterbatch.output.folder import Folder, encode
from rasterbatch.output.parts import RESULTS_STEM, Part
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import OutputError
from rasterbatch_workers.storage.backend import ABSENT

_SIZE_CLASSES = (2**15, 2**18, 2**21)
"""The upper limit of each class, in bytes. A larger file is left as it is."""
_FILES_PER_MERGE = 8


def groups_to_merge(parts: Sequence[Part], excluded: Container[str] = ()) -> list[list[Part]]:
    """Return groups of parts that each hold an unbroken range of one shard's commits."""
    groups: list[list[Part]] = []
    taken: set[str] = set()
    for size_class in reversed(range(len(_SIZE_CLASSES))):

        def run_of(part: Part, limit: int = size_class) -> tuple[int, int] | None:
            is_free = part.name not in taken and part.name not in excluded
            return part.shard if is_free and _class_of(part) <= limit else None

        found = [
            group
            for shard, neighbours in itertools.groupby(sorted(parts), run_of)
            if shard
            for group in _groups(list(neighbours), size_class)
        ]
        taken.update(part.name for group in found for part in group)
        groups += found
    return groups


def _class_of(part: Part) -> int:
    return bisect.bisect(_SIZE_CLASSES, part.size_bytes)


def _groups(neighbours: list[Part], size_class: int) -> Iterator[list[Part]]:
    """Yield groups with enough files of the class. Smaller files between those are included."""
    start = count = 0
    for position, part in enumerate(neighbours):
        count += _class_of(part) == size_class
        if count == _FILES_PER_MERGE:
            yield neighbours[start : position + 1]
            start, count = position + 1, 0


async def merge_results(folder: Folder, group: Sequence[Part], schema: pa.Schema) -> Part:
    """Write the rows of a group as one file, and return it. The caller deletes the group."""
    found = await concurrently(folder.read_table(part.name) for part in group)
    if None in found:
        raise OutputError(f"{folder.uri(group[found.index(None)].name)} was removed; run again")
    batches = (batch for stored in filter(None, found) for batch in stored.batches())
    data = await asyncio.to_thread(encode, batches, schema)
    merged = Part.named(RESULTS_STEM, group[0].shard, group[0].first, group[-1].last, len(data))
    await folder.write(merged.name, data, over=ABSENT)
    return merged
