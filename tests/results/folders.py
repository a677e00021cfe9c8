"""Output folders with given rows, for the tests of what reads them."""

from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyproj

from rasterbatch.output.folder import Folder, encode
from rasterbatch.output.head import Head, write_head
from rasterbatch.output.parts import RESULTS_STEM, Part
from rasterbatch.output.window_files import outlines_name
from rasterbatch.planning.window_log import WindowLog
from rasterbatch_workers.tasks.schemas import unify
from tests.inputs.loading import with_store
from tests.support.rasters import CRS

STATS = ["count", "mean", "std", "valid_fraction"]


def day(number):
    return date(2025, 4, 1) + timedelta(number)


def _write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def folder_of(root, tables, **job):
    """Write a folder with one file of results for each table, and return its path."""
    root, job = Path(root), {"task": "stats", "stats": STATS, "windows": "fields"} | job
    tables = [pa.table(table) for table in tables]
    parts = [Part.named(RESULTS_STEM, (0, 1), n, n) for n in range(1, len(tables) + 1)]
    for part, table in zip(parts, tables, strict=True):
        _write(root / part.name, encode([table], table.schema))
    head = Head(
        job=job,
        kept_columns=tuple(job.pop("keep", ())),
        schema=unify(pa.schema([]), *(table.schema for table in tables)),
        parts=tuple(parts),
        finalized={(0, 1): len(parts)},
        etag=None,
    )
    with_store(lambda store: write_head(Folder(str(root), store), head))
    return root


def store_outlines(root, ids, shapes):
    table = pa.table({"id": ids, "geometry": [shape.wkb for shape in shapes]})
    header = {"crs": pyproj.CRS(CRS).to_wkt()}
    _write(Path(root) / outlines_name(WindowLog()), encode([table], table.schema, header))
