"""Turning the bytes of blocks into pixels, with library codecs."""

import contextlib
import zlib
from typing import Any, cast

import imagecodecs
import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray

from rasterbatch_workers.readers.layout import Encoding, Undecodable

_CODEC_ERRORS = (RuntimeError, ValueError, cast("type[Exception]", igzip_lib.IsalError))


class Garbled(Exception):
    """A damaged DEFLATE stream that yet fills its block, which GDAL may pass off as pixels."""


def expand(data: memoryview, compression: str, size_bytes: int, *, whole: bool) -> memoryview:
    """Return up to `size_bytes` of a block, decompressed.

    Unless `whole`, decoding stops there, so `data` may be cut short and its checksum goes unread.
    """
    try:
        if compression == "DEFLATE" and whole:
            return memoryview(imagecodecs.deflate_decode(data, out=size_bytes))
        if compression == "DEFLATE":
            inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
            return memoryview(inflater.decompress(data, size_bytes))
        if compression == "LZW":
            return memoryview(imagecodecs.lzw_decode(data, out=size_bytes))
        if compression == "ZSTD":
            return memoryview(imagecodecs.zstd_decode(data, out=size_bytes))
    except _CODEC_ERRORS as error:
        if compression == "DEFLATE" and whole:
            return _start_of_overlong(data, size_bytes)
        raise Undecodable from error
    return data


def _start_of_overlong(data: bytes | memoryview, size_bytes: int) -> memoryview:
    """Return the block from a stream that holds more, whose end GDAL would leave unwritten."""
    inflater = zlib.decompressobj()
    try:
        block = inflater.decompress(data, size_bytes)
    except zlib.error as error:
        raise Undecodable from error
    if len(block) < size_bytes:
        raise Undecodable
    with contextlib.suppress(zlib.error):
        while inflater.decompress(inflater.unconsumed_tail, size_bytes) and not inflater.eof:
            pass
    if not inflater.eof:
        raise Garbled
    return memoryview(block)


def pixels(
    raw: bytes | memoryview, encoding: Encoding, dtype: str, width: int, samples: int
) -> NDArray[Any]:
    """Return whole decompressed rows as samples x rows x columns."""
    native = np.dtype(dtype)
    stored = np.frombuffer(raw, native.newbyteorder(encoding.byte_order)).reshape(
        -1, width, samples
    )
    restored: NDArray[Any]
    if encoding.predictor == 3:
        # The bytes of each row are stored most significant first, whatever the file's order.
        restored = imagecodecs.floatpred_decode(stored.view(native), axis=1)
    elif encoding.predictor == 2:
        # TIFF takes differences of the bit patterns, for floats too.
        bits = stored.astype(native, copy=False).view(f"u{native.itemsize}")
        restored = imagecodecs.delta_decode(bits, axis=1).view(native)
    else:
        restored = stored.astype(native, copy=False)
    return restored.transpose(2, 0, 1)
