"""What a run sends to the store, as the server sees it."""

import json
import logging
import os
import warnings

import numpy as np
import pytest
import rasterio
import rasterio._err

import rasterbatch
from tests.support.rasters import TILED, fields, geotiff, large, noise, records, rows, square

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
ODD_KEYS = [
    "a b.tif",
    "a+b.tif",
    "a#b.tif",
    "a%20b.tif",
    "a?b=1.tif",
    "a[1].tif",
    "é/ü.TIF",
    "a&b'.tiff",
]


def means(out):
    return {row["uri"]: row["mean"] for row in rows(out)}


@READERS
def test_a_small_object_costs_one_get(bucket, tmp_path, reader):
    for number in range(6):
        bucket.put(f"in/{number}.tif", geotiff(noise(number, (4, 128, 128))))

    record = rasterbatch.run(bucket.uri("in"), out=tmp_path, reader=reader)

    assert bucket.counts() == {"list": 1, "head": 0, "get": 6, "put": 0, "delete": 0}
    assert record["requests"] == bucket.counts()
    assert record["bytes_read"] == sum(request.bytes_sent for request in bucket.log())
    assert record["cost_usd"] == pytest.approx(0.005 / 1000 + 6 * 0.0004 / 1000)


@READERS
def test_a_manifest_costs_no_list_and_at_most_ten_probes(bucket, tmp_path, reader):
    files = [geotiff(noise(n, (4, 128, 128)), nodata=0) for n in range(20)]
    uris = [bucket.put(f"in/{n}.tif", data) for n, data in enumerate(files)]
    manifest = bucket.put("manifest.json", json.dumps(uris))

    record = rasterbatch.run(bucket.uri("in"), manifest=manifest, out=tmp_path, reader=reader)

    assert bucket.counts() == {"list": 0, "head": 10, "get": 21, "put": 0, "delete": 0}
    assert record["requests"] == bucket.counts()
    assert (record["discovery"]["path"], record["discovery"]["sidecars"]) == ("manifest", "sampled")
    assert record["discovery"]["requests"]["get"] == 1


@READERS
def test_the_first_read_shrinks_only_while_objects_of_unknown_size_are_large(
    bucket, tmp_path, reader
):
    bucket.put_many([f"{number}.tif" for number in range(60)], geotiff(large(), **TILED))
    uris = [bucket.uri(f"{number}.tif") for number in range(60)]
    job = {"manifest": uris, "windows": [{"col_off": 900, "row_off": 900, "width": 1, "height": 1}]}
    order = [unit["uri"] for unit in rasterbatch.list_units(**job)]
    bucket.put(order[40].rpartition("/")[2], geotiff(np.ones((1, 901, 901), "uint8")))

    rasterbatch.run(**job, out=tmp_path, reader=reader, concurrency=1)

    firsts = [get.range[1] for get in bucket.log() if get.range and get.range[0] == 0]
    assert firsts[:41] == [2**18] * 32 + [2**14] * 9
    assert firsts[-18:] == [2**18] * 18
    assert [row["count"] for row in rows(tmp_path)] == [1] * 60


def test_a_large_object_is_opened_through_vsis3(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))

    record = rasterbatch.run(bucket.uri(), out=tmp_path, **fields(one=square(600, 600, 10)))

    assert [request.by_gdal for request in bucket.log() if request.kind == "get"] == [True, False]
    assert (record["opened"], record["read"]) == ({"vsis3": 1}, {"blocks": 1})
    assert record["gdal_options"]["GDAL_DISABLE_READDIR_ON_OPEN"] == "EMPTY_DIR"


def test_with_reader_gdal_every_byte_goes_through_gdal(bucket, tmp_path):
    bucket.put("large.tif", geotiff(large(), **TILED))
    bucket.put("small.tif", geotiff(noise()))

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader="gdal")

    assert all(request.by_gdal for request in bucket.log() if request.kind == "get")
    assert record["requests"] == bucket.counts()


@READERS
@pytest.mark.parametrize("by_manifest", [False, True])
def test_odd_keys_read_their_own_objects(bucket, tmp_path, reader, by_manifest):
    expected = {
        bucket.put(key, geotiff(noise(n))): noise(n).mean() for n, key in enumerate(ODD_KEYS)
    }

    rasterbatch.run(
        bucket.uri(), out=tmp_path, reader=reader, manifest=ODD_KEYS if by_manifest else None
    )

    assert means(tmp_path) == pytest.approx(expected)


def test_local_and_remote_objects_can_be_mixed(bucket, tmp_path):
    (local := tmp_path / "a #1?.tif").write_bytes(geotiff(noise(1)))
    remote = bucket.put("b.tif", geotiff(noise(2)))
    over_http = f"{bucket.endpoint}/{bucket.name}/c.tif"
    bucket.put("c.tif", geotiff(large(3), **TILED))
    bucket.configure(public=True)

    record = rasterbatch.run(manifest=[str(local), remote, over_http], out=tmp_path / "out")

    expected = {str(local): noise(1).mean(), remote: noise(2).mean(), over_http: large(3).mean()}
    assert means(tmp_path / "out") == pytest.approx(expected)
    assert record["requests"] == bucket.counts()
    assert record["opened"]["vsicurl"] == 1


def test_a_store_without_a_gdal_driver_works_through_fsspec(tmp_path):
    import fsspec

    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(f"{root}/in/a.tif", geotiff(noise()))

    first = rasterbatch.run(f"{root}/in", out=f"{root}/out")
    second = rasterbatch.run(f"{root}/in", out=f"{root}/out")

    assert (first["objects"]["ok"], first["rows"], second["objects"]["skipped"]) == (1, 1, 1)


def test_a_signed_url_is_used_but_never_stored(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))
    bucket.configure(public=True)
    url = f"{bucket.endpoint}/{bucket.name}"
    signature = "?X-Amz-Expires=900&X-Amz-Signature=hunter2"

    rasterbatch.run(
        manifest=[f"{url}/a.tif{signature}", f"{url}/gone.tif{signature}"], out=tmp_path
    )

    assert means(tmp_path) == pytest.approx({f"{url}/a.tif": large().mean()})
    assert all(request.query["X-Amz-Signature"] == "hunter2" for request in bucket.log())
    assert "hunter2" not in str([records(tmp_path), rows(tmp_path, "failures")])


def test_urls_that_differ_only_in_their_signed_part_are_refused(bucket, tmp_path):
    urls = [f"{bucket.endpoint}/a.tif?version={name}&token=hunter2" for name in "ab"]

    with pytest.raises(rasterbatch.InputError, match="could not be told apart"):
        rasterbatch.run(manifest=urls, out=tmp_path)


def test_small_objects_in_many_crss_each_keep_their_own(bucket, tmp_path):
    shifted = [f"+proj=tmerc +lon_0={degrees} +ellps=WGS84" for degrees in (3, 4)]
    systems = ["EPSG:32633", "EPSG:32634", *shifted, None] * 2
    files = {
        bucket.put(f"{n}.tif", data := geotiff(noise(), crs=crs)): data
        for n, crs in enumerate(systems)
    }

    found = {
        window.uri: window.crs for window in rasterbatch.iter_windows(bucket.uri(), concurrency=1)
    }

    for uri, data in files.items():
        with rasterio.MemoryFile(data) as file, file.open() as raster:
            assert found[uri] == raster.crs


def test_the_output_folder_is_never_input(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))

    for _ in range(2):
        record = rasterbatch.run(tmp_path, out=tmp_path / "out", task="chips")

    assert record["discovery"]["objects"] == 1


def test_a_missing_manifest_falls_back_to_listing_and_says_so(bucket, tmp_path):
    bucket.put("a.tif", geotiff(noise()))

    record = rasterbatch.run(bucket.uri(), manifest=bucket.uri("gone.json"), out=tmp_path)

    assert record["discovery"]["path"] == "listing"
    assert "gone.json" in record["discovery"]["fallback_reason"]
    assert "gone.json" in record["warnings"][0]


def test_a_run_that_fails_in_discovery_is_recorded(bucket, tmp_path):
    with pytest.raises(rasterbatch.InputError, match=bucket.name):
        rasterbatch.run(bucket.uri("empty"), out=tmp_path)

    [record] = records(tmp_path)
    assert (record["status"], record["requests"]) == ("error", bucket.counts())


def test_requests_for_output_on_s3_are_counted_too(bucket):
    bucket.put("in/a.tif", geotiff(noise()))
    bucket.fault("500", kind="put", key="*/_runs/*", skip=1)

    record = rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"))

    assert record["requests"] == bucket.counts()
    assert json.loads(bucket.get(f"out/_runs/{record['run_id']}.json")) == record


class TestSidecars:
    NODATA_7 = (
        '<PAMDataset><PAMRasterBand band="1">'
        "<NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>"
    )
    PIXELS = np.array([[[7, 7], [1, 3]]], "uint8")

    @READERS
    def test_a_listing_shows_them_for_free(self, bucket, tmp_path, reader):
        with_sidecar, plain = (bucket.put(key, geotiff(self.PIXELS)) for key in ("a.tif", "b.tif"))
        bucket.put("a.tif.aux.xml", self.NODATA_7)

        record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader)

        assert means(tmp_path) == {with_sidecar: 2, plain: 4.5}
        assert bucket.counts() == {"list": 1, "head": 0, "get": 3, "put": 0, "delete": 0}
        assert (record["discovery"]["sidecars"], record["with_sidecars"]) == ("listing", 1)

    def test_one_in_the_sample_makes_every_object_be_probed(self, bucket, tmp_path):
        uris = [bucket.put(f"{n}.tif", geotiff(self.PIXELS)) for n in range(12)]
        bucket.put_many([f"{n}.tif.aux.xml" for n in range(12)], self.NODATA_7)

        record = rasterbatch.run(manifest=uris, out=tmp_path)

        assert set(means(tmp_path).values()) == {2}
        assert (record["discovery"]["sidecars"], bucket.counts()["list"]) == ("probed", 0)

    def test_a_raster_without_georeferencing_is_always_probed(self, bucket, tmp_path):
        with warnings.catch_warnings(action="ignore"):
            uri = bucket.put("a.tif", geotiff(self.PIXELS, crs=None, transform=None))
        bucket.put("a.tfw", "10\n0\n0\n-10\n500005\n4999995\n")
        lower_left = fields(one=square(0, 1, 1)) | {"fields_crs": "raster"}

        rasterbatch.run(manifest=[uri], out=tmp_path, **lower_left)

        assert means(tmp_path) == {uri: 1}
        assert bucket.counts()["list"] == 0

    def test_a_new_one_outdates_the_result(self, bucket, tmp_path):
        uri = bucket.put("a.tif", geotiff(self.PIXELS))
        rasterbatch.run(bucket.uri(), out=tmp_path)
        bucket.put("a.tif.aux.xml", self.NODATA_7)

        rasterbatch.run(bucket.uri(), out=tmp_path)

        assert means(tmp_path) == {uri: 2}
        assert rasterbatch.run(bucket.uri(), out=tmp_path)["objects"]["skipped"] == 1

    def test_a_failure_to_read_one_is_not_taken_for_its_absence(self, bucket, tmp_path):
        uri = bucket.put("a.tif", geotiff(self.PIXELS))
        bucket.put("a.tif.aux.xml", self.NODATA_7)
        bucket.fault(["500", "cut", "reset"], key="*.xml", times=3)

        rasterbatch.run(bucket.uri(), out=tmp_path)

        assert means(tmp_path) == {uri: 2}


class TestTheCallersProcess:
    SPOILERS = {  # noqa: RUF012
        "GDAL_DISABLE_READDIR_ON_OPEN": "NO",
        "CPL_VSIL_CURL_ALLOWED_EXTENSIONS": ".vrt",
        "GDAL_NUM_THREADS": "4",
        "GDAL_HTTP_MAX_RETRY": "5",
        "GDAL_HTTP_MULTIRANGE": "PARALLEL",
        "AWS_NO_SIGN_REQUEST": "YES",
        "GTIFF_IGNORE_READ_ERRORS": "YES",
        "CPL_DEBUG": "OFF",
    }

    @pytest.mark.parametrize("processes", [0, 1])
    def test_its_gdal_settings_cannot_spoil_a_run(self, bucket, tmp_path, monkeypatch, processes):
        uri = bucket.put("a.tif", geotiff(large(), **TILED))
        bucket.configure(public=False)
        bucket.fault("slowdown", skip=1)
        for name, value in self.SPOILERS.items():
            monkeypatch.setenv(name, value)

        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="NO", GDAL_NUM_THREADS=4):
            record = rasterbatch.run(bucket.uri(), out=tmp_path, reader="gdal", processes=processes)

        assert means(tmp_path) == pytest.approx({uri: large().mean()})
        assert record["requests"] == bucket.counts()
        assert (bucket.counts()["list"], record["throttles"]) == (1, 1)

    def test_what_it_has_cached_is_not_believed(self, bucket, tmp_path):
        from tests.support.isolation import gdal_options

        uri = bucket.put("a.tif", geotiff(noise(1)))
        with (
            rasterio.Env(**gdal_options(bucket.endpoint)),
            rasterio.open(f"/vsis3/{bucket.name}/a.tif") as old,
        ):
            old.read()
        bucket.put("a.tif", geotiff(noise(2)))

        rasterbatch.run(bucket.uri(), out=tmp_path, reader="gdal")

        assert means(tmp_path) == pytest.approx({uri: noise(2).mean()})

    def test_it_is_left_as_it_was(self, bucket, tmp_path, caplog):
        def state():
            options = (
                "GDAL_CACHEMAX",
                "CPL_DEBUG",
                "GDAL_DISABLE_READDIR_ON_OPEN",
                "AWS_S3_ENDPOINT",
            )
            gdal = [rasterio.env.get_gdal_config(name) for name in options]
            return dict(os.environ), gdal, rasterio._err.log, list(warnings.filters)

        bucket.put("a.tif", geotiff(large(), **TILED))
        rasterbatch.run(bucket.uri(), out=tmp_path / "imports")
        before = state()

        with caplog.at_level(logging.DEBUG, logger="rasterio"):
            rasterbatch.run(bucket.uri(), out=tmp_path / "out", reader="gdal")

        assert state() == before
        assert "Authorization" not in caplog.text
