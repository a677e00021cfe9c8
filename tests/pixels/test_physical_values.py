"""Scales and offsets are right under default options, or the run says what to state."""

import json

import numpy as np
import pytest

import rasterbatch
from tests.pixels.test_scenes import item, run_item, scaled
from tests.support.oracle import folder, run
from tests.support.rasters import cli, geotiff, rows

SAFE = "S2A_MSI{level}_20230601T100031_N{baseline}_R022_T33TWK_20230601T160000.SAFE"
LANDSAT = "LC08_L2SP_028030_20200114_20200824_02_T1"


def constant(value, dtype="uint16", bands=1):
    return np.full((bands, 4, 4), value, dtype)


def saved(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(geotiff(pixels))
    return path


def means(found):
    return [row["mean"] for row in found]


@pytest.mark.parametrize(
    ("in_file", "in_item", "flag"),
    [
        ((10_000, 0), {"scale": 1e-4}, "--scale ndvi=VALUE"),
        ((1e-4, 0), {"scale": 1e-4, "offset": -0.1}, "--offset ndvi=VALUE"),
        ((1, -1000), {"scale": 1e-4}, "--scale ndvi=VALUE"),
    ],
)
def test_a_file_and_an_item_that_disagree_are_refused(tmp_path, in_file, in_item, flag):
    source = folder(tmp_path, a=scaled(constant(7000), *in_file))
    described = item({"ndvi": source / "a.tif"}, in_item)

    with pytest.raises(rasterbatch.RunFailed, match=flag):
        run_item(described, tmp_path)

    assert means(run_item(described, tmp_path, scale=1e-4, offset=0)) == [pytest.approx(0.7)]


@pytest.mark.parametrize(
    "in_item", [{"scale": 1e-4}, {"scale": 1e-4, "offset": -0.1}, {"nodata": 0}]
)
def test_a_file_and_an_item_that_agree_are_applied_once(tmp_path, in_item):
    source = folder(tmp_path, a=scaled(constant(7000), float(np.float32(1e-4)), -0.1))

    found = run_item(item({"a": source / "a.tif"}, in_item), tmp_path)

    assert means(found) == [pytest.approx(0.6)]


@pytest.mark.parametrize(
    ("key", "options", "expected"),
    [
        (SAFE.format(level="L2A", baseline="0509") + "/R10m/T33_B04_10m.tif", {}, 0.3),
        (SAFE.format(level="L1C", baseline="0400") + "/IMG_DATA/T33_B8A.tif", {}, 0.3),
        (SAFE.format(level="L2A", baseline="0301") + "/R10m/T33_B04_10m.tif", {}, 0.4),
        (SAFE.format(level="L2A", baseline="0509")[:-5] + "_B11.tif", {}, 0.3),
        (SAFE.format(level="L2A", baseline="0509") + "/T33_B04_10m.tif", {"scale": 1}, 3000),
        (SAFE.format(level="L2A", baseline="0509") + "/T33_B04_10m.tif", {"offset": 0}, 0.4),
        (SAFE.format(level="L2A", baseline="0509") + "/T33_B04_10m.tif", {"raw": True}, 4000),
        (SAFE.format(level="L2A", baseline="0509") + "/R20m/T33_AOT_20m.tif", {}, 4000),
        (SAFE.format(level="L2A", baseline="0509") + "/QI_DATA/MSK_DETFOO_B04.tif", {}, 4000),
        (f"{LANDSAT}_SR_B4.TIF", {}, 4000 * 2.75e-5 - 0.2),
        (f"{LANDSAT}_ST_B10.TIF", {}, 4000 * 0.00341802 + 149),
        (f"{LANDSAT}_QA_PIXEL.TIF", {}, 4000),
    ],
)
def test_a_key_that_shows_its_product_gives_physical_values(tmp_path, key, options, expected):
    saved(tmp_path / "in" / key, constant(4000))

    assert means(run(tmp_path / "in", tmp_path / "out", **options)) == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("name", "bands", "options", "flag"),
    [("stack.tif", 4, {}, "--offset VALUE"), ("B04.tif", 1, {"offset": -1000}, "--scale VALUE")],
)
def test_a_sentinel_2_key_that_leaves_a_doubt_is_refused(tmp_path, name, bands, options, flag):
    product = SAFE.format(level="L2A", baseline="0509")
    saved(tmp_path / "in" / product / name, constant(4000, bands=bands))

    with pytest.raises(rasterbatch.RunFailed, match=flag):
        run(tmp_path / "in", tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("collection", "properties"),
    [
        ("sentinel-2-l1c", {"s2:processing_baseline": "05.09"}),
        ("other", {"s2:product_uri": SAFE.format(level="L1C", baseline="0509")}),
    ],
)
def test_an_l1c_item_gets_the_offset_of_its_baseline(tmp_path, collection, properties):
    source = folder(tmp_path, a=geotiff(constant(4000)))

    found = run_item(item({"red": source / "a.tif"}, None, collection, **properties), tmp_path)

    assert means(found) == [pytest.approx(0.3)]


def test_a_usgs_landsat_item_gives_reflectance(shared_data, tmp_path):
    described = json.loads((shared_data / "odc-stac" / f"{LANDSAT}_SR.json").read_text())
    stored = {"red": 9000, "nir08": 21_500, "qa_pixel": 21_824}
    for name, value in stored.items():
        described["assets"][name]["href"] = str(saved(tmp_path / f"{name}.tif", constant(value)))
    red, nir = (stored[name] * 2.75e-5 - 0.2 for name in ("red", "nir08"))

    found = run_item(described, tmp_path, expr="v=(nir-red)/(nir+red)", where="qa_pixel == 21824")

    assert means(found) == [pytest.approx((nir - red) / (nir + red))]


@pytest.mark.parametrize(
    ("job", "count"),
    [
        ({"where": "scl == 4"}, 16),
        ({"where": "scl == 4", "expr": "v=red"}, 16),
        ({"where": "scl == 4 and red < 1", "expr": "v=red"}, 16),
        ({"where": "scl == 4", "expr": "v=red + 0 * scl"}, 0),
    ],
)
def test_an_unnamed_scale_leaves_alone_an_asset_that_only_the_condition_uses(tmp_path, job, count):
    source = folder(tmp_path, s_red=geotiff(constant(4000)), s_scl=geotiff(constant(4, "uint8")))
    options = {"template": "{n}_{asset}.tif", "scale": 1e-4, "offset": -0.1}

    (row,) = run(source, tmp_path / "out", **options, **job)

    assert (row["count"], row["mean"]) == (count, pytest.approx(0.3) if count else None)


def test_the_summary_says_what_was_applied(tmp_path):
    saved(tmp_path / "in" / f"{LANDSAT}_SR_B4.TIF", constant(4000))

    summary = cli("run", tmp_path / "in", "--out", tmp_path / "out").stdout

    assert "nodata=0 scale=2.75e-05 offset=-0.2" in summary


def test_a_function_that_reads_for_itself_is_not_asked_for_a_scale(tmp_path):
    source = folder(tmp_path, a=scaled(constant(7000), 10_000, 0))

    def stored_mean(dataset, windows):
        return {"mean": dataset.read().mean()}

    found = run_item(item({"a": source / "a.tif"}, {"scale": 1e-4}), tmp_path, task=stored_mean)

    assert means(found) == [7000]


SHIFTED = SAFE.format(level="L2A", baseline="0509")[:-5]
ARD = "LC08_CU_016007_20200114_20210504_02_SR"


def item_named(name, path):
    return item({"red": path}, {}) | {"id": name}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (f"{SHIFTED}/B04_10m_clip.tif", 0.3),
        (f"{SHIFTED}/B04.cog.tif", 0.3),
        (f"B04_{SHIFTED}.tif", 0.3),
        (f"{SHIFTED}/index_B08_B04.tif", 4000),
        (f"{LANDSAT}_SR_B4_clip.tif", -0.09),
        (f"{ARD}_B4.TIF", -0.09),
    ],
)
def test_a_band_is_recognised_anywhere_in_a_files_name(tmp_path, key, expected):
    saved(tmp_path / "in" / key, constant(4000))

    assert means(run(tmp_path / "in", tmp_path / "out")) == [pytest.approx(expected)]


def test_a_band_of_another_integer_type_needs_its_offset_stated(tmp_path):
    saved(tmp_path / "in" / SHIFTED / "B04.tif", constant(4000, "int16"))

    with pytest.raises(rasterbatch.RunFailed, match="--offset VALUE"):
        run(tmp_path / "in", tmp_path / "out")

    assert means(run(tmp_path / "in", tmp_path / "out", offset=-1000)) == [3000]


def test_under_an_item_the_offset_follows_a_stated_scale(tmp_path):
    described = item_named(SHIFTED, saved(tmp_path / "red.tif", constant(4000)))

    with pytest.raises(rasterbatch.RunFailed, match="--scale red=VALUE"):
        run_item(described, tmp_path, offset=-1000)

    assert means(run_item(described, tmp_path, scale=1)) == [pytest.approx(3000)]


@pytest.mark.parametrize("name", [SHIFTED, LANDSAT, ARD])
def test_floats_under_a_products_item_are_not_scaled_twice(tmp_path, name):
    described = item_named(name, saved(tmp_path / "red.tif", constant(0.25, "float32")))

    with pytest.raises(rasterbatch.RunFailed, match="may be scaled already"):
        run_item(described, tmp_path)
    with pytest.raises(rasterbatch.RunFailed, match="--offset red=VALUE"):
        run_item(described, tmp_path, scale=1)

    assert means(run_item(described, tmp_path, raw=True)) == [0.25]


@pytest.mark.parametrize("level", ["keys", "stat", "index"])
def test_a_manifest_built_from_items_keeps_their_scaling(tmp_path, level):
    items, built = tmp_path / "item.json", tmp_path / "built.parquet"
    items.write_text(json.dumps(item_named(SHIFTED, saved(tmp_path / "red.tif", constant(4000)))))

    rasterbatch.build_manifest(manifest=items, out=built, level=level)
    rasterbatch.run(manifest=built, out=tmp_path / "out")

    assert means(rows(tmp_path / "out")) == [pytest.approx(0.3)]
