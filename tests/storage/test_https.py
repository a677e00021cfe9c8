"""Stores behind a private certificate authority or a proxy, for our client and GDAL's alike."""

import pytest

import rasterbatch
from tests.support.isolation import closed_address
from tests.support.rasters import TILED, geotiff, large, noise, rows
from tests.support.relay import https_relay

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
PIXELS = {"large.tif": large(), "small.tif": noise(0, (1, 64, 64))}


@pytest.fixture(scope="module")
def relay(s3_server, tmp_path_factory):
    with https_relay(s3_server.endpoint, tmp_path_factory.mktemp("relay")) as started:
        yield started


@pytest.fixture
def secured(bucket, relay, monkeypatch):
    """A bucket with one object that is opened remotely and one that is fetched whole."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    for key, pixels in PIXELS.items():
        bucket.put(key, geotiff(pixels, **TILED))
    return bucket


def assert_read_and_counted(bucket, record, out):
    assert {row["uri"]: row["max"] for row in rows(out)} == {
        bucket.uri(key): pixels.max() for key, pixels in PIXELS.items()
    }
    assert record["requests"] == bucket.counts()
    assert record["bytes_read"] == sum(request.bytes_sent for request in bucket.log())


@READERS
@pytest.mark.parametrize("name", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_every_client_trusts_the_bundle_that_botocore_would(
    secured, relay, tmp_path, monkeypatch, reader, name
):
    monkeypatch.setenv(name, str(relay.ca_bundle))

    record = rasterbatch.run(secured.uri(), out=tmp_path, reader=reader)

    assert_read_and_counted(secured, record, tmp_path)


@READERS
def test_an_unknown_authority_is_refused_with_the_remedy(secured, tmp_path, reader):
    manifest = [{"uri": secured.uri(key), "size": len(secured.get(key))} for key in PIXELS]

    with pytest.raises(rasterbatch.BatchError):
        rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert ["AWS_CA_BUNDLE" in row["message"] for row in rows(tmp_path, "failures")] == [True] * 2
    assert secured.log() == []


@pytest.mark.parametrize("name", ["absent.pem", "notes.txt"])
def test_an_unusable_bundle_is_named(secured, tmp_path, monkeypatch, name):
    (tmp_path / "notes.txt").write_text("no certificate")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / name))

    with pytest.raises(rasterbatch.InputError, match=name):
        rasterbatch.run(secured.uri(), out=tmp_path / "out")


def test_the_platform_settings_name_the_bundle_in_full(secured, relay, monkeypatch):
    monkeypatch.chdir(relay.ca_bundle.parent)
    monkeypatch.setenv("AWS_CA_BUNDLE", relay.ca_bundle.name)

    values = {each["name"]: each["value"] for each in rasterbatch.platform_settings()["settings"]}

    assert values["GDAL_CURL_CA_BUNDLE"] == str(relay.ca_bundle)


@READERS
def test_a_proxy_carries_all_requests_and_its_tunnels_are_not_counted(
    secured, relay, tmp_path, monkeypatch, reader
):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(relay.ca_bundle))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{closed_address()}")
    monkeypatch.setenv("HTTPS_PROXY", relay.proxy)

    record = rasterbatch.run(secured.uri(), out=tmp_path, reader=reader)

    assert_read_and_counted(secured, record, tmp_path)


def test_an_exempt_host_goes_past_the_proxy(secured, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(relay.ca_bundle))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{closed_address()}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    record = rasterbatch.run(secured.uri(), out=tmp_path)

    assert_read_and_counted(secured, record, tmp_path)


def test_a_netrc_file_does_not_displace_the_signature(secured, relay, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(relay.ca_bundle))
    monkeypatch.setenv("HTTPS_PROXY", relay.proxy)

    record = rasterbatch.run(secured.uri(), out=tmp_path / "out")

    assert_read_and_counted(secured, record, tmp_path / "out")


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [
        ("127.0.0.1:9000", "must be http://"),
        ("http://", "and a host"),
        ("http://127.0.0.1:99999", "Port out of range"),
        ("http://me:hunter2@127.0.0.1:1", "no login"),
    ],
)
def test_a_mistaken_endpoint_is_named(tmp_path, endpoint, cause):
    with pytest.raises(rasterbatch.InputError, match=cause) as raised:
        rasterbatch.run("s3://bucket/", out=tmp_path, endpoint_url=endpoint)

    assert "hunter2" not in str(raised.value)
