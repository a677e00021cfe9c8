import pytest

from tests.support.fixtures import short_waits
from tests.support.isolation import SECRET_KEY
from tests.support.relay import https_relay

__all__ = ["short_waits"]

_REGIONS = ("us-east-1", "us-west-2", "eu-west-1", "af-south-1")
_SERVICES = (
    "s3",
    *(f"s3.{region}" for region in _REGIONS),
    "s3-accelerate",
    "bucket.vpce-1a2b.s3.us-west-2.vpce",
    "s3express-usw2-az1.us-west-2",
)


@pytest.fixture
def make_bucket(make_bucket):
    """A function that returns a new, private bucket which checks every signature."""

    def make(name=None, **settings):
        bucket = make_bucket(name)
        bucket.configure(**{"secret_key": SECRET_KEY, "public": False} | settings)
        return bucket

    return make


@pytest.fixture(scope="session")
def aws_proxy(s3_server, tmp_path_factory):
    hosts = [f"{start}{service}.amazonaws.com" for service in _SERVICES for start in ("", "*.")]
    with https_relay(s3_server.endpoint, tmp_path_factory.mktemp("aws"), *hosts) as relay:
        yield relay


@pytest.fixture
def aws(aws_proxy, make_bucket, monkeypatch):
    """Clients use AWS's own host names, and a proxy on loopback answers for every one of them.

    A client leaves the lookup of a name to its proxy, so nothing leaves this machine.
    """
    monkeypatch.setenv("HTTPS_PROXY", aws_proxy.proxy)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(aws_proxy.ca_bundle))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
