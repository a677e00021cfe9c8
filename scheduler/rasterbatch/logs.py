"""Log events: a fixed name and fields."""

import logging
from typing import Any, Literal


def event(level: Literal["info", "warning", "error"], name: str, **fields: Any) -> None:
    """Log through structlog where the application has configured it, else through `logging`."""
    import structlog

    if structlog.is_configured():
        logger = structlog.get_logger("rasterbatch")
    else:
        # Unconfigured, structlog would print to standard output.
        processors = [structlog.processors.JSONRenderer()]
        logger = structlog.wrap_logger(logging.getLogger("rasterbatch"), processors)
    getattr(logger, level)(name, **fields)
