"""A program that does what plain rasterio code does, and says what that took.

It runs in a fresh process, since GDAL caches listings, headers and some options for good.
A `Question` arrives as JSON on standard input, and the `Answer` leaves on standard output.
"""

import json
import logging
import sys
from typing import TypedDict

import rasterio
from rasterio.session import DummySession

from rasterbatch_workers.core.meter import KINDS, Limit, Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.gdal import capi
from rasterbatch_workers.gdal.trace import Trace
from rasterbatch_workers.readers.gdal_raster import GDAL_ERRORS

# Up to 3.10, GDAL lists every page of a folder, however many there are.
_MOST_REQUESTS = 100


class Question(TypedDict):
    names: list[str]
    """The options whose values are wanted."""
    path: str | None
    access: dict[str, str]


class Open(TypedDict):
    requests: dict[str, int]
    cost_usd: float
    cut_short: bool
    """Whether it was stopped before it had sent all that it wanted to."""
    error: str | None


class Answer(TypedDict):
    versions: dict[str, str]
    options: dict[str, str]
    open: Open | None


class _Requests(logging.Handler):
    """Shows a trace the requests alone: it would stop GDAL at the first refusal that it saw."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def emit(self, record: logging.LogRecord) -> None:
        text = record.args[-1] if isinstance(record.args, tuple) and record.args else record.msg
        message = text.decode() if isinstance(text, bytes) else str(text)
        if message.startswith("CURL_INFO_HEADER_OUT"):
            self._trace.on_message(message)


def _open(path: str, access: dict[str, str]) -> Open:
    meter, error = Meter(Limit(requests=_MOST_REQUESTS)), None
    trace = Trace(path, meter, cancelled=lambda: False)
    logger = logging.getLogger("rasterio")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Requests(trace))
    with rasterio.Env(session=DummySession()), trace:
        capi.set_options(access)
        try:
            rasterio.open(path).close()
        except GDAL_ERRORS as failure:
            error = redact(str(failure)).partition("\n")[0]
    cut_short = not meter.affords("get", 2)  # As the trace judges it.
    return Open(
        requests={kind: meter.usage.requests[kind] for kind in KINDS},
        cost_usd=meter.usage.cost_usd(meter.prices),
        cut_short=cut_short,
        error=None if cut_short else error,
    )


def answer(question: Question) -> Answer:
    with rasterio.Env(session=DummySession()):  # Starting GDAL loads its configuration file.
        values = {name: capi.option(name) for name in question["names"]}
    return Answer(
        versions={"rasterio": rasterio.__version__, "gdal": rasterio.__gdal_version__},
        options={name: value for name, value in values.items() if value is not None},
        open=_open(question["path"], question["access"]) if question["path"] else None,
    )


if __name__ == "__main__":
    json.dump(answer(json.load(sys.stdin)), sys.stdout)
