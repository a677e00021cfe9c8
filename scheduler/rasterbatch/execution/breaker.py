"""Noticing that everything fails the same way."""

import math
from collections.abc import Container

from rasterbatch_workers.core.errors import ObjectError, Reason

_STREAK = 32
# These can set in half-way through a run. The others are properties of the objects.
_SYSTEMIC = (
    Reason.DENIED,
    Reason.EXPIRED_CREDENTIALS,
    Reason.UNREACHABLE,
    Reason.UNAVAILABLE,
    Reason.THROTTLED,
)


class Breaker:
    """Counts the failures in a row that have one reason."""

    def __init__(
        self,
        known_failures: Container[str] = (),
        missing_share: float = 0.5,
        *,
        proven: bool = False,
    ) -> None:
        # A run that retries last night's failures must get past those that will always fail.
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
        """Why to start no more units, unless one of those in flight succeeds."""
        if self._last is None or self._streak < self._enough(self._last.reason):
            return None
        return f"stopped after {self._streak} objects in a row failed alike, such as {self._last}"

    def _enough(self, reason: Reason) -> float:
        if reason is Reason.MISSING:
            # As unlikely, with the allowed share missing, as 32 heads in a row.
            return (
                _STREAK / -math.log2(self._missing_share) if self._missing_share < 1 else math.inf
            )
        # Each crash costs the start of a process.
        return _STREAK // 8 if reason is Reason.CRASHED else _STREAK * (8 if self._succeeded else 1)
