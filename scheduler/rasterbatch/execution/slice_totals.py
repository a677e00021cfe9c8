"""Adding up the slices of each unit, for sinks that count whole units."""

from rasterbatch_workers.core.meter import Usage
from rasterbatch_workers.runtime.messages import UnitResult


class SliceTotals:
    """The usage and time of the units that have more slices to come."""

    def __init__(self) -> None:
        self._earlier: dict[int, tuple[Usage, float]] = {}

    def add(self, result: UnitResult) -> UnitResult | None:
        """Return a unit's last result with the usage and time of all its slices, or else None."""
        if earlier := self._earlier.pop(result.number, None):
            usage, seconds = Usage.sum([earlier[0], result.usage]), earlier[1] + result.seconds
            result = result._replace(usage=usage, seconds=seconds)
        if result.output and result.output.more:
            self._earlier[result.number] = result.usage, result.seconds
            return None
        return result
