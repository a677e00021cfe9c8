"""Buckets are addressed as botocore addresses them. No request is sent."""

import asyncio

import pytest

from rasterbatch_workers.storage.s3.access import AccessResolver, S3Options


@pytest.mark.parametrize(("endpoint", "in_host"), [(None, True), ("http://127.0.0.1:1", False)])
def test_only_aws_itself_has_the_bucket_in_the_host_name(monkeypatch, endpoint, in_host):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    resolver = AccessResolver(S3Options(endpoint_url=endpoint, anonymous=True))

    assert asyncio.run(resolver(None)).virtual_hosting is in_host
