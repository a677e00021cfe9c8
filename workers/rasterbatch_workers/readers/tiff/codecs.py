"""Turning the bytes of blocks into pixels, with library codecs."""

import contextlib
import zlib
from typing import Any, cast

import imagecodecs
import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray

from rasterbatch_workers.readers.tiff.layout import Encoding, NeedsGdal

_ZLIB_HEADER_BYTES = 2
_DECODERS = {name: f"{name.lower()}_decode" for name in ("DEFLATE", "LZMA", "LZW", "ZSTD")}
"""The decoders' names, since imagecodecs loads a codec's library on first attribute access."""


class CorruptBlock(Exception):
    """A DEFLATE stream is damaged but fills its block, so GDAL might return it as valid pixels."""


def decompress(data: memoryview, compression: str, size_bytes: int) -> memoryview:
    """Return up to `size_bytes` of a whole block, decompressed."""
    if compression == "NONE":
        return data
    try:
        return memoryview(getattr(imagecodecs, _DECODERS[compression])(data, out=size_bytes))
    except (RuntimeError, ValueError) as error:
        if compression == "DEFLATE":
            return _start_of_overlong(data, size_bytes)
        raise NeedsGdal from error


def decompress_start(data: memoryview, compression: str, size_bytes: int) -> memoryview:
    """Decompress the start of a NONE or DEFLATE block, without verifying any checksum."""
    if compression == "NONE":
        return data
    # Skipping the zlib header stops isal from computing a checksum that would never be verified.
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
    try:
        return memoryview(inflater.decompress(data[_ZLIB_HEADER_BYTES:], size_bytes))
    except cast("type[Exception]", igzip_lib.IsalError) as error:
        raise NeedsGdal from error


def _start_of_overlong(data: memoryview, size_bytes: int) -> memoryview:
    """Return the first `size_bytes` of a DEFLATE stream that is longer than its block.

    Raise CorruptBlock if the rest of the stream is damaged, and NeedsGdal if the start is
    unreadable.
    """
    inflater = zlib.decompressobj()
    try:
        block = inflater.decompress(data, size_bytes)
    except zlib.error as error:
        raise NeedsGdal from error
    if len(block) < size_bytes:
        raise NeedsGdal
    with contextlib.suppress(zlib.error):
        while inflater.decompress(inflater.unconsumed_tail, size_bytes) and not inflater.eof:
            pass
    if not inflater.eof:
        raise CorruptBlock
    return memoryview(block)


def pixels(
    raw: bytes | memoryview, encoding: Encoding, dtype: str, width: int, samples: int
) -> NDArray[Any]:
    """Return whole decompressed rows as samples x rows x columns."""
    native = np.dtype(dtype)
    values = np.frombuffer(raw, native.newbyteorder(encoding.byte_order))
    stored = values.reshape(-1, width, samples)
    if encoding.predictor == 3:
        stored = _from_byte_planes(stored)
    restored = stored.astype(native, copy=False)
    if encoding.predictor == 2:
        # TIFF takes differences of the bit patterns, for floats too.
        bits = restored.view(f"u{native.itemsize}")
        restored = imagecodecs.delta_decode(bits, axis=1).view(native)
    return restored.transpose(2, 0, 1)


def _from_byte_planes(stored: NDArray[Any]) -> NDArray[Any]:
    """Undo predictor 3; `floatpred_decode` takes over twice as long on a single band."""
    rows, _, samples = stored.shape
    differences = stored.view(np.uint8).reshape(rows, -1, samples)
    planes = imagecodecs.delta_decode(differences, axis=1).reshape(rows, stored.itemsize, -1)
    # A row starts with the most significant byte of each value, whatever the file's order.
    joined = np.stack([planes[:, byte] for byte in reversed(range(stored.itemsize))], axis=-1)
    return joined.view(stored.dtype.newbyteorder("<")).reshape(stored.shape)
