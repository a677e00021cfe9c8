"""Building the record of a run from its events. No decision of a run reads the record."""

import json
import platform
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import cast

from rasterbatch import logs
from rasterbatch.job import Job
from rasterbatch.output.folder import RUNS, Folder
from rasterbatch.records import events
from rasterbatch.records.events import Event
from rasterbatch.records.record import (
    FORMAT_VERSION,
    DiscoveryRecord,
    Objects,
    Phase,
    Requests,
    RunRecord,
    TimelinePoint,
    Timings,
    UnselectedRecord,
    WindowsRecord,
)
from rasterbatch.records.tally import MAX_EXAMPLES, Tally
from rasterbatch_workers.core.errors import ObjectError, Reason, failure_of
from rasterbatch_workers.core.meter import KINDS, Usage
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.gdal import settings

MAX_LISTED = 100
_MAX_TIMELINE_POINTS = 600
_LIBRARIES = ("rasterbatch", "rasterio", "aiobotocore", "fsspec", "numpy", "pyarrow", "shapely")


def requests_of(usage: Usage) -> Requests:
    return cast("Requests", {kind: usage.requests[kind] for kind in KINDS})


def _blank_record(job: Job) -> RunRecord:
    now = datetime.now(UTC)
    stated, in_memory = job.stated
    no_requests = requests_of(Usage())
    return RunRecord(
        format_version=FORMAT_VERSION,
        run_id=f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z-{secrets.token_hex(3)}",
        status="unfinished",
        error=None,
        seed=job.seed,
        shard=list(job.shard),
        job=stated,
        in_memory=in_memory,
        settings={"reader": job.read_options.reader},
        versions={"python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        timings=Timings(
            started_at=now.isoformat(), updated_at=now.isoformat(), wall_s=0, stages_s={}
        ),
        gdal_options=dict(settings.THREAD_OPTIONS),
        discovery=DiscoveryRecord(
            path=None,
            fallback_reason=None,
            requests=no_requests,
            objects=0,
            duplicates=0,
            manifest_format=None,
            key_reading=None,
            sidecars=None,
            saved_listing=None,
        ),
        requests=no_requests,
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
    """Updates `record` and the log from events. `phases` is the run's live usage by phase."""

    def __init__(self, job: Job, phases: Mapping[str, Usage]) -> None:
        self._phases, self._prices, self._started = phases, job.prices, time.monotonic()
        self._timeline_gap_s = 0.2
        self._tally: Tally | None = None
        self._lost_counts = False
        self.record = _blank_record(job)

    def on(self, event: Event) -> None:  # noqa: C901 (There is one case for each kind of event.)
        """Apply one event to the record."""
        record, objects = self.record, self.record["objects"]
        match event:
            case events.UnitFinished(unit, result):
                assert self._tally
                objects["pending"] -= unit.object_count
                objects["ok"] += 0 if result.error else unit.object_count
                self._tally.add(event)
            case events.SliceFinished(result, prefix):
                assert self._tally
                self._tally.add_requests(result.usage, prefix)
            case events.UnselectedCounted():
                record["unselected"] = cast("UnselectedRecord", event._asdict())
            case events.ObjectsFailed(error, count):
                self._on_failure(error, count)
            case events.Progress():
                self._on_progress(event)
            case events.Committed(rows):
                record["rows"] = rows
            case events.Warned(name, message):
                record["warnings"].append(redact(message))
                logs.event("warning", name, message=redact(message))
            case events.StageTimed(name, seconds):
                stages = record["timings"]["stages_s"]
                stages[name] = round(stages.get(name, 0) + seconds, 3)
            case events.WindowsLoaded(total, problems):
                record["windows"] = WindowsRecord(
                    total=total, untouched=None, untouched_file=None, problems=problems
                )
            case events.Discovered():
                record["discovery"].update(cast("DiscoveryRecord", event._asdict()))
                logs.event("info", "discovered", path=event.path, objects=event.objects)
            case events.ListingSaved(uri):
                record["discovery"]["saved_listing"] = uri
                hint = f"to skip the listing next time, add --manifest {uri}"
                logs.event("info", "listing_saved", hint=hint)
            case events.Reconciled(differences):
                record["reconcile"] = differences
            case events.WorkPlanned(pending, skipped, unchecked, unneeded, prefixes):
                objects["pending"], objects["skipped"] = pending, skipped
                objects["unchecked"], objects["unneeded"] = unchecked, unneeded
                self._tally = Tally(prefixes)
            case events.WorkersStarted():
                self._on_workers(event)
            case events.UntouchedCounted(count, file):
                assert record["windows"]
                record["windows"].update({"untouched": count, "untouched_file": file})
            case events.RunEnded(status, cause):
                record["status"], record["error"] = status, cause

    def _on_workers(self, workers: events.WorkersStarted) -> None:
        record = self.record
        if workers.probe_every_object:
            record["discovery"]["sidecars"] = "probed"
        record["settings"] |= {"processes": workers.processes, "memory_bytes": workers.memory_bytes}
        record["gdal_options"]["GDAL_INGESTED_BYTES_AT_OPEN"] = "sized to each object"
        if workers.processes:
            record["gdal_options"] |= settings.PROCESS_OPTIONS
        if workers.access:
            access = replace(workers.access, endpoint=redact(workers.access.endpoint))
            record["settings"] |= {"endpoint": access.endpoint, "region": access.region}
            record["gdal_options"] |= settings.endpoint_options(access)

    def _on_failure(self, error: ObjectError, objects: int) -> None:
        record, failure = self.record, failure_of(error)
        missing = error.reason is Reason.MISSING
        record["objects"]["missing" if missing else "failed"] += objects
        reasons = record["failure_reasons"]
        reasons[failure["reason"]] = reasons.get(failure["reason"], 0) + objects
        if sum(each["reason"] == failure["reason"] for each in record["failures"]) < MAX_EXAMPLES:
            record["failures"].append(failure)
        logs.event("warning" if missing else "error", "object_failed", **failure)

    def _on_progress(self, progress: events.Progress) -> None:
        record, self._lost_counts = self.record, progress.lost_counts
        record["peak_memory_bytes"] = progress.peak_memory_bytes
        record["settings"]["concurrency"] = progress.concurrency
        if progress.gdal_version:
            record["versions"]["gdal"] = progress.gdal_version
        timeline, at_s = record["timeline"], time.monotonic() - self._started
        if timeline and at_s - timeline[-1]["at_s"] < self._timeline_gap_s and not progress.last:
            return
        # The timeline is thinned as it grows, so that a long run has a small record.
        if len(timeline) >= _MAX_TIMELINE_POINTS:
            timeline[:], self._timeline_gap_s = timeline[::2], self._timeline_gap_s * 2
        usage = Usage.sum(self._phases.values())
        timeline.append(
            TimelinePoint(
                at_s=round(at_s, 3),
                objects=self.record["objects"]["ok"],
                requests=usage.total_requests,
                bytes_read=usage.bytes_read,
                throttles=usage.throttles,
                in_flight=progress.in_flight,
                concurrency=progress.concurrency,
            )
        )

    async def save(self, folder: Folder) -> None:
        """Write the record, counting in it the PUT that writes it and any retries of that PUT."""
        name, retries = f"{RUNS}/{self.record['run_id']}.json", None
        while self._phases["output"].retries != retries:
            retries = self._phases["output"].retries
            self._add_totals(upcoming=Usage.of(put=1) if folder.remote else None)
            await folder.write(name, json.dumps(self.record, indent=1).encode())

    def _add_totals(self, upcoming: Usage | None) -> None:
        record, prices = self.record, self._prices
        record["requests_are_lower_bound"] = self._lost_counts or record["status"] == "unfinished"
        phases = {name: usage.copy() for name, usage in self._phases.items()}
        total = Usage.sum(self._phases.values())
        if upcoming:
            total.add(upcoming)
            phases.setdefault("output", Usage()).add(upcoming)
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
        record["bytes_read"] = total.bytes_read
        record["retries"], record["throttles"] = total.retries, total.throttles
        if self._tally:
            self._tally.add_to(record)
