"""Back-off and ramp-up, against simulated stores on a simulated clock."""

import heapq
import random
import statistics

import pytest

import rasterbatch
from rasterbatch.execution.concurrency import Concurrency
from rasterbatch.execution.pacing import Pacer
from rasterbatch_workers.storage import retry
from tests.support.rasters import geotiff, noise


def simulate_prefix(accepts, *, seconds, slots=64, latency_s=0.03):
    """Return the accepted and throttled requests of one pacer; `accepts(now)` is the store."""
    pacer, answers, now, accepted, throttled = Pacer(), [], 1.0, 0, 0
    while now < 1 + seconds:
        if len(answers) < slots and pacer.ready_at <= now:
            pacer.sent(now, 1)
            heapq.heappush(answers, (now + latency_s, now, accepts(now)))
            now += 0.0002
        elif answers and (len(answers) >= slots or answers[0][0] <= pacer.ready_at):
            due, sent_at, ok = heapq.heappop(answers)
            now, accepted, throttled = max(now, due), accepted + ok, throttled + (not ok)
            pacer.accepted(now, 1) if ok else pacer.throttled(now, sent_at)
        else:
            now = pacer.ready_at
    return accepted, throttled


def token_bucket(rate_per_s):
    tokens, filled_at = rate_per_s * 0.2, 1.0

    def accepts(now):
        nonlocal tokens, filled_at
        tokens, filled_at = min(rate_per_s * 0.2, tokens + (now - filled_at) * rate_per_s), now
        allowed = tokens >= 1
        tokens -= allowed
        return allowed

    return accepts


@pytest.mark.parametrize("rate_per_s", [20, 100, 400, 1500])
def test_a_limited_prefix_is_driven_near_its_limit_with_few_throttles(rate_per_s):
    seconds = max(20, 6000 / rate_per_s)

    accepted, throttled = simulate_prefix(token_bucket(rate_per_s), seconds=seconds)

    assert accepted > 0.85 * rate_per_s * seconds
    assert throttled < 0.03 * (accepted + throttled)


@pytest.mark.parametrize(("share", "least_per_s"), [(0.005, 1900), (0.05, 1000), (0.1, 1000)])
def test_throttles_that_come_at_any_rate_do_not_halt_a_prefix(share, least_per_s):
    chance = random.Random(0)

    accepted, _ = simulate_prefix(lambda now: chance.random() > share, seconds=30)

    assert accepted > 30 * least_per_s


@pytest.mark.parametrize("latency_s", [0.005, 0.03, 0.2])
def test_concurrency_rises_until_throughput_stops_rising(latency_s):
    most_per_s, limit, now = 1000, Concurrency(32, 512), 0.0
    for _ in range(20_000):
        now += 1 / min(most_per_s, limit.limit / latency_s)
        limit.finished(now, was_full=True, saturated=False, workers=1)

    assert 20_000 / now > 0.85 * most_per_s
    assert limit.limit <= max(128, 4 * most_per_s * latency_s)


def test_concurrency_holds_while_the_cores_are_busy_even_as_throughput_rises():
    limit, now = Concurrency(32, 512), 0.0
    for number in range(5000):
        now += 1 / (100 + number / 20)  # As when caches warm up.
        limit.finished(now, was_full=True, saturated=True, workers=1)

    assert limit.limit == 32


def test_quick_units_get_more_concurrency_even_while_the_cores_look_busy():
    limit = Concurrency(32, 512)
    for number in range(5000):
        limit.finished(number / 1200, was_full=True, saturated=True, workers=2)

    assert limit.limit == 64


@pytest.mark.parametrize(("needed", "enough"), [(60, 128), (100, 128), (200, 256)])
def test_noise_does_not_drive_concurrency_up_over_a_long_run(needed, enough):
    most_per_s, limit, now, gauss = 1000, Concurrency(32, 1024), 0.0, random.Random(0).gauss
    limits = []
    for _ in range(1000):
        speed = gauss(1, 0.1)
        saturated = gauss(0.9 * min(1, limit.limit / needed), 0.06) > 0.85
        for _ in range(200):
            now += 1 / (most_per_s * speed * min(1, limit.limit / needed))
            limit.finished(now, was_full=True, saturated=saturated, workers=1)
        limits.append(limit.limit)

    assert 1000 * 200 / now > 0.93 * most_per_s
    assert statistics.median(limits) <= 2 * enough


def test_other_prefixes_keep_their_pace_while_one_is_throttled(bucket, tmp_path, monkeypatch):
    # With the shortest waits, a request can use up its attempts before its turn comes.
    monkeypatch.setattr(retry, "_MAX_DELAY_S", 1.0)
    bucket.put_many(
        [f"{prefix}/{number}.tif" for prefix in ("hot", "cool") for number in range(150)],
        geotiff(noise()),
    )
    bucket.configure(rate_per_prefix={"hot": 40})

    record = rasterbatch.run(bucket.uri(), out=tmp_path, processes=0, concurrency=8)

    served = [request.key for request in bucket.log() if request.status == 206]
    last_cool = max(position for position, key in enumerate(served) if key.startswith("cool"))
    assert last_cool < 270
    assert [(each["prefix"], each["throttles"] > 0) for each in record["prefixes"]] == [
        (bucket.uri("cool/"), False),
        (bucket.uri("hot/"), True),
    ]
