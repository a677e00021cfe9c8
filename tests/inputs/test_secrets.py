"""A URL's query, fragment and login are secret unless they are known to be harmless."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies

import rasterbatch
from rasterbatch.planning import hashing
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from tests.support.rasters import geotiff, noise, records, rows
from tests.support.website import SECRET, website

PIECES = [*"?#&=@:/ \n'\"a.,", "https://", "h/a.tif", "sig=", "v=1", "0123456789abcdef", "s3://"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "a.tif").write_bytes(geotiff(np.ones((1, 4, 4), "uint8")))
    with website(folder) as site:
        yield site.url("plain", "a.tif")


@pytest.mark.parametrize("around", ["{}", "{}: missing", "cannot open '{}' (404)", "/vsicurl/{}"])
@pytest.mark.parametrize(
    "template",
    [
        "https://h/a.tif?code={}",
        "HTTPS://h/a.tif?{}",
        "https://h/a.tif#{}",
        "https://h/a b.tif?v=1&pwd={}",
        "https://h/get?name=my new file&code={}",
        "https://h/get?url=https://other/a.tif&code={}",
        'https://h/get?name="a"&code={}',
        "https://me:#{}@h/a.tif?v=1",
        "https://h/" + "a" * 5000 + "?code={}",
    ],
    ids=lambda template: template[-30:],
)
def test_no_secret_is_left_and_the_text_around_a_url_is_kept(template, around):
    url = template.format(SECRET)

    assert SECRET not in redact(url)
    assert redact(around.format(url)) == around.format(redact(url))


@pytest.mark.parametrize("start", ["get?id=", "a.tif?band=", "a.tif?version=", "a.tif?scene=x"])
def test_a_query_that_may_select_the_object_keeps_urls_apart(start):
    assert redact(f"https://h/{start}1") != redact(f"https://h/{start}2")


@pytest.mark.parametrize("text", ["s3://b/a?x=1#2", "/a?x=1", "https://h/a and s3://b/a?x=1"])
def test_keys_and_paths_are_not_urls(text):
    assert redact(text) == text


@given(strategies.lists(strategies.sampled_from(PIECES), max_size=12).map("".join))
def test_redacting_again_changes_nothing(text):
    once = redact(f"https://{text}")

    assert redact(once) == once


@pytest.mark.parametrize("piece", ["https://", "https://h?a ", "?", " &a", "a:", "key", "/a."])
def test_a_long_text_is_redacted_without_backtracking(piece):
    assert redact("https://h/" + piece * 50_000 + "?a").startswith("https://h/")


def test_no_secret_of_a_manifest_is_stored(url, tmp_path):
    link = f"https://h/a?ticket={SECRET}"
    extra_columns = {"note": f"see {link} today", "links": [{"href": link}]}
    uris = [f"{url}?code=a {SECRET}", f"{url}?{SECRET}", f"{url}.gone?code={SECRET}"]

    rasterbatch.run(
        manifest=[{"uri": uri, **extra_columns} for uri in uris], out=tmp_path, processes=0
    )

    assert [row["note"] for row in rows(tmp_path)] == [f"see {redact(link)} today"] * 2
    assert SECRET not in str([records(tmp_path), rows(tmp_path), rows(tmp_path, "failures")])


def test_urls_inside_a_map_are_redacted():
    column = pa.array([[("a", "https://h/a.tif?sig=x")]], pa.map_(pa.string(), pa.string()))

    assert hashing.redact_uris(column).to_pylist() == [[("a", "https://h/a.tif")]]


def test_a_folder_that_holds_an_unredacted_url_gets_no_second_row(url, tmp_path, monkeypatch):
    job = {"manifest": [f"{url}?id=1"], "out": tmp_path, "processes": 0}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(hashing, "redact_uris", lambda uris: uris)
        rasterbatch.run(**job)

    with pytest.raises(InputError, match=r"rows would be repeated.*--overwrite"):
        rasterbatch.run(**job)
    rasterbatch.run(**job, overwrite=True)
    rasterbatch.run(**job)

    assert [row["uri"] for row in rows(tmp_path)] == [redact(f"{url}?id=1")]


def test_a_source_that_is_a_url_leaves_no_listing_with_its_query(bucket, tmp_path):
    bucket.put("a.tif", geotiff(noise()))
    bucket.configure(public=True)

    record = rasterbatch.run(f"{bucket.endpoint}/{bucket.name}/a.tif?code=hunter2", out=tmp_path)

    assert (record["rows"], record["discovery"]["saved_listing"]) == (1, None)
    assert not (tmp_path / "_manifests/listing.parquet").exists()
