"""The one retry policy, for our own requests and for GDAL's."""

import contextlib
import random
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import in_directory_bucket, is_web
from rasterbatch_workers.storage.error_documents import parse_error

CONNECT_TIMEOUT_S = 5
STALL_TIMEOUT_S = 15
_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 5.0
_MAX_RETRY_AFTER_S = 120.0
_ATTEMPTS = {
    Reason.THROTTLED: 10,
    Reason.UNAVAILABLE: 8,
    Reason.UNREACHABLE: 5,
    Reason.EXPIRED_CREDENTIALS: 3,
}
_BY_CODE = {
    "ExpiredToken": Reason.EXPIRED_CREDENTIALS,
    "TokenRefreshRequired": Reason.EXPIRED_CREDENTIALS,
    "InvalidObjectState": Reason.ARCHIVED,
    "RequestTimeout": Reason.UNAVAILABLE,
}
_BY_STATUS = {
    404: Reason.MISSING,
    408: Reason.UNAVAILABLE,
    409: Reason.UNAVAILABLE,
    410: Reason.MISSING,
    412: Reason.CHANGED,
    416: Reason.CORRUPT,
    429: Reason.THROTTLED,
    503: Reason.THROTTLED,
    507: Reason.TOO_LARGE,
}
_REMEDIES = {
    "AccessDenied": "check the policy, requester pays and anonymous access; "
    "without s3:ListBucket a missing key is denied too",
    "InvalidObjectState": "restore the object, then run again",
    "ExpiredToken": "renew the credentials, then run again",
    "InvalidAccessKeyId": "check the credentials and the endpoint",
    "SignatureDoesNotMatch": "check the secret key",
}
_REDIRECTS = (301, 302, 307)
# S3 gives the first code for a signature of another region, and the second for a bucket in a
# region that accounts must opt in to.
_REGION_CODES = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_JITTER = random.Random()  # A separate generator leaves the caller's random state unchanged.


class Rejected(ObjectError):
    """The store refused the request itself, so its answer says nothing of the object."""

    status: int = 0
    """The HTTP status of the answer, where it is known."""

    @property
    def means_absent(self) -> bool:
        return False


class WrongRegion(Rejected):
    """The bucket is in another region than the one that the request was made for."""


class NoLogin(Rejected):
    """The server answered 401, so it requires a login."""


class AskedToWait(ObjectError):
    """A web server said in Retry-After how long to wait before trying again."""

    wait_s: float = 0.0


def delay_s(error: ObjectError, attempts: int, *, reached_before: bool) -> float | None:
    """Return how long to wait after `attempts` failures, or None where trying again is futile."""
    if isinstance(error, Rejected):
        return None
    # A store that has answered before is probably down only briefly, so it gets more attempts.
    # A store that has never answered probably has a wrong address.
    is_outage = reached_before and error.reason is Reason.UNREACHABLE
    if attempts >= _ATTEMPTS.get(Reason.THROTTLED if is_outage else error.reason, 1):
        return None
    ceiling = min(_MAX_DELAY_S, _FIRST_DELAY_S * 2.0 ** (attempts - 1))
    asked_s = error.wait_s if isinstance(error, AskedToWait) else 0.0
    return asked_s + _JITTER.uniform(ceiling / 2, ceiling)


def classify(
    uri: str,
    status: int,
    headers: Mapping[str, str],
    body: str,
    secrets: Iterable[str | None] = (),
) -> ObjectError:
    """Return the error that a failed HTTP response stands for, with none of `secrets` in it."""
    if status == 401:
        return NoLogin(uri, Reason.DENIED, "HTTP 401; check the login")
    code, message, region = parse_error(body, uri, secrets)
    region = headers.get("x-amz-bucket-region") or region
    detail = f"HTTP {status} {code}".strip() + (f" ({message})" if message else "")
    detail += f"; {_REMEDIES[code]}" if code in _REMEDIES else ""
    otherwise = Reason.UNAVAILABLE if status >= 500 else Reason.DENIED
    reason = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
    error = ObjectError(uri, reason, detail)
    if reason is Reason.DENIED and status != 403:
        is_elsewhere = status in _REDIRECTS or code in _REGION_CODES or (region and not code)
        if is_elsewhere and uri.startswith("s3://"):
            error = WrongRegion(uri, Reason.UNREACHABLE, f"{detail}; check --region")
        else:
            error = Rejected(uri, reason, detail)
            error.status = status
    elif reason in _ATTEMPTS and is_web(uri) and (wait_s := _retry_after_s(headers)):
        error = AskedToWait(uri, reason, detail)
        error.wait_s = wait_s
    error.region = region
    return error


def _retry_after_s(headers: Mapping[str, str]) -> float:
    """Return the wait that Retry-After gives in seconds or as a date, within our limit, or 0."""
    stated = headers.get("retry-after", "")
    with contextlib.suppress(ValueError, OverflowError):
        moment = parsedate_tz(stated)
        wait_s = mktime_tz(moment) - time.time() if moment else float(stated)
        return min(max(0.0, wait_s), _MAX_RETRY_AFTER_S)
    return 0.0


def unreachable(uri: str, detail: str) -> ObjectError:
    """Return the error for a connection that could not be made."""
    if uri.startswith("s3://") and "certificate" in detail:
        detail += "; for a private authority, set AWS_CA_BUNDLE"
    elif in_directory_bucket(uri):
        detail += "; a directory bucket is found only if --region names its region"
    return ObjectError(uri, Reason.UNREACHABLE, redact(detail))
