"""Choosing what a plot shows, and summarising many fields by date."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch import parsing
from rasterbatch.results.groups import in_groups
from rasterbatch.results.rows import COUNTS, Rows, distinct, is_number
from rasterbatch_workers.core.arrays import Flags, Floats, Ints
from rasterbatch_workers.core.errors import InputError

THIN_BELOW = 0.8
"""An observation is thin if its `valid_fraction` is lower."""
MAX_IDS = 48
MAX_PANELS = 96
_MOST_SEPARATE_FIELDS = 12
_MOST_PANELS_UNASKED = 24
PERCENTILES = (10, 25, 75, 90)


class Observations(NamedTuple):
    """One statistic of one band. Unknown values, spreads and dates are NaN or NaT."""

    field: Ints
    """Positions in `Selection.ids`."""
    date: NDArray[np.datetime64]
    value: Floats
    spread: Floats
    valid_fraction: Floats

    def where(self, chosen: Flags | Ints) -> "Observations":
        return Observations(*(column[chosen] for column in self))  # type: ignore[arg-type]

    @property
    def thin(self) -> Flags:
        return np.asarray(self.valid_fraction < THIN_BELOW)


@dataclass(frozen=True, slots=True)
class Selection:
    ids: list[str]
    """The label of each field."""
    dated: bool
    quantities: dict[str, Observations]
    """The observations under their titles, such as "ndvi mean". Empty if there are summaries."""
    summaries: "dict[str, Summary | None]"
    """These replace the series of more fields than can be drawn. None stands for no dated row."""


def select(rows: Rows, ids: object, stats: Sequence[str]) -> Selection:
    """Return the observations of the fields `ids`, or of all fields for None."""
    if not any(table.num_rows for table in rows):
        raise InputError("the folder has no rows to draw yet; run its job first")
    rows, names = rows.by_asset(), _statistics(rows, stats)
    dated = "date" in rows.keys and any(t["date"].null_count < len(t) for t in rows)
    # Whole rasters have no id. They are one series if they have dates, and are told apart by uri
    # if not.
    unnamed = all(table["id"].null_count == len(table) for table in rows)
    key = "uri" if unnamed and not dated and "uri" in rows.schema.names else "id"
    known = distinct((table[key] for table in rows), rows.schema.field(key).type)
    shown = known if ids is None else _named(known, ids)
    bands = pa.array([""])
    if "band" in rows.keys:
        own = rows if ids is None else (t.filter(pc.is_in(t[key], shown)) for t in rows)
        bands = distinct(map(_bands, own), pa.string())
    check_panels(len(names) * len(bands))
    titles = [f"{band} {name}".strip() for name in names for band in bands.to_pylist()]
    labels = shown.cast(pa.string()).fill_null("whole raster").to_pylist()
    if key == "uri":
        labels = [uri.rpartition("/")[2] for uri in labels]
    parts = _parts(rows, key, shown, names, bands)
    few = len(shown) <= _MOST_SEPARATE_FIELDS and len(shown) * len(titles) <= _MOST_PANELS_UNASKED
    if dated and ids is None and not few and len(shown) > 1:
        found = _summaries(parts, len(shown))
        return Selection(labels, dated, {}, {t: found.get(n) for n, t in enumerate(titles)})
    held: list[list[Observations]] = [[] for _ in titles]
    for number, observations in parts:
        held[number].append(observations)
    quantities = {
        title: Observations(*map(np.concatenate, zip(*held.pop(0), strict=True)))
        for title in titles
    }
    return Selection(labels, dated, quantities, {})


def _parts(
    rows: Rows, key: str, shown: pa.Array, names: Sequence[str], bands: pa.Array
) -> Iterator[tuple[int, Observations]]:
    """Yield the observations in pieces, each with the number of its statistic and band."""
    for table in rows:
        fields = pc.index_in(table[key], shown)
        table, fields = table.filter(fields.is_valid()), fields.drop_null().to_numpy()
        of_row = np.zeros(len(table), np.int32)
        if "band" in rows.keys:
            of_row = pc.index_in(_bands(table), bands).to_numpy()
        for band in np.unique(of_row).tolist():
            part, own = table.filter(of_row == band), fields[of_row == band]
            for number, name in enumerate(names):
                yield number * len(bands) + band, _observations(part, own, name)


def _summaries(parts: Iterable[tuple[int, Observations]], fields: int) -> "dict[int, Summary]":
    """Return the summary of each quantity that has dates, holding one day of it at a time."""

    def tables() -> Iterator[pa.Table]:
        for number, observations in parts:
            dated = observations.where(~np.isnat(observations.date))
            columns = dated._replace(date=dated.date.astype("datetime64[D]"))._asdict()
            yield pa.table({"quantity": np.full(len(dated.date), number, np.int8), **columns})

    days: dict[int, list[Summary]] = {}
    for table in in_groups(tables(), ["quantity", "date"]):
        day = Observations(*(table[name].to_numpy() for name in Observations._fields))
        days.setdefault(table["quantity"][0].as_py(), []).append(summarise(day, fields))
    return {n: Summary(*map(np.concatenate, zip(*each, strict=True))) for n, each in days.items()}


def check_panels(count: int) -> None:
    if count > MAX_PANELS:
        raise InputError(
            f"the plot would have more than the limit of {MAX_PANELS} panels; "
            "choose fewer --ids or --stats, or run the job with fewer --bands"
        )


def _statistics(rows: Rows, stats: Sequence[str]) -> list[str]:
    numbers = [name for name in rows.measures if is_number(rows.schema.field(name).type)]
    if not numbers or not set(stats) <= set(numbers):
        raise InputError(
            f"only numbers can be drawn, and these are: {', '.join(numbers) or 'none'}"
        )
    preferred = ["mean", "weighted_mean", "median", *(n for n in numbers if n not in COUNTS)]
    return list(stats) or [
        next(n for n in [*preferred, "valid_fraction", *numbers] if n in numbers)
    ]


def _named(known: pa.Array, ids: object) -> pa.Array:
    """Return the known ids that the user named, in the user's order."""
    texts = known.cast(pa.string())
    if isinstance(ids, str):
        ids = ids.encode(errors="replace").decode()  # An argument need not be UTF-8.
        # An id may itself hold commas or outer spaces.
        wanted = [ids] if pc.index(texts, ids).as_py() >= 0 else list(parsing.items(ids))
    else:
        wanted = list(dict.fromkeys(map(str, ids if isinstance(ids, Iterable) else [ids])))
    if not 0 < len(wanted) <= MAX_IDS:
        raise InputError(
            f"--ids must name 1 to {MAX_IDS} fields; leave it out for a summary of all"
        )
    places = pc.index_in(pa.array(wanted), texts)
    if places.null_count:
        absent = wanted[places.to_pylist().index(None)]
        examples = ", ".join(map(repr, texts[:3].to_pylist()))
        raise InputError(f"--ids names {absent!r}, which has no rows; the ids begin {examples}")
    return known.take(places)


def _bands(table: pa.Table) -> pa.ChunkedArray:
    return table["band"].cast(pa.string()).fill_null("")


def _observations(table: pa.Table, fields: Ints, name: str) -> Observations:
    def numbers(column: str) -> Floats:
        if column not in table.column_names or not is_number(table[column].type):
            return np.full(len(table), np.nan)
        values = table[column].cast(pa.float64(), safe=False).to_numpy()
        return np.asarray(np.where(np.isfinite(values), values, np.nan))

    dates = np.full(len(table), np.datetime64("NaT", "s"))
    if "date" in table.column_names and pa.types.is_temporal(table["date"].type):
        dates = table["date"].to_numpy().astype(dates.dtype)
    spread = numbers("std" if name == "mean" else "")
    return Observations(fields, dates, numbers(name), spread, numbers("valid_fraction"))


class Summary(NamedTuple):
    """Many fields, by day."""

    date: NDArray[np.datetime64]
    mean: Floats
    percentiles: Floats
    """Days x PERCENTILES."""
    seen_share: Floats
    """The share of all fields that have an observation which is not thin."""
    thin: Flags
    """Whether fewer than half of the fields that have a row that day have such an observation."""


def summarise(observations: Observations, fields: int) -> Summary:
    """Summarise each day's fields, using thin observations only where there are no others.

    A field with several rows on a day counts once, with the row that saw most of it.
    """
    days = observations.date.astype("datetime64[D]")
    seen = np.where(np.isnan(observations.value), -1, np.nan_to_num(observations.valid_fraction))
    order = np.lexsort((-seen, observations.field, days))
    dates, starts = np.unique(days[order], return_index=True)
    figures = []
    for rows in np.split(order, starts[1:]):
        day = observations.where(rows[np.diff(observations.field[rows], prepend=-1) != 0])
        known = ~np.isnan(day.value)
        good = known & ~day.thin
        values = day.value[good if good.any() else known] if known.any() else np.array([np.nan])
        figures.append([good.sum(), len(good), values.mean(), *np.percentile(values, PERCENTILES)])
    table = np.array(figures)
    good_fields, with_rows, means = table.T[:3]
    return Summary(dates, means, table[:, 3:], good_fields / fields, good_fields < with_rows / 2)
