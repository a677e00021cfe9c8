"""The suites. Each is a generator of contests that keeps their servers up while it is suspended."""

from tests.benchmarks.suites.cluster import dask
from tests.benchmarks.suites.daily import year
from tests.benchmarks.suites.discovery import listing, planning
from tests.benchmarks.suites.footprint import memory, startup
from tests.benchmarks.suites.jobs import jobs
from tests.benchmarks.suites.pacing import concurrency, throttling
from tests.benchmarks.suites.statistics import conditions, reading
from tests.benchmarks.suites.user_tasks import tasks

SUITES = {
    suite.__name__: suite
    for suite in (
        *(reading, conditions, listing, planning, throttling),
        *(concurrency, memory, startup, tasks, jobs, dask, year),
    )
}
