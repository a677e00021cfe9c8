"""The names in an output folder, and reading and writing its files."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError, Reason
from rasterbatch_workers.core.uris import join, scheme
from rasterbatch_workers.storage.backend import Body, Entry
from rasterbatch_workers.storage.store import Store, unless_missing
from rasterbatch_workers.tasks.schemas import conform

FORMAT_VERSION = 2
RESULTS = "results"
RUNS = "_runs"
FAILURES = "failures/failures.parquet"
UNTOUCHED = "untouched_fields.parquet"
LISTING = "_manifests/listing.parquet"
OUTPUTS = "_manifests/outputs.parquet"
STATE = "_state"
HEAD = "_state/job.json"
WINDOW_LOG = "_state/windows.parquet"
LOCKS = "_state/locks"
_METADATA_KEY = b"rasterbatch"
_BATCH_ROWS = 2**16
_BATCH_BYTES = 2**23


class StoredTable:
    """A Parquet file of ours, held as bytes. Damage to it is an InputError."""

    def __init__(self, uri: str, data: bytes, etag: str | None = None) -> None:
        self.uri, self.etag = uri, etag
        try:
            self._file = pq.ParquetFile(pa.BufferReader(data))
            self.header: dict[str, Any] = json.loads(
                self._file.schema_arrow.metadata[_METADATA_KEY]
            )
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(error) from error
        check_version(uri, self.header)
        self.schema: pa.Schema = self._file.schema_arrow.remove_metadata()
        self.rows: int = self._file.metadata.num_rows

    def read(self) -> pa.Table:
        try:
            return self._file.read(use_threads=False).replace_schema_metadata()
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def batches(self) -> Iterator[pa.Table]:
        """Yield the rows in small tables, since a whole file can be far larger once decoded."""
        try:
            for batch in self._file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield pa.Table.from_batches([batch]).replace_schema_metadata()
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.uri} is damaged ({error}); remove it to have its work done again")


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

    async def files(self, name: str) -> dict[str, Entry]:
        """Return the files in a subfolder, by their names within the output folder."""
        return {join(name, e.uri.rpartition("/")[2]): e for e in await self.entries(name)}

    async def read(self, name: str) -> Body | None:
        return await unless_missing(self.store.read(self.uri(name)))

    async def write(self, name: str, data: bytes, *, over: str | None = None) -> str | None:
        """Write a file and return its ETag. With `over`, replace only that version, or ABSENT.

        A PUT that the client has given up on can still land, long after later writes. The
        condition makes the store refuse it.
        """
        try:
            return await self.store.write(self.uri(name), data, etag=over)
        except ObjectError as error:
            if over is not None and error.reason is Reason.CHANGED:
                # A retry fails its condition if the first attempt landed but its answer was lost.
                if (found := await self.read(name)) and found.data == data:
                    return found.etag
                message = f"another run has changed {self.uri(name)}, so this one stops"
                raise OutputError(f"{message}; run it again") from error
            full = "the store is full: " if error.reason is Reason.TOO_LARGE else ""
            raise OutputError(f"{full}cannot write {error}") from error

    async def delete(self, names: Iterable[str]) -> None:
        await concurrently(self.store.delete(self.uri(name)) for name in names)

    async def read_table(self, name: str) -> StoredTable | None:
        body = await self.read(name)
        return body and StoredTable(self.uri(name), body.data, body.etag)

    async def write_table(self, name: str, table: pa.Table) -> None:
        await self.write(name, await asyncio.to_thread(encode, [table], table.schema))


def encode(
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    header: Mapping[str, Any] | None = None,
    *,
    compression: str = "snappy",
) -> bytes:
    """Return one Parquet file of tables that fit `schema`, holding only a few rows at a time."""
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **(header or {})})}
    # Statistics and hashes rarely repeat, so trying a dictionary on them is wasted time.
    unique = pa.float64(), pa.float32(), pa.uint64()
    repetitive = [field.name for field in schema if field.type not in unique]
    sink, held = pa.BufferOutputStream(), [schema.empty_table()]
    with pq.ParquetWriter(
        sink, schema.with_metadata(metadata), use_dictionary=repetitive, compression=compression
    ) as writer:
        for table in tables:
            held.append(conform(table, schema))
            if sum(each.nbytes for each in held) > _BATCH_BYTES:
                writer.write_table(pa.concat_tables(held))
                held = [schema.empty_table()]
        if len(rest := pa.concat_tables(held)):
            writer.write_table(rest)
    return bytes(sink.getvalue())


def check_version(uri: str, header: Mapping[str, Any]) -> None:
    """Raise InputError unless this release reads the header's format version."""
    if "format_version" not in header:
        raise InputError(f"{uri} has no format version, so rasterbatch did not write it; move it")
    if header["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{uri} was written by a later release; upgrade rasterbatch")
