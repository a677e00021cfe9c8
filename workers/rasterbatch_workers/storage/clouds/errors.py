"""What the failed answers of Google Cloud Storage and Azure mean."""

import contextlib
import json
from collections.abc import Iterable, Mapping

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.uris import is_azure, is_web, scheme
from rasterbatch_workers.storage.error_documents import parse_error, without_secrets
from rasterbatch_workers.storage.retry import NoLogin, Rejected

_BY_STATUS = {
    404: Reason.MISSING,
    408: Reason.UNAVAILABLE,
    412: Reason.CHANGED,
    416: Reason.CORRUPT,
    429: Reason.THROTTLED,
    503: Reason.THROTTLED,
}
_BY_CODE = {
    # Google answers 403 in these two cases.
    "rateLimitExceeded": Reason.THROTTLED,
    "userRateLimitExceeded": Reason.THROTTLED,
    # Azure answers 409 in the other cases.
    "BlobAlreadyExists": Reason.CHANGED,
    "BlobArchived": Reason.ARCHIVED,
    "BlobBeingRehydrated": Reason.ARCHIVED,
}
# Any other code of a 403 is about the account, its quota or its network, and not about the object.
_FORBIDDEN_CODES = ("", "forbidden", "AccessDenied")
_GOOGLE_REMEDIES = {
    400: "for a requester-pays bucket, use --requester-pays",
    401: "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS, "
    "and use --anonymous only for a public bucket",
    403: "grant the role Storage Object Viewer, or Storage Object User for output",
}
_NOT_PUBLIC = (
    "the container is not public, so read it as az:// with credentials and without --anonymous, "
    "or sign its URLs; "
    "for Planetary Computer's assets, give their STAC Items as the manifest"
)
_AZURE_REMEDIES = {
    "": _NOT_PUBLIC,
    "PublicAccessNotPermitted": _NOT_PUBLIC,
    "NoAuthenticationInformation": _NOT_PUBLIC,
    "AuthenticationFailed": "check that the key or signature is this account's and has not expired",
    "InvalidAuthenticationInfo": "check that the login belongs to the account's tenant",
    "AuthorizationFailure": "check the account's network rules and the signature's permissions",
    "AuthorizationPermissionMismatch": "grant the role Storage Blob Data Reader, or Storage Blob "
    "Data Contributor for output; a signature needs the same permissions",
    "KeyBasedAuthenticationNotPermitted": "remove the account key, and log in with `az login`",
    "BlobArchived": "rehydrate the blob, then run again",
}


class Forbidden(ObjectError):
    """A 403 that does not say whether the fault lies with the token or with the permissions."""


def classify(
    uri: str, status: int, headers: Mapping[str, str], body: str, secrets: Iterable[str | None]
) -> ObjectError | None:
    """Return the error that a failed answer stands for, or None if another store sent it."""
    code, message, _ = parse_error(body, uri, secrets)
    if scheme(uri) == "gs":
        if not code:
            code, message = _google_error(body)
            message = without_secrets(message, secrets)
        remedy = _GOOGLE_REMEDIES.get(status)
    elif is_azure(uri) or (is_web(uri) and "x-ms-request-id" in headers):
        code = code or headers.get("x-ms-error-code", "")
        message = message.partition("RequestId:")[0].strip()
        # An answer to HEAD has no body, and may have no code either.
        remedy = _AZURE_REMEDIES.get(code) if code or status in (401, 409) else None
    else:
        return None
    detail = f"HTTP {status} {code}".strip() + (f" ({message})" if message else "")
    detail += f"; {remedy}" if remedy else ""
    if reason := _BY_CODE.get(code) or _BY_STATUS.get(status):
        return ObjectError(uri, reason, detail)
    if status >= 500:
        return ObjectError(uri, Reason.UNAVAILABLE, detail)
    if status == 401 or code in ("AuthenticationFailed", "PublicAccessNotPermitted"):
        return NoLogin(uri, Reason.DENIED, detail)
    if code == "AuthorizationPermissionMismatch":
        # Azure accepted the token, so a new one would not help.
        return ObjectError(uri, Reason.DENIED, detail)
    is_forbidden = status == 403 and code in _FORBIDDEN_CODES
    return (Forbidden if is_forbidden else Rejected)(uri, Reason.DENIED, detail)


def _google_error(body: str) -> tuple[str, str]:
    """Return the code and the message of an error of the JSON API."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        error = json.loads(body)["error"]
        return str((error.get("errors") or [{}])[0].get("reason", "")), str(error["message"])
    # The error of a download is plain text. A proxy's page of HTML would explain nothing.
    return "", "" if "<" in body else body
