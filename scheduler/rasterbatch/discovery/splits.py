"""Dividing one name among the parts of a shape, under rules that RE2 cannot express."""

import re
from collections.abc import Iterator, Set

from rasterbatch.discovery.shapes import Part, Shape


def splits(shape: Shape, name: str, ids: Set[str] | None) -> Iterator[list[str]]:
    """Yield each way to give every part its piece of `name`, the one RE2 prefers first.

    Parts of the same name take the same text, and `{id}` takes one of `ids`. Ways that differ only
    in what wildcards take are yielded once, which keeps the search polynomial.
    """
    tried: set[tuple[object, ...]] = set()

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
            if part.name != "id" or ids is None or piece in ids:
                captured = {**values, part.name: piece} if part.name else values
                yield from extend([*pieces, piece], start + len(piece), captured)

    return extend([], 0, {})


def _pieces(part: Part, known: str | None, rest: str, following: str) -> list[str]:
    if known is not None:
        return [known] if rest.startswith(known) else []
    fits = re.compile(part.regex, re.DOTALL).fullmatch
    stops = range(len(rest) + 1) if part.lazy else range(len(rest), -1, -1)
    return [rest[:at] for at in stops if rest.startswith(following, at) and fits(rest, 0, at)]
