"""Which windows each run of an output folder was given, and with which outlines.

An epoch is a stretch of runs that were given the same windows. A unit then needs to record only the
epochs in which it was computed, however many windows there are.
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import UNKNOWN, Hashes
from rasterbatch.planning.versions import WindowDigests
from rasterbatch_workers.core.arrays import Flags, Ints

OPEN = np.iinfo(np.int64).max
"""The stop of an interval that has not ended."""


class WindowSet(NamedTuple):
    """A set of windows, by their numbers in the log, or of squares, by their numbers in a grid."""

    flags: Flags
    has_rest: bool = False
    """Whether every window past the end of `flags` is in the set."""

    @classmethod
    def of(cls, numbers: Ints) -> "WindowSet":
        flags = np.zeros(numbers.max(initial=-1) + 1, bool)
        flags[numbers[numbers >= 0]] = True
        return cls(flags)

    @property
    def is_empty(self) -> bool:
        return not self.has_rest and not self.flags.any()

    def contains(self, numbers: Ints) -> Flags:
        """Return which windows are in the set. A negative number stands for an unknown window."""
        is_listed = (numbers >= 0) & (numbers < len(self.flags))
        found = np.full(numbers.shape, self.has_rest)
        found[is_listed] = self.flags[numbers[is_listed]]
        return found

    def union(self, other: "WindowSet") -> "WindowSet":
        return self._combined(np.logical_or, other)

    def intersection(self, other: "WindowSet") -> "WindowSet":
        return self._combined(np.logical_and, other)

    def difference(self, other: "WindowSet") -> "WindowSet":
        return self._combined(np.greater, other)

    def _combined(self, operation: np.ufunc, other: "WindowSet") -> "WindowSet":
        numbers = np.arange(max(len(self.flags), len(other.flags)) + 1)
        flags = operation(self.contains(numbers), other.contains(numbers))
        return WindowSet(flags[:-1], bool(flags[-1]))

    def encode(self) -> bytes:
        padded = np.append(self.flags, np.full(8 - len(self.flags) % 8, self.has_rest))
        return zlib.compress(np.packbits(padded).tobytes(), 1)

    @classmethod
    def decode(cls, data: bytes) -> "WindowSet":
        flags = np.unpackbits(np.frombuffer(zlib.decompress(data), np.uint8)).astype(bool)
        return cls(flags, bool(flags[-1]))


NO_WINDOWS = WindowSet(np.zeros(0, bool))
EVERY_WINDOW = WindowSet(np.zeros(0, bool), has_rest=True)


class Intervals(NamedTuple):
    """Half-open ranges of the epochs in which runs had a window with its present outline."""

    window: Ints
    start: Ints
    stop: Ints

    def take(self, index: Flags | Ints) -> "Intervals":
        return Intervals(*(column[index] for column in self))

    def hold_any(self, epochs: Sequence[int]) -> Flags:
        ordered = np.sort(np.array(epochs, np.int64))
        return np.searchsorted(ordered, self.start) < np.searchsorted(ordered, self.stop)


def _no_flags() -> Flags:
    return np.zeros(0, bool)


@dataclass(frozen=True, kw_only=True)
class WindowLog:
    """Each array has one row for every window that the folder has seen. Its row is its number."""

    epoch: int = 0
    keys: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    """As in WindowDigests. The key is UNKNOWN once a window has been pruned."""
    fingerprints: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    objects: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    redrawn: Flags = field(default_factory=_no_flags)
    """Whether the window has had another outline, so that remembered scenes need the new one."""
    touched: Flags = field(default_factory=_no_flags)
    """Whether the window has been found on some raster."""
    outdated: Flags = field(default_factory=_no_flags)
    """Whether the window's rows in the commits before `outdated_before` are yet to be removed."""
    outdated_before: int = 0
    removal_epoch: int = 0
    """The latest epoch that lacks a window of the one before."""
    intervals: Intervals = field(default_factory=lambda: Intervals(*np.zeros((3, 0), np.int64)))

    def __len__(self) -> int:
        return len(self.keys)

    def numbers(self, keys: Hashes) -> Ints:
        """Return the number of the window with each key, or -1."""
        return hashing.positions(keys, self.keys)

    @functools.cached_property
    def present(self) -> Flags:
        """Which windows the latest run was given."""
        return self._flags(self._open.window)

    @functools.cached_property
    def reappeared(self) -> Flags:
        """Which windows may have rows from before their latest interval."""
        return self.redrawn | self._flags(self._closed.window)

    def updated(self, windows: WindowDigests, epoch: int, *, numbered: bool) -> "WindowLog":
        """Return the log after a run is given `windows`; the same log if they are the same.

        `numbered` says that the ids are row numbers. An id then names no field of its own, so the
        rows of every scene follow the present file.
        """
        keys, firsts = np.unique(windows.keys, return_index=True)
        numbers, fingerprints = self.numbers(keys), windows.fingerprints[firsts]
        is_new = numbers < 0
        numbers[is_new] = len(self) + np.arange(is_new.sum())
        has_shifted = numbered and self.epoch > 0 and not windows.objects.any()
        log = self._extended(keys[is_new], fingerprints[is_new], redrawn=has_shifted)
        given = log._flags(numbers)
        changed = log._flags(numbers[log.fingerprints[numbers] != fingerprints])
        if not changed.any() and (given == log.present).all():
            return self
        log.fingerprints[numbers], log.objects[numbers] = fingerprints, windows.objects[firsts]
        if (log.present & ~given).any():
            log = replace(log, removal_epoch=epoch)
        log = replace(log._without_rows(changed, epoch), redrawn=log.redrawn | changed)
        window, start, stop = log.intervals
        opened = np.flatnonzero(given & ~log.present)
        intervals = Intervals(
            np.append(window, opened),
            np.append(start, np.full(len(opened), epoch)),
            np.append(
                np.where((stop == OPEN) & ~given[window], epoch, stop), np.full(len(opened), OPEN)
            ),
        )
        log = replace(log, epoch=epoch, intervals=intervals)
        # A table that names its objects may be about other objects each day.
        return log.pruned(epoch, np.isin(log.objects, windows.objects)) if numbered else log

    def pruned(self, next_commit: int, among: Flags | bool = True) -> "WindowLog":
        """Return the log in which the rows of all absent windows are to be removed."""
        absent = ~self.present & (self.keys != UNKNOWN) & among
        return self._without_rows(absent, next_commit) if absent.any() else self

    def after_removal(self, touched: WindowSet) -> "WindowLog":
        """Return the log once the outdated rows are gone, with more windows found on rasters."""
        found = touched.contains(np.arange(len(self))) & self._flags(self.intervals.window)
        if not self.outdated.any() and not (found & ~self.touched).any():
            return self
        gone = self.outdated & ~self.present
        return replace(
            self,
            keys=np.where(gone, UNKNOWN, self.keys),
            fingerprints=np.where(gone, UNKNOWN, self.fingerprints),
            touched=self.touched | found,
            outdated=np.zeros(len(self), bool),
        )

    def missing_from(self, epochs: Sequence[int], redrawn_epochs: Sequence[int]) -> Ints:
        """Return the present windows that were in none of the epochs, sorted.

        In `redrawn_epochs`, only redrawn windows count.
        """
        newer = self._open.take(
            np.arange(
                np.searchsorted(self._open.start, max(epochs, default=0), "right"),
                len(self._open.start),
            )
        )
        if not len(newer.window):
            return newer.window
        held = [
            part.window[
                part.hold_any(epochs) | (part.hold_any(redrawn_epochs) & self.redrawn[part.window])
            ]
            for part in (newer, self._closed)
        ]
        return np.sort(newer.window[~self._flags(np.concatenate(held))[newer.window]])

    @functools.cached_property
    def _open(self) -> Intervals:
        """The intervals of the present windows, oldest first."""
        current = self.intervals.take(self.intervals.stop == OPEN)
        return current.take(np.argsort(current.start, kind="stable"))

    @functools.cached_property
    def _closed(self) -> Intervals:
        return self.intervals.take(self.intervals.stop != OPEN)

    def _flags(self, numbers: Ints) -> Flags:
        flags = np.zeros(len(self), bool)
        flags[numbers] = True
        return flags

    def _extended(self, keys: Hashes, fingerprints: Hashes, *, redrawn: bool) -> "WindowLog":
        unset = np.zeros(len(keys), bool)
        return replace(
            self,
            keys=np.append(self.keys, keys),
            fingerprints=np.append(self.fingerprints, fingerprints),
            objects=np.append(self.objects, np.zeros_like(keys)),
            redrawn=np.append(self.redrawn, unset | redrawn),
            touched=np.append(self.touched, unset),
            outdated=np.append(self.outdated, unset),
        )

    def _without_rows(self, chosen: Flags, before: int) -> "WindowLog":
        return replace(
            self,
            touched=self.touched & ~chosen,
            outdated=self.outdated | chosen,
            outdated_before=before,
            intervals=self.intervals.take(~chosen[self.intervals.window]),
        )
