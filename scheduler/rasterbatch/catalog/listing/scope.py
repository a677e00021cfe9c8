"""The part of a store that a listing has to see."""

from dataclasses import dataclass

from rasterbatch.catalog.listing.pruning import LAST_CHARACTER, KeyPruner, common_start, prefix_end
from rasterbatch.catalog.patterns.glob import literal
from rasterbatch.catalog.patterns.pattern import Pattern

# Bounds the time spent seeking between requests. Stopping early costs one extra page at worst.
_MAX_STEPS = 100


@dataclass(frozen=True, slots=True)
class Scope:
    """Rules out keys and folders that hold neither a match nor a match's sidecar."""

    root: str
    patterns: list[list[KeyPruner]]
    """One pruner per alternative, for the glob and for the template.

    A wanted key matches at least one alternative of each pattern.
    """
    excluded: str = ""

    @classmethod
    def of(cls, pattern: Pattern) -> "Scope":
        patterns = []
        if pattern.glob:
            patterns.append([KeyPruner(alternative, None) for alternative in pattern.glob])
        if template := pattern.template:
            patterns.append([KeyPruner(alternative, template) for alternative in template.shapes])
        return cls(pattern.root, patterns, pattern.excluded)

    @classmethod
    def of_object(cls, uri: str) -> "Scope":
        """Return the scope that covers one object and its sidecars."""
        folder, slash, name = uri.rpartition("/")
        return cls(folder + slash, [[KeyPruner((literal(name),), None)]])

    @property
    def prefix(self) -> str:
        """The prefix shared by every wanted URI."""
        prefixes = (
            common_start([pruner.prefix for pruner in pruners]) for pruners in self.patterns
        )
        return self.root + max(prefixes, key=len, default="")

    @property
    def folder(self) -> str:
        """The deepest folder that holds every wanted URI."""
        return self.prefix[: self.prefix.rindex("/") + 1]

    @property
    def is_shallow(self) -> bool:
        """Whether every wanted URI lies directly in `folder`."""
        depth = self.folder.removeprefix(self.root).count("/")
        return any(all(pruner.depth == depth for pruner in pruners) for pruners in self.patterns)

    def may_hold_match(self, folder: str) -> bool:
        """Return whether a folder under the root may hold something wanted."""
        return (self._seek(folder) or "").startswith(folder)

    def skip(self, uri: str) -> str | None:
        """Return a StartAfter key, `uri` or later, that skips no wanted key; None at the end."""
        prefix = self.prefix
        start = max(uri, prefix)
        target = self._seek(start)
        if target is None or not target.startswith(prefix):
            return None
        return uri if target == start else max(uri, _just_before(target))

    def _seek(self, uri: str) -> str | None:
        """Return the first URI from `uri` on that is not ruled out."""
        for _ in range(_MAX_STEPS):
            if self.excluded and uri.startswith(self.excluded):
                uri = prefix_end(self.excluded)
            if not uri.startswith(self.root):
                return None
            name = furthest = uri.removeprefix(self.root)
            for pruners in self.patterns:
                ahead = [found for pruner in pruners if (found := pruner.advance(name)) is not None]
                if not ahead:
                    return None
                furthest = max(furthest, min(ahead))
            if furthest == name:
                break
            uri = self.root + furthest
        return uri


def _just_before(key: str) -> str:
    """Return a string that sorts just before `key`, because StartAfter is exclusive."""
    previous = chr(max(ord(key[-1]) - 1, 0))
    # Some stores echo StartAfter unescaped, and XML cannot hold a control character.
    return key[:-1] + (previous + LAST_CHARACTER if previous.isprintable() else "")
