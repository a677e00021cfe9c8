"""The names in an output folder, and reading and writing its files."""

import asyncio
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError, Reason
from rasterbatch_workers.core.uris import join, scheme
from rasterbatch_workers.storage.backend import Entry
from rasterbatch_workers.storage.store import Store, unless_missing

FORMAT_VERSION = 1
RESULTS = "results"
RUNS = "_runs"
FAILURES = "failures/failures.parquet"
UNTOUCHED = "untouched_fields.parquet"
LISTING = "_manifests/listing.parquet"
OUTPUTS = "_manifests/outputs.parquet"
JOB = "_state/job.json"
LEDGERS = "_state/ledgers"
WINDOW_SETS = "_state/windows"
LOCKS = "_state/locks"
_METADATA_KEY = b"rasterbatch"
_PART = re.compile(r"part-(\d{6})-(\d+)of(\d+)-([0-9a-f]+)-(\d{5})\.parquet")


class Part(NamedTuple):
    """The name of a results file, and of its ledger. Later parts sort later."""

    generation: int
    shard: tuple[int, int]
    run: str
    number: int

    @classmethod
    def parse(cls, uri: str) -> "Part | None":
        match = _PART.fullmatch(uri.rpartition("/")[2])
        return match and cls(int(match[1]), (int(match[2]), int(match[3])), match[4], int(match[5]))

    @property
    def name(self) -> str:
        index, count = self.shard
        return f"part-{self.generation:06}-{index}of{count}-{self.run}-{self.number:05}.parquet"

    @property
    def results(self) -> str:
        return join(RESULTS, self.name)

    @property
    def ledger(self) -> str:
        return join(LEDGERS, self.name)

    def belongs_to_peer_of(self, shard: tuple[int, int]) -> bool:
        """Return whether another shard of the same split wrote it, and may still be writing."""
        return self.shard[1] == shard[1] and self.shard != shard


@dataclass(frozen=True, slots=True)
class Folder:
    """An output folder. File names are relative to `root`, and every write is atomic."""

    root: str
    store: Store

    @property
    def remote(self) -> bool:
        return bool(scheme(self.root))

    def uri(self, name: str) -> str:
        return join(self.root, name)

    async def entries(self, name: str) -> list[Entry]:
        return (await self.store.children(self.uri(name))).entries

    async def parts(self, name: str) -> list[Part]:
        return sorted(filter(None, (Part.parse(entry.uri) for entry in await self.entries(name))))

    async def read(self, name: str) -> bytes | None:
        body = await unless_missing(self.store.read(self.uri(name)))
        return body.data if body else None

    async def write(self, name: str, data: bytes) -> None:
        try:
            await self.store.write(self.uri(name), data)
        except ObjectError as error:
            full = "the store is full: " if error.reason is Reason.TOO_LARGE else ""
            raise OutputError(f"{full}cannot write {error}") from error

    async def delete(self, names: Iterable[str]) -> None:
        await concurrently(self.store.delete(self.uri(name)) for name in names)

    async def read_table(self, name: str) -> tuple[pa.Table, dict[str, Any]] | None:
        """Return a Parquet file of ours with its header, or None if it does not exist."""
        if (data := await self.read(name)) is None:
            return None
        try:
            table = await asyncio.to_thread(pq.ParquetFile(pa.BufferReader(data)).read)
            header = json.loads((table.schema.metadata or {})[_METADATA_KEY])
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            fix = "remove it to have its work done again"
            raise InputError(f"{self.uri(name)} is damaged ({error}); {fix}") from error
        check_version(self.uri(name), header)
        return table.replace_schema_metadata(), header

    async def write_table(self, name: str, table: pa.Table, **header: Any) -> int:
        """Write a Parquet file and return its size."""
        data = await asyncio.to_thread(encode_table, table, header)
        await self.write(name, data)
        return len(data)


def encode_table(table: pa.Table, header: Mapping[str, Any]) -> bytes:
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **header})}
    # Statistics rarely repeat, so trying a dictionary on them is wasted time.
    repetitive = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), sink, use_dictionary=repetitive)
    return bytes(sink.getvalue())


def check_version(uri: str, header: Mapping[str, Any]) -> None:
    """Raise InputError unless the header has this release's format version."""
    if "format_version" not in header:
        raise InputError(f"{uri} has no format version, so rasterbatch did not write it; move it")
    if header["format_version"] != FORMAT_VERSION:
        raise InputError(f"{uri} was written by a later release; upgrade rasterbatch")
