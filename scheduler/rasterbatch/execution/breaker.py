"""A circuit breaker, which stops a run when many objects in a row fail for the same reason."""

import math
from collections.abc import Container

from rasterbatch_workers.core.errors import ObjectError, Reason

_STREAK = 32
# These failures can begin partway through a run and then affect every object. The other reasons are
# properties of single objects.
_SYSTEMIC = (
    Reason.DENIED,
    Reason.EXPIRED_CREDENTIALS,
    Reason.UNREACHABLE,
    Reason.UNAVAILABLE,
    Reason.THROTTLED,
)


class Breaker:
    """Counts consecutive failures that have the same reason.

    URIs in `known_failures` do not count. After a success, or if `proven` says that an earlier run
    had one, only systemic failures count.
    """

    def __init__(
        self,
        known_failures: Container[str] = (),
        missing_share: float = 0.5,
        *,
        proven: bool = False,
    ) -> None:
        # A run that retries earlier failures must get past the objects that always fail.
        self._known_failures = known_failures
        self._missing_share = max(missing_share, 0.5)
        self._succeeded = proven
        self._streak = 0
        self._last: ObjectError | None = None

    def succeeded(self) -> None:
        self._succeeded, self._streak = True, 0

    def failed(self, error: ObjectError) -> None:
        if self._last is None or error.reason is not self._last.reason:
            self._streak = 0
        self._last = error
        if error.uri not in self._known_failures and (
            error.reason in _SYSTEMIC or not self._succeeded
        ):
            self._streak += 1

    @property
    def tripped(self) -> str | None:
        """The reason to start no more units, or None. A later success resets the breaker."""
        if self._last is None or self._streak < self._streak_to_trip(self._last.reason):
            return None
        return f"stopped after {self._streak} objects in a row failed alike, such as {self._last}"

    def _streak_to_trip(self, reason: Reason) -> float:
        if reason is Reason.MISSING:
            # With the allowed share of objects missing, a streak of this length is as unlikely as
            # 32 heads in a row from a fair coin.
            return (
                _STREAK / -math.log2(self._missing_share) if self._missing_share < 1 else math.inf
            )
        # Stop sooner for crashes, because each one costs the start of a new process.
        return _STREAK // 8 if reason is Reason.CRASHED else _STREAK * (8 if self._succeeded else 1)
