"""Writing to stores and buckets that ask more of a PUT than plain S3 does."""

import pytest

import rasterbatch
from rasterbatch.output import locks
from rasterbatch.output.folder import Folder
from rasterbatch_workers.core.errors import ObjectError, OutputError, Reason
from rasterbatch_workers.storage.backend import ABSENT
from tests.inputs.loading import requests, with_store
from tests.support.rasters import geotiff, noise

KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/1a2b"


def write_chips(bucket, **options):
    """Make a run in which both the scheduler and a worker write."""
    bucket.put("in/a.tif", geotiff(noise()))

    record = rasterbatch.run(
        bucket.uri("in"), out=bucket.uri("out"), task="chips", grid=16, **options
    )

    assert (len(bucket.keys("out/chips/")), bucket.keys("out/_state/locks/")) == (4, [])
    assert record["requests"] == bucket.counts()


@pytest.mark.parametrize(
    "requirement", ["needs_signed_content_type", "needs_unquoted_etags", "object_lock"]
)
def test_a_run_writes_and_renews_its_lease_without_any_option(
    make_bucket, monkeypatch, requirement
):
    monkeypatch.setattr(locks, "LEASE_S", 0.0)
    bucket = make_bucket(**{requirement: True})

    write_chips(bucket)

    renewals = [r.status for r in bucket.log() if r.kind == "put" and "if-match" in r.headers]
    assert 200 in renewals
    assert renewals.count(412) == (requirement == "needs_unquoted_etags")


@pytest.mark.parametrize("unquoted", [True, False])
def test_a_lease_that_was_taken_over_cannot_be_renewed(make_bucket, monkeypatch, unquoted):
    monkeypatch.setattr(locks, "LEASE_S", 0.0)
    bucket = make_bucket(needs_unquoted_etags=unquoted)

    async def lose(store, renewals):
        lease = locks.Lease(Folder(bucket.uri("out"), store), bucket.uri(f"lease-{renewals}"))
        assert await lease.acquire()
        for _ in range(renewals):
            await lease.renew()
        bucket.put(f"lease-{renewals}", "another run")
        await lease.renew()

    for renewals in (0, 1):
        with pytest.raises(OutputError, match="taken over"):
            with_store(lose, renewals)
        assert bucket.get(f"lease-{renewals}") == b"another run"


def test_a_write_without_quotes_is_still_conditional(make_bucket):
    bucket = make_bucket(needs_unquoted_etags=True)
    # Another writer comes between the check of the ETag and the second attempt.
    bucket.fault("overwrite", kind="put", skip=2, data="theirs")

    async def write_twice(store):
        etag = await store.write(bucket.uri("k"), b"first", etag=ABSENT)
        await store.write(bucket.uri("k"), b"second", etag=etag)

    with pytest.raises(ObjectError) as raised:
        with_store(write_twice)

    assert (raised.value.reason, bucket.get("k")) == (Reason.CHANGED, b"theirs")


@pytest.mark.parametrize(("value", "header"), [("AES256", "AES256"), (KMS_KEY, "aws:kms")])
def test_writes_carry_the_encryption_header_that_a_policy_demands(make_bucket, value, header):
    bucket = make_bucket(encryption=header)

    write_chips(bucket, server_side_encryption=value)

    name = "x-amz-server-side-encryption-aws-kms-key-id"
    keys = {request.headers.get(name) for request in bucket.log() if request.kind == "put"}
    assert keys == {KMS_KEY if value == KMS_KEY else None}


def test_a_denied_write_quotes_the_store_and_names_the_option(make_bucket):
    with pytest.raises(OutputError, match=r"explicit deny.*--server-side-encryption"):
        write_chips(make_bucket(encryption="aws:kms"))


def test_an_unknown_kind_of_encryption_is_refused(make_bucket):
    with pytest.raises(rasterbatch.InputError, match="AES256"):
        write_chips(make_bucket(), server_side_encryption="yes")


@pytest.mark.parametrize("fault", ["slowdown", "500", "reset", "cut"])
@pytest.mark.parametrize("kind", ["put", "head", "get", "list", "delete"])
def test_the_libraries_add_no_attempts_of_their_own(make_bucket, kind, fault):
    bucket = make_bucket()
    bucket.fault(fault, kind=kind, times=3)

    async def use(store):
        await store.write(uri := bucket.uri("folder/k"), b"data")
        found = (await store.stat(uri)).size, (await store.read(uri)).data
        listed = (await store.children(bucket.uri("folder"))).entries
        await store.delete(uri)
        assert (found, [entry.uri for entry in listed]) == ((4, b"data"), [uri])
        return store.meter.usage

    usage = with_store(use)

    assert (usage.requests, usage.retries) == (requests(bucket), 3)
    assert usage.requests[kind] == 4


def test_a_broken_listing_of_a_folder_is_repeated(make_bucket):
    bucket = make_bucket()
    uri = bucket.put("folder/k", "data")
    bucket.fault("broken_xml", kind="list")

    page = with_store(lambda store: store.children(bucket.uri("folder")))

    assert ([entry.uri for entry in page.entries], requests(bucket)) == ([uri], {"list": 2})
