"""A small file goes unopened only where GDAL would say of it what it said of another."""

import io

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.io import MemoryFile
from rasterio.session import DummySession
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch_workers.readers.tiff.headers import Header
from tests.support.rasters import TILED, edited, geotiff, large, noise, rows

LAYOUTS = {
    "one tile": {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "lzw"},
    "planes": {"blockysize": 5, "interleave": "band", "compress": "deflate", "predictor": 2},
    "big": {"blockysize": 9, "bigtiff": "yes", "endianness": "big", "compress": "zstd"},
}


def image(seed, *, edit=None, dtype="uint16", **profile):
    pixels = noise(seed, (2, 32, 32), dtype)
    pixels[:, :seed], pixels[:, :, :2] = 7, 8
    data = geotiff(pixels, **{"nodata": 7} | profile)
    return edited(data, edit) if edit else data


def described(data):
    with rasterio.Env(session=DummySession()), MemoryFile(data) as file, file.open() as raster:
        structure = raster.tags(ns="IMAGE_STRUCTURE") | {"LAYOUT": None}
        return raster.profile, raster.scales, raster.colorinterp, raster.mask_flag_enums, structure


def key_of(data):
    form = Header.of(data).tag_layout
    return form.whole and form.whole.digest(data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_dates_of_a_field_share_a_key_but_not_their_blocks(layout):
    def dated(day):
        return lambda raster: raster.update_tags(TIFFTAG_DATETIME=f"2024:05:0{day} 10:00:00")

    files = [image(day, edit=dated(day), **LAYOUTS[layout]) for day in (1, 2, 3)]

    assert key_of(files[0])
    assert len({key_of(data) for data in files}) == 1
    assert len({Header.of(data).tag_layout.listed_blocks(data).tobytes() for data in files}) == 3


@pytest.mark.parametrize("layout", [*LAYOUTS, "overviews"])
def test_no_change_to_a_header_keeps_the_key_and_alters_the_raster(layout):
    cog = geotiff(noise(0, (1, 300, 300)), driver="COG", blocksize=128)
    data = image(1, **LAYOUTS[layout]) if layout in LAYOUTS else cog
    key, expected, size_bytes = key_of(data), described(data), Header.of(data).tag_layout.size_bytes
    unnoticed = 0

    for position in range(size_bytes):
        changed = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        if key_of(changed) == key:
            unnoticed += 1
            assert described(changed) == expected, position

    assert 0 < unnoticed < size_bytes / 3


def test_a_head_that_may_hide_a_further_page_has_no_key():
    data = image(1, edit=lambda raster: raster.write_mask(True), **LAYOUTS["one tile"])
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        mask_at = file.pages[1].offset

    assert Header.of(data).tag_layout.whole
    assert Header.of(data[:mask_at]).tag_layout.whole is None


def test_a_head_that_is_cut_short_has_no_key():
    data = image(1, **LAYOUTS["one tile"])
    size_bytes = Header.of(data).tag_layout.size_bytes

    keyed = [size for size in range(size_bytes + 1) if key_of(data[:size])]

    assert keyed == [size_bytes]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_that_are_nearly_alike_each_keep_their_own(bucket, tmp_path, layout, local):
    variants = [
        {},
        {"nodata": 8},
        {"dtype": "int16"},
        {"transform": from_origin(400_000, 5_000_000, 10, 10)},
        {"crs": "EPSG:32634"},
        {"edit": lambda raster: setattr(raster, "scales", (0.5, 0.5))},
        {"edit": lambda raster: setattr(raster, "scales", (0.2, 0.2))},
        {"edit": lambda raster: raster.write_mask(noise(0, (32, 32)) > 5000)},
        {"sparse_ok": True},
    ]
    files = {}
    for day in (1, 12, 32):
        for number, variant in enumerate(variants):
            name, data = f"{number}-{day}.tif", image(day, **LAYOUTS[layout] | variant)
            (tmp_path / name).write_bytes(data)
            files[str(tmp_path / name) if local else bucket.put(name, data)] = tmp_path / name

    found = list(rasterbatch.iter_windows(tmp_path if local else bucket.uri(), concurrency=1))

    assert len(found) == len(files)
    for window in found:
        with rasterio.open(files[window.uri]) as raster:
            expected = np.ma.masked_equal(raster.read(masked=True), raster.nodata)
            assert (window.crs, window.transform) == (raster.crs, raster.transform)
            assert np.array_equal(window.pixels.mask, np.ma.getmaskarray(expected)), window.uri
            assert np.array_equal(window.pixels.filled(0), expected.filled(0) * raster.scales[0])


def test_a_damaged_file_fails_although_one_like_it_was_read(bucket, tmp_path):
    for day in range(1, 7):
        bucket.put(f"{day}.tif", image(day, compress="deflate"))
    data = image(7, compress="deflate")
    damaged = {"cut": data[:-50], "garbled": data[:-4] + bytes(4)}
    uris = [bucket.put(f"{name}.tif", data) for name, data in damaged.items()]

    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(bucket.uri(), out=tmp_path, concurrency=1, seed=3)

    failures = rows(tmp_path, "failures")
    assert [(row["uri"], row["reason"]) for row in failures] == [(uri, "corrupt") for uri in uris]
    assert len(rows(tmp_path)) == 6 * 2


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_large_file_keeps_its_mask_among_others_that_have_none(bucket, tmp_path, reader):
    def masked(raster):
        raster.write_mask(np.indices(raster.shape)[0] < 100)

    def with_overviews(edit):
        def both(raster):
            raster.build_overviews([2, 4])
            edit(raster)

        return edited(geotiff(large(), **TILED), both)

    plain = with_overviews(lambda raster: None)
    bucket.put_many([f"plain-{number}.tif" for number in range(6)], plain)
    uri = bucket.put("masked.tif", with_overviews(masked))

    rasterbatch.run(bucket.uri(), out=tmp_path, concurrency=1, reader=reader, seed=1)

    counts = {row["uri"]: row["count"] for row in rows(tmp_path)}
    assert counts.pop(uri) == 100 * 1024
    assert list(counts.values()) == [1024 * 1024] * 6
