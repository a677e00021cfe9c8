"""Keys as numbers, to guess where in a listing a later page begins."""

import bisect
import itertools
import re
import string
from collections.abc import Sequence

_CLASSES = (string.digits, string.ascii_uppercase, string.ascii_lowercase)
_SAMPLES_PER_PAGE = 50
_MAX_COLUMNS = 200
_DOT_FOLDER = re.compile(r"(?<![^/])[ .]+(?![^/])")  # MinIO refuses these in StartAfter.
_ENDED = " "  # Stands for the characters that a short key lacks.


class KeySpace:
    """Reads a key as a number whose digits are the characters seen in each column.

    The numbers are evenly spread for regular names, whatever their alphabet. They are only ever
    guesses: a listing is complete wherever it is split.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen: list[set[str]] = []
        self._alphabets: list[str] = []

    def learn(self, keys: Sequence[str]) -> None:
        """Take note of the characters in one page of keys."""
        # An odd step does not fall in with folders of ten files.
        sample = [*keys[:: len(keys) // _SAMPLES_PER_PAGE | 1], *keys[:10], *keys[-1:]]
        names = (key[len(self._prefix) :][:_MAX_COLUMNS] for key in sample)
        columns = list(itertools.zip_longest(*names, fillvalue=_ENDED))
        self._seen += [set() for _ in columns[len(self._seen) :]]
        for seen, column in zip(self._seen, columns, strict=False):
            seen.update(filter(str.isprintable, set(column)))
        self._alphabets = _alphabets(self._seen)

    def number(self, key: str | None) -> int:
        """Return a number that never falls as keys rise; None lies after every key."""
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
        """Return the key that `number` stands for, or its start."""
        characters = []
        for alphabet in reversed(self._alphabets):
            number, digit = divmod(number, len(alphabet))
            characters.append(alphabet[digit])
        name = "".join(reversed(characters)).rstrip(_ENDED)
        return self._prefix + _DOT_FOLDER.split(name)[0]


def _alphabets(seen: list[set[str]]) -> list[str]:
    """Return each column's characters, with those that later keys are likely to bring."""
    first_varying = next((at for at, column in enumerate(seen) if len(column) > 1), len(seen))
    alphabets: list[str] = []
    right: set[str] = set()
    for at, column in reversed(list(enumerate(seen))):
        if at <= first_varying:
            # A count carries into these columns. Hashes have one alphabet in all of them.
            like_right = column <= right and "".join(right).isalnum()
            classes = (members for members in _CLASSES if column.intersection(members))
            column = right if like_right else column.union(*classes)
        alphabets.append("".join(sorted(column)) or _ENDED)
        right = column
    return alphabets[::-1]
