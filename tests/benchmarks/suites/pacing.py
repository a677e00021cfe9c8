"""How well rasterbatch finds the pace that a store allows."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tests.benchmarks import agreement, nginx
from tests.benchmarks.archive import Workload
from tests.benchmarks.contenders import peer, rasterbatch
from tests.benchmarks.contest import Contest, Setup
from tests.benchmarks.measurement import Figures
from tests.support.bucket import Bucket, scripted_s3

_PREFIXES = 4
_RATE_PER_PREFIX = 100
_FIXED_BY_LATENCY_MS = {5: (16, 64, 256), 30: (64, 128, 256), 200: (256, 512, 1024)}


def throttling(setup: Setup) -> Iterator[Contest]:
    """Workload throttled: a rate limit on each prefix, beside a script that reads in key order."""
    for name in setup.wanted(["throttled"]):
        count = setup.scaled(1000)
        keys = [f"p{prefix}/{n:06}.tif" for prefix in range(_PREFIXES) for n in range(count)]
        with scripted_s3() as server, server.bucket() as bucket:
            bucket.put_many(keys, setup.archive.thumbnail(seed=0))
            bucket.configure(latency_s=setup.latency_ms / 1000, rate_per_prefix=_RATE_PER_PREFIX)
            manifest = setup.scratch / "throttled.json"
            manifest.write_text(json.dumps([bucket.uri(key) for key in keys]))
            workload = Workload(
                description=f"{len(keys):,} tiny files under {_PREFIXES} prefixes",
                source=bucket.uri(),
                manifest=manifest,
                objects=len(keys),
                header_bytes=2**14,
            )
            yield Contest(
                title=f"{name}: {workload.description}, {_RATE_PER_PREFIX} requests/s for each",
                contenders=[
                    replace(peer("key-order", "fixed_order", workload, 32), once=True),
                    rasterbatch("rasterbatch", workload),
                ],
                endpoint=bucket.endpoint,
                watch=functools.partial(_watch_rate, bucket),
                check=agreement.same_rows,
            )


def concurrency(setup: Setup) -> Iterator[Contest]:
    """Workload small: --concurrency auto beside fixed settings, at 5, 30 and 200 ms."""
    for name in setup.wanted(["small"]):
        workload = setup.archive.small(setup.scaled(8_000))
        for latency_ms, settings in _FIXED_BY_LATENCY_MS.items():
            fixed = [
                replace(rasterbatch(f"fixed-{n}", workload, "--concurrency", str(n)), is_peer=True)
                for n in settings
            ]
            with nginx.serve(setup.archive.served, latency_ms=latency_ms) as server:
                yield Contest(
                    title=f"{name}: {workload.description}, {latency_ms} ms",
                    contenders=[*fixed, rasterbatch("auto", workload, "--concurrency", "auto")],
                    endpoint=server.endpoint,
                    watch=server.watch,
                    check=agreement.same_rows,
                )


@contextmanager
def _watch_rate(bucket: Bucket) -> Iterator[Figures]:
    bucket.clear_log()
    figures: Figures = {}
    yield figures
    log = bucket.log()
    throttled = sum(request.status == 503 for request in log)
    allowed = (log[-1].time - log[0].time) * _PREFIXES * _RATE_PER_PREFIX
    figures |= {
        "Requests": len(log),
        "% of allowed throughput": 100 * (len(log) - throttled) / allowed,
        "% throttled": 100 * throttled / len(log),
    }
