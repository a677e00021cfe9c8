import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import rasterbatch
from tests.results.folders import day, folder_of
from tests.support.rasters import fields, geotiff, noise, square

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


def cloudy_folder(tmp_path, shards=1, **job):
    """Run on two dates. On the second, half of the field `half` is nodata."""
    (tmp_path / "in").mkdir()
    for name, hidden_columns in (("2025-04-01", 4), ("2025-04-06", 10)):
        pixels = noise()
        pixels[..., :hidden_columns] = 0
        (tmp_path / f"in/{name}.tif").write_bytes(geotiff(pixels, nodata=0))
    shapes = {f"dark{MARKUP}": square(0, 0, 4), "half": square(8, 0, 4), "far": square(900, 0, 4)}
    job = {"template": "{date}.tif", "out": tmp_path / "out", **fields(**shapes), **job}
    for index in range(shards):
        rasterbatch.run(tmp_path / "in", shard=f"{index}/{shards}", processes=0, **job)
    return tmp_path / "out"


def share_of(window):
    return {"valid_fraction": 1 - window.pixels.mask.mean()}


@pytest.mark.parametrize("job", [{}, {"task": "chips"}, {"task": share_of}, {"shards": 2}])
def test_a_report_shows_the_clear_share_by_date_and_the_fields_with_no_value(tmp_path, job):
    page = Page(rasterbatch.run_report(cloudy_folder(tmp_path, **job)))

    assert "2025-04-01: 50%" in page.text
    assert "2025-04-06: 25%" in page.text
    assert f"no valid pixel on any date: 1\ndark{MARKUP}" in page.text
    assert "touch no raster: 1\nfar" in page.text
    assert not {"script", "img"} & set(page.tags)


def test_undated_rows_have_fields_with_no_value_but_no_dates(tmp_path):
    text = Page(rasterbatch.run_report(cloudy_folder(tmp_path, template=None) / "_runs")).text

    assert "no valid pixel on any date: 1" in text
    assert "by date" not in text


def test_a_function_without_valid_fraction_has_an_unknown_clear_share(tmp_path):
    text = Page(rasterbatch.run_report(cloudy_folder(tmp_path, task=lambda _: {"a": 1}))).text

    assert "clear share is unknown" in text
    assert "touch no raster: 1" in text


def test_a_field_counts_once_a_day_with_its_best_row(store_record, tmp_path):
    rows = {"id": [1, 1, 2, 3], "date": [day(0), day(0), day(0), None], "band": ["b1"] * 4}
    folder_of(tmp_path, [rows | {"valid_fraction": [0, 1, 0.5, None]}])
    store_record(tmp_path)

    text = Page(rasterbatch.run_report(tmp_path)).text

    assert "2025-04-01: 75%" in text
    assert "on any date: 1\n3" in text


def test_a_folder_of_format_1_has_its_quality_reported(store_record, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "output/golden/output-v1", tmp_path / "out")
    store_record(out)

    text = Page(rasterbatch.run_report(out)).text

    assert "has 4 rows" in text
    assert "no valid pixel on any date: 0" in text


def test_damaged_results_are_named_beside_the_record(tmp_path):
    out = cloudy_folder(tmp_path)
    next(out.glob("results/*.parquet")).write_bytes(b"damaged")

    text = Page(rasterbatch.run_report(out)).text

    assert "The results could not be read" in text
    assert "Requests and cost" in text
