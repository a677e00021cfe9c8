"""Dividing one name among the parts of a shape, under rules that RE2 cannot express."""

import itertools
import re
from collections.abc import Iterator, Set

from rasterbatch.catalog.patterns.glob import Alternative, Token
from rasterbatch_workers.core.errors import InputError

_MAX_STEPS = 250_000
# The callers ask for the values of these captures, or put conditions on them.
_MEANINGFUL = ("id", "date", "year", "month", "day")


def splits(shape: Alternative, name: str, ids: Set[str] | None) -> Iterator[list[str]]:
    """Yield each way to give every part its piece of `name`, the one RE2 prefers first.

    Parts of the same name take the same text, and `{id}` takes one of `ids`. Ways that agree in
    the id, the time and the repeated captures are yielded once, which keeps the search short.
    Raises InputError where the search is long all the same.
    """
    tried: set[tuple[object, ...]] = set()
    names = [part.name for part in shape if part.name]
    tracked = {each for each in names if each in _MEANINGFUL or names.count(each) > 1}
    steps = itertools.count()

    def extend(pieces: list[str], start: int, values: dict[str, str]) -> Iterator[list[str]]:
        if (state := (len(pieces), start, *values.values())) in tried:
            return
        tried.add(state)
        if len(pieces) == len(shape):
            if start == len(name):
                yield pieces
            return
        part = shape[len(pieces)]
        known = values.get(part.name) if part.name else part.text
        following = "".join(after.text or "" for after in shape[len(pieces) + 1 :][:1])
        for piece in _pieces(part, known, name[start:], following):
            if next(steps) > _MAX_STEPS:
                raise InputError(
                    f"the pattern can divide {name} in too many ways; put more fixed text between "
                    "its wildcards and captures, or repeat fewer captures"
                )
            if part.name != "id" or ids is None or piece in ids:
                captured = {**values, part.name: piece} if part.name in tracked else values
                yield from extend([*pieces, piece], start + len(piece), captured)

    return extend([], 0, {})


def _pieces(part: Token, known: str | None, rest: str, following: str) -> list[str]:
    if known is not None:
        return [known] if rest.startswith(known) else []
    fits = re.compile(part.regex, re.DOTALL).fullmatch
    stops = range(len(rest) + 1) if part.lazy else range(len(rest), -1, -1)
    return [rest[:at] for at in stops if rest.startswith(following, at) and fits(rest, 0, at)]
