import bisect
import hashlib
import math
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch.catalog.listing.ranges import RangePlan

DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(100)]
LAYOUTS = {
    "tree": lambda n: f"T{n // 1000:03}/{DAYS[n // 10 % 100]}/B{n % 10:02}.tif",
    "unpadded tree": lambda n: f"tile={n // 1000}/{DAYS[n // 10 % 100]}/B{n % 10:02}.tif",
    "numbers": lambda n: f"img_{n:08}.tif",
    "hashes": lambda n: hashlib.sha1(b"%d" % n).hexdigest() + ".tif",
    "sentinel": lambda n: (
        f"S2{'AB'[n // 10 % 2]}_32U{'MNPQL'[n // 20_000]}{chr(65 + n // 1000 % 20)}_"
        f"{DAYS[n // 10 % 100]:%Y%m%d}_L2A_B{n % 10:02}.tif"
    ),
}


def simulate(keys, page_size):
    """Return the keys found, the requests, and the rounds if all take equally long."""
    plan = RangePlan("", lambda key: key)
    found, requests, rounds, asked = [], 0, 0, list(plan.open)
    while asked:
        answered, asked = asked, []
        rounds, requests = rounds + 1, requests + len(answered)
        for span in answered:
            start = bisect.bisect_right(keys, span.after)
            page = keys[start : start + page_size]
            found += filter(span.holds, page)
            asked += plan.record(span, page, "more" if start + page_size < len(keys) else None)
    return sorted(found), requests, rounds


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(st.text(min_size=1, max_size=6), st.integers(1, 40), max_size=12),
    st.sampled_from(["{}", "/{:03}.tif", "{:x}", "{:c}"]),
    st.integers(1, 10),
)
def test_any_keys_are_found_once_within_the_request_bound(clusters, ending, page_size):
    keys = sorted({stem + ending.format(n) for stem, size in clusters.items() for n in range(size)})

    found, requests, _ = simulate(keys, page_size)

    assert found == keys
    assert requests <= 1.6 * max(1, math.ceil(len(keys) / page_size))


@pytest.mark.parametrize(
    ("layout", "max_rounds"),
    [("tree", 13), ("unpadded tree", 18), ("numbers", 14), ("hashes", 14), ("sentinel", 22)],
)
def test_a_hundred_pages_take_few_rounds(layout, max_rounds):
    keys = sorted(map(LAYOUTS[layout], range(100_000)))

    found, requests, rounds = simulate(keys, 1000)

    assert found == keys
    assert requests <= 160
    assert rounds <= max_rounds
