"""The one S3 configuration that every client uses.

The scheduler resolves the configuration by botocore's rules, and hands the result to the workers.
"""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import normalise
from rasterbatch_workers.storage.s3 import addressing

_RECHECK_S = 1.0
_ORDINARY_BUCKET = "any-bucket"
_ENCRYPTIONS = ("AES256", "aws:kms", "aws:kms:dsse")


@dataclass(frozen=True, slots=True, kw_only=True)
class S3Options:
    """The user's S3 options. botocore's rules supply any that are missing."""

    profile: str | None = None
    endpoint_url: str | None = None
    region: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    server_side_encryption: str | None = None
    """The encryption of writes: AES256, aws:kms, aws:kms:dsse, or the ARN of a KMS key."""

    def __post_init__(self) -> None:
        encryption = self.server_side_encryption
        if encryption and encryption not in _ENCRYPTIONS and not encryption.startswith("arn:"):
            raise InputError(
                f"--server-side-encryption must be {', '.join(_ENCRYPTIONS)} "
                "or the ARN of a KMS key"
            )


@dataclass(frozen=True, slots=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class S3Access:
    """Where one bucket is and how to sign for it, at one moment."""

    endpoint: str
    """The URL of the service, without the bucket's name."""
    virtual_hosting: bool
    """Whether the bucket's name goes in front of the endpoint's host, or else into the path."""
    region: str
    requester_pays: bool
    server_side_encryption: str | None
    keys: Keys | None
    ca_bundle: str | None

    @property
    def secrets(self) -> tuple[str | None, ...]:
        """The texts that no message may show."""
        return (self.keys.access_key, self.keys.secret_key, self.keys.token) if self.keys else ()


@dataclass(frozen=True, slots=True)
class SharedAccess:
    """The access to each bucket that the scheduler has handed to the workers."""

    buckets: Mapping[str, S3Access] = field(default_factory=dict)


AccessSource = Callable[[str | None], Awaitable[S3Access]]
"""Returns the current access to the named bucket, or with None to any in the default region."""


class AccessResolver:
    """An AccessSource that asks aiobotocore, so that profiles, roles and SSO work as in the CLI.

    The resolver sends no request to S3. It assumes that a bucket is in the default region until
    `move` says otherwise.
    """

    def __init__(self, options: S3Options) -> None:
        self.options = options
        self._lock = asyncio.Lock()
        self._session: Any = None
        self._credentials: Any = None
        self._keys: Keys | None = None
        self._keys_expired = False
        self._keys_checked_at = 0.0
        self._buckets: dict[str, S3Access] = {}
        self.moved: dict[str, str] = {}
        """The region of each bucket that turned out not to be in the default region."""

    async def __call__(self, bucket: str | None) -> S3Access:
        from botocore.exceptions import BotoCoreError, ClientError

        bucket = _ORDINARY_BUCKET if bucket is None else bucket
        async with self._lock:
            try:
                await self._refresh_keys()
            except (BotoCoreError, ClientError, ValueError) as error:
                # A failed renewal leaves the old keys; the store will say if they have expired.
                if self._keys is None:
                    raise InputError(f"cannot set up access to S3: {error}") from error
            try:
                access = self._buckets.get(bucket) or await self._resolve(bucket)
            except (BotoCoreError, ValueError) as error:
                raise InputError(redact(f"cannot set up access to S3: {error}")) from error
            if access.keys != self._keys:
                access = replace(access, keys=self._keys)
            self._buckets[bucket] = access
            return access

    async def move(self, bucket: str, region: str) -> None:
        """Address and sign for `bucket` in `region` from now on."""
        async with self._lock:
            self.moved[bucket] = region
            self._buckets.pop(bucket, None)

    def expire(self, keys: Keys | None) -> None:
        """Look for new credentials at the next call, if `keys` are still the current ones."""
        self._keys_expired |= keys is not None and keys == self._keys

    async def _refresh_keys(self) -> None:
        if self._session is None or self._keys_expired:
            self._keys_expired = False
            await self._find_credentials()
        elif self._keys and time.monotonic() - self._keys_checked_at < _RECHECK_S:
            return
        self._keys_checked_at = time.monotonic()
        if self._credentials is not None:
            # botocore renews the credentials here when they are close to their expiry.
            frozen = await self._credentials.get_frozen_credentials()
            self._keys = Keys(frozen.access_key, frozen.secret_key, frozen.token)

    async def _find_credentials(self) -> None:
        # A session keeps the credentials that it has found, so a new search needs a new session.
        session = addressing.new_session(profile=self.options.profile)
        if not self.options.anonymous:
            self._credentials = await session.get_credentials() or self._credentials
            if self._credentials is None:
                raise InputError(
                    "no AWS credentials were found; set them up, name a profile, "
                    "or use --anonymous for a public bucket"
                )
        self._session = session

    async def _resolve(self, bucket: str) -> S3Access:
        options, session = self.options, self._session
        region = (
            self.moved.get(bucket)
            or options.region
            # The AWS CLI reads this variable, but botocore reads only AWS_DEFAULT_REGION.
            or os.environ.get("AWS_REGION")
            or session.get_config_variable("region")
            or "us-east-1"
        )
        endpoint_url = options.endpoint_url or _configured_endpoint(session)
        if endpoint_url:
            _check_endpoint(endpoint_url, signed=not options.anonymous)
        address = await addressing.resolve(session, bucket, region, endpoint_url)
        return S3Access(
            endpoint=address.endpoint,
            virtual_hosting=address.virtual_hosting,
            region=address.region,
            requester_pays=options.requester_pays,
            server_side_encryption=options.server_side_encryption,
            keys=self._keys,
            ca_bundle=_ca_bundle(session) if address.endpoint.startswith("https:") else None,
        )


def _configured_endpoint(session: Any) -> str | None:
    """Return the endpoint that the environment or the profile names, so that it can be checked."""
    from botocore.configprovider import ConfiguredEndpointProvider

    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    provider = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
    return str(provider.provide() or "") or None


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
