"""Log events: a fixed name and fields."""

import logging
import sys
from collections.abc import MutableMapping
from typing import Any, Literal


def event(level: Literal["info", "warning", "error"], name: str, **fields: Any) -> None:
    """Log through structlog where the application has configured it, else through `logging`.

    `logging` gets a line of JSON, or of plain text in a notebook.
    """
    import structlog

    if structlog.is_configured():
        logger = structlog.get_logger("rasterbatch")
    else:
        # Unconfigured, structlog would print to standard output.
        render = as_text if in_notebook() else structlog.processors.JSONRenderer()
        logger = structlog.wrap_logger(logging.getLogger("rasterbatch"), [render])
    getattr(logger, level)(name, **fields)


def in_notebook() -> bool:
    """Return whether this process is the kernel of a notebook."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


def as_text(_logger: object, level: str, fields: MutableMapping[str, Any]) -> str:
    """Render an event as one line for people, as the last of structlog's processors."""
    name = fields.pop("event")
    if "message" in fields:
        text = ": ".join(map(str, fields.values()))
    else:
        details = ", ".join(f"{key} {value}" for key, value in fields.items())
        text = f"{name.replace('_', ' ')}: {details}"
    first_line = text.partition("\n")[0]
    return f"{level.capitalize()}: {printable(first_line)}"


def printable(text: str) -> str:
    """Escape control characters, so that an object's key cannot control the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )
