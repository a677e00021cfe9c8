"""Buckets in other regions than the default one, with the answers that AWS gives."""

from collections import Counter

import numpy as np
import pytest

import rasterbatch
from tests.support.isolation import ACCESS_KEY
from tests.support.rasters import TILED, geotiff, large, noise, rows

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
MALFORMED, REDIRECT = "AuthorizationHeaderMalformed", "PermanentRedirect"
OPT_IN = "IllegalLocationConstraintException"
NODATA = (
    '<PAMDataset><PAMRasterBand band="1"><NoDataValue>-9999</NoDataValue></PAMRasterBand>'
    "</PAMDataset>"
)


def raster_with_sidecar(bucket):
    """Return the URI of a raster whose mean is 10 with its sidecar, and -4994.5 without."""
    bucket.put("a.tif.aux.xml", NODATA)
    return bucket.put("a.tif", geotiff(np.array([[[10, -9999]]], "int16")))


def refusals(bucket):
    return [request for request in bucket.log() if request.status in (301, 400)]


def total_counts(*buckets):
    counts = Counter()
    for bucket in buckets:
        counts.update(bucket.counts())
    return dict(counts)


@READERS
@pytest.mark.parametrize("can_list", [True, False])
@pytest.mark.parametrize(("code", "wasted"), [(MALFORMED, 2), (REDIRECT, 1), (OPT_IN, 3)])
def test_sidecars_are_found_in_another_region(
    aws, make_bucket, tmp_path, reader, can_list, code, wasted
):
    bucket = make_bucket(region="af-south-1", wrong_region_code=code, can_list=can_list)

    record = rasterbatch.run(manifest=[raster_with_sidecar(bucket)], out=tmp_path, reader=reader)

    assert [row["mean"] for row in rows(tmp_path)] == [10]
    assert [request.by_gdal for request in refusals(bucket)] == [False] * wasted
    assert (record["requests"], record["requests"]["list"]) == (bucket.counts(), 0)
    assert (record["settings"]["region"], record["retries"]) == ("af-south-1", 0)


@pytest.mark.parametrize("probe", [None, True])
def test_a_bare_400_is_never_taken_for_a_missing_sidecar(make_bucket, tmp_path, probe):
    bucket = make_bucket()
    bucket.fault("expired", key="*.aux.xml", kind=None, times=None)

    with pytest.raises(rasterbatch.RunFailed) as raised:
        rasterbatch.run(manifest=[raster_with_sidecar(bucket)], out=tmp_path, probe_sidecars=probe)

    assert raised.value.record["failure_reasons"] == {"expired_credentials": 1}
    assert raised.value.record["requests"] == bucket.counts()


def test_a_400_that_nothing_explains_fails_the_object(make_bucket, tmp_path):
    bucket = make_bucket()
    bucket.fault("400", key="*.aux.xml", kind="head", times=None)

    with pytest.raises(rasterbatch.RunFailed, match="HTTP 400"):
        rasterbatch.run(manifest=[raster_with_sidecar(bucket)], out=tmp_path)

    assert rows(tmp_path) == []


@pytest.mark.parametrize("code", [MALFORMED, REDIRECT, OPT_IN])
def test_a_listing_and_an_output_folder_follow_their_buckets(aws, make_bucket, code):
    source = make_bucket(region="af-south-1", wrong_region_code=code)
    out = make_bucket(region="eu-west-1", wrong_region_code=code)
    source.put("a.tif", geotiff(large(), **TILED))

    record = rasterbatch.run(source.uri(), out=out.uri("chips"), task="chips", grid=512)

    assert len(out.keys("chips/chips/")) == 4
    assert record["requests"] == total_counts(source, out)
    assert [len(refusals(bucket)) for bucket in (source, out)] == [1 + (code == OPT_IN)] * 2


@pytest.mark.parametrize("processes", [0, 2])
def test_gdal_is_never_redirected_among_buckets_in_several_regions(
    aws, make_bucket, tmp_path, processes
):
    buckets = [
        make_bucket(region=region, wrong_region_code=code, can_list=False)
        for region, code in (
            ("us-east-1", REDIRECT),
            ("eu-west-1", REDIRECT),
            ("af-south-1", OPT_IN),
        )
    ]
    uris = [bucket.put(f"{n}.tif", geotiff(noise(n))) for bucket in buckets for n in range(20)]

    record = rasterbatch.run(
        manifest=uris, out=tmp_path, reader="gdal", probe_sidecars=False, processes=processes
    )

    assert (record["objects"]["ok"], record["retries"]) == (60, 0)
    assert not any(request.by_gdal for bucket in buckets for request in refusals(bucket))
    assert record["requests"] == total_counts(*buckets)
    assert (record["requests"]["get"] <= 61, record["requests"]["list"]) == (True, 0)


@pytest.fixture
def indexed(tmp_path):
    """A function that returns a local manifest of a bucket, which a run need not check."""

    def build(bucket):
        bucket.put_many([f"{number}.tif" for number in range(8)], geotiff(noise()))
        rasterbatch.build_manifest(bucket.uri(), out=tmp_path / "manifest.parquet")
        bucket.clear_log()
        return tmp_path / "manifest.parquet"

    return build


@pytest.mark.parametrize("region", ["us-east-1", "eu-west-1"])
def test_a_bucket_that_only_workers_read_costs_one_head_on_aws(
    aws, make_bucket, indexed, tmp_path, region
):
    bucket = make_bucket(region=region, wrong_region_code=REDIRECT)

    rasterbatch.run(manifest=indexed(bucket), out=tmp_path / "out", reader="gdal")

    assert bucket.counts() == {"list": 0, "head": 1, "get": 8, "put": 0, "delete": 0}


def test_another_store_is_not_asked_for_a_region(make_bucket, indexed, tmp_path):
    bucket = make_bucket()

    rasterbatch.run(manifest=indexed(bucket), out=tmp_path / "out")

    assert bucket.counts() == {"list": 0, "head": 0, "get": 8, "put": 0, "delete": 0}


@READERS
@pytest.mark.parametrize("code", [MALFORMED, OPT_IN])
def test_a_region_that_only_a_worker_meets_is_settled_by_the_scheduler(
    make_bucket, indexed, tmp_path, reader, code
):
    bucket = make_bucket(region="eu-west-1", wrong_region_code=code)

    record = rasterbatch.run(
        manifest=indexed(bucket), out=tmp_path / "out", reader=reader, concurrency=1
    )

    assert (record["objects"]["ok"], record["requests"]) == (8, bucket.counts())
    assert len(refusals(bucket)) == 1 + (code == OPT_IN)


@pytest.mark.parametrize("can_list", [True, False])
def test_aws_region_counts_and_the_right_region_costs_nothing(
    aws, make_bucket, tmp_path, monkeypatch, can_list
):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    bucket = make_bucket(region="eu-west-1", can_list=can_list)

    rasterbatch.run(manifest=[bucket.put("a.tif", geotiff(noise(), nodata=0))], out=tmp_path)

    assert bucket.counts() == {"list": 0, "head": 2, "get": 1, "put": 0, "delete": 0}


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_finding_a_region_stays_within_the_budget(aws, make_bucket, tmp_path, limit):
    bucket = make_bucket(region="af-south-1", wrong_region_code=OPT_IN)

    with pytest.raises(rasterbatch.BudgetSpent) as stop:
        rasterbatch.run(manifest=[raster_with_sidecar(bucket)], out=tmp_path, max_requests=limit)

    assert stop.value.record["requests"] == bucket.counts()
    assert len(bucket.log()) == limit


def test_an_expired_token_is_not_taken_for_another_region(aws, make_bucket, tmp_path):
    bucket = make_bucket(expired_keys=[ACCESS_KEY])

    with pytest.raises(rasterbatch.RunFailed, match="renew the credentials"):
        rasterbatch.run(manifest=[raster_with_sidecar(bucket)], out=tmp_path)
