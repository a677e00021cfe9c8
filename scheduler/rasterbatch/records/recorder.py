"""Keeping a run's record true while the run goes on."""

import contextlib
import itertools
import json
import math
import os
import platform
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from datetime import UTC, date, datetime
from importlib import metadata
from typing import Any, Literal, cast

import numpy as np

from rasterbatch import logs
from rasterbatch.discovery.catalog import Discovery
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import CheckedJob
from rasterbatch.options import Options
from rasterbatch.output.folder import RUNS, Folder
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
    WindowsRecord,
)
from rasterbatch.records.tally import SAMPLES, Tally
from rasterbatch.running.budget import Budget
from rasterbatch.running.resources import Resources
from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.gdal import settings
from rasterbatch_workers.messages import Reading
from rasterbatch_workers.storage.access import S3Access
from rasterbatch_workers.storage.meter import KINDS, Usage
from rasterbatch_workers.storage.redaction import redact
from rasterbatch_workers.tasks.introspection import name_of

NAMED_AT_MOST = 100
_MOST_MOMENTS = 600
_LIBRARIES = ("rasterbatch", "rasterio", "aiobotocore", "fsspec", "numpy", "pyarrow", "shapely")


def requests_of(usage: Usage) -> Requests:
    return cast("Requests", {kind: usage.requests[kind] for kind in KINDS})


def failure_of(error: ObjectError) -> Failure:
    return Failure(uri=redact(error.uri), reason=error.reason.value, message=redact(error.detail))


def in_one_line(failure: Failure) -> str:
    return "{uri}: {reason}: {message}".format_map(failure).partition("\n")[0]


def stated_options(options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the options that are not at their defaults, and the names of those in memory."""
    stated, in_memory = {}, []
    for field in fields(options):
        value = getattr(options, field.name)
        if value is field.default or (
            type(value) is type(field.default) and value == field.default
        ):
            continue
        if field.name == "task" and callable(value):
            value = name_of(value)
            in_memory += ["task"] if "<" in value or value.startswith("__main__") else []
        if field.name in ("manifest", "fields", "windows", "dask") and not isinstance(value, str):
            in_memory.append(field.name)
        else:
            stated[field.name] = _plain(value)
    return stated, in_memory


def _plain(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return redact(os.fspath(value))
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, Sequence):
        return [_plain(each) for each in value]
    if isinstance(value, date):
        return value.isoformat()
    # NaN is a nodata value but no JSON number.
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _blank_record(job: CheckedJob) -> RunRecord:
    now = datetime.now(UTC)
    stated, in_memory = stated_options(job.options)
    none = requests_of(Usage())
    return RunRecord(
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
        gdal_options=dict(settings.THREAD_OPTIONS),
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


class Recorder:
    """`record` is filled in as facts become known; `save` adds the running totals."""

    def __init__(self, job: CheckedJob, budget: Budget) -> None:
        self._budget, self._started = budget, time.monotonic()
        self._moment_gap_s = 0.2
        self.tally: Tally | None = None
        self.lost_counts = False
        self.record = _blank_record(job)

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

    def loaded(self, windows: Windows | None) -> None:
        if windows is None:
            return
        problems = [
            {"id": _plain(windows.ids[row].as_py()), "problem": problem}
            for row, problem in itertools.islice(windows.problems.items(), NAMED_AT_MOST)
        ]
        self.record["windows"] = WindowsRecord(
            total=len(windows), untouched=None, untouched_file=None, problems=problems
        )
        if problems:
            examples = "; ".join(f"{each['id']}: {each['problem']}" for each in problems[:5])
            message = f"{len(windows.problems)} field(s) were repaired or left out ({examples})"
            self.warn("bad_geometries", message)

    def staffed(self, resources: Resources, reading: Reading, access: S3Access | None) -> None:
        """Record the settings that the workers run with."""
        record = self.record
        if reading.sidecars == "probe":
            record["discovery"]["sidecars"] = "probed"
        record["settings"] |= {
            "processes": resources.processes,
            "memory_bytes": resources.memory_bytes,
        }
        record["gdal_options"]["GDAL_INGESTED_BYTES_AT_OPEN"] = "sized to each object"
        if resources.processes:
            record["gdal_options"] |= settings.PROCESS_OPTIONS
        if access:
            access = replace(access, endpoint=redact(access.endpoint))
            record["settings"] |= {"endpoint": access.endpoint, "region": access.region}
            record["gdal_options"] |= settings.endpoint_options(access)

    def discovered(self, discovery: Discovery) -> None:
        declined = self.record["job"].get("probe_sidecars") is False
        unknown: Literal["ignored", "sampled"] = "ignored" if declined else "sampled"
        self.record["discovery"].update(
            {
                "path": discovery.path,
                "fallback_reason": discovery.fallback_reason,
                "objects": len(discovery.catalog),
                "duplicates": discovery.duplicates,
                "manifest_format": discovery.manifest_format,
                "key_reading": discovery.key_reading,
                "sidecars": unknown if discovery.sidecars == "unknown" else discovery.sidecars,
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

    async def save(self, folder: Folder) -> None:
        """Write the record, counting in it the request that writes it and any repeats of that."""
        name, usage = f"{RUNS}/{self.record['run_id']}.json", self._budget.usage("output")
        retries = None
        while usage.retries != retries:
            retries = usage.retries
            self._add_totals(foreseen=Usage.of(put=1) if folder.remote else None)
            await folder.write(name, json.dumps(self.record, indent=1).encode())

    def _add_totals(self, foreseen: Usage | None) -> None:
        record, prices = self.record, self._budget.prices
        record["requests_are_lower_bound"] = self.lost_counts or record["status"] == "unfinished"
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
        if self.tally:
            self.tally.add_to(record)
