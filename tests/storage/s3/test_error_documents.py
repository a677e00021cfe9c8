"""An error shows the store's own explanation, and no secret."""

import pytest

import rasterbatch
from rasterbatch_workers.storage.error_documents import parse_error
from tests.support.isolation import ACCESS_KEY, SECRET_KEY
from tests.support.rasters import geotiff, noise, rows

TOKEN = "the-session-token"


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_failure_quotes_the_message_without_the_keys(make_bucket, tmp_path, monkeypatch, reader):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    bucket = make_bucket(
        denial_message=f"{ACCESS_KEY} & {SECRET_KEY} with {TOKEN} lack kms:Decrypt"
    )
    bucket.put("a.tif", geotiff(noise()))
    bucket.fault("denied")

    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader)

    [failure] = rows(tmp_path, "failures")
    assert "([removed] & [removed] with [removed] lack kms:Decrypt)" in failure["message"]


@pytest.mark.parametrize(
    "secret",
    ["AKIAIOSFODNN7EXAMPLE", "Credential=id/20260101/us-east-1", "Signature=12ab", "Zm9v+/" * 9],
)
def test_what_looks_like_a_secret_is_removed_even_if_it_is_not_ours(secret):
    body = f"<Error><Message>Bad {secret}, sorry</Message><Token-0>other</Token-0></Error>"

    assert parse_error(body, "s3://b/k", ()).message == "Bad [removed], sorry"


def test_the_query_of_a_signed_url_is_removed():
    body = "<Error><Message>hunter/2 has expired</Message></Error>"

    assert parse_error(body, "https://h/a.tif?t=hunter%2F2", ()).message == "[removed] has expired"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ('5a\r\n<?xml version="1.0"?>\n<Error><Code>SlowDown</Code></Error>\r\n0\r\n', "SlowDown"),
        ("<Error><Code>SlowDown</Code><Mess", "SlowDown"),
        ("<html><p>Bad gateway</html>", ""),
        ("", ""),
    ],
)
def test_a_document_is_read_as_far_as_it_goes(body, code):
    assert parse_error(body, "s3://b/k", ()).code == code
