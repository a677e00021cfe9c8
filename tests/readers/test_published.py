"""Numbers and rasters that other people published."""

import functools
import hashlib
import json

import numpy as np
import pyarrow as pa
import pyogrio.raw
import pytest
from affine import Affine
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.oracle import run, summary, summary_of, valid_values
from tests.support.rasters import CRS, rows

RULES = {"pixel_centre": "centre", "all_touched": "all-touched", "coverage_fraction": "coverage"}
STATISTICS = (
    "mean,min,max,std,sum,variance,median,p90,majority,minority,variety,histogram,nodata,nan"
)
COLUMNS = {"percentile_90": "p90", "stdev": "std"}
DIFFERENCES = {
    # The second polygon lies off this raster, so it has no row.
    "rasterstats/internal-mask": [{"count": 75}],
    # Without valid pixels every statistic is null, the sum too.
    "exactextract/nodata": [{"sum": None, "mean": None}, {"sum": 43.5, "mean": 58}],
}


def inline_raster(described, folder):
    pixels = np.array(described["values"], float).astype(described["dtype"])
    height, width = pixels.shape
    profile = {"driver": "GTiff", "count": 1, "height": height, "width": width, "crs": CRS}
    profile |= {"transform": Affine(*described["transform"]), "nodata": described.get("nodata")}
    with MemoryFile() as file:
        with file.open(dtype=pixels.dtype, **profile) as raster:
            raster.write(pixels, 1)
            raster.scales = [described.get("scale", 1)]
            raster.offsets = [described.get("offset", 0)]
        folder.mkdir()
        (folder / "inline.tif").write_bytes(file.read())
    return folder / "inline.tif"


@functools.cache
def shapes_in(path):
    """Read a shapefile once, since identifying its CRS takes longer than a run."""
    return pa.table({"geometry": pyogrio.raw.read(path)[2]})


def agrees(row, name, wanted, tolerance):
    if name == "coverage":
        return [entry["count"] for entry in row["histogram"]] == wanted
    if name == "values":
        return [entry["value"] for entry in row["histogram"]] == sorted(wanted)
    found = row[COLUMNS.get(name, name)]
    match wanted:
        case {"one_of": allowed}:
            return found in allowed
        case {"greater_than": least}:
            return found > least
        case dict():
            counts = {f"{entry['value']:g}": entry["count"] for entry in found}
            return wanted.items() <= counts.items()
    return found == pytest.approx(wanted, abs=tolerance)


def test_published_zonal_statistics_reproduce(shared_data, tmp_path):
    cases = json.loads((shared_data / "expected.json").read_text())["cases"]
    without_option = {"coverage_weight", "min_coverage_frac"}
    cases = [case for case in cases if not without_option & case["options"].keys()]
    assert len(cases) >= 25
    for number, case in enumerate(cases):
        raster, vector = case["raster"], case["vector"]
        if isinstance(raster, str):
            raster, vector = shared_data / raster, shapes_in(shared_data / vector)
        else:
            raster = inline_raster(raster, tmp_path / f"in-{number}")
            vector = [{"type": "Feature", "properties": {}, "geometry": shape} for shape in vector]
        options = {"glob": raster.name, "fields": vector, "fields_crs": "raster"}
        options |= {"rule": RULES[case["rule"]], "nodata": case["options"].get("nodata")}
        out = tmp_path / f"out-{number}"
        if case["id"] == "rasterstats/no-overlap":
            with pytest.raises(rasterbatch.InputError, match="no field touches any raster"):
                run(raster.parent, out, **options)
            continue

        found = run(raster.parent, out, stats=STATISTICS, **options)

        published = DIFFERENCES.get(case["id"], case["expected"])
        assert len(found) == len(published), case["id"]
        for row, expected in zip(found, published, strict=True):
            for name, wanted in expected.items():
                assert agrees(row, name, wanted, case["abs_tolerance"]), (case["id"], name, row)


@pytest.fixture
def samples(shared_data, bucket):
    """The local path of each sample raster, by its URI in a bucket that has its sidecars too."""
    rasters, paths = (".tif", ".vrt", ".jp2"), {}
    for path in sorted(shared_data.rglob("*")):
        suffix = path.suffix.lower()
        if suffix in (*rasters, ".xml", ".msk", ".ovr", ".tfw"):
            uri = bucket.put(str(path.relative_to(shared_data)), path)
        if suffix in rasters:
            paths[uri] = path
    return paths


def every_way(monkeypatch):
    """Yield a name and a run's options for each way in which a raster can be read."""
    for name, reader in [("copies", "auto"), ("gdal", "gdal"), ("blocks", "auto")]:
        if name == "blocks":
            monkeypatch.setattr("rasterbatch_workers.gdal.settings.COPY_FIRST_BYTES", 0)
        yield name, {"glob": "**/*.{tif,TIF,vrt,jp2}", "reader": reader, "processes": 0}


def test_every_sample_raster_on_s3_gives_rasterios_local_statistics(
    samples, bucket, tmp_path, monkeypatch
):
    expected = {
        (uri, f"b{number}"): summary(band)
        for uri, path in samples.items()
        for number, band in enumerate(valid_values(path), 1)
    }

    for name, options in every_way(monkeypatch):
        record = rasterbatch.run(bucket.uri(), out=tmp_path / name, **options)

        found = {(row["uri"], row["band"]): summary_of(row) for row in rows(tmp_path / name)}
        assert found == expected, name
    assert record["read"]["blocks"] > record["read"]["gdal"]


def test_every_sample_raster_has_the_same_pixels_and_mask_in_both_readers(
    samples, bucket, tmp_path, monkeypatch
):
    def digest(window):
        pixels = window.pixels
        data = np.ma.getmaskarray(pixels).tobytes() + pixels.compressed().tobytes()
        return {"pixels": f"{pixels.dtype} {pixels.shape} {hashlib.sha256(data).hexdigest()}"}

    found = {}
    for name, options in every_way(monkeypatch):
        record = rasterbatch.run(bucket.uri(), out=tmp_path / name, task=digest, **options)
        found[name] = {row["uri"]: row["pixels"] for row in rows(tmp_path / name)}

    assert found["gdal"].keys() == samples.keys()
    assert found["copies"] == found["gdal"] == found["blocks"]
    assert record["read"]["blocks"] > record["read"]["gdal"]
