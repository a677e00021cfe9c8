"""Keeping messages short and free of secrets, whatever value they quote."""

import re

from rasterbatch_workers.core.redaction import redact

_LONG_WORD = re.compile(r"(\S{200})\S{20,}(\S{100})")
_MAX_CHARACTERS = 900


def excerpt(message: str) -> str:
    """Return a redacted message without the middle of any very long word, or of a long text.

    The start of a message names the input and the end gives the remedy, so both ends are kept.
    """
    text = _LONG_WORD.sub(r"\1...\2", redact(message))
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[: _MAX_CHARACTERS // 2]} ... {text[-_MAX_CHARACTERS // 2 :]}"
