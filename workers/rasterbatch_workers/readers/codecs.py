"""Turning the bytes of one block into pixels, with library codecs."""

from typing import Any, cast

import imagecodecs
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from rasterbatch_workers.readers.layout import Encoding, Undecodable

_ISAL_ERROR = cast("type[Exception]", isal_zlib.error)


class Incomplete(Undecodable):
    """The bytes end before the last row that is wanted."""


def decode(
    data: bytes | memoryview,
    encoding: Encoding,
    dtype: str,
    shape: tuple[int, int, int],
    rows: range,
    *,
    checked_rows: int | None,
) -> NDArray[Any]:
    """Return `rows` of a block of rows x columns x samples, as samples x rows x columns.

    The whole block is decoded and must hold `checked_rows`. With None, decoding stops after
    `rows`, so `data` need not be complete and its checksum goes unread.
    """
    height, width, samples = shape
    stored = np.dtype(dtype).newbyteorder(encoding.byte_order)
    row_bytes = width * samples * stored.itemsize
    whole = checked_rows is not None
    try:
        raw = _expand(
            data, encoding.compression, (height if whole else rows.stop) * row_bytes, whole
        )
    except (RuntimeError, ValueError, _ISAL_ERROR) as error:
        raise Undecodable from error
    if len(raw) < (checked_rows or rows.stop) * row_bytes:
        raise Incomplete
    block = np.frombuffer(raw, stored, len(rows) * width * samples, rows.start * row_bytes)
    return _undo_predictor(block.reshape(len(rows), width, samples), encoding).transpose(2, 0, 1)


def _expand(
    data: bytes | memoryview, compression: str, size_bytes: int, whole: bool
) -> bytes | memoryview:
    if compression == "DEFLATE" and whole:
        data = imagecodecs.deflate_decode(data, out=size_bytes)
    elif compression == "DEFLATE":
        data = isal_zlib.decompressobj().decompress(data, size_bytes)
    elif compression == "LZW":
        data = imagecodecs.lzw_decode(data, out=size_bytes)
    elif compression == "ZSTD":
        data = imagecodecs.zstd_decode(data, out=size_bytes)
    return data


def _undo_predictor(block: NDArray[Any], encoding: Encoding) -> NDArray[Any]:
    native = block.dtype.newbyteorder("=")
    restored: NDArray[Any]
    if encoding.predictor == 3:
        # The bytes of each row are stored most significant first, whatever the file's order.
        restored = imagecodecs.floatpred_decode(block.view(native), axis=1)
    elif encoding.predictor == 2:
        # TIFF takes differences of the bit patterns, for floats too.
        bits = block.astype(native, copy=False).view(f"u{native.itemsize}")
        restored = imagecodecs.delta_decode(bits, axis=1).view(native)
    else:
        restored = block.astype(native, copy=False)
    return restored
