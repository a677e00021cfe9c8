"""Naming and storing the file that a task makes of each frame."""

import hashlib
import re
from collections import deque
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.storage.local import write_file
from rasterbatch_workers.storage.unit_io import UnitIO
from rasterbatch_workers.tasks.window import Frame

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_READABLE_CHARACTERS = 48


def name_pattern(extension: str) -> re.Pattern[str]:
    """Return what matches a `file_stem` with an extension."""
    return re.compile(rf"([\w-]+_)?[0-9a-f]{{16}}\.{extension}")


def file_stem(frame: Frame, repeat: int, part: int, *, of_period: bool) -> str:
    """Return a file name that is safe on any store, and differs whenever the window does.

    `repeat` tells apart the windows that share an id, and `part` the frames of one window. Neither
    depends on which other windows are in the same slice.
    """
    key: tuple[Any, ...] = frame.uri, frame.id, part, *([repeat] if repeat else [])
    # One scene can give the grid of several periods, so its name does not tell them apart.
    date = frame.metadata.get("date") if of_period else None
    key += (str(date),) if of_period else ()
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
    stem = frame.uri.rpartition("/")[2].rpartition(".")[0]
    words = (
        _UNSAFE.sub("-", str(word))[:_READABLE_CHARACTERS].strip("-_")
        for word in (frame.id, date or stem)
        if word is not None
    )
    return "_".join([*filter(None, words), digest])


def store(
    uri: str, data: bytes, unit_io: UnitIO, writes: deque[Future[Any]], most_in_flight: int
) -> Future[Any] | None:
    """Write a local file, or add a remote one to the `writes` under way and return its write."""
    if not scheme(uri):
        write_file(Path(uri), data, durable=False)  # The commit that counts the file syncs it.
        return None
    writes.append(write := unit_io.start(partial(unit_io.store.write, uri, data)))
    while len(writes) > most_in_flight:
        unit_io.result(writes.popleft())
    return write
