"""The one retry policy, for our own requests and for GDAL's."""

import html
import random
import re
from collections.abc import Mapping

from rasterbatch_workers.errors import ObjectError, Reason
from rasterbatch_workers.storage.redaction import redact

CONNECT_TIMEOUT_S = 5
STALL_TIMEOUT_S = 15
_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 5.0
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
_JITTER = random.Random()  # Its own generator leaves the caller's seeded one alone.


class WrongRegion(ObjectError):
    """The bucket is in the region that `detail` names."""


class NoLogin(ObjectError):
    """The server wants a login first, so its refusal says nothing of the object."""


def delay_s(error: ObjectError, attempts: int, *, reached_before: bool) -> float | None:
    """Return how long to wait after `attempts` failures, or None where trying again is futile."""
    if isinstance(error, WrongRegion):
        return 0 if attempts < 3 else None
    # A store that has answered is having a blip; one that never has is probably misnamed.
    blip = reached_before and error.reason is Reason.UNREACHABLE
    if attempts >= _ATTEMPTS.get(Reason.THROTTLED if blip else error.reason, 1):
        return None
    ceiling = min(_MAX_DELAY_S, _FIRST_DELAY_S * 2.0 ** (attempts - 1))
    return _JITTER.uniform(ceiling / 2, ceiling)


def classify(uri: str, status: int, headers: Mapping[str, str], body: str) -> ObjectError:
    """Return the error that a failed HTTP response stands for."""
    region = headers.get("x-amz-bucket-region") or _element("Region", body)
    code = _element("Code", body)
    misdirected = status in (301, 307) or code in ("AuthorizationHeaderMalformed", "")
    if region and misdirected and status in (301, 307, 400):
        return WrongRegion(uri, Reason.UNREACHABLE, region)
    if status == 401:
        return NoLogin(uri, Reason.DENIED, "HTTP 401; check the login")
    otherwise = Reason.UNAVAILABLE if status >= 500 else Reason.DENIED
    reason = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
    # Only the code is quoted: the rest of an S3 error can echo the access key and the token.
    detail = f"HTTP {status} {code}".strip()
    return ObjectError(uri, reason, f"{detail}; {_REMEDIES[code]}" if code in _REMEDIES else detail)


def unreachable(uri: str, detail: str) -> ObjectError:
    """Return the error for a connection that could not be made."""
    if uri.startswith("s3://") and "certificate" in detail:
        detail += "; for a private authority, set AWS_CA_BUNDLE"
    return ObjectError(uri, Reason.UNREACHABLE, redact(detail))


def _element(name: str, xml: str) -> str:
    match = re.search(f"<{name}>([^<]{{1,100}})</{name}>", xml)
    return html.unescape(match[1]) if match else ""
