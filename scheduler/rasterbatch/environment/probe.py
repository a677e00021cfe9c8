"""A program that opens a raster with plain rasterio and counts the requests.

It runs in a fresh process, since GDAL caches listings, headers and some options until it exits. It
reads a `Question` as JSON from standard input, and writes an `Answer` to standard output.
"""

import json
import logging
import sys
from typing import TypedDict

import rasterio
from rasterio.session import DummySession

from rasterbatch_workers.core.meter import KINDS, Limit, Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.gdal.trace import Trace
from rasterbatch_workers.readers.gdal_raster import GDAL_ERRORS

# Up to 3.10, GDAL lists every page of a folder, however many there are.
_MAX_REQUESTS = 100


class Question(TypedDict):
    """The probe's input: options to look up, and a GDAL path to open with `access` options."""

    names: list[str]
    """The options whose values are wanted."""
    path: str | None
    access: dict[str, str]


class Open(TypedDict):
    """The requests and cost of one plain open."""

    requests: dict[str, int]
    cost_usd: float
    cut_short: bool
    """Whether the open was stopped at the request limit."""
    error: str | None


class Answer(TypedDict):
    """The probe's output."""

    versions: dict[str, str]
    options: dict[str, str]
    open: Open | None


class _RequestLogHandler(logging.Handler):
    """Passes only outgoing requests to a Trace, which would stop GDAL if it saw an error reply."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def emit(self, record: logging.LogRecord) -> None:
        text = record.args[-1] if isinstance(record.args, tuple) and record.args else record.msg
        message = text.decode() if isinstance(text, bytes) else str(text)
        if message.startswith("CURL_INFO_HEADER_OUT"):
            self._trace.on_message(message)


def _open(path: str, access: dict[str, str]) -> Open:
    meter, error = Meter(Limit(requests=_MAX_REQUESTS)), None
    trace = Trace(path, meter, cancelled=lambda: False)
    logger = logging.getLogger("rasterio")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_RequestLogHandler(trace))
    with rasterio.Env(session=DummySession()), trace:
        # As an ordinary option, the token would also go to any other host that a VRT names.
        if token := access.pop(settings.BEARER_OPTION, None):
            capi.set_path_option(settings.GCS_PREFIX, settings.BEARER_OPTION, token)
        capi.set_options(access)
        try:
            rasterio.open(path).close()
        except GDAL_ERRORS as failure:
            error = redact(str(failure)).partition("\n")[0]
    # This is the test by which the trace stops GDAL.
    cut_short = not meter.affords("get", 2)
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
