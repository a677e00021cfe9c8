"""`open_results`, `export` and `plot`.

Only reading the folder and uploading a file use the event loop. The work in between is done on the
caller's thread, where an interrupt stops it at once.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import psutil
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch import parsing
from rasterbatch.blocking import block_on, sigterm_as_exit
from rasterbatch.execution.resources import default_memory_bytes
from rasterbatch.inputs.locations import normalise
from rasterbatch.job import s3_options
from rasterbatch.option_limits import check_sizes
from rasterbatch.options import Options
from rasterbatch.output.folder import Folder
from rasterbatch.output.snapshot import Snapshot
from rasterbatch.output.window_files import Outlines
from rasterbatch.results.destination import Destination
from rasterbatch.results.extras import require
from rasterbatch.results.files import FORMATS, TableFile
from rasterbatch.results.geopackage import refuse_other_layers
from rasterbatch.results.opened import Results
from rasterbatch.results.rows import Rows
from rasterbatch.results.spill import Spill
from rasterbatch_workers.core.errors import InputError, ObjectError, OutputError
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.storage.s3.access import AccessResolver
from rasterbatch_workers.storage.store import Connections, Store

_MIB = 2**20
_IMAGES = (".png", ".svg", ".pdf")
# Reading one file of results takes this much, and so does the library that writes a format.
_RESERVED_BYTES = 96 * _MIB
# Sorting and converting copy a table several times, and the allocator keeps some freed memory.
_TABLES_IN_MEMORY = 12
_LEAST_TABLE_BYTES = 4 * _MIB
_MOST_TABLE_BYTES = 64 * _MIB


class Exported(TypedDict):
    """What `export` wrote. For NetCDF, the rows are fields and the columns are variables."""

    uri: str
    format: str
    rows: int
    columns: int
    size_bytes: int


class Plotted(TypedDict):
    """What `plot` wrote, and how many fields it shows."""

    uri: str
    fields: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Request:
    """What is asked of the output folder `options.source`."""

    options: Options
    min_valid: float | str | None

    def __post_init__(self) -> None:
        check_sizes(self.options)
        if not self.options.source:
            raise InputError("give the output folder of a run")
        if self._share > 1:
            raise InputError(f"--min-valid must be a share from 0 to 1, not {self.min_valid!r}")

    @property
    def folder(self) -> str:
        return normalise(self.options.source or "")

    @property
    def memory_bytes(self) -> int | None:
        stated = self.options.memory
        return None if stated is None else parsing.size_bytes("memory", stated)

    @property
    def _share(self) -> float:
        return 0 if self.min_valid is None else parsing.number("min-valid", self.min_valid)

    def destination(self, endings: Sequence[str]) -> Destination:
        if not self.options.out:
            raise InputError(f"give --out, a file that ends in one of {', '.join(endings)}")
        destination = Destination(normalise(self.options.out))
        destination.check(endings, self.folder)
        return destination

    @property
    def stats(self) -> tuple[str, ...]:
        return parsing.items(self.options.stats)

    def rows(self, snapshot: Snapshot, stored: Iterable[pa.Table], stats: Sequence[str]) -> Rows:
        return Rows(snapshot.job, snapshot.schema, stored, min_valid=self._share, stats=stats)

    @contextlib.asynccontextmanager
    async def store(self) -> AsyncIterator[Store]:
        async with Connections(AccessResolver(s3_options(self.options))) as connections:
            yield Store(connections, Meter())


def open_results(request: Request) -> Results:
    """Read every row of the folder into memory."""
    tables: list[pa.Table] = []
    snapshot, _ = block_on(_read(request, tables.append))
    return Results(request.rows(snapshot, tables, request.stats))


def export(request: Request, *, wide: bool) -> Exported:
    """Write the rows in the format that the ending of `out` names, within `memory`."""
    destination = request.destination(list(FORMATS))
    name = FORMATS[destination.ending]
    if name == "NetCDF":
        require("netCDF4", extra="xarray", purpose="writing NetCDF")
    if name == "GeoPackage" and not destination.remote:
        refuse_other_layers(Path(destination.uri))
    table_bytes = _table_bytes(request.memory_bytes)
    with sigterm_as_exit(), Spill() as stored:
        reading = _read(request, stored.append, destination, outlines=name == "GeoPackage")
        snapshot, outlines = block_on(reading)
        if outlines:
            table_bytes = _table_bytes(request.memory_bytes)
        file = TableFile(format=name, wide=wide, table_bytes=table_bytes, outlines=outlines)
        with _writing(request, destination) as path:
            rows, columns = file.write(path, request.rows(snapshot, stored, request.stats), stored)
            size_bytes = path.stat().st_size
    uri = redact(destination.uri)
    return Exported(uri=uri, format=name, rows=rows, columns=columns, size_bytes=size_bytes)


def plot(request: Request, ids: object) -> Plotted:
    """Draw the series of the fields with these ids, or of all fields."""
    destination = request.destination(_IMAGES)
    require("matplotlib", extra="plot", purpose="plot")
    from rasterbatch.results.plots import draw
    from rasterbatch.results.series import select

    with sigterm_as_exit(), Spill() as stored:
        snapshot, _ = block_on(_read(request, stored.append, destination))
        # All columns are kept, since a plot also needs the spread and the valid fraction.
        selection = select(request.rows(snapshot, stored, ()), ids, request.stats)
        with _writing(request, destination) as path:
            draw(path, selection)
            size_bytes = path.stat().st_size
    return Plotted(uri=redact(destination.uri), fields=len(selection.ids), size_bytes=size_bytes)


def _used_bytes() -> int:
    pa.default_memory_pool().release_unused()
    return int(psutil.Process().memory_info().rss)


def _check_room_to_upload(memory_bytes: int | None, size_bytes: int) -> None:
    least_bytes = _used_bytes() + _RESERVED_BYTES + size_bytes
    if least_bytes > (memory_bytes or default_memory_bytes()):
        raise InputError(
            "a file is sent to a store from memory, and this one does not fit; give --memory "
            f"{least_bytes // _MIB + 1}MiB or more, or export to a local file and copy that"
        )


def _table_bytes(memory_bytes: int | None) -> int:
    """Return how large a table may be, or raise InputError if the stated memory is too small."""
    fixed_bytes = _used_bytes() + _RESERVED_BYTES
    least_bytes = fixed_bytes + _TABLES_IN_MEMORY * _LEAST_TABLE_BYTES
    if memory_bytes is not None and memory_bytes < least_bytes:
        raise InputError(
            f"--memory is too small for this export; give at least {least_bytes // _MIB + 1}MiB"
        )
    share_bytes = ((memory_bytes or default_memory_bytes()) - fixed_bytes) // _TABLES_IN_MEMORY
    return int(min(_MOST_TABLE_BYTES, max(_LEAST_TABLE_BYTES, share_bytes)))


async def _read(
    request: Request,
    keep: Callable[[pa.Table], None],
    destination: Destination | None = None,
    *,
    outlines: bool = False,
) -> tuple[Snapshot, Outlines | None]:
    """Give each table of the folder to `keep`, having checked that `destination` is no input."""
    try:
        async with request.store() as store:
            snapshot = await Snapshot.of(Folder(request.folder, store))
            if destination:
                destination.refuse_inputs(await snapshot.inputs())
            found = await _outlines(snapshot, request.folder) if outlines else None
            async for table in snapshot.tables():
                if destination and "uri" in table.column_names:
                    uris = table["uri"].unique()
                    alike = pc.ends_with(uris, destination.ending, ignore_case=True)
                    destination.refuse_inputs(uris.filter(alike).to_pylist())
                keep(table)
    except ObjectError as error:
        raise InputError(f"cannot read {error}") from error
    return snapshot, found


async def _outlines(snapshot: Snapshot, folder: str) -> Outlines:
    if found := await snapshot.outlines():
        return found
    if snapshot.job.get("windows", "").startswith("fields"):
        raise InputError(
            f"{redact(folder)} does not hold the outlines of its fields yet; run its job again, "
            "which stores them without repeating finished work, or export to .csv or .parquet"
        )
    raise InputError(
        f"a GeoPackage needs outlines, and the job of {redact(folder)} had no --fields; "
        "export to .csv, .parquet or .nc"
    )


@contextlib.contextmanager
def _writing(request: Request, destination: Destination) -> Iterator[Path]:
    """Yield a local path, whose file replaces the destination if the block succeeds."""

    async def upload(data: bytes) -> None:
        async with request.store() as store:
            await store.write(destination.uri, data)

    with destination.draft() as path:
        yield path
        if destination.remote:
            _check_room_to_upload(request.memory_bytes, path.stat().st_size)
            try:
                block_on(upload(path.read_bytes()))
            except ObjectError as error:
                raise OutputError(f"cannot write {error}") from error
