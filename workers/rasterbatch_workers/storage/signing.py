"""Signature Version 4 for S3.

botocore's signer gives the same headers, but takes longer than the rest of a small request.
"""

import functools
import hashlib
import hmac
import time

from rasterbatch_workers.storage.access import Keys

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@functools.lru_cache(maxsize=16)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


@functools.lru_cache(maxsize=1)
def _moment(second: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))


def signed(
    method: str, url: str, headers: dict[str, str], data: bytes | None, keys: Keys, region: str
) -> dict[str, str]:
    """Return `headers` with those that authorise the request. `url` must be percent-encoded."""
    protocol, _, host, target = url.split("/", 3)
    path, _, query = target.partition("?")
    moment = _moment(int(time.time()))
    payload = hashlib.sha256(data).hexdigest() if data else _EMPTY_SHA256
    covered = {name.lower(): value for name, value in headers.items()}
    covered["host"] = host.removesuffix(":443" if protocol == "https:" else ":80")
    covered["x-amz-content-sha256"], covered["x-amz-date"] = payload, moment
    if keys.token:
        covered["x-amz-security-token"] = keys.token
    names = sorted(covered)
    lines, listed = "".join([f"{name}:{covered[name]}\n" for name in names]), ";".join(names)
    request = (
        f"{method}\n/{path}\n{'&'.join(sorted(query.split('&')))}\n{lines}\n{listed}\n{payload}"
    )
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    # `hmac.digest` would set the key up again, and hand the GIL to another thread.
    signer = _signer(keys.secret_key, scope).copy()
    signer.update(text.encode())
    covered["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={signer.hexdigest()}"
    )
    return covered
