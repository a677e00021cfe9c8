"""Matching a name to a pattern by backtracking, for constraints that RE2 cannot express."""

import itertools
import re
from collections.abc import Iterator, Set

from rasterbatch.catalog.patterns.glob import Alternative, Token
from rasterbatch_workers.core.errors import InputError

_MAX_STEPS = 250_000
# The callers ask for the values of these captures, or put conditions on them.
_TRACKED_CAPTURES = ("id", "date", "year", "month", "day")


def splits(alternative: Alternative, name: str, ids: Set[str] | None) -> Iterator[list[str]]:
    """Yield each way to split `name` into one substring per token, RE2's choice first.

    Captures with the same name must match the same text, and `{id}` must match one of `ids`. To
    keep the search short, splits that agree on the id, the date and the repeated captures are
    yielded only once. Raises InputError if the search still takes too many steps.
    """
    tried: set[tuple[object, ...]] = set()
    names = [token.name for token in alternative if token.name]
    tracked = {each for each in names if each in _TRACKED_CAPTURES or names.count(each) > 1}
    steps = itertools.count()

    def extend(pieces: list[str], start: int, values: dict[str, str]) -> Iterator[list[str]]:
        if (state := (len(pieces), start, *values.values())) in tried:
            return
        tried.add(state)
        if len(pieces) == len(alternative):
            if start == len(name):
                yield pieces
            return
        token = alternative[len(pieces)]
        known = values.get(token.name) if token.name else token.text
        following = "".join(after.text or "" for after in alternative[len(pieces) + 1 :][:1])
        for piece in _pieces(token, known, name[start:], following):
            if next(steps) > _MAX_STEPS:
                raise InputError(
                    f"the pattern can divide {name} in too many ways; put more fixed text between "
                    "its wildcards and captures, or repeat fewer captures"
                )
            if token.name != "id" or ids is None or piece in ids:
                captured = {**values, token.name: piece} if token.name in tracked else values
                yield from extend([*pieces, piece], start + len(piece), captured)

    return extend([], 0, {})


def _pieces(token: Token, known: str | None, rest: str, following: str) -> list[str]:
    if known is not None:
        return [known] if rest.startswith(known) else []
    fits = re.compile(token.regex, re.DOTALL).fullmatch
    stops = range(len(rest) + 1) if token.lazy else range(len(rest), -1, -1)
    return [rest[:at] for at in stops if rest.startswith(following, at) and fits(rest, 0, at)]
