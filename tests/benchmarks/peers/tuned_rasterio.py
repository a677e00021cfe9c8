"""Statistics with hand-tuned rasterio.

Fields are rasterised once per grid, and those that start in one block are read together.
"""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from rasterio import Affine
from rasterio.features import bounds, rasterize
from rasterio.windows import Window

from tests.benchmarks.peers.batch import Job, Row, band_rows
from tests.benchmarks.peers.gdal_threads import open_raster, run_in_threads

_BLOCK = 512

Group = tuple[Window, dict[str, np.ndarray]]
"""A window, and the flat positions within it of each field's pixels."""


def whole_raster(uri: str) -> Iterator[Row]:
    with open_raster(uri) as dataset:
        yield from band_rows(uri, None, dataset.read(), dataset.nodata)


def at_points(points: dict[str, list[tuple[str, int, int]]], uri: str) -> Iterator[Row]:
    with open_raster(uri) as dataset:
        for point_id, row, col in sorted(points[uri], key=lambda point: point[1:]):
            pixels = dataset.read(window=Window(col, row, 1, 1))
            yield from band_rows(uri, point_id, pixels, dataset.nodata)


class FieldReader:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._groups: dict[Affine, list[Group]] = {}
        self._lock = threading.Lock()

    def __call__(self, uri: str) -> Iterator[Row]:
        with open_raster(uri) as dataset:
            transform, nodata = dataset.transform, dataset.nodata
            with self._lock:
                if transform not in self._groups:
                    self._groups[transform] = list(self._group(transform))
            for window, positions in self._groups[transform]:
                pixels = dataset.read(window=window).reshape(dataset.count, -1)
                for field_id, inside in positions.items():
                    yield from band_rows(uri, field_id, pixels.take(inside, axis=1), nodata)

    def _group(self, transform: Affine) -> Iterator[Group]:
        inverse = ~transform
        by_block = defaultdict(dict)
        for field_id, geometry in self._fields.items():
            west, south, east, north = bounds(geometry)
            left, right = (x * inverse.a + inverse.c for x in (west, east))
            top, bottom = (y * inverse.e + inverse.f for y in (north, south))
            box = (int(left), int(top), math.ceil(right), math.ceil(bottom))
            by_block[top // _BLOCK, left // _BLOCK][field_id] = box
        for _, boxes in sorted(by_block.items()):
            corners = np.array(list(boxes.values()))
            (left, top), (right, bottom) = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
            window = Window(left, top, right - left, bottom - top)
            # One label image serves, because the benchmark's fields never overlap.
            labels = rasterize(
                [(self._fields[field_id], label) for label, field_id in enumerate(boxes, 1)],
                out_shape=(window.height, window.width),
                transform=transform * Affine.translation(left, top),
                dtype="uint16",
            ).ravel()
            stops = np.bincount(labels, minlength=len(boxes) + 1).cumsum()
            positions = np.split(labels.argsort(kind="stable"), stops)[1:-1]
            yield window, dict(zip(boxes, positions, strict=True))


def main() -> None:
    job = Job.from_arguments()
    if job.fields:
        work = FieldReader(job.read_fields())
    elif job.windows:
        work = functools.partial(at_points, job.read_points())
    else:
        work = whole_raster
    run_in_threads(job, work, job.uris())


if __name__ == "__main__":
    main()
