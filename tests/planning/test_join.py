"""The planner's join of fields and footprints, which workers and resume reuse."""

import geopandas
import numpy as np
import pytest
import shapely
from rasterio.transform import from_origin
from rasterio.warp import transform_bounds

import rasterbatch
from rasterbatch_workers.geometry import projection
from tests.support.rasters import CRS, NORTH, PIXEL, WEST, fields, geotiff, noise, rows, square

SIDE = 600
COLUMNS = (0, SIDE, 20 * SIDE)


@pytest.fixture
def tiles(tmp_path):
    """Two neighbouring rasters and a distant one."""
    folder = tmp_path / "in"
    folder.mkdir()
    for seed, col in enumerate(COLUMNS):
        transform = from_origin(WEST + col * PIXEL, NORTH, PIXEL, PIXEL)
        pixels = noise(seed, (1, SIDE, SIDE), "uint8")
        (folder / f"{col}.tif").write_bytes(geotiff(pixels, transform=transform))
    return folder


def manifest_of(tiles, share):
    """A manifest whose footprints hold the western `share` of each raster; None for unknown."""

    def footprint(col):
        west, south, east, north = square(col, 0, SIDE).bounds
        box = west, south, west + (east - west) * share, north
        return shapely.box(*transform_bounds(CRS, 4326, *box))

    uris = [str(tiles / f"{col}.tif") for col in COLUMNS]
    footprints = [share and footprint(col) for col in COLUMNS]
    return geopandas.GeoDataFrame({"uri": uris}, geometry=footprints, crs=4326)


def scattered(seed, count):
    """Fields all over the tiles and across their edges, with one in each tile's corner."""
    chance = np.random.default_rng(seed)
    cols = chance.choice(COLUMNS, count) + chance.integers(-20, SIDE + 20, count)
    corners = {f"corner{col}": square(col + 1, 1, 2) for col in COLUMNS}
    return corners | {
        f"{seed}-{n}": square(col, chance.integers(-20, SIDE + 20), 15)
        for n, col in enumerate(cols)
    }


def values(out):
    return sorted((row["uri"], row["id"], row["count"], row["mean"]) for row in rows(out))


@pytest.mark.parametrize("share", [1, 0.99, 0.3, None])
def test_footprints_change_no_row_of_a_run_or_of_its_resumption(tiles, tmp_path, share):
    first = scattered(1, 150)
    second = first | scattered(2, 5) | {"1-0": square(SIDE - 5, 300, 10)}

    for number, named in enumerate([first, second]):
        rasterbatch.run(manifest=manifest_of(tiles, share), out=tmp_path / "out", **fields(**named))
        rasterbatch.run(tiles, out=tmp_path / f"listed{number}", **fields(**named))

        assert values(tmp_path / "out") == values(tmp_path / f"listed{number}")


def test_neither_workers_nor_resume_search_the_fields_again(tiles, tmp_path, monkeypatch):
    job = {"manifest": manifest_of(tiles, 1), "out": tmp_path / "out", "processes": 0}
    first = scattered(1, 50)
    monkeypatch.setattr(projection.BoxIndex, "__init__", lambda *_, **__: pytest.fail("searched"))

    before = rasterbatch.run(**job, **fields(**first))
    after = rasterbatch.run(**job, **fields(**first, new=square(20 * SIDE + 50, 50, 4)))

    assert (before["objects"]["ok"], after["objects"]["ok"], after["rows"]) == (3, 1, 1)
