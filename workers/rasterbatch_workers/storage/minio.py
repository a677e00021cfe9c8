"""Working round a fault in MinIO's StartAfter.

Asked to start inside `a/`, MinIO (seen in RELEASE.2025-01-20) first walks siblings such as `a-b/`.
If they fill a page, it answers that the listing ends there. Its continuation tokens are sound.
"""

import base64
from collections.abc import Mapping

_TOKEN_TAG = b"[minio_cache:v2,"


def is_minio(headers: Mapping[str, str], token: str | None) -> bool:
    """Return whether a page came from MinIO; its token tells even behind a proxy."""
    try:
        return "MinIO" in headers.get("Server", "") or _TOKEN_TAG in base64.b64decode(token or "")
    except ValueError:
        return False


def token_after(key: str) -> str:
    """Return the continuation token that MinIO would give for a first page that ends at `key`."""
    return base64.b64encode(key.encode() + _TOKEN_TAG + b"return:]").decode()
