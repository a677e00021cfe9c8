"""Single calls to GCS and Azure: their requests, preconditions and errors."""

import asyncio
import sys

import pytest

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.storage import retry, sidecars
from rasterbatch_workers.storage.backend import ABSENT, Span
from tests.inputs.loading import with_store

ODD_KEYS = ["a b.tif", "a+b.tif", "a#b.tif", "a%20b.tif", "a?b.tif", "a&b.tif", "é/ü.tif", "a//b"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY_S", 0.001)
    monkeypatch.setattr(retry, "_MAX_DELAY_S", 0.001)


def error_of(call):
    with pytest.raises(ObjectError) as raised:
        with_store(call)
    return raised.value


def test_every_call_is_one_request_and_all_agree_on_the_version(clouds, root):
    async def calls(store):
        for key in ODD_KEYS:
            uri = f"{root}/{key}"
            version = await store.write(uri, b"pixels")
            assert await store.read(uri, Span(1, 4), etag=version) == (b"ixe", 6, version)
            assert (await store.stat(uri))[:3] == (uri, 6, version)
            assert [entry[:3] for entry in await store.descendants(f"{root}/")] == [
                (uri, 6, version)
            ]
            await store.delete(uri)
        return dict(store.meter.usage.requests)

    counted = with_store(calls)

    assert counted == clouds.take_counts() == dict.fromkeys(counted, len(ODD_KEYS))


def test_of_simultaneous_conditional_writes_exactly_one_succeeds(clouds, root):
    async def race(store, over):
        writes = [store.write(f"{root}/lock", b"%d" % n, etag=over) for n in range(8)]
        ends = await asyncio.gather(*writes, return_exceptions=True)
        (version,) = [end for end in ends if isinstance(end, str)]
        assert [end.reason for end in ends if end is not version] == [Reason.CHANGED] * 7
        return version

    with_store(race, with_store(race, ABSENT))

    assert {kind: n for kind, n in clouds.take_counts().items() if n} == {"put": 16}


def test_a_read_of_another_version_is_refused_by_the_store(clouds, root):
    old = with_store(lambda store: store.write(f"{root}/a", b"old"))
    clouds.put(f"{root}/a", b"new")

    error = error_of(lambda store: store.read(f"{root}/a", etag=old))

    assert error.reason is Reason.CHANGED
    assert "412" in error.detail


def test_a_page_that_fails_is_repeated_alone(clouds, root):
    uris = [f"{root}/p/{number}/a.tif" for number in range(6)]
    for uri in uris:
        clouds.put(uri, b"x")
    clouds.configure(page_size=2)
    clouds.fault("prefix=p/", 500, after=1, times=1)

    entries = with_store(lambda store: store.descendants(f"{root}/p/"))

    assert [entry.uri for entry in entries] == uris
    assert clouds.take_counts()["list"] == 4


def test_a_404_for_a_later_page_does_not_end_a_listing(clouds, root):
    for number in range(4):
        clouds.put(f"{root}/p/{number}", b"x")
    clouds.configure(page_size=2)
    clouds.fault("prefix=p/", 404, "notFound", after=1)

    assert error_of(lambda store: store.children(f"{root}/p")).reason is Reason.UNAVAILABLE


@pytest.mark.parametrize("label", ["hdi_isfolder", "Hdi_isfolder", "is_directory"])
def test_a_blob_that_marks_a_folder_is_not_an_object(clouds, label):
    clouds.put("az://box/p/scene.tif", b"")
    clouds.put("az://box/p/scene.tif/a.tif", b"x")
    clouds.configure(
        metadata={"p/scene.tif": {label: "true"}, "p/scene.tif/a.tif": {label: "false"}}
    )

    entries = with_store(lambda store: store.descendants("az://box/p/"))

    assert [entry.uri for entry in entries] == ["az://box/p/scene.tif/a.tif"]
    assert error_of(lambda store: store.stat("az://box/p/scene.tif")).reason is Reason.MISSING


def test_the_folders_of_a_hierarchical_namespace_are_not_objects(clouds):
    clouds.put("az://box/p/scene.tif", b"")
    clouds.put("az://box/p/scene.tif/a.tif", b"x")

    entries = with_store(lambda store: store.descendants("az://box/p/"))

    assert [entry.uri for entry in entries] == ["az://box/p/scene.tif/a.tif"]


@pytest.mark.parametrize(
    ("status", "code", "reason", "attempts", "may_be_absent"),
    [
        (400, "InvalidUri", Reason.DENIED, 1, False),
        (401, "required", Reason.DENIED, 1, False),
        (403, "forbidden", Reason.DENIED, 1, True),
        (403, "AuthenticationFailed", Reason.DENIED, 1, False),
        (403, "userRateLimitExceeded", Reason.THROTTLED, 10, False),
        (403, "dailyLimitExceeded", Reason.DENIED, 1, False),
        (403, "accountDisabled", Reason.DENIED, 1, False),
        (403, "UserProjectAccessDenied", Reason.DENIED, 1, False),
        (403, "AuthorizationFailure", Reason.DENIED, 1, False),
        (404, "notFound", Reason.MISSING, 1, True),
        (409, "PublicAccessNotPermitted", Reason.DENIED, 1, False),
        (409, "BlobArchived", Reason.ARCHIVED, 1, False),
        (429, "rateLimitExceeded", Reason.THROTTLED, 10, False),
        (500, "InternalError", Reason.UNAVAILABLE, 8, False),
        (503, "ServerBusy", Reason.THROTTLED, 10, False),
    ],
)
def test_each_answer_has_its_reason_and_attempts(
    clouds, root, status, code, reason, attempts, may_be_absent
):
    clouds.fault("a.tif", status, code, "It went wrong.")

    error = error_of(lambda store: store.stat(f"{root}/a.tif"))

    assert (error.reason, clouds.take_counts()["head"]) == (reason, attempts)
    assert f"HTTP {status} {code}" in error.detail
    if may_be_absent:
        assert with_store(sidecars.existing, [f"{root}/a.tif"]) == ()
    else:
        assert error_of(lambda store: sidecars.existing(store, [f"{root}/a.tif"])).reason is reason


@pytest.mark.parametrize(
    ("uri", "modules", "extra"),
    [("gs://box/a", ["gcsfs", "gcsfs.core"], "gcs"), ("az://box/a", ["adlfs"], "azure")],
)
def test_a_missing_extra_is_named(monkeypatch, uri, modules, extra):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(InputError, match=rf"rasterbatch\[{extra}\]"):
        with_store(lambda store: store.stat(uri))


@pytest.mark.parametrize("status", [400, 402, 405, 451])
def test_a_refused_request_to_a_plain_url_does_not_make_a_sidecar_absent(clouds, status):
    url = "https://storage.googleapis.com/box/a.tif.aux.xml"
    clouds.fault("a.tif", status, "Refused")

    assert error_of(lambda store: sidecars.existing(store, [url])).reason is Reason.DENIED
