"""A raster's version names the other objects that were read for it."""

import urllib.request

import pytest
import rasterio
import rasterio.shutil
from rasterio.vrt import WarpedVRT

import rasterbatch
from rasterbatch_workers.runtime.worker import Worker
from rasterbatch_workers.storage.local import stat_file
from tests.support.rasters import CRS, NORTH, WEST, fields, geotiff, noise, rows, square
from tests.support.website import SECRET, website

FIELD = fields(a=square(2, 2, 8))


def mosaic(*names):
    size = 'yOff="0" xSize="32" ySize="32"'
    sources = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="{not name.startswith("/"):d}">{name}'
        f'</SourceFilename><SrcRect xOff="0" {size}/><DstRect xOff="{number * 32}" {size}/>'
        "</SimpleSource>"
        for number, name in enumerate(names)
    )
    return (
        f'<VRTDataset rasterXSize="{32 * len(names)}" rasterYSize="32"><SRS>{CRS}</SRS>'
        f"<GeoTransform>{WEST},10,0,{NORTH},0,-10</GeoTransform>"
        f'<VRTRasterBand dataType="UInt16" band="1">{sources}</VRTRasterBand></VRTDataset>'
    ).encode()


@pytest.fixture
def sources_of(monkeypatch, tmp_path):
    """A function that runs a job on one raster, and returns the sources that the worker reports."""
    versions, run_unit = [], Worker.run

    async def recording(*arguments):
        result = await run_unit(*arguments)
        versions.extend(result.versions)
        return result

    def run(uri, out="out", **options):
        rasterbatch.run(manifest=[str(uri)], out=tmp_path / out, processes=0, **FIELD, **options)
        return dict(versions[-1].sources)

    monkeypatch.setattr(Worker, "run", recording)
    return run


def etags(folder, *names):
    return {str(folder / name): stat_file(str(folder / name)).etag for name in names}


def test_nested_and_warped_vrts_name_only_the_tiles_that_were_read(tmp_path, sources_of):
    for name in "ab":
        (tmp_path / f"{name}.tif").write_bytes(geotiff(noise()))
    (tmp_path / "inner.vrt").write_bytes(mosaic("a.tif", *["gone.tif"] * 40))
    (tmp_path / "outer.vrt").write_bytes(mosaic("inner.vrt", "b.tif"))
    with rasterio.open(tmp_path / "outer.vrt") as outer, WarpedVRT(outer, crs=32632) as warped:
        rasterio.shutil.copy(warped, tmp_path / "warped.vrt", driver="VRT")

    assert sources_of(tmp_path / "outer.vrt") == etags(tmp_path, "a.tif", "inner.vrt")
    assert sources_of(tmp_path / "warped.vrt", "other") == etags(
        tmp_path, "a.tif", "b.tif", "inner.vrt", "outer.vrt"
    )


def test_a_format_of_several_files_names_them(tmp_path, sources_of):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "b.ers", driver="ERS")

    assert sources_of(tmp_path / "b.ers") == etags(tmp_path, "b")


@pytest.mark.parametrize("cached", [False, True])
def test_a_remote_source_is_read_afresh_and_has_its_etag(bucket, tmp_path, sources_of, cached):
    bucket.put("in/inner.vrt", mosaic("../tiles/a b+.tif", "gone.tif"))
    uri = bucket.put("in/outer.vrt", mosaic("inner.vrt"))
    for seed in range(2):
        bucket.put("tiles/a b+.tif", geotiff(noise(seed)))

        found = sources_of(uri, f"out{seed}", **({"cache": tmp_path / "cache"} if cached else {}))

        keys = "in/inner.vrt", "tiles/a b+.tif"
        assert found == {bucket.uri(key): bucket.etag(key).strip('"') for key in keys}
        mean = noise(seed)[0, 2:10, 2:10].mean()
        assert rows(tmp_path / f"out{seed}")[0]["mean"] == pytest.approx(mean)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with website(tmp_path_factory.mktemp("site")) as served:
        yield served


@pytest.mark.parametrize("habit", ["plain", "to-signed"])
def test_a_source_that_the_caller_read_earlier_is_read_afresh(site, tmp_path, sources_of, habit):
    url = site.url(habit, "a.tif")
    (tmp_path / "a.vrt").write_bytes(mosaic(f"/vsicurl/{url}"))
    (site.folder / "a.tif").write_bytes(geotiff(noise(0)))
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(url) as earlier:
        earlier.read()
    (site.folder / "a.tif").write_bytes(geotiff(noise(1)))

    found = sources_of(tmp_path / "a.vrt")

    with urllib.request.urlopen(url) as answer:
        assert found == {url: answer.headers["ETag"].strip('"')}
    assert rows(tmp_path / "out")[0]["mean"] == pytest.approx(noise(1)[0, 2:10, 2:10].mean())


def test_a_source_whose_url_holds_a_secret_is_left_out(site, tmp_path, sources_of):
    (site.folder / "b.tif").write_bytes(geotiff(noise()))
    (tmp_path / "a.vrt").write_bytes(
        mosaic(f"/vsicurl/{site.url('plain', 'b.tif')}?token={SECRET}")
    )

    assert sources_of(tmp_path / "a.vrt") == {}
