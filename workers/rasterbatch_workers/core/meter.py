"""Counting requests, pricing them, and stopping before a limit."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from rasterbatch_workers.core.errors import BudgetSpent

Kind = Literal["list", "head", "get", "put", "delete"]
KINDS: tuple[Kind, ...] = ("list", "head", "get", "put", "delete")


@dataclass(frozen=True, slots=True)
class Prices:
    """Dollars per 1,000 requests, and per GB read. The defaults are S3 Standard in us-east-1."""

    list: float = 0.005
    head: float = 0.0004
    get: float = 0.0004
    put: float = 0.005
    delete: float = 0.0
    gb: float = 0.0

    def of_request(self, kind: str) -> float:
        """Return the price in dollars of a single request of this kind."""
        return float(getattr(self, kind)) / 1000


@dataclass(frozen=True, slots=True)
class Limit:
    """The most requests and US dollars that may be spent."""

    requests: float = math.inf
    usd: float = math.inf


@dataclass(slots=True)
class Usage:
    """Counts of requests by kind, bytes read, retries and throttled requests."""

    requests: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    bytes_read: int = 0
    retries: int = 0
    throttles: int = 0

    @classmethod
    def of(cls, bytes_read: int = 0, **requests: int) -> "Usage":
        return cls(defaultdict(int, requests), bytes_read)

    def __reduce__(self) -> tuple[type["Usage"], tuple[object, ...]]:
        # A Usage is pickled with every UnitResult, and default pickling is several times slower.
        return Usage, (self.requests, self.bytes_read, self.retries, self.throttles)

    @property
    def total_requests(self) -> int:
        return sum(self.requests.values())

    def copy(self) -> "Usage":
        return replace(self, requests=self.requests.copy())

    @classmethod
    def sum(cls, usages: Iterable["Usage"]) -> "Usage":
        total = cls()
        for usage in usages:
            total.add(usage)
        return total

    def add(self, other: "Usage") -> None:
        for kind, count in other.requests.items():
            self.requests[kind] += count
        self.bytes_read += other.bytes_read
        self.retries += other.retries
        self.throttles += other.throttles

    def cost_usd(self, prices: Prices) -> float:
        fees = sum(prices.of_request(kind) * count for kind, count in self.requests.items())
        return fees + prices.gb * self.bytes_read / 1e9


class Meter:
    """The usage of one piece of work, shared by the threads that do it."""

    def __init__(self, limit: Limit | None = None, prices: Prices | None = None) -> None:
        self.usage = Usage()
        self.limit = limit
        self.prices = prices or Prices()
        self._lock = threading.Lock()

    def affords(self, kind: Kind, count: int = 1, size_bytes: int = 0) -> bool:
        """Return whether `count` more requests that bring `size_bytes` stay within the limit."""
        if self.limit is None:
            return True
        usd = count * self.prices.of_request(kind) + self.prices.gb * size_bytes / 1e9
        room = self.room()
        # The slack absorbs rounding, so that a limit of exactly n requests allows n.
        return count <= room.requests and usd <= room.usd + 1e-15

    def room(self) -> Limit:
        """Return what is left of the limit."""
        limit = self.limit or Limit()
        with self._lock:
            spent = self.usage.total_requests, self.usage.cost_usd(self.prices)
        return Limit(limit.requests - spent[0], limit.usd - spent[1])

    def charge(self, kind: Kind, size_bytes: int = 0) -> None:
        """Count a request that is about to be sent, or raise BudgetSpent."""
        if not self.affords(kind, 1, size_bytes):
            raise BudgetSpent
        self.count(kind)

    def count(self, kind: Kind, requests: int = 1) -> None:
        """Count requests without checking the limit. Pass a negative number to undo a count."""
        with self._lock:
            self.usage.requests[kind] += requests

    def note(self, *, bytes_read: int = 0, retries: int = 0, throttles: int = 0) -> None:
        """Add to the counts of bytes, retries and throttles, without checking the limit."""
        with self._lock:
            self.usage.bytes_read += bytes_read
            self.usage.retries += retries
            self.usage.throttles += throttles
