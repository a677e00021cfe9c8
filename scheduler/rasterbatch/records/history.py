"""The public functions on past runs. A location is an output folder or a record, on any store."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import date
from typing import TYPE_CHECKING, TypeVar, cast, get_args

from rasterbatch import parsing
from rasterbatch.blocking import block_on
from rasterbatch.options import Location
from rasterbatch.output.folder import RUNS, Folder
from rasterbatch.records import metrics
from rasterbatch.records.archive import Archive, names_record
from rasterbatch.records.comparison import Comparison, compare
from rasterbatch.records.decoding import started_at
from rasterbatch.records.record import RunRecord, Status
from rasterbatch.records.totals import Total, add_up
from rasterbatch_workers.core.aio import concurrently
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import normalise
from rasterbatch_workers.storage.s3.access import AccessResolver, S3Options
from rasterbatch_workers.storage.store import Connections, Store

if TYPE_CHECKING:
    from rasterbatch.results.quality import Quality

T = TypeVar("T")


class ListedRun(RunRecord):
    """A run record together with the URI that it was read from."""

    record_uri: str


def list_runs(
    *locations: Location,
    discovery: str | None = None,
    status: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    s3: S3Options | None = None,
) -> list[ListedRun]:
    """Return the matching records, oldest first, at one LIST per folder and one GET per record.

    `since` and `until` bound the start of a run, in UTC; a date includes all of its day.
    """
    if discovery:
        parsing.choice("discovery", discovery, "manifest", "listing", "search")
    if status:
        parsing.choice("status", status, *get_args(Status))
    start = parsing.moment("since", since)
    stop = parsing.moment("until", until, inclusive_end=True)
    folders = _for_each(locations, Archive.every, s3).values()
    records = {uri: record for folder in folders for uri, record in folder.items()}
    matching = (
        cast("ListedRun", {"record_uri": redact(uri), **record})
        for uri, record in records.items()
        if discovery in (None, record["discovery"]["path"])
        and status in (None, record["status"])
        and (start is None or started_at(record) >= start)
        and (stop is None or started_at(record) < stop)
    )
    return sorted(matching, key=started_at)


def show_run(location: Location, *, s3: S3Options | None = None) -> Total:
    """Return the record at `location`, or the latest run if `location` is an output folder.

    For a sharded job, the latest records of all shards are added up.
    """
    return _for_each([location], _total, s3)[normalise(location)]


def compare_runs(
    before: Location, after: Location | None = None, *, s3: S3Options | None = None
) -> Comparison:
    """Return what `after` saved over `before`, each taken as `show_run` takes it.

    Given one folder, compare its latest run by listing or search with its latest by manifest. If
    it has no such pair, compare its last two runs.
    """
    if after is not None:
        runs = _for_each([before, after], _total, s3)
        return compare(runs[normalise(before)], runs[normalise(after)])
    records = list_runs(before, s3=s3)
    # Different shards do different work, so only the runs of the latest one's shard are paired.
    records = [record for record in records if record["shard"] == records[-1]["shard"]]
    without = [each for each in records if each["discovery"]["path"] in ("listing", "search")]
    by_manifest = [each for each in records if each["discovery"]["path"] == "manifest"]
    if without and by_manifest:
        return compare(without[-1], by_manifest[-1])
    if len(records) < 2:
        raise InputError(
            f"{redact(normalise(before))} does not hold two runs of one job or shard; "
            "give two folders or records"
        )
    return compare(*records[-2:])


def run_report(
    location: Location, *, out: Location | None = None, s3: S3Options | None = None
) -> str:
    """Return the run at `location` as a self-contained HTML page, and write it to any `out`.

    For an output folder, this reads all its rows, to describe their quality.
    """
    from rasterbatch.records.report import render

    page = render(show_run(location, s3=s3), _quality(location, s3))

    async def write(archive: Archive, uri: str) -> None:
        try:
            await archive.store.write(uri, page.encode())
        except ObjectError as error:
            raise OutputError(f"cannot write {error}") from error

    if out is not None:
        _for_each([out], write, s3)
    return page


def run_metrics(*locations: Location, s3: S3Options | None = None) -> str:
    """Return what `show_run` finds at each location, in the Prometheus text format."""
    return metrics.exposition(run_samples(*locations, s3=s3))


def run_samples(*locations: Location, s3: S3Options | None = None) -> list[metrics.Sample]:
    """Return the gauges of `run_metrics` as data."""
    runs = _for_each(locations, _total, s3)
    return metrics.samples({redact(uri): run for uri, run in runs.items()})


def _quality(location: Location, s3: S3Options | None) -> "Quality | str | None":
    """Return the quality of a folder's rows, or why they cannot be read; None for a record."""
    from rasterbatch.results import quality
    from rasterbatch.results.spill import Spill

    async def read(archive: Archive, uri: str) -> quality.Stored | None:
        root = uri.rstrip("/").removesuffix(f"/{RUNS}")
        return await quality.read(Folder(root, archive.store), spill)

    if names_record(normalise(location)):
        return None
    with Spill() as spill:
        try:
            [stored] = _for_each([location], read, s3).values()
            return stored and quality.measure(stored)
        except InputError as error:
            # The record of a run is most needed when its folder is damaged.
            return redact(str(error))


async def _total(archive: Archive, location: str) -> Total:
    records, sharded = await archive.latest(location)
    return add_up(records) if sharded else cast("Total", records[0])


def _for_each(
    locations: Sequence[Location],
    call: Callable[[Archive, str], Awaitable[T]],
    s3: S3Options | None,
) -> dict[str, T]:
    """Return the result of `call` for each distinct location, by its full URI."""
    uris = list(dict.fromkeys(map(normalise, locations)))

    async def visit() -> list[T]:
        async with Connections(AccessResolver(s3 or S3Options())) as connections:
            archive = Archive(Store(connections, Meter()))
            return await concurrently((call(archive, uri) for uri in uris), at_once=4)

    try:
        return dict(zip(uris, block_on(visit()), strict=True))
    except ObjectError as error:
        raise InputError(f"cannot read {error}") from error
