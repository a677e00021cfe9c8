"""Band descriptions serve in formulas and reach the rows; chips keep a raster's metadata."""

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint

import rasterbatch
from rasterbatch_workers.core.errors import RunFailed
from tests.pixels.test_resolution import CLASSES, ORIGIN, table, write


def stack(path, *names):
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", 4, 4, 2, "EPSG:32633", ORIGIN, "uint16") as file:
        file.write(np.ones((2, 4, 4), "uint16") * np.array([1, 3], "uint16")[:, None, None])
        file.descriptions = names
    return path


@pytest.mark.parametrize("indexed", [False, True])
def test_an_index_finds_its_bands_in_each_file(indexed, tmp_path):
    for name, names in {"a": ("Red", "NIR"), "b": ("NIR", "Red"), "c": ("NIR", "Red")}.items():
        stack(tmp_path / f"in/{name}.tif", *names)
    job = {"source": tmp_path / "in"}
    if indexed:
        job["manifest"] = str(tmp_path / "m.parquet")
        rasterbatch.build_manifest(job["source"], out=job["manifest"], level="index")
    rows = table(tmp_path / "out", expr="ndvi", **job)
    assert {row["uri"][-5]: row["mean"] for row in rows} == {"a": 0.5, "b": -0.5, "c": -0.5}


def test_an_unknown_name_is_answered_with_the_descriptions(tmp_path):
    with pytest.raises(RunFailed, match="its bands are red, blue"):
        table(tmp_path / "out", stack(tmp_path / "a.tif", "red", "blue"), expr="ndvi")


def test_a_folder_gains_band_name_only_with_a_described_raster(tmp_path):
    write(tmp_path / "in/a.tif", CLASSES)
    assert "band_name" not in table(tmp_path / "out", tmp_path / "in")[0]
    stack(tmp_path / "in/b.tif", "red", "nir")
    found = {(row["band"], row["band_name"]) for row in table(tmp_path / "out", tmp_path / "in")}
    assert found == {("b1", None), ("b1", "red"), ("b2", "nir")}


def test_chips_keep_descriptions_palettes_and_control_points(tmp_path, caplog):
    points = [GroundControlPoint(r, c, 15 + c / 99, 45 - r / 99) for r in (0, 64) for c in (0, 64)]
    path = write(tmp_path / "a.tif", CLASSES, transform=None, crs="EPSG:4326", gcps=points)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {9: (10, 200, 30, 255)})
        file.descriptions = ["Forêt & co"]
    for row in table(tmp_path / "out", path, task="chips", grid=32):
        with rasterio.open(row["chip"]) as chip:
            assert (chip.descriptions, chip.colormap(1)[9]) == (("Forêt & co",), (10, 200, 30, 255))
            (first, *_), crs = chip.gcps
            assert (first.col, first.row, first.x) == (-row["col_off"], -row["row_off"], 15)
            assert crs.to_epsg() == 4326
    assert not [record for record in caplog.records if record.name.startswith("rasterio")]
