"""tifffile, kept quiet on our behalf: it is GDAL that judges a file."""

import contextlib
import io
import logging
import threading
from collections.abc import Iterator
from typing import Any


class _LogFilter(threading.local):
    active = False

    def filter(self, _: logging.LogRecord) -> bool:
        return not self.active


_muffler = _LogFilter()
logging.getLogger("tifffile").addFilter(_muffler)


@contextlib.contextmanager
def parsed(data: bytes | io.RawIOBase) -> Iterator[Any]:
    """Yield the TiffFile of a file or of its first bytes."""
    import tifffile

    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    _muffler.active = True
    try:
        with tifffile.TiffFile(stream, is_ome=False) as file:
            yield file
    finally:
        _muffler.active = False
