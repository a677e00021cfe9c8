"""What the peer scripts share: their arguments, their processes and their output."""

import argparse
import csv
import json
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Row = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    manifest: Path
    out: Path
    fields: Path | None
    windows: Path | None
    processes: int
    concurrency: int
    """Objects in progress in each process."""
    header_bytes: int
    mode: str | None

    @classmethod
    def from_arguments(cls) -> "Job":
        parser = argparse.ArgumentParser()
        parser.add_argument("--manifest", type=Path, required=True)
        parser.add_argument("--out", type=Path, required=True)
        parser.add_argument("--fields", type=Path)
        parser.add_argument("--windows", type=Path)
        parser.add_argument("--processes", type=int, default=2)
        parser.add_argument("--concurrency", type=int, default=32)
        parser.add_argument("--header-bytes", type=int, default=16384)
        parser.add_argument("--mode")
        return cls(**vars(parser.parse_args()))

    def uris(self) -> list[str]:
        return json.loads(self.manifest.read_text())

    def read_fields(self) -> dict[str, Any]:
        """Return GeoJSON geometries by id. They are already in the rasters' CRS."""
        import shapely

        table = pq.ParquetFile(self.fields).read()
        texts = shapely.to_geojson(shapely.from_wkb(table["geometry"].to_pylist()))
        return dict(zip(table["id"].to_pylist(), map(json.loads, texts), strict=True))

    def read_points(self) -> dict[str, list[tuple[str, int, int]]]:
        """Return each object's one-pixel windows as id, row and column."""
        points = defaultdict(list)
        with self.windows.open(newline="") as file:
            for line in csv.DictReader(file):
                points[line["uri"]].append((line["id"], int(line["row_off"]), int(line["col_off"])))
        return points


def run_in_processes(job: Job, work: Callable[[list[str]], Iterable[Row]], uris: list[str]) -> None:
    """Give each process a share of `uris`, and write its rows where rasterbatch writes its own."""
    (job.out / "results").mkdir(parents=True)
    # Forking shares the imports and the fields, which spawned processes would load again.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(job.processes, context, _inherit, (work,)) as pool:
        parts = [
            pool.submit(_write_part, uris[n :: job.processes], job.out / f"results/{n}.parquet")
            for n in range(job.processes)
        ]
        for part in parts:
            part.result()


def _inherit(work: Callable[[list[str]], Iterable[Row]]) -> None:
    # A fork passes the initializer's arguments without pickling them, so closures work.
    global _work
    _work = work


def _write_part(uris: list[str], path: Path) -> None:
    if rows := list(_work(uris)):
        pq.write_table(pa.Table.from_pylist(rows), path)


def statistics(values: np.ndarray) -> Row:
    """Summarise a flat array of valid values, in fewer passes than `mean` and `std` would take."""
    count = values.size
    if count == 0:
        return {"count": 0, "mean": None, "min": None, "max": None, "std": None}
    floats = values.astype(np.float64)
    mean = float(floats.sum()) / count
    variance = float(np.einsum("i,i", floats, floats)) / count - mean * mean
    return {
        "count": count,
        "mean": mean,
        "min": float(values.min()),
        "max": float(values.max()),
        "std": math.sqrt(max(variance, 0.0)),
    }


def band_rows(uri: str, window_id: str | None, pixels: np.ndarray, nodata: float) -> Iterator[Row]:
    """Yield a row for each band; `pixels` has the bands first."""
    nodata = pixels.dtype.type(nodata)  # Comparing with a float would convert every pixel.
    for number, band in enumerate(pixels, 1):
        yield {"uri": uri, "id": window_id, "band": f"b{number}"} | statistics(band[band != nodata])
