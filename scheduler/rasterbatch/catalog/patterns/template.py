"""Extracting a template's captures from a column of object names."""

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
"""The column of indices into the input names. The space prevents a clash with a capture."""
TIME = "first moment"
"""The column that holds the start of the period given by a name's date captures."""

_RESERVED_NAMES = RESULT_COLUMNS - {"id", "asset"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    """A pattern with captures, and the values that they may take."""

    shapes: list[Alternative]
    """The alternatives of the template, with the date and id captures narrowed."""
    date_fields: tuple[str, ...]
    """The date captures: `date`, or `year` with optional `month` and `day`."""
    times: TimeRange
    ids: frozenset[str] | None
    id_values: pa.Array | None
    assets: tuple[str, ...]

    @classmethod
    def of(
        cls,
        alternatives: list[Alternative],
        *,
        times: TimeRange,
        ids: tuple[str, ...] | None,
        assets: tuple[str, ...],
    ) -> "Template":
        names = _capture_names(alternatives)
        calendar = itertools.takewhile(names.__contains__, ("year", "month", "day"))
        date_fields = ("date",) if "date" in names else tuple(calendar)
        ids = ids if "id" in names else None
        regexes = {name: SPELLINGS[name] for name in date_fields}
        if ids:
            # Limiting `{id}` to the lengths of the known ids lets most names avoid the slow
            # backtracking in `splits`.
            lengths = [min(max(length, 1), 100) for length in set(map(len, ids))]
            longest = max(lengths) if max(lengths) < 100 else ""
            regexes["id"] = f"[^/]{{{min(lengths)},{longest}}}"
        return cls(
            shapes=[
                _with_regexes(_first_date(alternative, ids), regexes)
                for alternative in alternatives
            ],
            date_fields=date_fields,
            times=times,
            ids=None if ids is None else frozenset(ids),
            id_values=None if ids is None else pa.array(ids, pa.string()),
            assets=assets if "asset" in names else (),
        )

    def read(self, names: pa.ChunkedArray) -> pa.Table:
        """Return ROW and the captures of each selected name, in input order.

        A template with `{asset}` also gives a `scene` column, and one with a date gives TIME.
        Raises InputError for a name that matches the template except for an unreadable date.
        """
        rows = pa.table({ROW: np.arange(len(names)), "name": names})
        preferred = self._alternatives_with({"asset": _one_of(self.assets)}) if self.assets else []
        found = self._captures(preferred + self.shapes, rows)
        if self.assets:
            found = self._join_scenes(found, rows)
        if self.date_fields:
            self._check_date_format(_without(rows, found))
            found = self._in_time_range(found, names)
        return found.sort_by(ROW)

    def admits(self, alternative: Alternative, folder: str) -> bool:
        """Return whether `folder` may hold a name that `read` would select or raise an error for.

        `alternative` is the leading part of one of the template's alternatives, and is matched
        against `folder`.
        """
        names = [token.name for token in alternative]
        date_fields = [
            names.index(name) for name in itertools.takewhile(names.__contains__, self.date_fields)
        ]
        periods = [
            Period.of([pieces[index] for index in date_fields]) if date_fields else None
            for pieces in splits(alternative, folder, self.ids)
        ]
        if periods:
            return any(period is None or self.times.overlaps(period) for period in periods)
        return any(splits(self._undated(alternative), folder, self.ids))

    def _undated(self, alternative: Alternative) -> Alternative:
        return _with_regexes(alternative, dict.fromkeys(self.date_fields, ANY_TEXT))

    def _alternatives_with(self, regexes: dict[str, str]) -> list[Alternative]:
        return [_with_regexes(alternative, regexes) for alternative in self.shapes]

    def _captures(self, alternatives: list[Alternative], rows: pa.Table) -> pa.Table:
        """Return each row's captures under the first alternative that it matches."""
        tables = []
        for alternative in alternatives:
            pieces = self._pieces(alternative, rows)
            tables.append(_columns(alternative, pieces))
            rows = _without(rows, pieces)
        return pa.concat_tables(table.select(tables[0].column_names) for table in tables)

    def _pieces(self, alternative: Alternative, rows: pa.Table) -> pa.Table:
        """Return ROW and the text of each non-literal token, for the rows that match."""
        rows = rows.filter(pc.match_substring_regex(rows["name"], regex([alternative])))
        pieces = _extract(alternative, rows)
        if (allowed := self._allowed(alternative, pieces)) is None:
            return pieces
        if not _is_ambiguous(alternative):
            return pieces.filter(allowed)
        rows, refused = rows.filter(pc.invert(allowed)), pieces.filter(pc.invert(allowed))
        # A name can be split in another way only if swapping greedy and lazy tokens changes the
        # result, so only those names need the slow search.
        opposite = _extract(
            tuple(replace(token, lazy=not token.lazy) for token in alternative), rows
        )
        differs = functools.reduce(pc.or_, map(pc.not_equal, refused.columns, opposite.columns))
        searched = [
            {ROW: row[ROW]} | {f"p{index}": piece for index, piece in enumerate(split)}
            for row in rows.filter(differs).to_pylist()
            if (split := next(splits(alternative, row["name"], self.ids), None))
        ]
        return pa.concat_tables(
            [pieces.filter(allowed), pa.Table.from_pylist(searched, pieces.schema)]
        )

    def _allowed(self, alternative: Alternative, pieces: pa.Table) -> pa.ChunkedArray | None:
        """Return which rows have consistent repeated captures and a wanted id.

        Returns None if the alternative has neither constraint.
        """
        first: dict[str, pa.ChunkedArray] = {}
        checks = []
        for index, token in enumerate(alternative):
            if token.name in first:
                checks.append(pc.equal(first[token.name], pieces[f"p{index}"]))
            elif token.name:
                first[token.name] = pieces[f"p{index}"]
        if self.id_values is not None:
            checks.append(pc.is_in(first["id"], self.id_values))
        return functools.reduce(pc.and_, checks) if checks else None

    def _join_scenes(self, found: pa.Table, rows: pa.Table) -> pa.Table:
        """Extend `{asset}` in unwanted objects if that puts them in a wanted asset's scene.

        Under `*_{asset}.tif`, x_QA_PIXEL.tif beside the wanted x_SR_B4.tif would otherwise make a
        scene of its own, x_QA_*.tif, which lacks every wanted asset.
        """
        wanted = pc.is_in(found["asset"], pa.array(self.assets))
        scenes = pc.unique(found["scene"].filter(wanted))
        unmatched = rows.take(found[ROW].filter(pc.invert(pc.is_in(found["scene"], scenes))))
        asset = ANY_TEXT
        while len(unmatched):
            asset += f"[^/A-Za-z0-9]{ANY_TEXT}"
            longer = self._captures(self._alternatives_with({"asset": asset}), unmatched)
            joined = longer.filter(pc.is_in(longer["scene"], scenes))
            found = pa.concat_tables([_without(found, joined), joined])
            unmatched = rows.take(_without(longer, joined)[ROW])
        return found

    def _check_date_format(self, rest: pa.Table) -> None:
        rest = rest.filter(pc.invert(pc.match_substring_regex(rest["name"], regex(self.shapes))))
        undated = self._captures([self._undated(alternative) for alternative in self.shapes], rest)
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


def _capture_names(alternatives: list[Alternative]) -> set[str]:
    names, *others = (
        {token.name for token in alternative if token.name} for alternative in alternatives
    )
    if any(other != names for other in others):
        raise InputError("every alternative of a template must have the same captures")
    if taken := sorted(names.intersection(_RESERVED_NAMES)):
        raise InputError(
            f"the results already have a column {taken[0]!r}; give the template's "
            f"{{{taken[0]}}} another name" + (", such as {asset}" if taken[0] == "band" else "")
        )
    return names


def _first_date(alternative: Alternative, ids: tuple[str, ...] | None) -> Alternative:
    """Make `{date}` match the first date in a name; later ones are usually processing dates."""
    at = next((index for index, token in enumerate(alternative) if token.name == "date"), 0)
    start = max((index for index in range(at) if alternative[index] == SLASH), default=0)
    return tuple(
        replace(token, lazy=True)
        if start <= index < at and _is_unbounded(token) and not (ids and token.name == "id")
        else token
        for index, token in enumerate(alternative)
    )


def _is_unbounded(token: Token) -> bool:
    return token.regex.endswith(("*", "+"))


def _is_ambiguous(alternative: Alternative) -> bool:
    """Return whether `{id}` or a repeated capture could match a name in more than one way."""
    names = [token.name for token in alternative if token.name]
    checked = {name for name in names if name == "id" or names.count(name) > 1}
    levels = (
        list(tokens) for _, tokens in itertools.groupby(alternative, lambda token: token == SLASH)
    )
    variable = ([token.name for token in level if token.text is None] for level in levels)
    return is_deep(alternative) or any(
        len(level) > 1 and checked & set(level) for level in variable
    )


def _with_regexes(alternative: Alternative, regexes: dict[str, str]) -> Alternative:
    return tuple(
        replace(token, regex=regexes.get(token.name or "", token.regex)) for token in alternative
    )


def _one_of(texts: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"


def _extract(alternative: Alternative, rows: pa.Table) -> pa.Table:
    texts = _texts(alternative, rows["name"])
    names = [f"p{index}" for index, token in enumerate(alternative) if token.text is None]
    return pa.table([rows[ROW], *texts], [ROW, *names])


def _texts(alternative: Alternative, names: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Return the text that each non-literal token matches in `names`, which must all match."""
    if all(token.text is not None for token in alternative):
        return []
    cut = max((index for index, token in enumerate(alternative) if token == SLASH), default=None)
    if cut is None or is_deep(alternative[cut:]):
        return list(pc.extract_regex(names, regex([alternative], groups=True)).flatten())
    # Regex extraction is slow and folder and file names repeat, so extract from each distinct
    # folder and file name only once.
    halves = pc.split_pattern(names, "/", max_splits=1, reverse=True)
    texts = []
    for side, tokens in enumerate((alternative[:cut], alternative[cut + 1 :])):
        coded = pc.dictionary_encode(pc.list_element(halves, side)).combine_chunks()
        distinct = pa.chunked_array([coded.dictionary])
        texts += [text.take(coded.indices) for text in _texts(tokens, distinct)]
    return texts


def _columns(alternative: Alternative, pieces: pa.Table) -> pa.Table:
    texts = [token.text or pieces[f"p{index}"] for index, token in enumerate(alternative)]
    columns = {
        token.name: text for token, text in zip(alternative, texts, strict=True) if token.name
    }
    if "asset" in columns:
        rest = [
            "*" if p.name == "asset" else text for p, text in zip(alternative, texts, strict=True)
        ]
        # An empty string per row makes the join return a column even if all else is literal.
        empty = pc.utf8_slice_codeunits(columns["asset"], 0, 0)
        columns["scene"] = pc.binary_join_element_wise(*rest, empty, "")
    return pa.table({ROW: pieces[ROW], **columns})


def _without(rows: pa.Table, others: pa.Table) -> pa.Table:
    return rows.filter(np.isin(rows[ROW].to_numpy(), others[ROW].to_numpy(), invert=True))


def _refuse_date(name: str) -> NoReturn:
    raise InputError(
        f"{name} fits the template, but its date is unreadable or impossible; dates start with "
        "the year, as in 2024-06-01, 20240601 or 20240601T101031. Rename the object, "
        "or leave it out with a glob"
    )
