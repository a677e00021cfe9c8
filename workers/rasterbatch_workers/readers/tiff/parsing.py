"""Parsing with tifffile, with its logging silenced because GDAL reports any faults in a file."""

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


_log_filter = _LogFilter()
logging.getLogger("tifffile").addFilter(_log_filter)


@contextlib.contextmanager
def parsed(data: bytes | io.RawIOBase) -> Iterator[Any]:
    """Yield the TiffFile of a file or of its first bytes."""
    import tifffile

    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    _log_filter.active = True
    try:
        with tifffile.TiffFile(stream, is_ome=False) as file:
            yield file
    finally:
        _log_filter.active = False
