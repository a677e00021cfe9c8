import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import rasterbatch
from tests.support.rasters import geotiff, noise

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)<'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.text += data


def in_chromium(file):
    """Return the document as the browser holds it after loading."""
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={file.parent / 'profile'}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # It refuses to start as root otherwise.
    ]
    command = [program, *flags, "--dump-dom", file.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout


def test_a_browser_shows_markup_in_keys_as_text(bucket, tmp_path):
    good = bucket.put(f"{MARKUP}/{MARKUP}/good.tif", geotiff(noise()))
    bad = bucket.put(f"{MARKUP}/other/{MARKUP}.tif", b"no raster")
    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(bucket.uri(MARKUP), out=tmp_path / "out")

    rasterbatch.run_report(tmp_path / "out", out=tmp_path / "report.html")
    page = Page(in_chromium(tmp_path / "report.html"))

    assert good in page.text
    assert bad in page.text
    assert "polyline" in page.tags
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_a_report_names_absent_shards_and_warnings(store_record, tmp_path):
    store_record(tmp_path, shard=[1, 3], warnings=[MARKUP])

    text = Page(rasterbatch.run_report(tmp_path)).text

    assert "Absent shards: 0, 2" in text
    assert MARKUP in text


def test_a_run_that_failed_before_reading_has_a_report(tmp_path):
    with pytest.raises(rasterbatch.InputError) as raised:
        rasterbatch.run(tmp_path / "nothing", out=tmp_path / "out")

    assert str(raised.value) in Page(rasterbatch.run_report(tmp_path / "out")).text


def test_a_report_is_written_to_a_store_in_one_put(bucket, golden):
    page = rasterbatch.run_report(golden, out=bucket.uri("report.html"))

    assert [request.kind for request in bucket.log()] == ["put"]
    assert bucket.get("report.html").decode() == page
