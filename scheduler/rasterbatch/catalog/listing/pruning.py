"""Working out which key ranges can match a pattern, so that a listing can skip the rest."""

import bisect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rasterbatch.catalog.listing.splits import splits
from rasterbatch.catalog.patterns.glob import SLASH, Alternative, is_deep
from rasterbatch.catalog.patterns.template import Template

LAST_CHARACTER = chr(sys.maxunicode)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Level:
    """The constraints on one path segment of a pattern."""

    head: str
    """The prefix that this segment has in every matching name."""
    edges: list[str]
    """Alternating starts and stops of the sorted ranges in which this segment can match."""
    folder: Alternative | None
    """The tokens that the path must match up to here; None for a file name, and for `**`."""


class KeyPruner:
    """Skips keys that cannot match one alternative of a pattern.

    The alternative is checked one path segment at a time, up to its first `**`. The sidecars of a
    matching key are never skipped.
    """

    def __init__(self, alternative: Alternative, template: Template | None) -> None:
        self._template = template
        self._levels = list(_levels(alternative, template))
        self._is_deep = is_deep(alternative)

    @property
    def prefix(self) -> str:
        """The prefix shared by every matching name."""
        prefix = ""
        for level in self._levels:
            prefix += level.head
            if not level.head.endswith("/"):
                break
        return prefix

    @property
    def depth(self) -> int | None:
        """The number of folders above each match; None if `**` makes it vary."""
        return None if self._is_deep else len(self._levels) - 1

    def advance(self, name: str) -> str | None:
        """Return `name`, or a later name if none before it can match; None if no match is left."""
        parent = ""
        for level in self._levels:
            rest = name.removeprefix(parent)
            edge = bisect.bisect_right(level.edges, rest)
            if edge == len(level.edges):
                return prefix_end(parent) if parent else None
            if edge % 2 == 0:
                return parent + level.edges[edge]
            if "/" not in rest or (level.folder is None and self._is_deep):
                break
            parent += rest[: rest.index("/") + 1]
            if level.folder is None or not self._admits(level.folder, parent):
                return prefix_end(parent)
        return name

    def _admits(self, alternative: Alternative, folder: str) -> bool:
        if self._template:
            return self._template.admits(alternative, folder)
        return any(splits(alternative, folder, None))


def prefix_end(prefix: str) -> str:
    """Return the first string that sorts after every string that starts with `prefix`."""
    if stem := prefix.rstrip(LAST_CHARACTER):
        return stem[:-1] + chr(ord(stem[-1]) + 1)
    return LAST_CHARACTER * 1025  # Keys have at most 1,024 bytes.


def common_start(texts: list[str]) -> str:
    """Return the longest text that all of `texts` start with."""
    pairs = zip(min(texts, default=""), max(texts, default=""), strict=False)
    return "".join(pair[0] for pair in itertools.takewhile(lambda p: p[0] == p[1], pairs))


def _levels(alternative: Alternative, template: Template | None) -> Iterator[_Level]:
    stops = [index + 1 for index, token in enumerate(alternative) if token == SLASH]
    for start, stop in itertools.pairwise([0, *stops, len(alternative)]):
        tokens = alternative[start:stop]
        is_folder = tokens[-1:] == (SLASH,) and not is_deep(tokens)
        prefixes, rest = _prefixes(tokens, template)
        # A sidecar such as a world file replaces the raster's extension, so do not prune on the
        # text after the last dot.
        in_stem = is_folder or any("." in (token.text or "") for token in rest)
        if not in_stem:
            prefixes = sorted(prefix[: prefix.rfind(".") + 1] or prefix for prefix in prefixes)
        edges = _edges(prefixes)
        capture = rest[0].name if rest and in_stem and len(prefixes) == 1 else None
        if template and capture and (capture,) == template.date_fields[:1]:
            gaps = template.times.unwanted(capture)
            edges[1:1] = [prefixes[0] + edge for gap in gaps for edge in gap]
        head = common_start(prefixes)
        yield _Level(head=head, edges=edges, folder=alternative[:stop] if is_folder else None)
        if not is_folder:
            return


def _prefixes(tokens: Alternative, template: Template | None) -> tuple[list[str], Alternative]:
    """Return the sorted prefixes that `tokens` can match, and the tokens after those prefixes."""
    prefixes = [""]
    for index, token in enumerate(tokens):
        if token.text is not None:
            prefixes = [prefix + token.text for prefix in prefixes]
        elif token.name == "id" and template and template.ids is not None and len(prefixes) == 1:
            prefixes = [prefixes[0] + wanted for wanted in template.ids if "/" not in wanted]
        else:
            return sorted(prefixes), tokens[index:]
    return sorted(prefixes), ()


def _edges(prefixes: list[str]) -> list[str]:
    edges: list[str] = []
    for prefix in prefixes:
        if not edges or prefix >= edges[-1]:
            edges += [prefix, prefix_end(prefix)]
    return edges
