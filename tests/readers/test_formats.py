"""Rasters in other formats than GeoTIFF, with the files that they keep beside them."""

import gzip
import io
import zipfile

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.rasters import fields, geotiff, noise, rows, square

FORMATS = {
    "a.nc": {"driver": "netCDF"},
    "a4.nc": {"driver": "netCDF", "FORMAT": "NC4"},
    "a.grb2": {"driver": "GRIB", "DATA_ENCODING": "IEEE_FLOATING_POINT"},
    "a.img": {"driver": "HFA"},
    "spilled.img": {"driver": "HFA", "USE_SPILL": "YES"},
    "a.bil": {"driver": "EHdr"},
    "a.dat": {"driver": "ENVI"},
    "appended.dat": {"driver": "ENVI", "SUFFIX": "ADD"},
    "a b.grd": {"driver": "RRASTER"},
    "a.sdat": {"driver": "SAGA"},
    "a.rst": {"driver": "RST"},
    "a.asc": {"driver": "AAIGrid"},
}
FIELD = fields(a=square(20, 10, 9))


def convert(pixels, path, **options):
    """Write a raster in another format, without the .aux.xml that would repeat its header."""
    path.parent.mkdir(exist_ok=True)
    with MemoryFile(geotiff(pixels)) as file, rasterio.Env(GDAL_PAM_ENABLED=False):
        rasterio.shutil.copy(file.name, path, **options)


def upload(bucket, folder):
    for path in folder.iterdir():
        bucket.put(path.name, path)


@pytest.mark.parametrize("side", [32, 600])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_from_disk_by_listing_and_by_manifest(bucket, tmp_path, name, side):
    pixels = noise(shape=(1, side, side), dtype="float32")
    convert(pixels, tmp_path / "in" / name, **FORMATS[name])
    upload(bucket, tmp_path / "in")
    ways = [
        ({"source": tmp_path / "in", "glob": name}, 0),
        ({"source": bucket.uri(), "glob": name}, 1),
        ({"manifest": [bucket.uri(name)]}, 0),
    ]

    for number, (way, lists) in enumerate(ways):
        bucket.clear_log()
        record = rasterbatch.run(out=tmp_path / str(number), **way, **FIELD)

        (row,) = rows(tmp_path / str(number))
        assert row["mean"] == pytest.approx(pixels[0, 10:19, 20:29].mean())
        assert (record["requests"], bucket.counts()["list"]) == (bucket.counts(), lists)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("name", "gone"), [("a.bil", "a.hdr"), ("a b.grd", "a b.gri"), ("spilled.img", "spilled.ige")]
)
def test_a_needed_companion_that_is_gone_is_named(bucket, tmp_path, name, gone, remote):
    convert(noise(dtype="float32"), tmp_path / "in" / name, **FORMATS[name])
    (tmp_path / "in" / gone).unlink()
    upload(bucket, tmp_path / "in")

    with pytest.raises(rasterbatch.RunFailed, match=gone):
        rasterbatch.run(
            bucket.uri() if remote else tmp_path / "in", glob=name, out=tmp_path / "out"
        )


@pytest.mark.parametrize("remote", [False, True])
def test_a_tile_that_a_vrt_needs_and_that_is_gone_is_named(bucket, tmp_path, remote):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/tile.tif").write_bytes(geotiff(noise()))
    rasterio.shutil.copy(tmp_path / "in/tile.tif", tmp_path / "in/a.vrt", driver="VRT")
    (tmp_path / "in/tile.tif").unlink()
    upload(bucket, tmp_path / "in")
    source = bucket.uri() if remote else tmp_path / "in"

    with pytest.raises(rasterbatch.RunFailed, match=r"a\.vrt: corrupt: .*tile\.tif"):
        rasterbatch.run(source, glob="*.vrt", out=tmp_path / "out", max_missing=1)


def test_an_edited_header_file_outdates_the_result(tmp_path):
    convert(np.array([[[1, 3]]], "int16"), tmp_path / "in/a.bil", driver="EHdr")
    job = {"source": tmp_path / "in", "glob": "*.bil", "out": tmp_path / "out"}
    rasterbatch.run(**job)
    with (tmp_path / "in/a.hdr").open("a") as header:
        header.write("NODATA 1\n")

    rasterbatch.run(**job)

    assert [row["mean"] for row in rows(tmp_path / "out")] == [3]


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.tif", data)
    return file.getvalue()


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tif.gz", gzip.compress)])
def test_a_packed_raster_is_to_be_unpacked(bucket, tmp_path, name, pack):
    uri = bucket.put(name, pack(geotiff(noise())))

    with pytest.raises(rasterbatch.RunFailed, match=r"unsuitable: .*unpack it"):
        rasterbatch.run(manifest=[uri], out=tmp_path)


@pytest.mark.parametrize("uri", ["/vsizip/in/a.zip/a.tif", "zip://a.tif::in/a.zip"])
@pytest.mark.parametrize("as_source", [False, True])
def test_a_path_into_an_archive_is_refused(tmp_path, uri, as_source):
    job = {"source": uri} if as_source else {"manifest": [uri]}

    with pytest.raises(rasterbatch.InputError, match="unpack the archive"):
        rasterbatch.run(**job, out=tmp_path)
