"""The test servers behave like S3, as judged by botocore and GDAL."""

import os
from contextlib import closing, suppress
from urllib.request import urlopen
from xml.etree import ElementTree

import botocore.session
import numpy as np
import pytest
import rasterio
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import (
    ClientError,
    ConnectionClosedError,
    EndpointConnectionError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from tests.support.isolation import ACCESS_KEY, closed_address, gdal_options

AWKWARD_KEYS = [
    "a b+c.tif",
    "a//../b",
    "d/#?%41&<.tif",
    "d/[1].tif",
    "d/e/é",
    "\uff5e",
    "\U0001f33e",
]


def connect(*, signature_version=None, read_timeout_s=30, **settings):
    config = Config(
        retries={"total_max_attempts": 1},
        read_timeout=read_timeout_s,
        signature_version=signature_version,
    )
    return closing(botocore.session.get_session().create_client("s3", config=config, **settings))


@pytest.fixture
def s3(bucket):
    with connect() as client:
        yield client


def error_code(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]["Code"]


def test_without_a_bucket_both_clients_meet_a_closed_port():
    assert os.environ["AWS_S3_ENDPOINT"] == closed_address()
    with connect() as client:
        assert client.meta.endpoint_url == f"http://{closed_address()}"
        with pytest.raises(EndpointConnectionError):
            client.list_buckets()


def test_any_key_can_be_written_read_and_deleted(bucket, s3):
    for key in AWKWARD_KEYS:
        s3.put_object(Bucket=bucket.name, Key=key, Body=key.encode())
        assert bucket.get(key) == key.encode()
        assert s3.get_object(Bucket=bucket.name, Key=key)["Body"].read() == key.encode()
        assert s3.head_object(Bucket=bucket.name, Key=key)["ContentLength"] == len(key.encode())
        s3.delete_object(Bucket=bucket.name, Key=key)

    assert bucket.keys() == []
    assert bucket.counts() == {"list": 0, "head": 7, "get": 7, "put": 7, "delete": 7}


@pytest.mark.parametrize("operation", ["list_objects", "list_objects_v2"])
@pytest.mark.parametrize("page_size", [1, 2, 1000])
def test_listings_page_in_byte_order(bucket, s3, operation, page_size):
    bucket.put_many(reversed(AWKWARD_KEYS))
    bucket.configure(page_size=page_size)

    def listed(**arguments):
        pages = s3.get_paginator(operation).paginate(Bucket=bucket.name, **arguments)
        result = pages.build_full_result()
        keys = [entry["Key"] for entry in result.get("Contents", [])]
        return keys, [entry["Prefix"] for entry in result.get("CommonPrefixes", [])]

    assert listed() == (sorted(AWKWARD_KEYS, key=str.encode), [])
    assert listed(Delimiter="/") == (["a b+c.tif", "\uff5e", "\U0001f33e"], ["a/", "d/"])
    assert listed(Delimiter="/", Prefix="d/") == (["d/#?%41&<.tif", "d/[1].tif"], ["d/e/"])


def test_a_listing_can_start_after_a_key(bucket, s3):
    bucket.put_many(["a", "b", "c"])

    page = s3.list_objects_v2(Bucket=bucket.name, StartAfter="b")

    assert [entry["Key"] for entry in page["Contents"]] == ["c"]


def test_ranges_and_conditions_are_honoured(bucket, s3):
    bucket.put("k", "0123456789")
    target = {"Bucket": bucket.name, "Key": "k"}

    part = s3.get_object(**target, Range="bytes=6-99", IfMatch=bucket.etag("k"))

    assert (part["Body"].read(), part["ContentRange"]) == (b"6789", "bytes 6-9/10")
    assert [(r.range, r.status, r.bytes_sent) for r in bucket.log()] == [((6, 100), 206, 4)]
    assert error_code(s3.get_object, **target, Range="bytes=10-") == "InvalidRange"
    assert error_code(s3.get_object, **target, IfMatch="old") == "PreconditionFailed"
    assert error_code(s3.put_object, **target, IfMatch="old") == "PreconditionFailed"
    assert error_code(s3.put_object, **target, IfNoneMatch="*") == "PreconditionFailed"


def test_a_fault_hits_only_the_requests_that_it_names(bucket, s3):
    bucket.put_many(["a.tif", "b.tif"], "data")
    bucket.fault("slowdown", key="a*", skip=1, times=2)

    for key in ["a.tif", "b.tif"] * 4:
        with suppress(ClientError):
            s3.get_object(Bucket=bucket.name, Key=key)["Body"].read()

    assert [r.status for r in bucket.log()] == [200, 200, 503, 200, 503, 200, 200, 200]


@pytest.mark.parametrize(
    ("action", "raised", "status"),
    [
        ("reset", ConnectionClosedError, 0),
        ("cut", ResponseStreamingError, 200),
        ("stall", ReadTimeoutError, 0),
        ("stall_body", ReadTimeoutError, 200),
    ],
)
def test_broken_connections_are_seen_and_logged(bucket, action, raised, status):
    bucket.put("k", bytes(1000))
    bucket.fault(action)

    with connect(read_timeout_s=1) as client, pytest.raises(raised):
        client.get_object(Bucket=bucket.name, Key="k")["Body"].read()

    assert [r.status for r in bucket.log()] == [status]


def test_a_broken_listing_has_status_200(bucket):
    bucket.fault("broken_xml", kind="list")

    with urlopen(f"{bucket.endpoint}/{bucket.name}?list-type=2") as response:
        assert response.status == 200
        with pytest.raises(ElementTree.ParseError):
            ElementTree.parse(response)


def test_an_overwrite_comes_before_the_answer(bucket, s3):
    bucket.put("k", "old")
    bucket.fault("overwrite", data="new")

    assert s3.get_object(Bucket=bucket.name, Key="k")["Body"].read() == b"new"


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({}, "NoSuchKey"),
        ({"can_list": False}, "AccessDenied"),
        ({"requester_pays": True}, "AccessDenied"),
        ({"access_keys": ["another"]}, "InvalidAccessKeyId"),
        ({"expired_keys": [ACCESS_KEY]}, "ExpiredToken"),
    ],
)
def test_settings_refuse_with_the_codes_of_s3(bucket, s3, settings, code):
    bucket.configure(**settings)

    assert error_code(s3.get_object, Bucket=bucket.name, Key="absent") == code


def test_a_private_bucket_refuses_unsigned_requests(bucket):
    bucket.configure(public=False)

    with connect(signature_version=UNSIGNED) as client:
        assert error_code(client.list_objects_v2, Bucket=bucket.name) == "AccessDenied"


def test_each_prefix_has_its_own_rate(bucket, s3):
    bucket.put_many(["a/1", "b/1"])
    bucket.configure(rate_per_prefix=0.001)

    for key in ["a/1", "a/1", "b/1"]:
        with suppress(ClientError):
            s3.head_object(Bucket=bucket.name, Key=key)

    assert [r.status for r in bucket.log()] == [200, 503, 200]


def test_gdal_finds_the_region_lists_and_reads(bucket, tmp_path):
    pixels = np.arange(200 * 200, dtype="uint16").reshape(1, 200, 200)
    profile = {"width": 200, "height": 200, "count": 1, "dtype": "uint16"}
    transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
    with rasterio.open(tmp_path / "a.tif", "w", transform=transform, **profile) as dataset:
        dataset.write(pixels)
    bucket.put("d/a b+é.tif", tmp_path / "a.tif")
    bucket.configure(region="eu-west-1")

    with (
        rasterio.Env(**gdal_options(bucket.endpoint)),
        rasterio.open(f"/vsis3/{bucket.name}/d/a b+é.tif") as dataset,
    ):
        np.testing.assert_array_equal(dataset.read(), pixels)

    log = bucket.log()
    assert log[0].status == 400
    assert {r.kind for r in log} == {"list", "get"}
    assert all(r.by_gdal for r in log)


def test_minio_checks_signatures(minio):
    settings = {"endpoint_url": minio.endpoint, "aws_access_key_id": minio.access_key}

    with connect(**settings, aws_secret_access_key=minio.secret_key) as client:
        assert "Buckets" in client.list_buckets()
    with connect(**settings, aws_secret_access_key="wrong") as client:
        assert error_code(client.list_buckets) == "SignatureDoesNotMatch"
