"""How one bucket of the scripted server answers a request, apart from any transport."""

import re
from dataclasses import dataclass, field
from email.utils import format_datetime

from tests.support.s3objects import XML_DECLARATION, Blob, Objects
from tests.support.s3script import ERROR_ACTIONS, Fault, Request, Settings

_BURST_S = 0.2
_CREDENTIAL = re.compile(r"(?:^|Credential=)([^/ ]+)/\d{8}/([^/]*)/")
_RANGE = re.compile(r"bytes=(\d+)-(\d*)|bytes=-(\d+)")
_XML = {"Content-Type": "application/xml"}


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: bytes | memoryview = b""
    headers: dict[str, str] = field(default_factory=dict)


def error(status: int, code: str, *, region: str | None = None) -> Answer:
    """Return an error document as S3 writes it."""
    message = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", code).capitalize()
    detail = f"<Region>{region}</Region>" if region else ""
    xml = f"{XML_DECLARATION}<Error><Code>{code}</Code><Message>{message}</Message>{detail}</Error>"
    return Answer(status, xml.encode(), _XML | ({"x-amz-bucket-region": region} if region else {}))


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

    def __init__(self) -> None:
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
            return error(*ERROR_ACTIONS[action])
        answer = self._refusal(request) or self._serve(request, body)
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

    def _refusal(self, request: Request) -> Answer | None:
        settings = self.settings
        signature = request.headers.get("authorization", request.query.get("X-Amz-Credential", ""))
        if credential := _CREDENTIAL.search(signature):
            access_key, region = credential.groups()
            if settings.region not in (None, region):
                return error(400, "AuthorizationHeaderMalformed", region=settings.region)
            if access_key in (settings.expired_keys or ()):
                return error(400, "ExpiredToken")
            if settings.access_keys is not None and access_key not in settings.access_keys:
                return error(403, "InvalidAccessKeyId")
        elif not settings.public or settings.requester_pays:
            return error(403, "AccessDenied")
        pays = (request.query | request.headers).get("x-amz-request-payer") == "requester"
        if settings.requester_pays and not pays:
            return error(403, "AccessDenied")
        if request.kind == "list" and not settings.can_list:
            return error(403, "AccessDenied")
        return None

    def _serve(self, request: Request, body: bytes) -> Answer:
        if request.kind == "list":
            try:
                xml = self.objects.listing(request.query, self.settings.page_size)
            except ValueError:
                return error(400, "InvalidArgument")
            return Answer(200, xml, _XML)
        if not request.key:
            # HeadBucket, which clients use to learn the region.
            return Answer(200, b"", {"x-amz-bucket-region": self.settings.region or "us-east-1"})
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
            if wanted.strip('"') not in (blob.etag, "*"):
                return error(412, "PreconditionFailed")
        if blob and request.headers.get("if-none-match", "").strip('"') in (blob.etag, "*"):
            return error(412, "PreconditionFailed") if request.kind == "put" else Answer(304)
        return None

    def _missing(self) -> Answer:
        return error(404, "NoSuchKey") if self.settings.can_list else error(403, "AccessDenied")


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
