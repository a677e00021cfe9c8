"""The tokens for Google Cloud Storage and Azure, which are shared by all reads and renewed."""

import asyncio
import math
import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rasterbatch_workers.core.errors import BatchError, InputError, ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage.clouds.errors import Forbidden
from rasterbatch_workers.storage.retry import NoLogin

# gcsfs and azure-identity hand out their old token until five minutes before it expires.
_RENEWAL_MARGIN_S = 240
_MIN_RENEWAL_INTERVAL_S = 1.0
_CLOCK_SKEW_S = 60
# Many reads wait for one token. They share a failure for this long, so that each does not repeat
# the request that has just failed.
_FAILURE_SHARED_S = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class CloudOptions:
    """The job's options for Google Cloud Storage and Azure."""

    anonymous: bool = False
    requester_pays: bool = False
    planetary_accounts: frozenset[str] = frozenset()
    """The Azure accounts that the job's STAC Items show to be Planetary Computer's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CloudAccess:
    """Where a store is and how requests to it are authorised, for our client and for GDAL."""

    endpoint: str
    token: str = field(default="", repr=False)
    """An OAuth access token."""
    sas: str = field(default="", repr=False)
    """An Azure shared access signature, as a query string."""
    billing_project: str = ""
    """The Google Cloud project that pays for the requests."""
    gdal_signs: bool = False
    """Whether the only credentials are of a kind that GDAL alone can use."""
    expires_at: float = math.inf
    """In seconds since the epoch."""


class _Held(NamedTuple):
    access: CloudAccess
    renew_at: float


class Authorizer(ABC):
    """Keeps one access for each scope, such as an account, and replaces it before it expires."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._failures: dict[str, tuple[BatchError, float]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @abstractmethod
    def _scope(self, uri: str) -> str:
        """Return a name that is the same for all URIs that one access serves."""

    @abstractmethod
    async def _fetch(self, uri: str, meter: Meter) -> CloudAccess:
        """Return a new access in one attempt, or raise ObjectError or InputError."""

    def _may_have_expired(self, access: CloudAccess) -> bool:
        """Return whether a new token could cure the store's refusal of `access`."""
        return time.time() > access.expires_at - _CLOCK_SKEW_S

    async def close(self) -> None:  # noqa: B027 (most subclasses hold nothing to close)
        """Release any connections."""

    async def access(self, uri: str, meter: Meter) -> CloudAccess:
        """Return the access to `uri`, with at most one attempt to fetch a token."""
        scope = self._scope(uri)
        if self._is_due(scope):
            async with self._locks[scope]:
                if self._is_due(scope):
                    await self._renew(scope, uri, meter)
        return self._held[scope].access

    def latest(self, uri: str) -> CloudAccess:
        """Return what `access` last found for `uri`. Any thread may call this method."""
        return self._held[self._scope(uri)].access

    def explain(self, error: ObjectError, used: CloudAccess) -> ObjectError:
        """Return `error`, or the error of an expired token, which the next attempt replaces."""
        if not isinstance(error, NoLogin | Forbidden) or not self._may_have_expired(used):
            return error
        scope = self._scope(error.uri)
        if (held := self._held.get(scope)) and held.access is used:
            self._held[scope] = _Held(used, renew_at=0)
        return ObjectError(error.uri, Reason.EXPIRED_CREDENTIALS, error.detail)

    def _is_due(self, scope: str) -> bool:
        return scope not in self._held or time.time() >= self._held[scope].renew_at

    async def _renew(self, scope: str, uri: str, meter: Meter) -> None:
        failure, shared_until = self._failures.get(scope, (None, 0.0))
        if failure and time.monotonic() < shared_until:
            if isinstance(failure, ObjectError):
                raise type(failure)(uri, failure.reason, failure.detail)
            raise failure
        try:
            access = await self._fetch(uri, meter)
        except (ObjectError, InputError) as error:
            held = self._held.get(scope)
            if not (held and held.renew_at and time.time() < held.access.expires_at):
                self._failures[scope] = error, time.monotonic() + _FAILURE_SHARED_S
                raise
            access = held.access  # The old token still works, so the renewal can wait.
        self._held[scope] = _Held(access, _renewal_time(access.expires_at, time.time()))


def _renewal_time(expires_at: float, now: float) -> float:
    """Return when to replace a token. A short-lived token is used for half of its time."""
    halfway = (now + expires_at) / 2
    return max(expires_at - _RENEWAL_MARGIN_S, halfway, now + _MIN_RENEWAL_INTERVAL_S)


def is_switched_on(variable: str) -> bool:
    """Return whether one of GDAL's switches is on in the environment."""
    return os.environ.get(variable, "").upper() in ("YES", "TRUE", "ON", "1")


def missing_extra(locations: str, extra: str) -> InputError:
    """Return the error for a store whose library is not installed."""
    return InputError(
        f"{locations} locations need the extra `{extra}`; "
        f"install it with: pip install 'rasterbatch[{extra}]'"
    )
