"""Streams yield every window once, hold few, and leave nothing behind."""

import asyncio
import contextlib
import itertools
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import rasterbatch
from rasterbatch_workers.readers.tiff import codecs
from rasterbatch_workers.readers.tiff.layout import NeedsGdal
from tests.support.rasters import TILED, fields, geotiff, large, noise, square


def test_a_stream_yields_every_window_once(bucket):
    pixels = {bucket.put(f"{n}.tif", geotiff(noise(n))): noise(n) for n in range(5)}

    windows = list(rasterbatch.iter_windows(bucket.uri(), grid=8))

    assert len({(window.uri, window.id) for window in windows}) == len(windows) == 5 * 16
    for window in windows:
        assert np.array_equal(window.pixels, pixels[window.uri][:, *window.window.toslices()])


def test_windows_that_differ_only_in_attributes_all_arrive(bucket):
    bucket.put("a.tif", geotiff(noise()))
    same = dict.fromkeys(("id", "col_off", "row_off", "width", "height"), (4, 4))
    table = pa.table({**same, "label": ["rye", "oats"]})

    windows = rasterbatch.iter_windows(bucket.uri(), windows=table)

    assert sorted(window.attributes["label"] for window in windows) == ["oats", "rye"]


def test_an_async_stream_yields_the_same_windows(bucket):
    bucket.put("a.tif", geotiff(large(), **TILED))

    async def total():
        windows = rasterbatch.aiter_windows(bucket.uri(), grid=100)
        return sum([int(window.pixels.sum()) async for window in windows])

    assert asyncio.run(total()) == large().sum()


def test_a_paused_stream_stops_reading_and_closing_it_leaves_no_thread(bucket):
    bucket.put_many((f"{n}.tif" for n in range(400)), geotiff(noise()))
    before = set(threading.enumerate())
    stream = rasterbatch.iter_windows(bucket.uri(), concurrency=4, **fields(a=square(0, 0, 9)))

    with contextlib.closing(stream) as windows:
        next(windows)
        time.sleep(0.5)
        assert bucket.counts()["get"] < 60

    assert set(threading.enumerate()) <= before


def test_a_failed_read_raises_but_a_few_missing_objects_do_not(bucket):
    uris = [bucket.put(f"{n}.tif", geotiff(noise())) for n in range(3)]

    assert len(list(rasterbatch.iter_windows(manifest=[*uris, bucket.uri("gone.tif")]))) == 3
    bucket.put("1.tif", b"not a raster")
    with pytest.raises(rasterbatch.ObjectError, match=r"1\.tif: corrupt"):
        list(rasterbatch.iter_windows(bucket.uri()))


def test_windows_whose_id_and_place_repeat_all_arrive(bucket):
    bucket.put("a.tif", geotiff(noise()))
    table = pa.table(dict.fromkeys(("id", "col_off", "row_off", "width", "height"), (4, 4, 4)))

    assert len(list(rasterbatch.iter_windows(bucket.uri(), windows=table))) == 3


@pytest.mark.parametrize("reader", ["auto", "gdal"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_stream_never_mixes_two_versions_of_an_object(
    bucket, tmp_path, monkeypatch, reader, remote
):
    monkeypatch.setattr("rasterbatch_workers.readers.ranges.PREFETCH_BYTES", 2**16)
    put = bucket.put if remote else lambda key, data: (tmp_path / key).write_bytes(data)
    put("a.tif", geotiff(large(1), **TILED))
    stream = rasterbatch.iter_windows(bucket.uri() if remote else tmp_path, grid=64, reader=reader)
    windows = [next(stream)]
    put("a.tif", geotiff(large(2), **TILED))

    with pytest.raises(rasterbatch.ObjectError, match="changed"):
        windows.extend(stream)

    for window in windows:
        assert np.array_equal(window.pixels, large(1)[:, *window.window.toslices()])


def test_a_unit_that_gdal_takes_over_yields_each_window_once(bucket, monkeypatch):
    bucket.put("a.tif", geotiff(large(), **TILED))
    calls, expand = itertools.count(), codecs.decompress

    def fails_once(*arguments):
        if next(calls) == 20:
            raise NeedsGdal
        return expand(*arguments)

    monkeypatch.setattr(codecs, "decompress", fails_once)

    ids = [window.id for window in rasterbatch.iter_windows(bucket.uri(), grid=128)]

    assert ids == list(range(64))
