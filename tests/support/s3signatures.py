"""Checking Signature Version 4 as AWS documents it, without botocore's help."""

import hashlib
import hmac
import re
from typing import NamedTuple
from urllib.parse import quote

from tests.support.s3script import Request

_CREDENTIAL = re.compile(r"(?:^|Credential=)([^/ ]+)/(\d{8}/([^/]*)/[^,]*)")
_SIGNATURE = re.compile(r"SignedHeaders=([^,]*), ?Signature=(\w+)")


class Credential(NamedTuple):
    access_key: str
    scope: str
    region: str


def credential_of(request: Request) -> Credential | None:
    """Return who signed a request and for which region, or None if it is unsigned."""
    text = request.headers.get("authorization", request.query.get("X-Amz-Credential", ""))
    match = _CREDENTIAL.search(text)
    return Credential(*match.groups()) if match else None


def signed_headers(request: Request) -> list[str]:
    match = _SIGNATURE.search(request.headers.get("authorization", ""))
    return match[1].split(";") if match else []


def is_authentic(request: Request, body: bytes, secret_key: str) -> bool:
    """Return whether the Authorization header is right for this very request."""
    credential, names = credential_of(request), signed_headers(request)
    headers = request.headers
    must_be_signed = {name for name in headers if name.startswith("x-amz-")} | {"host"}
    payload = headers.get("x-amz-content-sha256", "")
    if not must_be_signed <= set(names) or payload not in ("UNSIGNED-PAYLOAD", _sha256(body)):
        return False
    query = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in request.query.items())
    canonical = [
        "GET" if request.kind == "list" else request.kind.upper(),
        request.path,
        "&".join(f"{name}={value}" for name, value in query),
        "".join(f"{name}:{headers.get(name, '').strip()}\n" for name in names),
        ";".join(names),
        payload,
    ]
    digest = _sha256("\n".join(canonical).encode())
    text = f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{credential.scope}\n{digest}"
    key = f"AWS4{secret_key}".encode()
    for part in (*credential.scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return headers["authorization"].endswith(key.hex())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
