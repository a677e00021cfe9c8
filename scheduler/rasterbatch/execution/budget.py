"""One limit on requests and cost, shared by the scheduler and every worker."""

import math

from rasterbatch_workers.core.meter import Kind, Limit, Meter, Prices, Usage

_NOTHING = Limit(0, 0)


class Budget:
    """The usage of each phase of a command, and the allowances reserved for units in flight.

    A unit may spend only its allowance, so workers never have to ask the scheduler, and the limit
    holds even if a worker dies.
    """

    def __init__(self, limit: Limit | None, prices: Prices) -> None:
        self.limit, self.prices = limit, prices
        self.phases: dict[str, Usage] = {}
        self.closing_requests = 0
        """Requests kept back so that a stopped run can still store its work and its record."""
        self._reserved = _NOTHING

    def usage(self, phase: str) -> Usage:
        if phase not in self.phases:
            self.phases[phase] = Usage()
        return self.phases[phase]

    def meter(self, phase: str, *, reserve: int | None = None) -> Meter:
        """Return a meter for the scheduler's requests; `reserve` replaces `closing_requests`."""
        return _PhaseMeter(self, phase, reserve)

    def total(self) -> Usage:
        return Usage.sum(self.phases.values())

    def left(self, reserve: int | None = None) -> Limit:
        """Return what is neither spent, reserved for units, nor kept back as `reserve`."""
        limit, spent = self.limit or Limit(), self.total()
        kept = self.closing_requests if reserve is None else reserve
        kept_usd = kept * self.prices.of_request("put")
        return Limit(
            limit.requests - spent.total_requests - self._reserved.requests - kept,
            limit.usd - spent.cost_usd(self.prices) - self._reserved.usd - kept_usd,
        )

    def reserve_allowance(self, share: float, at_least: Limit) -> Limit | None:
        """Reserve `share` of what is left, or `at_least` if more; None if too little is left."""
        left = self.left()
        if left.requests < at_least.requests or left.usd < at_least.usd:
            return None
        allowance = Limit(
            max(at_least.requests, _floor(left.requests * share)),
            max(at_least.usd, left.usd * share),
        )
        self._adjust_reserved(allowance, 1)
        return allowance

    def release(self, allowance: Limit | None, usage: Usage) -> None:
        """Release a unit's allowance, and add what the unit spent to the reading phase."""
        self.usage("reading").add(usage)
        if allowance:
            self._adjust_reserved(allowance, -1)

    def _adjust_reserved(self, allowance: Limit, sign: int) -> None:
        requests, usd = (
            0 if math.isinf(x) else sign * x for x in (allowance.requests, allowance.usd)
        )
        self._reserved = Limit(self._reserved.requests + requests, self._reserved.usd + usd)


def _floor(value: float) -> float:
    return value if math.isinf(value) else math.floor(value)


class _PhaseMeter(Meter):
    def __init__(self, budget: Budget, phase: str, reserve: int | None) -> None:
        super().__init__(budget.limit, budget.prices)
        self.usage, self._budget, self._reserve = budget.usage(phase), budget, reserve

    def room(self) -> Limit:
        return self._budget.left(self._reserve)


class Allowances:
    """Sizes each unit's allowance from what earlier units have spent."""

    _INITIAL_REQUESTS = 1000
    _MARGIN_REQUESTS = 3

    def __init__(self, budget: Budget, costliest_kind: Kind) -> None:
        self._budget = budget
        self._request_usd = budget.prices.of_request(costliest_kind)
        self._usual: Limit | None = None
        self._needs: dict[int, Limit] = {}
        self._given_all_that_was_left: set[int] = set()
        self.exhausted = False

    def grant(self, number: int, *, concurrency: int, alone: bool) -> Limit | None:
        """Return a unit's allowance, or None if the unit must wait for others to release theirs.

        `alone` says that no unit is in flight. The unit may then have all that is left.
        """
        need = self._needs.get(number) or self._usual or self._limit_for(self._INITIAL_REQUESTS)
        if allowance := self._budget.reserve_allowance(1 / (2 * concurrency), need):
            return allowance
        if alone:
            self._given_all_that_was_left.add(number)
            allowance = self._budget.reserve_allowance(1, self._limit_for(1))
            self.exhausted |= allowance is None
        return allowance

    def finished(self, number: int, usage: Usage) -> None:
        self._needs.pop(number, None)
        margin, usual = self._limit_for(self._MARGIN_REQUESTS), self._usual or _NOTHING
        self._usual = Limit(
            max(usual.requests, usage.total_requests + margin.requests),
            max(usual.usd, usage.cost_usd(self._budget.prices) + margin.usd),
        )

    def ran_out(self, number: int, allowance: Limit) -> None:
        """Note that a unit exceeded its allowance, so that its retry gets four times as much."""
        self._needs[number] = Limit(4 * allowance.requests, 4 * allowance.usd)
        self.exhausted |= number in self._given_all_that_was_left

    def _limit_for(self, requests: int) -> Limit:
        return Limit(requests, requests * self._request_usd)
