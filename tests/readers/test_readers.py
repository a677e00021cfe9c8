"""Both readers give the pixels that rasterio gives, in as few requests as they promise."""

import functools
import io
import itertools
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.oracle import run, summary, summary_of
from tests.support.rasters import TILED, edited, fields, geotiff, large, noise, rows, square

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float32", "float64"]
RECTS = [(0, 0, 150, 110), (3, 5, 1, 1), (30, 20, 70, 50), (140, 100, 30, 30), (-4, -4, 20, 9)]


@pytest.fixture
def no_copies(monkeypatch):
    """Let the block reader serve small files, with only their first 16 kB at hand."""
    monkeypatch.setattr("rasterbatch_workers.gdal.settings.COPY_FIRST_BYTES", 0)
    monkeypatch.setattr("rasterbatch_workers.gdal.settings.header_bytes", lambda size: 2**14)


def windows(rects):
    names = ("col_off", "row_off", "width", "height")
    return pa.table(dict(zip(names, zip(*rects, strict=True), strict=True)))


@functools.cache
def random_geotiff(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    dtype, shape = np.dtype(DTYPES[seed % len(DTYPES)]), (pick([1, 2, 5]), 110, 150)
    if dtype.kind == "f":
        pixels = rng.normal(0, 1000, shape).astype(dtype)
        pixels[rng.random(shape) < 0.02] = np.nan
    else:
        pixels = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    nodata = None if dtype.name.endswith("int64") else pick([None, 7])
    pixels[:, 32:96, : pick([64, 150])] = nodata or 0
    profile = {
        "nodata": nodata,
        "compress": pick(["none", "deflate", "lzw", "zstd"]),
        "interleave": pick(["pixel", "band"]),
        "endianness": pick(["little", "big"]),
        "bigtiff": pick(["yes", "no"]),
        "sparse_ok": pick([True, False]),
    }
    if profile["compress"] != "none":
        profile["predictor"] = pick([1, 2, 3] if dtype.kind == "f" else [1, 2])
    tiles = {"tiled": True, "blockxsize": pick([16, 64, 256]), "blockysize": pick([32, 48])}
    return geotiff(pixels, **profile, **pick([tiles, {"blockysize": pick([1, 7, 110])}]))


def assert_windows_match(bucket, files, rects, tmp_path, bands=None, **options):
    """Compare every window bit by bit, and return the run's record."""
    seen = {}

    def keep(window):
        seen[window.uri, window.id] = window.pixels

    options |= {"windows": windows(rects), "task": keep, "bands": bands, "processes": 0}
    record = rasterbatch.run(bucket.uri(), out=tmp_path / "out", **options)
    assert len(seen) == len(files) * len(rects)
    for key, data in files.items():
        with MemoryFile(data) as file, file.open() as raster:
            whole = raster.read(bands, masked=True)
        margin = ((0, 0), (50, 50), (50, 50))
        values = np.pad(whole.data, margin)
        mask = np.pad(np.ma.getmaskarray(whole), margin, constant_values=True) | np.isnan(values)
        for number, (col, row, width, height) in enumerate(rects):
            part = np.s_[:, row + 50 : row + 50 + height, col + 50 : col + 50 + width]
            found = seen[bucket.uri(key), number]
            assert found.dtype == whole.dtype, key
            assert np.array_equal(found.mask, mask[part]), key
            assert np.array_equal(found.compressed(), values[part][~mask[part]]), key
    return record


def upload(bucket, files):
    for key, data in files.items():
        bucket.put(key, data)
    return files


@pytest.mark.usefixtures("no_copies")
@pytest.mark.parametrize("way", ["blocks", "partial", "index", "gdal"])
def test_every_plain_layout_gives_rasterios_pixels_and_masks(bucket, tmp_path, way):
    files = upload(bucket, {f"{seed}.tif": random_geotiff(seed) for seed in range(60)})
    options = {"reader": "gdal" if way == "gdal" else "auto", "partial_blocks": way == "partial"}
    if way == "index":
        options["manifest"] = tmp_path / "index.parquet"
        rasterbatch.build_manifest(
            bucket.uri(), out=options["manifest"], level="index", processes=0
        )
    rects = RECTS[1:] if way == "partial" else RECTS

    record = assert_windows_match(bucket, files, rects, tmp_path, **options)

    assert record["read"] == {"gdal" if way == "gdal" else "blocks": 60}
    assert record["opened"] == {"index" if way == "index" else "vsis3": 60}


@pytest.mark.usefixtures("no_copies")
def test_the_floating_point_predictor_is_undone_in_every_layout(bucket, tmp_path):
    values = np.random.default_rng(0).normal(0, 1000, (3, 110, 150))
    layouts = itertools.product(["float32", "float64"], ["little", "big"], ["pixel", "band"])
    options = {"compress": "zstd", "predictor": 3}
    files = {
        f"{dtype}-{order}-{way}.tif": geotiff(
            values.astype(dtype), endianness=order, interleave=way, **options
        )
        for dtype, order, way in layouts
    }

    record = assert_windows_match(bucket, upload(bucket, files), RECTS, tmp_path)

    assert record["read"] == {"blocks": 8}


@pytest.mark.usefixtures("no_copies")
def test_bands_come_in_the_order_asked_for(bucket, tmp_path):
    pixels = noise(shape=(4, 110, 150))
    files = {f"{way}.tif": geotiff(pixels, interleave=way, **TILED) for way in ("pixel", "band")}

    record = assert_windows_match(bucket, upload(bucket, files), RECTS, tmp_path, bands=[4, 1])

    assert record["read"] == {"blocks": 2}


@pytest.mark.usefixtures("no_copies")
def test_encodings_off_the_allow_list_go_to_gdal(bucket, tmp_path):
    pixels = noise(shape=(3, 110, 150), dtype="uint8")
    files = {
        "nbits.tif": geotiff(pixels % 16, nbits=4),
        "wide-nbits.tif": geotiff(pixels.astype("uint16"), nbits=12),
        "jpeg.tif": geotiff(pixels, compress="jpeg"),
        "packbits.tif": geotiff(pixels, compress="packbits"),
        "lerc.tif": geotiff(pixels, compress="lerc_deflate"),
    }

    record = assert_windows_match(bucket, upload(bucket, files), RECTS, tmp_path)

    assert record["read"] == {"gdal": len(files)}


@pytest.mark.usefixtures("no_copies")
def test_a_tall_file_of_one_strip_is_read_right(bucket, tmp_path):
    files = {
        f"{dtype}-{compress}-{bands}.tif": geotiff(
            noise(shape=(bands, 2500, 40), dtype=dtype), blockysize=2500, compress=compress
        )
        for dtype in ("uint8", "uint16")
        for compress in ("none", "deflate")
        for bands in (1, 3)
    }

    assert_windows_match(bucket, upload(bucket, files), [(0, 0, 9, 9), (5, 2400, 30, 99)], tmp_path)


@pytest.mark.usefixtures("no_copies")
@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_damaged_or_cut_block_is_corrupt_and_never_nodata(bucket, tmp_path, reader):
    for compress in ("none", "deflate", "lzw", "zstd"):
        data = geotiff(noise(shape=(1, 256, 256)), nodata=0, **TILED | {"compress": compress})
        bucket.put(f"cut-{compress}.tif", data[:-5000])
        with MemoryFile(data) as file, file.open() as raster:
            offset = int(raster.get_tag_item("BLOCK_OFFSET_1_1", "TIFF", 1))
        if compress != "none":
            bucket.put(f"start-{compress}.tif", data[:offset] + b"\xff" * 64 + data[offset + 64 :])
        if compress == "deflate":
            bucket.put("checksum.tif", data[:-1] + bytes([data[-1] ^ 1]))
    bucket.put("good.tif", geotiff(noise()))

    with pytest.raises(rasterbatch.RunFailed):
        run(bucket.uri(), tmp_path, reader=reader)

    assert [row["uri"] for row in rows(tmp_path)] == [bucket.uri("good.tif")]
    assert [row["reason"] for row in rows(tmp_path, "failures")] == ["corrupt"] * 8


@pytest.mark.usefixtures("no_copies")
@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_odd_nodata_values_hide_what_gdal_hides(bucket, tmp_path, reader):
    lowest = float(np.finfo("float32").min)
    cases = {
        "fraction": ("int16", 1.5, [0, 1, 2]),
        "near": ("float32", 0.1, [0.1, 0.10000001, 0.1001]),
        "double": ("float64", -9999, [-9999, -9999.001, -9999.1]),
        "lowest": ("float32", lowest, [lowest, 0, 1]),
        "infinite": ("float32", -np.inf, [-np.inf, lowest, 1]),
        "wide": ("int64", -9999, [-9999, 0, 2**62]),
    }
    files = {
        f"{name}.tif": geotiff(np.array([[values]], dtype), nodata=nodata)
        for name, (dtype, nodata, values) in cases.items()
    }

    assert_windows_match(bucket, upload(bucket, files), [(0, 0, 3, 1)], tmp_path, reader=reader)


def tiff_with(pixels, tags, **options):
    """Return a file with tags that GDAL would not write."""
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, extratags=tags, metadata=None, **options)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("level", ["stat", "index"])
def test_reversed_bits_and_odd_sparse_blocks_are_read_as_gdal_reads_them(bucket, tmp_path, level):
    pixels = noise(shape=(32, 32), dtype="uint8")
    # tifffile refuses to write FillOrder, so the tag before it in order is renumbered.
    entry, fill_order = (struct.pack("<HHI", code, 3, 1) for code in (265, 266))
    plain = tiff_with(pixels, [(265, "H", 1, 2, False)])
    tiles = {"shape": (32, 32), "dtype": "uint8", "tile": (16, 16), "compression": "zlib"}
    files = {
        "reversed.tif": plain.replace(entry, fill_order),
        "sparse.tif": tiff_with(
            iter([pixels[:16, :16], None, None, pixels[16:, 16:]]),
            [(42113, "s", 0, "300", False)],
            **tiles,
        ),
    }
    upload(bucket, files)
    manifest = tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(bucket.uri(), out=manifest, level=level, processes=0)

    record = assert_windows_match(bucket, files, [(0, 0, 32, 32)], tmp_path, manifest=manifest)

    assert record["read"] == {"gdal": 2}


def test_an_uncompressed_file_goes_to_gdal_if_its_bit_order_is_out_of_reach(bucket, tmp_path):
    plain = geotiff(large())
    # GDAL moves a table of tags that has grown to the end of the file.
    files = {"a.tif": plain, "b.tif": edited(plain, lambda raster: raster.update_tags(crop="rye"))}
    upload(bucket, files)

    record = assert_windows_match(bucket, files, [(500, 900, 32, 32)], tmp_path)

    assert record["read"] == {"blocks": 1, "gdal": 1}


def test_a_block_that_inflates_to_noise_is_corrupt_although_gdal_reads_it(bucket, tmp_path):
    data = geotiff(noise(shape=(1, 64, 64)), compress="deflate", blockysize=64)
    with MemoryFile(data) as file, file.open() as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1))
    too_long = zlib.compress(bytes(3 * 64 * 64))
    for name, stream in {"padded": too_long, "garbled": too_long[:-4] + bytes(4)}.items():
        bucket.put(f"{name}.tif", data[:offset] + stream + data[offset + len(stream) :])

    with pytest.raises(rasterbatch.RunFailed):
        run(bucket.uri(), tmp_path)

    assert [(row["uri"], row["max"]) for row in rows(tmp_path)] == [(bucket.uri("padded.tif"), 0)]
    assert [row["reason"] for row in rows(tmp_path, "failures")] == ["corrupt"]


def test_strips_between_the_windows_are_not_fetched(bucket, tmp_path):
    data = geotiff(noise(shape=(1, 1000, 2000)), blockysize=1, compress="deflate")
    rects = [(5, row, 2, 2) for row in range(20, 1000, 60)]

    record = assert_windows_match(bucket, upload(bucket, {"a.tif": data}), rects, tmp_path)

    assert record["bytes_read"] < len(data) / 15


def test_a_few_windows_side_by_side_cost_gdal_one_request(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))
    rects = [(col, 600, 2, 2) for col in range(900, 0, -128)]

    found = run(bucket.uri(), tmp_path, windows=windows(rects), reader="gdal")

    assert [row["count"] for row in found] == [4] * len(rects)
    assert bucket.counts()["get"] == 2


def ranges_read(bucket):
    return sorted(request.range for request in bucket.log() if request.kind == "get")


def test_each_block_is_fetched_once_and_neighbours_together(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))
    shared = {f"near{n}": square(130 + 40 * n, 390, 50) for n in range(6)}

    found = run(bucket.uri(), tmp_path, **fields(**shared, far=square(900, 900, 20)))

    assert summary_of(found[0]) == summary(large()[0, 900:920, 900:920])
    header, *blocks = ranges_read(bucket)
    assert header[0] == 0
    assert len(blocks) == 2
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(blocks))
    assert sum(stop - start for start, stop in blocks) < 4 * 128 * 128 * 2


def test_partial_blocks_fetch_less_for_the_same_pixels(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED | {"blockxsize": 512, "blockysize": 512}))
    options = {"processes": 0, **fields(top=square(600, 520, 8))}

    whole = rasterbatch.run(bucket.uri(), out=tmp_path / "whole", **options)
    part = rasterbatch.run(bucket.uri(), out=tmp_path / "part", partial_blocks=True, **options)

    assert rows(tmp_path / "part") == rows(tmp_path / "whole")
    assert part["bytes_read"] < whole["bytes_read"] / 3


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_small_object_costs_one_get(bucket, tmp_path, reader):
    upload(bucket, {f"{n}.tif": geotiff(noise(n, (4, 200, 200))) for n in range(5)})

    assert len(run(bucket.uri(), tmp_path, reader=reader)) == 20
    assert [bucket.counts()[kind] for kind in ("get", "head")] == [5, 0]


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_cached_run_reads_no_pixels_and_no_old_version(bucket, tmp_path, reader):
    upload(bucket, {"large.tif": geotiff(large(), **TILED), "small.tif": geotiff(noise())})
    options = {"cache": tmp_path / "cache", "reader": reader}
    options |= fields(a=square(2, 3, 20), b=square(500, 100, 300))
    first = run(bucket.uri(), tmp_path / "first", **options)
    bucket.clear_log()

    assert run(bucket.uri(), tmp_path / "second", **options) == first
    assert bucket.counts()["get"] == 0
    assert summary_of(first[1]) == summary(large()[0, 100:400, 500:800])

    bucket.put("large.tif", geotiff(large(1), **TILED))
    third = run(bucket.uri(), tmp_path / "third", **options)
    assert summary_of(third[1]) == summary(large(1)[0, 100:400, 500:800])


def test_the_cache_stays_within_its_size(bucket, tmp_path):
    upload(bucket, {f"{n}.tif": geotiff(large(n), **TILED) for n in range(3)})

    found = run(bucket.uri(), tmp_path / "out", cache=tmp_path / "cache", cache_size="1MB")

    assert [summary_of(row) for row in found] == [summary(large(n)) for n in range(3)]
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 1.2 * 2**20


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_a_stated_nodata_replaces_that_of_a_64_bit_file(bucket, tmp_path, reader):
    bucket.put("a.tif", geotiff(np.array([[[1, 2, 3]]], "int64"), nodata=1))

    (row,) = run(bucket.uri(), tmp_path, reader=reader, nodata=2)

    assert summary_of(row) == summary([1, 3])


@pytest.mark.parametrize("reader", ["auto", "gdal"])
@pytest.mark.parametrize("side", [32, 1024])
def test_a_volume_is_unsuitable(bucket, tmp_path, reader, side):
    file = io.BytesIO()
    options = {"volumetric": True, "tile": (2, 16, 16), "photometric": "minisblack"}
    tifffile.imwrite(file, noise(shape=(4, side, side)), **options)
    bucket.put("a.tif", file.getvalue())

    with pytest.raises(rasterbatch.RunFailed, match="unsuitable: it is a volume"):
        run(bucket.uri(), tmp_path, reader=reader)
