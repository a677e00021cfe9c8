"""The run record: a JSON document, and in Python the same as a plain dict.

Later releases may add keys, but change or drop none without raising FORMAT_VERSION.
"""

from typing import Any, Literal, NotRequired, TypedDict

from rasterbatch_workers.core.errors import Failure

FORMAT_VERSION = 1
Status = Literal["unfinished", "ok", "failed", "error", "over_budget", "interrupted"]
"""A run is `unfinished` while it runs, and stays so if it is killed."""


class Requests(TypedDict):
    """Counts of the requests that reached a remote store, including retries."""

    list: int
    head: int
    get: int
    put: int
    delete: int


class Phase(TypedDict):
    """The requests, bytes and cost of one phase of a run."""

    requests: Requests
    bytes_read: int
    cost_usd: float


class Timings(TypedDict):
    started_at: str
    updated_at: str
    wall_s: float
    stages_s: dict[str, float]


class DiscoveryRecord(TypedDict):
    path: Literal["manifest", "listing", "search"] | None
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
    """Counts of objects by what happened to them."""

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
    """Skipped objects for which the manifest has no means of showing a change."""
    stale: int
    """Objects in `ok` whose size or ETag differed from what discovery reported."""


class WindowsRecord(TypedDict):
    total: int
    untouched: int | None
    untouched_file: str | None
    problems: list[dict[str, Any]]
    """The first fields that were repaired or unusable, each as `id` and `problem`."""


class UnselectedRecord(TypedDict):
    """The objects and windows that have rows from earlier runs, and that a run did not select."""

    objects: int
    windows: int
    recomputed_objects: int
    """Objects that were read all the same, for redrawn fields or for a period's new scenes."""
    pruned: bool
    """Whether the rows were removed."""


class TimelinePoint(TypedDict):
    """One sample of a run: `in_flight` and `concurrency` at `at_s`, and totals up to then."""

    at_s: float
    objects: int
    requests: int
    bytes_read: int
    throttles: int
    in_flight: int
    concurrency: int


class Prefix(TypedDict):
    """The load that a run put on one key prefix."""

    prefix: str
    objects: int
    requests: int
    throttles: int


class Slow(TypedDict):
    """One of the slowest units of a run."""

    uri: str
    seconds: float


class Reconciliation(TypedDict):
    """The differences between a manifest and a listing."""

    only_in_listing: list[str]
    only_in_manifest: list[str]
    changed: list[str]
    counts: dict[str, int]
    """The full number of differences of each kind, since the lists may be truncated."""


class RunRecord(TypedDict):
    """What one run did and what it cost."""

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
    """The phases that sent requests, out of inputs, discovery, checks, reading and output."""
    objects: Objects
    windows: WindowsRecord | None
    unselected: NotRequired[UnselectedRecord]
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
