"""Limiting the request rate of each key prefix that the store throttles (S3's SlowDown).

Nothing here reads a clock; callers pass the time.
"""

from dataclasses import dataclass, field

# S3 sends a few 503s at any rate, which are no reason to start pacing.
_STRAY_THROTTLES = 2
_STRAY_SHARE = 0.02
_FIRST_CUT = 0.5
_DEEPEST_CUT = 0.3
_GENTLEST_CUT = 0.88
# The rate grows with each accepted request and is cut at a throttle. The ratio of the two keeps
# about 1% of requests throttled.
_GROWTH = 0.001
_GROWTH_PER_S = 0.1
_CALM_S = 2.0
_CALM_REQUESTS = 150
_FORGET_S = 60.0
_OVERLOADED_SHARE = 0.2
_BURST_S = 0.02
_SLOWEST_PER_S = 1.0


@dataclass(slots=True)
class _Interval:
    """Counts of the requests to one prefix since `start`."""

    start: float
    sent: float = 0.0
    accepted: int = 0
    throttled: int = 0
    floored: bool = False
    """Whether a rate cut in this interval was limited by the minimum rate."""

    @property
    def accepted_share(self) -> float:
        return self.accepted / max(1, self.accepted + self.throttled)


@dataclass(slots=True)
class Pacer:
    """The request rate of one prefix: unlimited until it is throttled, and adaptive after that."""

    rate_per_s: float | None = None
    ready_at: float = 0.0
    """The earliest time at which the prefix's next unit may start."""
    _second: _Interval = field(default_factory=lambda: _Interval(float("-inf")))
    _since_cut: _Interval = field(default_factory=lambda: _Interval(0.0))
    _earlier_sent_per_s: float = 0.0
    _proven_per_s: float = 0.0
    """The highest rate that the prefix is believed to accept; halved after an overload."""

    def sent(self, now: float, requests: float) -> None:
        self._current_second(now).sent += requests
        if self.rate_per_s:
            self.ready_at = max(self.ready_at, now - _BURST_S) + requests / self.rate_per_s

    def accepted(self, now: float, requests: int) -> None:
        self._current_second(now).accepted += requests
        self._since_cut.accepted += requests
        calm_s = now - self._since_cut.start
        if self.rate_per_s is None or calm_s > _FORGET_S:
            self.rate_per_s = None
            return
        # A long time without a cut means that the last cut was too deep, or that S3 has split the
        # prefix's partition, so grow faster.
        calm = min(calm_s / _CALM_S, self._since_cut.accepted / _CALM_REQUESTS)
        growth = min(_GROWTH, _GROWTH_PER_S / self.rate_per_s) * (1 + calm**2)
        self.rate_per_s = min(1e6, self.rate_per_s * (1 + growth * requests))

    def throttled(self, now: float, sent_at: float) -> None:
        """Take note of a throttle of a unit that was started at `sent_at`."""
        second = self._current_second(now)
        second.throttled += 1
        self._since_cut.throttled += 1
        strays = _STRAY_THROTTLES + _STRAY_SHARE * max(self._earlier_sent_per_s, second.accepted)
        if self.rate_per_s is None and second.throttled <= strays:
            return
        # A throttle of a unit sent before the last cut says nothing about the current rate.
        cut_at = self._since_cut.start
        if self.rate_per_s is None or sent_at > cut_at or now - cut_at > 1:
            self.rate_per_s, self._since_cut = self._lower_rate(now), _Interval(now)
        # The worker will retry the request, and the retry counts against the rate too.
        if self.ready_at < now + 0.5:
            self.ready_at = max(self.ready_at, now) + 1 / self.rate_per_s

    def _lower_rate(self, now: float) -> float:
        second = self._second
        sent_per_s = max(self._earlier_sent_per_s, second.sent / max(now - second.start, 0.1))
        if self.rate_per_s is None:
            rate = sent_per_s * _FIRST_CUT
        else:
            cut = min(_GENTLEST_CUT, max(_DEEPEST_CUT, self._since_cut.accepted_share))
            rate = min(self.rate_per_s, 2 * sent_per_s) * cut
        # Some 503s come at any rate; the floor keeps them from bringing a run to a halt.
        floor = max(self._proven_per_s / 2, second.accepted / 2, _SLOWEST_PER_S)
        second.floored |= rate < floor
        return max(rate, floor)

    def _current_second(self, now: float) -> _Interval:
        second = self._second
        if (elapsed_s := now - second.start) >= 1:
            if second.throttled and second.accepted_share < 1 - _OVERLOADED_SHARE:
                self._proven_per_s /= 2
            elif second.floored:
                # Half the rate has not stopped the throttles, so the rate is not their cause.
                self._proven_per_s = 4 * second.sent / elapsed_s
            self._proven_per_s = max(self._proven_per_s, second.accepted / elapsed_s)
            self._earlier_sent_per_s, self._second = second.sent / elapsed_s, _Interval(now)
        return self._second
