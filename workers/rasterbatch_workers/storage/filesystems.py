"""The stores that have no backend of their own, through fsspec."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import fsspec

from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Kind, Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import scheme
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span

T = TypeVar("T")
_PAGE_KEYS = 1000


class FsspecBackend:
    """A Backend that counts each call as one request, whatever the library sends for it."""

    async def _call(self, kind: Kind, uri: str, meter: Meter, call: Callable[[Any, str], T]) -> T:
        try:
            filesystem = fsspec.filesystem(scheme(uri))
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot reach {scheme(uri)}:// locations: {error}") from error
        filesystem.invalidate_cache()
        meter.charge(kind)
        try:
            return await asyncio.to_thread(call, filesystem, filesystem._strip_protocol(uri))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise ObjectError(uri, Reason.MISSING, "no such object") from error
        except PermissionError as error:
            raise ObjectError(uri, Reason.DENIED, str(error)) from error
        except FileExistsError as error:
            raise ObjectError(uri, Reason.CHANGED, "someone else wrote it first") from error
        except MemoryError:
            raise
        except Exception as error:  # Not every library's HTTP errors are OSErrors.
            detail = redact(f"{type(error).__name__}: {error}")
            raise ObjectError(uri, Reason.UNAVAILABLE, detail) from error

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        # fsspec has no conditional read. The first read takes the version before the bytes, and
        # later reads take the version after them, so any overwrite in between shows as a change.
        before = None if etag else await self.stat(uri, meter)
        start, stop = span or (None, None)
        data = await self._call(
            "get", uri, meter, lambda fs, path: fs.cat_file(path, start=start, end=stop)
        )
        meter.note(bytes_read=len(data))
        entry = before or await self.stat(uri, meter)
        return Body(data, entry.size or 0, entry.etag)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        info = await self._call("head", uri, meter, lambda fs, path: fs.info(path))
        if info["type"] == "directory":
            raise ObjectError(uri, Reason.MISSING, "this is a folder, not a file")
        return _entry(uri, info)

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        if etag and (await self.stat(uri, meter)).etag != etag:
            raise ObjectError(uri, Reason.CHANGED, "someone else wrote it first")
        mode = "create" if etag == ABSENT else "overwrite"
        await self._call("put", uri, meter, lambda fs, path: fs.pipe_file(path, data, mode=mode))
        return (await self.stat(uri, meter)).etag

    async def delete(self, uri: str, meter: Meter) -> None:
        await self._call("delete", uri, meter, lambda fs, path: fs.rm_file(path))

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page:
        def listed(filesystem: Any, path: str) -> list[dict[str, Any]]:
            found = filesystem.ls(path, detail=True)
            return [info for info in found if info["name"].strip("/") != path.strip("/")]

        entries, folders = [], []
        for info in await self._call("list", folder, meter, listed):
            uri = folder + info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                folders.append(uri + "/")
            else:
                entries.append(_entry(uri, info))
        return Page(sorted(entries), sorted(folders), None)

    async def descendants(self, folder: str, meter: Meter) -> list[Entry]:
        def listed(filesystem: Any, path: str) -> list[Entry]:
            start = path.rstrip("/") + "/"
            return [
                _entry(folder + name.removeprefix(start), info)
                for name, info in filesystem.find(path, detail=True).items()
                if name.startswith(start) and info["type"] != "directory"
            ]

        entries = await self._call("list", folder, meter, listed)
        # fsspec does not report its requests, so one LIST is counted for each further page.
        meter.count("list", max(0, len(entries) - 1) // _PAGE_KEYS)
        return entries

    async def close(self) -> None:
        """Do nothing, because fsspec caches and closes its own filesystems."""


def _entry(uri: str, info: dict[str, Any]) -> Entry:
    names = ("LastModified", "last_modified", "mtime", "created")
    time = next((info[name] for name in names if info.get(name)), None)
    if isinstance(time, int | float):
        time = datetime.fromtimestamp(time, UTC)
    modified = time.astimezone(UTC).isoformat() if isinstance(time, datetime) else None
    etag = info.get("ETag") or info.get("etag") or f"{info['size']}-{modified}"
    return Entry(uri, info["size"], str(etag).replace('"', ""), modified)
