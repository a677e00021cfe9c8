"""How many units to keep in flight: more, for as long as that raises throughput."""

_SHORTEST_TRIAL_S = 0.2
_WORTHWHILE_GAIN = 1.15
# Units and results are sent in batches. A worker that holds less work than this sits idle between
# batches.
_LEAST_WORK_S = 0.08
_TRIALS_BETWEEN_PROBES = 20
_SATURATED_TRIALS_TO_HALVE = 30


class Concurrency:
    """A limit on units in flight per worker, tuned by measuring throughput in short trials.

    The limit doubles while that raises throughput. It halves if a doubling did not help, or if the
    CPUs stay saturated.
    """

    def __init__(self, start: int, most: int) -> None:
        self.limit, self._most = min(start, most), most
        self._least = self.limit
        self._rate_before: float | None = None
        """The throughput at half the limit, while a doubling is on trial."""
        self._trials_to_wait = self._saturated_trials = 0
        self._trial_start: float | None = None
        self._trial_units = 0
        self._warmup_units = float(self.limit)
        self._trial_was_full = False

    def finished(self, now: float, *, was_full: bool, saturated: bool, workers: int) -> None:
        """Record a finished unit, and adjust the limit if that completes a trial.

        `was_full` says that the limit was keeping units from starting, and `saturated` that the
        workers' cores are busy.
        """
        if self._warmup_units > 0:
            # These units were started under the former limit, or by a worker still warming up.
            self._warmup_units -= 1 / workers
            self._trial_start = now
            return
        assert self._trial_start is not None
        self._trial_units += 1
        self._trial_was_full |= was_full
        elapsed_s = now - self._trial_start
        if self._trial_units >= self.limit * workers and elapsed_s >= _SHORTEST_TRIAL_S:
            rate = self._trial_units / elapsed_s / workers
            if self._trial_was_full and self.limit < min(rate * _LEAST_WORK_S, self._most):
                self._least, self._rate_before = min(self._most, self.limit * 2), None
                self._set_limit(self._least)
            elif self._trial_was_full:
                self._adjust_after_trial(rate, saturated)
            self._trial_start, self._trial_units, self._trial_was_full = now, 0, False

    def _adjust_after_trial(self, rate: float, saturated: bool) -> None:
        before, self._rate_before = self._rate_before, None
        self._saturated_trials += saturated and self.limit > self._least
        if before is not None and rate < before * _WORTHWHILE_GAIN:
            self._trials_to_wait = _TRIALS_BETWEEN_PROBES
            if rate < before * 1.05:
                self._halve()
        elif self._saturated_trials >= _SATURATED_TRIALS_TO_HALVE:
            # Noise makes some doublings look like gains, so without this the limit would only rise
            # during a long run.
            self._trials_to_wait = self._saturated_trials = 0
            self._halve()
        elif self._trials_to_wait:
            self._trials_to_wait -= 1
        elif self.limit < self._most and not saturated:
            self._rate_before = rate
            self._set_limit(min(self._most, self.limit * 2))

    def _halve(self) -> None:
        self._set_limit(max(self._least, self.limit // 2))

    def _set_limit(self, limit: int) -> None:
        self.limit, self._warmup_units = limit, self.limit
