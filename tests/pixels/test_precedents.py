"""A small file goes unopened only where GDAL would say of it what it said of another."""

import numpy as np
import pytest
import rasterio
from rasterio.io import MemoryFile
from rasterio.session import DummySession
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch_workers.readers.headers import HeaderReader
from tests.support.rasters import geotiff, noise, rows

LAYOUTS = {
    "one tile": {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "lzw"},
    "planes": {"blockysize": 5, "interleave": "band", "compress": "deflate", "predictor": 2},
    "big": {"blockysize": 9, "bigtiff": "yes", "endianness": "big", "compress": "zstd"},
}


def image(seed, *, edit=None, dtype="uint16", **profile):
    pixels = noise(seed, (2, 32, 32), dtype)
    pixels[:, :seed], pixels[:, :, :2] = 7, 8
    data = geotiff(pixels, **{"nodata": 7} | profile)
    if edit is None:
        return data
    with rasterio.Env(session=DummySession()), MemoryFile() as file:
        file.write(data)
        with rasterio.open(file.name, "r+") as raster:
            edit(raster)
        return bytes(file.getbuffer())


def described(data):
    with rasterio.Env(session=DummySession()), MemoryFile(data) as file, file.open() as raster:
        structure = raster.tags(ns="IMAGE_STRUCTURE")
        return raster.profile, raster.scales, raster.colorinterp, raster.mask_flag_enums, structure


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_dates_of_a_field_share_a_key_but_not_their_blocks(layout):
    reader = HeaderReader()

    def dated(day):
        return lambda raster: raster.update_tags(TIFFTAG_DATETIME=f"2024:05:0{day} 10:00:00")

    headers = [reader.read(image(day, edit=dated(day), **LAYOUTS[layout])) for day in (1, 2, 3)]

    assert headers[0].raster_key
    assert len({header.raster_key for header in headers}) == 1
    assert len({header.places.tobytes() for header in headers}) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_change_to_a_header_keeps_the_key_and_alters_the_raster(layout):
    data, reader = image(1, **LAYOUTS[layout]), HeaderReader()
    header, expected = reader.read(data), described(data)
    unnoticed = 0

    for position in range(header.places[:, 0].min()):
        changed = bytearray(data)
        changed[position] ^= 1
        if reader.read(bytes(changed)).raster_key == header.raster_key:
            unnoticed += 1
            assert described(bytes(changed)) == expected, position

    assert 0 < unnoticed < 20 * len(header.places) + 100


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
