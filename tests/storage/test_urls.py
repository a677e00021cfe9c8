"""Rasters behind plain URLs: what GDAL can read, both readers can, and no secret is kept."""

import numpy as np
import pytest

import rasterbatch
from rasterbatch_workers.core.redaction import redact
from tests.support.rasters import TILED, geotiff, large, noise, records, rows
from tests.support.website import SECRET, website

READERS = pytest.mark.parametrize("reader", ["auto", "gdal"])
PIXELS = {"large.tif": large(), "small.tif": noise(0, (1, 64, 64))}
NODATA_9 = (
    '<PAMDataset><PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand></PAMDataset>'
)


@pytest.fixture(scope="module")
def started_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, pixels in PIXELS.items():
        (folder / name).write_bytes(geotiff(pixels, **TILED))
    (folder / "cut.tif").write_bytes((folder / "large.tif").read_bytes()[:300_000])
    (folder / "masked.tif").write_bytes(geotiff(np.array([[[5, 9]]], "uint8")))
    (folder / "masked.tif.aux.xml").write_text(NODATA_9)
    with website(folder) as started:
        yield started


@pytest.fixture
def site(started_site, tmp_path_factory, monkeypatch):
    """The site, for a user whose .netrc has the login to it."""
    home = tmp_path_factory.mktemp("home")
    (home / ".netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("NETRC", raising=False)
    started_site.take_counts()
    return started_site


def sized(site, habit, name, query=""):
    return {"uri": site.url(habit, name) + query, "size": (site.folder / name).stat().st_size}


def means(out):
    return [row["mean"] for row in rows(out)]


def stored(out):
    return str([records(out), rows(out), rows(out, "failures")])


@READERS
@pytest.mark.parametrize("habit", ["plain", "no-head", "to-signed", "basic", "bearer", "cookie"])
def test_a_site_that_gdal_can_read_is_read_and_counted(site, tmp_path, monkeypatch, reader, habit):
    if habit == "bearer":
        monkeypatch.setenv("GDAL_HTTP_HEADERS", f"Authorization: Bearer {SECRET}")
    monkeypatch.setenv("GDAL_HTTP_COOKIEFILE", str(tmp_path / "cookies"))
    manifest = [sized(site, habit, name) for name in PIXELS]

    record = rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert means(tmp_path) == pytest.approx([pixels.mean() for pixels in PIXELS.values()])
    assert record["requests"] == site.take_counts()
    assert record["read"] == {"blocks" if reader == "auto" and habit != "bearer" else "gdal": 2}
    assert SECRET not in stored(tmp_path)


@READERS
def test_an_open_costs_one_head_and_one_get_and_leaves_nothing_cached(site, tmp_path, reader):
    for value in (1, 2):
        (site.folder / "new.tif").write_bytes(geotiff(np.full((1, 8, 8 * value), value, "uint8")))
        out = tmp_path / str(value)

        rasterbatch.run(manifest=[site.url("plain", "new.tif?v=1")], out=out, reader=reader)

        assert means(out) == [value]
        assert site.take_counts() == {"list": 0, "head": 1, "get": 1, "put": 0, "delete": 0}


@pytest.mark.parametrize("habit", ["no-head", "to-signed", "basic"])
def test_a_sidecar_is_found_where_a_bare_head_is_refused(site, tmp_path, habit):
    rasterbatch.run(manifest=[sized(site, habit, "masked.tif")], out=tmp_path)

    assert means(tmp_path) == [5]


def test_a_named_sidecar_behind_an_unknown_login_does_not_pass_for_absent(
    site, tmp_path, monkeypatch
):
    monkeypatch.setenv("GDAL_HTTP_HEADERS", f"Authorization: Bearer {SECRET}")
    manifest = [site.url("bearer", name) for name in ("masked.tif", "masked.tif.aux.xml")]

    with pytest.raises(rasterbatch.RunFailed, match=r"aux\.xml.*401"):
        rasterbatch.run(manifest=manifest, out=tmp_path)


def test_the_cache_serves_a_url_that_is_signed_for_get_alone(site, tmp_path):
    manifest = [site.url("signed", f"large.tif?X-Amz-Expires=900&X-Amz-Signature={SECRET}")]

    for out in ("first", "second"):
        record = rasterbatch.run(manifest=manifest, out=tmp_path / out, cache=tmp_path / "cache")

    assert record["read"] == {"cache": 1}
    assert means(tmp_path / "second") == pytest.approx([large().mean()])


def test_endless_redirects_fail_and_are_counted(site, tmp_path):
    with pytest.raises(rasterbatch.RunFailed) as failure:
        rasterbatch.run(manifest=[sized(site, "loop", "small.tif")], out=tmp_path)

    assert failure.value.record["requests"] == site.take_counts()


@READERS
@pytest.mark.parametrize("query", [f"?sig={SECRET}", f"?sig=a/{SECRET}"])
def test_gdals_complaint_does_not_quote_the_query(site, tmp_path, reader, query):
    with pytest.raises(rasterbatch.RunFailed, match="corrupt") as failure:
        rasterbatch.run(
            manifest=[site.url("plain", "cut.tif") + query], out=tmp_path, reader=reader
        )

    assert SECRET not in str(failure.value) + stored(tmp_path)


def test_objects_that_only_a_secret_query_tells_apart_are_each_read_once(site, tmp_path):
    urls = [site.url("plain", f"download?token={SECRET}&key={name}") for name in PIXELS]

    rasterbatch.run(manifest=urls[:1], out=tmp_path)
    record = rasterbatch.run(manifest=urls, out=tmp_path)

    assert (record["objects"]["ok"], record["objects"]["skipped"]) == (1, 1)
    assert sorted(means(tmp_path)) == pytest.approx(sorted(p.mean() for p in PIXELS.values()))
    assert SECRET not in stored(tmp_path)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("https://h/a.tif?sv=1&sig=x", "https://h/a.tif"),
        ("https://h/a b.tif?sig=x", "https://h/a b.tif"),
        ("https://h/a.tif?jwt=x", "https://h/a.tif"),
        ("https://h/a.tif?hdnts=exp=1~hmac=x", "https://h/a.tif"),
        ("https://h/a.tif?versionId=3", "https://h/a.tif?versionId=3"),
        ("https://h/no-extension?X-Amz-Signature=x", "https://h/no-extension"),
        ("https://h/get.php?token=x", "https://h/get.php?0a49ac2bd3127c15"),
        ("https://x@h/a.tif", "https://h/a.tif"),
        ("https://me@mail.org:x@h/a@b.tif", "https://h/a@b.tif"),
        ("abfs://box@account/a.tif", "abfs://box@account/a.tif"),
        ("s3://bucket/a?key=1.tif", "s3://bucket/a?key=1.tif"),
    ],
)
def test_the_names_under_which_output_folders_know_urls_stay_the_same(given, kept):
    assert redact(given) == redact(kept) == kept
