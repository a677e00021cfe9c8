"""What has been computed of a unit: which bands, for the windows of which epochs."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from rasterbatch.planning.window_log import WindowLog
from rasterbatch_workers.core.arrays import Ints

NO_EPOCH = 0
"""The epoch of a unit that is remembered, but was not read because no window needed it."""


class Step(NamedTuple):
    """One run's work on a unit, after which these bands were complete for the run's windows."""

    epoch: int
    bands: tuple[str, ...]
    only_redrawn: bool = False
    """Whether the run had not selected the unit, and so computed only the redrawn windows."""


class Coverage(NamedTuple):
    """The steps since a unit was last computed from scratch. Many units share one coverage."""

    steps: tuple[Step, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Coverage":
        steps = json.loads(text)
        return cls(tuple(Step(epoch, tuple(bands), only) for epoch, bands, only in steps))

    @property
    def text(self) -> str:
        return json.dumps(self.steps, separators=(",", ":"))

    @property
    def latest_epoch(self) -> int:
        return max((step.epoch for step in self.steps), default=NO_EPOCH)

    @property
    def is_empty(self) -> bool:
        return self.latest_epoch == NO_EPOCH

    def after(self, step: Step) -> "Coverage":
        return Coverage((*self.steps, step))

    def among(self, bands: Iterable[str]) -> tuple[str, ...]:
        """Return those of `bands` that some run has asked of the unit."""
        asked = {band for step in self.steps for band in step.bands}
        return tuple(band for band in bands if band in asked)

    def missing(self, band: str, log: WindowLog) -> Ints:
        """Return the numbers of the present windows for which `band` has not been computed."""
        steps = [step for step in self.steps if band in step.bands]
        return log.missing_from(
            [step.epoch for step in steps if not step.only_redrawn],
            [step.epoch for step in steps if step.only_redrawn],
        )
