"""GDAL settings for a whole platform, with what each does and what it gives up."""

import re
from dataclasses import replace
from typing import TypedDict

from rasterbatch.blocking import block_on
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.gdal.settings import endpoint_options
from rasterbatch_workers.storage.s3.access import AccessResolver, S3Access, S3Options

READDIR = "GDAL_DISABLE_READDIR_ON_OPEN"
EXTENSIONS = "CPL_VSIL_CURL_ALLOWED_EXTENSIONS"
_AWS_ITSELF = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com(\.cn)?")


class Setting(TypedDict):
    """One recommended GDAL option, with its benefit and its drawback."""

    name: str
    value: str
    does: str
    gives_up: str


class PlatformSettings(TypedDict):
    settings: list[Setting]
    left_out: dict[str, str]
    """Settings that are often recommended elsewhere, each with our reason for omitting it."""


RECOMMENDED = (
    Setting(
        name=READDIR,
        value="EMPTY_DIR",
        does="An open no longer lists the raster's folder; one that fails still sends a LIST.",
        gives_up="Sidecars (.aux.xml, .msk, .ovr, world files), without warning and for local "
        "files too. They can change nodata, CRS, transform and mask.",
    ),
    Setting(
        name="GDAL_INGESTED_BYTES_AT_OPEN",
        value="65536",
        does="The first GET takes 64 KiB instead of 16, so that more headers need no second one.",
        gives_up="Up to 48 KiB more per open.",
    ),
    Setting(
        name="GDAL_HTTP_MAX_RETRY",
        value="4",
        does="Retries 429, 500, 502 to 504 and timeouts; by default GDAL retries nothing.",
        gives_up="A lasting failure takes longer to show, and a caller's own retries multiply.",
    ),
    Setting(
        name="GDAL_HTTP_RETRY_DELAY",
        value="1",
        does="The first retry waits 1 s instead of 30; each next one about twice as long.",
        gives_up="The store gets less time to recover.",
    ),
    Setting(
        name="GDAL_HTTP_CONNECTTIMEOUT",
        value="10",
        does="Bounds the wait for a connection.",
        gives_up="Endpoints that take over 10 s to accept one.",
    ),
    Setting(
        name="GDAL_HTTP_LOW_SPEED_TIME",
        value="30",
        does="Ends a transfer that has stalled for 30 s; by default it hangs for ever.",
        gives_up="Servers that take over 30 s to answer.",
    ),
    Setting(
        name="GDAL_HTTP_LOW_SPEED_LIMIT",
        value="1",
        does="Counts less than 1 byte a second as stalled.",
        gives_up="Nothing more.",
    ),
)
LEFT_OUT = {
    EXTENSIONS: "It saves nothing beside EMPTY_DIR, and makes any raster with another extension "
    "look missing.",
    "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES is the default, and it never bridges a gap.",
    "VSI_CACHE": "It caches for one open file and ends with it, so it keeps no header for the "
    "next open.",
}
_ROUTING = {
    "AWS_S3_ENDPOINT": (
        "Sends GDAL to your endpoint; it ignores AWS_ENDPOINT_URL and would go to AWS.",
        "Every /vsis3/ path goes there, buckets on AWS included.",
    ),
    "AWS_HTTPS": ("Says whether that endpoint speaks TLS.", "With NO, encryption."),
    "AWS_VIRTUAL_HOSTING": ("Says whether the bucket is part of the host name.", "Nothing."),
    "GDAL_CURL_CA_BUNDLE": ("Trusts that endpoint's certificate.", "Authorities not in the file."),
    "AWS_REQUEST_PAYER": ("Opens requester-pays buckets.", "You pay for those requests."),
    "AWS_NO_SIGN_REQUEST": ("Opens public buckets without credentials.", "Private buckets."),
}


def platform_settings(*, s3: S3Options | None = None) -> PlatformSettings:
    """Return the settings for plain GDAL and rasterio, with any endpoint but never a credential."""
    s3 = s3 or S3Options()
    access = block_on(AccessResolver(replace(s3, anonymous=True))(None))
    values = endpoint_settings(access) if has_own_endpoint(access) else {}
    values |= {"GDAL_CURL_CA_BUNDLE": access.ca_bundle} if values and access.ca_bundle else {}
    values |= {"AWS_REQUEST_PAYER": "requester"} if s3.requester_pays else {}
    values |= {"AWS_NO_SIGN_REQUEST": "YES"} if s3.anonymous else {}
    routing = [
        Setting(name=name, value=value, does=_ROUTING[name][0], gives_up=_ROUTING[name][1])
        for name, value in values.items()
    ]
    recommended = [setting.copy() for setting in RECOMMENDED]
    return PlatformSettings(settings=recommended + routing, left_out=dict(LEFT_OUT))


def has_own_endpoint(access: S3Access) -> bool:
    """Return whether the endpoint is something other than AWS's standard S3 endpoint."""
    return not _AWS_ITSELF.fullmatch(access.endpoint)


def endpoint_settings(access: S3Access) -> dict[str, str]:
    """Return the settings that send plain GDAL to the endpoint of `access`."""
    options = endpoint_options(replace(access, endpoint=redact(access.endpoint)))
    return {name: options[name] for name in ("AWS_S3_ENDPOINT", "AWS_HTTPS", "AWS_VIRTUAL_HOSTING")}
