import pytest

from rasterbatch.commands.trials import best_of, bottleneck_of, steady_rate


def series(*rates, throttles=0, **changes):
    """Trials at doubling concurrency; only the last is throttled."""
    common = {"processes": 1, "requests": 100, "throttles": 0}
    common |= {"cpu_share": 0.2, "machine_cpu_share": 0.3} | changes
    trials = [{**common, "concurrency": 4 << n, "units_per_s": r} for n, r in enumerate(rates)]
    trials[-1]["throttles"] = throttles
    return trials


@pytest.mark.parametrize("concurrency", [4, 64])
def test_a_slow_start_does_not_lower_the_rate(concurrency):
    finished_s = [5 + number / 100 for number in range(3 * concurrency)]

    assert steady_rate(finished_s, concurrency) == pytest.approx(100)


def test_units_that_finish_in_waves_give_the_rate_of_the_waves():
    assert steady_rate([1.0] * 8 + [2.0] * 8 + [3.0] * 4, 8) == pytest.approx(8)


def test_one_straggler_in_the_drain_hardly_lowers_the_rate():
    assert steady_rate([1.0] * 64 + [2.0] * 64 + [3.0] * 63 + [9.0], 64) > 60


@pytest.mark.parametrize(
    ("trials", "bottleneck", "concurrency"),
    [
        (series(10, 20, 39), "latency", 16),
        (series(10, 20, 21), "bandwidth", 8),
        (series(10, 20, 21, cpu_share=0.95), "cpu", 8),
        (series(10, 20, 21, machine_cpu_share=0.95), "cpu", 8),
        (series(10, 20, 39, machine_cpu_share=0.95), "latency", 16),
        (series(10, 20, 30, throttles=9), "throttling", 8),
    ],
)
def test_the_bottleneck_follows_the_trials(trials, bottleneck, concurrency):
    assert bottleneck_of(trials) == bottleneck
    assert best_of(trials)["concurrency"] == concurrency
