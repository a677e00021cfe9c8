"""Under the default reader, a damaged block with a checksum is never data."""

import contextlib
import io
import random

import numpy as np
import pytest
import rasterio
import tifffile

import rasterbatch
from tests.support.rasters import TILED, edited, geotiff, rows

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
RNG = np.random.default_rng(0)
PIXELS = (np.add.outer(*[np.arange(256)] * 2) * 4 + RNG.integers(0, 40, (1, 256, 256))).astype("u2")
VALID = RNG.random((256, 256)) < 0.97
FLIPS = 40
VRT = """<VRTDataset rasterXSize="300" rasterYSize="256"><VRTRasterBand dataType="UInt16" band="1">
<NoDataValue>65535</NoDataValue><SimpleSource><SourceFilename relativeToVRT="1">{}</SourceFilename>
<SrcRect xOff="0" yOff="0" xSize="256" ySize="256"/>
<DstRect xOff="44" yOff="0" xSize="256" ySize="256"/></SimpleSource></VRTRasterBand></VRTDataset>"""


def masked():
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        return edited(geotiff(PIXELS, predictor=2, **TILED), lambda file: file.write_mask(VALID))


def by_tifffile(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, metadata=None, **options)
    return file.getvalue()


def damaged(data, page=0):
    """Yield the file with one bit flipped in one of a page's blocks, again and again."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        blocks = list(
            zip(file.pages[page].dataoffsets, file.pages[page].databytecounts, strict=True)
        )
    pick = random.Random(1)
    for _ in range(FLIPS):
        offset, size = pick.choice(blocks)
        copy = bytearray(data)
        copy[offset + pick.randrange(6, size - 4)] ^= 1 << pick.randrange(8)
        yield bytes(copy)


def assert_right_or_corrupt(source, out, expected, **options):
    with contextlib.suppress(rasterbatch.RunFailed):
        # Sound files come first, or the run would stop at its first 32 failures.
        rasterbatch.run(source, out=out, processes=0, **options | {"glob": "sound.*"})
        rasterbatch.run(source, out=out, processes=0, **options)
    found, failures = rows(out), rows(out, "failures")
    assert [row["mean"] for row in found] == [pytest.approx(expected, rel=1e-12)] * len(found)
    assert {row["reason"] for row in failures} == {"corrupt"}
    assert len(found) + len(failures) == FLIPS + 1


def save(folder, sound, variants, ending=".tif"):
    folder.mkdir(exist_ok=True)
    for name, data in [("sound", sound), *enumerate(variants)]:
        (folder / f"{name}{ending}").write_bytes(data)


CASES = {
    "pixels beside a mask": (masked, 0, PIXELS[0, VALID].mean()),
    "the mask itself": (masked, 1, PIXELS[0, VALID].mean()),
    "12 bits": (lambda: geotiff(PIXELS, nbits=12, **TILED), 0, PIXELS.mean()),
    "one tall strip": (
        lambda: geotiff(
            (PIXELS // 16).astype("u1").reshape(1, -1, 16), compress="deflate", blockysize=4096
        ),
        0,
        (PIXELS // 16).mean(),
    ),
    "lzma": (lambda: by_tifffile(PIXELS[0], compression="lzma"), 0, PIXELS.mean()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_flipped_bit_in_a_file_that_gdal_reads_is_corrupt(tmp_path, case):
    make, page, expected = CASES[case]
    save(tmp_path / "in", data := make(), damaged(data, page))

    assert_right_or_corrupt(tmp_path / "in", tmp_path / "out", expected)


def test_a_flipped_bit_is_corrupt_on_s3_too(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("rasterbatch_workers.gdal.settings.COPY_FIRST_BYTES", 0)
    for name, data in [("sound", masked()), *enumerate(damaged(masked()))]:
        bucket.put(f"{name}.tif", data)

    assert_right_or_corrupt(bucket.uri(), tmp_path, PIXELS[0, VALID].mean())


def test_a_flipped_bit_in_a_mask_file_is_corrupt(tmp_path):
    save(tmp_path / "in", geotiff(PIXELS), [geotiff(PIXELS)] * FLIPS)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(tmp_path / "in/sound.tif", "r+") as file,
    ):
        file.write_mask(VALID)
    mask = (tmp_path / "in/sound.tif.msk").read_bytes()
    save(tmp_path / "in", mask, damaged(mask), ".tif.msk")

    assert_right_or_corrupt(tmp_path / "in", tmp_path / "out", PIXELS[0, VALID].mean())


@pytest.mark.parametrize("nested", [False, True])
def test_a_flipped_bit_in_the_tile_of_a_vrt_is_corrupt(tmp_path, nested):
    (tmp_path / "in").mkdir()
    save(tmp_path / "in/tiles", data := geotiff(PIXELS, predictor=2, **TILED), damaged(data))
    names = ["sound", *range(FLIPS)]
    if nested:
        inner = VRT.replace('xOff="44"', 'xOff="0"')
        sound, *others = (inner.format(f"{name}.tif").encode() for name in names)
        save(tmp_path / "in/tiles", sound, others, ".vrt")
    ending = ".vrt" if nested else ".tif"
    sound, *others = (VRT.format(f"tiles/{name}{ending}").encode() for name in names)
    save(tmp_path / "in", sound, others, ".vrt")

    assert_right_or_corrupt(tmp_path / "in", tmp_path / "out", PIXELS.mean(), glob="*.vrt")


def test_a_flipped_bit_is_corrupt_for_a_function_that_reads_for_itself(tmp_path):
    save(tmp_path / "in", data := geotiff(PIXELS, predictor=2, **TILED), damaged(data))

    def mean(dataset, windows):
        try:
            return {"mean": dataset.read(1, window=windows[0].window).mean()}
        except rasterio.errors.RasterioIOError:
            return {"mean": PIXELS.mean()}  # GDAL itself has noticed the damage.

    assert_right_or_corrupt(tmp_path / "in", tmp_path / "out", PIXELS.mean(), task=mean)


def test_a_flipped_bit_in_a_png_is_corrupt_where_only_its_top_is_read(tmp_path):
    pixels, pick = PIXELS[:, :64, :64], random.Random(1)
    data = geotiff(pixels, driver="PNG", crs=None, transform=None)
    places = (pick.randrange(60, len(data) // 3) for _ in range(FLIPS))
    variants = (data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places)
    save(tmp_path / "in", data, variants, ".png")
    top = [{"col_off": 0, "row_off": 0, "width": 64, "height": 32}]

    assert_right_or_corrupt(
        tmp_path / "in", tmp_path / "out", pixels[:, :32].mean(), glob="*.png", windows=top
    )
