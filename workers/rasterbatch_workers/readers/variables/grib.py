"""The variables of a GRIB file. The file is cut into its messages, and GDAL decodes each."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from rasterbatch_workers.core.raster import RasterMetadata
from rasterbatch_workers.readers import staging
from rasterbatch_workers.readers.gdal_raster import DatasetWithoutCrs, describe
from rasterbatch_workers.readers.variables.arrays import (
    Array,
    Axes,
    Box,
    Unsuitable,
    Variable,
    Variables,
    spelled,
)
from rasterbatch_workers.readers.variables.stored import StoredFile
from rasterbatch_workers.storage.backend import Body, Span
from rasterbatch_workers.storage.unit_io import UnitIO

SIGNATURE = re.compile(rb"(?s)GRIB...[\x01\x02]")
_INDICATOR_BYTES = 16
_SCAN_BYTES = 2**23


class _Field(NamedTuple):
    """One band of one message."""

    message: Span
    band: int
    element: str
    level: str
    time: str
    info: RasterMetadata


def read_variables(file: StoredFile, unit_io: UnitIO) -> Variables:
    """Return the variables. GRIB has no table of contents, so this reads the whole file."""
    fields = [
        field for span, data in _messages(file, unit_io) for field in _fields(file, span, data)
    ]
    levels = Counter(element for element, _ in {(each.element, each.level) for each in fields})
    series: defaultdict[str, defaultdict[str, list[_Field]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for field in fields:
        name = field.element if levels[field.element] == 1 else f"{field.element}_{field.level}"
        series[re.sub(r"\W+", "_", name).strip("_")][field.time].append(field)
    return {name: _variable(file, name, steps) for name, steps in series.items()}


def _messages(file: StoredFile, unit_io: UnitIO) -> Iterator[tuple[Span, bytes]]:
    start, buffer = 0, memoryview(file.head)
    while True:
        match = SIGNATURE.search(buffer)
        skipped = match.start() if match else max(0, len(buffer) - _INDICATOR_BYTES)
        start, buffer = start + skipped, buffer[skipped:]
        length = len(buffer) + 1
        if match and len(buffer) >= _INDICATOR_BYTES:
            length = int.from_bytes(buffer[4:7] if buffer[7] == 1 else buffer[8:16])
        if length <= len(buffer):
            if bytes(buffer[:length][-4:]) != b"7777":
                raise file.corrupt(f"the GRIB message at byte {start:,} has no end mark")
            yield Span(start, start + length), bytes(buffer[:length])
            start, buffer = start + length, buffer[length:]
        elif match and start + length > file.size:
            raise file.corrupt(f"the GRIB message at byte {start:,} is cut short")
        elif (end := start + len(buffer)) < file.size:
            more = Span(end, min(file.size, max(start + length, end + _SCAN_BYTES)))
            buffer = memoryview(bytes(buffer) + file.read([more], unit_io)[0])
        else:
            return


@contextlib.contextmanager
def _opened(message: bytes, reader: Any) -> Iterator[Any]:
    with contextlib.ExitStack() as cleanup:
        files = {"message.grb": Body(message, len(message), None)}
        path = staging.stage("message.grb", files, cleanup, linked=False)
        yield cleanup.enter_context(contextlib.closing(reader(path, driver="GRIB")))


def _fields(file: StoredFile, span: Span, message: bytes) -> list[_Field]:
    with _opened(message, DatasetReader) as dataset:
        info = describe(file.uri, dataset, None)
        return [
            _Field(
                span,
                band,
                tags["GRIB_ELEMENT"],
                tags.get("GRIB_SHORT_NAME", ""),
                spelled(np.datetime64(int(tags["GRIB_VALID_TIME"].split()[0]), "s")),
                info,
            )
            for band, tags in enumerate(map(dataset.tags, dataset.indexes), 1)
        ]


def _variable(
    file: StoredFile, name: str, steps: Mapping[str, list[_Field]]
) -> Variable | Unsuitable:
    """Return a variable whose bands are the fields that share a time, such as ensemble members."""
    table: list[list[_Field]] = list(steps.values())
    info, bands = table[0][0].info, len(table[0])
    if any(len(row) != bands or any(f.info.grid != info.grid for f in row) for row in table):
        return Unsuitable("its steps differ in grid or in number of messages; split the file")
    shape = info.grid.height, info.grid.width
    array = Array(
        name=name,
        dimensions=("time", "band", "y", "x"),
        shape=(len(table), bands, *shape),
        dtype=np.dtype(info.dtype),
        attributes={},
        chunks=(1, 1, *shape),
        load=partial(_load, file, table),
    )
    info = info._replace(
        block_shape=shape, nodata=(np.nan,) * bands, scales=(1.0,) * bands, offsets=(0.0,) * bands
    )
    return Variable(array, Axes(2, 3, 0), info, {time: n for n, time in enumerate(steps)})


def _load(
    file: StoredFile, table: list[list[_Field]], boxes: Sequence[Box], unit_io: UnitIO
) -> list[NDArray[Any]]:
    fields = [table[box[0].start][box[1].start] for box in boxes]
    found = []
    for field, data in zip(fields, file.read([f.message for f in fields], unit_io), strict=True):
        with _opened(data, DatasetWithoutCrs) as dataset:
            values = dataset.read(field.band)
        # Each message has a nodata value of its own, or none.
        if (nodata := field.info.nodata[field.band - 1]) is not None:
            values[values == nodata] = np.nan
        found.append(values[None, None])
    return found
