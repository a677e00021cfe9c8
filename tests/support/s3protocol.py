"""How one bucket of the scripted server answers a request, apart from any transport."""

import base64
import hashlib
import re
from dataclasses import dataclass, field
from email.utils import format_datetime
from xml.sax.saxutils import escape

from tests.support.s3objects import XML_DECLARATION, Blob, Objects
from tests.support.s3script import ERROR_ACTIONS, Fault, Request, Settings
from tests.support.s3signatures import credential_of, is_authentic, signed_headers

_BURST_S = 0.2
_HOST_REGION = re.compile(r"\.([a-z]+-[a-z]+-\d)\.(?:vpce\.)?amazonaws\.com$")
_SESSION_TOKEN = "session-of-a-directory-bucket"
_RANGE = re.compile(r"bytes=(\d+)-(\d*)|bytes=-(\d+)")
_XML = {"Content-Type": "application/xml"}


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: bytes | memoryview = b""
    headers: dict[str, str] = field(default_factory=dict)


def error(status: int, code: str, message: str | None = None, **elements: str) -> Answer:
    """Return an error document as S3 writes it."""
    message = message or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", code).capitalize()
    elements = {"Code": code, "Message": message, **elements}
    xml = "".join(f"<{name}>{escape(text)}</{name}>" for name, text in elements.items())
    return Answer(status, f"{XML_DECLARATION}<Error>{xml}</Error>".encode(), dict(_XML))


def parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return the half-open range asked for. Like S3, ignore a header with several ranges."""
    match = _RANGE.fullmatch(header)
    if not match:
        return None
    first, last, suffix = match.groups()
    if suffix:
        return max(size - int(suffix), 0), size
    return int(first), int(last) + 1 if last else size


class BucketState:
    """A bucket's objects, script and log."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.objects = Objects()
        self.settings = Settings()
        self.faults: list[Fault] = []
        self.log: list[dict[str, object]] = []
        self._tokens: dict[str, tuple[float, float]] = {}

    def draw_action(self, request: Request) -> str | None:
        """Return what goes wrong with `request`, if anything. The earliest fault wins."""
        for fault in self.faults:
            if action := fault.draw(request):
                if action == "overwrite" and fault.data is not None:
                    self.objects.put(request.key, fault.data)
                return action
        return None if self._within_rate(request) else "slowdown"

    def answer(self, request: Request, body: bytes, action: str | None) -> Answer:
        if action in ERROR_ACTIONS:
            message = self.settings.denial_message if action == "denied" else None
            return error(*ERROR_ACTIONS[action], message)
        answer = (
            self._wrong_region(request)
            or self._bad_signature(request, body)
            or self._refusal(request)
            or self._refused_write(request, body)
            or self._serve(request, body)
        )
        if request.kind == "head" and not request.key:
            # Whatever the answer to HeadBucket is, it names the region.
            answer.headers["x-amz-bucket-region"] = self.settings.region or "us-east-1"
        if action == "broken_xml":
            return Answer(200, answer.body[: len(answer.body) // 2], _XML)
        return answer

    def _within_rate(self, request: Request) -> bool:
        rates = self.settings.rate_per_prefix
        if isinstance(rates, dict):
            prefix = max(filter(request.key.startswith, rates), key=len, default="")
            rate = rates.get(prefix)
        else:
            prefix, rate = request.key.partition("/")[0], rates
        if rate is None:
            return True
        burst = max(rate * _BURST_S, 1.0)
        tokens, counted_at = self._tokens.get(prefix, (burst, request.time))
        tokens = min(tokens + (request.time - counted_at) * rate, burst)
        allowed = tokens >= 1
        self._tokens[prefix] = (tokens - allowed, request.time)
        return allowed

    def _wrong_region(self, request: Request) -> Answer | None:
        region, code = self.settings.region, self.settings.wrong_region_code
        credential, host = credential_of(request), _HOST_REGION.search(request.headers["host"])
        asked_for = {credential and credential.region, host and host[1]} - {None}
        if region is None or asked_for <= {region}:
            return None
        if code == "PermanentRedirect":
            answer = error(301, code, Endpoint=f"{self.name}.s3.{region}.amazonaws.com")
            answer.headers["x-amz-bucket-region"] = region
            return answer
        # The answer to a HEAD loses its body, which leaves a bare 400.
        named = {"Region": region} if code == "AuthorizationHeaderMalformed" else {}
        return error(400, code, **named)

    def _bad_signature(self, request: Request, body: bytes) -> Answer | None:
        settings, headers = self.settings, request.headers
        if not (credential := credential_of(request)):
            return None
        if credential.access_key in (settings.expired_keys or ()):
            return error(400, "ExpiredToken")
        if settings.access_keys is not None and credential.access_key not in settings.access_keys:
            return error(403, "InvalidAccessKeyId")
        if settings.secret_key and not is_authentic(request, body, settings.secret_key):
            return error(403, "SignatureDoesNotMatch")
        is_unsigned = "content-type" in headers and "content-type" not in signed_headers(request)
        if settings.needs_signed_content_type and is_unsigned:
            return error(403, "AccessDenied")
        needs_session = self.name.endswith("--x-s3") and "session" not in request.query
        if needs_session and headers.get("x-amz-s3session-token") != _SESSION_TOKEN:
            return error(403, "AccessDenied")
        return None

    def _refusal(self, request: Request) -> Answer | None:
        settings = self.settings
        if not credential_of(request) and (not settings.public or settings.requester_pays):
            return error(403, "AccessDenied")
        pays = (request.query | request.headers).get("x-amz-request-payer") == "requester"
        if settings.requester_pays and not pays:
            return error(403, "AccessDenied")
        # HeadBucket needs the same permission as a listing.
        is_head_bucket = request.kind == "head" and not request.key
        if (request.kind == "list" or is_head_bucket) and not settings.can_list:
            return error(403, "AccessDenied")
        return None

    def _refused_write(self, request: Request, body: bytes) -> Answer | None:
        settings, headers = self.settings, request.headers
        if request.kind != "put":
            return None
        if md5 := headers.get("content-md5"):
            if self.name.endswith("--x-s3"):
                return error(501, "NotImplemented")
            if base64.b64decode(md5) != hashlib.md5(body, usedforsecurity=False).digest():
                return error(400, "BadDigest")
        elif settings.object_lock and not any(n.startswith("x-amz-checksum-") for n in headers):
            return error(400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- is required")
        if settings.encryption not in (None, headers.get("x-amz-server-side-encryption")):
            message = "Not authorized to perform s3:PutObject with an explicit deny in a policy"
            return error(403, "AccessDenied", message)
        return None

    def _serve(self, request: Request, body: bytes) -> Answer:
        settings = self.settings
        if request.kind == "list":
            try:
                xml = self.objects.listing(
                    request.query, settings.page_size, ends_early=settings.ends_listings_early
                )
            except ValueError:
                return error(400, "InvalidArgument")
            return Answer(200, xml, _XML | {"Server": settings.server})
        if not request.key:
            return _session(settings.secret_key) if "session" in request.query else Answer(200)
        blob = self.objects.get(request.key)
        if failure := self._unmet_condition(request, blob):
            return failure
        if request.kind == "put":
            return Answer(200, b"", {"ETag": f'"{self.objects.put(request.key, body).etag}"'})
        if request.kind == "delete":
            self.objects.delete(request.key)
            return Answer(204)
        return _read(blob, request.range) if blob else self._missing()

    def _unmet_condition(self, request: Request, blob: Blob | None) -> Answer | None:
        if wanted := request.headers.get("if-match"):
            if blob is None:
                return self._missing()
            literally = self.settings.needs_unquoted_etags and request.kind == "put"
            if (wanted if literally else wanted.strip('"')) not in (blob.etag, "*"):
                return error(412, "PreconditionFailed")
        if blob and request.headers.get("if-none-match", "").strip('"') in (blob.etag, "*"):
            return error(412, "PreconditionFailed") if request.kind == "put" else Answer(304)
        return None

    def _missing(self) -> Answer:
        return error(404, "NoSuchKey") if self.settings.can_list else error(403, "AccessDenied")


def _session(secret_key: str | None) -> Answer:
    """Return the answer to CreateSession, whose keys sign the requests to a directory bucket."""
    xml = (
        f"{XML_DECLARATION}<CreateSessionResult><Credentials><AccessKeyId>session</AccessKeyId>"
        f"<SecretAccessKey>{secret_key}</SecretAccessKey><SessionToken>{_SESSION_TOKEN}"
        "</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>"
        "</Credentials></CreateSessionResult>"
    )
    return Answer(200, xml.encode(), _XML)


def _read(blob: Blob, span: tuple[int, int] | None) -> Answer:
    headers = {
        "Accept-Ranges": "bytes",
        "Content-Type": "binary/octet-stream",
        "ETag": f'"{blob.etag}"',
        "Last-Modified": format_datetime(blob.modified, usegmt=True),
    }
    if span is None:
        return Answer(200, blob.data, headers)
    size = len(blob.data)
    start, stop = span[0], min(span[1], size)
    if start >= stop:
        return error(416, "InvalidRange")
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    return Answer(206, memoryview(blob.data)[start:stop], headers)
