"""Parsing globs and templates into sequences of tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rasterbatch.excerpts import excerpt
from rasterbatch_workers.core.errors import InputError

_MAX_ALTERNATIVES = 2000
_MAX_NESTING = 10
_MAX_WILDCARDS = 64
# The maximum length of an S3 key.
_MAX_ALTERNATIVE_CHARACTERS = 1024
_MAX_TOTAL_CHARACTERS = 200_000
_TOO_MANY_ALTERNATIVES = f"it has more than {_MAX_ALTERNATIVES} alternatives; use a manifest"
_LEXEME = re.compile(r"(?s)\*\*+/?|\[[!^]?+.[^]]*]|\{[^\W\d]\w*}|.")


@dataclass(frozen=True, slots=True)
class Token:
    """One element of a pattern: literal text, a wildcard, a character set or a capture."""

    regex: str
    """A greedy expression without capturing groups, which RE2 and `re` read alike."""
    text: str | None = None
    """The text of a literal token; None for other tokens."""
    name: str | None = None
    """The name of a capture; None for other tokens."""
    lazy: bool = False
    """Whether the token matches as little text as possible, rather than as much."""


Alternative = tuple[Token, ...]
"""The tokens of a pattern after one option has been chosen from each `{a,b}` group."""

SLASH = Token("/", "/")
ANY_TEXT = "[^/]+"
ANY_FOLDERS = Token("(?:.*/)?")
_ANY_PATH = Token(".*")
_WILDCARDS = {"*": Token("[^/]*"), "?": Token("[^/]")}


def parse(pattern: str) -> list[Alternative]:
    """Return one Alternative for each combination of the pattern's `{a,b}` options."""
    lexemes = iter(_LEXEME.findall(pattern))
    try:
        sequences, _ = _sequence(lexemes, depth=0)
        alternatives = [_joined(alternative) for alternative in dict.fromkeys(sequences)]
        if any(
            sum(token.text is None for token in alternative) > _MAX_WILDCARDS
            for alternative in alternatives
        ):
            raise ValueError(
                f"it has more than the limit of {_MAX_WILDCARDS} wildcards and captures; use fewer"
            )
    except ValueError as error:
        raise InputError(excerpt(f"cannot read the pattern {pattern!r}: {error}")) from error
    return alternatives


def literal(text: str) -> Token:
    """Return the token that matches `text` and nothing else."""
    return Token(re.escape(text), text)


def is_deep(alternative: Alternative) -> bool:
    """Return whether `alternative` has a `**`, which can span folders."""
    return any(token.regex in (ANY_FOLDERS.regex, _ANY_PATH.regex) for token in alternative)


def regex(alternatives: list[Alternative], *, groups: bool = False) -> str:
    """Return an RE2 expression that matches whole names against any of the alternatives.

    With `groups`, each non-literal token is captured in a group named `p<index>`.
    """

    def token_regex(index: int, token: Token) -> str:
        inner = f"(?U:{token.regex})" if token.lazy else token.regex
        return f"(?P<p{index}>{inner})" if groups and token.text is None else inner

    options = (
        "".join(token_regex(*item) for item in enumerate(alternative))
        for alternative in alternatives
    )
    return f"(?s)^(?:{'|'.join(options)})$"


def _sequence(lexemes: Iterator[str], *, depth: int) -> tuple[list[Alternative], str | None]:
    """Parse to the end of the pattern or brace option; return alternatives and terminator."""
    alternatives: list[Alternative] = [()]
    for lexeme in lexemes:
        if depth and lexeme in (",", "}"):
            return alternatives, lexeme
        if lexeme == "}":
            raise ValueError("a } has no {; write [}] for the character itself")
        options: list[Alternative] = (
            _choice(lexemes, depth + 1) if lexeme == "{" else [(_token(lexeme),)]
        )
        _check_size(alternatives, options)
        alternatives = [alternative + option for alternative in alternatives for option in options]
    if depth:
        raise ValueError("a { is never closed; write [{] for the character itself")
    return alternatives, None


def _choice(lexemes: Iterator[str], depth: int) -> list[Alternative]:
    if depth > _MAX_NESTING:
        raise ValueError(f"its braces nest deeper than the limit of {_MAX_NESTING}; flatten them")
    options, end = _sequence(lexemes, depth=depth)
    if end == "}":
        raise ValueError("braces hold a name, as in {date}, or alternatives, as in {tif,jp2}")
    while end == ",":
        more, end = _sequence(lexemes, depth=depth)
        options += more
        if len(options) > _MAX_ALTERNATIVES:
            raise ValueError(_TOO_MANY_ALTERNATIVES)
    return options


def _check_size(starts: list[Alternative], ends: list[Alternative]) -> None:
    """Refuse to join every start to every end if the result would pass a limit."""
    if len(starts) * len(ends) > _MAX_ALTERNATIVES:
        raise ValueError(_TOO_MANY_ALTERNATIVES)
    if max(map(len, starts)) + max(map(len, ends)) > _MAX_ALTERNATIVE_CHARACTERS:
        raise ValueError(
            f"it is longer than the limit of {_MAX_ALTERNATIVE_CHARACTERS:,} characters; shorten it"
        )
    total = sum(map(len, starts)) * len(ends) + sum(map(len, ends)) * len(starts)
    if total > _MAX_TOTAL_CHARACTERS:
        raise ValueError(
            f"its alternatives, written out, pass the limit of {_MAX_TOTAL_CHARACTERS:,} "
            "characters; use a manifest"
        )


def _token(lexeme: str) -> Token:
    if len(lexeme) == 1:
        return _WILDCARDS.get(lexeme) or literal(lexeme)
    if lexeme.startswith("*"):
        return ANY_FOLDERS if lexeme.endswith("/") else _ANY_PATH
    if lexeme.startswith("{"):
        return Token(ANY_TEXT, name=lexeme[1:-1])
    return _character_set(lexeme[1:-1])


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


def _joined(alternative: Alternative) -> Alternative:
    """Return `alternative` with adjacent literal characters merged, except across slashes."""
    tokens: list[Token] = []
    for token in alternative:
        before = tokens[-1] if tokens else SLASH
        if token == before == ANY_FOLDERS:
            continue
        if token == ANY_FOLDERS and before != SLASH:
            # `**/` may match zero folders only when it is a whole path segment.
            tokens += [_ANY_PATH, SLASH]
        elif before.text and token.text and SLASH not in (before, token):
            tokens[-1] = literal(before.text + token.text)
        else:
            tokens.append(token)
    return tuple(tokens)
