"""The syntax of globs and templates: text in, sequences of parts out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rasterbatch.excerpts import excerpt
from rasterbatch_workers.core.errors import InputError

_MAX_SHAPES = 2000
_MAX_NESTING = 10
_MAX_WILDCARDS = 64
# No key of S3 is longer.
_MAX_SHAPE_CHARACTERS = 1024
_MAX_TOTAL_CHARACTERS = 200_000
_TOO_MANY_SHAPES = f"it has more than {_MAX_SHAPES} alternatives; use a manifest"
_TOKEN = re.compile(r"(?s)\*\*+/?|\[[!^]?+.[^]]*]|\{[^\W\d]\w*}|.")


@dataclass(frozen=True, slots=True)
class Token:
    """One step of a pattern."""

    regex: str
    """Means the same to RE2 and to `re`, has no group, and prefers the longest match."""
    text: str | None = None
    """The only text that matches, where the part is literal."""
    name: str | None = None
    """The name of the capture, where the part is one."""
    lazy: bool = False
    """Whether the part takes as little as it can, rather than as much."""


Alternative = tuple[Token, ...]
"""One alternative of a pattern."""

SLASH = Token("/", "/")
ANY_TEXT = "[^/]+"
ANY_FOLDERS = Token("(?:.*/)?")
_ANY_PATH = Token(".*")
_WILDCARDS = {"*": Token("[^/]*"), "?": Token("[^/]")}


def parse(pattern: str) -> list[Alternative]:
    """Return one shape for each way of choosing among the pattern's `{a,b}` alternatives."""
    tokens = iter(_TOKEN.findall(pattern))
    try:
        sequences, _ = _sequence(tokens, depth=0)
        shapes = [_joined(shape) for shape in dict.fromkeys(sequences)]
        if any(sum(part.text is None for part in shape) > _MAX_WILDCARDS for shape in shapes):
            raise ValueError(
                f"it has more than the limit of {_MAX_WILDCARDS} wildcards and captures; use fewer"
            )
    except ValueError as error:
        raise InputError(excerpt(f"cannot read the pattern {pattern!r}: {error}")) from error
    return shapes


def literal(text: str) -> Token:
    """Return the part that matches `text` and nothing else."""
    return Token(re.escape(text), text)


def is_deep(shape: Alternative) -> bool:
    """Return whether a part of `shape` can span folders."""
    return any(part.regex in (ANY_FOLDERS.regex, _ANY_PATH.regex) for part in shape)


def regex(shapes: list[Alternative], *, groups: bool = False) -> str:
    """Return the RE2 expression for whole names; with `groups`, one per part not literal."""

    def of_part(index: int, part: Token) -> str:
        inner = f"(?U:{part.regex})" if part.lazy else part.regex
        return f"(?P<p{index}>{inner})" if groups and part.text is None else inner

    options = ("".join(of_part(*item) for item in enumerate(shape)) for shape in shapes)
    return f"(?s)^(?:{'|'.join(options)})$"


def _sequence(tokens: Iterator[str], *, depth: int) -> tuple[list[Alternative], str | None]:
    """Read up to the end of the pattern or of one alternative, and return what ended it."""
    shapes: list[Alternative] = [()]
    for token in tokens:
        if depth and token in (",", "}"):
            return shapes, token
        if token == "}":
            raise ValueError("a } has no {; write [}] for the character itself")
        options: list[Alternative] = (
            _choice(tokens, depth + 1) if token == "{" else [(_part(token),)]
        )
        _check_size(shapes, options)
        shapes = [shape + option for shape in shapes for option in options]
    if depth:
        raise ValueError("a { is never closed; write [{] for the character itself")
    return shapes, None


def _choice(tokens: Iterator[str], depth: int) -> list[Alternative]:
    if depth > _MAX_NESTING:
        raise ValueError(f"its braces nest deeper than the limit of {_MAX_NESTING}; flatten them")
    options, end = _sequence(tokens, depth=depth)
    if end == "}":
        raise ValueError("braces hold a name, as in {date}, or alternatives, as in {tif,jp2}")
    while end == ",":
        more, end = _sequence(tokens, depth=depth)
        options += more
        if len(options) > _MAX_SHAPES:
            raise ValueError(_TOO_MANY_SHAPES)
    return options


def _check_size(starts: list[Alternative], ends: list[Alternative]) -> None:
    """Refuse to join every start to every end if the result would pass a limit."""
    if len(starts) * len(ends) > _MAX_SHAPES:
        raise ValueError(_TOO_MANY_SHAPES)
    if max(map(len, starts)) + max(map(len, ends)) > _MAX_SHAPE_CHARACTERS:
        raise ValueError(
            f"it is longer than the limit of {_MAX_SHAPE_CHARACTERS:,} characters; shorten it"
        )
    total = sum(map(len, starts)) * len(ends) + sum(map(len, ends)) * len(starts)
    if total > _MAX_TOTAL_CHARACTERS:
        raise ValueError(
            f"its alternatives, written out, pass the limit of {_MAX_TOTAL_CHARACTERS:,} "
            "characters; use a manifest"
        )


def _part(token: str) -> Token:
    if len(token) == 1:
        return _WILDCARDS.get(token) or literal(token)
    if token.startswith("*"):
        return ANY_FOLDERS if token.endswith("/") else _ANY_PATH
    if token.startswith("{"):
        return Token(ANY_TEXT, name=token[1:-1])
    return _character_set(token[1:-1])


def _character_set(body: str) -> Token:
    if "/" in body:
        raise ValueError(f"[{body}] cannot match a /")
    if len(body) == 1:
        return literal(body)
    negated = body[0] in "!^"
    members = ""
    for first, last in re.findall(r"(?s)(.)(?:-(.))?", body[negated:]):
        if last and last < first:
            raise ValueError(f"the range {first}-{last} runs backwards")
        runs = [(first, "."), ("0", last)] if first < "/" < last else [(first, last or first)]
        members += "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in runs)
    return Token(f"[^/{members}]" if negated else f"[{members}]")


def _joined(shape: Alternative) -> Alternative:
    """Return the shape with one part for each run of literal characters between slashes."""
    parts: list[Token] = []
    for part in shape:
        before = parts[-1] if parts else SLASH
        if part == before == ANY_FOLDERS:
            continue
        if part == ANY_FOLDERS and before != SLASH:
            parts += [_ANY_PATH, SLASH]  # Only a whole level may match no folder at all.
        elif before.text and part.text and SLASH not in (before, part):
            parts[-1] = literal(before.text + part.text)
        else:
            parts.append(part)
    return tuple(parts)
