"""Slowing down the prefixes that answer SlowDown, and only those. Time is an argument."""

from dataclasses import dataclass

_FIRST_CUT = 0.6
_CUT = 0.88
# Growth per accepted request, against the cut per throttle, sets the share throttled: about 1%.
_GROWTH = 0.0012
_GROWTH_PER_S = 0.12
_FORGET_S = 30.0
_BURST_S = 0.02
_SLOWEST_PER_S = 1.0


@dataclass(slots=True)
class Pacer:
    """The request rate of one prefix: unlimited until it is throttled, then searched for."""

    rate_per_s: float | None = None
    ready_at: float = 0.0
    _cut_at: float = 0.0
    _window_start: float | None = None
    _window_sent: float = 0.0
    _window_accepted: float = 0.0
    _earlier_sent_per_s: float = 0.0
    _proven_per_s: float = 0.0
    """The most that the prefix has lately accepted in a second."""

    def sent(self, now: float, requests: float) -> None:
        self._roll(now)
        self._window_sent += requests
        if self.rate_per_s:
            self.ready_at = max(self.ready_at, now - _BURST_S) + requests / self.rate_per_s

    def accepted(self, now: float, requests: int) -> None:
        self._roll(now)
        self._window_accepted += requests
        if self.rate_per_s:
            calm_s = now - self._cut_at
            growth = min(_GROWTH, _GROWTH_PER_S / self.rate_per_s) * (1 + calm_s**2 / 4)
            self.rate_per_s = (
                None if calm_s > _FORGET_S else min(1e6, self.rate_per_s * (1 + growth * requests))
            )

    def throttled(self, now: float, sent_at: float) -> None:
        """Take note of a throttle of a unit that was started at `sent_at`."""
        self._roll(now)
        assert self._window_start is not None
        # What was sent before the last cut says nothing about the rate since.
        if self.rate_per_s is None or sent_at > self._cut_at or now - self._cut_at > 1:
            elapsed_s = max(now - self._window_start, 0.05)
            sent_per_s = max(self._earlier_sent_per_s, self._window_sent / elapsed_s)
            if self.rate_per_s is None:
                rate = sent_per_s * _FIRST_CUT
            else:
                rate = min(self.rate_per_s, 2 * sent_per_s) * _CUT
            # Some 503s come at any rate; the floor keeps them from bringing a run to a halt.
            floor = max(self._proven_per_s, self._window_accepted) / 2
            self.rate_per_s, self._cut_at = max(rate, floor, _SLOWEST_PER_S), now
        self.ready_at = min(
            max(self.ready_at, now) + 1 / self.rate_per_s, max(self.ready_at, now + 0.5)
        )

    def _roll(self, now: float) -> None:
        if self._window_start is None:
            self._window_start = now
        elif (elapsed_s := now - self._window_start) >= 1:
            self._earlier_sent_per_s = self._window_sent / elapsed_s
            self._proven_per_s = max(
                self._proven_per_s * 0.97**elapsed_s, self._window_accepted / elapsed_s
            )
            self._window_start, self._window_sent, self._window_accepted = now, 0.0, 0.0
