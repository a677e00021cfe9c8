"""Writing small GeoTIFFs quickly.

GDAL encodes the CRS and metadata tags once per profile, and tifffile writes each file.
"""

import functools
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from rasterio.io import DatasetWriter, MemoryFile

from rasterbatch_workers.readers.tiff.parsing import parsed

# The GeoKey directory with its numbers and texts, and GDAL's tags for metadata and nodata.
_SHARED_TAGS = (34735, 34736, 34737, 42112, 42113)
_PIXEL_SCALE, _TIE_POINT, _TRANSFORMATION = 33550, 33922, 34264
_ASCII = 2
_LARGEST_STRIPED = 512
_TILE = (256, 256)
_STRIP_BYTES = 2**16
_BIGTIFF_BYTES = 2**31

_Tag = tuple[Any, ...]
ControlPoints = list[tuple[float, ...]]
"""The column, row, x, y and z of each ground control point."""


class Profile(NamedTuple):
    """The properties that many chips share: everything but size, pixels and transform."""

    crs: str | None
    dtype: str
    names: tuple[str, ...]
    nodata: float | None
    scales: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()


def encode(
    profile: Profile,
    place: Affine | ControlPoints,
    values: NDArray[Any],
    mask: NDArray[np.bool_] | None,
    palette: Sequence[Sequence[int]] | None = None,
) -> bytes:
    """Return a file of bands x rows x columns, with an internal mask where one is given."""
    import tifffile

    count, height, width = values.shape
    shared: dict[str, Any] = {
        "compression": "zlib",
        "compressionargs": {"level": 1},
        "tile": _TILE if min(width, height) > _LARGEST_STRIPED else None,
        "rowsperstrip": max(1, _STRIP_BYTES // values[:, 0].nbytes),
        "metadata": None,
        "software": False,
        "maxworkers": 1,
    }
    colours = _colour_map(palette, profile.dtype) if palette else None
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=values.nbytes > _BIGTIFF_BYTES) as writer:
        writer.write(
            values[0] if count == 1 else values.transpose(1, 2, 0),
            photometric="minisblack" if colours is None else "palette",
            colormap=colours,
            planarconfig=None if count == 1 else "contig",
            extrasamples=[0] * (count - 1) or None,  # Unspecified, so that none passes for alpha.
            predictor=not profile.dtype.endswith("int64"),
            extratags=[*_shared_tags(profile), *_place_tags(place)],
            **shared,
        )
        if mask is not None:
            writer.write(mask, photometric="mask", subfiletype=tifffile.FILETYPE.MASK, **shared)
    return file.getvalue()


@functools.lru_cache(maxsize=256)
def _shared_tags(profile: Profile) -> list[_Tag]:
    """Return the tags that GDAL writes for a profile."""
    with MemoryFile() as file:
        with DatasetWriter(
            file.name,
            "w",
            driver="GTiff",
            width=1,
            height=1,
            count=len(profile.names),
            dtype=profile.dtype,
            crs=profile.crs,
            # Avoid a north-up transform: with a vertical CRS, GDAL would then store scale and
            # offset in the georeferencing tags, which are not copied.
            transform=Affine.scale(2),
            nodata=profile.nodata,
            photometric="minisblack",
        ) as sample:
            sample.descriptions = profile.names
            if profile.scales:
                sample.scales, sample.offsets = profile.scales, profile.offsets
        with parsed(file.read()) as tiff:
            return [_copied(tag) for tag in tiff.pages.first.tags if tag.code in _SHARED_TAGS]


def _copied(tag: Any) -> _Tag:
    code, kind, count, value, once = tag.astuple()
    if kind == _ASCII:
        # tifffile ends a text itself, and GDAL warns of a second null byte.
        return code, kind, None, value.rstrip(b"\0"), once
    return code, kind, count, value, once


def _colour_map(palette: Sequence[Sequence[int]], dtype: str) -> NDArray[np.uint16] | None:
    """Return a palette as TIFF stores it, or None for a type that cannot have one."""
    if dtype not in ("uint8", "uint16"):
        return None
    colours = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    given = np.array(palette)[: colours.shape[1], :3].T
    colours[:, : given.shape[1]] = given * 257
    return colours


def _place_tags(place: Affine | ControlPoints) -> list[_Tag]:
    if isinstance(place, Affine):
        return _geotransform_tags(place)
    numbers = [number for col, row, *ground in place for number in (col, row, 0, *ground)]
    return [(_TIE_POINT, "d", len(numbers), numbers, False)]


def _geotransform_tags(transform: Affine) -> list[_Tag]:
    a, b, c, d, e, f = transform.a, transform.b, transform.c, transform.d, transform.e, transform.f
    if b == d == 0 and e < 0:
        numbers = {_PIXEL_SCALE: [a, -e, 0], _TIE_POINT: [0, 0, 0, c, f, 0]}
    else:
        numbers = {_TRANSFORMATION: [a, b, 0, c, d, e, 0, f, 0, 0, 0, 0, 0, 0, 0, 1]}
    return [(code, "d", len(values), values, False) for code, values in numbers.items()]
