"""The periods of `--per`: which period a day belongs to."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags, Floats
from rasterbatch_workers.core.errors import InputError

Days = NDArray[np.datetime64]
Times = NDArray[np.datetime64]
DEGREE = np.timedelta64(4, "m").astype("timedelta64[us]")
"""How much later the local solar time is for each degree to the east."""
_NAMED = ("day", "week", "dekad", "month", "year", "all")
_MAX_DAYS = 36_500
_DAY = np.timedelta64(1, "D")
_A_MONDAY = np.datetime64("1970-01-05")


@dataclass(frozen=True, slots=True)
class Periods:
    """A division of the calendar."""

    name: str
    """One of the named periods, or a number of days followed by `d`."""
    origin: date | None
    """The day from which periods of some days count, and the date of the period `all`."""

    @classmethod
    def parse(cls, stated: object, origin: date | None) -> "Periods | None":
        """Return the periods that `--per` names, or None for a row per scene."""
        name = str(stated).strip().lower()
        if name == "scene":
            return None
        if (days := re.fullmatch(r"0*([1-9][0-9]{0,4}) ?d", name)) and int(days[1]) <= _MAX_DAYS:
            return cls(f"{days[1]}d", origin)
        if name not in _NAMED:
            raise InputError(
                f"--per must be scene, {', '.join(_NAMED)} or a number of days such as 10d, "
                f"not {stated!r}"
            )
        return cls(name, origin)

    @property
    def needs_dates(self) -> bool:
        return self.name != "all"

    def first_days(self, days: Days) -> Days:
        """Return the first day of each day's period; NaT for the period `all` with no origin."""
        if self.name == "all":
            return np.full(len(days), self.origin or "NaT", "datetime64[D]")
        if self.name in ("day", "month", "year"):
            return days.astype(f"datetime64[{self.name[0].upper()}]").astype("datetime64[D]")
        if self.name == "dekad":
            months = days.astype("datetime64[M]").astype("datetime64[D]")
            return np.asarray(months + np.minimum((days - months).astype(int) // 10, 2) * 10 * _DAY)
        if self.name == "week":
            return _counted_from(_A_MONDAY, 7, days)
        if self.origin is None:
            raise InputError(f"--per {self.name} counts from --start; give it in the first run")
        return _counted_from(np.datetime64(self.origin), int(self.name[:-1]), days)


def has_time_of_day(times: Times) -> Flags:
    """Return which times are more than a date. Catalogues give a date as midnight in UTC."""
    return np.asarray(~np.isnat(times) & (times != times.astype("datetime64[D]")))


def local_days(times: Times, longitudes: Floats) -> Days:
    shifts = np.where(has_time_of_day(times), longitudes, 0) * DEGREE
    return np.asarray((times + shifts).astype("datetime64[D]"))


def _counted_from(origin: np.datetime64, length: int, days: Days) -> Days:
    return np.asarray(origin + (days - origin).astype(int) // length * length * _DAY)
