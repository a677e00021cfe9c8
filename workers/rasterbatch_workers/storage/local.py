"""Files on a local or mounted disk."""

import asyncio
import contextlib
import ctypes
import errno
import os
import stat
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from rasterbatch_workers.core.errors import ObjectError, OutputError, Reason, overwritten
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span

T = TypeVar("T")
TEMPORARY_SUFFIX = ".rasterbatch-tmp"
# From this many files on, flushing their file system once is quicker than flushing each.
_MANY_FILES = 64


class LocalBackend:
    """A Backend whose calls are not requests, and so are never counted."""

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        return await asyncio.to_thread(read_file, uri, span)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        return stat_file(uri)

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        return await asyncio.to_thread(write_file, Path(uri), data, etag)

    async def delete(self, uri: str, meter: Meter) -> None:
        _translated(uri, Path(uri).unlink)

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        return await asyncio.to_thread(list_folder, folder)

    async def close(self) -> None:
        """Nothing stays open between calls."""


def read_file(path: str, span: Span | None) -> Body:
    return _translated(path, lambda: _read(path, span))


def read_if_small(path: str, most_bytes: int) -> Body | None:
    """Return a whole file in one version, unless it is too large."""
    before = stat_file(path)
    if (before.size or 0) > most_bytes:
        return None
    body = read_file(path, None)
    if body.etag != before.etag:
        raise overwritten(path)
    return body


def list_folder(folder: str) -> Page:
    """Return a local folder's own files and subfolders. A missing folder is empty."""
    try:
        return _translated(folder, lambda: _children(folder))
    except ObjectError as error:
        if error.reason is Reason.MISSING:
            return Page([], [], None)
        raise


def stat_file(path: str) -> Entry:
    """Return the entry of a local file; a folder counts as missing, as it would on S3."""
    status = _translated(path, lambda: os.stat(path))  # noqa: PTH116 (a Path takes longer)
    if stat.S_ISDIR(status.st_mode):
        raise ObjectError(path, Reason.MISSING, "this is a folder, not a file")
    return _entry(path, status)


def _translated(path: str, call: Callable[[], T]) -> T:
    try:
        return call()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise ObjectError(path, Reason.MISSING, str(error.strerror)) from error
    except PermissionError as error:
        raise ObjectError(path, Reason.DENIED, str(error.strerror)) from error
    except OSError as error:
        raise ObjectError(path, Reason.UNAVAILABLE, str(error.strerror)) from error


def _etag(status: os.stat_result) -> str:
    return f"{status.st_size:x}-{status.st_mtime_ns:x}"


def _entry(path: str, status: os.stat_result) -> Entry:
    modified = datetime.fromtimestamp(int(status.st_mtime), UTC).isoformat()
    return Entry(path, status.st_size, _etag(status), modified)


def _read(path: str, span: Span | None) -> Body:
    with open(path, "rb") as file:  # noqa: PTH123 (a Path per block is measurable)
        if span:
            file.seek(span.start)
        data = file.read(span.stop - span.start if span else -1)
        # The status is taken after the read, so that a write during the read changes the ETag.
        status = os.fstat(file.fileno())
    return Body(data, status.st_size, _etag(status))


def write_file(path: Path, data: bytes, etag: str | None = None, *, durable: bool = True) -> str:
    """Replace a file atomically. Unless `durable`, it is safe only after `sync_files`."""
    # Readers of a Parquet dataset skip names that start with a dot.
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        if not path.parent.is_dir():
            _make_folder(path.parent)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                # The file that is replaced may be one that a commit already counts.
                if durable or path.exists():
                    file.flush()
                    os.fsync(file.fileno())
            if etag is not None and etag != (_etag(path.stat()) if path.exists() else ABSENT):
                raise ObjectError(str(path), Reason.CHANGED, "someone else wrote the file first")
            temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        if durable:
            _sync_folder(path.parent)
        return _etag(path.stat())
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def sync_files(uris: Iterable[str]) -> None:
    """Wait until local files and their names are on disk, whichever process wrote them.

    Remote URIs are passed over, since a store has made an object durable when it answers.
    """
    folders: dict[Path, list[Path]] = {}
    for path in (Path(uri) for uri in uris if not scheme(uri)):
        folders.setdefault(path.parent, []).append(path)
    for folder, paths in folders.items():
        try:
            if len(paths) < _MANY_FILES or not _sync_file_system(folder):
                for path in paths:
                    with _descriptor(path) as file:
                        os.fsync(file)
            _sync_folder(folder)
        except OSError as error:
            raise OutputError(f"cannot flush the files in {folder}: {error.strerror}") from error


def _sync_file_system(folder: Path) -> bool:
    """Flush the file system that holds `folder`; return False where that did not succeed."""
    with _descriptor(folder) as file:
        return sys.platform == "linux" and bool(ctypes.CDLL(None).syncfs(file) == 0)


def _sync_folder(folder: Path) -> None:
    try:
        with _descriptor(folder) as file:
            os.fsync(file)
    except OSError as error:
        # Some mounted stores cannot flush a folder, and a folder may be writable but not readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


def _make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, so that they survive a power cut."""
    if not folder.parent.exists():
        _make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    _sync_folder(folder.parent)


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _children(folder: str) -> Page:
    entries, folders = [], []
    with os.scandir(folder) as items:
        for item in items:
            try:
                if item.is_dir():
                    if not (item.is_symlink() and _is_ancestor(item.path, folder)):
                        folders.append(item.path + "/")
                elif stat.S_ISREG((status := item.stat()).st_mode):
                    entries.append(_entry(item.path, status))
            except OSError as error:
                if item.is_symlink():
                    # A broken link is listed, so that reading it reports a failure.
                    entries.append(Entry(item.path, None, None, None))
                # A file that vanishes during the listing, such as a temporary file, is skipped.
                elif not isinstance(error, FileNotFoundError):
                    raise
    return Page(sorted(entries), sorted(folders), None)


def _is_ancestor(link: str, folder: str) -> bool:
    return any(step.samefile(link) for step in (Path(folder), *Path(folder).parents))
