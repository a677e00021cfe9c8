"""Mapping keys to numbers, to estimate where a later page of a listing begins."""

import bisect
import itertools
import re
import string
from collections.abc import Sequence

_CLASSES = (string.digits, string.ascii_uppercase, string.ascii_lowercase)
_SAMPLES_PER_PAGE = 50
_MAX_COLUMNS = 200
_DOT_FOLDER = re.compile(r"(?<![^/])[ .]+(?![^/])")  # MinIO refuses these in StartAfter.
# Pads short keys to the length of the longest.
_PADDING = " "


class KeySpace:
    """Treats a key as a mixed-radix number, with one digit per character position (column).

    A column's digits are the characters seen in that column. Regular names therefore map to evenly
    spread numbers, whatever their alphabet. The numbers only guide where to split a listing; a poor
    estimate never loses keys.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen: list[set[str]] = []
        self._alphabets: list[str] = []

    def learn(self, keys: Sequence[str]) -> None:
        """Extend each column's alphabet with the characters in a sample of one page of keys."""
        # Use an odd stride, so that we do not sample the same file in every folder.
        sample = [*keys[:: len(keys) // _SAMPLES_PER_PAGE | 1], *keys[:10], *keys[-1:]]
        names = (key[len(self._prefix) :][:_MAX_COLUMNS] for key in sample)
        columns = list(itertools.zip_longest(*names, fillvalue=_PADDING))
        self._seen += [set() for _ in columns[len(self._seen) :]]
        for seen, column in zip(self._seen, columns, strict=False):
            seen.update(filter(str.isprintable, set(column)))
        self._alphabets = _alphabets(self._seen)

    def number(self, key: str | None) -> int:
        """Return the key's number, preserving key order; None stands for the end of the listing."""
        name = "\U0010ffff" if key is None else key[len(self._prefix) :]
        number, filler = 0, None
        for alphabet, character in itertools.zip_longest(self._alphabets, name[:_MAX_COLUMNS]):
            if alphabet is None:
                break
            character = filler or character or "\0"
            digit = bisect.bisect_right(alphabet, character) - 1
            if digit < 0:
                digit, filler = 0, "\0"
            elif alphabet[digit] != character:
                filler = "\U0010ffff"
            number = number * len(alphabet) + digit
        return number

    def key(self, number: int) -> str:
        """Return the key for `number`, cut short before any path segment that MinIO refuses."""
        characters = []
        for alphabet in reversed(self._alphabets):
            number, digit = divmod(number, len(alphabet))
            characters.append(alphabet[digit])
        name = "".join(reversed(characters)).rstrip(_PADDING)
        return self._prefix + _DOT_FOLDER.split(name)[0]


def _alphabets(seen: list[set[str]]) -> list[str]:
    """Return each column's sorted alphabet, widened with characters likely in later keys."""
    first_varying = next((at for at, column in enumerate(seen) if len(column) > 1), len(seen))
    alphabets: list[str] = []
    right: set[str] = set()
    for at, column in reversed(list(enumerate(seen))):
        if at <= first_varying:
            # These leading columns have barely varied so far, but will as a counter grows. Assume
            # the alphabet of the column to the right (as in a hash), or else whole character
            # classes.
            like_right = column <= right and "".join(right).isalnum()
            classes = (members for members in _CLASSES if column.intersection(members))
            column = right if like_right else column.union(*classes)
        alphabets.append("".join(sorted(column)) or _PADDING)
        right = column
    return alphabets[::-1]
