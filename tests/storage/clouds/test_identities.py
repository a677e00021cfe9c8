"""Our client and GDAL go to the same account with the same credentials, and to no other."""

import os
import time
from datetime import datetime
from urllib.parse import parse_qs

import pytest

import rasterbatch
from rasterbatch_workers.storage.clouds import access
from tests.inputs.loading import with_store
from tests.storage.clouds.samples import (
    MEANS,
    PIXELS,
    READERS,
    content,
    failures,
    means,
    put_samples,
    stored,
)
from tests.support.rasters import geotiff, noise

THEIRS = "https://theirs.blob.core.windows.net/box"


def to_stores(clouds):
    return [request for request in clouds.take_log() if request["kind"] != "login"]


def vrt(source, relative):
    return (
        '<VRTDataset rasterXSize="32" rasterYSize="32"><VRTRasterBand dataType="UInt16" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="{relative:d}">{source}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    ).encode()


def test_gdal_reads_gcs_with_the_login_of_gcloud(clouds, tmp_path):
    put_samples(clouds, "gs://box")

    rasterbatch.run(source="gs://box", out=tmp_path, reader="gdal", requester_pays=True)

    assert means(tmp_path) == MEANS
    for request in to_stores(clouds):
        assert request["headers"]["authorization"].startswith("Bearer secret-")
        assert request["headers"]["x-goog-user-project"] == "our-project"


def test_credentials_that_only_gdal_knows_still_read_gcs(clouds, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CONFIG", os.devnull)
    monkeypatch.delenv("GS_NO_SIGN_REQUEST")
    monkeypatch.setenv("GS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("GS_SECRET_ACCESS_KEY", "key")

    rasterbatch.run(manifest=put_samples(clouds, "gs://box"), out=tmp_path)

    assert means(tmp_path) == MEANS


def test_without_a_login_to_gcs_the_error_says_how_to_get_one(clouds, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CONFIG", os.devnull)

    with pytest.raises(rasterbatch.InputError, match=r"401.*Anonymous caller.*gcloud auth"):
        rasterbatch.run(source="gs://box", out=tmp_path)

    assert clouds.take_counts()["list"] == 1


def test_anonymous_sends_no_credentials_and_asks_for_none(clouds, root, tmp_path):
    clouds.configure(public=True)
    put_samples(clouds, root)

    rasterbatch.run(source=root, out=tmp_path, anonymous=True)

    assert means(tmp_path) == MEANS
    for request in clouds.take_log():
        assert request["kind"] != "login"
        assert "authorization" not in request["headers"]
        assert "sig=" not in request["url"]


@pytest.mark.parametrize(
    "source",
    [
        "abfss://box@theirs.dfs.core.windows.net/",
        "abfs://theirs.dfs.core.windows.net/box",
        "az://box@theirs",
    ],
)
@pytest.mark.parametrize("configured_by", ["name", "connection string"])
def test_the_account_in_a_uri_is_the_one_that_is_read(
    clouds, azure_identity, tmp_path, monkeypatch, source, configured_by
):
    if configured_by == "connection string":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=ours;AccountKey=a2V5")
    put_samples(clouds, THEIRS)
    for name in PIXELS:
        clouds.put(f"az://box/{name}", geotiff(noise(seed=1)))

    rasterbatch.run(source=source, out=tmp_path)

    assert means(tmp_path) == MEANS
    for request in to_stores(clouds):
        assert request["url"].startswith(THEIRS)
        assert "sig=" not in request["url"]


@READERS
def test_one_run_reads_the_same_name_from_two_accounts(clouds, azure_identity, tmp_path, reader):
    clouds.put(f"{THEIRS}/a.tif", content("large.tif"))
    clouds.put("az://box/a.tif", content("small.tif"))
    manifest = ["abfss://box@theirs.dfs.core.windows.net/a.tif", "az://box/a.tif"]

    rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert means(tmp_path) == MEANS


def test_the_default_credential_of_azure_serves_both_clients(
    clouds, azure_identity, tmp_path, monkeypatch
):
    monkeypatch.delenv("AZURE_STORAGE_SAS_TOKEN")
    put_samples(clouds, "az://box")

    rasterbatch.run(source="az://box", out=tmp_path)

    assert means(tmp_path) == MEANS


def test_the_variables_of_gdal_serve_both_clients_on_azure(clouds, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", os.environ["AZURE_STORAGE_ACCOUNT_NAME"])
    monkeypatch.setenv("AZURE_STORAGE_ACCESS_TOKEN", clouds.issue_signature().rpartition("=")[2])
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.delenv("AZURE_STORAGE_SAS_TOKEN")
    put_samples(clouds, "az://box")

    rasterbatch.run(source="az://box", out=tmp_path)

    assert means(tmp_path) == MEANS


def test_a_refused_signature_is_explained_and_not_shown(clouds, tmp_path):
    manifest = put_samples(clouds, "az://box")
    clouds.configure(tokens={})

    failed = failures(tmp_path, manifest=manifest)

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert all("has not expired" in row["message"] for row in failed)
    assert "secret-" not in stored(tmp_path)


@pytest.mark.parametrize(
    ("uri", "advice"),
    [("az://box/a", "has no account"), ("abfss://box@a.dfs.example.org/a", "not a host of Azure")],
)
def test_a_uri_without_a_usable_account_is_refused(clouds, monkeypatch, uri, advice):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")

    with pytest.raises(rasterbatch.InputError, match=advice):
        with_store(lambda store: store.stat(uri))

    assert clouds.take_log() == []


def test_a_token_of_gcs_is_replaced_before_it_expires(clouds, monkeypatch):
    monkeypatch.setattr(access, "_renewal_time", lambda *_: time.time())
    clouds.configure(token_lifetime_s=280)
    clouds.put("gs://box/a", b"x")

    async def twice(store):
        await store.stat("gs://box/a")
        await store.stat("gs://box/a")

    with_store(twice)

    assert len({request["headers"]["authorization"] for request in to_stores(clouds)}) == 2


def test_a_vrt_reads_the_files_beside_it(clouds, root, tmp_path):
    clouds.put(f"{root}/small.tif", content("small.tif"))
    clouds.put(f"{root}/a.vrt", vrt("small.tif", relative=True))

    rasterbatch.run(manifest=[f"{root}/a.vrt"], out=tmp_path)

    assert means(tmp_path) == pytest.approx([PIXELS["small.tif"].mean()])


def test_the_token_of_gcs_goes_to_no_other_host(clouds, tmp_path):
    clouds.configure(public=True)
    manifest = [*put_samples(clouds, "gs://box"), *put_samples(clouds, THEIRS)]

    rasterbatch.run(manifest=manifest, out=tmp_path, reader="gdal", concurrency=1)

    for request in to_stores(clouds):
        assert ("authorization" in request["headers"]) is not request["url"].startswith(THEIRS)


@pytest.mark.parametrize("driver", ["/vsicurl/", "/vsicurl_streaming/", ""])
@pytest.mark.parametrize("login", ["gcs", "azure-sas", "azure-token"])
def test_a_host_that_a_nested_vrt_names_gets_no_token(clouds, tmp_path, monkeypatch, login, driver):
    root = "gs://box" if login == "gcs" else "az://box"
    if login == "azure-token":
        monkeypatch.delenv("AZURE_STORAGE_SAS_TOKEN")
        token = clouds.issue_signature().partition("sig=")[2]
        monkeypatch.setenv("AZURE_STORAGE_ACCESS_TOKEN", token)
    clouds.configure(public=True)
    clouds.put(f"{THEIRS}/small.tif", content("small.tif"))
    clouds.put(f"{root}/inner.vrt", vrt(f"{driver}{THEIRS}/small.tif", relative=False))
    clouds.put(f"{root}/outer.vrt", vrt("inner.vrt", relative=True))

    rasterbatch.run(manifest=[f"{root}/outer.vrt"], out=tmp_path)

    sent = to_stores(clouds)
    assert any(request["url"].startswith(THEIRS) for request in sent)
    for request in sent:
        assert ("secret-" in str(request)) is not request["url"].startswith(THEIRS)


def test_a_vrt_reads_another_bucket_with_the_token_of_gcs(clouds, tmp_path):
    clouds.put("gs://other/small.tif", content("small.tif"))
    clouds.put("gs://box/a.vrt", vrt("/vsigs/other/small.tif", relative=False))

    rasterbatch.run(manifest=["gs://box/a.vrt"], out=tmp_path)

    assert means(tmp_path) == pytest.approx([PIXELS["small.tif"].mean()])


def test_a_long_vrt_reads_the_files_beside_it(clouds, tmp_path):
    clouds.put("gs://box/small.tif", content("small.tif"))
    clouds.put("gs://box/a.vrt", vrt("small.tif", relative=True) + b" " * 2**21)

    rasterbatch.run(manifest=["gs://box/a.vrt"], out=tmp_path)

    assert means(tmp_path) == pytest.approx([PIXELS["small.tif"].mean()])


def test_a_signature_from_a_key_is_given_up_before_a_faster_clock_refuses_it(clouds, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")

    access = with_store(
        lambda store: store.connections.authorizer("az://box/a").access("az://box/a", store.meter)
    )

    # Azure accepts a request that is signed with the key itself from a clock 15 minutes behind.
    refused_at = datetime.fromisoformat(parse_qs(access.sas)["se"][0]).timestamp()
    assert refused_at - access.expires_at >= 15 * 60 - 1
