"""Every client sends its requests where botocore's endpoint rules say."""

import subprocess
import sys
import uuid

import pytest

import rasterbatch
from tests.end_to_end.test_requests import ODD_KEYS
from tests.support.rasters import TILED, geotiff, large, noise, rows

PRIVATE_LINK = "bucket.vpce-1a2b.s3.us-west-2.vpce.amazonaws.com"


def hosts_of_a_run(bucket, **options):
    """Read with aiohttp and with GDAL, write with s3fs, and return the hosts that were asked."""
    bucket.put("in/small.tif", geotiff(noise()))
    bucket.put("in/large.tif", geotiff(large(), **TILED))

    record = rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"), **options)

    assert (record["objects"]["ok"], record["requests"]) == (2, bucket.counts())
    return {request.headers["host"].replace(bucket.name, "BUCKET") for request in bucket.log()}


@pytest.mark.parametrize("host", ["s3.us-west-2.amazonaws.com", PRIVATE_LINK])
def test_an_endpoint_that_names_its_region_is_kept(aws, make_bucket, host):
    assert hosts_of_a_run(make_bucket(region="us-west-2"), endpoint_url=f"https://{host}") == {host}


@pytest.mark.parametrize("by_profile", [True, False])
def test_the_accelerate_endpoint_is_kept(aws, make_bucket, tmp_path, monkeypatch, by_profile):
    (tmp_path / "config").write_text(f"[default]\ns3 =\n  use_accelerate_endpoint = {by_profile}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    endpoint = None if by_profile else "https://s3-accelerate.amazonaws.com"

    hosts = hosts_of_a_run(make_bucket(region="us-west-2"), endpoint_url=endpoint)

    assert hosts == {"BUCKET.s3-accelerate.amazonaws.com"}


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("old_name_{}", "s3.us-west-2.amazonaws.com"),
        ("dotted.name.{}", "s3.us-west-2.amazonaws.com"),
        ("access-point-{}-s3alias", "BUCKET.s3.us-west-2.amazonaws.com"),
    ],
)
def test_a_name_goes_into_the_host_only_where_it_can(aws, make_bucket, name, host):
    bucket = make_bucket(name.format(uuid.uuid4().hex))

    assert hosts_of_a_run(bucket, region="us-west-2") == {host}


@pytest.mark.parametrize("by_manifest", [True, False])
def test_the_arn_of_an_access_point_is_refused_with_the_remedy(tmp_path, by_manifest):
    uri = "s3://arn:aws:s3:us-west-2:123456789012:accesspoint/fields/a.tif"

    with pytest.raises(rasterbatch.InputError, match="by its alias"):
        rasterbatch.run(**{"manifest": [uri]} if by_manifest else {"source": uri}, out=tmp_path)


def test_a_directory_bucket_is_reached_in_its_zone_with_a_session(aws, make_bucket):
    bucket = make_bucket(f"b{uuid.uuid4().hex}--usw2-az1--x-s3", region="us-west-2")

    hosts = hosts_of_a_run(bucket, region="us-west-2")

    assert hosts == {"BUCKET.s3express-usw2-az1.us-west-2.amazonaws.com"}
    # The scheduler and the worker create one session each.
    assert sum("session" in request.query for request in bucket.log()) == 2


def test_a_directory_bucket_is_listed_page_by_page(make_bucket, tmp_path):
    bucket = make_bucket(f"b{uuid.uuid4().hex}--use1-az4--x-s3", page_size=2, public=True)
    expected = {bucket.put(f"x/{n}.tif", geotiff(noise(n))): noise(n).mean() for n in range(5)}
    expected[bucket.put("b.tif", geotiff(large(), **TILED))] = large().mean()

    record = rasterbatch.run(bucket.uri(), out=tmp_path, anonymous=True)

    assert {row["uri"]: row["mean"] for row in rows(tmp_path)} == pytest.approx(expected)
    assert record["requests"] == bucket.counts()


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_every_client_signs_odd_keys(aws, make_bucket, monkeypatch, reader):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session/token=")
    bucket = make_bucket(requester_pays=True)
    bucket.put_many([f"in +é/{key}" for key in ODD_KEYS], geotiff(noise()))
    out = "out +é?versionId=1"

    record = rasterbatch.run(
        bucket.uri("in +é"), out=bucket.uri(out), reader=reader, requester_pays=True
    )

    assert record["objects"]["ok"] == len(ODD_KEYS)
    assert len(bucket.keys(f"{out}/results/")) == 1


def test_a_run_that_only_lists_and_reads_pixels_does_not_import_s3fs(make_bucket, tmp_path):
    bucket = make_bucket()
    bucket.put("a.tif", geotiff(noise()))
    program = (
        f"import sys, rasterbatch; rasterbatch.run({bucket.uri()!r}, out={str(tmp_path)!r}); "
        "assert 's3fs' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", program], check=True)
