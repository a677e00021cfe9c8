"""The names of results files and ledgers, which say whose commits each file holds.

A shard numbers its commits upwards, starting above every number in the folder. A commit writes a
ledger, and then a results file if it has rows. Merging gives a file of several commits.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rasterbatch.output.folder import RESULTS, STATE
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.storage.backend import Entry

Shard = tuple[int, int]
RESULTS_STEM = f"{RESULTS}/part"
LEDGER_STEM = f"{STATE}/ledger"
_NAME = re.compile(r"(.+)-(\d{9})-(\d{9})-(\d+)of(\d+)\.parquet")
FORMAT_1_NAME = re.compile(r".+/part-(\d{6})-(\d+)of(\d+)-([0-9a-f]+)-(\d{5})\.parquet")


@dataclass(frozen=True, slots=True, order=True)
class Part:
    """A results file or a ledger, which holds a shard's commits from `first` to `last`."""

    shard: Shard
    first: int
    last: int
    name: str
    size_bytes: int = 0

    @classmethod
    def named(cls, stem: str, shard: Shard, first: int, last: int, size_bytes: int = 0) -> "Part":
        name = f"{stem}-{first:09}-{last:09}-{shard[0]}of{shard[1]}.parquet"
        return cls(shard, first, last, name, size_bytes)


def parts_among(files: Mapping[str, Entry], stem: str) -> list[Part]:
    matches = (_NAME.fullmatch(name) for name in files)
    return sorted(
        Part((int(m[4]), int(m[5])), int(m[2]), int(m[3]), m[0], files[m[0]].size or 0)
        for m in matches
        if m and m[1] == stem
    )


def shard_and_last(name: str) -> tuple[Shard, int] | None:
    """Return whose commits a file holds and the last of them, or None for any other file."""
    match = _NAME.fullmatch(name)
    return match and ((int(match[4]), int(match[5])), int(match[3]))


def is_results_file(name: str) -> bool:
    match = _NAME.fullmatch(name)
    return match[1] == RESULTS_STEM if match else bool(FORMAT_1_NAME.fullmatch(name))


def outermost(parts: Iterable[Part]) -> list[Part]:
    """Return the parts in order, without those that have been merged into another."""
    kept: list[Part] = []
    for part in sorted(parts, key=lambda part: (part.shard, part.first, -part.last)):
        if not kept or kept[-1].shard != part.shard or kept[-1].last < part.last:
            kept.append(part)
    return kept


def is_peer(other: Shard, shard: Shard) -> bool:
    """Return whether `other` is another shard of the same split, which may be writing now."""
    return other[1] == shard[1] and other != shard


def commit_id(shard: Shard, number: int) -> int:
    """Return an id that is unique in the folder, since two shards can use the same number."""
    index, count = shard
    return (count * (count - 1) // 2 + index) % 2**31 << 32 | number


def holders(commit_ids: Ints, parts: Sequence[Part]) -> Ints:
    """Return the position of the part that holds each commit, or -1."""
    if not parts:
        return np.full(len(commit_ids), -1)
    firsts = np.array([commit_id(part.shard, part.first) for part in parts])
    lasts = np.array([commit_id(part.shard, part.last) for part in parts])
    order = np.argsort(firsts)
    found = order[np.searchsorted(firsts[order], commit_ids, "right") - 1]
    return np.where((firsts[found] <= commit_ids) & (commit_ids <= lasts[found]), found, -1)
