"""Keeping a run's record true while the run goes on."""

import contextlib
import os
import platform
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from datetime import UTC, date, datetime
from importlib import metadata
from typing import Any, cast

from rasterbatch import logs, user_task
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.job import CheckedJob
from rasterbatch.options import Options
from rasterbatch.records.record import (
    FORMAT_VERSION,
    DiscoveryRecord,
    Failure,
    Moment,
    Objects,
    Phase,
    Requests,
    RunRecord,
    Timings,
)
from rasterbatch.records.tally import SAMPLES, Tally
from rasterbatch.running.budget import Budget
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.gdal.settings import THREAD_OPTIONS
from rasterbatch_workers.storage.meter import KINDS, Usage
from rasterbatch_workers.storage.uris import redact

_MOST_MOMENTS = 600
_LIBRARIES = ("rasterbatch", "rasterio", "aiobotocore", "fsspec", "numpy", "pyarrow", "shapely")


def requests_of(usage: Usage) -> Requests:
    return cast("Requests", {kind: usage.requests[kind] for kind in KINDS})


def failure_of(error: ObjectError) -> Failure:
    return Failure(uri=redact(error.uri), reason=error.reason.value, message=redact(error.detail))


def stated_options(options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the options that differ from their defaults, and the names of those JSON cannot hold."""
    stated, in_memory = {}, []
    for field in fields(options):
        value = getattr(options, field.name)
        if value is field.default or (
            type(value) is type(field.default) and value == field.default
        ):
            continue
        if field.name == "task" and callable(value):
            value = user_task.name_of(value)
            in_memory += ["task"] if "<" in value or value.startswith("__main__") else []
        if field.name in ("manifest", "fields", "windows", "dask") and not isinstance(value, str):
            in_memory.append(field.name)
        else:
            stated[field.name] = _plain(value)
    return stated, in_memory


def _plain(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return redact(os.fspath(value))
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, Sequence):
        return [_plain(each) for each in value]
    if isinstance(value, date):
        return value.isoformat()
    # NaN is a nodata value but no JSON number.
    return (
        value
        if isinstance(value, int) or (isinstance(value, float) and value - value == 0)
        else str(value)
    )


class Recorder:
    """`record` is filled in as facts become known; `snapshot` adds the running totals."""

    def __init__(self, job: CheckedJob, budget: Budget) -> None:
        self._budget, self._started = budget, time.monotonic()
        self._moment_gap_s = 0.2
        self.tally: Tally | None = None
        now = datetime.now(UTC)
        stated, in_memory = stated_options(job.options)
        none = requests_of(Usage())
        self.record = RunRecord(
            format_version=FORMAT_VERSION,
            run_id=f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z-{secrets.token_hex(3)}",
            status="unfinished",
            error=None,
            seed=job.seed,
            shard=list(job.shard),
            job=stated,
            in_memory=in_memory,
            settings={"reader": job.reading.reader},
            versions={"python": platform.python_version()}
            | {name: metadata.version(name) for name in _LIBRARIES},
            timings=Timings(
                started_at=now.isoformat(), updated_at=now.isoformat(), wall_s=0, stages_s={}
            ),
            gdal_options=dict(THREAD_OPTIONS),
            discovery=DiscoveryRecord(
                path=None,
                fallback_reason=None,
                requests=none,
                objects=0,
                duplicates=0,
                manifest_format=None,
                key_reading=None,
                sidecars=None,
                saved_listing=None,
            ),
            requests=none,
            requests_are_lower_bound=True,
            phases={},
            objects=Objects(
                ok=0, skipped=0, missing=0, failed=0, pending=0, unneeded=0, unchecked=0, stale=0
            ),
            windows=None,
            rows=0,
            bytes_read=0,
            retries=0,
            throttles=0,
            cost_usd=0.0,
            prices=asdict(job.prices),
            opened={},
            read={},
            values={},
            with_sidecars=0,
            latency_s={},
            peak_memory_bytes=0,
            timeline=[],
            prefixes=[],
            slowest=[],
            failure_reasons={},
            failures=[],
            stale=[],
            warnings=[],
            reconcile=None,
        )

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started, stages = time.monotonic(), self.record["timings"]["stages_s"]
        try:
            yield
        finally:
            stages[name] = round(stages.get(name, 0) + time.monotonic() - started, 3)

    def warn(self, name: str, message: str) -> None:
        self.record["warnings"].append(redact(message))
        logs.event("warning", name, message=redact(message))

    def discovered(self, discovery: Discovery) -> None:
        self.record["discovery"].update(
            {
                "path": discovery.path,
                "fallback_reason": discovery.fallback_reason,
                "objects": len(discovery.catalog),
                "duplicates": discovery.duplicates,
                "manifest_format": discovery.manifest_format,
                "key_reading": discovery.key_reading,
            }
        )
        logs.event("info", "discovered", path=discovery.path, objects=len(discovery.catalog))
        if discovery.fallback_reason:
            self.warn("fell_back_to_listing", f"{discovery.fallback_reason}; listed instead")

    def failed(self, error: ObjectError, objects: int = 1) -> None:
        record, failure = self.record, failure_of(error)
        missing = error.reason is Reason.MISSING
        record["objects"]["missing" if missing else "failed"] += objects
        reasons = record["failure_reasons"]
        reasons[failure["reason"]] = reasons.get(failure["reason"], 0) + objects
        if sum(each["reason"] == failure["reason"] for each in record["failures"]) < SAMPLES:
            record["failures"].append(failure)
        logs.event("warning" if missing else "error", "object_failed", **failure)

    def mark(self, in_flight: int, concurrency: int, *, last: bool = False) -> None:
        """Add a moment to the timeline, which is thinned as it grows."""
        timeline, at_s = self.record["timeline"], time.monotonic() - self._started
        if timeline and at_s - timeline[-1]["at_s"] < self._moment_gap_s and not last:
            return
        if len(timeline) >= _MOST_MOMENTS:
            timeline[:], self._moment_gap_s = timeline[::2], self._moment_gap_s * 2
        usage = self._budget.total()
        timeline.append(
            Moment(
                at_s=round(at_s, 3),
                objects=self.record["objects"]["ok"],
                requests=usage.total_requests,
                bytes_read=usage.bytes_read,
                throttles=usage.throttles,
                in_flight=in_flight,
                concurrency=concurrency,
            )
        )

    def snapshot(self, foreseen: Usage | None = None) -> RunRecord:
        """Return the record as of now, counting `foreseen` output requests as sent."""
        record, prices = self.record, self._budget.prices
        phases = {name: usage.copy() for name, usage in self._budget.phases.items()}
        total = self._budget.total()
        if foreseen:
            total.add(foreseen)
            phases.setdefault("output", Usage()).add(foreseen)
        record["timings"]["updated_at"] = datetime.now(UTC).isoformat()
        record["timings"]["wall_s"] = round(time.monotonic() - self._started, 3)
        record["discovery"]["requests"] = requests_of(phases.get("discovery", Usage()))
        record["phases"] = {
            name: Phase(
                requests=requests_of(usage),
                bytes_read=usage.bytes_read,
                cost_usd=usage.cost_usd(prices),
            )
            for name, usage in phases.items()
            if usage.total_requests
        }
        record["requests"], record["cost_usd"] = requests_of(total), total.cost_usd(prices)
        record["bytes_read"], record["retries"], record["throttles"] = (
            total.bytes_read,
            total.retries,
            total.throttles,
        )
        if tally := self.tally:
            record["objects"]["stale"], record["stale"] = tally.stale, tally.stale_uris
            record["opened"], record["read"] = (
                dict(tally.notes["opened"]),
                dict(tally.notes["read"]),
            )
            record["values"], record["with_sidecars"] = (
                dict(tally.notes["values"]),
                tally.notes["sidecars"].total(),
            )
            record["latency_s"], record["prefixes"], record["slowest"] = (
                tally.latency_s(),
                tally.prefixes(),
                tally.slowest(),
            )
        return record
