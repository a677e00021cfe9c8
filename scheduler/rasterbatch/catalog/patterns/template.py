"""Reading the captures of a template from many names at once."""

import functools
import itertools
import re
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.listing.splits import splits
from rasterbatch.catalog.model import COLUMNS, RESULT_COLUMNS
from rasterbatch.catalog.patterns.dates import SPELLINGS, Period, TimeRange, is_date_with_more
from rasterbatch.catalog.patterns.glob import ANY_TEXT, SLASH, Alternative, Token, is_deep, regex
from rasterbatch_workers.core.errors import InputError

ROW = "row number"
"""The column of positions among the names; the space keeps it apart from any capture."""
TIME = "first moment"
"""The column of the time that a name's date, or its year, month and day, stand for."""

_RESERVED_NAMES = RESULT_COLUMNS - {"id", "asset"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    """A pattern with captures, and the values that they may take."""

    shapes: list[Alternative]
    date_fields: tuple[str, ...]
    """The captures that tell the time: `date`, or `year` and perhaps `month` and `day`."""
    times: TimeRange
    ids: frozenset[str] | None
    id_values: pa.Array | None
    assets: tuple[str, ...]

    @classmethod
    def of(
        cls,
        shapes: list[Alternative],
        *,
        times: TimeRange,
        ids: tuple[str, ...] | None,
        assets: tuple[str, ...],
    ) -> "Template":
        names = _capture_names(shapes)
        calendar = itertools.takewhile(names.__contains__, ("year", "month", "day"))
        date_fields = ("date",) if "date" in names else tuple(calendar)
        ids = ids if "id" in names else None
        spellings = {name: SPELLINGS[name] for name in date_fields}
        if ids:
            # Knowing their lengths spares most names the slow search among their splits.
            lengths = [min(max(length, 1), 100) for length in set(map(len, ids))]
            longest = max(lengths) if max(lengths) < 100 else ""
            spellings["id"] = f"[^/]{{{min(lengths)},{longest}}}"
        return cls(
            shapes=[_respelled(_first_date(shape, ids), spellings) for shape in shapes],
            date_fields=date_fields,
            times=times,
            ids=None if ids is None else frozenset(ids),
            id_values=None if ids is None else pa.array(ids, pa.string()),
            assets=assets if "asset" in names else (),
        )

    def read(self, names: pa.ChunkedArray) -> pa.Table:
        """Return ROW and the captures of the wanted names, in order, and `scene` with `{asset}`.

        Raises InputError for a name that fits but for its date.
        """
        rows = pa.table({ROW: np.arange(len(names)), "name": names})
        preferred = self._with({"asset": _one_of(self.assets)}) if self.assets else []
        found = self._captures(preferred + self.shapes, rows)
        if self.assets:
            found = self._join_scenes(found, rows)
        if self.date_fields:
            self._check_spelling(_without(rows, found))
            found = self._in_time_range(found, names)
        return found.sort_by(ROW)

    def admits(self, shape: Alternative, folder: str) -> bool:
        """Return whether `read` may want or refuse a name in `folder`, which `shape` is to match.

        `shape` is the start of one of the template's shapes.
        """
        names = [part.name for part in shape]
        date_fields = [
            names.index(name) for name in itertools.takewhile(names.__contains__, self.date_fields)
        ]
        periods = [
            Period.of([pieces[index] for index in date_fields]) if date_fields else None
            for pieces in splits(shape, folder, self.ids)
        ]
        if periods:
            return any(period is None or self.times.overlaps(period) for period in periods)
        return any(splits(self._undated(shape), folder, self.ids))

    def _undated(self, shape: Alternative) -> Alternative:
        return _respelled(shape, dict.fromkeys(self.date_fields, ANY_TEXT))

    def _with(self, spellings: dict[str, str]) -> list[Alternative]:
        return [_respelled(shape, spellings) for shape in self.shapes]

    def _captures(self, shapes: list[Alternative], rows: pa.Table) -> pa.Table:
        """Return the captures of each row under the first shape that it fits."""
        tables = []
        for shape in shapes:
            pieces = self._pieces(shape, rows)
            tables.append(_columns(shape, pieces))
            rows = _without(rows, pieces)
        return pa.concat_tables(table.select(tables[0].column_names) for table in tables)

    def _pieces(self, shape: Alternative, rows: pa.Table) -> pa.Table:
        """Return ROW and the text of each part that is not literal, for the rows that fit."""
        rows = rows.filter(pc.match_substring_regex(rows["name"], regex([shape])))
        pieces = _extract(shape, rows)
        if (allowed := self._allowed(shape, pieces)) is None:
            return pieces
        if not _has_choices(shape):
            return pieces.filter(allowed)
        rows, refused = rows.filter(pc.invert(allowed)), pieces.filter(pc.invert(allowed))
        # A name has another split only if the opposite preference finds one.
        opposite = _extract(tuple(replace(part, lazy=not part.lazy) for part in shape), rows)
        differs = functools.reduce(pc.or_, map(pc.not_equal, refused.columns, opposite.columns))
        searched = [
            {ROW: row[ROW]} | {f"p{index}": piece for index, piece in enumerate(split)}
            for row in rows.filter(differs).to_pylist()
            if (split := next(splits(shape, row["name"], self.ids), None))
        ]
        return pa.concat_tables(
            [pieces.filter(allowed), pa.Table.from_pylist(searched, pieces.schema)]
        )

    def _allowed(self, shape: Alternative, pieces: pa.Table) -> pa.ChunkedArray | None:
        """Return which rows repeat their values and have a wanted id; None if all have to."""
        first: dict[str, pa.ChunkedArray] = {}
        checks = []
        for index, part in enumerate(shape):
            if part.name in first:
                checks.append(pc.equal(first[part.name], pieces[f"p{index}"]))
            elif part.name:
                first[part.name] = pieces[f"p{index}"]
        if self.id_values is not None:
            checks.append(pc.is_in(first["id"], self.id_values))
        return functools.reduce(pc.and_, checks) if checks else None

    def _join_scenes(self, found: pa.Table, rows: pa.Table) -> pa.Table:
        """Lengthen the asset of other objects where that puts them in a wanted asset's scene.

        Under `*_{asset}.tif`, x_QA_PIXEL.tif beside the wanted x_SR_B4.tif would otherwise make a
        scene of its own, x_QA_*.tif, which lacks every wanted asset.
        """
        wanted = pc.is_in(found["asset"], pa.array(self.assets))
        scenes = pc.unique(found["scene"].filter(wanted))
        strays = rows.take(found[ROW].filter(pc.invert(pc.is_in(found["scene"], scenes))))
        asset = ANY_TEXT
        while len(strays):
            asset += f"[^/A-Za-z0-9]{ANY_TEXT}"
            longer = self._captures(self._with({"asset": asset}), strays)
            joined = longer.filter(pc.is_in(longer["scene"], scenes))
            found = pa.concat_tables([_without(found, joined), joined])
            strays = rows.take(_without(longer, joined)[ROW])
        return found

    def _check_spelling(self, rest: pa.Table) -> None:
        rest = rest.filter(pc.invert(pc.match_substring_regex(rest["name"], regex(self.shapes))))
        undated = self._captures([self._undated(shape) for shape in self.shapes], rest)
        for text in pc.unique(undated[self.date_fields[0]]).to_pylist():
            if not is_date_with_more(text):
                row = undated[ROW][pc.index(undated[self.date_fields[0]], text).as_py()]
                _refuse_date(rest["name"][pc.index(rest[ROW], row).as_py()].as_py())

    def _in_time_range(self, found: pa.Table, names: pa.ChunkedArray) -> pa.Table:
        """Drop the rows outside the time range, and give `date` its type."""
        texts = pc.binary_join_element_wise(*(found[name] for name in self.date_fields), "/")
        distinct = pc.unique(texts)
        periods = []
        for text in distinct.to_pylist():
            if (period := Period.of(text.split("/"))) is None:
                _refuse_date(names[found[ROW][pc.index(texts, text).as_py()].as_py()].as_py())
            periods.append(period)
        positions = pc.index_in(texts, distinct)
        firsts = pa.array([period.first for period in periods], COLUMNS["time"])
        found = found.append_column(TIME, firsts.take(positions))
        if self.date_fields == ("date",):
            dates = firsts.cast(pa.timestamp("ms", "UTC"))
            if all(p.first < p.last for p in periods if self.times.overlaps(p)):
                dates = pa.array([period.first.date() for period in periods], pa.date32())
            found = found.set_column(
                found.column_names.index("date"), "date", dates.take(positions)
            )
        wanted = pa.array([self.times.overlaps(period) for period in periods], pa.bool_())
        return found.filter(wanted.take(positions))


def _capture_names(shapes: list[Alternative]) -> set[str]:
    names, *others = ({part.name for part in shape if part.name} for shape in shapes)
    if any(other != names for other in others):
        raise InputError("every alternative of a template must have the same captures")
    if taken := sorted(names.intersection(_RESERVED_NAMES)):
        raise InputError(
            f"the results already have a column {taken[0]!r}; give the template's "
            f"{{{taken[0]}}} another name" + (", such as {asset}" if taken[0] == "band" else "")
        )
    return names


def _first_date(shape: Alternative, ids: tuple[str, ...] | None) -> Alternative:
    """Make `{date}` the first date in a name, since later ones are those of processing."""
    at = next((index for index, part in enumerate(shape) if part.name == "date"), 0)
    start = max((index for index in range(at) if shape[index] == SLASH), default=0)
    return tuple(
        replace(part, lazy=True)
        if start <= index < at and _is_open(part) and not (ids and part.name == "id")
        else part
        for index, part in enumerate(shape)
    )


def _is_open(part: Token) -> bool:
    return part.regex.endswith(("*", "+"))


def _has_choices(shape: Alternative) -> bool:
    """Return whether `{id}` or a repeated capture could take different parts of one name."""
    names = [part.name for part in shape if part.name]
    checked = {name for name in names if name == "id" or names.count(name) > 1}
    levels = (list(parts) for _, parts in itertools.groupby(shape, lambda part: part == SLASH))
    variable = ([part.name for part in level if part.text is None] for level in levels)
    return is_deep(shape) or any(len(level) > 1 and checked & set(level) for level in variable)


def _respelled(shape: Alternative, spellings: dict[str, str]) -> Alternative:
    return tuple(replace(part, regex=spellings.get(part.name or "", part.regex)) for part in shape)


def _one_of(texts: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"


def _extract(shape: Alternative, rows: pa.Table) -> pa.Table:
    texts = _texts(shape, rows["name"])
    names = [f"p{index}" for index, part in enumerate(shape) if part.text is None]
    return pa.table([rows[ROW], *texts], [ROW, *names])


def _texts(shape: Alternative, names: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Return what each part that is not literal takes from `names`, which all fit."""
    if all(part.text is not None for part in shape):
        return []
    cut = max((index for index, part in enumerate(shape) if part == SLASH), default=None)
    if cut is None or is_deep(shape[cut:]):
        return list(pc.extract_regex(names, regex([shape], groups=True)).flatten())
    # Extraction is slow, and an archive repeats its folder names and its file names.
    halves = pc.split_pattern(names, "/", max_splits=1, reverse=True)
    texts = []
    for side, parts in enumerate((shape[:cut], shape[cut + 1 :])):
        coded = pc.dictionary_encode(pc.list_element(halves, side)).combine_chunks()
        distinct = pa.chunked_array([coded.dictionary])
        texts += [text.take(coded.indices) for text in _texts(parts, distinct)]
    return texts


def _columns(shape: Alternative, pieces: pa.Table) -> pa.Table:
    texts = [part.text or pieces[f"p{index}"] for index, part in enumerate(shape)]
    columns = {part.name: text for part, text in zip(shape, texts, strict=True) if part.name}
    if "asset" in columns:
        rest = ["*" if p.name == "asset" else text for p, text in zip(shape, texts, strict=True)]
        nothing = pc.utf8_slice_codeunits(columns["asset"], 0, 0)  # All others may be literal.
        columns["scene"] = pc.binary_join_element_wise(*rest, nothing, "")
    return pa.table({ROW: pieces[ROW], **columns})


def _without(rows: pa.Table, others: pa.Table) -> pa.Table:
    return rows.filter(np.isin(rows[ROW].to_numpy(), others[ROW].to_numpy(), invert=True))


def _refuse_date(name: str) -> NoReturn:
    raise InputError(
        f"{name} fits the template, but its date is unreadable or impossible; dates start with "
        "the year, as in 2024-06-01, 20240601 or 20240601T101031. Rename the object, "
        "or leave it out with a glob"
    )
