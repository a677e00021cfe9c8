"""The problems, warnings and notes that `doctor` reports."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Literal, TypedDict

from rasterbatch.environment.inspection import Structure
from rasterbatch.environment.settings import (
    EXTENSIONS,
    LEFT_OUT,
    READDIR,
    RECOMMENDED,
    endpoint_settings,
    has_own_endpoint,
)
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.gdal.settings import COPY_FIRST_BYTES
from rasterbatch_workers.storage.s3.access import S3Access

TUNING = (*(setting["name"] for setting in RECOMMENDED), *LEFT_OUT)
WATCHED = (*TUNING, "GDAL_HTTP_TIMEOUT", "GDAL_NUM_THREADS", "GTIFF_IGNORE_READ_ERRORS")
WATCHED += ("AWS_S3_ENDPOINT", "AWS_HTTPS", "AWS_VIRTUAL_HOSTING")
"""The options that are looked at and shown. None is a credential."""
_TRUE = ("YES", "TRUE", "ON", "1")
Level = Literal["problem", "warning", "note"]


class Finding(TypedDict):
    level: Level
    message: str


def _finding(level: Level, message: str) -> Finding:
    return Finding(level=level, message=redact(message))


problem = partial(_finding, "problem")
warning = partial(_finding, "warning")
note = partial(_finding, "note")


def would_list(options: Mapping[str, str]) -> bool:
    """Return whether opening a raster with these GDAL options would list its folder."""
    return options.get(READDIR, "").upper() != "EMPTY_DIR"


def of_listing(options: Mapping[str, str]) -> Finding:
    """Return the problem that explains why plain opens send LIST requests."""
    if not would_list(options):
        cause = "GDAL looked for other files, as it does after a failed open"
    elif options.get(READDIR, "").upper() in _TRUE:
        cause = f"{READDIR}={options[READDIR]} guesses at sidecars, and each miss can cost a LIST"
    else:
        cause = f"{READDIR} is not EMPTY_DIR"
    remedy = "`rasterbatch env` prints the settings" if would_list(options) else "check the URI"
    return problem(f"plain opens send LIST requests: {cause}; {remedy}")


def of_options(options: Mapping[str, str]) -> Iterator[Finding]:
    """Yield findings about GDAL options that are unsafe or ineffective."""
    value = options.get
    if EXTENSIONS in options:
        yield warning(f"{EXTENSIONS} is set. {LEFT_OUT[EXTENSIONS]}")
    if "0" in (value("GDAL_HTTP_MAX_RETRY", "0"), value("GDAL_HTTP_RETRY_DELAY")):
        yield warning(
            "GDAL retries nothing, so one 503 fails an open; "
            "set GDAL_HTTP_MAX_RETRY, and a GDAL_HTTP_RETRY_DELAY above 0"
        )
    if value("GDAL_HTTP_LOW_SPEED_TIME", "0") == value("GDAL_HTTP_TIMEOUT", "0") == "0":
        yield warning("a stalled transfer hangs for ever; set GDAL_HTTP_LOW_SPEED_TIME")
    if value("GDAL_NUM_THREADS", "1") not in ("0", "1"):
        yield warning("with GDAL_NUM_THREADS above 1, a failed remote read can come back as zeros")
    if value("GTIFF_IGNORE_READ_ERRORS", "").upper() in _TRUE:
        yield warning("GTIFF_IGNORE_READ_ERRORS turns failed reads into pixels")
    for name in sorted(options.keys() & LEFT_OUT.keys() - {EXTENSIONS}):
        yield note(f"{name} does less than is said: {LEFT_OUT[name]}")


def of_endpoint(options: Mapping[str, str], access: S3Access) -> Iterator[Finding]:
    """Yield a warning if plain GDAL would not go where botocore goes."""
    stated, endpoint = options.get("AWS_S3_ENDPOINT"), redact(access.endpoint)
    protocol = "https" if options.get("AWS_HTTPS", "YES").upper() in _TRUE else "http"
    target = stated and redact(stated if "://" in stated else f"{protocol}://{stated}").rstrip("/")
    if target == endpoint or not (target or has_own_endpoint(access)):
        return
    fix = " ".join(f"{name}={value}" for name, value in endpoint_settings(access).items())
    message = (
        f"botocore and rasterbatch go to {endpoint}, but plain GDAL ignores AWS_ENDPOINT_URL "
        f"and goes to {target or 'AWS itself'}; to send it there too, set {fix}"
    )
    yield warning(message)


def of_structure(structure: Structure) -> Iterator[Finding]:
    """Yield findings about a raster's sidecars and about layouts that are costly to read."""
    if beside := structure["sidecars"]:
        message = f"with EMPTY_DIR, plain opens ignore {', '.join(beside)}"
        yield warning(f"{message}, which can change their answers")
    if structure["size_bytes"] <= COPY_FIRST_BYTES:
        return
    if not structure["tiled"]:
        yield note("it is striped, so a window costs its rows in full")
    if structure["driver"] == "GTiff" and structure["header_bytes"] is None:
        yield note("its header is not at the front, which costs a GET")
