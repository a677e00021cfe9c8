"""Chips are georeferenced, masked, safely named, and input for a next run."""

import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.oracle import folder, inside, run, summary, summary_of
from tests.support.rasters import CRS, fields, geotiff, noise, square

PIXELS = noise(shape=(4, 32, 32), dtype="uint8")
ROUND = square(8, 6, 13).centroid.buffer(58)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", None), ("uint8", 7), ("int64", None), ("float32", None)]
)
def test_a_chip_holds_its_fields_pixels_in_their_place(tmp_path, dtype, nodata):
    data = geotiff(PIXELS.astype(dtype), nodata=nodata, photometric="minisblack")

    (row,) = run(folder(tmp_path, a=data), tmp_path / "out", task="chips", **fields(a=ROUND))

    with MemoryFile(data) as file, file.open() as source, rasterio.open(row["chip"]) as chip:
        expected = source.read(window=source.window(*chip.bounds), masked=True)
        expected[:, ~inside(ROUND, chip.shape, chip.transform)] = np.ma.masked
        assert (chip.crs, chip.dtypes[0], chip.res) == (CRS, dtype, source.res)
        assert shapely.box(*chip.bounds).contains(ROUND)
        assert chip.read(masked=True).tolist() == expected.tolist()
    assert row["count"] == (~expected.mask.any(axis=0)).sum()


def test_any_id_gives_a_safe_name_of_its_own(tmp_path):
    ids = ["../../up", "a/b", "a_b", "A_B", "", ".", "con", "champ é #?%", "x" * 400, "x" * 401]
    options = fields(**dict.fromkeys(ids, ROUND))

    found = run(folder(tmp_path, a=geotiff(PIXELS)), tmp_path / "out", task="chips", **options)

    chips = [Path(row["chip"]) for row in found]
    assert sorted(row["id"] for row in found) == sorted(ids)
    assert sorted(chips) == sorted((tmp_path / "out/chips").iterdir())
    assert len({chip.name.lower() for chip in chips}) == len(ids)
    assert all(re.fullmatch(r"\w[\w-]{,120}\.tif", chip.name, re.ASCII) for chip in chips)


def test_grid_chips_keep_their_size_past_the_edge(tmp_path):
    source = folder(tmp_path, a=geotiff(PIXELS[:1]))

    found = run(source, tmp_path / "out", task="chips", grid=20)

    with rasterio.open(found[-1]["chip"]) as corner:
        assert corner.shape == (20, 20)
        assert (
            corner.read(masked=True).compressed().tolist() == PIXELS[0, 20:, 20:].ravel().tolist()
        )


@pytest.mark.parametrize(
    "job",
    [
        {"bands": [2], "scale": 0.5, "offset": 3, "where": "b1 > 52.5"},
        {"expr": "x=b2/2+3", "where": "b1 > 99"},
    ],
    ids=["bands", "formula"],
)
def test_a_next_run_reads_chips_on_s3_through_their_manifest(bucket, tmp_path, job):
    bucket.put("in/a.tif", geotiff(PIXELS[:3]))
    options = fields(a=square(1, 1, 9), b=square(12, 12, 9)) | {"processes": 0}
    rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"), task="chips", **options, **job)
    bucket.clear_log()

    found = run(None, tmp_path, manifest=bucket.uri("out/_manifests/outputs.parquet"))

    values = np.ma.masked_where(PIXELS[0] <= 99, PIXELS[1] / 2 + 3)
    assert {row["id"]: summary_of(row) for row in found} == {
        "a": summary(values[1:10, 1:10]),
        "b": summary(values[12:21, 12:21]),
    }
    assert bucket.counts()["list"] == 0


def test_fields_and_chips_build_no_boto3_session(tmp_path, monkeypatch):
    source = folder(tmp_path, a=geotiff(PIXELS))
    sessions = []
    monkeypatch.setattr("rasterio.session.AWSSession.__init__", lambda *a, **k: sessions.append(k))

    found = run(source, tmp_path / "out", task="chips", **fields(a=ROUND))

    assert (len(found), sessions) == (1, [])


def test_a_chip_is_masked_where_nodata_is_the_least_int64(tmp_path):
    source = folder(tmp_path, a=geotiff(PIXELS[:1].astype("int64")))

    (row,) = run(source, tmp_path / "out", task="chips", nodata=-(2.0**63), **fields(a=ROUND))

    with rasterio.open(row["chip"]) as chip:
        assert np.array_equal(chip.read_masks(1) > 0, inside(ROUND, chip.shape, chip.transform))
