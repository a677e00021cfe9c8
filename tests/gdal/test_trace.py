"""The installed GDAL still words its debug messages as `gdal/trace.py` expects."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.gdal.threads import gdal_environment
from rasterbatch_workers.gdal.trace import Trace
from tests.support.wire import wire_server

CHANGED = "GDAL's debug messages have changed their form; adapt gdal/trace.py"


def read_traced(uri, options):
    """Return the trace of a read through GDAL, its GETs, and the text of its error, if any."""
    meter = Meter()
    trace = Trace(uri, meter, lambda: False)

    def read():
        with gdal_environment():
            capi.set_options(options)
            with trace, capi.Handle(settings.vsi_path(uri)) as file:
                if file:
                    file.read(6)

    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(read).exception()
    assert error is None or isinstance(error, ObjectError)
    return trace, meter.usage.requests["get"], str(error or "")


@pytest.fixture
def s3_options(s3_server):
    return {
        "AWS_S3_ENDPOINT": s3_server.endpoint.removeprefix("http://"),
        "AWS_HTTPS": "NO",
        "AWS_VIRTUAL_HOSTING": "FALSE",
        "AWS_NO_SIGN_REQUEST": "YES",
    }


def test_requests_and_the_headers_of_answers_are_reported(bucket, s3_options):
    bucket.put("a", b"pixels")

    trace, gets, error = read_traced(bucket.uri("a"), s3_options)

    assert (gets, trace.responses, trace.size, error) == (1, 1, 6, ""), CHANGED
    assert trace.etag, CHANGED


def test_the_status_and_the_body_of_a_refusal_are_reported(bucket, s3_options):
    *_, error = read_traced(bucket.uri("absent"), s3_options)

    assert "HTTP 404 NoSuchKey" in error, CHANGED


def test_a_broken_transfer_is_reported():
    with wire_server() as origin:
        *_, error = read_traced(f"{origin}/dropped", {})

    assert "Empty reply" in error, CHANGED
