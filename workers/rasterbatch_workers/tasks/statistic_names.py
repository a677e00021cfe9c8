"""The statistics that users can ask for."""

import re
from collections.abc import Iterable

from rasterbatch_workers.core.errors import InputError

DEFAULT = ("count", "mean", "min", "max", "std")
MOMENTS = ("count", "mean", "min", "max", "std", "sum", "variance", "range", "nodata", "nan")
DISTRIBUTION = ("median", "majority", "minority", "variety", "histogram")
AREAS = ("area", "class_area")
WEIGHTED = ("weighted_mean", "weighted_sum")
LISTS = {"histogram": "count", "class_area": "area"}
"""The statistics that are lists by value, and what each holds for a value."""
_NAMED = MOMENTS + DISTRIBUTION + AREAS + WEIGHTED
COUNTS = ("count", "nodata", "nan")
_SYNONYMS = {"stdev": "std", "mode": "majority", "unique": "variety"}
_PERCENTILE = re.compile(r"(?:p|percentile_)(\d{1,3}(?:\.\d+)?)")


def percentile(name: str) -> float | None:
    """Return the percentile that a statistic stands for, if it is one."""
    match = _PERCENTILE.fullmatch("p50" if name == "median" else name)
    return float(match[1]) if match else None


def columns(requested: Iterable[str]) -> tuple[str, ...]:
    """Return the column names for the requested statistics, in a canonical order."""
    names = {"count"}
    for typed in requested:
        name = typed.strip().lower()
        name, rank = _SYNONYMS.get(name, name), percentile(name)
        if name in _NAMED:
            names.add(name)
        elif rank is not None and rank <= 100:
            names.add(f"p{rank:.12f}".rstrip("0").rstrip("."))
        elif name != "valid_fraction":
            known = ", ".join(_NAMED)
            raise InputError(f"unknown statistic {typed!r}; choose from {known} and p0 to p100")
    named = [name for name in _NAMED if name in names]
    ranked = sorted(names - set(named), key=lambda name: percentile(name) or 0)
    return (*named, *ranked, "valid_fraction")
