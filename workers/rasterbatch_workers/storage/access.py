"""The one S3 configuration that every client uses."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from rasterbatch_workers.errors import InputError
from rasterbatch_workers.storage.redaction import redact
from rasterbatch_workers.storage.uris import normalise

_RECHECK_S = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class S3Options:
    """What the user said; botocore's rules fill in the rest."""

    profile: str | None = None
    endpoint_url: str | None = None
    region: str | None = None
    anonymous: bool = False
    requester_pays: bool = False


@dataclass(frozen=True, slots=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class S3Access:
    """Where S3 is and how to sign for it, at one moment."""

    endpoint: str
    region: str
    virtual_hosting: bool
    requester_pays: bool
    keys: Keys | None
    ca_bundle: str | None

    def in_region(self, region: str) -> "S3Access":
        """Return the access to a bucket that turned out to be in `region`."""
        host, found, domain = self.endpoint.partition(".amazonaws.")
        if found:
            host = f"{host.removesuffix('.' + self.region)}.{region}"
        return replace(self, endpoint=host + found + domain, region=region)

    def hosts_virtually(self, bucket: str) -> bool:
        # A dot or a capital in the host name would not match the TLS certificate.
        return self.virtual_hosting and "." not in bucket and bucket == bucket.lower()


AccessSource = Callable[[Keys | None], Awaitable[S3Access]]
"""Returns the current access; its argument is a set of keys that the store called expired."""


class AccessResolver:
    """An AccessSource that asks aiobotocore, so that profiles, roles and SSO work as in the CLI."""

    def __init__(self, options: S3Options) -> None:
        self._options = options
        self._lock = asyncio.Lock()
        self._credentials: Any = None
        self._access: S3Access | None = None
        self._checked_at = 0.0

    async def __call__(self, expired: Keys | None) -> S3Access:
        from botocore.exceptions import BotoCoreError, ClientError

        async with self._lock:
            try:
                if self._access is None or (expired and expired == self._access.keys):
                    self._access = await self._resolve()
                elif time.monotonic() - self._checked_at > _RECHECK_S:
                    self._access = replace(self._access, keys=await self._current_keys())
            except (BotoCoreError, ClientError, ValueError) as error:
                if self._access is None:
                    raise InputError(f"cannot set up access to S3: {error}") from error
                # A failed renewal leaves the old keys; the store will say if they have expired.
            return self._access

    async def _current_keys(self) -> Keys | None:
        self._checked_at = time.monotonic()
        if self._credentials is None:
            return None
        frozen = await self._credentials.get_frozen_credentials()  # Renews them near expiry.
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    async def _resolve(self) -> S3Access:
        from aiobotocore.session import AioSession
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.exceptions import NoCredentialsError

        options = self._options
        session = AioSession(profile=options.profile)
        if not options.anonymous:
            credentials = await session.get_credentials()
            if credentials is None and self._access is None:
                raise InputError(
                    "no AWS credentials were found; set them up, name a profile, "
                    "or use --anonymous for a public bucket"
                )
            if credentials is None:
                raise NoCredentialsError
            self._credentials = credentials
        region = options.region or session.get_config_variable("region") or "us-east-1"
        endpoint = options.endpoint_url
        # Asking the providers saves the 0.1 s that building a client spends on its service model.
        if not endpoint and not session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoint = ConfiguredEndpointProvider(
                session.full_config, session.get_scoped_config(), "s3"
            ).provide()
        if endpoint:
            _check_endpoint(endpoint, signed=not options.anonymous)
        style = (session.get_config_variable("s3") or {}).get("addressing_style", "auto")
        virtual_hosting = style == "virtual" or (style == "auto" and not endpoint)
        endpoint = endpoint or await _aws_endpoint(session, region)
        return S3Access(
            endpoint=endpoint.rstrip("/"),
            region=region,
            virtual_hosting=virtual_hosting,
            requester_pays=options.requester_pays,
            keys=await self._current_keys(),
            ca_bundle=_ca_bundle(session) if endpoint.startswith("https:") else None,
        )


def _check_endpoint(endpoint: str, *, signed: bool) -> None:
    parts = urlsplit(endpoint)
    # Reading `port` raises ValueError for one that is no number or out of range.
    if not endpoint.startswith(("http://", "https://")) or not parts.hostname or parts.port == 0:
        raise ValueError(
            f"the endpoint {redact(endpoint)!r} must be http:// or https:// and a host"
        )
    if signed and parts.username:
        raise ValueError("a signed request can carry no login; remove it from the endpoint")


def _ca_bundle(session: Any) -> str | None:
    named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    if not named:
        return None
    path = normalise(named)
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise ValueError(f"{path} is no bundle of PEM certificates: {error}") from error
    return path


async def _aws_endpoint(session: Any, region: str) -> str:
    from aiobotocore.config import AioConfig
    from botocore import UNSIGNED

    config = AioConfig(signature_version=UNSIGNED)
    async with session.create_client("s3", region_name=region, config=config) as client:
        return str(client.meta.endpoint_url)
