"""Locks on an output folder, which do not stay locked after their holder is killed."""

import asyncio
import contextlib
import fcntl
import json
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Protocol, TextIO

import psutil

from rasterbatch.output.folder import LOCKS, Folder
from rasterbatch_workers.core.errors import BatchError, InputError, ObjectError, OutputError, Reason
from rasterbatch_workers.core.uris import join
from rasterbatch_workers.storage.backend import ABSENT, Body
from rasterbatch_workers.storage.store import unless_missing

LEASE_S = 30.0
_SHARED = "shared-files"


class Lock(Protocol):
    async def acquire(self) -> bool:
        """Take the lock, or return False if a living process has it."""
        ...

    async def renew(self) -> None:
        """Raise OutputError if the lock has been lost. Call it every few seconds."""
        ...

    async def release(self) -> None: ...


class FileLock:
    """The operating system's lock, which ends with its process."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._file: TextIO | None = None

    async def acquire(self) -> bool:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            await self.release()
            if isinstance(error, BlockingIOError):
                return False
            raise OutputError(f"cannot write {self._path}: {error.strerror}") from error
        return True

    async def renew(self) -> None:
        """Do nothing, since a file lock cannot be lost."""

    async def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class Lease:
    """A lock on an object store: an object that its holder renews with conditional writes.

    A holder on this machine is checked by its process id. A holder elsewhere counts as dead once
    the object has not changed for LEASE_S.
    """

    def __init__(self, folder: Folder, uri: str) -> None:
        self._store, self._uri = folder.store, uri
        self._token = uuid.uuid4().hex
        self._etag: str | None = None
        self._renewed_at = 0.0
        self._renewing = asyncio.Lock()

    async def acquire(self) -> bool:
        found = await self._read()
        if found and await self._is_alive(found):
            return False
        # The holder may have deleted the lease while `_is_alive` waited, so also try to create it.
        return (found is not None and await self._write(found.etag)) or await self._write(ABSENT)

    async def renew(self) -> None:
        async with self._renewing:
            due = time.monotonic() - self._renewed_at > LEASE_S / 4
            if due and not await self._write(self._etag):
                self._renewed_at = 0.0
                raise OutputError(f"another run has taken over {self._uri}, so this one stops")

    async def release(self) -> None:
        if self._renewed_at:
            self._renewed_at = 0.0
            # Another run may have taken the lease over, and then it is not ours to remove.
            if (found := await self._read()) and found.etag == self._etag:
                await self._store.delete(self._uri)

    async def _read(self) -> Body | None:
        return await unless_missing(self._store.read(self._uri))

    async def _is_alive(self, found: Body) -> bool:
        # A damaged lease is treated like one from another machine: it expires unless renewed.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            holder = json.loads(found.data)
            if holder["machine"] == _machine():
                return bool(_started_at(holder["pid"]) == holder["started_at"])
        deadline = time.monotonic() + LEASE_S
        while time.monotonic() < deadline:
            await asyncio.sleep(LEASE_S / 15)
            if (now := await self._read()) is None or now.data != found.data:
                return now is not None
        return False

    async def _write(self, expected_etag: str | None) -> bool:
        pid = os.getpid()
        holder: dict[str, Any] = {"machine": _machine(), "pid": pid, "started_at": _started_at(pid)}
        data = json.dumps(holder | {"token": self._token, "time": time.time()}).encode()
        try:
            self._etag = await self._store.write(self._uri, data, etag=expected_etag)
        except ObjectError as error:
            # When replacing a lease, "missing" means that the lease was deleted. When creating one,
            # it means that the bucket does not exist.
            is_gone = error.reason is Reason.MISSING and expected_etag != ABSENT
            if error.reason is not Reason.CHANGED and not is_gone:
                raise OutputError(f"cannot write {error}") from error
            # A retried write fails its condition if the first attempt succeeded but the response
            # was lost, so check whose lease is there.
            if (found := await self._read()) is None or found.data != data:
                return False
            self._etag = found.etag
        self._renewed_at = time.monotonic()
        return True


def _machine() -> str:
    """Return a name for the set of processes whose ids this process can look up."""
    identity = [socket.gethostname()]
    with contextlib.suppress(OSError):
        identity.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        identity.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(identity)


def _started_at(pid: int) -> int | None:
    """Return when a living process started, in ticks since boot, which no clock change moves."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round((process.create_time() - psutil.boot_time()) * 100)
    return None


def _lock(folder: Folder, name: str) -> Lock:
    uri = folder.uri(join(LOCKS, name))
    return Lease(folder, uri) if folder.remote else FileLock(uri)


@contextlib.asynccontextmanager
async def claim(folder: Folder, shard: tuple[int, int]) -> AsyncIterator[Lock]:
    """Hold the lock on one shard of a folder; raise InputError if a living run overlaps it."""
    busy = InputError(f"another run is writing to {folder.root}; wait for it to end")
    own = _lock(folder, f"{shard[0]}-of-{shard[1]}")
    if not await own.acquire():
        raise busy
    async with _held(own):
        for entry in await folder.entries(LOCKS):
            name = entry.uri.rpartition("/")[2]
            if "-of-" in name and not name.endswith(f"-of-{shard[1]}"):
                other = _lock(folder, name)
                if not await other.acquire():
                    raise busy
                await other.release()
        yield own


@contextlib.asynccontextmanager
async def shared_files_lock(folder: Folder, shard: tuple[int, int]) -> AsyncIterator[None]:
    """Wait until no other shard is changing the files that all shards share."""
    if shard[1] == 1:
        yield
        return
    lock = _lock(folder, _SHARED)
    while not await lock.acquire():  # noqa: ASYNC110 (the holder is another process)
        await asyncio.sleep(0.5 if folder.remote else 0.05)
    async with _held(lock):
        yield


@contextlib.asynccontextmanager
async def _held(lock: Lock) -> AsyncIterator[None]:
    """Keep renewing a lock during the block, then release it.

    Errors of renewal are ignored here. Code that commits work calls `renew` itself, and so finds
    out if the lock has been lost.
    """

    async def renew() -> None:
        while not done.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), 1)
            # One failed renewal must not end the renewals, or the lease would lapse.
            with contextlib.suppress(BatchError):
                await lock.renew()

    done = asyncio.Event()
    task = asyncio.create_task(renew())
    try:
        yield
    finally:
        done.set()
        await task
        # A lease that cannot be released expires by itself.
        with contextlib.suppress(BatchError):
            await lock.release()
