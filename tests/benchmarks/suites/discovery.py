"""Finding and planning large archives."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely

from tests.benchmarks import agreement
from tests.benchmarks.archive import day
from tests.benchmarks.contenders import RASTERBATCH, program
from tests.benchmarks.contest import OUT, Contender, Contest, Setup
from tests.benchmarks.measurement import Figures, traffic_figures
from tests.benchmarks.synthetic import write_geoparquet
from tests.support.bucket import Bucket, scripted_s3

_PAGE_MS = 100
_TILE_DEGREES = 0.2
_TILES_PER_ROW = 100
_DATES_PER_TILE = 10


def listing(setup: Setup) -> Iterator[Contest]:
    """Workloads tree and flat: a manifest of 100,000 keys, beside an s3fs glob."""
    for name in setup.wanted(["tree", "flat"]):
        separator = "/" if name == "tree" else "_"
        keys = [
            "scenes/" + separator.join([f"T{tile:03}", str(day(days)), f"B{band:02}.tif"])
            for tile in range(setup.scaled(100))
            for days in range(100)
            for band in range(10)
        ]
        with scripted_s3() as server, server.bucket() as bucket:
            bucket.put_many(keys)
            bucket.configure(latency_s=_PAGE_MS / 1000)
            source, out = bucket.uri("scenes/"), f"{OUT}.parquet"
            build = [*RASTERBATCH, "manifest", "build", source, "--out", out]
            yield Contest(
                title=f"{name}: {len(keys):,} keys in pages of 1,000, {_PAGE_MS} ms",
                contenders=[
                    Contender("s3fs", [*program("peers.s3fs_glob"), source, out], is_peer=True),
                    Contender("rasterbatch", build),
                ],
                endpoint=bucket.endpoint,
                watch=functools.partial(_watch, bucket),
                check=functools.partial(agreement.same_uris, uris=[bucket.uri(k) for k in keys]),
            )


def planning(setup: Setup) -> Iterator[Contest]:
    """Workloads million, ten-million and footprints: planning from a manifest alone."""
    made = setup.archive.made
    sizes = {"million": 1_000_000, "ten-million": 10_000_000}
    for name in setup.wanted(sizes):
        count = setup.scaled(sizes[name])
        manifest = made(f"keys-{count}.parquet", functools.partial(_write_keys, count=count))
        yield _plan(f"{name}: {count:,} keys", "--manifest", str(manifest))
    for name in setup.wanted(["footprints"]):
        tiles = setup.scaled(10_000)
        manifest = made(
            f"footprints-{tiles}.parquet", functools.partial(_write_scenes, tiles=tiles)
        )
        fields = made(f"scattered-{tiles}.parquet", functools.partial(_write_fields, tiles=tiles))
        title = f"{name}: {tiles * _DATES_PER_TILE:,} footprints by {tiles * 100:,} fields"
        yield _plan(title, "--manifest", str(manifest), "--fields", str(fields))


def _plan(title: str, *flags: str) -> Contest:
    command = [*RASTERBATCH, "plan", *flags, "--sample", "0", "--json"]
    return Contest(title=title, contenders=[Contender("rasterbatch", command)])


@contextmanager
def _watch(bucket: Bucket) -> Iterator[Figures]:
    bucket.clear_log()
    figures: Figures = {}
    yield figures
    log = bucket.log()
    figures |= traffic_figures(Counter(r.kind for r in log), sum(r.bytes_sent for r in log))


def _uris(numbers: np.ndarray, per_tile: int) -> pa.Array:
    """Return URIs of the form tile/date/band, with ten bands to a date."""
    tiles, within = np.divmod(numbers, per_tile)
    dates = pa.array([str(day(days)) for days in range(per_tile // 10 + 1)])
    bands = pa.array([f"B{band:02}.tif" for band in range(10)])
    tile_names = pc.utf8_lpad(pa.array(tiles).cast(pa.string()), 5, "0")
    parts = (tile_names, dates.take(within // 10), bands.take(within % 10))
    return pc.binary_join_element_wise("s3://archive/sentinel-2-l2a", *parts, "/")


def _write_keys(path: Path, count: int) -> None:
    pq.write_table(pa.table({"uri": _uris(np.arange(count), per_tile=1000)}), path)


def _tile_corners(tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, cols = np.divmod(tiles, _TILES_PER_ROW)
    return cols * _TILE_DEGREES, 35 + rows * _TILE_DEGREES


def _write_scenes(path: Path, tiles: int) -> None:
    numbers = np.arange(tiles * _DATES_PER_TILE)
    west, south = _tile_corners(numbers // _DATES_PER_TILE)
    side = _TILE_DEGREES * 1.05  # Neighbouring scenes overlap.
    footprints = shapely.box(west, south, west + side, south + side)
    uris = _uris(numbers * 10, per_tile=_DATES_PER_TILE * 10)
    write_geoparquet(path, {"uri": uris}, footprints, "OGC:CRS84")


def _write_fields(path: Path, tiles: int) -> None:
    rng = np.random.default_rng(4)
    count = tiles * 100
    corners = _tile_corners(rng.integers(tiles, size=count))
    west, south = corners + rng.uniform(0, _TILE_DEGREES, (2, count))
    fields = shapely.box(west, south, west + 0.004, south + 0.003)
    write_geoparquet(path, {"id": np.arange(count)}, fields, "OGC:CRS84")
