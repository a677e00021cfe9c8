"""The state of an output folder: which of its files count, and the entries that they hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from rasterbatch.output import parts as names
from rasterbatch.output.folder import RESULTS, STATE, WINDOW_LOG, Folder, encode
from rasterbatch.output.head import Head, encode_schema
from rasterbatch.output.parts import LEDGER_STEM, RESULTS_STEM, Part, Shard
from rasterbatch.output.window_files import StoredLog
from rasterbatch.planning.history import History, concatenate
from rasterbatch.planning.window_log import WindowLog
from rasterbatch_workers.storage.backend import Entry
from rasterbatch_workers.tasks import schemas

_OTHER_FILES = re.compile(rf"{STATE}/(entries|outlines)-[0-9a-f]+\.parquet")


class Ledger(NamedTuple):
    """The entries of commits that have not been finalized."""

    part: Part
    entries: pa.Table
    schemas: tuple[pa.Schema, ...]
    """The schemas that the commits' results were written with."""


@dataclass(kw_only=True)
class State:
    """All that a folder holds, apart from its rows."""

    head: Head = field(default_factory=Head)
    parts: list[Part] = field(default_factory=list)
    """The results files that count."""
    entry_files: dict[str, pa.Table] = field(default_factory=dict)
    """The entries that have been finalized, oldest first."""
    ledgers: list[Ledger] = field(default_factory=list)
    unsaved: list[pa.Table] = field(default_factory=list)
    """Entries that loading has made, for a migration or for results files that are gone."""
    windows: StoredLog = field(default_factory=lambda: StoredLog(WindowLog()))
    last_commits: dict[Shard, int] = field(default_factory=dict)
    """The highest number that each shard is known to have used."""
    files: set[str] = field(default_factory=set)
    """The files of ours in the folder, whether they count or not."""

    @property
    def log(self) -> WindowLog:
        return self.windows.log

    @property
    def next_commit(self) -> int:
        return max([self.log.epoch, *self.last_commits.values()]) + 1

    @property
    def schema(self) -> pa.Schema:
        return schemas.widen(self.head.schema, *distinct_schemas(self.ledgers))

    def history(self) -> History:
        tables = [*self.entry_files.values(), *(each.entries for each in self.ledgers)]
        return History(concatenate([*tables, *self.unsaved]))


def distinct_schemas(ledgers: Iterable[Ledger]) -> tuple[pa.Schema, ...]:
    return tuple({schema: None for ledger in ledgers for schema in ledger.schemas})


def encode_ledger(entries: pa.Table, written: Iterable[pa.Schema], *, has_results: bool) -> bytes:
    """Return a ledger. With `has_results`, it counts only once its results file exists."""
    header = {"schemas": list(map(encode_schema, written)), "has_results": has_results}
    return encode([entries], entries.schema, header, compression="zstd")


class Listing(NamedTuple):
    """The files of ours that a folder holds, whether they count or not."""

    files: dict[str, Entry]
    results: list[Part]
    ledgers: list[Part]

    def state(self, head: Head) -> State:
        """Return a state in which none of the files counts."""
        last_commits = dict(head.finalized)
        for part in (*self.results, *self.ledgers):
            last_commits[part.shard] = max(part.last, last_commits.get(part.shard, 0))
        return State(head=head, files=set(self.files), last_commits=last_commits)


async def list_files(folder: Folder) -> Listing:
    # A results file is written after its ledger, so listing in this order finds both.
    found = await folder.files(RESULTS) | await folder.files(STATE)
    results, ledgers = (names.parts_among(found, stem) for stem in (RESULTS_STEM, LEDGER_STEM))
    known = {WINDOW_LOG, *(part.name for part in ledgers)}
    ours = {
        name: entry
        for name, entry in found.items()
        if name in known or names.is_results_file(name) or _OTHER_FILES.fullmatch(name)
    }
    return Listing(ours, results, ledgers)
