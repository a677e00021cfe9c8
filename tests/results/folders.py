"""Output folders with given rows, for the tests of what reads them."""

import json
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyproj

from rasterbatch.output import folder as names
from rasterbatch.output.folder import Part, encode_table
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
    document = {"format_version": names.FORMAT_VERSION, "job": job}
    _write(root / names.JOB, json.dumps(document).encode())
    for number, table in enumerate(tables):
        _write(root / Part(1, (0, 1), "ab", number).results, encode_table(pa.table(table), {}))
    return root


def store_outlines(root, ids, shapes):
    table = pa.table({"id": ids, "geometry": [shape.wkb for shape in shapes]})
    header = {"crs": pyproj.CRS(CRS).to_wkt()}
    _write(Path(root) / "_state/outlines.parquet", encode_table(table, header))
