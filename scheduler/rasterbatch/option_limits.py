"""How long, deep and large the value of any option may be."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import islice

from rasterbatch.options import LOCATIONS, Options, flag_of
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.uris import scheme

MAX_CHARACTERS = 2**14
MAX_ITEMS = 4096
MAX_NAME_CHARACTERS = 255
MAX_PROCESSES = 1024
# TIFF counts bands in 16 bits, and GDAL counts pixels in signed 32-bit integers.
MAX_BAND = 2**16 - 1
MAX_MARGIN_M = 100_000
MAX_SIZE = 2**15
MAX_PIXELS = 2**31 - 1
# Linux allows 255 bytes in a name and 4,096 in a path. Some of the path is reserved for the names
# of files inside the folder.
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4000
# No float is larger, and Python refuses to print an integer that is much larger.
_MAX_INTEGER_BITS = 1024
# Python turns the bytes of an argument that is not UTF-8 into surrogates.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_MAY_BE_DATA = ("manifest", "fields", "windows", "dask")


def check_sizes(options: Options) -> None:
    """Refuse a value that is too long, too deep or too large to be parsed or shown."""
    for field in fields(options):
        flag, value = flag_of(field.name), getattr(options, field.name)
        if field.name in _MAY_BE_DATA and not isinstance(value, str | os.PathLike):
            continue
        items = _items(value)
        if len(items) > MAX_ITEMS:
            raise InputError(f"{flag} has more than the limit of {MAX_ITEMS:,} items")
        for item in items:
            _check_item(flag, os.fspath(item) if isinstance(item, os.PathLike) else item)
        if field.name in LOCATIONS and isinstance(value, str | os.PathLike):
            _check_path(flag, os.fspath(value))


def check_names(names: Iterable[str]) -> None:
    """Refuse an overlong name of an asset or a formula, which results and messages would repeat."""
    if len(longest := max(names, key=len, default="")) > MAX_NAME_CHARACTERS:
        raise InputError(
            f"the name {longest!r} has more than the limit of {MAX_NAME_CHARACTERS} characters; "
            "shorten it"
        )


def _items(value: object) -> list[object]:
    """Return the items of a collection, up to MAX_ITEMS + 1, or a scalar as a list of one."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | range):
        return list(islice(value, MAX_ITEMS + 1))
    return [value]


def _check_item(flag: str, item: object) -> None:
    if isinstance(item, Mapping | list | tuple | set):
        raise InputError(f"{flag} takes no list or table inside another; write a flat one")
    if isinstance(item, int) and item.bit_length() > _MAX_INTEGER_BITS:
        raise InputError(f"{flag} is a number of more than 300 digits; give a smaller one")
    if isinstance(item, str) and len(item) > MAX_CHARACTERS:
        raise InputError(
            f"{flag} has {len(item):,} characters, more than the limit of {MAX_CHARACTERS:,}; "
            "shorten it"
        )
    if isinstance(item, str) and _NOT_TEXT.search(item):
        raise InputError(f"{flag} holds a null character or bytes that are not UTF-8; retype it")


def _check_path(flag: str, location: str) -> None:
    if scheme(location) not in ("", "file"):
        return
    path = location.encode()
    if len(path) > _MAX_PATH_BYTES or max(map(len, path.split(b"/"))) > _MAX_NAME_BYTES:
        raise InputError(
            f"{flag} is too long for a path, which may have {_MAX_PATH_BYTES:,} bytes in all and "
            f"{_MAX_NAME_BYTES} in each name; shorten it"
        )
