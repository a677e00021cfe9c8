"""Planetary Computer's assets are signed when they are read, and nobody else's are."""

import json
import time
from pathlib import Path

import pytest

import rasterbatch
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.storage.clouds.planetary_hrefs import is_planetary_item
from tests.inputs.loading import with_store
from tests.storage.clouds.samples import (
    MEANS,
    NODATA_9,
    READERS,
    failures,
    means,
    put_samples,
    stored,
)
from tests.support.clouds import counts
from tests.support.rasters import TILED, geotiff, large, rows

KNOWN = "https://sentinel2l2a01.blob.core.windows.net/sentinel2-l2"
UNKNOWN = "https://newcollection.blob.core.windows.net/box"
CATALOGUE = "https://planetarycomputer.microsoft.com/api/stac/v1/"
SERVICE = "https://planetarycomputer.microsoft.com/api/sas/v1/token"


def items(folder, manifest, relation="root"):
    features = [
        {
            "type": "Feature",
            "stac_version": "1.0.0",
            "id": str(number),
            "geometry": None,
            "properties": {"datetime": "2024-01-01T00:00:00Z"},
            "links": [{"rel": relation, "href": CATALOGUE}],
            "assets": {"data": {"href": row["uri"], "type": "image/tiff"}},
        }
        for number, row in enumerate(manifest)
    ]
    path = folder / "items.json"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def token_requests(log):
    return [request for request in log if "planetarycomputer" in request["url"]]


@READERS
def test_items_are_signed_without_an_option_and_stay_unsigned(clouds, tmp_path, reader):
    manifest, out = put_samples(clouds, UNKNOWN), tmp_path / "out"

    record = rasterbatch.run(manifest=items(tmp_path, manifest), out=out, reader=reader)

    assert means(out) == MEANS
    assert [row["uri"] for row in rows(out)] == [row["uri"] for row in manifest]
    assert "secret-" not in stored(out)
    log = clouds.take_log()
    assert record["requests"] == counts(log)
    # The scheduler fetches one token for its checks, and the worker one for all of its reads.
    assert [request["url"] for request in token_requests(log)] == [
        f"{SERVICE}/newcollection/box"
    ] * 2


def test_an_index_of_items_holds_no_token_and_can_be_run(clouds, tmp_path):
    index, out = tmp_path / "index.json", tmp_path / "out"
    manifest = items(tmp_path, put_samples(clouds, UNKNOWN))
    rasterbatch.build_manifest(manifest=manifest, out=index, level="index")

    rasterbatch.run(manifest=index, out=out)

    assert means(out) == MEANS
    assert "sig=" not in index.read_text()
    assert rasterbatch.run(manifest=index, out=out, verify=True)["objects"]["skipped"] == 2


def test_a_sidecar_of_an_asset_is_signed_too(clouds, tmp_path):
    pixels = large()
    pixels[:, :512] = 9
    clouds.put(f"{KNOWN}/a b.tif", geotiff(pixels, **TILED))
    clouds.put(f"{KNOWN}/a b.tif.aux.xml", NODATA_9)

    record = rasterbatch.run(manifest=[f"{KNOWN}/a%20b.tif"], out=tmp_path)

    assert means(tmp_path) == pytest.approx([pixels[pixels != 9].mean()])
    assert record["opened"] == {"vsiaz": 1}


def test_the_name_of_a_users_own_container_is_not_sent_to_the_service(clouds, tmp_path):
    manifest = items(tmp_path, put_samples(clouds, UNKNOWN), relation="derived_from")

    failed = failures(tmp_path / "out", manifest=manifest)

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert token_requests(clouds.take_log()) == []


@READERS
@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_token_that_is_refused_during_a_read_is_replaced(clouds, tmp_path, reader, after):
    manifest = put_samples(clouds, KNOWN)
    clouds.fault("large.tif?", after=after, times=1, revoke=True)

    record = rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert means(tmp_path) == MEANS
    assert record["retries"] >= 1
    log = clouds.take_log()
    assert (record["requests"], len(token_requests(log))) == (counts(log), 3)


def test_a_token_is_replaced_before_it_expires(clouds):
    clouds.configure(token_lifetime_s=3)
    clouds.put(f"{KNOWN}/a", b"x")

    async def twice(store):
        await store.read(f"{KNOWN}/a")
        time.sleep(1.6)  # noqa: ASYNC251 (nothing else runs on this loop)
        await store.read(f"{KNOWN}/a")
        return store.meter.usage.retries

    assert with_store(twice) == 0
    assert len(token_requests(clouds.take_log())) == 2


@READERS
@pytest.mark.parametrize("expiry", ["2020-01-01T00%3A00%3A00Z", "2999-01-01"])
def test_an_href_whose_token_no_longer_works_is_signed_again(clouds, tmp_path, reader, expiry):
    query = f"?se={expiry}&sp=rl&sig=old"
    manifest = [row | {"uri": row["uri"] + query} for row in put_samples(clouds, KNOWN)]

    rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert means(tmp_path) == MEANS
    assert len(token_requests(clouds.take_log())) == 1


def test_an_href_whose_token_works_is_read_with_it(clouds, tmp_path):
    query = "?" + clouds.issue_signature()
    manifest = [row | {"uri": row["uri"] + query} for row in put_samples(clouds, KNOWN)]

    rasterbatch.run(manifest=manifest, out=tmp_path)

    assert (means(tmp_path), token_requests(clouds.take_log())) == (MEANS, [])


def test_the_settings_of_the_sdk_are_followed_and_throttling_is_retried(clouds, monkeypatch):
    monkeypatch.setenv("PC_SDK_SAS_URL", "https://planetarycomputer.microsoft.com/other")
    monkeypatch.delenv("PC_SDK_SUBSCRIPTION_KEY")
    (folder := Path.home() / ".planetarycomputer").mkdir()
    (folder / "settings.env").write_text("PC_SDK_SUBSCRIPTION_KEY='our-key'\n")
    clouds.put(f"{KNOWN}/a", b"x")
    clouds.fault("/other/", 429, times=1)

    assert with_store(lambda store: store.read(f"{KNOWN}/a")).data == b"x"

    _, asked, read = clouds.take_log()
    assert asked["url"].endswith("/other/sentinel2l2a01/sentinel2-l2")
    assert asked["headers"]["ocp-apim-subscription-key"] == "our-key"
    assert "our-key" not in str(read)


def test_a_public_container_without_a_token_is_read_unsigned(clouds, tmp_path):
    clouds.configure(public=True)
    clouds.fault("/token/", 404)

    rasterbatch.run(manifest=put_samples(clouds, KNOWN), out=tmp_path)

    assert means(tmp_path) == MEANS


def test_a_refusal_of_the_service_is_denied_with_a_remedy(clouds, tmp_path):
    clouds.fault("/token/", 403)

    failed = failures(tmp_path, manifest=put_samples(clouds, KNOWN))

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert all("PC_SDK_SUBSCRIPTION_KEY" in row["message"] for row in failed)


def test_a_lack_of_permission_is_denied_without_a_new_token(clouds, tmp_path):
    clouds.fault(".tif?", 403, "AuthorizationPermissionMismatch")

    failed = failures(tmp_path, manifest=put_samples(clouds, KNOWN), probe_sidecars=False)

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert len(token_requests(clouds.take_log())) == 1


def test_published_items_are_recognised(shared_data):
    for path in (shared_data / "stac-geoparquet").glob("*-pc.json"):
        published = json.loads(path.read_text())
        assert all(
            map(is_planetary_item, published if isinstance(published, list) else [published])
        )


@pytest.mark.parametrize(
    ("status", "message"),
    [(302, "https://theirs.blob.core.windows.net/box/a"), (403, "The key 0123abcd is unknown.")],
)
def test_the_subscription_key_goes_to_no_other_host_and_into_no_message(
    clouds, monkeypatch, status, message
):
    monkeypatch.setenv("PC_SDK_SUBSCRIPTION_KEY", "0123abcd")
    clouds.fault("planetarycomputer", status, "Refused", message)

    with pytest.raises(ObjectError) as raised:
        with_store(lambda store: store.stat("https://naipeuwest.blob.core.windows.net/box/a"))

    assert "0123abcd" not in str(raised.value)
    assert [sent["url"] for sent in clouds.take_log() if "theirs" in sent["url"]] == []
