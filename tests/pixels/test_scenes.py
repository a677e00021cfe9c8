"""Assets are combined on one grid, and become physical values exactly once."""

import json

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.oracle import folder, run, summary, summary_of
from tests.support.rasters import NORTH, WEST, fields, geotiff, noise, rows, square

TEMPLATE = "{id}/{date}_{asset}.tif"
NDVI = "ndvi=(nir-red)/(nir+red)"
RED, NIR = noise(1) + 1500, noise(2) + 1500


def ndvi(red, nir):
    return (nir - red) / (nir + red)


def test_a_per_field_scene_costs_one_get_per_needed_asset(bucket, tmp_path):
    shapes, expected = {"north": square(2, 2, 9), "south": square(12, 12, 9)}, []
    for seed, (name, corner) in enumerate({"north": 2, "south": 12}.items()):
        for date in ("2024-05-01", "2024-05-09"):
            image, mask = noise(seed, (4, 32, 32)), noise(int(date[-1]), dtype="uint8") % 2
            for asset, pixels in {"sr": image, "udm2": mask, "visual": image}.items():
                bucket.put(f"{name}/{date}_{asset}.tif", geotiff(pixels))
            part = np.s_[corner : corner + 9, corner : corner + 9]
            values = ndvi(image[2] * 1.0, image[3] * 1.0)[part][mask[0][part] == 1]
            expected.append((name, date, summary(values)))
    job = {"expr": "ndvi=(sr.b4-sr.b3)/(sr.b4+sr.b3)", "where": "udm2.b1==1"}

    found = run(bucket.uri(), tmp_path, template=TEMPLATE, **job, **fields(**shapes))

    assert [(row["id"], str(row["date"]), summary_of(row)) for row in found] == expected
    read = [request.key for request in bucket.log() if request.kind in ("get", "head")]
    assert sorted(read) == [key for key in bucket.keys() if "visual" not in key]  # noqa: SIM118


def test_a_scene_that_lacks_an_asset_is_reported(tmp_path):
    source = folder(tmp_path, **dict.fromkeys(["a_red", "a_nir", "b_red"], geotiff(RED)))

    assert len(run(source, tmp_path / "out", template="{name}_{asset}.tif", expr=NDVI)) == 1
    (gap,) = rows(tmp_path / "out", "failures")
    assert (gap["uri"].rpartition("/")[2], gap["reason"]) == ("b_nir.tif", "missing")


def test_a_coarser_shifted_mask_is_aligned_to_the_finest_grid(tmp_path):
    classes = noise(3, (1, 12, 12), "uint8") % 6
    coarse = geotiff(classes, transform=Affine(20, 0, WEST + 30, 0, -20, NORTH + 10))
    source = folder(tmp_path, s_red=geotiff(RED), s_scl=coarse)
    fine = np.zeros((32, 32))
    fine[:23, 3:27] = classes[0].repeat(2, axis=0).repeat(2, axis=1)[1:]

    (row,) = run(source, tmp_path / "out", template="{n}_{asset}.tif", where="scl in (4, 5)")

    assert (row["band"], summary_of(row)) == ("red.b1", summary(RED[0][np.isin(fine, (4, 5))]))


def scaled(pixels, scale, offset):
    with MemoryFile(geotiff(pixels)) as plain, plain.open() as source, MemoryFile() as file:
        with file.open(**source.profile) as raster:
            raster.write(pixels)
            raster.scales, raster.offsets = [scale], [offset]
        return file.read()


def item(hrefs, band=None, collection="other", **properties):
    extra = {"raster:bands": [band]} if band else {}
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": "scene",
        "collection": collection,
        "geometry": shapely.geometry.mapping(shapely.box(14, 44, 16, 46)),
        "properties": {"datetime": "2024-05-01T10:00:00Z", **properties},
        "assets": {
            name: {"href": str(href), "type": "image/tiff", "roles": ["data"], **extra}
            for name, href in hrefs.items()
        },
    }


def run_item(described, tmp_path, **options):
    (tmp_path / "item.json").write_text(json.dumps(described))
    return run(None, tmp_path / "out", manifest=tmp_path / "item.json", **options)


@pytest.mark.parametrize(
    ("options", "tagged", "plain"),
    [
        ({"raw": True}, (1, 0), (1, 0)),
        ({"scale": {"tagged": 2, "plain": 10}, "offset": {"tagged": 5}}, (2, 5), (10, 7)),
        ({"scale": {"tagged": 4}, "offset": -1}, (4, -1), (3, -1)),
    ],
)
def test_the_user_beats_both_the_file_and_stac(tmp_path, options, tagged, plain):
    source = folder(tmp_path, tagged=scaled(RED, 2, 5), plain=geotiff(RED))
    hrefs = {name: source / f"{name}.tif" for name in ("tagged", "plain")}
    nodata = int(RED[0, 0, 0])
    described = item(hrefs, {"scale": 3, "offset": 7, "nodata": nodata})

    found = run_item(described, tmp_path, **options)

    valid = np.ma.masked_equal(RED, nodata).astype(float)
    expected = [summary(valid * scale + offset) for scale, offset in (plain, tagged)]
    assert [summary_of(row) for row in found] == expected


@pytest.mark.parametrize(
    ("baseline", "declared", "properties", "shift"),
    [
        ("03.01", None, {}, 0),
        ("05.00", None, {}, 1000),
        ("05.00", {"scale": 1e-4, "offset": -0.1}, {}, 1000),
        ("05.00", {"scale": 1e-4, "offset": -0.1}, {"earthsearch:boa_offset_applied": True}, 0),
    ],
)
def test_sentinel_2_ndvi_is_right_whatever_the_catalogue_declares(
    tmp_path, baseline, declared, properties, shift
):
    source = folder(tmp_path, red=geotiff(RED + shift), nir=geotiff(NIR + shift))
    hrefs = {name: source / f"{name}.tif" for name in ("red", "nir")}
    properties = properties | {"s2:processing_baseline": baseline}

    (row,) = run_item(item(hrefs, declared, "sentinel-2-l2a", **properties), tmp_path, expr=NDVI)

    assert summary_of(row) == summary(ndvi(RED * 1.0, NIR * 1.0))


def test_a_doubtful_sentinel_2_offset_is_refused_until_stated(tmp_path):
    source = folder(tmp_path, red=geotiff(RED), nir=geotiff(NIR))
    hrefs = {name: source / f"{name}.tif" for name in ("red", "nir")}
    doubt = {"s2:processing_baseline": "04.00", "earthsearch:boa_offset_applied": False}
    described = item(hrefs, {"scale": 1e-4, "offset": -0.1}, "sentinel-2-l2a", **doubt)

    with pytest.raises(rasterbatch.InputError, match="--offset"):
        run_item(described, tmp_path, expr=NDVI)
    (row,) = run_item(described, tmp_path, expr=NDVI, offset=0)

    assert summary_of(row) == summary(ndvi(RED * 1.0, NIR * 1.0))


@pytest.mark.parametrize(
    ("dtype", "nodata", "count"),
    [("uint8", 1.5, 4), ("uint8", -9999, 4), ("uint8", 1, 3), ("float32", float("nan"), 4)],
)
def test_a_stated_nodata_replaces_the_files_and_hides_only_itself(tmp_path, dtype, nodata, count):
    source = folder(tmp_path, a=geotiff(np.array([[[0, 1], [0, 241]]], dtype), nodata=0))

    (row,) = run(source, tmp_path / "out", nodata=nodata)

    assert row["count"] == count


def test_the_rows_of_a_field_on_two_scenes_combine_to_the_whole(tmp_path):
    east = geotiff(RED[:, :, 16:], transform=Affine(10, 0, WEST + 160, 0, -10, NORTH))
    source = folder(tmp_path, west=geotiff(RED[:, :, :16]), east=east)

    found = run(source, tmp_path / "out", **fields(a=square(10, 10, 10)))

    count, mean, std = (np.array([row[name] for row in found]) for name in ("count", "mean", "std"))
    whole_mean = np.average(mean, weights=count)
    whole_std = np.average(std**2 + (mean - whole_mean) ** 2, weights=count) ** 0.5
    field = RED[0, 10:20, 10:20]
    assert (whole_mean, whole_std) == pytest.approx((field.mean(), field.std()))
    assert [row["valid_fraction"] for row in found] == [0.4, 0.6]
