"""The dispatcher's decisions, with names for workers and numbers for time."""

import random

import numpy as np
import pyarrow as pa
import pytest

from rasterbatch.catalog.model import Catalog
from rasterbatch.execution.breaker import Breaker
from rasterbatch.execution.budget import Budget
from rasterbatch.execution.state import DispatchConfig, DispatchState, PoolStatus
from rasterbatch.job import Job
from rasterbatch.options import Options
from rasterbatch.planning.worklist import plan_work
from rasterbatch_workers.core.errors import BudgetSpent, InputError, ObjectError, Reason, RunFailed
from rasterbatch_workers.core.meter import Limit, Prices, Usage
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.s3.access import SharedAccess

TWO = PoolStatus(["a", "b"], expected=2)


def state_of(units, *, root="/data", budget=None, **limits):
    catalog = Catalog(pa.table({"uri": [f"{root}/{n}.tif" for n in range(units)]}), {})
    work = plan_work(Job.from_options(Options(source=root)), catalog, Windows())
    budget = budget or Budget(None, Prices())
    return DispatchState(
        work, DispatchConfig(budget=budget, breaker=Breaker(), objects_per_worker=512, **limits)
    )


def answer(state, start, error=None, gets=1, now=0.0):
    result = UnitResult(start.unit.number, Usage.of(get=gets), 0.01, error=error)
    return state.on_result(now, start.worker, result, workers=2, saturated=False)


def numbers(starts):
    return [start.unit.number for start in starts]


def test_units_start_in_order_and_evenly_up_to_the_concurrency():
    state = state_of(10, concurrency=4)

    starts = state.start_units(0, TWO)

    assert [(worker, unit.number) for worker, unit in starts] == list(
        zip("abab", range(4), strict=True)
    )
    assert state.start_units(0, TWO) == []
    assert answer(state, starts[1]).unit == starts[1].unit
    assert [(worker, unit.number) for worker, unit in state.start_units(0, TWO)] == [("b", 4)]


def test_a_worker_that_is_still_starting_keeps_its_share():
    state = state_of(6, concurrency=100)

    assert numbers(state.start_units(0, PoolStatus(["a"], expected=2))) == [0, 1, 2]


def test_no_unit_starts_after_the_deadline():
    state = state_of(10, concurrency=2, deadline=5)
    first, _ = state.start_units(4, TWO)

    answer(state, first)

    assert state.start_units(6, TWO) == []


def test_a_crash_fails_only_the_unit_that_crashes_alone_twice():
    state, one = state_of(3, concurrency=3), PoolStatus(["a"], expected=1)
    assert numbers(state.start_units(0, one)) == [0, 1, 2]
    assert state.on_exit("a", "signal SIGSEGV") == []
    failed, succeeded = [], []

    while state.unfinished:
        (start,) = state.start_units(0, one)
        if start.unit.number == 1:
            failed += state.on_exit("a", "signal SIGSEGV")
        else:
            succeeded.append(answer(state, start).unit.number)

    assert succeeded == [0, 2]
    assert [(unit.number, result.error.reason) for unit, result in failed] == [(1, Reason.CRASHED)]


def test_the_run_stops_once_many_units_in_a_row_fail_alike():
    state, tried = state_of(1000, concurrency=1), []

    def fail_all():
        while starts := state.start_units(0, TWO):
            tried.extend(starts)
            answer(state, starts[0], ObjectError(starts[0].unit.name, Reason.DENIED, "403"))

    with pytest.raises(RunFailed, match="32 objects in a row"):
        fail_all()
    assert len(tried) == 32


def test_an_error_that_is_not_about_one_object_ends_the_run():
    state = state_of(2)

    with pytest.raises(InputError, match="no CRS"):
        answer(state, state.start_units(0, TWO)[0], InputError("the fields have no CRS"))


def test_a_throttled_prefix_waits_and_then_goes_on():
    state = state_of(500, concurrency=64)

    for start in state.start_units(0, TWO):
        state.on_throttle(0.1, start.unit.number)
        answer(state, start, now=0.1)

    assert len(state.start_units(0.1, TWO)) < 64
    assert state.resumes_at > 0.1
    assert state.start_units(state.resumes_at, TWO)


@pytest.mark.parametrize(("renewed", "retried"), [("new keys", True), ("old keys", False)])
def test_a_unit_with_expired_keys_is_retried_only_with_other_keys(renewed, retried):
    state = state_of(1, root="s3://bucket")
    assert (state.start_units(0, TWO), state.wanted_buckets) == ([], {"bucket"})
    state.on_access(SharedAccess({"bucket": "old keys"}), 0)
    (start,) = state.start_units(0, TWO)
    expired = ObjectError(start.unit.name, Reason.EXPIRED_CREDENTIALS, "ExpiredToken")

    assert answer(state, start, expired) is None
    failed = state.on_access(SharedAccess({"bucket": renewed}), 1)

    assert [result.error for _, result in failed] == ([] if retried else [expired])
    assert numbers(state.start_units(0, TWO)) == ([0] if retried else [])


@pytest.mark.parametrize("seed", range(20))
def test_in_any_order_of_events_each_unit_ends_once_and_within_the_budget(seed):
    chance = random.Random(seed)
    most_requests = chance.choice([40, 200, 10**6])
    budget = Budget(Limit(most_requests), Prices())
    state = state_of(50, budget=budget, concurrency=chance.randint(1, 16))
    needs = [chance.randint(1, 6) for _ in range(50)]
    running, finished, spent = [], [], 0

    while state.unfinished:
        try:
            running += state.start_units(0, TWO)
        except BudgetSpent:
            break
        start = running.pop(chance.randrange(len(running)))
        if chance.random() < 0.05:
            lost = [start, *(each for each in running if each.worker == start.worker)]
            running = [each for each in running if each.worker != start.worker]
            spent += sum(min(needs[each.unit.number], each.unit.limit.requests) for each in lost)
            finished += state.on_exit(start.worker, "signal SIGKILL")
            continue
        need, allowed = needs[start.unit.number], start.unit.limit.requests
        spent += min(need, allowed)
        error = BudgetSpent() if need > allowed else None
        finished += filter(None, [answer(state, start, error, gets=min(need, allowed))])

    ended = sorted(unit.number for unit, _ in finished)
    assert spent <= most_requests
    assert len(set(ended)) == len(ended) == 50 - state.unfinished
    assert not running
    assert most_requests < 10**6 or ended == list(range(50))


def slice_of(state, start, windows, *, more, now=0.0):
    output = TaskOutput(np.array(windows), None, more=more)
    result = UnitResult(start.unit.number, Usage(), 0.01, output)
    return state.on_result(now, start.worker, result, workers=2, saturated=False)


def test_a_unit_goes_on_first_with_all_its_finished_windows_even_past_the_deadline():
    state = state_of(3, concurrency=1, deadline=1)

    for windows in ([4, 5], [1]):
        (start,) = state.start_units(0, TWO)
        assert slice_of(state, start, windows, more=True).unit is start.unit
    (last,) = state.start_units(2, TWO)

    assert (last.unit.number, last.unit.finished.tolist(), state.unfinished) == (0, [4, 5, 1], 3)
    slice_of(state, last, [2], more=False)
    assert (state.unfinished, state.start_units(2, TWO)) == (2, [])


def test_units_with_many_finished_windows_run_few_at_a_time():
    state = state_of(8, concurrency=8, finished_bytes=4 * 800)

    for start in state.start_units(0, TWO):
        slice_of(state, start, range(100), more=True)

    assert len(state.start_units(0, TWO)) == 4
