"""Known indices and `clear` find the right bands of each product, and never guess."""

import json
import shutil

import numpy as np
import pytest

import rasterbatch
from rasterbatch.catalog.discover import discover
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.worklist import select_units
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.windows import Windows
from tests.inputs.loading import with_store
from tests.support.oracle import folder, run, summary, summary_of
from tests.support.rasters import geotiff, noise, rows

RED, NIR = noise(1) + 8000, noise(2) + 8000
S2 = "S2A_MSIL2A_20230601T100031_N0509_R122_T33UUP"
OLI, TM = (f"{mission}_L2SP_192026_20230602_20230607_02_T1" for mission in ("LC08", "LE07"))
TEMPLATE = "*_{asset}.tif"


def ndvi(red, nir):
    return (nir * 1.0 - red) / (nir * 1.0 + red)


def mask(values, dtype="uint8"):
    return np.resize(np.array(values, dtype), RED.shape)


def files(prefix, **assets):
    return {f"{prefix}_{name}": geotiff(pixels) for name, pixels in assets.items()}


def item(name, source, **assets):
    linked = {key: {"href": str(source / f"{key}.tif"), **more} for key, more in assets.items()}
    properties = {"datetime": "2024-06-01T10:00:00Z"}
    return {"type": "Feature", "id": name, "properties": properties, "assets": linked}


def test_every_index_follows_its_definition(tmp_path):
    names = "blue", "green", "red", "rededge", "nir", "swir16", "swir22"
    stored = {name: noise(seed) for seed, name in enumerate(names)}
    b, g, r, e, n, s1, s2 = (pixels * 1e-5 for pixels in stored.values())
    expected = {
        "evi": 2.5 * (n - r) / (n + 6 * r - 7.5 * b + 1),
        "evi2": 2.5 * (n - r) / (n + 2.4 * r + 1),
        "savi": 1.5 * (n - r) / (n + r + 0.5),
        "msavi": n + 0.5 - np.sqrt((n + 0.5) ** 2 - 2 * (n - r)),
        "ndvi": ndvi(r, n),
        "gndvi": ndvi(g, n),
        "ndre": ndvi(e, n),
        "ndwi": ndvi(n, g),
        "ndmi": ndvi(s1, n),
        "nbr": ndvi(s2, n),
        "ndsi": ndvi(s1, g),
        "bsi": ndvi(n + b, s1 + r),
    }
    source, (first, *others) = folder(tmp_path, **files("s", **stored)), expected

    found = run(
        source, tmp_path / "out", template=TEMPLATE, expr=[first, ",".join(others)], scale=1e-5
    )

    assert {row["band"]: summary_of(row) for row in found} == {
        name: summary(values) for name, values in expected.items()
    }


@pytest.mark.parametrize("by_manifest", [False, True])
def test_one_job_mixes_products_by_their_own_names(tmp_path, by_manifest):
    scl, fmask = mask(range(12)), mask([0, 64, 32, 2, 4, 8, 16, 255])
    qa = mask([21824, 21952, 1, 21762, 22280, 23888, 30048, 54596], "uint16")
    source = folder(
        tmp_path,
        **files(S2, B04=RED, B05=RED, B08=NIR, B8A=RED, SCL=scl),
        **files(OLI, SR_B3=NIR, SR_B4=RED, SR_B5=NIR, QA_PIXEL=qa, QA_RADSAT=qa),
        **files(TM, SR_B3=RED, SR_B4=NIR, SR_B5=RED, QA_PIXEL=qa),
        **files("HLS.L30.T33UUP", B04=RED, B05=NIR, Fmask=fmask),
        **files(f"{S2}x", B04=RED, B08=NIR),
    )
    manifest = [str(path) for path in source.iterdir()] if by_manifest else None
    job = {"template": TEMPLATE, "expr": "ndvi", "where": "clear", "max_missing": 1}

    found = run(source, tmp_path / "out", manifest=manifest, **job)

    landsat = ndvi(RED * 2.75e-5 - 0.2, NIR * 2.75e-5 - 0.2)[np.isin(qa, (21824, 21952))]
    assert [summary_of(row) for row in found] == [
        summary(ndvi(RED, NIR)[np.isin(fmask, (0, 64, 32))]),
        summary(landsat),
        summary(landsat),
        summary(ndvi(RED - 1000, NIR - 1000)[np.isin(scl, (2, 4, 5, 6, 7))]),
    ]
    (failure,) = rows(tmp_path / "out", "failures")
    assert (failure["reason"], failure["uri"].endswith("x_*.tif#clear")) == ("missing", True)

    shutil.copy(source / f"{S2}_SCL.tif", source / f"{S2}x_SCL.tif")
    manifest = manifest and [str(path) for path in source.iterdir()]
    assert len(run(source, tmp_path / "out", manifest=manifest, **job)) == 5
    assert not rows(tmp_path / "out", "failures")


@pytest.mark.parametrize(
    ("name", "expr", "endings"),
    [
        ("odc-stac/S2A_28QCH_20200714_0_L2A.json", "ndre", ["B08", "B05", "SCL"]),
        ("pystac/raster-sentinel2-example.json", "nbr", ["B08", "B12", "SCL"]),
        ("odc-stac/site2-2020_jun_jul-35MNM.geojson", "ndre", ["B08_10m", "B05_20m", "SCL_20m"]),
        (
            "odc-stac/LC08_L2SP_028030_20200114_20200824_02_T1_SR.json",
            "ndvi",
            ["SR_B5", "SR_B4", "QA_PIXEL"],
        ),
        ("pystac/sample-item-collection.json", "ndmi", ["B05", "B06", "Fmask"]),
    ],
)
def test_real_items_supply_the_right_assets(shared_data, name, expr, endings):
    job = Job.from_options(Options(manifest=shared_data / name, expr=expr, where="clear"))

    planned, incomplete = select_units(job, with_store(discover, job.selection).catalog, Windows())

    assert len(planned)
    assert not incomplete
    for unit in planned.units(np.arange(len(planned)), with_metadata=False):
        for asset, ending in zip(unit.assets, endings, strict=True):
            assert asset.uri.lower().endswith(f"{ending}.tif".lower())


@pytest.mark.parametrize("saved", [None, "m.parquet", "m.json"])
def test_a_stack_is_read_once_by_the_common_names_of_its_bands(tmp_path, saved):
    image, udm2 = noise(3, (4, 32, 32), "uint8"), mask([1, 1, 0])
    image[3, 0] = 0  # GDAL takes the fourth band for alpha.
    source = folder(tmp_path, image=geotiff(image), udm2=geotiff(udm2, nodata=0))
    bands = [{"common_name": name} for name in ("red", "green", "blue", "nir")]
    assets = {"visual": {"eo:bands": bands[:3]}, "image": {"eo:bands": bands}, "udm2": {}}
    manifest = tmp_path / "items.json"
    manifest.write_text(json.dumps(item("one", source, **assets)))
    if saved:
        rasterbatch.build_manifest(manifest=manifest, out=tmp_path / saved)
        manifest = tmp_path / saved

    (window,) = rasterbatch.iter_windows(manifest=manifest, expr=["ndvi", "cloud=not clear"])

    assert sorted(window.assets) == ["image", "udm2"]
    assert np.array_equal(window.pixels.filled(9), [ndvi(image[0], image[3]), udm2[0] == 0])


def test_a_planetscope_delivery_is_known_by_its_file_names(tmp_path):
    image, udm2 = noise(3, (8, 32, 32)), mask([1, 0])
    source = folder(tmp_path, **files("x_3B", AnalyticMS_SR_8b_clip=image, udm2_clip=udm2))

    (row,) = run(source, tmp_path / "out", template="*_3B_{asset}.tif", expr="ndvi", where="clear")

    assert summary_of(row) == summary(ndvi(image[5], image[7])[udm2[0] == 1])


def test_the_finest_copy_of_a_sentinel_2_band_is_used(tmp_path):
    assets = {"B04_10m": RED, "B04_20m": NIR, "B08_10m": NIR, "SCL_20m": mask([4])}
    source = folder(tmp_path, **files(S2, **assets))

    (row,) = run(source, tmp_path / "out", template=TEMPLATE, expr="ndvi", where="clear")

    assert summary_of(row) == summary(ndvi(RED - 1000, NIR - 1000))


def test_a_condition_alone_leaves_each_products_mask_out_of_the_results(tmp_path):
    scenes = files("a", red=RED, SCL=mask([4, 9])) | files("b", red=NIR, udm2=mask([1, 0]))

    found = run(folder(tmp_path, **scenes), tmp_path / "out", template=TEMPLATE, where="clear")

    assert [(row["band"], summary_of(row)) for row in found] == [
        ("red.b1", summary(pixels[..., ::2])) for pixels in (RED, NIR)
    ]


def test_an_assets_own_name_wins(tmp_path):
    own = mask([0, 1])
    source = folder(tmp_path, **files("s", red=RED, nir=NIR, nir08=RED, clear=own, SCL=mask([9])))

    (row,) = run(source, tmp_path / "out", template=TEMPLATE, expr="ndvi", where="clear")

    assert summary_of(row) == summary(ndvi(RED, NIR)[own == 1])


def test_overrides_for_all_assets_spare_the_mask(tmp_path):
    source = folder(tmp_path, **files("HLS.S30", B04=RED, Fmask=mask([0, 2])))
    job = {"expr": "x=where(clear, red, 0)", "scale": 0.5, "offset": 2, "nodata": 0}

    (row,) = run(source, tmp_path / "out", template=TEMPLATE, **job)

    assert summary_of(row) == summary((RED * 0.5 + 2) * mask([1, 0]))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"expr": "ndvi"}, "different things in different products"),
        ({"where": "clear"}, "write the test of any other mask"),
        ({"expr": "ndvi,ndxi"}, "known indices: ndvi, evi"),
        ({"expr": ["ndvi", "ndvi=B04"]}, "used twice"),
    ],
)
def test_names_are_not_guessed(tmp_path, job, message):
    source = folder(tmp_path, **files("s", B04=RED, B05=NIR, B08=NIR, fmask=mask([1])))

    with pytest.raises(InputError, match=message):
        run(source, tmp_path / "out", template=TEMPLATE, **job)


@pytest.mark.parametrize(
    ("prefix", "expr", "message"),
    [("HLS.S30", "evi2", "needs reflectance"), ("T33UUP_20230601T100031", "ndvi", "--offset")],
)
def test_an_index_refuses_integers_that_would_make_it_wrong(tmp_path, prefix, expr, message):
    source = folder(tmp_path, **files(prefix, B04=RED, B08=NIR))
    job = {"template": TEMPLATE, "expr": expr}

    with pytest.raises(ObjectError, match=message):
        list(rasterbatch.iter_windows(source, **job))
    assert len(list(rasterbatch.iter_windows(source, scale=1e-4, offset=0, **job))) == 1
