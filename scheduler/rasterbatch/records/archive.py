"""Finding the records in output folders, on any store."""

from dataclasses import dataclass

from rasterbatch import logs
from rasterbatch.output.folder import RUNS
from rasterbatch.records.decoding import decode
from rasterbatch.records.record import RunRecord
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import join
from rasterbatch_workers.storage.store import Store, unless_missing


def names_record(location: str) -> bool:
    return location.partition("?")[0].endswith(".json")


@dataclass(frozen=True, slots=True)
class Archive:
    """Reads run records from a store.

    A location is the full URI of an output folder, of its `_runs` folder, or of one record.
    """

    store: Store

    async def every(self, location: str) -> dict[str, RunRecord]:
        """Return all records by URI. A damaged record in a folder is skipped with a warning."""
        if record := await self._single(location):
            return {location: record}

        async def read_or_skip(uri: str) -> RunRecord | None:
            try:
                return await self._read(uri)
            except InputError as error:
                logs.event("warning", "record_skipped", message=str(error))
                return None

        uris = await self._newest_first(location)
        records = await concurrently(map(read_or_skip, uris))
        return {uri: record for uri, record in zip(uris, records, strict=True) if record}

    async def latest(self, location: str) -> tuple[list[RunRecord], bool]:
        """Return the latest record of each shard, and whether they are a folder's shards.

        The newest record tells how the job is split, and reading stops once each shard is found.
        """
        if record := await self._single(location):
            return [record], False
        first, *older = await self._newest_first(location)
        newest = await self._read(first)
        index, count = newest["shard"]
        found = {index: newest}
        while older and (missing := count - len(found)):
            batch, older = older[:missing], older[missing:]
            for record in await concurrently(map(self._read, batch)):
                if record["shard"][1] == count:
                    found.setdefault(record["shard"][0], record)
        return [found[index] for index in sorted(found)], count > 1

    async def _single(self, location: str) -> RunRecord | None:
        return await unless_missing(self._read(location)) if names_record(location) else None

    async def _read(self, uri: str) -> RunRecord:
        return decode(uri, (await self.store.read(uri)).data)

    async def _newest_first(self, location: str) -> list[str]:
        inside = location.rstrip("/").endswith(f"/{RUNS}")
        page = await self.store.children(location if inside else join(location, RUNS))
        # A record's name begins with the time at which its run started.
        uris = sorted((e.uri for e in page.entries if e.uri.endswith(".json")), reverse=True)
        if not uris:
            raise InputError(
                f"{redact(location)} holds no run record; "
                f"give a folder that has {RUNS}/ in it, or a record's .json file"
            )
        return uris
