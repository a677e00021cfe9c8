"""Where, in key order, the names that fit one shape can lie."""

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
    head: str
    """What every wanted name starts with, from this level on."""
    edges: list[str]
    """The starts and stops, in turn, of the ranges in which the wanted names lie."""
    folder: Alternative | None
    """What the path up to here must fit; None for the level of the files, and for `**`."""


class KeyPruner:
    """One shape, level by level as far as its first `**`. It never rules out a match's sidecar."""

    def __init__(self, shape: Alternative, template: Template | None) -> None:
        self._template = template
        self._levels = list(_levels(shape, template))
        self._is_deep = is_deep(shape)

    @property
    def prefix(self) -> str:
        """What every wanted name starts with."""
        prefix = ""
        for level in self._levels:
            prefix += level.head
            if not level.head.endswith("/"):
                break
        return prefix

    @property
    def depth(self) -> int | None:
        """How many folders lie above each match; None where that varies."""
        return None if self._is_deep else len(self._levels) - 1

    def advance(self, name: str) -> str | None:
        """Return `name` or a later one, skipping no match; None where no match is left."""
        parent = ""
        for level in self._levels:
            rest = name.removeprefix(parent)
            edge = bisect.bisect_right(level.edges, rest)
            if edge == len(level.edges):
                return beyond(parent) if parent else None
            if edge % 2 == 0:
                return parent + level.edges[edge]
            if "/" not in rest or (level.folder is None and self._is_deep):
                break
            parent += rest[: rest.index("/") + 1]
            if level.folder is None or not self._admits(level.folder, parent):
                return beyond(parent)
        return name

    def _admits(self, shape: Alternative, folder: str) -> bool:
        if self._template:
            return self._template.admits(shape, folder)
        return any(splits(shape, folder, None))


def beyond(prefix: str) -> str:
    """Return the first text that sorts after all that start with `prefix`."""
    if stem := prefix.rstrip(LAST_CHARACTER):
        return stem[:-1] + chr(ord(stem[-1]) + 1)
    return LAST_CHARACTER * 1025  # Keys have at most 1,024 bytes.


def common_start(texts: list[str]) -> str:
    """Return the longest text that all of `texts` start with."""
    pairs = zip(min(texts, default=""), max(texts, default=""), strict=False)
    return "".join(pair[0] for pair in itertools.takewhile(lambda p: p[0] == p[1], pairs))


def _levels(shape: Alternative, template: Template | None) -> Iterator[_Level]:
    stops = [index + 1 for index, part in enumerate(shape) if part == SLASH]
    for start, stop in itertools.pairwise([0, *stops, len(shape)]):
        parts = shape[start:stop]
        is_folder = parts[-1:] == (SLASH,) and not is_deep(parts)
        heads, rest = _heads(parts, template)
        # A world file has an extension of its own, so nothing after the last dot is certain.
        in_stem = is_folder or any("." in (part.text or "") for part in rest)
        if not in_stem:
            heads = sorted(head[: head.rfind(".") + 1] or head for head in heads)
        edges = _edges(heads)
        capture = rest[0].name if rest and in_stem and len(heads) == 1 else None
        if template and capture and (capture,) == template.date_fields[:1]:
            gaps = template.times.unwanted(capture)
            edges[1:1] = [heads[0] + edge for gap in gaps for edge in gap]
        head = common_start(heads)
        yield _Level(head=head, edges=edges, folder=shape[:stop] if is_folder else None)
        if not is_folder:
            return


def _heads(parts: Alternative, template: Template | None) -> tuple[list[str], Alternative]:
    """Return the texts that `parts` can start with, sorted, and the parts that follow them."""
    heads = [""]
    for index, part in enumerate(parts):
        if part.text is not None:
            heads = [head + part.text for head in heads]
        elif part.name == "id" and template and template.ids is not None and len(heads) == 1:
            heads = [heads[0] + wanted for wanted in template.ids if "/" not in wanted]
        else:
            return sorted(heads), parts[index:]
    return sorted(heads), ()


def _edges(heads: list[str]) -> list[str]:
    edges: list[str] = []
    for head in heads:
        if not edges or head >= edges[-1]:
            edges += [head, beyond(head)]
    return edges
