"""Dividing a machine's cores and memory among workers."""

import contextlib
import ctypes
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa

from rasterbatch.job import Capacity
from rasterbatch_workers.core.cpus import allowed_cpus
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.runtime.messages import MAX_UNITS

_MIB = 2**20
_CGROUP = Path("/sys/fs/cgroup")
_DEFAULT_SHARE = 0.8
# Measured: an idle worker with GDAL, PROJ and NumPy; a thread with its PROJ context and buffers.
_WORKER_BYTES = 130 * _MIB
_THREAD_BYTES = 4 * _MIB
_SCHEDULER_GROWTH_BYTES = 48 * _MIB
# What the scheduler holds of rows at most: those that wait, and the files that it writes.
_WRITER_BYTES = 100 * _MIB
# A worker indexes the fields and orders them, and the scheduler tracks which windows are done.
_INDEX_BYTES_PER_WINDOW = 120
_STATE_BYTES_PER_WINDOW = 50
_LEAST_WORKING_BYTES = 48 * _MIB


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    """The number of worker processes, and the cores, memory and open objects of each."""

    processes: int
    """0 where the one worker runs in the scheduler's process."""
    cores_each: int
    working_bytes_each: int
    objects_each: int
    memory_bytes: int
    cpus: tuple[int, ...] = ()
    """The CPU of each process, where they are pinned."""


class JobSize(NamedTuple):
    """The sizes on which a job's need for memory depends."""

    windows: int = 0
    windows_bytes: int = 0
    """The size of the windows that each worker process is sent."""
    rows_bytes: float = 0
    """A generous guess at the size of all the results."""


_SMALL_JOB = JobSize()


def pinned(resources: Resources) -> Resources:
    """Pin each process to a CPU, but only if there is one process for every allowed CPU.

    With fewer processes, concurrent runs would all be pinned to the same few CPUs.
    """
    cpus = allowed_cpus()
    return replace(resources, cpus=cpus) if len(cpus) == resources.processes else resources


def cores() -> int:
    """Return the cores that this process may use, within a container's quota."""
    count = len(allowed_cpus()) or os.cpu_count() or 1
    quota = _cgroup("cpu.max") or [
        *_cgroup("cpu/cpu.cfs_quota_us"),
        *_cgroup("cpu/cpu.cfs_period_us"),
    ]
    return min(count, math.ceil(quota[0] / quota[1])) if len(quota) == 2 and quota[0] > 0 else count


def default_memory_bytes() -> int:
    limits = [*_cgroup("memory.max"), *_cgroup("memory/memory.limit_in_bytes")]
    return int(min([psutil.virtual_memory().total, *limits]) * _DEFAULT_SHARE)


def release_freed_memory() -> None:
    """Hand back to the system the memory that this process has freed, and keeps for reuse."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup(name: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    return []


def divide(
    capacity: Capacity,
    *,
    wanted_processes: int,
    cores: int,
    used_bytes: int,
    size: JobSize = _SMALL_JOB,
) -> Resources:
    """Return each worker's share of cores and memory, after the scheduler's `used_bytes`.

    Unless the user has set the number of processes, it is reduced when memory is short.
    """
    memory_bytes = capacity.memory_bytes or default_memory_bytes()
    writer_bytes = int(min(_WRITER_BYTES, size.rows_bytes))
    # The guess at the results may be far too high, so it must not use up a small limit.
    kept_bytes = min(writer_bytes, memory_bytes // 5)
    state_bytes = _SCHEDULER_GROWTH_BYTES + _STATE_BYTES_PER_WINDOW * size.windows
    free_bytes = memory_bytes - used_bytes - state_bytes - kept_bytes
    index_bytes = _INDEX_BYTES_PER_WINDOW * size.windows
    fixed_bytes = _WORKER_BYTES + size.windows_bytes + index_bytes
    processes = capacity.processes
    if processes is None:
        fitting = free_bytes // (fixed_bytes + 2 * _LEAST_WORKING_BYTES)
        processes = min(wanted_processes, capacity.concurrency or cores, max(0, fitting))
    # A worker inside the scheduler's process shares its libraries and windows, so it needs less.
    share_bytes = (
        free_bytes // processes - fixed_bytes
        if processes
        else free_bytes - _WORKER_BYTES // 2 - index_bytes
    )
    # The default memory limit is only an estimate, so it never rules out one process per core.
    if share_bytes < _LEAST_WORKING_BYTES and (capacity.memory_bytes or processes > cores):
        least = memory_bytes + (_LEAST_WORKING_BYTES - share_bytes) * max(1, processes)
        least += min(writer_bytes - kept_bytes, (least - memory_bytes) // 4)
        fewer = ", or use fewer --processes" if processes > 1 else ""
        default = "" if capacity.memory_bytes else f", by default {memory_bytes // _MIB}MiB,"
        raise InputError(
            f"--memory{default} is too small for this job; "
            f"give at least {least // _MIB + 1}MiB{fewer}"
        )
    share_bytes = max(share_bytes, _LEAST_WORKING_BYTES)
    objects_each = min(MAX_UNITS, share_bytes // 3 // _THREAD_BYTES)
    return Resources(
        processes=processes,
        cores_each=max(1, cores // max(1, processes)),
        working_bytes_each=share_bytes - objects_each * _THREAD_BYTES,
        objects_each=objects_each,
        memory_bytes=memory_bytes,
    )
