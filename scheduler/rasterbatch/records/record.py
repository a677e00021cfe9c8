"""The run record: a JSON document, and in Python the same as a plain dict.

Later releases may add keys, but change or drop none without raising FORMAT_VERSION.
"""

from typing import Any, Literal, TypedDict

from rasterbatch_workers.core.errors import Failure

FORMAT_VERSION = 1
Status = Literal["unfinished", "ok", "failed", "error", "over_budget", "interrupted"]
"""A run is `unfinished` while it runs, and for good if it is killed."""


class Requests(TypedDict):
    """Every attempt that reached a remote store."""

    list: int
    head: int
    get: int
    put: int
    delete: int


class Phase(TypedDict):
    requests: Requests
    bytes_read: int
    cost_usd: float


class Timings(TypedDict):
    started_at: str
    updated_at: str
    wall_s: float
    stages_s: dict[str, float]


class DiscoveryRecord(TypedDict):
    path: Literal["manifest", "listing"] | None
    """None until discovery has ended."""
    fallback_reason: str | None
    requests: Requests
    objects: int
    duplicates: int
    manifest_format: str | None
    key_reading: str | None
    sidecars: Literal["listing", "manifest", "sampled", "probed", "ignored"] | None
    saved_listing: str | None


class Objects(TypedDict):
    ok: int
    skipped: int
    """Done by an earlier run."""
    missing: int
    failed: int
    pending: int
    """Not reached before the run ended."""
    unneeded: int
    """Never opened, since no window can touch them."""
    unchecked: int
    """Of `skipped`, those whose manifest cannot show a change."""
    stale: int
    """Of `ok`, those that were not as discovery described them."""


class WindowsRecord(TypedDict):
    total: int
    untouched: int | None
    untouched_file: str | None
    problems: list[dict[str, Any]]
    """The first fields that were repaired or unusable, each as `id` and `problem`."""


class TimelinePoint(TypedDict):
    """Running totals at one moment, but for the two that are levels."""

    at_s: float
    objects: int
    requests: int
    bytes_read: int
    throttles: int
    in_flight: int
    concurrency: int


class Prefix(TypedDict):
    prefix: str
    objects: int
    requests: int
    throttles: int


class Slow(TypedDict):
    uri: str
    seconds: float


class Reconciliation(TypedDict):
    only_in_listing: list[str]
    only_in_manifest: list[str]
    changed: list[str]
    counts: dict[str, int]
    """Of all the differences, where the lists hold only the first."""


class RunRecord(TypedDict):
    format_version: int
    run_id: str
    status: Status
    error: str | None
    seed: int
    shard: list[int]
    """Index and count."""
    job: dict[str, Any]
    """The options that were not left at their defaults, by their Python names."""
    in_memory: list[str]
    """The options that were Python objects, and so cannot be replayed."""
    settings: dict[str, Any]
    """What the run chose: processes, concurrency, memory_bytes, reader, endpoint, region."""
    versions: dict[str, str]
    timings: Timings
    gdal_options: dict[str, str]
    discovery: DiscoveryRecord
    requests: Requests
    requests_are_lower_bound: bool
    phases: dict[str, Phase]
    """Of inputs, discovery, checks, reading and output, those that sent requests."""
    objects: Objects
    windows: WindowsRecord | None
    rows: int
    bytes_read: int
    retries: int
    throttles: int
    cost_usd: float
    prices: dict[str, float]
    opened: dict[str, int]
    """Objects by how they were opened: vsis3 (or another GDAL driver), copy, index, local."""
    read: dict[str, int]
    """Objects by how their pixels were read: blocks, gdal, cache."""
    values: dict[str, int]
    """Objects by the nodata, scale and offset that were applied."""
    with_sidecars: int
    latency_s: dict[str, float]
    """p50, p90 and p99 of the time that a unit spent in a worker."""
    peak_memory_bytes: int
    timeline: list[TimelinePoint]
    prefixes: list[Prefix]
    slowest: list[Slow]
    failure_reasons: dict[str, int]
    failures: list[Failure]
    """The first few; `failures/` has all."""
    stale: list[str]
    warnings: list[str]
    reconcile: Reconciliation | None
