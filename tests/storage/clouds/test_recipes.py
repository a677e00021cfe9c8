"""The manual's recipes run as they are written, with only their URLs changed."""

import csv
import re
import shlex
from pathlib import Path

import geopandas
import numpy as np
import pytest

from tests.support import rasters
from tests.support.stac_server import scripted_stac, stac_item

DOCS = Path(__file__).parents[3] / "docs"
BLOBS = "https://sentinel2l2a01.blob.core.windows.net/sentinel2-l2"


@pytest.fixture
def follow(tmp_path):
    """A function that runs the commands under a heading, and returns the exported rows by id."""
    columns = {"name": ["north", "south"], "crop": ["wheat", "beet"]}
    outlines = [rasters.square(2, 2, 8), rasters.square(2, 20, 8)]
    geopandas.GeoDataFrame(columns, geometry=outlines, crs=rasters.CRS).to_file(
        tmp_path / "fields.gpkg"
    )

    def run(page, heading, url):
        section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
        commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "")
        for line in re.sub(r"\w+://\S+", url, commands).splitlines():
            done = rasters.cli(*shlex.split(line)[1:], cwd=tmp_path)
            assert done.returncode == 0, done.stderr
        assert (tmp_path / "ndvi.png").read_bytes().startswith(b"\x89PNG")
        table = csv.DictReader((tmp_path / "ndvi.csv").read_text().splitlines())
        return {row["id"]: row for row in table}

    return run


def flat(*values, dtype="uint16"):
    return rasters.geotiff(np.stack([np.full((32, 32), value, dtype) for value in values]))


def item(name, day, assets, collection, cloud_cover=10):
    outline = geopandas.GeoSeries([rasters.square(0, 0, 32)], crs=rasters.CRS).to_crs(4326)[0]
    properties = {"eo:cloud_cover": cloud_cover, "s2:processing_baseline": "05.11"}
    return stac_item(name, outline, f"{day}T10:00:00Z", assets, properties, collection)


def season(assets, collection):
    """A scene on the last day of the recipes' range, and one that their filter drops."""
    absent = {name: f"{url}.absent.tif" for name, url in assets.items()}
    return [
        item("S2A_MSIL2A_20250930", "2025-09-30", assets, collection),
        item("S2A_MSIL2A_20250601", "2025-06-01", absent, collection, cloud_cover=90),
    ]


def means(row):
    return {name[-10:]: value and float(value) for name, value in row.items() if "_mean_" in name}


# Less Sentinel-2's offset of 1,000, these have an NDVI of 0.5.
RED, NIR, SCL = flat(2000), flat(4000), flat(4, dtype="uint8")


def test_the_earth_search_recipe_runs(follow, bucket, tmp_path):
    files = {"red": RED, "nir": NIR, "scl": SCL}
    assets = {name: bucket.put(f"{name}.tif", data) for name, data in files.items()}
    items = season(assets, "sentinel-2-c1-l2a")
    for each in items:
        for name in ("red", "nir"):
            each["assets"][name]["raster:bands"] = [{"scale": 0.0001, "offset": -0.1, "nodata": 0}]
    with scripted_stac(tmp_path) as server:
        table = follow("search.md", "Earth Search", server.api(items, page=1).url)

    assert means(table["north"]) == {"2025-09-30": pytest.approx(0.5)}
    assert table["south"]["crop"] == "beet"


def test_the_planetary_computer_recipe_runs(follow, clouds, tmp_path):
    assets = {name: f"{BLOBS}/{name}.tif" for name in ("B04", "B08", "SCL")}
    for url, data in zip(assets.values(), (RED, NIR, SCL), strict=True):
        clouds.put(url, data)
    with scripted_stac(tmp_path) as server:
        api = server.api(season(assets, "sentinel-2-l2a"), needs_collections=True, paging="body")
        table = follow("search.md", "Planetary Computer", api.url)

    assert means(table["north"]) == {"2025-09-30": pytest.approx(0.5)}
    assert any("/token/" in request["url"] for request in clouds.take_log())


def test_the_recipe_for_deliveries_reads_each_clip_for_its_own_field(follow, bucket):
    for clip, nir, clear in [
        ("north/20250601_101500_12_24a1", 3000, 1),
        ("north/20250601_104500_40_2478", 7000, 1),
        ("north/20250602_101500_12_24a1", 1000, 0),
        ("south/order/PSScene/20250601_101500_12_24a1", 9000, 1),
    ]:
        bucket.put(f"deliveries/{clip}_3B_AnalyticMS_SR_clip.tif", flat(500, 700, 1000, nir))
        bucket.put(f"deliveries/{clip}_3B_udm2_clip.tif", flat(clear, *[0] * 7, dtype="uint8"))

    table = follow("deliveries.md", "Per-field deliveries", bucket.uri("deliveries"))

    assert means(table["north"]) == {"2025-06-01": pytest.approx(0.625), "2025-06-02": ""}
    assert means(table["south"]) == {"2025-06-01": pytest.approx(0.8), "2025-06-02": ""}
