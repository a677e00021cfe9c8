"""The few C functions of GDAL that rasterio does not expose."""

import ctypes
import io
from collections.abc import Mapping
from typing import Any, Self

import rasterio._base

# Looking symbols up through an extension module finds the very libgdal that rasterio uses.
_BLOCKING = ctypes.CDLL(rasterio._base.__file__)
# Calls through this handle keep the GIL, which saves a thread switch for quick functions.
_QUICK = ctypes.PyDLL(rasterio._base.__file__)
_POINTER, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
_CE_WARNING = 2

_BLOCKING.VSIFOpenL.restype = _POINTER
_BLOCKING.VSIFReadL.restype = _SIZE
_BLOCKING.VSIFReadL.argtypes = [_POINTER, _SIZE, _SIZE, _POINTER]
_BLOCKING.VSIFCloseL.argtypes = [_POINTER]
_BLOCKING.VSIFSeekL.argtypes = [_POINTER, ctypes.c_uint64, ctypes.c_int]
_QUICK.VSIFTellL.restype = ctypes.c_uint64
_QUICK.VSIFTellL.argtypes = [_POINTER]
_QUICK.VSIFileFromMemBuffer.restype = _POINTER
_QUICK.VSIFileFromMemBuffer.argtypes = [_TEXT, _TEXT, ctypes.c_uint64, ctypes.c_int]
_QUICK.VSIFCloseL.argtypes = [_POINTER]
_QUICK.CPLGetConfigOption.restype = _TEXT
_QUICK.VSIGetPathSpecificOption.restype = _TEXT
_QUICK.GDALGetCacheUsed64.restype = ctypes.c_int64
_BLOCKING.GDALSetCacheMax64.argtypes = [ctypes.c_int64]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def set_options(options: Mapping[str, str | None]) -> None:
    """Set configuration options for this thread alone; None removes one."""
    set_option = _QUICK.CPLSetThreadLocalConfigOption
    for name, value in options.items():
        set_option(name.encode(), None if value is None else value.encode(errors="surrogateescape"))


def option(name: str) -> str | None:
    """Return an option as this thread sees it."""
    value: bytes | None = _QUICK.CPLGetConfigOption(name.encode(), None)
    return None if value is None else value.decode(errors="surrogateescape")


def set_path_option(prefix: str, name: str, value: str | None) -> None:
    """Set an option for the paths that start with `prefix`, on every thread; None removes it."""
    encoded = None if value is None else _encoded(value)
    _QUICK.VSISetPathSpecificOption(_encoded(prefix), name.encode(), encoded)


def path_option(path: str, name: str) -> str | None:
    """Return the value that an option has for `path`, or else the value that this thread sees."""
    value: bytes | None = _QUICK.VSIGetPathSpecificOption(_encoded(path), name.encode(), None)
    return None if value is None else value.decode(errors="surrogateescape")


def resize_block_cache(size_bytes: int) -> None:
    """Set the size of the block cache, which the whole process shares."""
    _BLOCKING.GDALSetCacheMax64(size_bytes)


def block_cache_used_bytes() -> int:
    return int(_QUICK.GDALGetCacheUsed64())


def evict(path: str) -> None:
    """Remove a remote file from GDAL's cache, including any cached failure."""
    _BLOCKING.VSICurlPartialClearCache(_encoded(path))


def remove_folder(path: str) -> None:
    """Remove a `/vsimem/` folder, which GDAL keeps even after its files are deleted."""
    _QUICK.VSIRmdir(_encoded(path))


def had_error() -> bool:
    """Return whether GDAL raised a warning or error on this thread since the last call."""
    worst = int(_QUICK.CPLGetLastErrorType())
    _QUICK.CPLErrorReset()
    return worst >= _CE_WARNING


class Handle(io.RawIOBase):
    """A file opened through GDAL. Opening a remote file fetches its first bytes in one GET."""

    def __init__(self, path: str) -> None:
        self._pointer = _BLOCKING.VSIFOpenL(_encoded(path), b"rb")

    def __bool__(self) -> bool:
        return bool(self._pointer)

    def close(self) -> None:
        if self._pointer:
            _BLOCKING.VSIFCloseL(self._pointer)
            self._pointer = None
        super().close()

    def readinto(self, buffer: Any) -> int:
        size_bytes = memoryview(buffer).nbytes
        target = (ctypes.c_char * size_bytes).from_buffer(buffer)
        return int(_BLOCKING.VSIFReadL(target, 1, size_bytes, self._pointer))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        _BLOCKING.VSIFSeekL(self._pointer, offset, whence)
        return int(_QUICK.VSIFTellL(self._pointer))


class MemoryFile:
    """Bytes shown to GDAL under a `/vsimem/` path, without a copy."""

    def __init__(self, path: str, data: bytes) -> None:
        self._path, self._data = _encoded(path), data
        _QUICK.VSIFCloseL(_QUICK.VSIFileFromMemBuffer(self._path, data, len(data), False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _QUICK.VSIUnlink(self._path)
