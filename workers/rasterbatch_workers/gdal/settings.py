"""The GDAL options that rasters are opened with. Importing this module does not load GDAL."""

import functools
import itertools
import string
from collections.abc import Callable, Mapping

from rasterbatch_workers.core.uris import (
    in_directory_bucket,
    is_azure,
    is_web,
    scheme,
    split_bucket,
)
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.clouds.access import CloudAccess
from rasterbatch_workers.storage.clouds.blobs import locate, signatures_in
from rasterbatch_workers.storage.s3.access import S3Access

COPY_FIRST_BYTES = 2**20
UNKNOWN_SIZE_HEADER_BYTES = 2**18
CHUNK_BYTES = 2**14
GCS_PREFIX = "/vsigs/"
BEARER_OPTION = "GDAL_HTTP_BEARER"
_PREFIXES = {
    "s3": "/vsis3/",
    "gs": GCS_PREFIX,
    "az": "/vsiaz/",
    "abfs": "/vsiaz/",
    "abfss": "/vsiaz/",
    "http": "/vsicurl/",
    "https": "/vsicurl/",
}

THREAD_OPTIONS = {
    # By default GDAL lists the folder to find sidecars, but discovery has already found them.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    # GDAL never revalidates what it caches, and it caches a 503 as "does not exist".
    "CPL_VSIL_CURL_NON_CACHED": ":".join(dict.fromkeys(_PREFIXES.values())),
    # Our retry policy repeats failed requests, and GDAL's retries would multiply the attempts.
    "GDAL_HTTP_MAX_RETRY": "0",
    "GDAL_HTTP_CONNECTTIMEOUT": str(retry.CONNECT_TIMEOUT_S),
    "GDAL_HTTP_TIMEOUT": "0",
    "GDAL_HTTP_LOW_SPEED_TIME": str(retry.STALL_TIMEOUT_S),
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    # GDAL sends one request at a time, so that the trace can count each and block the next.
    "GDAL_HTTP_MULTIRANGE": "SERIAL",
    "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
    "VSI_CACHE": "FALSE",
    # With another value, each of these options can turn a failed read into zeros.
    "GDAL_NUM_THREADS": "1",
    "GTIFF_IGNORE_READ_ERRORS": "NO",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GTIFF_DIRECT_IO": "NO",
    "GTIFF_VIRTUAL_MEM_IO": "NO",
    # These are GDAL's defaults. They are set because other values change grids or pixels.
    "GDAL_PAM_ENABLED": "YES",
    "GDAL_GEOREF_SOURCES": "PAM,INTERNAL,TABFILE,WORLDFILE",
    "GTIFF_POINT_GEO_IGNORE": "FALSE",
    "GTIFF_FORCE_RGBA": "NO",
    "CPL_VSIL_CURL_USE_HEAD": "YES",
}
"""Options set on each of our threads, where they override the environment and `rasterio.Env`."""

PROCESS_OPTIONS = {
    "CPL_VSIL_CURL_CHUNK_SIZE": str(CHUNK_BYTES),
    # The cache must hold every thread's current range, or ranges are evicted before they are used.
    "CPL_VSIL_CURL_CACHE_SIZE": str(2**27),
}
"""Options that GDAL reads once per process, so we set them only in processes that we start."""

SECRET_OPTIONS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
"""The options that take `S3Access.secrets`, in the same order."""

ANY_EXTENSION = ",".join([*string.ascii_lowercase, *string.digits, "_", "-", "=", "{noext}"])
"""Allows any extension. It replaces the user's extension filter, which a thread cannot unset."""


def vsi_path(uri: str) -> str | None:
    """Return the path of an object in GDAL's own drivers, or None where they cannot reach it."""
    name = scheme(uri)
    if name not in _PREFIXES:
        return None if name else uri
    if is_web(uri):
        return _PREFIXES[name] + uri.replace(" ", "%20")
    if in_directory_bucket(uri):
        # GDAL before 3.12 cannot create the session that such a bucket needs, and later releases
        # would choose the endpoint and renew the session by themselves.
        return None
    bucket, key = split_bucket(uri)
    if "/./" in f"/{key}" or "/../" in f"/{key}":
        return None  # libcurl would resolve the dots, and ask for another object.
    if is_azure(uri):
        _, bucket, key, _ = locate(uri)  # GDAL is told the account by `cloud_options`.
    return f"{_PREFIXES[name]}{bucket}/{key}"


def header_bytes(size: int | None) -> int:
    """Return how much the first request should fetch of an object of `size` bytes."""
    if size is None:
        return UNKNOWN_SIZE_HEADER_BYTES
    # A header holds about 20 bytes per block, and a compressed block is rarely under 80 kB.
    wanted = size + 1 if size <= COPY_FIRST_BYTES else min(max(size // 4096, 2**15), 2**20)
    return whole_chunks(wanted)


def whole_chunks(size_bytes: int) -> int:
    return -(-size_bytes // CHUNK_BYTES) * CHUNK_BYTES


def endpoint_options(access: S3Access) -> dict[str, str]:
    """Return the options that point GDAL at botocore's endpoint. They hold no secret."""
    protocol, _, host = access.endpoint.partition("://")
    # Importing rasterio sets GDAL_CURL_CA_BUNDLE, which GDAL prefers to CURL_CA_BUNDLE.
    trust = {"GDAL_CURL_CA_BUNDLE": access.ca_bundle} if access.ca_bundle else {}
    return trust | {
        # GDAL ignores AWS_ENDPOINT_URL, and takes a scheme here only from 3.11.
        "AWS_S3_ENDPOINT": host,
        "AWS_HTTPS": "YES" if protocol == "https" else "NO",
        "AWS_VIRTUAL_HOSTING": "TRUE" if access.virtual_hosting else "FALSE",
        "AWS_REGION": access.region,
        "AWS_DEFAULT_REGION": access.region,
        "AWS_REQUEST_PAYER": "requester" if access.requester_pays else "",
        "AWS_NO_SIGN_REQUEST": "NO" if access.keys else "YES",
    }


@functools.lru_cache(maxsize=8)
def s3_options(access: S3Access) -> Mapping[str, str]:
    """Return the options for an S3 endpoint together with those for its credentials."""
    secrets = itertools.zip_longest(SECRET_OPTIONS, access.secrets)
    return endpoint_options(access) | {name: secret or "" for name, secret in secrets}


def cloud_options(uri: str, access: CloudAccess) -> dict[str, str]:
    """Return the options with which GDAL reads `uri` as our own client does.

    The options hold secrets. GDAL sends the value of `BEARER_OPTION` to every host, unless the
    caller sets that option for `GCS_PREFIX` alone.
    """
    if scheme(uri) == "gs":
        return _google_options(access)
    # Each empty value hides a variable of the environment, which GDAL would prefer.
    return {
        "AZURE_STORAGE_CONNECTION_STRING": "",
        "AZURE_STORAGE_ACCESS_KEY": "",
        # GDAL needs a name here, but takes the account from the endpoint.
        "AZURE_STORAGE_ACCOUNT": locate(uri).account or "configured",
        "CPL_AZURE_ENDPOINT": access.endpoint,
        "AZURE_STORAGE_ACCESS_TOKEN": access.token,
        "AZURE_STORAGE_SAS_TOKEN": access.sas,
        "AZURE_NO_SIGN_REQUEST": "NO" if access.token or access.sas else "YES",
    }


def secrets_in(option: Callable[[str], str | None]) -> list[str | None]:
    """Return the keys and tokens that GDAL has been given, where `option` looks up a value."""
    tokens = map(option, (*SECRET_OPTIONS, BEARER_OPTION, "AZURE_STORAGE_ACCESS_TOKEN"))
    return [*tokens, *signatures_in(option("AZURE_STORAGE_SAS_TOKEN") or "")]


def _google_options(access: CloudAccess) -> dict[str, str]:
    # GDAL's driver has no option for an access token. It is told not to sign, and libcurl is given
    # the token.
    options = {
        "CPL_GS_ENDPOINT": f"{access.endpoint}/",
        "GS_NO_SIGN_REQUEST": "NO" if access.gdal_signs else "YES",
    }
    if access.token:
        options |= {"GDAL_HTTP_AUTH": "BEARER", BEARER_OPTION: access.token}
    if access.billing_project:
        options["GDAL_HTTP_HEADERS"] = f"x-goog-user-project: {access.billing_project}\r\n"
    return options
